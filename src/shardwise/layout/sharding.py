"""How one tensor dim is sharded over mesh axes, and what views do to that.

A dim is a list of factors, outermost first, as a number is a list of digits. Each factor is sharded over
its own mesh axes, or not at all. On two ranks:

    10 rows                       [10 over axis 0: 0..5 | 5..10]
    9 heads of 64, flattened      [576 over axis 0: 0..320 | 320..576]
    fused gate and up, 2 x 8      [2 unsharded][8 over axis 0: 0..4 | 4..8]

Invariants:
- A whole dim has no factors: `()`. Otherwise the sizes multiply to the dim's size.
- Only the first factor may be unsharded; `join` folds any other into the factor before it.
- A factor's shards partition its range, and a rank stores its indices in ascending order.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardwise.layout import runs
from shardwise.layout.mesh import Axes, Coordinate, Mesh
from shardwise.layout.runs import Runs


class Factor(NamedTuple):
    size: int
    axes: Axes = ()
    shards: tuple[Runs, ...] = ()  # one for each coordinate of `axes`, in the order of `Mesh.index`

    def shard(self, mesh: Mesh, coordinate: Coordinate) -> Runs:
        return self.shards[mesh.index(coordinate, self.axes)] if self.axes else runs.span(0, self.size)


DimSharding = tuple[Factor, ...]
WHOLE: DimSharding = ()


def from_sizes(sizes: Sequence[int], axes: Axes) -> DimSharding:
    """Consecutive shards of the given lengths."""
    bounds = [0, *itertools.accumulate(sizes)]
    return (Factor(bounds[-1], axes, tuple(itertools.starmap(runs.span, itertools.pairwise(bounds)))),)


@functools.lru_cache(4096)
def chunked(size: int, mesh: Mesh, axes: Axes) -> DimSharding:
    """The default sharding: `torch.chunk` over each axis in turn. 10 over 2x2 is 3, 2, 3, 2."""
    if not axes:
        return WHOLE
    sizes = [size]
    for axis in axes:
        count = mesh.shape[axis]
        steps = [-(-total // count) for total in sizes]
        sizes = [max(0, min(step, total - i * step)) for total, step in zip(sizes, steps) for i in range(count)]
    return from_sizes(sizes, axes)


@functools.lru_cache(1024)
def zigzag(length: int, ranks: int, axis: int) -> DimSharding:
    """A sharding that gives all ranks equal causal work: each has an early stretch and the late one that mirrors it.

    stretch   0 1 2 3 4 5
    rank      0 1 2 2 1 0
    """
    bounds = [length * index // (2 * ranks) for index in range(2 * ranks + 1)]
    stretches = list(itertools.pairwise(bounds))
    shards = [runs.coalesce([stretches[rank], stretches[-1 - rank]]) for rank in range(ranks)]
    return (Factor(length, (axis,), tuple(shards)),)


def axes_of(sharding: DimSharding) -> Axes:
    if len(sharding) == 1:
        return sharding[0].axes
    return tuple([axis for factor in sharding for axis in factor.axes])


def held(sharding: DimSharding, size: int, mesh: Mesh, coordinate: Coordinate) -> Runs:
    """The global indices that `coordinate` holds of a dim of `size`."""
    if not sharding:
        return runs.span(0, size)
    indices = sharding[0].shard(mesh, coordinate)
    for factor in sharding[1:]:
        indices = runs.product(indices, factor.shard(mesh, coordinate), factor.size)
    return indices


def local_size(sharding: DimSharding, size: int, mesh: Mesh, coordinate: Coordinate) -> int:
    if not sharding:
        return size
    return math.prod([runs.length(factor.shard(mesh, coordinate)) for factor in sharding])


def as_one_factor(sharding: DimSharding) -> Factor:
    """The same sharding with every run spelled out."""
    return functools.reduce(_merge, sharding)


def join(parts: Iterable[tuple[DimSharding, int]]) -> DimSharding:
    """The sharding of several dims, given as (sharding, size), flattened into one."""
    factors: list[Factor] = []
    for sharding, size in parts:
        for factor in sharding or (Factor(size),):
            if factor.axes:
                factors.append(factor)
            elif factor.size != 1:
                factors.append(_merge(factors.pop(), factor) if factors else factor)
    return tuple(factors) if factors and factors[-1].axes else WHOLE


def split(sharding: DimSharding, sizes: Sequence[int]) -> list[DimSharding] | None:
    """The shardings of a dim unflattened into `sizes`, or None if its shards are no blocks of that shape."""
    if not sharding:
        return [WHOLE] * len(sizes)
    if 0 in sizes:
        return None
    outer, parts = list(sharding), []
    for size in reversed(sizes[1:]):
        taken: list[Factor] = []
        while size > 1:
            factor = outer.pop()
            if size % factor.size:
                halves = _split_factor(factor, size)
                if halves is None:
                    return None
                outer.append(halves[0])
                factor = halves[1]
            taken.insert(0, factor)
            size //= factor.size
        parts.append(taken)
    return [join(((factor,), factor.size) for factor in factors) for factors in (outer, *reversed(parts))]


def sliced(sharding: DimSharding, start: int, stop: int, step: int = 1) -> DimSharding | None:
    """The sharding of `x[start:stop:step]`, or None if some rank's part of it is no slice of its shard."""
    factor = as_one_factor(sharding)
    if step > 1 and any(len(shard) > 1 for shard in factor.shards):
        return None

    def position(index: int) -> int:
        return len(range(start, min(index, stop), step))

    shards = tuple(runs.coalesce((position(a), position(b)) for a, b in shard) for shard in factor.shards)
    return (Factor(position(stop), factor.axes, shards),)


