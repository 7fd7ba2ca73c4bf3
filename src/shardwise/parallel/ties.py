"""Weights that are tied by their memory alone, as by `b.weight.data = a.weight.data`.

Sharding gives each its own memory. That changes nothing until one of them is trained, so the optimizer's step raises.
An update by hand looks like a load, which is harmless. What tells them apart is whether the two still agree afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import formats, overlaps, swapping, torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, memory_id, on_next_write, writes_to

View = Callable[[Tensor], Tensor]

written_back = WeakIdKeyDictionary()  # how often FSDP has carried a forward's write to each parameter


class _Place:
    """It does not refer to its tensor, since PyTorch cannot swap one that has a weak reference."""

    def __init__(self, owner: nn.Module, name: str, tensor: Tensor) -> None:
        self.owner, self._name, self.key = weakref.ref(owner), name, id(tensor)
        self.label = f"{type(owner).__name__}.{name}"
        self.state: object = None
        self.view: View | None = None  # of it, which the other of its pair takes after a step
        self.geometry: tuple[Any, ...] | None = None  # in the memory that they shared, if that is known

    def tensor(self) -> Any:
        """None once the place holds another."""
        owner = self.owner()
        if owner is None:
            return None
        found = swapping.own_parameter(owner, self._name)
        found = torch_private.buffers_of(owner).get(self._name) if found is None else found
        return found if id(found) == self.key else None

    def has_same_memory(self) -> bool:
        return (tensor := self.tensor()) is not None and _state_of(tensor) == self.state


def _state_of(tensor: Tensor) -> object:
    """Changes with an assignment to `.data`, which ends the tie on one device too. A forward's write may be one."""
    return (memory_id(tensor), written_back.get(tensor, 0)) if isinstance(tensor, DTensor) else tensor.data_ptr()


# By storage, which lasts until the last unit that has a part of it is sharded.
_places: weakref.WeakKeyDictionary[Any, list[tuple[_Place, overlaps.Extent]]] = weakref.WeakKeyDictionary()
_pairs: list[tuple[_Place, _Place]] = []
# Pairs that were written to: which of the two were, and the hooks that will compare them.
_unsettled: dict[tuple[_Place, _Place], tuple[set[_Place], list[Any]]] = {}
_depth = 0  # of `watching`


@contextlib.contextmanager
def watching(owners: Iterable[nn.Module]) -> Iterator[None]:
    """Around sharding the tensors of `owners`."""
    global _depth
    if not _depth:  # further in, it is the sharding that has changed their memory
        _forget_ended()
    tensors = [(owner, name, x) for owner in owners for name, x in _tensors_of(owner).items() if x is not None]
    for owner, name, x in tensors:
        is_plain = not (isinstance(x, DTensor) or nn.parameter.is_lazy(x) or formats.is_wrapper(x))
        if is_plain and x.layout is torch.strided and not (x.is_meta or x.is_nested):
            place, others = _Place(owner, name, x), _places.setdefault(x.untyped_storage(), [])
            if all(other.key != place.key for other, _ in others):
                place.geometry = x.shape, x.stride(), x.storage_offset()
                extent = overlaps.Extent.of(x, overlaps.span_of(x)[0])
                _pairs.extend((other, place) for other, theirs in others if theirs.meets(extent))
                others.append((place, extent))
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
    keys = {id(x) for *_, x in tensors}
    for place in itertools.chain(*_pairs):
        _hear_of_steps()
        if (place.key in keys or place.state is None) and (tensor := place.tensor()) is not None:
            place.state = _state_of(tensor)
    for pair in _pairs:
        _hear_of_writes(pair)


def note(source: tuple[nn.Module, str, Any], target: tuple[nn.Module, str, Any], view: View | None) -> None:
    """For two sharded parameters. With a `view`, `source` may be trained, and `target` follows it."""
    first, second = pair = _Place(*source), _Place(*target)
    first.state, second.state, first.view = _state_of(source[2]), _state_of(target[2]), view
    _pairs[:] = [*(old for old in _pairs if (old[0].key, old[1].key) != (first.key, second.key)), pair]
    _hear_of_steps()


