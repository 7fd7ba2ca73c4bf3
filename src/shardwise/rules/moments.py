"""Variance and standard deviation. Over a sharded dim the shards' moments are gathered once, and merged."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.rules.form import Call, Function, Rule
from shardwise.rules.reductions import along_whole_dims, keeps_dims, reduced_dims, spans_ranks
from shardwise.rules.registry import rule
from shardwise.rules.tools.dtypes import wide
from shardwise.rules.tools.stages import summaries, whole_along


@rule("var", "std", "var_mean", "std_mean")
def variance(call: Call) -> Rule | Function:
    x, dims, keepdim, name = call.self, reduced_dims(call), keeps_dims(call), call.op.name()
    if not spans_ranks(call) or not (x.dtype.is_floating_point or x.dtype.is_complex):
        return along_whole_dims(call)
    correction = call.arguments.get("unbiased", call.arguments.get("correction"))
    correction = 1 if correction is None else +correction
    count = math.prod([x.shape[dim] for dim in dims])
    scale = count / (count - correction) if count > correction else math.inf

    def results(spread: Tensor, mean: Tensor) -> Any:
        spread = (_root(spread) if "std" in name else spread).to(x.dtype.to_real())
        return (spread, mean.to(x.dtype)) if "mean" in name else spread

    def of_complex(z: Tensor, *args: Any, **kwargs: Any) -> Any:
        real, imag = (torch.var_mean(part, dims, correction=correction, keepdim=keepdim) for part in (z.real, z.imag))
        return results(real[0] + imag[0], torch.complex(real[1], imag[1]))

    def of_shard(shard: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The mean travels as two numbers: one would round away the differences between the shards.
        rough = shard.detach().mean(dims, True, dtype=wide(shard.dtype))
        centred = shard - rough
        rest = centred.mean(dims, True)
        spread = (centred.square().mean(dims, True) - rest.square()).clamp_min(0)
        weight = torch.full_like(rough, math.prod([shard.shape[dim] for dim in dims]) / count)
        return torch.stack([weight, rough, rest, spread], -1)

    def merged(moments: Tensor, *args: Any, **kwargs: Any) -> Any:
        first = moments = whole_along(moments, dims)
        for dim in dims:
            first = first.narrow(dim, 0, 1)
        # Measured from the first shard's mean, the offsets of a constant are exactly zero.
        weight, rough, rest, spread = moments.unbind(-1)
        _, first_rough, first_rest, _ = first.detach().unbind(-1)
        weight, offsets = weight.detach(), (rough.detach() - first_rough) + (rest - first_rest)
        offset = (weight * offsets).sum(dims, True)
        spread = (weight * (spread + (offsets - offset).square())).sum(dims, keepdim)
        return results(spread * scale, (first_rough + (first_rest + offset)).reshape(spread.shape))

    if x.dtype.is_complex:
        return of_complex
    return Rule({x: x.labels()}, [summaries(x, dims)], kernel=lambda site: of_shard, then=merged)


def _root(spread: Tensor) -> Tensor:
    """The square root, with the gradient and the tangent of zero that `std` has at zero."""
    is_zero = spread == 0
    return spread.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
