"""Copies that reorder or blank out elements. Where it can, a rank keeps its data, under a new sharding."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.base.schema import schema_of
from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.runs import Runs
from shardwise.layout.sharding import DimSharding
from shardwise.rules.form import Call, Derived, Dim, Function, Misfit, Operand, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools.shapes import kept_order, memory_order

aten = torch.ops.aten


def _moved(dim: int, move: Callable[[Runs], Runs]) -> Derived:
    """The dim in which a rank holds `move(shard)`."""

    def sharding(source: DimSharding) -> DimSharding:
        factor = shardings.as_one_factor(source)
        return (factor._replace(shards=tuple(map(move, factor.shards))),)

    return Derived(dim, sharding)


@rule("flip")
def flip(call: Call) -> Rule:
    def mirrored(size: int, shard: Runs) -> Runs:
        return tuple([(size - stop, size - start) for start, stop in reversed(shard)])

    x, result = call.self, call.self.labels()
    for dim in map(x.dim, call.dims):
        result[dim] = _moved(dim, functools.partial(mirrored, x.shape[dim]))
    return Rule({x: x.labels()}, [result], order=memory_order([x], x.ndim), takes_empty=True)


@rule("roll")
def roll(call: Call) -> Rule | Function:
    x, dims, shifts = call.self, _listed(call.dims), _listed(call.shifts)
    if not x.numel or len(shifts) != (len(dims) or 1):
        raise Misfit
    if not dims:
        return lambda x, *args: x.reshape(-1).roll(shifts, 0).reshape(x.shape)
    totals: dict[int, int] = {}
    for dim, shift in zip(map(x.dim, dims), shifts):
        totals[dim] = (totals.get(dim, 0) + shift) % x.shape[dim]

    def wrapped(dim: int, shard: Runs) -> Runs:
        """The indices that pass the end."""
        return runs.intersect(shard, runs.span(x.shape[dim] - totals[dim], x.shape[dim]))

    def shifted(dim: int, shard: Runs) -> Runs:
        shift, back = totals[dim], x.shape[dim] - totals[dim]
        first = [(a - back, b - back) for a, b in wrapped(dim, shard)]
        return runs.coalesce(first + [(a + shift, b + shift) for a, b in runs.intersect(shard, ((0, back),))])

    def kernel(site: Site) -> Function:
        local = [runs.length(wrapped(dim, site.runs(dim))) for dim in totals]
        return lambda x, *args: x.roll(local, list(totals))

    result = [_moved(dim, functools.partial(shifted, dim)) if totals.get(dim) else dim for dim in range(x.ndim)]
    order = kept_order(x, only_on_cpu=True) if all(totals.values()) else None
    return Rule({x: x.labels()}, [result], kernel=kernel, order=order, takes_empty=True)


def _listed(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


@rule("rot90")
def rot90(call: Call) -> Function:
    x, turns = call.self, call.k % 4
    if len(call.dims) != 2 or x.dim(call.dims[0]) == x.dim(call.dims[1]):
        raise Misfit
    a, b = call.dims
    flipped = [(), (b,), (a, b), (a,)][turns]
    return lambda x, *args: x.flip(flipped).transpose(a, b) if turns % 2 else x.flip(flipped)


def _by_distance(call: Call, blanked: Callable[[Tensor, Tensor], Tensor], value: Any) -> Rule:
    """Fills the elements of the last two dims for which `blanked(row, column)` holds."""
    x = call.self
    rows, columns = x.dim(-2), x.dim(-1)
    fill = Tensor.masked_fill_ if schema_of(call.op).written else Tensor.masked_fill

    def kernel(site: Site) -> Function | None:
        def blank(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return fill(x, blanked(site.indices(rows, x.device)[:, None], site.indices(columns, x.device)), value)

        return blank if site.is_sharded(rows) or site.is_sharded(columns) else None

    return Rule({x: x.labels()}, [x.labels()], kernel=kernel, takes_empty=True)


@rule("tril")
def tril(call: Call) -> Rule:
    return _by_distance(call, lambda row, column: column - row > call.diagonal, 0)


@rule("triu")
def triu(call: Call) -> Rule:
    return _by_distance(call, lambda row, column: column - row < call.diagonal, 0)


@rule("fill_diagonal_")
def fill_diagonal(call: Call) -> Rule | Function:
    x = call.self
    if x.ndim == 2:
        period = x.shape[1] + 1 if call.wrap else max(*x.shape, 1)
        return _by_distance(call, lambda row, column: row % period == column, call.fill_value)
    if x.ndim < 2 or len(set(x.shape)) > 1:
        raise Misfit

    def by_index(x: Tensor, value: Any, wrap: bool = False) -> Tensor:
        filling = torch.full((), value, dtype=x.dtype, device=x.device)
        return x.index_put_((torch.arange(len(x), device=x.device),) * x.ndim, filling)

    return by_index


@rule("diag_embed")
def diag_embed(call: Call) -> Rule:
    """A sharding vector gives a matrix whose rows are sharded alike."""
    x, offset = call.self, call.offset
    along = x.dim(-1)
    if not all(-x.ndim - 1 <= dim <= x.ndim for dim in (call.dim1, call.dim2)):
        raise Misfit
    first, second = call.dim1 % (x.ndim + 1), call.dim2 % (x.ndim + 1)
    if first == second:
        raise Misfit
    batch = iter(x.labels()[:-1])
    result: list[Dim] = [None if dim in (first, second) else next(batch) for dim in range(x.ndim + 1)]
    if offset or not x.is_sharded(along):
        return Rule({x: x.labels()[:-1]}, [result], takes_empty=True)
    result[first] = along

    def kernel(site: Site) -> Function | None:
        def embed(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            on_diagonal = site.indices(along, x.device)[:, None] == torch.arange(site.sizes[along], device=x.device)
            return torch.where(on_diagonal, x.unsqueeze(-1), x.new_zeros(())).movedim((-2, -1), (first, second))

        return embed if site.is_sharded(along) else None

    return Rule({x: x.labels()}, [result], kernel=kernel, takes_empty=True)


def _blocks(x: Operand, dim: int, count: int) -> int:
    """How many blocks of `count` elements make `dim`."""
    blocks, remainder = divmod(x.shape[x.dim(dim)], count) if count > 0 else (0, 1)
    if remainder or not blocks:
        raise Misfit
    return blocks


@rule("pixel_shuffle")
def pixel_shuffle(call: Call) -> Rule:
    x, side = call.self, call.upscale_factor
    sizes = {"channels": _blocks(x, -3, side * side), "block": side * side, "side": side}
    batch = x.labels()[:-3]
    result: list[Dim] = [*batch, "channels", ("height", "side"), ("width", "side")]
    order = kept_order(x, only_on_cpu=True) if x.ndim == 4 else None
    return Rule({x: [*batch, ("channels", "block"), "height", "width"]}, [result], sizes=sizes, order=order)


@rule("pixel_unshuffle")
def pixel_unshuffle(call: Call) -> Rule:
    x, side = call.self, call.downscale_factor
    sizes = {"height": _blocks(x, -2, side), "width": _blocks(x, -1, side), "block": side * side, "side": side}
    batch = x.labels()[:-3]
    dims: list[Dim] = [*batch, "channels", ("height", "side"), ("width", "side")]
    order = kept_order(x, only_on_cpu=True) if x.ndim == 4 else None
    return Rule({x: dims}, [[*batch, ("channels", "block"), "height", "width"]], sizes=sizes, order=order)


@rule("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(call: Call) -> Rule:
    x = call.self
    sizes = {"member": _blocks(x, 1, call.groups), "group": call.groups, "place": call.groups}
    dims, result = x.labels(), x.labels()
    dims[1], result[1] = ("group", "member"), ("member", "place")
    return Rule({x: dims}, [result], sizes=sizes, order=kept_order(x, only_on_cpu=True))


@rule("glu")
def glu(call: Call) -> Rule:
    """Local if both halves are sharded alike, as a packed projection's are."""
    x, dim = call.self, call.self.dim(call.dim)
    dims = x.labels()
    dims[dim] = ("half", dim)
    return Rule({x: dims}, [x.labels()], sizes={"half": 2, dim: _blocks(x, dim, 2)}, order=memory_order([x], x.ndim))


@rule(torch.Tag.view_copy)
def view_copy(call: Call) -> Function | None:
    view = getattr(aten, call.op.overloadpacket.__name__.removesuffix("_copy"), None)
    if view is None or view is call.op.overloadpacket:
        return None
    if view is aten.view and "size" in call.arguments:
        view = aten.reshape  # a copy needs no strides that allow a view

    def copied(*args: Any, **kwargs: Any) -> Any:
        views = view(*args, **kwargs)
        if isinstance(views, Tensor):
            return views.clone(memory_format=torch.contiguous_format)
        return [x.clone(memory_format=torch.contiguous_format) for x in views]

    return copied
