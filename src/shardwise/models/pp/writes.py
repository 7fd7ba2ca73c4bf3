"""Writes in place during a call, which the other ranks' copies must follow."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.base import memory, torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.modes import FIRST_CALLS
from shardwise.models.pp.remote import Description, Key, Remote
from shardwise.models.surroundings import Absent, Surroundings
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, local_of, stamp_of, writing

# These update their running statistics without advancing a version.
_KEEP_STATISTICS = ("batch_norm", "instance_norm")

# For each module, how many more of its calls are searched for writes through `.data`. That waits for an accelerator.
_searches: weakref.WeakKeyDictionary[nn.Module, float] = weakref.WeakKeyDictionary()


def _storage(tensor: Tensor) -> int:
    local = held_by(tensor)
    return torch_private.identity_of(local.untyped_storage()) if local.layout is torch.strided else id(local)


def _is_plain_data(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return _storage(first) == _storage(second)


class Watch:
    """The tensors that a call can reach, on the leader: values of Remotes, and tensors that every rank has."""

    def __init__(self, label: str, module: nn.Module | None) -> None:
        self._module, self._digests = module, dict[int, bytes]()
        self._keeps_statistics = module is None and any(name in label for name in _KEEP_STATISTICS)
        self._seen: dict[int, tuple[Tensor, Remote | None, object]] = {}
        self._owners: dict[int, Remote | None] = {}  # by storage

    def add(self, tensor: Any, remote: Remote | None) -> None:
        if id(tensor) not in self._seen and not tensor.is_nested:
            self._seen[id(tensor)] = tensor, remote, stamp_of(tensor)
            self._owners.setdefault(_storage(tensor), remote)
            if self._is_searched(tensor, remote):
                self._digests[id(tensor)] = memory.digest(local_of(tensor))

    def _is_searched(self, tensor: Tensor, remote: Remote | None) -> bool:
        if self._module is not None:
            return bool(_searches.get(self._module, FIRST_CALLS)) and _is_plain_data(tensor)
        return self._keeps_statistics and remote is None and tensor.ndim == 1 and _is_plain_data(local_of(tensor))

    def _hidden_writes(self) -> set[int]:
        """No version shows these. A module that has made one is searched in all its calls."""
        found = {key for key, digest in self._digests.items() if memory.digest(local_of(self._seen[key][0])) != digest}
        found = {key for key in found if stamp_of(self._seen[key][0]) == self._seen[key][2]}
        if self._module is not None and (left := _searches.get(self._module, FIRST_CALLS)):
            _searches[self._module] = math.inf if found else left - 1
        return found

    def find_family(self, new: Remote) -> None:
        """A view belongs with what it views."""
        assert new.value is not None
        base = self._owners.setdefault(_storage(new.value), new)
        if base is None:  # of a tensor that every rank has, and that a later write would change on one only
            new.is_anchored = new.is_copy = True
        else:
            new.family, new.is_anchored, new.is_copy = base.family, base.is_anchored, base.is_copy

    def writes(self, run: Any, call: Any) -> list[Any]:
        hidden = self._hidden_writes()
        written = [
            (tensor, remote)
            for tensor, remote, stamp in self._seen.values()
            if stamp_of(tensor) != stamp or id(tensor) in hidden
        ]
        return [
            _of_remote(remote, run, call) if remote is not None else _of_plain(x, run, call) for x, remote in written
        ]


def _of_remote(remote: Remote, run: Any, call: Any) -> RemoteWrite:
    if remote.is_anchored and remote.is_copy:
        raise ShardwiseRuntimeError(
            f"{call.label} writes in place to a weight, a buffer or an input of shape {tuple(remote.shape)}. On stage "
            f"{run.active} of the pipeline that is a copy, so the write would be lost. Write to a clone, or write "
            "outside the model's forward."
        )
    relatives = [x for x in run.pipeline.relatives(remote.family, run) if x.value is not None]
    valid = [x for x in relatives if shares_memory(x.value, remote.value)]  # type: ignore[arg-type]
    return RemoteWrite(remote.family, {x.key: Description.of(x.value) for x in valid})


class RemoteWrite(NamedTuple):
    family: Key
    valid: dict[Key, Description]  # the members that have seen it

    def apply(self, run: Any) -> None:
        for remote in run.pipeline.relatives(self.family, run):
            is_valid = remote.key in self.valid or remote.weight is not None
            remote.holders, remote.origin_of_number = {run.active_rank} if is_valid else set(), None
            if remote.key in self.valid:
                remote.redescribe(self.valid[remote.key])
            if not (remote.key in self.valid and run.leads):
                remote.value = None


def outdated(remote: Remote) -> ShardwiseRuntimeError:
    return ShardwiseRuntimeError(
        f"The model reads a tensor of shape {tuple(remote.shape)} after another stage of the pipeline wrote in place "
        "to a view of the same memory. That stage had a copy, so this one missed the write. Write to a clone."
    )


def _of_plain(tensor: Tensor, run: Any, call: Any) -> Contents | Takeover:
    if not tensor.requires_grad:
        dense = memory.dense_on_host(local_of(tensor))
        return Contents(tensor, bytes(memory.memory_of(dense)))
    if torch_private.base_of(held_by(tensor)) is not held_by(tensor):
        raise ShardwiseRuntimeError(
            f"{call.label} writes a value with a gradient into a view, of shape {tuple(tensor.shape)}, of a tensor "
            "that every stage of the pipeline has made for itself. Assign to the tensor, as in `x[i] = y`, or use cat."
        )
    return Takeover(
        tensor, (call.label, call.number, -run.count(f"{call.label} {call.number}")), Description.of(tensor)
    )


class Contents(NamedTuple):
    """The new values of a tensor that every rank has."""

    tensor: Any
    data: bytes

    def apply(self, run: Any) -> None:
        if self.data and not run.leads and self.tensor is not Absent:
            with writing(self.tensor) as local:
                local.copy_(torch.frombuffer(bytearray(self.data), dtype=local.dtype).view(local.shape))


class Takeover(NamedTuple):
    """Such a tensor has joined the leader's graph, as `total` does in `total += loss`. It becomes a Remote."""

    tensor: Any
    name: Any
    description: Description

    def apply(self, run: Any) -> None:
        tensor, old = self.tensor, Remote.make(run.pipeline, (run.number, self.name), self.description, run.active_rank)
        if tensor is not Absent:
            torch_private.swap_tensor_impl(tensor, old)
            tensor.__class__, old.__class__ = old.__class__, tensor.__class__
            tensor.__dict__, old.__dict__ = old.__dict__, tensor.__dict__
            tensor.value, tensor.origin = old if run.leads else None, run
            run.made[tensor.key] = run.pipeline.remotes[tensor.key] = tensor


def refuse_foreign_gradients(before: Surroundings, call: Any) -> None:
    """A tensor that every rank has would get its gradient on this stage only. A call's own operands are admitted."""
    if not torch.is_grad_enabled():
        return
    replaced = {(id(change.container), key) for change in before.changes() for key in (*change.new, *change.gone)}
    for container, key, tensor in before.places():
        is_ours = isinstance(tensor, Remote) or (isinstance(tensor, DTensor) and hasattr(tensor, "_on_stage"))
        if not is_ours and tensor.requires_grad and (id(container), key) not in replaced and call.module is not None:
            raise ShardwiseRuntimeError(
                f"{call.label} can reach a tensor of shape {tuple(tensor.shape)} that needs a gradient, under {key!r} "
                f"of a {type(container).__name__}. Only one stage of the pipeline would compute that gradient. Make "
                "the tensor a parameter of the model, or pass it as an argument of its own."
            )
