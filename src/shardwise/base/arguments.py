"""Finding and replacing the tensors among a call's arguments, always in the same order."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from shardwise.base.schema import schema_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Invoke = Callable[[Any, list[Tensor], Args, Kwargs], Any]

_ATOMS = {int, float, bool, str, type(None)}  # skipped at once: `isinstance` is slow to say no


def map_leaves(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """`value` with `function` applied to each instance of `kind`, through lists, tuples and dicts."""
    container = type(value)
    if container is tuple or container is list:
        return container([item if type(item) in _ATOMS else map_leaves(function, item, kind) for item in value])
    if container is dict:
        return {name: map_leaves(function, item, kind) for name, item in value.items()} if value else {}
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, tuple) and leaves(value, kind):
        return rebuild(container, [map_leaves(function, item, kind) for item in value])
    if isinstance(value, list) and leaves(value, kind):  # as Dynamo's own, in which it passes every list
        return [map_leaves(function, item, kind) for item in value]
    return value


def rebuild(container: Any, items: list[Any]) -> Any:
    """A list, tuple, named tuple or `torch.return_types` tuple of `items`."""
    return container._make(items) if hasattr(container, "_make") else container(items)


def leaves(value: Any, kind: Any = Tensor) -> list[Any]:
    found: list[Any] = []
    _collect((value,), kind, found)
    return found


def _collect(items: Iterable[Any], kind: Any, found: list[Any]) -> None:
    for item in items:
        container = type(item)
        if container is list or isinstance(item, (tuple, list)):
            _collect(item, kind, found)
        elif container is dict:
            _collect(item.values(), kind, found)
        elif container not in _ATOMS and isinstance(item, kind):
            found.append(item)


def substitute(value: Any, replacements: Iterable[Any], kind: Any = Tensor) -> Any:
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), value, kind)


def leads(args: Args, count: int) -> bool:
    """Whether a call's `count` tensors are simply its first arguments."""
    return len(args) >= count and all(isinstance(arg, Tensor) for arg in args[:count])


def passing(args: Args, kwargs: Kwargs, count: int) -> Invoke:
    """The quickest way to repeat a call of this form with its `count` tensors replaced."""
    if leads(args, count):
        return _invoke_leading if kwargs or len(args) > count else _invoke_alone
    is_list = args and type(args[0]) in (list, tuple) and len(args[0]) == count and leads(args[0], count)
    return _invoke_listed if is_list else invoke


def invoke(function: Any, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
    """Calls `function` with `tensors` in place of those among the arguments."""
    args, kwargs = substitute((args, kwargs), tensors)
    return function(*args, **kwargs)


def _invoke_alone(function: Any, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
    return function(*tensors)


def _invoke_leading(function: Any, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
    return function(*tensors, *args[len(tensors) :], **kwargs)


def _invoke_listed(function: Any, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
    return function(tensors, *args[1:], **kwargs)


def written_by(op: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that the operator's schema says it writes."""
    schema = schema_of(op)
    given = schema.by_name(args, kwargs)
    return leaves([given[name] for name in schema.written])
