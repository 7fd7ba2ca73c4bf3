"""A unit in the autograd graph.

    shards -> _Collect -> _Gather -> gathered parameters -> the module -> _Gate -> outputs
                             \\___________________ token ___________________/

`_Gather` is one node for all parameters, and its backward starts their reduction. `_Collect` waits for the result:
being a node of its own, it can run later. `_Gate` tells the unit that backward is about to enter it. The token
makes every rank reach `_Gather`, even one that used none of the parameters.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.job.caller import remember_site
from shardwise.fsdp import buckets
from shardwise.fsdp.buckets import Gradients, Member
from shardwise.fsdp.reduction import Reduction, Start, at_once
from shardwise.tensor.inner import held_by, native_apply, note_no_gradient, version_of


class Link:
    """What the nodes of one gather share."""

    def __init__(
        self, members: Sequence[Member], reduction: Reduction, start: Start, on_leaving: Callable[[], None] | None
    ) -> None:
        self.members, self.reduction, self.start, self.on_leaving = members, reduction, start, on_leaving
        self.wait: Callable[[], Gradients] | None = None


def attach(link: Link, shards: Sequence[Tensor], gathered: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The token, and aliases of `gathered` that autograd knows to come from `shards`."""
    return _apply(_Gather, _apply(_Collect, link, *shards), link, gathered)


def gate(output: Tensor, token: Tensor | None, on_entering: Callable[[], None], is_shared: bool) -> Tensor:
    """An alias of `output`. `is_shared`: another output that gets a gate has the same memory."""
    gated = _apply(_Gate, output, token, on_entering)
    if output.requires_grad:
        base = torch_private.base_of(output)
        guard = _WriteGuard(base, is_shared)
        for node in filter(None, (gated.grad_fn, base.grad_fn)):  # a loss may come through either name
            node.register_prehook(guard.check)
    return gated


class _WriteGuard:
    """Refuses a write to a gated output while its memory has another name.

    Autograd does not know that a gate's result is an alias. If a hook has kept the module's `h`, and the caller does
    `y.relu_()` on the gated `y`, then `h` changes too, and a loss on `h` would miss the relu in its gradient. Once
    nothing refers to `h`, the write is harmless.
    """

    def __init__(self, base: Tensor, is_shared: bool) -> None:
        self._memory: Tensor | None = base.detach()
        self._version = version_of(base)
        self._last_name = None if is_shared else weakref.ref(base, self._end)  # views keep their base alive

    def _end(self, _: object) -> None:
        if self._memory is not None and version_of(self._memory) == self._version:
            self._memory = None

    def check(self, gradients: object) -> None:
        if self._memory is not None and version_of(self._memory) != self._version:
            raise ShardwiseRuntimeError(
                f"A fully_shard module returned a tensor whose memory, of {self._memory.numel()} elements, was then "
                "written in place while it had another name: an input, another output, or a tensor that a hook or the "
                "module kept. The gradient would be wrong. Write out of place (x = x + y, inplace=False), keep a "
                "detach(), or return a clone()."
            )


def _apply(function: Any, *args: Any) -> Any:
    """`function.apply` without the layers of Python around it, which look for DTensors and for `torch.func`."""
    return native_apply.__get__(None, function)(*args)


def _nothing(link: Link) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=link.members[0].sharding.mesh.device)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Link, *shards: Tensor) -> Tensor:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return _nothing(link)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        wait, ctx.link.wait = ctx.link.wait, None
        gradients = wait()
        for member, gradient in zip(ctx.link.members, gradients):
            if gradient is None:
                note_no_gradient(member.parameter)
        return None, *gradients


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, collected: Tensor, link: Link, gathered: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.link = link
        ctx.set_materialize_grads(False)
        remember_site(ctx)
        return _nothing(link), *[tensor.detach() for tensor in gathered]

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> tuple[None, None, None]:
        link, sample = ctx.link, next((gradient for gradient in gradients if gradient is not None), None)
        if sample is not None and (transforms.is_legacy_batched(sample) or transforms.is_batched(sample)):
            raise transforms.batched_gradient_refusal()
        if link.on_leaving:
            link.on_leaving()
        kept = [torch_private.will_accumulate(node) for node, _ in ctx.next_functions[0][0].next_functions]
        # Autograd drops the gradient of a shard that has been frozen since forward, so none may wait for it either.
        kept = [is_kept and held_by(member.parameter).requires_grad for is_kept, member in zip(kept, link.members)]
        if torch.is_grad_enabled():
            link.wait = at_once(lambda: _Reduce.apply(link, kept, _nothing(link).requires_grad_(), *gradients))
        else:
            link.wait = link.start(link.reduction.job(link.members, list(gradients), kept), link.members)
        return None, None, None


class _Reduce(torch.autograd.Function):
    """The backward of `_Gather` under `create_graph`. Its own is a gather again.

    The forward divides by the number n of batches, and the backward does not. Each rank differentiates its own loss and
    not the mean of all n, so the gradients of its activations are n times the mean's, until a reduction divides them.
    """

    @staticmethod
    def forward(ctx: Any, link: Link, kept: list[bool], on_every_rank: Tensor, *gradients: Tensor | None) -> Any:
        ctx.link = link
        # Also without sync, since what accumulates has no graph.
        totals = link.reduction.job(link.members, list(gradients), kept, flushes=True)()
        return tuple([g if g is None else g.detach() for g in totals])

    @staticmethod
    def backward(ctx: Any, *shards: Tensor | None) -> tuple[Tensor | None, ...]:
        members, reduction = ctx.link.members, ctx.link.reduction
        filled = [torch.zeros_like(held_by(m.parameter)) if s is None else s for m, s in zip(members, shards)]
        with torch.no_grad():
            gathered = buckets.gather(members, filled, reduction.tag)
        _, *tracked = attach(Link(members, reduction, at_once, None), filled, gathered)
        return None, None, None, *[g if needed else None for g, needed in zip(tracked, ctx.needs_input_grad[3:])]


class _Gate(torch.autograd.Function):
    """A node, not a hook: an in-place operator on a view would drop a hook."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor | None, on_entering: Callable[[], None]) -> Tensor:
        ctx.on_entering = on_entering
        ctx.set_materialize_grads(False)
        remember_site(ctx)
        return output.detach()  # autograd forbids writing to a view that a custom function returns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        ctx.on_entering()
        return gradient, None, None  # autograd runs a node that it can reach, whether or not a gradient arrives
