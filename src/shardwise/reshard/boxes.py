"""The elements that one rank holds, as a box: the product of one set of runs for each dim."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout, Shape
from shardwise.layout.mesh import Axes, Mesh
from shardwise.layout.runs import Runs
from shardwise.layout.sharding import WHOLE, DimSharding

Box = tuple[Runs, ...]


def shape_of(box: Box) -> Shape:
    return tuple(map(runs.length, box))


def numel(box: Box | None) -> int:
    return 0 if box is None else math.prod(map(runs.length, box))


def overlap(left: Box, right: Box) -> Box | None:
    """The elements in both, or None if there are none."""
    common = tuple(map(runs.intersect, left, right))
    return common if all(common) else None


def within(part: Box, whole: Box) -> Box:
    """Where `part` lies in the local tensor that stores `whole`."""
    return tuple(map(_positions, part, whole))


def _positions(part: Runs, whole: Runs) -> Runs:
    if len(part) == len(whole) == 1:
        return ((part[0][0] - whole[0][0], part[0][1] - whole[0][0]),)
    found, i, skipped = [], 0, 0
    for start, stop in part:
        while whole[i][1] < stop:
            skipped += whole[i][1] - whole[i][0]
            i += 1
        found.append((start - whole[i][0] + skipped, stop - whole[i][0] + skipped))
    return runs.coalesce(found)


def box_of(layout: Layout, rank: int) -> Box | None:
    coordinate = layout.mesh.coordinate(rank)
    return None if coordinate is None else layout.runs(coordinate)


def all_boxes(layout: Layout) -> dict[int, Box]:
    """The box of every rank of the mesh."""
    if not layout.shape:
        return dict.fromkeys(layout.mesh.ranks, ())
    dims = [_shards(sharding, size, layout.mesh) for sharding, size in zip(layout.shardings, layout.shape)]
    return dict(zip(layout.mesh.ranks, zip(*dims)))


def lacking(source: Layout, target: Layout) -> Iterator[int]:
    """For each rank of the target's mesh, how many elements it wants and does not have."""
    have = all_boxes(source)
    for rank, want in all_boxes(target).items():
        yield numel(want) - (numel(overlap(have[rank], want)) if rank in have else 0)


def nests(inner: DimSharding, outer: DimSharding, size: int, mesh: Mesh) -> bool:
    """Whether `inner` only divides the shards of `outer` further, so that each rank holds a part of what it held."""
    if not outer or inner == outer:
        return True
    if not set(shardings.axes_of(outer)) <= set(shardings.axes_of(inner)):
        return False
    pairs = zip(_shards(inner, size, mesh), _shards(outer, size, mesh))
    return all(runs.intersect(part, whole) == part for part, whole in pairs)


def _shards(sharding: DimSharding, size: int, mesh: Mesh) -> list[Runs]:
    """What each rank holds of one dim, in the order of `mesh.ranks`."""
    if not sharding:
        return [runs.span(0, size)] * len(mesh.ranks)
    factor = shardings.as_one_factor(sharding)
    return [factor.shards[index] for index in _shard_indices(mesh, factor.axes)]


@functools.lru_cache(256)
def _shard_indices(mesh: Mesh, axes: Axes) -> list[int]:
    return [mesh.index(coordinate, axes) for coordinate in itertools.product(*map(range, mesh.shape))]


def aligned(source: Layout, target: Layout) -> tuple[Layout, Layout]:
    """Two layouts of one tensor, viewed so that each dim is one factor and each axis in use has several ranks.

    A flattened [100000 unsharded][8 sharded] is 100,000 runs as one dim, and one run in each of two.
    The local tensors take the same view, since a rank stores its indices in ascending order.
    """
    source, target = _without_unit_axes(source), _without_unit_axes(target)
    if all(len(sharding) < 2 for sharding in source.shardings + target.shardings):
        return source, target
    dims = [dim for parts in map(_aligned_dim, source.shape, source.shardings, target.shardings) for dim in parts]
    shape, source_shardings, target_shardings = zip(*dims)
    return source._replace(shape=shape, shardings=source_shardings), target._replace(
        shape=shape, shardings=target_shardings
    )


def _aligned_dim(size: int, left: DimSharding, right: DimSharding) -> list[tuple[int, DimSharding, DimSharding]]:
    for sharding in (left, right):
        for boundary in range(1, len(sharding)):
            halves = [math.prod(factor.size for factor in half) for half in (sharding[:boundary], sharding[boundary:])]
            if (
                1 not in halves
                and (lefts := shardings.split(left, halves))
                and (rights := shardings.split(right, halves))
            ):
                return [dim for parts in map(_aligned_dim, halves, lefts, rights) for dim in parts]
    return [(size, left and (shardings.as_one_factor(left),), right and (shardings.as_one_factor(right),))]


def _without_unit_axes(layout: Layout) -> Layout:
    sizes = layout.mesh.shape
    if 1 not in sizes:
        return layout

    def simplified(factor: shardings.Factor) -> tuple[DimSharding, int]:
        axes = tuple([axis for axis in factor.axes if sizes[axis] > 1])
        return (factor._replace(axes=axes),) if axes else WHOLE, factor.size

    return layout._replace(
        shardings=tuple([shardings.join(map(simplified, sharding)) for sharding in layout.shardings]),
        partial=tuple([(axis, op) for axis, op in layout.partial if sizes[axis] > 1]),
    )
