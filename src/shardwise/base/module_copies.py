"""A copy of a module without its weights, on which code can run without a trace on the module itself."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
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
            elif deep and not isinstance(value, Tensor | dict) and not _can_copy(value):
                memo[id(value)] = value
    if deep:
        return copy.deepcopy(module, memo)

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


def _can_copy(value: Any) -> bool:
    """A lock, an open file or a process group is shared with the copy instead."""
    if value is None or callable(value) or isinstance(value, int | float | str | list | tuple | set):
        return True
    try:
        copy.copy(value)
    except Exception:
        return False
    return True
