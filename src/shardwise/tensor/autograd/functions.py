"""Users' `autograd.Function`s on DTensors.

`Function.apply` bypasses `__torch_function__`, and would record its node on the wrappers. So it is
wrapped: given a DTensor, it runs the user's forward and backward inside a function of the locals.

Those two see DTensors, unless the function has a rule (`ops/user_rules.py`). One that fails because it needs their
memory, as a Triton kernel does, is started again on whole tensors.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from shardwise.base import formats, torch_private, transforms
from shardwise.base.arguments import leaves, map_leaves
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.tensor.autograd.graph import note_computed, unwrap_gradient, wrap_gradient
from shardwise.tensor.core import aliasing, gathering, history, own_batches, raw_memory
from shardwise.tensor.core.overrides import OVERRIDES
from shardwise.tensor.core.reading import conform, native_apply, spec_or_none, unwrap
from shardwise.tensor.dtensor import DTensor, is_dynamos, wrap

# While the `tp` probe runs, its function that takes each call on plain tensors, as `(apply, cls, args, kwargs)`.
observers: list[Callable[..., Any]] = []
listeners: list[Callable[..., None]] = []  # they hear `(cls, args, result)` after each call


def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    result = _apply(cls, args, kwargs)
    for listener in listeners:
        listener(cls, args, result)
    return result


def _apply(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if transforms.has_levels() and issubclass(cls, Function):  # each transform comes back with a function of its own
        return native_apply.__get__(None, cls)(*args, **kwargs)
    for arg in (*args, *kwargs.values()):
        if type(arg) in formats.GO_FIRST and (result := arg.apply_function(cls, args, kwargs)) is not NotImplemented:
            return result
    if DTensor in map(type, args) or (kwargs and DTensor in map(type, kwargs.values())):
        args = _positional(cls, args, kwargs) if kwargs else args
        # What a function does with a `fully_shard` weight is unseen, and may be particular to this rank's batch.
        if any(map(own_batches.is_tracked, tensors := leaves(args))) or own_batches.has_activation(tensors):
            return own_batches.call_on_gathered(functools.partial(apply, cls), cls.__name__, args, {})
        has_rule = cls in OVERRIDES and not any(map(is_dynamos, tensors))
        return OVERRIDES[cls](*args) if has_rule else _apply_without_rule(cls, args)
    if observers:
        return observers[-1](native_apply.__get__(None, cls), cls, args, kwargs)
    return native_apply.__get__(None, cls)(*args, **kwargs)


def _apply_without_rule(cls: Any, args: tuple[Any, ...]) -> Any:
    try:
        return _attempt(cls, "forward", args, _apply_to_locals, cls, args)
    except raw_memory.NeedsMemory:
        pass  # outside the handler, the first attempt's tensors are freed
    return apply_to_whole(cls, args)


def apply_to_whole(cls: Any, args: tuple[Any, ...]) -> Any:
    return gathering.run_whole(native_apply.__get__(None, cls), args, {}, kernel=cls)


def _attempt(cls: Any, part: str, given: Any, function: Any, *args: Any) -> Any:
    """`raw_memory.attempt`. After `NeedsMemory`, the tensors in `given` and the host's generator are as before."""
    if cls is CheckpointFunction:  # it runs a whole block of the model, whose kernels speak for themselves
        return function(*args)
    tensors = leaves(given)
    before, generator = list(map(_writes_to, tensors)), torch.default_generator.clone_state()
    try:
        return raw_memory.attempt(function, *args)
    except raw_memory.NeedsMemory as error:
        if before != list(map(_writes_to, tensors)):
            raise ShardwiseRuntimeError(
                f"{cls.__name__}.{part} wrote to a tensor, and then needed the memory of a distributed one, so it "
                f"cannot start again on whole tensors. Give it a rule with shardwise.register_rule, or have it gather "
                f"from the start: register_rule({cls.__name__}, lambda *args: None)."
            ) from error.__cause__
        torch.default_generator.set_state(generator.get_state())
        raise


def _writes_to(tensor: torch.Tensor) -> Any:
    return aliasing.stamp_of(tensor) if isinstance(tensor, DTensor) else aliasing.version_of(tensor)


