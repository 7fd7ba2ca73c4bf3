"""What a function of the program reads and writes besides its arguments: globals, closures, attributes and items."""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.models.data import contents
from shardwise.tensor.inner import writes_to

_DEPTH = 8
_KEYS = 1024  # of a dict, whose values are watched
_SMALL = 2**16  # elements of an array whose values are kept
_MISSING = object()


class _Variable(NamedTuple):
    """An item of a dict, or an attribute that an object has itself."""

    holder: Any
    key: Any

    def read(self) -> list[Any]:
        if isinstance(self.holder, types.CellType):
            return [_MISSING if self.holder == types.CellType() else self.holder.cell_contents]
        return [(self.holder if isinstance(self.holder, dict) else vars(self.holder)).get(self.key, _MISSING)]

    def is_still(self, values: list[Any]) -> bool:
        return self.read()[0] is values[0]

    def restore(self, values: list[Any]) -> None:
        put, remove = (operator.setitem, operator.delitem) if isinstance(self.holder, dict) else (setattr, delattr)
        remove(self.holder, self.key) if values[0] is _MISSING else put(self.holder, self.key, values[0])


class _Members(NamedTuple):
    """Of a list, a set or a deque, or the keys of a dict."""

    holder: Any

    def read(self) -> list[Any]:
        return list(self.holder)

    def is_still(self, values: list[Any]) -> bool:
        return len(self.holder) == len(values) and all(map(operator.is_, self.holder, values))

    def restore(self, values: list[Any]) -> None:
        if isinstance(self.holder, dict):
            for key in self.holder.keys() - values:
                del self.holder[key]
        else:
            self.holder.clear()
            (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(values)


class _Elements(NamedTuple):
    """Of a tensor or an array."""

    holder: Any

    def read(self) -> list[Any]:
        x = self.holder
        if isinstance(x, np.ndarray):
            return [x.tobytes(), x.copy()]
        return [writes_to(x), x.detach().clone() if type(x) is Tensor and x.numel() <= _SMALL else None]

    def is_still(self, values: list[Any]) -> bool:
        x = self.holder
        return bool((x.tobytes() if isinstance(x, np.ndarray) else writes_to(x)) == values[0])

    def restore(self, values: list[Any]) -> None:
        if values[1] is not None:
            with torch.no_grad():
                self.holder[...] = values[1]


class Variables:
    """Their values at one moment. Of objects, such as `arguments`, only the attributes that the code names count."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._names: set[str] = set()
        known = -1
        while known < len(self._names):  # a function that is found late may name attributes of an earlier object
            known, places = len(self._names), self._search([function, *arguments])
        self._values = [(place, place.read()) for place in places]

    def _search(self, level: list[Any]) -> list[Any]:
        places: list[Any] = []
        seen: dict[int, Any] = {}
        for _ in range(_DEPTH):
            level = list({id(value): value for value in level if id(value) not in seen}.values())
            seen.update((id(value), value) for value in level)
            found = [place for value in level for place in self._places_in(value)]
            level = [part for value in level for part in _fixed_parts(value)]
            level += [x for place in found if not isinstance(place, _Elements) for x in place.read()[: contents.WIDTH]]
            places += found
        return places

    def _places_in(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.size <= _SMALL):
            yield _Elements(value)
        elif isinstance(value, dict | list | set | deque):
            yield _Members(value)
            if isinstance(value, dict):
                yield from (_Variable(value, key) for key in itertools.islice(value, _KEYS))
        elif isinstance(value, types.FunctionType | type | types.ModuleType) and not _is_the_programs(value):
            return
        elif not _is_ours(type(value).__module__) and hasattr(value, "__dict__"):
            if isinstance(value, types.FunctionType):
                loaded, names = contents.names_in(value.__code__)
                self._names.update(names, (x for x in value.__code__.co_consts if isinstance(x, str)))  # for getattr
                yield from (_Variable(value.__globals__, name) for name in dict.fromkeys(loaded))
                yield from (_Variable(cell, "cell_contents") for cell in value.__closure__ or ())
            yield from (_Variable(value, name) for name in self._names if name.isidentifier())

    def have_changed(self) -> bool:
        return not all(place.is_still(values) for place, values in self._values)

    def have_gained_data(self) -> bool:
        """Whether tensors or floats have been stored since. Counts and shapes are no data."""
        for place, values in self._values:
            if not place.is_still(values):
                old = set(map(id, values))
                new = [x for x in place.read() if id(x) not in old]
                if isinstance(place, _Members) and isinstance(place.holder, dict):
                    new = [place.holder[key] for key in new]
                if isinstance(place, _Elements) or _is_data(new):
                    return True
        return False

    def restore(self) -> None:
        """Those that it puts back are no longer watched: the function itself changes them."""
        watched = [entry for entry in self._values if entry[0].is_still(entry[1])]
        for place, values in self._values:
            if not place.is_still(values):
                place.restore(values)
        self._values = watched


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | np.ndarray | np.floating | float)


def _fixed_parts(value: Any) -> Iterable[Any]:
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, tuple):
        return value[: contents.WIDTH]
    if isinstance(value, types.FunctionType):
        return value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None)
    return [x for kind in type(value).__mro__ if _is_the_programs(kind) for x in (kind, vars(kind).get("__call__"))]


def _is_the_programs(value: Any) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return contents.is_own(module) and not _is_ours(module)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "shardwise"
