"""What a call can read and change beside its operands: the containers that it was given, and its modules' attributes.

A block appends to a list of skip connections, fills a KV cache, leaves an auxiliary loss on itself, or draws from a
generator. A recomputation must find all that as the block did. Ranks of a pipeline that skip the block must see what it
changed. They have objects of their own in the same places, so each goes by its *path*.
"""

from __future__ import annotations

import collections
import pickle
import random
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.models.data.contents import GENERATORS

Path = tuple[Hashable, ...]

_ATOMS = {int, float, bool, str, bytes, complex, type(None)}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CLOSED = ("shardwise", "logging", "threading", "weakref", "enum", "numpy")  # packages whose objects are not opened
_GLOBAL_STREAMS = ("random", "numpy.random")  # by name, since they have no path
_SMALL_ARRAY = 1 << 16  # bytes


class Absent:
    """In place of an object that only the rank which made the call has."""


class Change(NamedTuple):
    container: Any
    new: dict[Any, Any]
    gone: tuple[Any, ...]

    def apply(self) -> None:
        container = self.container
        if container is Absent:
            return
        if isinstance(container, list | collections.deque):
            items = entries_of(container) | self.new
            container.clear()
            container.extend(item for index, item in items.items() if index not in self.gone)
            return
        table = container if isinstance(container, dict) else vars(container)
        for key in self.gone:
            if key in table:
                del table[key]
        for key, value in self.new.items():
            if value is not Absent:
                table[key] = value

    def undoing(self) -> Change:
        """To be called before `apply`."""
        now = {} if self.container is Absent else entries_of(self.container)
        kept = {key: now[key] for key in (*self.new, *self.gone) if key in now}
        return Change(self.container, kept, tuple(key for key in self.new if key not in now))


class State(NamedTuple):
    """Of an object that has no entries to go by: a generator, a set, or a small array of NumPy."""

    owner: Any
    value: Any

    @staticmethod
    def of(owner: Any) -> State:
        if isinstance(owner, set):
            return State(owner, frozenset(owner))
        if isinstance(owner, np.ndarray):
            return State(owner, owner.tobytes())
        if isinstance(owner, torch.Generator):
            return State(owner, owner.get_state().numpy().tobytes())
        if isinstance(owner, np.random.Generator):
            return State(owner, pickle.dumps(owner.bit_generator.state))
        stream = _stream(owner)
        return State(owner, stream.getstate() if hasattr(stream, "getstate") else pickle.dumps(stream.get_state(False)))

    def apply(self) -> None:
        owner, value = self
        if owner is Absent or State.of(owner).value == value:
            return
        if isinstance(owner, set):
            owner.intersection_update(value)
            owner.update(value)
        elif isinstance(owner, np.ndarray):
            owner[...] = np.frombuffer(value, owner.dtype).reshape(owner.shape)
        elif isinstance(owner, torch.Generator):
            owner.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
        elif isinstance(owner, np.random.Generator):
            owner.bit_generator.state = pickle.loads(value)
        elif hasattr(stream := _stream(owner), "setstate"):
            stream.setstate(value)
        else:
            stream.set_state(pickle.loads(value))

    def undoing(self) -> State:
        """To be called before `apply`."""
        return self if self.owner is Absent else State.of(self.owner)


def _stream(owner: Any) -> Any:
    return (random, np.random)[_GLOBAL_STREAMS.index(owner)] if isinstance(owner, str) else owner


def _has_state(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.nbytes <= _SMALL_ARRAY and not value.dtype.hasobject
    return isinstance(value, (set, *GENERATORS)) and not isinstance(value, random.SystemRandom)


def entries_of(value: Any) -> dict[Any, Any]:
    """A copy of what a container, or an object, holds directly."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, nn.Module):
        return {name: vars(value)[name] for name in vars(value).keys() - _OF_EVERY_MODULE}
    return dict(vars(value))


def refill(container: Any, entries: dict[Any, Any]) -> None:
    """Gives it these entries, in their order."""
    now = entries_of(container)
    if list(now) == list(entries) and all(now[key] is item for key, item in entries.items()):
        return
    if isinstance(container, list | collections.deque):
        container.clear()
        container.extend(entries.values())
    elif isinstance(container, dict):
        container.clear()
        for key, item in entries.items():  # some subclasses refuse `update`
            container[key] = item
    else:
        for key in now.keys() - entries.keys():
            del vars(container)[key]
        vars(container).update(entries)


def _can_open(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | collections.deque):
        return True
    is_opaque = callable(value) or isinstance(value, Tensor | types.ModuleType) or not hasattr(value, "__dict__")
    return not is_opaque and type(value).__module__.partition(".")[0] not in _CLOSED


class Surroundings:
    """The state before a call.

    Args:
        modules: By their names within the one that is called.
        may_open: Whether to look into the object at a path. That of an argument starts with None.
    """

    def __init__(
        self, arguments: Any, modules: dict[str, nn.Module], may_open: Callable[[Any, Path], bool] = lambda *_: True
    ) -> None:
        self.paths: dict[int, Path] = {}  # by id
        self.tensors: list[Tensor] = []
        self.opened: list[tuple[Any, dict[Any, Any]]] = []
        self.states = list(map(State.of, _GLOBAL_STREAMS)) if modules else []
        self._may_open = may_open
        self.paths.update((id(module), (name,)) for name, module in modules.items())
        self._visit(arguments, (None,))
        for name, module in modules.items():
            self._open(module, (name,))

    def _visit(self, value: Any, path: Path) -> None:
        if type(value) in _ATOMS or id(value) in self.paths:
            return
        self.paths[id(value)] = path
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif _has_state(value):
            self.states.append(State.of(value))
        elif _can_open(value) and self._may_open(value, path):
            self._open(value, path)

    def _open(self, container: Any, path: Path) -> None:
        entries = entries_of(container)
        self.opened.append((container, entries))
        for key, item in entries.items():
            if type(item) not in _ATOMS:
                self._visit(item, (*path, key))

    def places(self) -> Iterator[tuple[Any, Any, Tensor]]:
        """Each tensor that can be replaced, with its container and its key there."""
        for container, entries in self.opened:
            if not isinstance(container, tuple):
                yield from ((container, key, item) for key, item in entries.items() if isinstance(item, Tensor))

    def changes(self) -> list[Change]:
        found = []
        for container, before in self.opened:
            if isinstance(container, tuple):
                continue
            now = entries_of(container)
            new = {key: item for key, item in now.items() if key not in before or before[key] is not item}
            gone = tuple(before.keys() - now.keys())
            if new or gone:
                found.append(Change(container, new, gone))
        return found

    def new_states(self) -> list[State]:
        return [now for before in self.states if (now := State.of(before.owner)).value != before.value]


def follow(path: Path, arguments: Any, module: Any) -> Any:
    """This rank's object at `path`."""
    try:
        value = arguments if path[0] is None else module.get_submodule(path[0])
        for key in path[1:]:
            is_indexed = isinstance(value, dict | list | tuple | collections.deque)
            value = value[key] if is_indexed else vars(value)[key]
    except (LookupError, AttributeError, TypeError):
        return Absent
    return value


class BufferChange(NamedTuple):
    """A module has assigned to a buffer."""

    container: nn.Module
    name: str
    value: Tensor | None

    def apply(self) -> None:
        torch_private.buffers_of(self.container)[self.name] = self.value
