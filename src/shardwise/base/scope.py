"""How code tells a trace, or a dry run, what it is doing.

A package has a `Role`, which holds for all of its code. A function declares a `Scope`, which holds until it returns.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardwise.base import trace

F = TypeVar("F", bound=Callable[..., Any])


class Role(NamedTuple):
    """Declared as `ROLE` in a package's `__init__`. It covers the packages inside.

    Attributes:
        feature: The cause that a trace gives for the package's collectives.
        calls_models: It calls the user's modules, which `torch.compile` may then compile.
        communicates: What it allocates is filled by other ranks, so a dry run does not know the values.
    """

    feature: str = ""
    calls_models: bool = False
    communicates: bool = False


@functools.cache
def role_of(module: str) -> Role | None:
    """That of the module with this name. None if it is not Shardwise's."""
    if module.partition(".")[0] != __name__.partition(".")[0]:
        return None
    role = getattr(sys.modules.get(module), "ROLE", None)
    return role or role_of(module.rpartition(".")[0]) or Role()


class Scope(NamedTuple):
    """What the collectives inside a function are for.

    Attributes:
        operator: It communicates by its own choice. The outermost one is the cause.
        method: The cause, for a method of DTensor that shares its code with others, as `item` does.
        mesh: Gives names to the axes. The innermost one counts.
        moved: The DTensor that is being moved, by which a trace knows a repeated gather.
        fallback: The operator has no rule, so its operands are gathered.
        gathers_parameters: What is allocated here holds FSDP's gathered parameters.
    """

    operator: str = ""
    method: str = ""
    mesh: Any = None
    moved: Any = None
    fallback: bool = False
    gathers_parameters: bool = False


class _Entered(threading.local):
    scopes: tuple[Scope, ...] = ()  # the outermost first


entered = _Entered()


def scoped(describe: Callable[..., Scope]) -> Callable[[F], F]:
    """Runs a function in the scope that `describe` makes of its arguments. Without a trace it makes none."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def in_scope(*args: Any, **kwargs: Any) -> Any:
            if not trace.active:
                return function(*args, **kwargs)
            outer = entered.scopes
            entered.scopes = *outer, describe(*args, **kwargs)
            try:
                return function(*args, **kwargs)
            finally:
                entered.scopes = outer

        return in_scope  # type: ignore[return-value]

    return decorate


# For a function that moves the DTensor which is its first argument.
moves_tensor = scoped(lambda tensor, *_, **__: Scope(mesh=tensor.device_mesh, moved=tensor))