def all_arguments(cls: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the defaults of `forward` filled in."""
    return _positional(cls, args, {})


def _sets_up_context(cls: Any) -> bool:
    return cls.setup_context is not Function.setup_context


def _positional(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    context = () if _sets_up_context(cls) else (None,)
    bound = inspect.signature(cls.forward).bind(*context, *args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise ShardwiseRuntimeError(f"{cls.__name__}.apply got DTensors and keyword-only {list(bound.kwargs)}.")
    return bound.args[len(context) :]


class _Exchange:
    """Carries the distributed arguments into forward and the results out, past autograd."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.args = args
        self.results: tuple[Any, ...] = ()


def _apply_to_locals(cls: Any, args: tuple[Any, ...]) -> Any:
    exchange = _Exchange(args)
    outputs = native_apply.__get__(None, _on_locals(cls))(*map(unwrap, args), exchange)
    many = isinstance(outputs, tuple)
    wrapped = tuple(map(_rewrap, exchange.results, outputs if many else (outputs,), itertools.repeat(args)))
    return wrapped if many else wrapped[0]


def _rewrap(result: Any, local: Any, args: tuple[Any, ...]) -> Any:
    if not isinstance(result, DTensor):
        return local
    if local is result._local and (not local.requires_grad or any(result is arg for arg in args)):
        if local.requires_grad:  # an input that was marked dirty: only now does its graph show the write
            aliasing.note_write(result)
        return result
    output = aliasing.view_of(result, local, result._spec)
    if not is_dynamos(output):
        history.inherit_cuts(output, [x for x in args if isinstance(x, DTensor)])
    return output


@functools.lru_cache(1024)
def _on_locals(cls: Any) -> Any:
    """The twin of the user's function, with the same name."""

    def forward(ctx: Any, *locals_then_exchange: Any) -> Any:
        exchange = locals_then_exchange[-1]
        if _sets_up_context(cls):
            result = cls.forward(*exchange.args)
            cls.setup_context(ctx, exchange.args, result)
        else:
            result = cls.forward(ctx, *exchange.args)
        exchange.results = result if isinstance(result, tuple) else (result,)
        ctx.shardwise_specs = [list(map(spec_or_none, x or ())) for x in (exchange.args, exchange.results, ctx.to_save)]
        ctx.shardwise_wrappers = list(map(_wraps_dtensors, exchange.args))
        ctx.shardwise_edges = [spec_or_none(x) for x in exchange.args if isinstance(x, torch.Tensor)]
        ctx.shardwise_saved_for_jvp = list(map(spec_or_none, getattr(ctx, "saved_for_forward", None) or ()))
        for name in ("to_save", "saved_for_forward", "dirty_tensors", "non_differentiable"):
            if getattr(ctx, name, None) is not None:
                setattr(ctx, name, tuple(map(unwrap, getattr(ctx, name))))
        return tuple(map(unwrap, result)) if isinstance(result, tuple) else unwrap(result)

    def backward(ctx: Any, *local_gradients: Any) -> Any:
        inputs, outputs, _ = ctx.shardwise_specs
        arriving = list(map(wrap_gradient, local_gradients, outputs))
        leaving = _backward(cls, ctx, arriving)
        leaving = leaving if isinstance(leaving, tuple) else (leaving,)
        if len(leaving) < len(inputs) or any(extra is not None for extra in leaving[len(inputs) :]):
            raise ShardwiseRuntimeError(
                f"{cls.__name__}.backward returned {len(leaving)} gradients for {len(inputs)} inputs."
            )
        return *map(_local_gradient, leaving, inputs, ctx.needs_input_grad, ctx.shardwise_wrappers), None

    def jvp(ctx: Any, *local_tangents: Any) -> Any:
        """A tangent is laid out as its primal is."""
        inputs, outputs, saved = ctx.shardwise_specs
        ctx.shardwise_specs[2] = ctx.shardwise_saved_for_jvp  # which `saved_tensors` gives meanwhile
        try:
            leaving = cls.jvp(ctx, *map(_wrap_saved, local_tangents, inputs))
        finally:
            ctx.shardwise_specs[2] = saved
        tangents = tuple(map(_local_tangent, leaving if isinstance(leaving, tuple) else (leaving,), outputs))
        return tangents if isinstance(leaving, tuple) else tangents[0]

    kind: Any = Function if issubclass(cls, Function) else Function.__base__  # of a function that `torch.func` made
    twin = type(cls.__name__, (kind,), {each.__name__: staticmethod(each) for each in (forward, backward, jvp)})
    context, base = torch_private.context_class(twin), torch_private.FunctionBase
    context.needs_input_grad = property(lambda ctx: base.needs_input_grad.__get__(ctx)[:-1])
    context.saved_tensors = property(_saved_tensors)
    context.register_hook, context.register_prehook = _register_hook, _register_prehook
    return twin


def _backward(cls: Any, ctx: Any, arriving: list[Any]) -> Any:
    """Forward may have done without memory, or have had that of replicas, where backward cannot."""
    function = cls.vjp if cls.backward is Function.backward else cls.backward

    def run(gradients: list[Any]) -> Any:
        return function(ctx, list(gradients)) if getattr(cls, "boxed_grads_call", False) else function(ctx, *gradients)

    kept = {name: value for name, value in vars(ctx).items() if leaves(value, DTensor)}
    # Read once for both attempts, since a checkpoint hands each out only once.
    saved = ctx.shardwise_saved = ctx.saved_tensors if ctx.shardwise_specs[2] else ()
    try:
        with contextlib.suppress(raw_memory.NeedsMemory):
            return _attempt(cls, "backward", (arriving, saved, kept), run, arriving)
        given = arriving, saved, kept
        gathering.warn(cls, [x._spec for x in leaves(given, DTensor)])
        gradients, ctx.shardwise_saved, whole = map_leaves(gathering.copy_of, given, DTensor)
        vars(ctx).update(whole)
        try:
            return run(gradients)
        finally:
            vars(ctx).update(kept)
    finally:
        del ctx.shardwise_saved


def _saved_tensors(ctx: Any) -> tuple[Any, ...]:
    if "shardwise_saved" in vars(ctx):
        return ctx.shardwise_saved
    return tuple(map(_wrap_saved, torch_private.FunctionBase.saved_tensors.__get__(ctx), ctx.shardwise_specs[2]))


def _register_hook(ctx: Any, hook: Any) -> Any:
    """A module's backward hooks are hooks on such a node. They see whole gradients, as its backward does."""
    edges, outputs = ctx.shardwise_edges, ctx.shardwise_specs[1]

    def on_locals(leaving: Any, arriving: Any) -> Any:
        given = _wrapped(leaving, edges)
        return _replaced(hook(given, _wrapped(arriving, outputs)), given, edges)

    return torch_private.FunctionBase.register_hook(ctx, on_locals)


def _register_prehook(ctx: Any, hook: Any) -> Any:
    outputs = ctx.shardwise_specs[1]

    def on_locals(arriving: Any) -> Any:
        given = _wrapped(arriving, outputs)
        return _replaced(hook(given), given, outputs)

    return torch_private.FunctionBase.register_prehook(ctx, on_locals)


def _wrapped(gradients: Any, specs: list[Any]) -> tuple[Any, ...]:
    return tuple(map(wrap_gradient, gradients, specs))


def _replaced(gradients: Any, given: Any, specs: list[Any]) -> tuple[Any, ...] | None:
    """`gradients` is what a hook has returned. Without any, it may have written to those that it was `given`."""
    for gradient, spec in zip(given if gradients is None else gradients, specs):
        note_computed(gradient, spec)
    return None if gradients is None else tuple(unwrap_gradient(*pair) for pair in zip(gradients, specs, strict=True))


def _wrap_saved(local: Any, spec: Any) -> Any:
    return local if spec is None or local is None else wrap(local, spec)


def _local_tangent(tangent: Any, spec: Any) -> Any:
    return unwrap_gradient(tangent, None) if spec is None or tangent is None else conform(tangent, spec)


def _wraps_dtensors(value: Any) -> bool:
    return formats.is_wrapper(value) and DTensor in map(type, formats.parts(value))


def _local_gradient(gradient: Any, spec: Any, needed: bool, is_wrapper: bool) -> Any:
    if not needed:
        return None
    if is_wrapper:  # its gradient stays a DTensor: see `dispatch/wrappers.py`
        return gradient
    if spec is not None and isinstance(gradient, torch.Tensor) and gradient.shape != spec.shape:
        gradient = gradient.sum_to_size(spec.shape)  # as the engine does for a broadcast input
    note_computed(gradient)
    return unwrap_gradient(gradient, spec)
