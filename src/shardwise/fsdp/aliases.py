"""Weights that are tied by their memory alone, as by `b.weight.data = a.weight.data`.

Sharding gives each its own memory. That changes nothing until one of them is trained, so the optimizer's step raises.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.base import formats, overlaps, torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.fsdp import substitutes
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, memory_id


class _Place:
    """It does not refer to its tensor, since PyTorch cannot swap one that has a weak reference."""

    def __init__(self, owner: nn.Module, name: str, tensor: Tensor) -> None:
        self._owner, self._name, self.key = weakref.ref(owner), name, id(tensor)
        self.label = f"{type(owner).__name__}.{name}"
        self.extent = overlaps.Extent.of(tensor, overlaps.span_of(tensor)[0])
        self.state: object = None

    def tensor(self) -> Any:
        """None once the place holds another."""
        owner = self._owner()
        found = None if owner is None else _tensors_of(owner).get(self._name)
        return found if id(found) == self.key else None

    def has_same_memory(self) -> bool:
        return (tensor := self.tensor()) is not None and _state_of(tensor) == self.state


def _state_of(tensor: Tensor) -> object:
    """Changes with an assignment to `.data`, which ends the tie on one device too. A forward's write may be one."""
    memory = memory_id(tensor) if isinstance(tensor, DTensor) else tensor.data_ptr()
    return memory, substitutes.times_written_back(tensor)


# By storage, which lasts until the last unit that has a part of it is sharded.
_places: weakref.WeakKeyDictionary[Any, list[_Place]] = weakref.WeakKeyDictionary()
_pairs: list[tuple[_Place, _Place]] = []


@contextlib.contextmanager
def watching(owners: Iterable[nn.Module]) -> Iterator[None]:
    """Around sharding the tensors of `owners`."""
    tensors = [(owner, name, x) for owner in owners for name, x in _tensors_of(owner).items() if x is not None]
    for owner, name, x in tensors:
        is_plain = not (isinstance(x, DTensor) or nn.parameter.is_lazy(x) or formats.is_wrapper(x))
        if is_plain and x.layout is torch.strided and not (x.is_meta or x.is_nested):
            place, others = _Place(owner, name, x), _places.setdefault(x.untyped_storage(), [])
            if all(other.key != place.key for other in others):
                _pairs.extend((other, place) for other in others if other.extent.meets(place.extent))
                others.append(place)
    yield
    keys = {id(x) for *_, x in tensors}
    for place in itertools.chain(*_pairs):
        _hear_of_steps()
        if (place.key in keys or place.state is None) and (tensor := place.tensor()) is not None:
            place.state = _state_of(tensor)


def _tensors_of(owner: nn.Module) -> dict[str, Any]:
    return {**torch_private.parameters_of(owner), **torch_private.buffers_of(owner)}


@functools.cache
def _hear_of_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_step)


@torch_private.breaks_the_graph
def _refuse_step(optimizer: Any, *_: Any) -> None:
    _pairs[:] = [pair for pair in _pairs if all(place.has_same_memory() for place in pair)]
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]} if _pairs else ()
    for first, second in _pairs:
        tensors = first.tensor(), second.tensor()
        is_trained = any(id(x) in stepped and x.grad is not None for x in tensors)
        if is_trained and not torch_private.is_alias_of(*map(held_by, tensors)):
            raise ShardwiseRuntimeError(
                f"{first.label} and {second.label} are two tensors that shared memory until they were sharded, so this "
                "step would move them apart. To tie them, give both modules one Parameter (b.weight = a.weight), or "
                "take the transpose in forward. To part them, clone() one before sharding."
            )
