"""What a redistribution consists of, and what each rank pays for it. Sizes count elements."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes
from shardwise.reshard.boxes import box_of, lacking, numel, overlap

Kind = Literal["slice", "pad", "all_reduce", "reduce_scatter", "all_gather", "all_to_all"]


class Step(NamedTuple):
    """One local operation or one collective, the same on every rank.

    slice            each rank keeps a part of what it has
    pad              each rank turns what it has into its term of a pending reduction
    all_reduce       reduces over `axes`
    reduce_scatter   reduces over `axes`, and each rank gets only its part of the target
    all_gather       the ranks along `axes` all want the same, and each has a part
    all_to_all       each rank receives what it lacks: along `axes`, or between two meshes
    """

    kind: Kind
    source: Layout
    target: Layout
    axes: Axes = ()
    op: str = "sum"

    @property
    def communicates(self) -> bool:
        return self.kind not in ("slice", "pad")

    @property
    def reduces(self) -> bool:
        return self.kind in ("all_reduce", "reduce_scatter")

    def group(self, rank: int) -> tuple[int, ...]:
        """The ranks that take this step together with `rank`, itself included."""
        mesh, other = self.source.mesh, self.target.mesh
        if self.communicates and mesh != other and (rank in mesh or rank in other):
            return tuple(sorted({*mesh.ranks, *other.ranks}))
        coordinate = mesh.coordinate(rank)
        return mesh.peers(coordinate, self.axes) if self.communicates and coordinate is not None else (rank,)

    def received(self, rank: int) -> float:
        """The elements that `rank` gets from others. An all-reduce counts as a reduce-scatter and an all-gather."""
        have, want = box_of(self.source, rank), box_of(self.target, rank)
        if want is None or not self.communicates:
            return 0
        if self.reduces:
            return self._received_per_result() * numel(want)
        return numel(want) - (0 if have is None else numel(overlap(have, want)))

    def mean_received(self) -> float:
        """`received`, averaged over the target's mesh."""
        if not self.communicates:
            return 0
        target = self.target
        if self.reduces:
            return self._received_per_result() * math.prod(target.shape) / target.mesh.size(target.sharded_axes)
        return sum(lacking(self.source, target)) / len(target.mesh.ranks)

    def _received_per_result(self) -> float:
        count = self.source.mesh.size(self.axes)
        return count - 1 if self.kind == "reduce_scatter" else 2 * (count - 1) / count


class Redistribution(NamedTuple):
    """The steps from one layout to another. Both are viewed as `boxes.aligned` views them."""

    source: Layout
    target: Layout
    steps: tuple[Step, ...]

    @property
    def communicates(self) -> bool:
        return any(step.communicates for step in self.steps)

    def received(self, rank: int) -> float:
        """The elements that `rank` gets from other ranks."""
        return sum(step.received(rank) for step in self.steps)

    def peak(self, rank: int) -> int:
        """The most elements that `rank` holds at once besides its source: the result, and what led to it."""
        peak = held = 0
        for step in self.steps:
            if step.kind != "slice":  # a view keeps what it views alive, and takes nothing more
                made = numel(box_of(step.target, rank))
                peak, held = max(peak, held + made), made
        return peak
