"""A call that the plan cache does not answer, or that a trace, `checked()` or `strict()` wants to see."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from typing import Any

import torch

from shardwise.base import errors, formats, torch_private, transforms
from shardwise.base.arguments import Args, Kwargs, leaves, map_leaves, passing
from shardwise.base.modes import state
from shardwise.base.scope import Scope, scoped
from shardwise.base.text import name_of
from shardwise.rules.tools.dtypes import is_autocast
from shardwise.tensor.core import rebinding
from shardwise.tensor.dispatch import audit, bindings, plan_cache, planning, steps, wrappers
from shardwise.tensor.dispatch.interception import Interception, NeedsWholeOperands
from shardwise.tensor.dispatch.plan_cache import Entry, Lookup
from shardwise.tensor.dtensor import DTensor, SparseDTensor

# Given `out=`, these compute in its dtype. Other operators only cast their result to it.
_ACCUMULATE_IN_OUT = ("sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod")
_CAST_TO_OUT = ("var", "std")  # likewise, and have no `dtype` argument


@scoped(lambda call: audit.scope_of(call.function, call.operands))
def run(call: Lookup) -> Any:
    function, args, kwargs = call.function, call.args, call.kwargs
    if call.entry is None and transforms.has_levels():  # a plan that is made under `torch.func` has a key of its own
        call = plan_cache.look_up(function, args, kwargs)
    # 1. A hit that only a trace or a transform kept from running.
    if call.entry is not None and not (state.checked or state.strict):
        return _run_entry(call.entry, call)
    # 2. Arguments that plans do not take. Other subclasses go first, and the last two options are left out.
    for kind in formats.GO_FIRST.intersection(map(type, call.operands)):
        return kind.__torch_function__(function, (kind,), args, kwargs)  # type: ignore[attr-defined]
    if SparseDTensor in map(type, call.operands):
        return SparseDTensor.__torch_function__(function, (), args, kwargs)
    if found := wrappers.among(call.operands):
        return wrappers.call(function, found, args, kwargs)
    if kwargs.get("out") is not None:
        return _run_with_out(function, args, kwargs)
    if kwargs.get("requires_grad"):
        return function(*args, **{**kwargs, "requires_grad": False}).requires_grad_()
    # 3. An operator is planned.
    if isinstance(function, torch_private.OpOverload):
        return _run_operator(call)
    # 4. This is how `torch.func` calls an `autograd.Function`.
    if transforms.has_levels() and name_of(function) == "custom_function_call":
        return _run_custom_function(function, args, kwargs)
    # 5. Any other function is taken apart into operators.
    return _run_function(call)


@scoped(lambda entry, call: Scope(fallback=entry[1].is_fallback))
def _run_entry(entry: Entry, call: Lookup) -> Any:
    shortcut, plan, step = entry
    if state.checked or state.strict:
        shortcut = functools.partial(audit.run, call.function, shortcut, plan)
    if step:
        return step.run(shortcut, call.operands, call.floats, call.args, call.kwargs)
    return shortcut(call.operands, call.args, call.kwargs)


def _run_operator(call: Lookup) -> Any:
    entry = call.entry
    if entry is None:
        plan = planning.plan(call.function, call.args, call.kwargs, call.operands)
        shortcut = plan.bind(plan.function, passing(call.args, call.kwargs, len(call.operands)))
        entry = shortcut, plan, steps.step_of(call.function, plan, call.args, call.kwargs, call.operands, call.floats)
        plan_cache.remember(call, entry, plan.any_floats)
    return _run_entry(entry, call)


def _run_function(call: Lookup) -> Any:
    """If the function turns out to be exactly one operator, it enters the cache with that operator's plan."""
    function, args, kwargs = call.function, call.args, call.kwargs
    if only := bindings.predict(function, args, kwargs, len(call.operands)):
        result = _run_operator(plan_cache.look_up(only.op, only.args, only.kwargs))
    else:
        try:
            with Interception() as interception:  # each operator that it sees is a call on DTensors of its own
                result = interception.call(function, args, kwargs)
                only = interception.only_operator()
        except NeedsWholeOperands:
            return planning.run_whole(function, args, kwargs)
        if only and type(result) is DTensor:
            bindings.learn(function, args, kwargs, only)
    if only:
        bindings.remember(call, only, result)
    return result


def _run_custom_function(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Its rules for the transforms are written for whole tensors."""
    if any(x.is_floating_point() or x.is_complex() for x in leaves((args, kwargs), DTensor)):
        return planning.run_whole(function, args, kwargs)
    args, kwargs = map_leaves(DTensor.full_tensor, (args, kwargs), DTensor)  # as when a padding mask is indexed
    return function(*args, **kwargs)


def _run_with_out(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """`out=` is the functional form, and then a copy."""
    options = dict(kwargs)
    out = options.pop("out")
    if isinstance(function, torch_private.OpOverload):
        function = function.overloadpacket
    targets = leaves(out)
    is_factory = not leaves((args, options))
    if is_factory and options.get("device") is None:  # whose generator a random one draws from
        options["device"] = targets[0].device
    if (is_factory or name_of(function) in _ACCUMULATE_IN_OUT) and options.get("dtype") is None:
        options["dtype"] = targets[0].dtype
    if torch.is_grad_enabled() and any(x.requires_grad for x in leaves((args, kwargs))):
        raise errors.ShardwiseRuntimeError(
            f"{name_of(function)} with out= has no gradient, but an operand requires one. Leave out out=."
        )
    if name_of(function) in _CAST_TO_OUT and targets[0].is_floating_point():
        args, options = map_leaves(lambda x: x.to(targets[0].dtype) if x.is_floating_point() else x, (args, options))
    cast = next(filter(is_autocast, leaves((args, options))), None)  # autocast leaves a call with `out=` alone
    with nullcontext() if cast is None else torch.autocast(cast.device.type, enabled=False):
        results = leaves(function(*args, **options))
    for target, result in zip(targets, results):
        if not torch.can_cast(result.dtype, target.dtype):
            raise errors.ShardwiseRuntimeError(
                f"The {result.dtype} result of {name_of(function)} can't be cast to out=, which is {target.dtype}."
            )
    for target, result in zip(targets, results):
        if target.shape != result.shape and isinstance(target, DTensor) and isinstance(result, DTensor):
            rebinding.become(target, result.to(target.dtype, copy=True))  # type: ignore[arg-type]
        else:
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
    return out
