"""Writing by index.

Where the indexed dim is sharded, each rank applies the entries that fall into its shard and drops the others, so
the destination never moves. An operator that adds, and is not in-place, may instead split its entries among
the ranks, which leaves a partial sum.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.schema import schema_of
from shardwise.rules.form import Call, Dim, Function, Label, Misfit, Rule, Site
from shardwise.rules.indexing import Indexed, clamped, overhangs, trimmed, unravelled
from shardwise.rules.registry import rule
from shardwise.rules.tools import positions
from shardwise.rules.tools.dtypes import sums_exactly
from shardwise.rules.tools.shapes import memory_order
from shardwise.rules.tools.stages import without_pending

aten = torch.ops.aten


def is_in_place(call: Call) -> bool:
    return bool(schema_of(call.op).written)


def _writing(call: Call, dims: dict[Any, Any], kernel: Function, summed: Sequence[Label] = ()) -> Rule:
    x = call.self
    written = Rule(
        {**dims, x: x.labels()},
        [x.labels()],
        summed=summed if sums_exactly(x.dtype) else (),
        addends=[x],
        kernel=kernel,
        takes_empty=True,
    )
    if any(name in call.op.name() for name in ("index_put", "index_fill")):  # these start from a clone
        written.order = memory_order([x], x.ndim)
    return written


@rule("index_add", "index_copy", "index_reduce", "index_fill")
def write_slices(call: Call) -> Rule | Function:
    x, dim, source, op = call.self, call.self.dim(call.dim), call.arguments.get("source"), call.op
    if call.index.ndim > 1 or (source and source.ndim != x.ndim):
        raise Misfit
    if call.index.ndim == 0:
        return lambda x, dim, index, *args, **kwargs: op(x, dim, index.unsqueeze(0), *args, **kwargs)
    source_dims = x.labels()
    source_dims[dim] = "entries"
    bounds = positions.selecting if source else positions.wrapping

    def kernel(site: Site) -> Function | None:
        def write(x: Tensor, _: int, index: Tensor, values: Any, *args: Any, **kwargs: Any) -> Tensor:
            position, here = positions.locate(site, dim, index, bounds)
            (held,) = positions.entries_held(here)
            return op(x, dim, position[held], values.index_select(dim, held) if source else values, *args, **kwargs)

        return write if site.is_sharded(dim) else None

    summed = ["entries"] if "index_add" in op.name() else []
    return _writing(call, {call.index: ["entries"], source: source_dims}, kernel, summed)


@rule("scatter", "scatter_add", "scatter_reduce")
def scatter(call: Call) -> Rule | Function:
    x, index, dim, op = call.self, call.index, call.self.dim(call.dim), call.op
    source, in_place = call.arguments.get("src"), is_in_place(call)
    if source and overhangs(source, index, None):
        return lambda x, dim, index, src, *args, **kwargs: op(x, dim, index, trimmed(src, index, None), *args, **kwargs)
    if overhangs(x, index, dim):

        def on_corner(x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            whole = x if in_place else x.clone(memory_format=torch.contiguous_format)
            corner = trimmed(whole, index, dim)
            written = op(trimmed(x, index, dim), dim, index, *args, **kwargs)
            if not in_place:
                corner.copy_(written)
            return whole

        return on_corner
    entries = x.labels()
    entries[dim] = "entries"

    def kernel(site: Site) -> Function | None:
        def write(x: Tensor, _: int, index: Tensor, values: Any, *args: Any, **kwargs: Any) -> Tensor:
            # The entries that remain form no box, so they go into the flattened shard.
            position, here = positions.locate(site, dim, index, positions.gathering)
            held, dense = positions.entries_held(here), x.contiguous()
            coordinates = (*held[:dim], position[held].long(), *held[dim + 1 :])
            offsets = sum(at * math.prod(x.shape[d + 1 :]) for d, at in enumerate(coordinates))
            out = op(dense.view(-1), 0, offsets, values[held] if source else values, *args, **kwargs).view(x.shape)
            return out if not in_place else x if dense is x else x.copy_(out)

        return write if site.is_sharded(dim) else None

    return _writing(call, {index: entries, source: entries}, kernel, ["entries"] if "scatter_add" in op.name() else [])


@rule("_unsafe_index_put")
def index_put(call: Call) -> Rule:
    indexed, values, op = Indexed(call.self, call.indices), call.values, call.op
    if values.ndim > len(indexed.shape):
        raise Misfit
    aligned = list(zip(indexed.result, indexed.shape))[len(indexed.shape) - values.ndim :]
    if any(size not in (1, wanted) for size, (_, wanted) in zip(values.shape, aligned)):
        raise Misfit
    value_dims: list[Dim] = [dim if size == wanted else None for size, (dim, wanted) in zip(values.shape, aligned)]

    def kernel(site: Site) -> Function | None:
        if not any(map(site.is_sharded, indexed.dims)):
            return None
        shape, block, start = site.shape(indexed.result), site.shape(indexed.block), indexed.start
        as_list = (*shape[:start], math.prod(block), *shape[start + len(block) :])

        def write(x: Tensor, indices: Sequence[Any], values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            local, here = indexed.locate(site, indices)
            (held,) = positions.entries_held(here.expand(block).reshape(-1))
            local = [None if at is None else at.expand(block).reshape(-1)[held.to(at.device)] for at in local]
            values = values.to(x.device).expand(shape).reshape(as_list).index_select(start, held.to(x.device))
            return op(x, local, values, *args, **kwargs)

        return write

    return _writing(call, {**indexed.operands, values: value_dims}, kernel, indexed.block if call.accumulate else ())


@rule("put")
def put(call: Call) -> Function:
    if not call.self.numel or call.index.numel != call.source.numel or call.index.dtype != torch.int64:
        raise Misfit
    write = aten.index_put_ if is_in_place(call) else aten.index_put

    def by_coordinates(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
        target = torch.atleast_1d(x)
        out = write(target, unravelled(index, target.shape), source.reshape(index.shape), accumulate)
        return x if out is target else out.reshape(x.shape)

    return by_coordinates


@rule("_unsafe_masked_index_put_accumulate")
def masked_accumulate(call: Call) -> Function:
    if not call.self.numel:
        raise Misfit
    return lambda x, mask, indices, values: aten.index_put(x, clamped(x, indices), values.masked_fill(~mask, 0), True)


@rule("bincount")
def bincount(call: Call) -> Function:
    """Each rank counts its own elements. Only the range of the values travels, and the counts are a partial sum."""
    x, weights = call.self, call.weights
    if x.ndim != 1 or not x.numel or x.dtype.is_floating_point or call.minlength < 0:
        raise Misfit
    if weights and weights.shape != x.shape:
        raise Misfit
    dtype = torch.int64 if not weights else torch.float32 if weights.dtype == torch.float32 else torch.float64

    def count(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
        x = x.long()
        highest, depth = without_pending(torch.stack([x, -x]).amax(1)).tolist()
        if depth > 0:
            raise ShardwiseRuntimeError(f"bincount only supports non-negative inputs, and one is {-depth}.")
        ones = torch.ones_like(x) if weights is None else weights.to(dtype)
        return torch.zeros(max(highest + 1, minlength), dtype=dtype, device=x.device).index_add(0, x, ones)

    return count


@rule("segment_reduce")
def segment_reduce(call: Call) -> Rule:
    """The dims after the segmented one pass through."""
    x, axis = call.data, call.data.dim(call.axis)
    dims = x.labels(range(axis + 1))
    return Rule({x: dims}, [dims])


@rule("embedding_renorm_")
def renormalize_rows(call: Call) -> Rule:
    op = call.op

    def kernel(site: Site) -> Function | None:
        def renormalize(table: Tensor, ids: Tensor, *args: Any) -> Tensor:
            position, here = positions.locate(site, 0, ids.reshape(-1), positions.wrapping)
            return op(table, position[positions.entries_held(here)], *args)

        return renormalize if site.is_sharded(0) else None

    return Rule({call.self: [0]}, [[0]], kernel=kernel, takes_empty=True)


@rule("slice_scatter", "select_scatter", "diagonal_scatter")
def view_scatter(call: Call) -> Rule | Function:
    """A copy of `self`, with `src` written into a view of it."""
    x, name = call.self, call.op.overloadpacket.__name__.removesuffix("_scatter")
    touched = [call.dim1, call.dim2] if name == "diagonal" else [call.dim]
    if not x.is_sharded(*touched):
        dims = x.labels(touched)
        source = dims if name == "slice" else [dim for dim in dims if dim is not None]
        return Rule({x: dims, call.src: source}, [dims], order=memory_order([x], x.ndim), takes_empty=True)

    def write_to_copy(x: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        out = x.clone()
        view = getattr(aten, name)(out, *args, **kwargs)
        if view.shape != src.shape:
            raise ShardwiseRuntimeError(
                f"{name}_scatter expected src to have the size of the {name}, {tuple(view.shape)}, "
                f"and got {tuple(src.shape)}."
            )
        view.copy_(src)
        return out

    return write_to_copy