@functools.lru_cache(4096)
def subdivided(sharding: DimSharding, size: int, mesh: Mesh, axes: Axes) -> DimSharding:
    """Each shard of `sharding` chunked again over further axes, as FSDP does to a tensor-parallel shard."""
    if not sharding:
        return chunked(size, mesh, axes)
    factor = as_one_factor(sharding)
    shards = tuple(
        _take(shard, positions)
        for shard in factor.shards
        for positions in chunked(runs.length(shard), mesh, axes)[0].shards
    )
    return (Factor(size, factor.axes + axes, shards),)


def _take(shard: Runs, positions: Runs) -> Runs:
    """The indices that stand at `positions` within `shard`."""
    taken, offset = [], 0
    for start, stop in shard:
        here = runs.intersect(positions, ((offset, offset + stop - start),))
        taken += [(a - offset + start, b - offset + start) for a, b in here]
        offset += stop - start
    return tuple(taken)


def _merge(outer: Factor, inner: Factor) -> Factor:
    axes = outer.axes + inner.axes
    if not axes:
        return Factor(outer.size * inner.size)
    rows, columns = (factor.shards or (runs.span(0, factor.size),) for factor in (outer, inner))
    shards = tuple(runs.product(row, column, inner.size) for row in rows for column in columns)
    return Factor(outer.size * inner.size, axes, shards)


def _split_factor(factor: Factor, inner: int) -> tuple[Factor, Factor] | None:
    """`factor` as two, of which one is sharded: each shard is whole rows, or the same columns of every row."""
    outer, remainder = divmod(factor.size, inner)
    if remainder:
        return None
    if not any(bound % inner for shard in factor.shards for run in shard for bound in run):
        rows = tuple(tuple((a // inner, b // inner) for a, b in shard) for shard in factor.shards)
        return Factor(outer, factor.axes, rows), Factor(inner)
    columns = tuple(runs.intersect(shard, ((0, inner),)) for shard in factor.shards)
    if any(runs.length(column) * outer != runs.length(shard) for column, shard in zip(columns, factor.shards)):
        return None
    halves = Factor(outer), Factor(inner, factor.axes, columns)
    return halves if _merge(*halves) == factor else None
