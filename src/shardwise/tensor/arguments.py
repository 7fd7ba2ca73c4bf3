"""Finding and replacing the tensors among a call's arguments, always in the same order."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def map_leaves(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """`value` with `function` applied to each instance of `kind`, through lists, tuples and dicts."""
    if isinstance(value, kind):
        return function(value)
    container = type(value)
    if container is list or container is tuple:
        return container([map_leaves(function, item, kind) for item in value])
    if container is dict:
        return {name: map_leaves(function, item, kind) for name, item in value.items()}
    if isinstance(value, tuple) and any(isinstance(item, kind | list | tuple) for item in value):
        return rebuild(container, [map_leaves(function, item, kind) for item in value])
    return value


def rebuild(container: Any, items: list[Any]) -> Any:
    """A list, tuple, named tuple or `torch.return_types` tuple of `items`."""
    return container._make(items) if hasattr(container, "_make") else container(items)


def leaves(value: Any, kind: Any = Tensor) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value, kind)
    return found


def substitute(value: Any, replacements: Iterable[Any], kind: Any = Tensor) -> Any:
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), value, kind)


def leads(args: Args, count: int) -> bool:
    """Whether a call's `count` tensors are simply its first arguments."""
    return len(args) >= count and all(isinstance(arg, Tensor) for arg in args[:count])
