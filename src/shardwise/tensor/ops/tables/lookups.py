"""`F.embedding` and `F.embedding_bag` on a table that stays: one that FSDP leaves in place, or a sparse one.

Each call takes the cheapest of three ways, by sizes that all ranks know. `rows.py` shows the first two.

    take     the ids are gathered, and the rows reduce-scattered     a row for each id of all ranks
    route    ids and rows go by all-to-all                           a row for each id of this rank, and a host sync
    gather   as if the table did not stay                            the table

Any other table follows the rules in `rules/indexing.py`, which know only dense gradients.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.base import formats, transforms
from shardwise.base.errors import ShardwiseIndexError
from shardwise.base.lowering import phase
from shardwise.base.scope import scoped
from shardwise.comm.collectives.subject import sending
from shardwise.comm.redistribute.moves import between
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout, summed_over
from shardwise.layout.mesh import Axes
from shardwise.layout.sharding import WHOLE
from shardwise.rules.tools import positions
from shardwise.tensor.core import aliasing, history, own_batches, reading, rebinding
from shardwise.tensor.core.meshes import layout_on
from shardwise.tensor.core.overrides import override
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dispatch import audit
from shardwise.tensor.dtensor import DTensor, is_dynamos, wrap
from shardwise.tensor.ops.tables.rows import Options, Table, sizes_among

Way = Literal["take", "route", "gather"]
Pool = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]  # of rows, their ids, offsets and weights

# The bytes that routing must save a rank. It takes two more collectives, and on an accelerator the host waits for one.
WORTH_ROUTING_ON_HOSTS, WORTH_ROUTING = 1 << 20, 1 << 29


@override(F.embedding)
@scoped(lambda input, weight, *_, **__: audit.scope_of(F.embedding, [input, weight]))
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    lookup = _lookup(input, weight, Options(padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse))
    if lookup is None:
        return NotImplemented
    rows = lookup.own_rows() if lookup.has_own_batch else lookup.rows()
    if rows is None:
        return lookup.on_gathered(F.embedding, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return rows


@override(F.embedding_bag)
@scoped(lambda input, weight, *_, **__: audit.scope_of(F.embedding_bag, [input, weight]))
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    weights, last = per_sample_weights, include_last_offset
    lookup = _lookup(input, weight, Options(padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse))
    if lookup is None or scale_grad_by_freq or not _are_bags(input, offsets, weights, mode, sparse):
        return NotImplemented
    padding = lookup.options.padding

    def pool(rows: Tensor, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        """PyTorch's own kernel, on a table that has a row for each id, and one more that is padding."""
        count = ids.numel()
        slots = torch.arange(count, dtype=ids.dtype, device=ids.device).view(ids.shape)
        slots, skipped = (slots, None) if padding is None else (slots.masked_fill(ids == padding, count), count)
        rows = F.pad(rows.reshape(count, rows.shape[-1]), (0, 0, 0, 1))
        return F.embedding_bag(slots, rows, offsets, None, 2, False, mode, False, weights, last, skipped)

    bags: Tensor | None
    if not lookup.has_own_batch:
        bags = lookup.bags(pool, offsets, weights, last, is_linear=mode != "max")
    elif (bags := lookup.own_rows()) is not None:
        bags = pool(bags, *map(_plain, (input, offsets, weights)))
    if bags is None:
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse, weights, last, padding_idx
        return lookup.on_gathered(F.embedding_bag, offsets, *options)
    return bags


def _are_bags(ids: Tensor, offsets: Any, weights: Tensor | None, mode: str, sparse: bool) -> bool:
    """If not, PyTorch says what is wrong."""
    has_bags = offsets is None if ids.ndim == 2 else ids.ndim == 1 and isinstance(offsets, Tensor) and offsets.ndim == 1
    has_mode = mode in ("sum", "mean") or (mode == "max" and not sparse)
    return has_bags and has_mode and (weights is None or (mode == "sum" and weights.shape == ids.shape))


