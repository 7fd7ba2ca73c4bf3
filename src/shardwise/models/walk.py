"""Finding the Python state that some code can reach, and noticing that it has changed.

A `Walk` goes from a few roots through items and attributes. A `Watch` also follows code: through closures, globals,
defaults and classes.
"""

from __future__ import annotations

import copy
import dis
import functools
import itertools
import math
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.base import memory
from shardwise.base.dispatch_state import without_modes
from shardwise.comm.job.caller import is_users, is_users_module
from shardwise.models.changes import CONTAINERS, GENERATORS, SMALL_ARRAY, Change, State, entries_of, has_state
from shardwise.models.pp.remote import Remote
from shardwise.tensor.inner import writes_to

DEPTH, WIDTH = 8, 32  # a search through code must not visit each of a million rows
ATTRIBUTES = ...  # in a path, it leads to those of a container

_ATOMS = {int, float, bool, str, bytes, complex, type(None)}
_BARE = {*CONTAINERS, OrderedDict}
_IMPLICIT = ("__call__", "forward", "__getitem__", "__getitems__", "__wrapped__")  # code uses these without naming them
# Of a library's globals and class attributes, only these count. A search through all its code would find too much.
_SHARED = (*GENERATORS, Iterator, list, dict, set, int, float)
_SMALL_TENSOR = 1024  # elements


class Table(NamedTuple):
    """Some entries of one object: those with these `keys`, or else the first `width`."""

    holder: Any
    path: Any
    keys: Collection[str] | None = None
    width: int | None = None

    def read(self) -> dict[Any, Any]:
        if self.keys is None:
            return entries_of(self.holder, self.width)
        entries = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return {key: entries[key] for key in self.keys if key in entries}

    def change_since(self, before: dict[Any, Any]) -> Change | None:
        if isinstance(self.holder, tuple):
            return None
        now = self.read()
        if len(now) == len(before) and all(map(operator.is_, (*now, *now.values()), (*before, *before.values()))):
            return None
        new = {key: item for key, item in now.items() if key not in before or before[key] is not item}
        gone = tuple(before.keys() - now.keys())
        return Change(self.holder, new, gone) if new or gone else None


class Walk:
    """What some objects hold at one moment. It keeps references, and copies nothing large.

    Args:
        may_open: Whether to look into the object at a path. A root is always opened.

    Attributes:
        paths: By the id of each object that it has found, the keys that lead there.
        tables: Each with the entries that it had.
    """

    def __init__(self, may_open: Callable[[Any, Any], bool]) -> None:
        self.paths: dict[int, Any] = {}
        self.objects: list[Any] = []
        self.tables: list[tuple[Table, dict[Any, Any]]] = []
        self._may_open = may_open

    def _search(self, level: list[tuple[Any, Any]], depth: float = math.inf, width: int | None = None) -> None:
        """From these roots, each with its path. Of a container, it follows the first `width` items."""
        paths = self.paths
        paths.update((id(root), path) for root, path in level)
        self.objects += [root for root, _ in level]
        while level and depth:
            tables = [(table, table.read()) for value, path in level for table in self._tables_of(value, path)]
            self.tables += tables
            level, depth = [], depth - 1
            for table, entries in tables:
                for key, item in itertools.islice(entries.items(), width if table.width else None):
                    if type(item) not in _ATOMS and id(item) not in paths:
                        path = paths[id(item)] = self.path_in(table, key)
                        self.objects.append(item)
                        if _can_open(item) and self._may_open(item, path):
                            level.append((item, path))

    def _tables_of(self, value: Any, path: Any) -> Iterator[Table]:
        yield Table(value, path)
        if type(value) not in _BARE and isinstance(value, CONTAINERS) and hasattr(value, "__dict__"):
            self.paths[id(vars(value))] = (*path, ATTRIBUTES)
            yield Table(vars(value), (*path, ATTRIBUTES))

    def path_in(self, table: Table, key: Any) -> Any:
        return (*table.path, key)

    def changes(self) -> list[Change]:
        return [change for table, before in self.tables if (change := table.change_since(before))]


def _can_open(value: Any) -> bool:
    if isinstance(value, (*CONTAINERS, nn.Module)):
        return True
    return not isinstance(value, Tensor) and str(type(value).__module__).partition(".")[0] != "shardwise"