def _forget_ended() -> None:
    _pairs[:] = [pair for pair in _pairs if _lasts(pair)]


def _tensors_of(owner: nn.Module) -> dict[str, Any]:
    return {**torch_private.parameters_of(owner), **torch_private.buffers_of(owner)}


@functools.cache
def _hear_of_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_step)
    register_optimizer_step_post_hook(_follow_step)


def _stepped_by(optimizer: Any) -> set[int]:
    return {id(x) for group in optimizer.param_groups for x in group["params"]} if _pairs else set()


@torch_private.breaks_the_graph
def _refuse_step(optimizer: Any, *_: Any) -> None:
    _forget_ended()
    stepped = _stepped_by(optimizer)
    for first, second in _pairs:
        tensors = first.tensor(), second.tensor()
        is_trained = any(id(x) in stepped and x.grad is not None for x in tensors[first.view is not None :])
        if is_trained and not torch_private.is_alias_of(*map(held_by, tensors)):
            raise _refusal(first, second, "this step would move them apart")


def _refusal(first: _Place, second: _Place, effect: str) -> ShardwiseRuntimeError:
    return ShardwiseRuntimeError(
        f"{first.label} and {second.label} are two tensors that share memory, which their shards do not, so {effect}. "
        "To tie them, give both modules one Parameter (b.weight = a.weight), also after load_state_dict(assign=True), "
        "or take the transpose in forward. To part them, clone() one."
    )


@torch_private.breaks_the_graph
@torch.no_grad()
def _follow_step(optimizer: Any, *_: Any) -> None:
    stepped = _stepped_by(optimizer)
    for first, second in _pairs:
        if first.view is not None and first.key in stepped and first.has_same_memory() and second.has_same_memory():
            second.tensor().copy_(first.view(first.tensor()))


def _hear_of_writes(pair: tuple[_Place, _Place]) -> None:
    for place in pair:
        if place.geometry is not None and isinstance(tensor := place.tensor(), DTensor):
            on_next_write(tensor, (pair, place), functools.partial(_on_write, pair, place, writes_to(tensor)))


def _on_write(pair: tuple[_Place, _Place], place: _Place, writes: int) -> None:
    """A load writes one after the other. So they are compared at the next forward, or once both are updated."""
    if not _lasts(pair) or writes_to(place.tensor()) == writes:  # listeners also hear of an assignment to `.data`
        return
    _hear_of_writes(pair)
    if pair not in _unsettled:
        owners: list[Any] = [each.owner() for each in pair]
        _unsettled[pair] = set(), [owner.register_forward_pre_hook(_before_forward) for owner in owners]
    _unsettled[pair][0].add(place)
    is_trained = any(local.is_leaf and local.grad is not None for local in (held_by(x.tensor()) for x in pair))
    if is_trained and len(_unsettled[pair][0]) == len(pair):
        _settle(pair)


def _lasts(pair: tuple[_Place, _Place]) -> bool:
    return all(place.has_same_memory() for place in pair)


@torch_private.breaks_the_graph
def _before_forward(module: nn.Module, args: Any) -> None:
    for pair in [pair for pair in _unsettled if any(place.owner() is module for place in pair)]:
        _settle(pair)


@torch.no_grad()
def _settle(pair: tuple[_Place, _Place]) -> None:
    if _lasts(pair) and not _agree(pair):
        raise _refusal(*pair, "an update has moved them apart")
    for hook in _unsettled.pop(pair)[1]:
        hook.remove()


def _agree(pair: tuple[_Place, _Place]) -> bool:
    """Whether the memory that they shared could hold the values of both."""
    tensors = [place.tensor() for place in pair]
    if any(x.is_meta for x in tensors):
        return True
    values = [(x.full_tensor() if isinstance(x, DTensor) else x).cpu() for x in tensors]
    geometries: list[Any] = [place.geometry for place in pair]
    # `can_hold` reads only where its targets lie, so the pages of these are never touched.
    targets = [x.new_empty(0).set_(torch.UntypedStorage(), g[2], g[0], g[1]) for x, g in zip(values, geometries)]
    return overlaps.can_hold(targets, values)
