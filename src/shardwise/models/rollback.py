"""Running the program's code for a trial, and undoing what it did to Python state.

A copy of a model shares globals, classes and closures with the model. So a trial could leave its zeros in a cached
mask, add to a list of auxiliary losses, or advance a counter.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import overlaps, torch_private
from shardwise.base.arguments import leaves
from shardwise.comm.job.caller import is_users_module
from shardwise.models.changes import Change, State, has_state
from shardwise.models.data import generators
from shardwise.models.walk import Table, Watch
from shardwise.parallel.write_back import is_ours

_WIDTH = 1 << 16  # items of a container
_COPIED = 1 << 26  # bytes of tensors, the smallest first
_CACHE = type(functools.cache(len))
_CODE = (types.ModuleType, types.FunctionType, type)


@contextlib.contextmanager
def rolled_back(model: nn.Module, *functions: Any) -> Iterator[None]:
    """After the block, all that these can reach is as it was, and so are the host's random generators."""
    modules = list(model.modules())
    found = _Reachable(modules, functions)
    states = [State.of(x) for x in found.objects if has_state(x)]
    slots = [entry for x in found.objects for entry in _slots_of(x)]
    memories = [(x, x.data) for x in _plain_tensors(found.objects)]
    copies = [(data, data.clone()) for data in _writable(memories)]
    caches = [(x, x.cache_info()) for x in {*_caches_beside(modules), *(x for x in found.objects if type(x) is _CACHE)}]
    try:
        with generators.forked():
            yield
    finally:
        for table, entries in found.tables:
            if change := table.change_since(entries):
                old = {key: entries[key] for key in (*change.new, *change.gone) if key in entries}
                added = (key for key, x in change.new.items() if key not in entries and not _stays(key, x))
                Change(table.holder, old, tuple(added)).apply()
        for state in states:
            state.apply()
        for slot, owner, value in slots:
            slot.__set__(owner, value)
        for tensor, data in memories:
            if not torch_private.is_alias_of(tensor, data):
                tensor.data = data
        for tensor, before in copies:
            if not overlaps.same_bits(tensor, before):
                tensor.copy_(before)
        for cache, info in caches:  # it cannot forget a single entry
            if cache.cache_info().misses != info.misses and (not info.currsize or leaves(gc.get_referents(cache))):
                cache.cache_clear()


class _Reachable(Watch):
    """A library's module, such as a metric, keeps its state in attributes that the program never names."""

    implicit = (*Watch.implicit, "__enter__", "__exit__", "__new__", "__next__", "__setitem__", "data")  # a UserDict's
    followed = 256  # a list may have an entry for each layer

    def __init__(self, modules: list[nn.Module], functions: Iterable[Any]) -> None:
        self._own = set(map(id, modules))
        super().__init__([*modules, *functions], by_name=True, width=_WIDTH)

    def _fixed_parts(self, value: Any, path: str) -> list[tuple[str, Any]]:
        parts = [*super()._fixed_parts(value, path), *((path, x) for *_, x in _slots_of(value))]
        if isinstance(value, types.FunctionType) and self._reads(value):  # it may import one of the program's modules
            names = (name for name in value.__code__.co_names if name in sys.modules and is_users_module(name))
            parts += ((name, sys.modules[name]) for name in names)
        return parts

    def _tables_of(self, value: Any, path: str) -> Iterator[Table]:
        yield from super()._tables_of(value, path)
        if isinstance(value, nn.Module) and id(value) not in self._own:  # such as a teacher that forward moves
            tables = torch_private.parameters_of(value), *torch_private.call_hooks_of(value)
            yield from (Table(table, path) for table in tables)
        if isinstance(value, nn.Module):
            yield Table(value, path)
            yield Table(torch_private.buffers_of(value), path)
            yield Table(dict(value.named_modules()), path)


def _stays(key: Any, added: Any) -> bool:
    """An import happens only once, and so does the registration of one of our hooks."""
    return isinstance(added, _CODE) if isinstance(key, str) else callable(added) and is_ours(added)


def _slots_of(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """For each of its `__slots__` that is set: the descriptor, the object itself, and what the slot holds."""
    for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
        for slot in vars(kind).values() if is_users_module(kind.__module__) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield slot, value, slot.__get__(value)


def _plain_tensors(objects: list[Any]) -> Iterator[Tensor]:
    parameters = (x for each in objects if isinstance(each, nn.Module) for x in each.parameters(recurse=False))
    tensors = {id(x): x for x in (*objects, *parameters) if type(x) in (Tensor, nn.Parameter)}.values()
    dense = (x for x in tensors if x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_meta))
    return (x for x in dense if not x.is_inference())


def _writable(memories: list[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    """The data of those that no optimizer updates. A write through `.data` shows only in their values."""
    room = _COPIED
    for data in sorted((data for x, data in memories if not x.requires_grad), key=lambda data: data.nbytes):
        if (room := room - data.nbytes) >= 0 and 0 not in data.stride():
            yield data


def _caches_beside(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """A library's code is not searched, but its caches of masks and tables are mostly in the file of its layers."""
    for kind in {base for module in modules for base in type(module).__mro__}:
        for space in (kind, sys.modules.get(kind.__module__, kind)):
            functions = (x.__func__ if type(x) is staticmethod else x for x in list(vars(space).values()))
            yield from (x for x in functions if type(x) is _CACHE)
