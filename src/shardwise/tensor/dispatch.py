"""From a call on DTensors to a plan, in two tiers.

1. The function, the operands' specs and the other arguments are looked up in a cache. A hit runs its
   plan on the local tensors.
2. On a miss, an operator is planned. Any other function is intercepted, to find the operators that it
   calls; if that was exactly one, the function enters the cache with that operator's plan.
"""

from __future__ import annotations

import functools
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor

from shardwise.base import errors, torch_private
from shardwise.base.modes import state
from shardwise.tensor import audit, autograd, planning, rebinding
from shardwise.tensor.arguments import Args, Kwargs, leads, leaves, map_leaves, rebuild, substitute
from shardwise.tensor.compiler import traced
from shardwise.tensor.dtensor import DTensor, Traced, wrap
from shardwise.tensor.interception import Interception, NeedsWholeOperands, OnlyOperator
from shardwise.tensor.overrides import OVERRIDES
from shardwise.tensor.plans import Plan, Shortcut

_LIMIT = 1 << 13
_BY_VALUE = object()  # in the cache: look again, with the values of the float arguments
_UNCACHEABLE = object()  # in a key
_OWN_KEY = {str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout}
_BOUNDS = {int, type(None)}
_NUMBERS = {int: int, float: float}
_BUILTIN = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
# These call us directly, since PyTorch takes a microsecond to find `__torch_function__`.
# Not `__getitem__`: defining it makes a class a sequence, and `torch.tensor([loss, ...])` would look inside.
_HOT_METHODS = """
    relu __add__ __sub__ __mul__ __truediv__ __neg__ __matmul__ add_ mul_ pow sum mean to float
    view reshape transpose permute unsqueeze expand
"""
_OWN_METHODS = """
    requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad numpy tolist apply_ map_ map2_
"""

_OUR_TYPES: dict[type, type[errors.ShardwiseError]] = {
    RuntimeError: errors.ShardwiseRuntimeError,
    ValueError: errors.ShardwiseValueError,
    TypeError: errors.ShardwiseTypeError,
    IndexError: errors.ShardwiseIndexError,
    NotImplementedError: errors.ShardwiseNotImplementedError,
}

Entry = tuple[Shortcut, Plan]
_cache: dict[tuple[Any, ...], Any] = {}
_operators: dict[Any, Any] = {}  # by `_call_form`: the operator that a binding passes its arguments to, unchanged
_is_grad_enabled = torch.is_grad_enabled


def install() -> None:
    DTensor.__torch_function__ = staticmethod(call)  # type: ignore[method-assign]
    DTensor.__torch_dispatch__ = staticmethod(call_from_cpp)  # type: ignore[assignment]
    for name in _HOT_METHODS.split():
        setattr(DTensor, name, _method(getattr(Tensor, name)))
    for name in _OWN_METHODS.split():
        OVERRIDES[getattr(Tensor, name)] = functools.partial(_call_method, name)  # as in `Tensor.numpy(x)`


