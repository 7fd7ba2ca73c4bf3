"""`torch.func` and forward-mode AD: whether they are on, what they have wrapped, and stepping outside them.

They act on the local tensors, as autograd does. But a tensor that they follow need not say so: the `requires_grad` of a
batched tensor is False whatever lies in it, and a tangent flows under `no_grad` too. So a shortcut for tensors without
a gradient asks `tracks`, and a hook on a gradient goes through `changing_gradient`.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseNotImplementedError
from shardwise.base.lowering import phase

T = TypeVar("T")

has_levels = torch_private.are_functorch_transforms_active  # `torch.func` keeps a level for each nested transform
is_wrapped = torch_private.is_transformed
is_legacy_batched = torch_private.is_legacy_batched  # by autograd's own, older vmap
_in_dual_level = torch_private.in_dual_level

_lent = contextvars.ContextVar("lent", default=frozenset[int]())


def is_active() -> bool:
    return has_levels() or _in_dual_level(forward_ad)


def tracks(tensor: Tensor) -> bool:
    """Whether a derivative of any kind may pass through it."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or has_levels() or _in_dual_level(forward_ad)


def follows(tensor: Tensor) -> bool:
    """Whether a plain tensor is an input of a transform, or comes from one."""
    return is_wrapped(tensor) or call_outside(forward_ad.unpack_dual, tensor).tangent is not None


def layers(tensor: Tensor) -> list[Tensor]:
    """A plain tensor, and what each transform has wrapped in it. The last has the memory."""
    return [tensor, *layers(torch_private.unwrap_transformed(tensor))] if is_wrapped(tensor) else [tensor]


def innermost(tensor: Tensor) -> Tensor:
    return layers(tensor)[-1] if is_wrapped(tensor) else tensor


def with_tangents(tensor: Tensor) -> list[Tensor]:
    """A plain tensor and its tangents, without wrappers. A transform shows its own only while it is the innermost."""
    level = torch_private.transform_levels()[-1] if has_levels() else None
    parts = [tensor]
    if level is None:
        may_be_dual = _in_dual_level(forward_ad) and tensor.layout is torch.strided and not is_legacy_batched(tensor)
    else:
        may_be_dual = level.key().name == "Jvp" and torch_private.transform_level_of(tensor) == level.level()
    if may_be_dual and (tangent := forward_ad.unpack_dual(tensor).tangent) is not None:
        parts.append(tangent)
    if level is None:
        return parts
    parts = [layers(x)[torch_private.transform_level_of(x) == level.level()] for x in parts]
    with level.lower():
        return [each for x in parts for each in with_tangents(x)]


def is_batched(tensor: Tensor) -> bool:
    return is_wrapped(tensor) and any(map(torch_private.is_batched, layers(tensor)))


def batched_gradient_refusal() -> ShardwiseNotImplementedError:
    return ShardwiseNotImplementedError(
        "A collective cannot follow the batch of derivatives that is_grads_batched=True, vectorize=True or "
        "torch.func.vmap around autograd.grad makes. Use torch.func.jacrev or jacfwd, or vmap around vjp."
    )


def call_functionally(original: Callable[..., T], module: Any, tensors: Any, *args: Any, **kwargs: Any) -> T:
    """Wraps `functional_call`, to note which tensors it lends to the module."""
    if torch.compiler.is_dynamo_compiling():
        return original(module, tensors, *args, **kwargs)
    token = _lent.set(_lent.get() | set(map(id, tensors.values())))
    try:
        return original(module, tensors, *args, **kwargs)
    finally:
        _lent.reset(token)


def lent() -> frozenset[int]:
    """The ids of the tensors that stand in for parameters for one call, and so must not be taken for new ones."""
    return frozenset() if torch.compiler.is_dynamo_compiling() else _lent.get()


class Batch(NamedTuple):
    """One `vmap` that is running."""

    level: int
    size: int
    randomness: str


def batches() -> list[Batch]:
    """The outermost first."""
    running = [each for each in torch_private.transform_levels() if each.key().name == "Vmap"]
    return [Batch(each.level(), each.batch_size(), each.randomness()) for each in running]


def batch_strides(tensor: Tensor) -> dict[int, int]:
    """For the level of each `vmap` that has batched a plain tensor: how far its samples lie apart."""
    return {
        torch_private.transform_level_of(outer): inner.stride(torch_private.batch_dim_of(outer))
        for outer, inner in itertools.pairwise(layers(tensor))
        if torch_private.is_batched(outer)
    }


def name() -> str:
    """Of what is running. `vjp` and `jacrev` run as `grad`, and `jacfwd` as `vmap` and `jvp`."""
    kinds = dict.fromkeys(f"torch.func.{each.key().name.lower()}" for each in torch_private.transform_levels())
    return " and ".join(kinds) or ("forward-mode AD" if is_active() else "functional_call")


def refusal(what: str, way_out: str) -> ShardwiseNotImplementedError:
    return ShardwiseNotImplementedError(f"{name()} cannot follow {what}. {way_out}")


def refuse_recording() -> None:
    """For the code that a transform runs in place of a collective. Two transforms want operators alone."""
    is_linearizing = not phase.lowering and torch_private.is_making_fx()
    if is_linearizing or any(each.key().name == "Functionalize" for each in torch_private.transform_levels()):
        raise ShardwiseNotImplementedError(
            f"{'torch.func.linearize, or make_fx,' if is_linearizing else 'torch.func.functionalize'} cannot follow "
            "collectives, so it takes no DTensor and no sharded module. Use torch.func.jvp, or torch.compile."
        )


@contextlib.contextmanager
def suspended() -> Iterator[list[Any]]:
    """Inside, `torch.func` wraps nothing: for tensors that outlive it, or whose memory is read. Gives the levels."""
    levels = []
    while has_levels():
        levels.append(torch_private.pop_transform_level())
    try:
        yield levels[::-1]
    finally:
        for level in reversed(levels):
            torch_private.push_transform_level(level)


def call_outside(function: Callable[..., T], *args: Any) -> T:
    if not has_levels():
        return function(*args)
    with suspended():
        return function(*args)


def entered_outside(context: contextlib.AbstractContextManager[None]) -> contextlib.AbstractContextManager[None]:
    """Enters and leaves `context` with `torch.func` suspended. The block itself runs under it."""
    return _entered_outside(context) if has_levels() else context


@contextlib.contextmanager
def _entered_outside(context: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    call_outside(context.__enter__)
    try:
        yield
    finally:
        call_outside(context.__exit__, None, None, None)


def changing_gradient(tensor: Tensor, change: Callable[[Any], Any], may_be_written: bool = False) -> Tensor:
    """An alias of a tracked tensor, whose gradient passes through `change`.

    A hook is quicker than a node, but it reaches one level of a transform only, and a write to the alias drops it.
    """
    if may_be_written or is_active():
        return _ChangeGradient.apply(tensor, change)
    alias = tensor.view_as(tensor)
    alias.register_hook(change)
    return alias


class _ChangeGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        return tensor.detach()  # autograd forbids writing to a view that a custom function returns

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.change = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.change(gradient), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return changing_gradient(tangent, ctx.change)  # a loss may depend on the tangent
