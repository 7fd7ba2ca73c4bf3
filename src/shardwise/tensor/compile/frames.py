"""Keeping Dynamo out of our own code.

After a graph break, Dynamo tries to compile each Python function that runs, dispatch and planning included.
"""

import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from shardwise.base import torch_private
from shardwise.base.scope import role_of


def hide() -> None:
    """No compiled frame starts in a function of the modules imported so far. Dynamo may still inline one."""
    for name, module in list(sys.modules.items()):
        if (role := role_of(name)) is not None:
            for code in _code_in(vars(module).values(), name):
                torch_private.skip_frames(code, and_callees=not role.calls_models)


def _code_in(values: Iterable[Any], module: str) -> Iterator[CodeType]:
    for value in values:
        if isinstance(value, CodeType):
            yield value
            yield from _code_in(value.co_consts, module)
        elif isinstance(value, FunctionType) and value.__globals__["__name__"] == module:
            yield from _code_in([value.__code__], module)
        elif isinstance(value, type) and value.__module__ == module:
            yield from _code_in([getattr(member, "fget", member) for member in vars(value).values()], module)
        elif isinstance(value, FunctionType | staticmethod | classmethod) and hasattr(value, "__wrapped__"):
            yield from _code_in([value.__wrapped__], module)
