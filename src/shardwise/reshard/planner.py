"""From a pair of layouts to steps: reduce, exchange, and open the reductions that the target owes.

A plan depends on the layouts alone, so all ranks make the same one without talking.
To the planner a reduced axis is a replicated one: the two differ only in their gradients.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout, Pending
from shardwise.layout.mesh import Axes
from shardwise.reshard.boxes import aligned, lacking, nests
from shardwise.reshard.steps import Kind, Redistribution, Step


@functools.lru_cache(4096)
def plan(source: Layout, target: Layout, changes_device: bool = False) -> Redistribution:
    """How to lay out as `target` a tensor that is laid out as `source`.

    Reductions run before a change of device. So they then scatter where they can, and only a shard crosses the bus.
    """
    source, target = aligned(source, target)
    if 0 in source.shape:
        return Redistribution(source, target, (Step("slice", source, target),))
    if not (source.partial or target.partial):
        return Redistribution(source, target, tuple(_exchange(source, target)))
    if not source.shape and (changes_device or source.mesh != target.mesh):  # a scalar has no dim to scatter
        source, target = (side._replace(shape=(1,), shardings=(shardings.WHOLE,)) for side in (source, target))
    goal = _before_padding(source, target)
    steps = list(_reductions(source, goal, changes_device))
    steps += _exchange(steps[-1].target if steps else source, goal)
    if goal.partial != target.partial:
        steps.append(Step("pad", goal, target, tuple(sorted({*target.partial_axes} - {*goal.partial_axes}))))
    return Redistribution(source, target, tuple(steps))


def _before_padding(source: Layout, target: Layout) -> Layout:
    """The layout to reach by communication. From there on each rank can make its part of `target` alone."""
    if source.mesh != target.mesh:
        return target.without_pending()
    goal = Layout(target.mesh, target.shape, target.shardings, _still_pending(source.partial, target.partial))
    if {op for _, op in target.partial} != {"sum"}:
        return goal
    for dim, (size, have, want) in enumerate(zip(source.shape, source.shardings, target.shardings)):
        # Shards padded with zeros add up to the whole, so there is no need to gather them.
        dropped = {*shardings.axes_of(have)} - {*shardings.axes_of(want)}
        if dropped and dropped <= {*target.partial_axes} and nests(have, want, size, source.mesh):
            goal = goal.with_sharding(dim, have)
    return goal


def _still_pending(before: Pending, after: Pending) -> Pending:
    """The reductions that can wait. Different kinds do not commute, so among them it is all or none."""
    if before == after or len({op for _, op in before + after}) == 1:
        return tuple([entry for entry in before if entry in after])
    return ()


def _reductions(source: Layout, goal: Layout, changes_device: bool) -> Iterator[Step]:
    owed = [entry for entry in source.partial if entry not in goal.partial]
    kinds = [(op, tuple([axis for axis, _ in run])) for op, run in itertools.groupby(owed, lambda entry: entry[1])]
    if not kinds:
        return
    for op, axes in kinds[:-1]:
        yield Step("all_reduce", source, source := _reduced(source, axes), axes, op)
    op, axes = kinds[-1]
    narrow = _narrowed(source, goal, axes)
    shared = tuple([axis for axis in axes if axis not in narrow.sharded_axes])
    if shared and (changes_device or not _widens(narrow, goal)):
        # An all-reduce would hand ranks results that they then drop.
        narrow, shared = _subdivided(narrow, _longest_dim(narrow), shared), ()
    if scattered := tuple([axis for axis in axes if axis not in shared]):
        yield Step("reduce_scatter", source, source := _reduced(narrow, scattered), scattered, op)
    elif narrow.shardings != source.shardings:
        yield Step("slice", source, source := narrow)
    if shared:
        yield Step("all_reduce", source, _reduced(source, shared), shared, op)


def _reduced(layout: Layout, axes: Axes) -> Layout:
    return layout._replace(partial=tuple([entry for entry in layout.partial if entry[0] not in axes]))


def _narrowed(source: Layout, goal: Layout, summed: Axes) -> Layout:
    """`source` with as many of the goal's shardings as slicing, and scattering over `reduced`, can make."""
    if source.mesh != goal.mesh:
        return source
    narrow, taken = source, {*source.sharded_axes}
    for dim, (size, have, want) in enumerate(zip(source.shape, source.shardings, goal.shardings)):
        added = [axis for axis in shardings.axes_of(want) if axis not in shardings.axes_of(have)]
        if taken.isdisjoint(added) and nests(want, have, size, source.mesh):
            narrow = narrow.with_sharding(dim, want)
        elif scattered := tuple([axis for axis in added if axis in summed]):
            narrow = _subdivided(narrow, dim, scattered)
    return narrow


def _subdivided(layout: Layout, dim: int, axes: Axes) -> Layout:
    return layout.with_sharding(dim, shardings.subdivided(layout.shardings[dim], layout.shape[dim], layout.mesh, axes))


def _longest_dim(layout: Layout) -> int:
    lengths = [
        size / layout.mesh.size(shardings.axes_of(sharding)) for size, sharding in zip(layout.shape, layout.shardings)
    ]
    return lengths.index(max(lengths))


def _widens(source: Layout, target: Layout) -> bool:
    """Whether every rank wants all that it has."""
    mesh = source.mesh
    return mesh == target.mesh and all(
        map(nests, source.shardings, target.shardings, source.shape, itertools.repeat(mesh))
    )


def _exchange(source: Layout, target: Layout) -> list[Step]:
    """The one step, if any is needed, after which each rank has what it lacked."""
    if source.mesh != target.mesh:
        return [Step("all_to_all" if any(lacking(source, target)) else "slice", source, target)]
    if source.shardings == target.shardings:
        return []
    axes = _crossed_axes(source, target)
    if not (axes and any(lacking(source, target))):
        return [Step("slice", source, target)]
    kind: Kind = "all_gather" if {*axes}.isdisjoint(target.sharded_axes) else "all_to_all"
    return [Step(kind, source, target, axes)]


def _crossed_axes(source: Layout, target: Layout) -> Axes:
    """The axes along which data travels. The fewer they are, the smaller the groups that wait for each other."""
    crossed: set[int] = set()
    for size, have, want in zip(source.shape, source.shardings, target.shardings):
        if not nests(want, have, size, source.mesh):
            before, after = {*shardings.axes_of(have)}, {*shardings.axes_of(want)}
            crossed |= before - after if nests(have, want, size, source.mesh) else before | after
    return tuple(sorted(crossed))