class Watch(Walk):
    """A walk that follows code too. Its paths are names for messages.

    Args:
        by_name: It reads only the program's code, and sees only the attributes which that names. So a trainer's method
            leads to the generator that it mentions, and not to its progress bar.
        width: The items of a container that are watched. Beyond those, only its length is.
        small: The bytes of the largest array that is watched.

    Attributes:
        stamps: The objects that can change otherwise than in their entries, each with its `stamp_of`.
    """

    implicit: tuple[str, ...] = _IMPLICIT
    followed = WIDTH  # items of a container

    def __init__(
        self,
        roots: Sequence[Any],
        *,
        by_name: bool,
        may_open: Callable[[Any, Any], bool] = lambda *_: True,
        width: int = WIDTH,
        small: int = SMALL_ARRAY,
    ) -> None:
        self._by_name, self._width, self._small = by_name, width, small
        self._names, self._fewest_used = dict.fromkeys(self.implicit), 0.0
        while self._fewest_used < len(self._names):  # code that is found late may name attributes of an earlier object
            super().__init__(may_open)
            self._fewest_used, self._classes = math.inf, set[int]()
            self._search([(root, "") for root in roots], DEPTH, self.followed)
        self.stamps = [(x, stamp) for x in self.objects if (stamp := self.stamp_of(x)) is not None]

    def path_in(self, table: Table, key: Any) -> str:
        if isinstance(table.holder, types.CellType):
            return str(table.path)
        if not table.width:
            return f"{table.path}.{key}".lstrip(".")
        return f"{table.path}[{repr(key) if type(key) in _ATOMS else object.__repr__(key)}]"

    def _named(self, holder: Any, path: str) -> Table:
        self._fewest_used = min(self._fewest_used, len(self._names))
        return Table(holder, path, self._names)

    def _tables_of(self, value: Any, path: str) -> Iterator[Table]:
        if isinstance(value, types.ModuleType):
            yield from [self._named(vars(value), path)] if is_users_module(value.__name__) else ()
            return
        yield from (Table(types.CellType(part), name) for name, part in self._fixed_parts(value, path))
        if isinstance(value, types.FunctionType):
            yield from self._variables(value)
        elif isinstance(value, CONTAINERS):
            yield Table(value, path, width=self._width)
        elif isinstance(value, nn.Module) and self._by_name:
            yield self._named(dict(value.named_children()), path)
        if type(value) not in _BARE:
            if type(getattr(value, "__dict__", None)) is dict:
                yield self._named(vars(value), path) if self._by_name else Table(vars(value), path)
            yield from self._members(value if isinstance(value, type) else type(value), path)

    def _fixed_parts(self, value: Any, path: str) -> list[tuple[str, Any]]:
        """What it holds in no entry."""
        if isinstance(value, types.MethodType):
            return [(path or "self", value.__self__), (path, value.__func__)]
        if isinstance(value, staticmethod | classmethod | property):
            return [(path, value.fget if isinstance(value, property) else value.__func__)]
        if isinstance(value, functools.partial):
            return [(path or "argument", x) for x in (value.func, *value.args, *value.keywords.values())]
        if isinstance(value, types.FunctionType) and self._reads(value):
            defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            return [(f"a default of {value.__name__}", x) for x in defaults if type(x) not in _ATOMS]
        if isinstance(value, nn.Module) and self._by_name and all(self._may_open(x, path) for x in value.modules()):
            return [(f"{path}.{name}".lstrip("."), x) for name, x in value.named_buffers()]  # PyTorch's code names them
        return []

    def _reads(self, function: types.FunctionType) -> bool:
        return not self._by_name or is_users(function.__code__.co_filename)

    def _variables(self, function: types.FunctionType) -> Iterator[Table]:
        if self._reads(function):
            code, space = function.__code__, function.__globals__
            of_globals, names = _names_in(code)
            if is_users(code.co_filename):
                self._names.update(dict.fromkeys(names))
            else:
                of_globals = [name for name in of_globals if isinstance(space.get(name), _SHARED)]
            yield Table(space, "", of_globals)
            yield from map(Table, function.__closure__ or (), code.co_freevars)

    def _members(self, kind: type, path: str) -> Iterator[Table]:
        """Those of a class and its bases, apart from the likes of `__init__`."""
        for base in kind.__mro__:
            if base.__module__ == "builtins" or id(base) in self._classes:
                continue
            self._classes.add(id(base))
            is_own = is_users_module(base.__module__)
            if is_own and self._by_name:
                yield self._named(base, path)
                continue
            names = self._named(base, path).read() if self._by_name else vars(base)
            keys = [x for x in names if not x.startswith("__") and (is_own or isinstance(names[x], _SHARED))]
            yield Table(base, path, [*keys, *self.implicit])

    def stamp_of(self, value: Any) -> Any:
        """Something that a write to `value` changes, other than one to an entry. None if there is no such write."""
        if isinstance(value, Tensor):
            return None if isinstance(value, Remote) else without_modes(_stamp_of_tensor, value)
        if isinstance(value, CONTAINERS) or (isinstance(value, set) and len(value) > self._width):
            return None if isinstance(value, tuple) else len(value)
        if isinstance(value, np.ndarray) and value.nbytes <= self._small:
            return value.tobytes()
        return State.of(value).value if has_state(value, self._small) else None

    def written(self) -> list[tuple[Any, Any]]:
        """The `stamps` that are out of date."""
        return [(value, stamp) for value, stamp in self.stamps if self.stamp_of(value) != stamp]

    def has_changed(self) -> bool:
        return any(table.change_since(before) for table, before in self.tables) or bool(self.written())

    def read_again(self) -> Self:
        """The same objects, as they are now."""
        watch = copy.copy(self)
        watch.tables = [(table, table.read()) for table, _ in self.tables]
        watch.stamps = [(value, self.stamp_of(value)) for value, _ in self.stamps]
        return watch


def _stamp_of_tensor(x: Tensor) -> tuple[int, bytes | None]:
    """No version counts a write through `.data` or NumPy. A digest shows one, where that is cheap."""
    is_plain = type(x) is Tensor and x.is_cpu and x.layout is torch.strided and not (x.is_nested or x.is_quantized)
    return writes_to(x), memory.digest(x) if is_plain and x.numel() <= _SMALL_TENSOR else None


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Those of globals, and all, with the strings that `getattr` may get. A lambda in it has code of its own."""
    of_globals = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            of_globals += _names_in(constant)[0]
            names += _names_in(constant)[1]
        elif isinstance(constant, str) and constant.isidentifier():
            names.append(constant)
    return list(dict.fromkeys(of_globals)), names
