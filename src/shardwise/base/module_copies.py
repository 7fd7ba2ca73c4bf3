"""A copy of a module without its weights, on which code can run without a trace on the module itself."""

from __future__ import annotations

import copy
import functools
import operator
from collections import ChainMap, OrderedDict
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from shardwise.base import torch_private

M = TypeVar("M", bound=nn.Module)


def copy_without_weights(module: M, substitute: Callable[[Tensor], Tensor], *, deep: bool) -> M:
    """A copy of `module` and its submodules that has no hooks, and `substitute(x)` for each tensor `x` that they hold.

    Tied tensors stay tied. With `deep` the other attributes are copied too, as a forward needs: it may fill a cache, or
    call a method that is bound to the module. Without it they are shared, as a sharded module needs: its attributes
    lead to the whole model, with the weights.
    """
    parts = {id(part): part for part in module.modules()}
    memo: dict[int, Any] = {}  # as in `copy.deepcopy`: what the copy has in place of the object with this id
    for part in parts.values():
        memo.update({id(hooks): OrderedDict() for hooks in torch_private.call_hooks_of(part)})
        for value in (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()):
            if isinstance(value, Tensor) and id(value) not in memo:
                memo[id(value)] = substitute(value)
    if deep:
        try:
            twin = copy.deepcopy(module, done := dict(memo))
        except Exception:
            _spare([vars(part) for part in parts.values()], memo, ChainMap(memo, parts), substitute)
            twin = copy.deepcopy(module, done := memo)
        for part in twin.modules():
            _rebind_in(vars(part), done)
        return twin

    def shallow(value: Any) -> Any:
        if id(value) in memo:
            return memo[id(value)]
        if isinstance(value, dict):  # a module keeps its tensors and its children in dicts
            return {key: shallow(inner) for key, inner in value.items()}
        if isinstance(value, Tensor):
            return substitute(value)
        return set(value) if isinstance(value, set) else value

    memo.update({key: object.__new__(type(part)) for key, part in parts.items()})
    for key, part in parts.items():
        vars(memo[key]).update(shallow(vars(part)))
    return memo[id(module)]


def _rebind_in(holder: Any, memo: dict[int, Any], depth: int = 2) -> Any:
    """The functions in a dict, a list or a tuple, and in those within it, as in `self.steps = [lambda x: ...]`."""
    changed = list(holder) if type(holder) is tuple else holder
    for key, value in list(holder.items() if type(holder) is dict else enumerate(holder)):
        if isinstance(value, FunctionType):
            changed[key] = _rebound(value, memo)
        elif depth and type(value) in (dict, list, tuple):
            changed[key] = _rebind_in(value, memo, depth - 1)
    return tuple(changed) if type(holder) is tuple else holder


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` shares functions, so after `model.forward = wrap(model.forward)` the copy would run the original."""
    if isinstance(value, CellType) and value != CellType():  # the latter is a variable without a value
        inner = _rebound(value.cell_contents, memo)
        return value if inner is value.cell_contents else CellType(inner)
    if isinstance(value, MethodType) and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if id(value) in memo or not isinstance(value, FunctionType):
        return memo.get(id(value), value)
    memo[id(value)] = value  # it may refer to itself
    cells, defaults = value.__closure__ or (), value.__defaults__ or ()
    new_cells, new_defaults = tuple(_rebound(x, memo) for x in cells), tuple(_rebound(x, memo) for x in defaults)
    if any(map(operator.is_not, (*cells, *defaults), (*new_cells, *new_defaults))):
        twin = memo[id(value)] = FunctionType(value.__code__, value.__globals__, None, new_defaults, new_cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        functools.update_wrapper(twin, value)
    return memo[id(value)]


def _spare(value: Any, memo: dict[int, Any], known: ChainMap[int, Any], substitute: Callable[[Tensor], Tensor]) -> None:
    """Notes in `memo` what `deepcopy` refuses. A lock, an open file or what holds one is shared with the copy."""
    if id(value) in known:
        return
    if isinstance(value, Tensor) and not value.is_leaf:
        memo[id(value)] = substitute(value)
    elif isinstance(value, dict | list | tuple):
        inner = known.new_child({id(value): value})  # it may contain itself
        for item in value.values() if isinstance(value, dict) else value:
            _spare(item, memo, inner, substitute)
    else:
        try:
            copy.deepcopy(value, known.new_child())  # type: ignore[arg-type]
        except Exception:
            memo[id(value)] = value