def _plain(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _lookup(ids: Any, weight: Any, options: Options) -> _Lookup | None:
    """None if the call is an ordinary operator."""
    staying = weight._table if isinstance(weight, DTensor) else None
    if (staying is None and not options.sparse) or transforms.is_active() or phase.lowering:
        return None
    if (
        not isinstance(ids, Tensor)
        or ids.dtype not in (torch.int32, torch.int64)
        or any(map(is_dynamos, (ids, weight)))
    ):
        return None
    table = _sparse_table(ids, weight) if staying is None else staying(weight, options.max_norm is not None)
    if table is None or table.weight.ndim != 2 or (options.by_frequency and options.sparse):
        return None
    spec, count = table.weight._spec, len(table.weight)
    if spec.mesh.coordinate is None or not spec.shape.numel() or (options.max_norm is not None and table.axes_of(1)):
        return None
    if options.padding is not None:
        if not -count <= options.padding < count:
            return None
        options = dataclasses.replace(options, padding=options.padding % count)
    lookup = _Lookup(table, ids, options)
    is_near = not isinstance(ids, DTensor) or layout_on(ids._spec, spec.mesh) is not None
    return lookup if is_near or lookup.has_own_batch else None


def _sparse_table(ids: Tensor, weight: Tensor) -> Table | None:
    """Only a leaf gets a sparse gradient: a move on the way to any other would make it dense."""
    if not (torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf) or formats.is_third_party(weight):
        return None
    if not isinstance(weight, DTensor):
        if not isinstance(ids, DTensor) or ids._layout.is_replicated:
            return None
        weight = rebinding.as_replicated(weight, ids._spec)
    return None if weight._layout.partial or weight._layout.reduced else Table(weight, weight.dtype, weight.dtype)


class _Lookup:
    """One call. Each method that looks up gives None if gathering the table is cheaper."""

    def __init__(self, table: Table, ids: Tensor, options: Options) -> None:
        self.table, self.ids, self.options = table, ids, options
        self.mesh = table.weight.device_mesh
        self.has_own_batch = own_batches.is_shared(table.weight) and (
            not isinstance(ids, DTensor) or own_batches.has_activation([table.weight, ids])
        )
        self.history = history.mix(history.of(table.weight), history.of_text(repr(options)))

    def on_gathered(self, function: Callable[..., Tensor], *args: Any) -> Any:
        return NotImplemented if self.table.gather is None else function(self.ids, self.table.gather(), *args)

    def rows(self) -> DTensor | None:
        ids = self._noted(self.ids)
        layout = self._spread(ids)
        way = self._way(ids.numel(), ids.numel(), layout.sharded_axes)
        if way == "gather":
            return None
        mine = self._checked(self._local(ids, layout if way == "route" else self._whole(ids)))
        return self._rows(mine, layout, way, keeps_width=True)

    def own_rows(self) -> Tensor | None:
        """The ranks' ids are padded to one length, and then are one tensor like any other."""
        ids, axes = self._checked(_plain(self.ids)), own_batches.batch_axes_of(self.table.weight)
        group, count = self.mesh.group(axes), ids.numel()
        longest = _rounded_up(max(self._sending(sizes_among, group, count, len(self.table.weight))))
        way = self._way(longest * group.size, longest * group.size, axes)
        if way == "gather":
            return None
        mine = F.pad(ids.reshape(-1).long(), (0, longest - count), value=-1)
        if way == "take":
            joined = mine.new_empty(group.size, longest)
            self._sending(group.all_gather, mine, joined.unbind())
            mine = joined.view(-1)
        size = longest * group.size
        layout = Layout(self.mesh.grid, (size,), (shardings.chunked(size, self.mesh.grid, axes),))
        rows = self._rows(mine, layout, way, keeps_width=False)._local
        return rows[:count].view(*ids.shape, rows.shape[1]).clone()

    def bags(
        self, pool: Pool, offsets: Tensor | None, weights: Tensor | None, last: bool, is_linear: bool
    ) -> DTensor | None:
        """Sums and means are pooled where the rows lie, so that a bag travels as one row."""
        ids, grid = self._noted(self.ids), self.mesh.grid
        offsets, weights = (None if x is None else self._noted(x) for x in (offsets, weights))
        if offsets is None:
            count, sharding = len(ids), self._spread(ids).shardings[0]
        else:
            given = self._spread(offsets).sharded_axes or self._spread(ids).sharded_axes
            count = len(offsets) - last
            sharding = shardings.chunked(count, grid, given)
        spread, axes = Layout(grid, (count,), (sharding,)), shardings.axes_of(sharding)
        may_route = is_linear or set(self.table.axes_of(0)) <= set(axes)
        way = self._way(ids.numel(), count if is_linear else ids.numel(), axes, may_route)
        if way == "gather" or count <= 0:
            return None

        layout, starts = self._whole(ids), None if offsets is None else self._local(offsets, self._whole(offsets))
        if way == "route":
            layout, starts = _own_bags(layout, spread, starts, last, self.mesh.coordinate)
        mine = self._checked(self._local(ids, layout))
        rows = self._fetch(mine, layout, way)
        if not is_linear:
            rows = self._moved(rows, rows._layout.without_pending())
        if weights is not None:
            split = rows._layout.partial_axes + self.table.axes_of(1)
            weights = self._local(weights, layout._replace(reduced=tuple(sorted(split))))
        pooled = self._with_width(spread if way == "route" else Layout.replicated(grid, (count,)), rows._layout.partial)
        if 0 in pooled.local_shape(self.mesh.coordinate):  # no kernel, and still a part of the graph
            local = (rows._local.sum() + (0 if weights is None else weights.sum())).expand(
                pooled.local_shape(self.mesh.coordinate)
            )
        else:
            local = pool(rows._local, mine, starts, weights)
        owed = [entry for entry in pooled.partial if entry[0] not in axes]
        return self._moved(self._wrapped(local, pooled), self._with_width(spread, tuple(owed)))

    def _way(self, ids: int, results: int, axes: Axes, may_route: bool = True) -> Way:
        """For that many ids and rows of the result, which `axes` shard."""
        table, options, grid = self.table, self.options, self.mesh.grid
        owners = grid.size(axis for axis in table.axes_of(0) if axis in axes)
        must_stay = options.max_norm is not None or (options.sparse and table.is_trained)
        gathered = math.inf if must_stay or table.gathered_rows is None else table.gathered_rows
        if gathered < math.inf and not (table.axes_of(0) or table.is_trained):
            return "gather"  # nothing travels in either direction
        row = table.weight.shape[1] // grid.size(table.axes_of(1)) * table.dtype.itemsize + self.ids.itemsize
        worth = WORTH_ROUTING_ON_HOSTS if self.mesh.device_type == "cpu" else WORTH_ROUTING
        if may_route and owners > 1 and not options.by_frequency and (min(ids, gathered) - ids // owners) * row > worth:
            return "route"
        return "gather" if results > gathered else "take"

    def _rows(self, mine: Tensor, layout: Layout, way: Way, keeps_width: bool) -> DTensor:
        """The rows of ids in `layout`, laid out alike. `mine` is all of them, or to route, this rank's."""
        rows = self._fetch(mine, layout if way == "route" else Layout.replicated(layout.mesh, layout.shape), way)
        owed = summed_over([axis for axis in self.table.axes_of(0) if axis not in layout.sharded_axes])
        target = self._with_width(layout, owed)
        return self._moved(rows, target if keeps_width else target.without_pending().with_sharding(1, WHOLE))

    def _fetch(self, mine: Tensor, layout: Layout, way: Way) -> DTensor:
        axes = layout.sharded_axes
        if way == "route":
            local = self._sending(self.table.route, mine, axes, self.options)
        else:
            local = self.table.take(mine, self.options)
        owed = summed_over([axis for axis in self.table.axes_of(0) if axis not in axes])
        return self._wrapped(local, self._with_width(layout, owed))

    def _noted(self, tensor: Tensor) -> DTensor:
        """An operand, as a DTensor. Its history joins that of the result."""
        if not isinstance(tensor, DTensor):
            tensor = rebinding.as_replicated(tensor, self.table.weight._spec)
        self.history = history.mix(self.history, history.of(tensor))
        return tensor

    def _spread(self, tensor: DTensor) -> Layout:
        """Its layout, less the dims that share an axis with the table's columns."""
        layout = layout_on(tensor._spec, self.mesh) or self._whole(tensor)
        columns = set(self.table.axes_of(1))
        kept = [each if columns.isdisjoint(shardings.axes_of(each)) else WHOLE for each in layout.shardings]
        return Layout(layout.mesh, layout.shape, tuple(kept))

    def _whole(self, tensor: Tensor) -> Layout:
        return Layout.replicated(self.mesh.grid, tensor.shape)

    def _with_width(self, layout: Layout, partial: Any) -> Layout:
        table = self.table.weight._layout
        return Layout(layout.mesh, (*layout.shape, table.shape[1]), (*layout.shardings, table.shardings[1]), partial)

    def _local(self, tensor: Tensor, layout: Layout) -> Tensor:
        return reading.conform(tensor, make_spec(self.mesh, layout, None, tensor.dtype, tensor.device))

    def _wrapped(self, local: Tensor, layout: Layout) -> DTensor:
        return history.give(wrap(local, make_spec(self.mesh, layout, None, local.dtype, local.device)), self.history)

    def _moved(self, tensor: DTensor, layout: Layout) -> DTensor:
        move = between(tensor._layout, layout, self.mesh.rank, tensor.device, tensor.device)
        if move is None:
            return tensor
        local = aliasing.moved(tensor, move, tensor._local)
        return self._wrapped(local.clone() if move.aliases else local, layout)  # a slice would keep all rows alive

    def _sending(self, function: Callable[..., Any], *args: Any) -> Any:
        return sending((self.history, self.mesh.grid), function, *args)

    def _checked(self, ids: Tensor) -> Tensor:
        count = len(self.table.weight)
        if not ids.is_cpu:
            return positions.selecting(ids, count)
        if len(strays := ids[(ids < 0) | (ids >= count)]):
            raise ShardwiseIndexError(
                f"index out of range in self: the id {int(strays[0])} is not among the {count} rows of an embedding "
                "table. Make the table longer, or map the ids into it."
            )
        return ids


def _own_bags(
    ids: Layout, bags: Layout, offsets: Tensor | None, last: bool, coordinate: Any
) -> tuple[Layout, Tensor | None]:
    """The layout in which a rank has the ids of its own bags, and their offsets among those."""
    if offsets is None:
        return ids.with_sharding(0, bags.shardings[0]), None
    (factor,), (count,), (total,) = bags.shardings[0], bags.shape, ids.shape
    firsts = [0, *itertools.accumulate(sum(stop - start for start, stop in shard) for shard in factor.shards)]
    if offsets.is_meta:
        starts = [first * total // count for first in firsts]
    else:
        starts = F.pad(offsets[:count], (0, 1), value=total)[firsts].tolist()
    index = bags.mesh.index(coordinate, factor.axes)
    sharding = shardings.from_sizes([stop - start for start, stop in itertools.pairwise(starts)], factor.axes)
    return ids.with_sharding(0, sharding), offsets[firsts[index] : firsts[index + 1] + last] - starts[index]


def _rounded_up(count: int) -> int:
    """To its four leading bits, so that batches of any length share a few planned moves."""
    step = 1 << max(0, count.bit_length() - 4)
    return -(-count // step) * step
