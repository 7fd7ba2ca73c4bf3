"""Functions that are one operator by another name, as `Tensor.view` and `F.silu` are.

Interception finds that out. Later calls need none: neither on the same specs, for which the function enters the plan
cache, nor, if it is one of PyTorch's C++ bindings, on other shapes:

    x.view(2, 3)   intercepted, and found to be `aten.view(x, [2, 3])`. `learn` notes that operator for the call's
                   form, (Tensor.view, a 1-D float32 tensor, int, int), and `remember` caches the plan.
    x.view(2, 3)   a hit in the plan cache.
    y.view(4, 5)   a miss of the same form. `predict` gives `aten.view(y, [4, 5])`, and only that is planned.
"""

from __future__ import annotations

from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor

from shardwise.base.arguments import Args, Kwargs, leads, map_leaves, passing, rebuild, substitute
from shardwise.base.schema import schema_of
from shardwise.tensor.dispatch import plan_cache
from shardwise.tensor.dispatch.interception import OnlyOperator
from shardwise.tensor.dispatch.plans import Shortcut

_BINDINGS = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_SEQUENCES = (list, tuple, torch.Size)

_operators: dict[Any, Any] = {}  # by `_form`


def predict(func: Any, args: Args, kwargs: Kwargs, count: int) -> OnlyOperator | None:
    """What interception would find for this call with `count` tensors, if it has seen one of the same form."""
    op = _operators.get(_form(func, args, kwargs))
    return op and OnlyOperator(op, *_parsed(op, args, kwargs), list(range(count)))


def learn(func: Any, args: Args, kwargs: Kwargs, found: OnlyOperator) -> None:
    """Lets `predict` answer for calls of this form, if it would have been right about this one."""
    form = _form(func, args, kwargs)
    if form and _keeps_order(found) and _is_same(_parsed(found.op, args, kwargs), (found.args, found.kwargs)):
        if len(_operators) >= plan_cache.LIMIT:
            _operators.clear()
        _operators[form] = found.op


def remember(call: plan_cache.Lookup, only: OnlyOperator, result: Any) -> None:
    """Enters the function in the plan cache, with the plan of its operator."""
    func = call.function
    if not _is_pytorchs(func):  # a user's function may read globals, and do otherwise next time
        return
    operator = plan_cache.look_up(only.op, only.args, only.kwargs)
    if operator.entry is None:
        return
    shortcut, plan, step = operator.entry
    step = step and step.for_function(only.order, len(call.operands), call.floats, operator.floats)
    if plan.is_direct and _keeps_order(only) and isinstance(func, _BINDINGS):
        # PyTorch's own binding is quicker than the operator, and takes this call's scalars.
        direct = plan.bind(func, passing(call.args, call.kwargs, len(only.order)))
        plan_cache.remember(call, (direct, plan, step), plan.any_floats)
    else:
        plan_cache.remember(call, (_replay(shortcut, only, type(result)), plan, step), any_floats=False)


def _is_pytorchs(func: Any) -> bool:
    return isinstance(func, _BINDINGS) or str(getattr(func, "__module__", "")).partition(".")[0] == "torch"


def _keeps_order(only: OnlyOperator) -> bool:
    return only.order == sorted(only.order)


def _form(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """All that a binding goes by to choose its operator: no sizes, and no values of numbers. None if unknown."""
    if not isinstance(func, _BINDINGS):
        return None
    form: list[Any] = [func, *kwargs]
    values = [*args, *kwargs.values()]
    for value in values:  # grows as it goes
        kind = type(value)
        if kind is int or kind is float:
            form.append(kind)
        elif kind is bool or kind in plan_cache.CONSTANTS:
            form.append((kind, value))
        elif kind in _SEQUENCES:
            form.append((kind, len(value)))
            values += value
        elif isinstance(value, Tensor):
            form.append((value.ndim, value.dtype))
        else:
            return None
    return tuple(form)


def _parsed(op: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A binding's arguments as its operator gets them: by position, in lists, and without default values."""
    schema = schema_of(op)
    positional, defaults = schema.positional, schema.defaults
    values, keywords = list(args), dict(kwargs)
    if len(args) > len(positional) == 2:  # as in `view(2, 3)`
        values[1:] = [values[1:]]
    values += [keywords.pop(name, defaults.get(name)) for name in positional[len(values) :]]
    for index, name in enumerate(positional):
        if type(values[index]) in _SEQUENCES:
            values[index] = list(values[index])
        elif type(values[index]) is int and "List[int]" in schema.types[name]:
            values[index] = [values[index]]

    def is_default(name: str, value: Any) -> bool:
        return name in defaults and _is_same(value, defaults[name])

    while 0 < len(values) <= len(positional) and is_default(positional[len(values) - 1], values[-1]):
        values.pop()
    return tuple(values), {name: value for name, value in keywords.items() if not is_default(name, value)}


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b) or isinstance(a, Tensor):
        return a is b
    if type(a) is dict:
        return _is_same(sorted(a.items()), sorted(b.items()))
    return len(a) == len(b) and all(map(_is_same, a, b)) if type(a) in _SEQUENCES else bool(a == b)


class _Slot:
    """Stands for a tensor in remembered arguments."""


def _replay(shortcut: Shortcut, only: OnlyOperator, container: type) -> Shortcut:
    """Calls the operator with the arguments that the function gave it, and new tensors."""
    order, leading = only.order, leads(only.args, len(only.order))
    fixed_args, fixed_kwargs = map_leaves(lambda _: _Slot(), (only.args, only.kwargs))
    rest, is_tensor, reorders = fixed_args[len(order) :], issubclass(container, Tensor), not _keeps_order(only)

    def replay(operands: list[Any], args: Args, kwargs: Kwargs) -> Any:
        if reorders:
            operands = [operands[index] for index in order]
        if leading:
            result = shortcut(operands, (*operands, *rest), fixed_kwargs)
        else:
            result = shortcut(operands, *substitute((fixed_args, fixed_kwargs), operands, _Slot))
        return result if is_tensor else rebuild(container, result)

    return replay
