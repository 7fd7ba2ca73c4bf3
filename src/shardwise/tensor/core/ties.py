"""After `x.data = plain` or `x.grad = plain`, one device has one memory under two names. Here the shards are a copy.

Nothing tells us of a write to a plain tensor, nor of a read. So while the program holds its memory, each use of the
DTensor looks for a change there, and each write to the DTensor is gathered into it. That is slow, but most such tensors
are temporaries, and the tie ends as soon as nothing else holds them, or the array that has lent them its memory.
"""

from __future__ import annotations

import collections
import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import lenders, overlaps, torch_private, transforms
from shardwise.base.dispatch_state import without_modes
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.lowering import phase
from shardwise.comm.redistribute.moves import between
from shardwise.layout.layout import Layout
from shardwise.tensor.core.spec import Spec

_PATIENCE = 200  # looks at the plain tensor before a warning: more than a few operators take

_by_storage: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Tie]] = weakref.WeakKeyDictionary()
_by_origin: weakref.WeakValueDictionary[int, weakref.WeakSet[Tie]] = weakref.WeakValueDictionary()
_latest: collections.deque[weakref.ref[Tie]] = collections.deque(maxlen=4)


class TieWarning(UserWarning):
    """A plain tensor is kept equal to a DTensor, at a cost for each use."""


def tie(tensor: Any, plain: Tensor) -> None:
    """For a DTensor whose shard has just been copied from `plain`."""
    has_values = type(plain) in (Tensor, nn.Parameter) and plain.numel() and not plain.is_meta
    if not has_values or tensor._spec.mesh.coordinate is None or phase.lowering or transforms.is_active():
        return
    for earlier in [reference() for reference in _latest]:  # or a loop over all weights would hold each one whole
        if earlier is not None:
            earlier.let_go_if_alone()
    tensor._cell.tie = made = without_modes(Tie, plain, tensor._local, tensor._spec, tensor._cell)
    _latest.append(weakref.ref(made))
    made.hold(tensor)


class Tie:
    """When the plain tensor is dropped may differ by rank, so the ranks ask each other before they gather."""

    def __init__(self, plain: Tensor, local: Tensor, spec: Spec, cell: Any) -> None:
        self._plain: Tensor | None = plain.data
        self._before: Tensor | None = overlaps.bytes_of(self._plain)
        self._local, self._mesh, self._cell, self._looks = local.data, spec.mesh, weakref.ref(cell), 0
        whole, rank, device = Layout.replicated(spec.layout.mesh, spec.shape), spec.mesh.rank, plain.device
        self._device = device
        self._shard = between(whole, spec.layout, rank, device, device)
        self._gather = between(spec.layout, whole, rank, device, device)
        self._fellows = _by_storage.setdefault(plain.untyped_storage(), weakref.WeakSet())
        self._kin = _by_origin.setdefault(lenders.origin_of(plain), weakref.WeakSet())  # as parts of one array are
        self._rivals = weakref.WeakSet([each for each in self._kin if each.meets(plain)])
        for rival in self._rivals:
            rival._rivals.add(self)
        self._fellows.add(self)
        self._kin.add(self)
        self._listen(cell)

    def meets(self, plain: Tensor) -> bool:
        if self._plain is None or self._plain.untyped_storage() is plain.untyped_storage():
            return self._plain is not None and bool(overlaps.overlapping([self._plain, plain]))
        return lenders.share_memory(self._plain, plain)

    def hold(self, tensor: Any) -> None:
        """For the DTensor and each of its views. Without a `_local` of its own, every use of it asks `_Arrival`."""
        own = vars(tensor)
        if self._plain is not None and "_local" in own:
            own["_fetch"] = functools.partial(self._fetch, own.pop("_local"))

    def _fetch(self, local: Tensor) -> tuple[Tensor, bool]:
        if self._plain is not None and not (phase.lowering or torch_private.current_compilation()):
            self._take_over_writes()
            self.let_go_if_alone()
            self._looks += 1
            if self._looks == _PATIENCE:
                self._warn()
        return local, self._plain is None

    def let_go_if_alone(self) -> None:
        if self._plain is None or any(rival._plain is not None for rival in self._rivals):
            return
        others = (each._plain for each in self._kin if each._plain is not None and each._has_only_ties())
        if self._has_only_ties() and not lenders.is_held(self._plain, others):
            self._take_over_writes()
            self._fellows.discard(self)
            self._kin.discard(self)
            self._plain = self._before = None

    def _has_only_ties(self) -> bool:
        """Whether no other tensor is on the plain tensor's storage."""
        return self._plain is not None and lenders.users_of(self._plain.untyped_storage()) <= len(self._fellows)

    def _take_over_writes(self) -> None:
        cell = self._cell()
        if cell is not None and without_modes(self._read):
            self._writes = cell.writes = cell.writes + 1
            cell.tell_listeners()

    def _is_changed(self) -> bool:
        plain, before = self._plain, self._before
        return plain is not None and before is not None and not torch.equal(before, overlaps.bytes_of(plain))

    def _read(self) -> bool:
        """Copies this rank's part of the plain tensor if that has changed."""
        if self._plain is None or not self._is_changed():
            return False
        with torch.inference_mode(self._local.is_inference()):
            self._local.copy_(self._shard.run(self._plain) if self._shard else self._plain)
        self._before = overlaps.bytes_of(self._plain)
        return True

    def _listen(self, cell: Any) -> None:
        self._writes = cell.writes
        cell.listeners = (cell.listeners or {}) | {Tie: self._after_write}

    def note_accumulation(self) -> None:
        """Autograd has added to the gradient. That is no write for the other listeners."""
        self._writes = -1
        self._after_write()

    def _after_write(self) -> None:
        cell: Any = self._cell()
        if cell.writes != self._writes:  # listeners also hear of `_read`, and of the next assignment to `.data`
            is_crossed = without_modes(self._is_changed)
            if not is_crossed:
                self.let_go_if_alone()
            if not any(self._mesh.everyone.exchange(b"1" * (self._plain is not None), "of an assigned tensor")):
                cell.tie = None
                (cell.listeners or {}).pop(Tie, None)
                return
            without_modes(self._write, is_crossed)
        self._listen(cell)

    def _write(self, is_crossed: bool) -> None:
        self._warn()
        plain = self._plain
        local = self._local.to(self._device)
        whole = self._gather.run(local) if self._gather else local
        if plain is None:
            return
        if is_crossed:
            raise ShardwiseRuntimeError(
                f"One call wrote to two DTensors that were given the same plain tensor, of shape {tuple(plain.shape)}, "
                "as their .data or .grad. Assign a clone() to each."
            )
        if any(size > 1 and not stride for size, stride in zip(plain.shape, plain.stride())):
            raise ShardwiseRuntimeError(
                f"A DTensor was written to whose .data or .grad is an expanded tensor of shape {tuple(plain.shape)}, "
                "in which several elements share their memory. Assign its clone()."
            )
        with torch.inference_mode(plain.is_inference()):
            plain.copy_(whole)
        self._before = overlaps.bytes_of(plain)

    def _warn(self) -> None:
        warnings.warn(
            "A plain tensor that was assigned to the .data or .grad of a sharded tensor is still held, or an array "
            "under it is. To keep the two equal, each use compares it, and each write gathers the shards. Delete it, "
            "or assign its clone().",
            TieWarning,
            stacklevel=1,
        )
