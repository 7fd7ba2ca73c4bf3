"""Reading by index.

Where the indexed dim is sharded, each rank picks what it holds and gives zeros for the rest. The result is a
partial sum, and the table never moves. Boolean masks give ragged results: see `tensor.ragged`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.rules.form import Call, Dim, Function, Label, Misfit, Operand, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools import positions
from shardwise.rules.tools.shapes import broadcast, is_permuted, probed_order
from shardwise.rules.tools.stages import layout_of, relayout, whole_along

aten = torch.ops.aten
SUM, MEAN, MAX = range(3)  # the modes of `embedding_bag`


@rule("embedding")
def embedding(call: Call) -> Rule:
    """Gradients are dense, since only those can be summed over ranks."""
    table, ids, by_frequency = call.weight, call.indices, call.scale_grad_by_freq
    if table.ndim != 2:
        raise Misfit

    def kernel(site: Site) -> Function | None:
        padding = _local_row(site, call.padding_idx)

        def look_up(table: Tensor, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            position, here = site.locate("rows", ids)
            if by_frequency:  # ids held elsewhere must not count as uses of row 0
                table, position = F.pad(table, (0, 0, 0, 1)), position.masked_fill(~here, len(table))
                positions.selecting(ids, site.sizes["rows"])
            return positions.as_term(torch.embedding(table, position, padding, by_frequency), here, 1)

        def dense(table: Tensor, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return torch.embedding(table, ids, padding, by_frequency)

        return look_up if site.is_sharded("rows") else dense if call.sparse else None

    batch: list[Dim] = [None] * ids.ndim if by_frequency else ids.labels()
    return Rule({table: ["rows", "width"], ids: batch}, [[*batch, "width"]], summed=["rows"], kernel=kernel)


def _local_row(site: Site, row: int | None) -> int:
    """Where this rank keeps a row of the table, or -1."""
    held = site.runs("rows")
    return runs.count_below(held, row) if row is not None and runs.intersect(held, ((row, row + 1),)) else -1


@rule("embedding_bag")
def embedding_bag(call: Call) -> Rule:
    """Each rank pools the rows that it holds. The ids are gathered, since `offsets` counts them globally."""
    table, mode, last = call.weight, call.mode, call.include_last_offset
    padding = call.arguments.get("padding_idx")
    if table.ndim != 2 or call.indices.ndim != 1 or (call.per_sample_weights and mode != SUM):
        raise Misfit
    if padding is not None and not -table.shape[0] <= padding < table.shape[0]:
        raise Misfit
    padding = padding if padding is None else padding % table.shape[0]

    def tally(ids: Tensor, offsets: Tensor, mode: int) -> Any:
        """The operator on a table in which every id counts 1, and padding 0."""
        counted = torch.ones_like(ids) if padding is None else (ids != padding).to(ids.dtype)
        ones = torch.arange(2, dtype=torch.float32, device=ids.device).unsqueeze(1)
        return aten.embedding_bag(ones, counted, offsets, False, mode, False, None, last, 0)

    def kernel(site: Site) -> Function:
        def pool(table: Tensor, ids: Tensor, offsets: Tensor, *args: Any) -> Any:
            weights = args[3] if len(args) > 3 else None
            if not site.is_sharded("rows"):
                out = aten.embedding_bag(table, ids, offsets, by_frequency, mode, False, weights, last, padding)
                return (out[0], out[3]) if mode == MAX else out[0]
            # Ids held elsewhere become padding. Only the rows in use are copied, to make room for that.
            position, here = positions.locate(site, "rows", ids, positions.selecting)
            here = here if padding is None else here & (ids != padding)
            rows = F.pad(table.index_select(0, position), (0, 0, 0, 1))
            slots = torch.arange(len(ids), device=ids.device).masked_fill(~here, len(ids))
            pooled = aten.embedding_bag(rows, slots, offsets, False, SUM, False, weights, last, len(ids))[0]
            return pooled if mode == SUM else (pooled / tally(ids, offsets, SUM)[0].clamp(min=1)).to(pooled.dtype)

        return pool

    def with_bookkeeping(out: Any, table: Tensor, ids: Tensor, offsets: Tensor, *args: Any) -> Any:
        _, *kept = tally(whole_along(ids, [0]), whole_along(offsets, [0]), mode)
        return (out[0], *kept[:2], out[1]) if mode == MAX else (out, *kept)

    by_frequency = call.scale_grad_by_freq
    summed = [] if mode == MAX or by_frequency else ["rows"]
    return Rule({table: ["rows", "width"]}, [[None, "width"]], summed=summed, kernel=kernel, then=with_bookkeeping)


@rule("index_select")
def index_select(call: Call) -> Rule | Function:
    x, dim = call.self, call.self.dim(call.dim)
    if call.index.ndim == 0:
        return lambda x, dim, index: x.index_select(dim, index.unsqueeze(0))
    result = x.labels()
    result[dim] = "picked"

    def kernel(site: Site) -> Function | None:
        def pick(x: Tensor, _: int, index: Tensor) -> Tensor:
            position, here = positions.locate(site, dim, index, positions.selecting)
            return positions.as_term(x.index_select(dim, position), here, x.ndim - dim - 1)

        return pick if site.is_sharded(dim) else None

    return Rule({x: x.labels(), call.index: ["picked"]}, [result], summed=[dim], kernel=kernel)


@rule("gather")
def gather(call: Call) -> Rule | Function:
    x, index, dim = call.self, call.index, call.self.dim(call.dim)
    if overhangs(x, index, dim) or call.sparse_grad:
        return lambda x, dim, index, **kwargs: trimmed(x, index, dim).gather(dim, index)
    result = x.labels()
    result[dim] = "picked"

    def kernel(site: Site) -> Function | None:
        def pick(x: Tensor, _: int, index: Tensor, **kwargs: Any) -> Tensor:
            position, here = positions.locate(site, dim, index, positions.gathering)
            return positions.as_term(x.gather(dim, position), here)

        return pick if site.is_sharded(dim) else None

    return Rule({x: x.labels(), index: result}, [result], summed=[dim], kernel=kernel)


def overhangs(x: Operand, index: Operand, dim: int | None) -> bool:
    """Whether `x` is longer than an elementwise `index` along any dim but `dim`. It may not be shorter."""
    spare = [have - need for d, (have, need) in enumerate(zip(x.shape, index.shape)) if d != dim]
    if x.ndim != index.ndim or any(extra < 0 for extra in spare):
        raise Misfit
    return any(spare)


def trimmed(x: Tensor, index: Tensor, dim: int | None) -> Tensor:
    """The view of `x` that an elementwise `index` along `dim` can reach."""
    kept = None if dim is None else dim % x.ndim
    return x[tuple([slice(None if d == kept else size) for d, size in enumerate(index.shape)])]


class Indexed:
    """The dims of `x[indices]`, for integer indices. Those of `x` are labelled by their numbers."""

    def __init__(self, x: Operand, indices: Sequence[Operand | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if not given or len(indices) > x.ndim or any(i.dtype not in (torch.int32, torch.int64) for i in given.values()):
            raise Misfit
        self.dims = list(given)
        labels, block = broadcast([index.shape for index in given.values()])
        self.block: list[Label] = [f"index {d}" for d in block]
        self.operands: dict[Operand, list[Dim]] = {
            index: [None if d is None else f"index {d}" for d in dims] for index, dims in zip(given.values(), labels)
        }
        self.operands[x] = x.labels()
        # Adjacent indices are replaced by their common shape. Others put it first.
        self.start = self.dims[0] if self.dims[-1] - self.dims[0] < len(given) else 0
        others = [dim for dim in range(x.ndim) if dim not in given]
        self.result: list[Dim] = [*others[: self.start], *self.block, *others[self.start :]]
        self.trailing = len(others) - self.start
        sizes = {d: size for operand, dims in self.operands.items() for d, size in zip(dims, operand.shape)}
        self.shape = [sizes[dim] for dim in self.result]

    def locate(self, site: Site, indices: Sequence[Any]) -> tuple[list[Any], Tensor]:
        """The local indices, and where this rank holds the element that they name."""
        local, held = list(indices), []
        for dim in filter(site.is_sharded, self.dims):
            local[dim], here = positions.locate(site, dim, indices[dim], positions.wrapping)
            held.append(here)
        return local, held[0] if len(held) == 1 else torch.stack(torch.broadcast_tensors(*held)).all(0)


@rule("_unsafe_index")
def index(call: Call) -> Rule | Function:
    indexed = Indexed(call.self, call.indices)
    if _is_row_by_row(call.self, call.indices, indexed):
        return _row_by_row

    def kernel(site: Site) -> Function | None:
        def pick(x: Tensor, indices: Sequence[Any]) -> Tensor:
            local, here = indexed.locate(site, indices)
            return positions.as_term(aten.index.Tensor(x, local), here, indexed.trailing)

        return pick if any(map(site.is_sharded, indexed.dims)) else None

    def on_miniatures(x: Tensor, *given: Tensor) -> Tensor:
        by_dim = dict(zip(indexed.dims, given))
        return aten.index.Tensor(x, [by_dim.get(dim) for dim in range(len(call.indices))])

    order = probed_order(call.operands, on_miniatures) if is_permuted(*call.operands) else None
    then = _stay_spread if _reorders_rows(call.self, call.indices) else None
    return Rule(indexed.operands, [indexed.result], summed=indexed.dims, order=order, kernel=kernel, then=then)


def _reorders_rows(x: Operand, indices: Sequence[Operand | None]) -> bool:
    """Whether this looks like `tokens[order]`, which sorts sharded rows by expert and leaves no fewer of them."""
    order = indices[0]
    if order is None or len(indices) > 1 or x.ndim < 2 or not x.layout.shardings[0]:
        return False
    return order.ndim == 1 and order.layout.is_replicated and order.numel >= x.shape[0]


def _stay_spread(picked: Tensor, *args: Any) -> Tensor:
    """As a sum the rows would become whole, and every rank would do all the work on them."""
    layout = layout_of(picked)
    if layout is None or not layout.partial or layout.shardings[0]:
        return picked
    rows = shardings.chunked(len(picked), layout.mesh, tuple(axis for axis, _ in layout.partial))
    spread = layout.without_pending().with_sharding(0, rows)
    if picked.is_contiguous():
        return relayout(picked, spread).clone()
    order = sorted(range(picked.ndim), key=lambda dim: -picked.stride()[dim])  # which a move forgets
    in_memory = relayout(picked, spread).permute(order).clone(memory_format=torch.contiguous_format)
    return in_memory.permute([order.index(dim) for dim in range(picked.ndim)])


def _is_row_by_row(x: Operand, indices: Sequence[Operand | None], indexed: Indexed) -> bool:
    """Whether this looks like `mask[rows[:, None], columns]`, on integers or booleans that are sharded by rows."""
    rows = indices[0]
    if rows is None or x.dtype.is_floating_point or x.dtype.is_complex or x.layout.partial or not x.layout.shardings[0]:
        return False
    is_outer = len(indexed.dims) == x.ndim > 1 and rows.ndim == len(indexed.shape) > 1
    is_whole = all(index is None or index.layout.is_replicated for index in indices)
    return is_outer and is_whole and rows.shape[0] == rows.numel == x.shape[0] and math.prod(indexed.shape) <= x.numel


def _row_by_row(x: Any, indices: Sequence[Any]) -> Tensor:
    """The result stays sharded by rows. As a sum it would become whole, and so would a B x T x T mask made from it."""
    picked: Any = aten.index.Tensor(whole_along(x, range(x.ndim)), indices)
    have, rows = layout_of(picked), layout_of(x)
    if have is None or rows is None or have.mesh != rows.mesh:
        return picked
    return relayout(picked, have.with_sharding(0, rows.shardings[0])).clone()


def unravelled(index: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """The coordinates of flat indices. The first is not wrapped, so an index outside the tensor stays outside."""
    digits = [index.div(math.prod(shape[dim + 1 :]), rounding_mode="floor") for dim in range(len(shape))]
    return [digits[0], *(digit % size for digit, size in zip(digits[1:], shape[1:]))]


@rule("take")
def take(call: Call) -> Function:
    if not call.self.numel or call.index.dtype != torch.int64:
        raise Misfit

    def by_coordinates(x: Tensor, index: Tensor) -> Tensor:
        x = torch.atleast_1d(x)
        return aten.index.Tensor(x, unravelled(index, x.shape))

    return by_coordinates


def clamped(x: Tensor, indices: Sequence[Any]) -> list[Any]:
    return [None if index is None else index.clamp(-size, size - 1) for index, size in zip(indices, x.shape)]


@rule("_unsafe_masked_index")
def masked_index(call: Call) -> Function:
    if not call.self.numel:
        raise Misfit
    return lambda x, mask, indices, fill: aten.index.Tensor(x, clamped(x, indices)).masked_fill(~mask, fill)


@rule("one_hot")
def one_hot(call: Call) -> Rule | Function:
    x = call.self
    if call.num_classes != -1:
        return Rule({x: x.labels()}, [x.labels()])
    if not x.numel:
        raise Misfit
    return lambda x, *args: F.one_hot(x, max(int(x.max()), 0) + 1)


@rule("bucketize.Tensor", "isin.Tensor_Tensor", "isin.Tensor_Scalar")
def look_up_each(call: Call) -> Rule:
    """Each element of the first operand is looked for in the whole of the second."""
    x = call.operands[0]
    return Rule({x: x.labels()}, [x.labels()], takes_empty=True)


@rule("searchsorted.Tensor")
def searchsorted(call: Call) -> Rule:
    batch, x = call.sorted_sequence.labels()[:-1], call.self
    return Rule({call.sorted_sequence: batch, call.sorter: batch, x: x.labels()}, [x.labels()], takes_empty=True)
