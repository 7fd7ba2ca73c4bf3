"""Functions that are no operators, or that dispatch handles whole: each has a replacement here."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

OVERRIDES: dict[Any, Callable[..., Any]] = {}


def override(*functions: Any) -> Callable[[F], F]:
    """Registers what to call, with the same arguments, when one of `functions` meets a DTensor."""

    def register(replacement: F) -> F:
        OVERRIDES.update(dict.fromkeys(functions, replacement))
        return replacement

    return register
