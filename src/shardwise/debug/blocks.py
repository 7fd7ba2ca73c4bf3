"""A layout as a small grid of blocks, each with the ranks that hold it. The work does not grow with the tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Mesh
from shardwise.layout.sharding import DimSharding

MOST_BANDS = 8


class Band(NamedTuple):
    """Indices of one dim that the same ranks hold. `place` is theirs along the axes that sharding the dim."""

    start: int
    stop: int
    place: dict[int, int] | None  # None: stands for bands that are left out

    @property
    def label(self) -> str:
        return "..." if self.place is None else f"{self.start}:{self.stop}"


class Block(NamedTuple):
    label: str
    colour: int | None  # equal where the ranks are; None where blocks are left out


class Grid(NamedTuple):
    """A dim of None is not there: a vector has one row, and a scalar one column too."""

    row_dim: int | None
    column_dim: int | None
    rows: list[Band]
    columns: list[Band]
    blocks: list[list[Block]]


def grid_of(layout: Layout) -> Grid:
    """Of a tensor with more than two dims it shows the first two that are sharded, or else the last ones."""
    dims = range(len(layout.shape))
    shown = sorted(
        [*(dim for dim in dims if layout.shardings[dim]), *(d for d in dims[::-1] if not layout.shardings[d])][:2]
    )
    row_dim, column_dim = [None, None, *shown][-2:]
    rows, columns = (
        [Band(0, 1, {})] if dim is None else _bands(layout.shardings[dim], layout.shape[dim], layout.mesh)
        for dim in (row_dim, column_dim)
    )
    colours: dict[tuple[int, ...], int] = {}

    def block(row: Band, column: Band) -> Block:
        if row.place is None or column.place is None:
            return Block("...", None)
        ranks = _holders(layout, row.place | column.place)
        return Block(_label(layout, ranks), colours.setdefault(ranks, len(colours)))

    return Grid(row_dim, column_dim, rows, columns, [[block(row, column) for column in columns] for row in rows])


def _bands(sharding: DimSharding, size: int, mesh: Mesh) -> list[Band]:
    bands = [_band_at(0, sharding, size, mesh)]
    while bands[-1].stop < size and len(bands) < MOST_BANDS:
        bands.append(_band_at(bands[-1].stop, sharding, size, mesh))
    if bands[-1].stop == size:
        return bands
    first, last = bands[: MOST_BANDS // 2], _band_at(size - 1, sharding, size, mesh)
    return [*first, Band(first[-1].stop, last.start, None), last]


def _band_at(index: int, sharding: DimSharding, size: int, mesh: Mesh) -> Band:
    """The run of the innermost factor that holds `index`."""
    bounds, rest, place = None, index, {}
    for factor in reversed(sharding):
        rest, digit = divmod(rest, factor.size)
        for position, shard in enumerate(factor.shards):
            if run := next((run for run in shard if run[0] <= digit < run[1]), None):
                bounds = bounds or (index - digit + run[0], index - digit + run[1])
                for axis in reversed(factor.axes):
                    position, place[axis] = divmod(position, mesh.shape[axis])
                break
    start, stop = bounds or (0, size)
    return Band(start, stop, place)


def _holders(layout: Layout, place: dict[int, int]) -> tuple[int, ...]:
    mesh = layout.mesh
    free = tuple(axis for axis in range(mesh.ndim) if axis not in place)
    ranks = mesh.peers(tuple(place.get(axis, 0) for axis in range(mesh.ndim)), free)
    if set(layout.sharded_axes) <= set(place):
        return tuple(sorted(ranks))
    return tuple(sorted(rank for rank in ranks if 0 not in layout.local_shape(mesh.coordinate(rank))))


def _label(layout: Layout, ranks: Sequence[int]) -> str:
    reductions = "/".join(dict.fromkeys(op for _, op in layout.partial))
    return f"{reductions} of {show_ranks(ranks)}" if reductions else show_ranks(ranks)


def show_ranks(ranks: Sequence[int]) -> str:
    """Ascending ranks in a few characters: `0,2`, `0-7` or `0,8,...,1016`."""
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"{ranks[0]}-{ranks[-1]}"
    if len(ranks) <= 4:
        return ",".join(map(str, ranks))
    is_even = len({b - a for a, b in itertools.pairwise(ranks)}) == 1
    return f"{ranks[0]},{ranks[1]},...,{ranks[-1]}" + ("" if is_even else f" ({len(ranks)})")