def call_from_cpp(op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    """For callers that bypass `__torch_function__`, as `torch.as_tensor` does. The local graph still counts."""
    with torch.overrides.enable_reentrant_dispatch(), torch_private.EnableTorchFunction():
        result = call(op, types, args, kwargs)
    given = leaves((args, kwargs), DTensor)
    for tensor in leaves(result, DTensor):
        if tensor._local.requires_grad and not any(tensor is operand for operand in given):
            # C++ autograd is about to record on the wrapper too, and wants a blank one.
            torch_private.swap_tensor_impl(tensor, wrap(tensor._local.detach(), tensor._spec))
    return result


def _call_method(name: str, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _method(func: Any) -> Any:
    @functools.wraps(func)
    def method(*args: Any, **kwargs: Any) -> Any:
        return call(func, (), args, kwargs)

    return method


def call(func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    operands: list[Any] = []
    try:
        if func in OVERRIDES:
            return OVERRIDES[func](*args, **(kwargs or {}))
        grad_enabled = _is_grad_enabled()
        key: list[Any] = [func, grad_enabled]
        floats: list[Any] = []
        for arg in args:  # the commonest cases of `_describe`, without the call
            kind = type(arg)
            if kind is DTensor and arg._mirror is None and (not grad_enabled or arg._local.requires_grad):
                key.append(arg._spec)
                operands.append(arg)
            elif kind is int or arg is None:
                key.append(arg)
            else:
                _describe(arg, key, operands, floats)
        if kwargs:
            if kwargs.get("out") is not None:
                return _call_with_out(func, args, kwargs)
            if kwargs.get("requires_grad"):  # PyTorch's binding would set it on a stand-in
                return call(func, types, args, {**kwargs, "requires_grad": False}).requires_grad_()
            _describe_keywords(kwargs, key, operands, floats)
        else:
            kwargs = {}
        entry = _cache.get(tuple(key))
        if entry is _BY_VALUE:
            entry = _cache.get((*key, *floats))
        if entry is not None and not (state.checked or state.strict):
            return entry[0](operands, args, kwargs)
        op = func if isinstance(func, torch_private.OpOverload) else _operators.get(_call_form(func, args, kwargs))
        if op is None:
            return _intercept(func, args, kwargs, key, floats)
        if entry is None:
            plan = planning.plan(op, args, kwargs, operands)
            function = func if plan.is_direct and func is not op else plan.function
            entry = plan.bind(function, leads(args, len(operands))), plan
            _remember(key, floats, entry, plan.any_floats)
        if state.checked or state.strict:
            return audit.run(op, entry[0], entry[1], operands, args, kwargs)
        return entry[0](operands, args, kwargs)
    except Traced:
        return traced.run_operator(func, args, kwargs or {})
    except Exception as error:
        if type(error) not in _OUR_TYPES or not operands:
            raise
        shown = ", ".join(map(audit.describe, operands))
        raise _OUR_TYPES[type(error)](f"{error}\nIn {audit.name_of(func)}, on {shown}.") from error


def _describe(arg: Any, key: list[Any], operands: list[Any], floats: list[Any]) -> None:
    kind = type(arg)
    if kind is DTensor:
        autograd.local_of(arg)
        key.append(arg._spec)
        operands.append(arg)
    elif kind is slice and type(arg.start) in _BOUNDS and type(arg.stop) in _BOUNDS and type(arg.step) in _BOUNDS:
        key.append((slice, arg.start, arg.stop, arg.step))
    elif kind is float or kind is complex:
        key.append(kind)
        floats.append(arg or repr(arg))  # 0.0 equals -0.0
    elif kind is int or kind in _OWN_KEY:
        key.append(arg)
    elif kind is bool:
        key.append((bool, arg))  # True equals 1
    elif kind is tuple or kind is list or kind is torch.Size:
        key.append((kind, len(arg)))
        for item in arg:
            if type(item) is int:
                key.append(item)
            else:
                _describe(item, key, operands, floats)
    elif isinstance(arg, Tensor):
        key.append((arg.shape, arg.stride() if arg.layout is torch.strided else arg.layout, arg.dtype, arg.device))
        operands.append(arg)
    else:
        key.append(_UNCACHEABLE)
        operands += leaves(arg)


def _describe_keywords(kwargs: Kwargs, key: list[Any], operands: list[Any], floats: list[Any]) -> None:
    for name, arg in kwargs.items():
        key.append((name,))
        _describe(arg, key, operands, floats)


def _cached(op: Any, args: Args, kwargs: Kwargs) -> Entry | None:
    key: list[Any] = [op, _is_grad_enabled()]
    floats: list[Any] = []
    for arg in args:
        _describe(arg, key, [], floats)
    _describe_keywords(kwargs, key, [], floats)
    entry = _cache.get(tuple(key))
    return _cache.get((*key, *floats)) if entry is _BY_VALUE else entry


def _remember(key: list[Any], floats: list[Any], entry: Entry, any_floats: bool) -> None:
    if _UNCACHEABLE in key:
        return
    if len(_cache) >= _LIMIT:
        forget_plans()
    if floats and not any_floats:
        _cache[tuple(key)] = _BY_VALUE
        key = [*key, *floats]
    _cache[tuple(key)] = entry


def forget_plans() -> None:
    _cache.clear()


def _call_form(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """All that a binding goes by to choose its operator, if the arguments are DTensors and numbers. Else None."""
    kinds = tuple([(x._spec.ndim, x._spec.dtype) if type(x) is DTensor else _NUMBERS.get(type(x)) for x in args])
    return None if kwargs or None in kinds or torch_private.are_functorch_transforms_active() else (func, kinds)


def _intercept(func: Any, args: Args, kwargs: Kwargs, key: list[Any], floats: list[Any]) -> Any:
    if torch_private.are_functorch_transforms_active():
        raise errors.ShardwiseNotImplementedError(
            f"{audit.name_of(func)} got a DTensor from outside a torch.func transform such as vmap or grad, which "
            "cannot follow it. Use a batch dim and torch.autograd.grad, or pass the transform full_tensor()."
        )
    try:
        with Interception() as interception:
            result = interception.call(func, args, kwargs)
            only = interception.only_operator()
    except NeedsWholeOperands:
        return planning.run_whole(func, args, kwargs)
    entry = only and _cached(only.op, only.args, only.kwargs)
    if only and entry:
        shortcut, plan = entry
        in_order = only.order == sorted(only.order)
        passed_on = len(args) == len(only.args) and all(map(_is_same, args, only.args))
        form = passed_on and in_order and not only.kwargs and _call_form(func, args, kwargs)
        if form and isinstance(func, _BUILTIN) and type(result) is DTensor:
            _operators[form] = only.op  # so a new shape needs no interception
        if plan.is_direct and in_order and isinstance(func, _BUILTIN):
            # PyTorch's own binding is quicker than the operator, and takes this call's scalars.
            _remember(key, floats, (plan.bind(func, leads(args, len(only.order))), plan), plan.any_floats)
        else:
            _remember(key, floats, (_replay(shortcut, only, type(result)), plan), any_floats=False)
    return result


def _is_same(given: Any, passed: Any) -> bool:
    return given is passed or (type(given) in _NUMBERS and type(given) is type(passed) and given == passed)


class _Slot:
    """Stands for a tensor in remembered arguments."""


def _replay(shortcut: Shortcut, only: OnlyOperator, container: type) -> Shortcut:
    """Calls the operator with the arguments that the function gave it, and new tensors."""
    order, leading = only.order, leads(only.args, len(only.order))
    fixed_args, fixed_kwargs = map_leaves(lambda _: _Slot(), (only.args, only.kwargs))
    rest, is_tensor = fixed_args[len(order) :], issubclass(container, Tensor)

    def replay(operands: list[Any], args: Args, kwargs: Kwargs) -> Any:
        if len(order) > 1:
            operands = [operands[index] for index in order]
        if leading:
            result = shortcut(operands, (*operands, *rest), fixed_kwargs)
        else:
            result = shortcut(operands, *substitute((fixed_args, fixed_kwargs), operands, _Slot))
        return result if is_tensor else rebuild(container, result)

    return replay


def _call_with_out(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`out=` is the functional form, and then a copy."""
    options = dict(kwargs)
    out = options.pop("out")
    if isinstance(func, torch_private.OpOverload):
        func = func.overloadpacket
    targets = leaves(out)
    if _is_grad_enabled() and any(x.requires_grad for x in leaves((args, kwargs))):
        raise errors.ShardwiseRuntimeError(
            f"{audit.name_of(func)} with out= has no gradient, but an operand requires one. Leave out out=."
        )
    results = leaves(func(*args, **options))
    for target, result in zip(targets, results):
        if not torch.can_cast(result.dtype, target.dtype):
            raise errors.ShardwiseRuntimeError(
                f"The {result.dtype} result of {audit.name_of(func)} can't be cast to out=, which is {target.dtype}."
            )
    for target, result in zip(targets, results):
        if target.shape != result.shape and isinstance(target, DTensor) and isinstance(result, DTensor):
            rebinding.become(target, result.to(target.dtype, copy=True))  # type: ignore[arg-type]
        else:
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
    return out
