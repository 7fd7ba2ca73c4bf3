"""A mesh without devices or processes: ranks arranged along axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

Axes = tuple[int, ...]
Coordinate = tuple[int, ...]


class Mesh:
    """Distinct ranks in a grid, listed in row-major order. Immutable."""

    __slots__ = ("_hash", "_positions", "_strides", "ranks", "shape")

    def __init__(self, shape: Iterable[int], ranks: Iterable[int] | None = None) -> None:
        self.shape = tuple(shape)
        self.ranks = tuple(range(math.prod(self.shape)) if ranks is None else ranks)
        self._positions = {rank: position for position, rank in enumerate(self.ranks)}
        self._strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        self._hash = hash((self.shape, self.ranks))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, axes: Iterable[int]) -> int:
        """How many coordinates `axes` span."""
        return math.prod([self.shape[axis] for axis in axes])

    def coordinate(self, rank: int) -> Coordinate | None:
        """Where `rank` sits, or None if it is outside the mesh."""
        position = self._positions.get(rank)
        if position is None:
            return None
        return tuple([position // stride % size for stride, size in zip(self._strides, self.shape)])

    def rank_at(self, coordinate: Sequence[int]) -> int:
        return self.ranks[sum([index * stride for index, stride in zip(coordinate, self._strides)])]

    def index(self, coordinate: Coordinate, axes: Axes) -> int:
        """The place of `coordinate` among those that `axes` span, the first axis outermost."""
        index = 0
        for axis in axes:
            index = index * self.shape[axis] + coordinate[axis]
        return index

    def peers(self, coordinate: Coordinate, axes: Axes) -> tuple[int, ...]:
        """The ranks that differ from `coordinate` only along `axes`, in the order of `index`."""
        origin = sum(coordinate[axis] * self._strides[axis] for axis in range(self.ndim) if axis not in axes)
        steps = [range(0, self.shape[axis] * self._strides[axis], self._strides[axis]) for axis in axes]
        return tuple(self.ranks[origin + sum(offsets)] for offsets in itertools.product(*steps))

    def __contains__(self, rank: int) -> bool:
        return rank in self._positions

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and (self.shape, self.ranks) == (other.shape, other.ranks))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Mesh], tuple[tuple[int, ...], tuple[int, ...]]]:
        return Mesh, (self.shape, self.ranks)

    def __repr__(self) -> str:
        return f"Mesh({self.shape}, {self.ranks})"


@functools.lru_cache(1024)
def translated(source: Mesh, spans: tuple[Axes, ...], target: Mesh) -> tuple[Axes, ...] | None:
    """For each span of axes of `source`, the axes of `target` that make the same groups, in the same order.

    From shape (2, 4) to (2, 2, 2), both of the ranks 0 to 7, the span (1,) becomes (1, 2). None if any has no such
    axes: from (2, 2, 2) to (2, 4), the span (2,) is only part of an axis.
    """
    if set(source.ranks) != set(target.ranks):
        return None
    spare = [axis for axis, size in enumerate(target.shape) if size == 1]
    found = []
    for span in spans:
        others = tuple(axis for axis in range(source.ndim) if axis not in span)
        ranks, size = source.peers((0,) * source.ndim, others + span), source.size(span)
        places = [target.coordinate(rank) or () for rank in ranks]
        # In a group's order the innermost axis changes first, as the last digit of a counter does.
        moving = dict.fromkeys(axis for place in places[:size] for axis in range(target.ndim) if place[axis])
        axes = tuple(reversed(moving)) if size > 1 else tuple(spare[-1:])
        if not axes or any(target.peers(places[i], axes) != ranks[i : i + size] for i in range(0, len(ranks), size)):
            return None
        spare = [axis for axis in spare if axis not in axes]
        found.append(axes)
    return tuple(found)
