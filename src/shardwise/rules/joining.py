"""Joining, padding and repeating. Along a sharded dim no data moves: the result is sharded where its parts are."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes
from shardwise.layout.runs import Runs
from shardwise.layout.sharding import WHOLE, DimSharding, Factor
from shardwise.rules.form import Call, Derived, Dim, Function, Misfit, Operand, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools.shapes import is_permuted, kept_order, probed_order
from shardwise.rules.tools.stages import layout_of, relayout

aten = torch.ops.aten


@rule("cat", "concat", "concatenate")
def concatenation(call: Call) -> Rule:
    """Two parts sharded as [0:2 | 2:4] make one that is sharded as [0:2,4:6 | 2:4,6:8], as in a packed projection."""
    parts = [x for x in call.tensors if x.shape != (0,)] or call.tensors  # PyTorch skips these, whatever the ndim
    dim, skipped = parts[0].dim(call.dim), [x for x in call.tensors if x not in parts]
    others, order = parts[0].labels([dim]), kept_order(*call.tensors)
    if any(x.ndim != parts[0].ndim for x in parts):
        raise Misfit
    if not any(x.is_sharded(dim) for x in parts):
        return Rule(dict.fromkeys(parts, others), [others], unread=skipped, order=order, takes_empty=True)
    # One part carries the label. The others follow it onto the same axes, each with bounds of its own.
    leader = max((x for x in parts if x.is_sharded(dim)), key=lambda x: x.shape[dim])

    def sharding_of(x: Operand, sharding: DimSharding) -> DimSharding:
        own, axes = x.layout.shardings[dim], shardings.axes_of(sharding)
        if x is leader:
            return sharding
        return own if shardings.axes_of(own) == axes else shardings.chunked(x.shape[dim], x.layout.mesh, axes)

    def joined(sharding: DimSharding) -> DimSharding | None:
        if shardings.as_one_factor(sharding).size != leader.shape[dim]:
            return None
        factors = [shardings.as_one_factor(sharding_of(x, sharding)) for x in parts]
        *starts, size = itertools.accumulate((factor.size for factor in factors), initial=0)
        shards = [
            runs.coalesce((a + start, b + start) for start, shard in zip(starts, held) for a, b in shard)
            for held in zip(*(factor.shards for factor in factors))
        ]
        return (Factor(size, factors[0].axes, tuple(shards)),)

    def with_dim(label: Dim) -> list[Dim]:
        return [*others[:dim], label, *others[dim + 1 :]]

    dims = {x: with_dim(dim if x is leader else Derived(dim, functools.partial(sharding_of, x))) for x in parts}
    return Rule(dims, [with_dim(Derived(dim, joined))], unread=skipped, order=order, takes_empty=True)


@rule("stack")
def stack(call: Call) -> Rule:
    dims = call.tensors[0].labels()
    if any(x.ndim != len(dims) for x in call.tensors):
        raise Misfit
    result: list[Dim] = dims.copy()
    result.insert(call.dim % (len(dims) + 1), None)
    order = probed_order(call.tensors, lambda *xs: torch.stack(xs, call.dim)) if is_permuted(*call.tensors) else None
    return Rule(dict.fromkeys(call.tensors, dims), [result], order=order, takes_empty=True)


@rule("block_diag")
def block_diag(call: Call) -> Function:
    if any(x.ndim > 2 for x in call.tensors):
        raise Misfit

    def by_rows(tensors: list[Tensor]) -> Tensor:
        blocks = list(map(torch.atleast_2d, tensors))
        *starts, width = itertools.accumulate((block.shape[1] for block in blocks), initial=0)
        return torch.cat([aten.constant_pad_nd(x, (at, width - at - x.shape[1])) for x, at in zip(blocks, starts)])

    return by_rows


def _margins(x: Operand, widths: list[int]) -> dict[int, tuple[int, int]]:
    """What is added before and after each padded dim, the last dim first."""
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise Misfit
    return {x.ndim - 1 - index: margin for index, margin in enumerate(zip(widths[::2], widths[1::2]))}


@rule("constant_pad_nd")
def constant_pad(call: Call) -> Rule | Function:
    """A margin goes to the rank that holds the element next to it."""
    x, margins = call.self, _margins(call.self, call.pad)
    crops = {dim: (max(-before, 0), max(-after, 0)) for dim, (before, after) in margins.items()}
    if any(sum(crop) > x.shape[dim] for dim, crop in crops.items()):
        raise Misfit
    if any(width < 0 for width in call.pad):
        kept = [slice(a, size - b) for dim, size in enumerate(x.shape) for a, b in [crops.get(dim, (0, 0))]]
        return lambda x, pad, *args: aten.constant_pad_nd(x[tuple(kept)], [max(width, 0) for width in pad], *args)

    def share(dim: int, shard: Runs) -> tuple[int, int]:
        before, after = margins[dim]
        return (before * (shard[0][0] == 0), after * (shard[-1][1] == x.shape[dim])) if shard else (0, 0)

    def grown(dim: int, sharding: DimSharding) -> DimSharding:
        factor, (before, after) = shardings.as_one_factor(sharding), margins[dim]
        size, end = before + factor.size + after, before + factor.size
        shards = [
            runs.coalesce([(0, first), *((a + before, b + before) for a, b in shard), (end, end + last)])
            for shard in factor.shards
            for first, last in [share(dim, shard)]
        ]
        return (Factor(size, factor.axes, tuple(shards)),)

    def kernel(site: Site) -> Function:
        widths = [w for dim in margins for w in (share(dim, site.runs(dim)) if site.is_sharded(dim) else margins[dim])]
        return lambda x, pad, *args: aten.constant_pad_nd.default(x, widths, *args)

    dims = x.labels([dim for dim in margins if not x.shape[dim]])
    result = [
        Derived(dim, functools.partial(grown, dim)) if label is not None and any(margins.get(dim, ())) else label
        for dim, label in enumerate(dims)
    ]
    return Rule({x: dims}, [result], kernel=kernel, order=kept_order(x), takes_empty=True)


@rule("_pad_circular", *(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)))
def pad_from_contents(call: Call) -> Rule:
    x = call.self
    margins = _margins(x, call.arguments.get("pad") or call.arguments.get("padding", ()))
    dims = x.labels([dim for dim, margin in margins.items() if any(margin)])
    is_image = len(margins) == x.ndim - 2 and "circular" not in call.op.name()
    return Rule({x: dims}, [dims], order=kept_order(x, only_on_cpu=True) if is_image else None)


@rule("repeat")
def repeat(call: Call) -> Rule | Function:
    x, extra = call.self, len(call.repeats) - call.self.ndim
    if extra < 0 or any(count < 0 for count in call.repeats):
        raise Misfit
    if 0 in call.repeats:
        shape = [size * count for size, count in zip((1,) * extra + x.shape, call.repeats)]
        return lambda x, *args: x.reshape(-1)[:0].reshape(shape).clone()
    sizes = {f"copy {dim}": count for dim, count in enumerate(call.repeats[extra:])}
    result: list[Dim] = [None] * extra
    result += [(f"copy {dim}", dim) for dim in range(x.ndim)]
    return Rule({x: x.labels()}, [result], sizes=sizes)


@rule("repeat_interleave.self_int")
def repeat_interleave(call: Call) -> Rule | Function:
    x, count = call.self, call.repeats
    if call.dim is None:
        return lambda x, count, dim=None, **kwargs: x.reshape(-1).repeat_interleave(count, 0, **kwargs)
    dim = x.dim(call.dim)
    if count <= 0 or call.output_size not in (None, count * x.shape[dim]):
        raise Misfit
    lopsided = [d for d in range(dim, x.ndim) if _leaves_a_rank_idle(x.layout.shardings[d])]
    axes = tuple(sorted(axis for d in lopsided for axis in shardings.axes_of(x.layout.shardings[d])))
    if dim and axes and count >= x.layout.mesh.size(axes) and not x.is_sharded(*{dim}.difference(lopsided)):
        return lambda x, *args, **kwargs: _spread_copies(x, count, dim, lopsided, axes)
    result = x.labels()
    result[dim] = (dim, "copy")

    def local(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x.repeat_interleave(count, dim)

    return Rule({x: x.labels()}, [result], sizes={"copy": count}, kernel=lambda site: local, takes_empty=True)


def _leaves_a_rank_idle(sharding: DimSharding) -> bool:
    return any(factor.axes and not all(factor.shards) for factor in sharding)


def _spread_copies(x: Tensor, count: int, dim: int, gathered: list[int], axes: Axes) -> Tensor:
    """A few ranks hold a head that many heads share, as Mamba-2's B and C. All ranks get it, and make some copies."""
    layout: Any = layout_of(x)
    kept = tuple(WHOLE if d in gathered else sharding for d, sharding in enumerate(layout.shardings))
    x = relayout(x, Layout(layout.mesh, layout.shape, kept, reduced=axes if x.is_floating_point() else ()))
    size = x.shape[dim]
    sources = x.new_zeros(size * count, dtype=torch.long) + torch.arange(size * count, device=x.device) // count
    copies = shardings.join([(WHOLE, size), (shardings.chunked(count, layout.mesh, axes), count)])
    return x.index_select(dim, relayout(sources, Layout(layout.mesh, (size * count,), (copies,))))
