"""From a call on DTensors to a plan, in two tiers.

1. The function, the operands' specs and the other arguments are looked up in a cache. A hit runs its
   plan on the local tensors.
2. On a miss, an operator is planned. Any other function is intercepted, to find the operators that it
   calls; if that was exactly one, the function enters the cache with that operator's plan.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from shardwise.base import errors, torch_private
from shardwise.base.modes import state
from shardwise.tensor import audit, bindings, plan_cache, planning, rebinding
from shardwise.tensor.arguments import Args, Kwargs, leaves, map_leaves, passing
from shardwise.tensor.compiler import traced
from shardwise.tensor.dtensor import DTensor, Traced, wrap
from shardwise.tensor.interception import Interception, NeedsWholeOperands
from shardwise.tensor.overrides import OVERRIDES
from shardwise.tensor.plan_cache import BY_VALUE, Key, describe, entries

# These call us directly, since PyTorch takes a microsecond to find `__torch_function__`.
# Not `__getitem__`: defining it makes a class a sequence, and `torch.tensor([loss, ...])` would look inside.
_HOT_METHODS = """
    relu __add__ __sub__ __mul__ __truediv__ __neg__ __matmul__ add_ mul_ pow sum mean to float
    view reshape transpose permute unsqueeze expand
"""
_OWN_METHODS = """
    requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad numpy tolist apply_ map_ map2_
    data_ptr const_data_ptr untyped_storage storage storage_offset __array__ __dlpack__ __dlpack_device__
"""

_OUR_TYPES: dict[type, type[errors.ShardwiseError]] = {
    RuntimeError: errors.ShardwiseRuntimeError,
    ValueError: errors.ShardwiseValueError,
    TypeError: errors.ShardwiseTypeError,
    IndexError: errors.ShardwiseIndexError,
    NotImplementedError: errors.ShardwiseNotImplementedError,
}

_is_grad_enabled = torch.is_grad_enabled


def install() -> None:
    vars(call)["__self__"] = None  # PyTorch asks at every call, and an AttributeError would cost a seventh of it
    DTensor.__torch_function__ = staticmethod(call)  # type: ignore[method-assign]
    DTensor.__torch_dispatch__ = staticmethod(call_from_cpp)  # type: ignore[assignment]
    for name in _HOT_METHODS.split():
        setattr(DTensor, name, _method(getattr(Tensor, name)))
    for name in filter(functools.partial(hasattr, Tensor), _OWN_METHODS.split()):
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
        # This is `plan_cache.find`, with the key and the operands kept for what follows.
        grad_enabled = _is_grad_enabled()
        key: Key = [func, grad_enabled]
        floats: list[Any] = []
        for arg in args:  # the commonest cases of `describe`, without the call
            kind = type(arg)
            if kind is DTensor and arg._mirror is None and (not grad_enabled or arg._local.requires_grad):
                key.append(arg._spec)
                operands.append(arg)
            elif kind is int or arg is None:
                key.append(arg)
            else:
                describe((arg,), key, operands, floats)
        if kwargs:
            key.append(tuple(kwargs))
            describe(kwargs.values(), key, operands, floats)
        else:
            kwargs = {}
        entry = entries.get(tuple(key))
        if entry is BY_VALUE:
            entry = entries.get((*key, BY_VALUE, *floats))
        if entry is not None and not (state.checked or state.strict):
            return entry[0](operands, args, kwargs)
        if kwargs.get("out") is not None:
            return _call_with_out(func, args, kwargs)
        if kwargs.get("requires_grad"):  # PyTorch's binding would set it on a stand-in
            return call(func, types, args, {**kwargs, "requires_grad": False}).requires_grad_()
        if not isinstance(func, torch_private.OpOverload):
            return _call_function(func, args, kwargs, key, floats, len(operands))
        if entry is None:
            plan = planning.plan(func, args, kwargs, operands)
            entry = plan.bind(plan.function, passing(args, kwargs, len(operands))), plan
            plan_cache.remember(key, floats, entry, plan.any_floats)
        if state.checked or state.strict:
            return audit.run(func, entry[0], entry[1], operands, args, kwargs)
        return entry[0](operands, args, kwargs)
    except Traced:
        return traced.run_operator(func, args, kwargs or {})
    except Exception as error:
        if type(error) not in _OUR_TYPES or not operands:
            raise
        shown = ", ".join(map(audit.describe, operands))
        raise _OUR_TYPES[type(error)](f"{error}\nIn {audit.name_of(func)}, on {shown}.") from error


def _call_function(func: Any, args: Args, kwargs: Kwargs, key: Key, floats: list[Any], count: int) -> Any:
    """Runs a function that is no operator, by dispatching each operator that it calls."""
    if torch_private.are_functorch_transforms_active():
        is_exact = not any(x.is_floating_point() or x.is_complex() for x in leaves((args, kwargs), DTensor))
        if is_exact and getattr(func, "__name__", "") == "custom_function_call":
            # This is how a padding mask is indexed under `vmap`. It has no gradient to follow.
            args, kwargs = map_leaves(DTensor.full_tensor, (args, kwargs), DTensor)
            return func(*args, **kwargs)
        raise errors.ShardwiseNotImplementedError(
            f"{audit.name_of(func)} got a DTensor from outside a torch.func transform such as vmap or grad, which "
            "cannot follow it. Use a batch dim and torch.autograd.grad, or pass the transform full_tensor()."
        )
    if only := bindings.predict(func, args, kwargs, count):
        result = call(only.op, (), only.args, only.kwargs)
    else:
        try:
            with Interception() as interception:
                result = interception.call(func, args, kwargs)
                only = interception.only_operator()
        except NeedsWholeOperands:
            return planning.run_whole(func, args, kwargs)
        if only and type(result) is DTensor:
            bindings.learn(func, args, kwargs, only)
    if only:
        bindings.remember(func, args, kwargs, key, floats, only, result)
    return result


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
