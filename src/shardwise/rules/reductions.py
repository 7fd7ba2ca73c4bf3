"""Reductions."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise.layout import cut as cuts
from shardwise.layout.cut import Cut
from shardwise.rules.form import Call, Derived, Dim, Function, Misfit, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools import sums_exactly, whole_along


def reduced_dims(call: Call) -> list[int]:
    """The dims that the call reduces. None, or an empty list, means all."""
    x, dims = call.self, call.arguments.get("dim")
    given = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    found = sorted({x.dim(dim) for dim in given}) if x.ndim else []
    if x.ndim and len(found) != len(given):
        raise Misfit
    return found


def remaining(call: Call, dims: Sequence[int]) -> list[Dim]:
    """The result's labels."""
    labels = call.self.labels(dims)
    return labels if call.arguments.get("keepdim") else [label for label in labels if label is not None]


def along_whole_dims(call: Call) -> Rule:
    dims = reduced_dims(call)
    return Rule({call.self: call.self.labels(dims)}, [remaining(call, dims)])


@rule("sum")
def total(call: Call) -> Rule:
    x, dims, dtype = call.self, reduced_dims(call), call.dtype
    linear = [x] if dtype in (None, x.dtype) and sums_exactly(x.dtype) else ()
    reduced = dims if sums_exactly(dtype or torch.int64) else ()
    return Rule({x: x.labels()}, [remaining(call, dims)], reduced=reduced, linear=linear, takes_empty=True)


@rule("mean")
def mean(call: Call) -> Rule:
    x, dims = call.self, reduced_dims(call)
    count = torch.Size([x.shape[dim] for dim in dims]).numel()
    keepdim, dtype = call.arguments.get("keepdim", False), call.dtype or x.dtype
    if not (dtype.is_floating_point or dtype.is_complex) or not count:
        return along_whole_dims(call)
    wide = torch.promote_types(dtype, torch.float32)  # a half-precision sum overflows where the mean does not

    def share(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return (x.sum(dims, keepdim, dtype=wide) / count).to(dtype)

    mean_rule = total(call)
    mean_rule.kernel = lambda site: share if any(map(site.is_cut, dims)) else None
    return mean_rule


def one_each(cut: Cut) -> Cut:
    """The cut of a dim with one element for each rank that holds anything under `cut`."""
    factor = cuts.as_one_factor(cut)
    return cuts.from_sizes([int(bool(piece)) for piece in factor.pieces], factor.axes)


def in_two_stages(call: Call, reduce: Function, again: Function | None = None) -> Rule:
    """Each rank reduces its piece; then the results are gathered and reduced. Both take `(x, dims, keepdim)`."""
    x, dims, keepdim = call.self, reduced_dims(call), bool(call.arguments.get("keepdim"))
    if not x.is_cut(*dims) or not x.numel:
        return along_whole_dims(call)
    return Rule(
        {x: x.labels()},
        [[Derived(dim, one_each) if dim in dims else dim for dim in range(x.ndim)]],
        kernel=lambda site: lambda x, *args, **kwargs: reduce(x, dims, True),
        then=lambda pieces, *args, **kwargs: (again or reduce)(whole_along(pieces, dims), dims, keepdim),
    )


class _Graft(torch.autograd.Function):
    """The first argument's value, with the second's gradient."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, surrogate: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


@rule("amax", "amin", "max.default", "min.default")
def extremum(call: Call) -> Rule:
    reduce = torch.amax if "max" in call.op.name() else torch.amin
    staged = in_two_stages(call, lambda x, dims, keepdim: reduce(x.detach(), dims, keepdim))
    if staged.then is None:
        return staged
    dims, finish = reduced_dims(call), staged.then

    def with_gradient(pieces: torch.Tensor, x: torch.Tensor, *args: Any) -> torch.Tensor:
        best = finish(pieces)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return best
        # Ties share the gradient equally, on whichever ranks they lie.
        kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        winners = x == best.reshape(kept)
        shares = x * (winners.to(x.dtype) / winners.sum(dims, True))
        return _Graft.apply(best, shares.sum(dims, True).reshape(best.shape))

    staged.then = with_gradient
    return staged
