"""Noticing a write that nothing counts: through `.data`, NumPy or a kernel of the user's own."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.overlaps import bytes_of
from shardwise.comm.job import world
from shardwise.comm.mesh.device_mesh import DeviceMesh

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# By the kind of a call: the operands whose memory it writes without telling autograd.
_raw_writes: dict[Hashable, list[int]] = world.cache()


class Watch:
    """Compares a local tensor with what it was. Until `start`, it costs nothing and notices nothing."""

    def __init__(self, local: Tensor) -> None:
        self._local = local.detach()
        self._before: Tensor | None = None

    def start(self) -> None:
        has_values = type(self._local) is Tensor and not self._local.is_meta
        if self._before is None and has_values:
            self._before = bytes_of(self._local)

    def saw_write(self) -> bool:
        return self._before is not None and not torch.equal(self._before, bytes_of(self._local))


class RawWrites:
    """Finds out which copies of its operands a kernel writes so. Make it before the call, with the copies by position.

    Passing a write on takes a collective, so the ranks agree on them in the first call of a `kind`. Later calls check
    that without making the host wait.
    """

    def __init__(self, kind: Hashable, copies: Mapping[int, Tensor]) -> None:
        self._kind, self._copies, known = kind, {i: x.detach() for i, x in copies.items()}, _raw_writes.get(kind, ())
        self._before = {i: None if i in known else bytes_of(x) for i, x in self._copies.items()}

    def found(self, mesh: DeviceMesh, moved: Sequence[int], counted: Sequence[int], refusal: str) -> list[int]:
        """The positions to pass on, apart from those whose writes have been `counted` otherwise.

        All ranks have copies of those in `moved`. A write that cannot be passed on raises `refusal`, with its position.
        """
        before = {i: bits for i, bits in self._before.items() if i not in counted}
        is_same = {i: bits is not None and _has_bytes(self._copies[i], bits) for i, bits in before.items()}
        if before and moved and self._kind not in _raw_writes:
            mine = bytes(index in before and not is_same[index] for index in moved)
            heard = mesh.everyone.exchange(mine, "of a kernel's writes")
            _raw_writes[self._kind] = [index for index, *votes in zip(moved, *heard) if any(votes)]
        agreed = _raw_writes.get(self._kind, ())
        for index, same in is_same.items():
            if index not in agreed and isinstance(same, Tensor):
                torch_private.assert_async(same, refusal.format(index))
            elif index not in agreed and not same:
                raise ShardwiseRuntimeError(refusal.format(index))
        return [index for index in before if index in agreed]


def _has_bytes(tensor: Tensor, bits: Tensor) -> Tensor | bool:
    """On an accelerator the answer stays there. Whole elements are compared, since bytes take several times as long."""
    words = _WORDS.get(tensor.element_size())
    if words is None or tensor.is_complex() or tensor.is_neg():
        now, before = bytes_of(tensor), bits
    else:
        now, before = tensor.view(words), bits.view(words).view(tensor.shape)
    return torch.equal(now, before) if now.is_cpu else (now == before).all()


def counting_writes(local: Tensor) -> Tensor:
    """An alias that has a version counter, as a tensor that was made in inference mode has not."""
    if type(local) is not Tensor or not local.is_inference():
        return local
    if local.layout is not torch.strided or local.is_neg() or transforms.is_wrapped(local):  # no storage describes it
        return local
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=local.dtype, device=local.device)
        alias.set_(local.untyped_storage(), local.storage_offset(), local.shape, local.stride())
    return alias.conj() if local.is_conj() else alias
