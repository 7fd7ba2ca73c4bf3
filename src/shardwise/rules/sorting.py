"""Sorting and selecting by order. The sorted dim is whole, except in top-k."""

from typing import Any

from torch import Tensor

from shardwise.rules.form import Call, Dim, Function, Operand, Rule, Site
from shardwise.rules.reductions import reduced_dims, remaining
from shardwise.rules.registry import rule
from shardwise.rules.tools.shapes import memory_order
from shardwise.rules.tools.stages import summaries, whole_along


@rule("sort", "argsort", "msort")
def sort(call: Call) -> Rule:
    x = call.self
    dims = x.labels([call.arguments.get("dim", 0)])
    return Rule({x: dims}, [dims], order=memory_order([x], x.ndim))


@rule("topk")
def top(call: Call) -> Rule:
    """The best `k` of every rank's best `k`. As on one device, the choice among equal values is unspecified."""
    x, k, dim, largest = call.self, call.k, call.self.dim(call.dim), call.largest
    if not x.is_sharded(dim) or not x.numel or not 0 < k <= x.shape[dim]:
        return Rule({x: x.labels([dim])}, [x.labels([dim])])

    def kernel(site: Site) -> Function:
        def candidates(shard: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            values, positions = shard.topk(min(k, shard.shape[dim]), dim, largest)
            return values, site.indices(dim, shard.device)[positions]

        return candidates

    def best(candidates: tuple[Tensor, Tensor], *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        values, indices = (whole_along(part, [dim]) for part in candidates)
        values, chosen = values.topk(k, dim, largest)
        return values, indices.gather(dim, chosen)

    return Rule({x: x.labels()}, [summaries(x, [dim], k)], kernel=kernel, then=best)


@rule("quantile", "nanquantile")
def quantile(call: Call) -> Rule:
    dims = reduced_dims(call)
    levels: list[Dim] = [None] * call.q.ndim if isinstance(call.q, Operand) else []
    return Rule({call.self: call.self.labels(dims)}, [[*levels, *remaining(call, dims)]])
