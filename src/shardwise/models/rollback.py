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
from shardwise.models.changes import Change, State, has_state
from shardwise.models.data import generators
from shardwise.models.walk import Table, Watch

_WIDTH = 1 << 16  # items of a container
_COPIED = 1 << 26  # bytes of tensors, the smallest first
_CACHE = type(functools.cache(len))
_CODE = (types.ModuleType, types.FunctionType, type)


@contextlib.contextmanager
def rolled_back(model: nn.Module, *functions: Any) -> Iterator[None]:
    """After the block, all that these can reach is as it was, and so are the host's random generators."""
    modules = list(model.modules())
    found = _Reachable([*modules, *functions], by_name=True, width=_WIDTH)
    states = [State.of(x) for x in found.objects if has_state(x)]
    copies = [(x, x.clone()) for x in _writable(found.objects)]
    caches = [(x, x.cache_info()) for x in {*_caches_beside(modules), *(x for x in found.objects if type(x) is _CACHE)}]
    try:
        with generators.forked():
            yield
    finally:
        for table, entries in found.tables:
            if change := table.change_since(entries):
                old = {key: entries[key] for key in (*change.new, *change.gone) if key in entries}
                # An import happens only once, so what it has added stays.
                added = (key for key, x in change.new.items() if key not in entries and not isinstance(x, _CODE))
                Change(table.holder, old, tuple(added)).apply()
        for state in states:
            state.apply()
        for tensor, before in copies:
            if not overlaps.same_bits(tensor, before):
                tensor.copy_(before)
        for cache, info in caches:  # it cannot forget a single entry
            if cache.cache_info().misses != info.misses and (not info.currsize or leaves(gc.get_referents(cache))):
                cache.cache_clear()


class _Reachable(Watch):
    """A library's module, such as a metric, keeps its state in attributes that the program never names."""

    def _tables_of(self, value: Any, path: str) -> Iterator[Table]:
        yield from super()._tables_of(value, path)
        if isinstance(value, nn.Module):
            yield Table(value, path)
            yield Table(torch_private.buffers_of(value), path)
            yield Table(dict(value.named_modules()), path)


def _writable(objects: list[Any]) -> Iterator[Tensor]:
    """The data of plain tensors that no optimizer updates. A write through `.data` shows only in their values."""
    parameters = (x for each in objects if isinstance(each, nn.Module) for x in each.parameters(recurse=False))
    tensors = {id(x): x for x in (*objects, *parameters) if type(x) in (Tensor, nn.Parameter)}.values()
    dense = (x for x in tensors if x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_meta))
    room = _COPIED
    for x in sorted((x for x in dense if not (x.requires_grad or x.is_inference())), key=lambda x: x.nbytes):
        if (room := room - x.nbytes) >= 0 and 0 not in x.stride():
            yield x.data


def _caches_beside(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """A library's code is not searched, but its caches of masks and tables are mostly in the file of its layers."""
    for kind in {base for module in modules for base in type(module).__mro__}:
        for space in (kind, sys.modules.get(kind.__module__, kind)):
            functions = (x.__func__ if type(x) is staticmethod else x for x in list(vars(space).values()))
            yield from (x for x in functions if type(x) is _CACHE)
