"""Reading the state of one Python object, and putting it back.

A container or an ordinary object has *entries*: its items, or its attributes. A few others have only a `State`.
"""

from __future__ import annotations

import ctypes
import itertools
import pickle
import random
import types
from collections import OrderedDict, deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
CONTAINERS = (dict, list, tuple, deque)
SMALL_ARRAY = 1 << 16  # bytes

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# The global generators go by name, since every rank has its own.
_STREAMS: dict[str, Any] = {"random": random.getstate.__self__, "numpy.random": np.random.get_state.__self__}  # type: ignore[attr-defined]
_last_read: dict[str, tuple[Any, Any]] = {}  # for each of those, its fingerprint and its state


class Absent:
    """In place of an object that only the rank which made the call has."""


def entries_of(value: Any, width: int | None = None) -> dict[Any, Any]:
    """A copy of what it holds directly, up to `width` items. A subclass's own methods may be a dataset's."""
    if isinstance(value, dict):
        return dict(itertools.islice((OrderedDict if isinstance(value, OrderedDict) else dict).items(value), width))
    if isinstance(value, CONTAINERS):
        return dict(enumerate(itertools.islice(list.__iter__(value) if isinstance(value, list) else value, width)))
    if isinstance(value, nn.Module):
        return {name: vars(value)[name] for name in vars(value).keys() - _OF_EVERY_MODULE}
    if isinstance(value, types.CellType):
        try:
            return {"cell_contents": value.cell_contents}
        except ValueError:  # it has not been assigned yet
            return {}
    return dict(vars(value))


def put(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, type | types.CellType):
        setattr(container, key, value)
    else:
        (container if isinstance(container, dict | list) else vars(container))[key] = value


def refill(container: Any, entries: dict[Any, Any]) -> None:
    """Gives it these entries, in their order."""
    now = entries_of(container)
    if list(now) == list(entries) and all(now[key] is item for key, item in entries.items()):
        return
    if isinstance(container, dict):
        container.clear()
    Change(container, entries, tuple(now.keys() - entries.keys())).apply()


class Change(NamedTuple):
    container: Any
    new: dict[Any, Any]
    gone: tuple[Any, ...]

    def apply(self) -> None:
        container = self.container
        if container is Absent:
            return
        if isinstance(container, list | deque):
            items, gone = entries_of(container) | self.new, set(self.gone)
            container.clear()
            container.extend(item for index, item in items.items() if index not in gone)
            return
        for key in entries_of(container).keys() & self.gone if self.gone else ():
            if isinstance(container, type | types.CellType):
                delattr(container, key)
            else:
                del (container if isinstance(container, dict) else vars(container))[key]
        for key, value in self.new.items():
            if value is not Absent:
                put(container, key, value)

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
        if isinstance(owner, str):
            return State(owner, _state_of_stream(owner))
        if isinstance(owner, set):
            return State(owner, frozenset(owner))
        if isinstance(owner, np.ndarray):
            return State(owner, owner.tobytes())
        if isinstance(owner, torch.Generator):
            return State(owner, owner.get_state().numpy().tobytes())
        if isinstance(owner, np.random.Generator):
            return State(owner, pickle.dumps(owner.bit_generator.state))
        if isinstance(owner, np.random.RandomState):
            return State(owner, pickle.dumps(owner.get_state(legacy=False)))
        return State(owner, owner.getstate())

    def apply(self) -> None:
        owner, value = self
        if owner is Absent or State.of(owner).value == value:
            return
        owner = _STREAMS[owner] if isinstance(owner, str) else owner
        if isinstance(owner, set):
            owner.intersection_update(value)
            owner.update(value)
        elif isinstance(owner, np.ndarray):
            owner[...] = np.frombuffer(value, owner.dtype).reshape(owner.shape)
        elif isinstance(owner, torch.Generator):
            owner.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
        elif isinstance(owner, np.random.Generator):
            owner.bit_generator.state = pickle.loads(value)
        elif isinstance(owner, np.random.RandomState):
            owner.set_state(pickle.loads(value))
        else:
            owner.setstate(value)

    def undoing(self) -> State:
        """To be called before `apply`."""
        return self if self.owner is Absent else State.of(self.owner)


def has_state(value: Any, small: int = SMALL_ARRAY) -> bool:
    if isinstance(value, np.ndarray):
        return value.nbytes <= small and not value.dtype.hasobject
    return isinstance(value, (set, *GENERATORS)) and not isinstance(value, random.SystemRandom)


def global_streams() -> list[State]:
    """Python's and NumPy's."""
    return list(map(State.of, _STREAMS))


def _state_of_stream(name: str) -> Any:
    """Reading one takes longer than a small block does, and few blocks draw. So a reading is kept until one does.

    A Mersenne Twister has its state inside the object. Both libraries also keep a spare normal deviate.
    """
    stream = _STREAMS[name]
    if name == "random":
        fingerprint = _memory_of(stream), stream.gauss_next
    elif type(bits := np.random.get_bit_generator()) is np.random.MT19937:  # type: ignore[attr-defined]
        fingerprint = _memory_of(stream), _memory_of(bits)
    else:
        return State.of(stream).value
    last = _last_read.get(name)
    if last is None or last[0] != fingerprint:
        last = _last_read[name] = fingerprint, State.of(stream).value
    return last[1]


def _memory_of(value: Any) -> bytes:
    """Without the header, which counts references."""
    return ctypes.string_at(id(value) + object.__basicsize__, type(value).__basicsize__ - object.__basicsize__)
