"""Turns a plan into functions of one rank's local tensor. All that can be worked out ahead of a call is."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.comm.group import group_of
from shardwise.comm.regions import Region
from shardwise.layout.layout import Layout, Shape
from shardwise.plan.boxes import Box
from shardwise.plan.routes import route
from shardwise.plan.steps import Plan, Step

Action = Callable[[Tensor], Tensor]

_IDENTITIES = {"sum": 0, "product": 1}  # for avg, max and min, a replica on every rank is already right


def local_shape(layout: Layout, rank: int) -> Shape:
    return layout.local_shape(layout.mesh.coordinate(rank))


def actions(plan: Plan, rank: int, here: torch.device, there: torch.device) -> list[Action]:
    """What `rank` does, in order. Reductions run on the source's device, `here`; the exchange crosses to `there`."""
    found: list[Action] = []
    for step in plan.steps:
        if step.kind == "pad":
            found.append(_pad(step, rank))
        elif len(step.group(rank)) == 1:  # a slice, or a collective of other ranks
            found.append(_slice(step, rank))
        elif step.kind in ("all_reduce", "reduce_scatter"):
            found += _reduce(step, rank, here)
        else:
            found.append((_all_gather if step.kind == "all_gather" else _all_to_all)(step, rank, here, there))
            here = there
    if here != there:
        found.append(lambda local: local.to(there, memory_format=torch.contiguous_format))
    return found


def _regions(boxes: dict[int, Box], group: tuple[int, ...], outer: Shape) -> list[Region | None]:
    return [Region(boxes[peer], outer) if peer in boxes else None for peer in group]


def _slice(step: Step, rank: int) -> Action:
    kept = route(step, rank).sends.get(rank)
    if kept is not None:
        return Region(kept, local_shape(step.source, rank)).read
    shape = local_shape(step.target, rank)
    return lambda local: local.new_empty(shape)


def _pad(step: Step, rank: int) -> Action:
    shape, coordinate = local_shape(step.target, rank), step.target.mesh.coordinate(rank)
    for axis, op in step.target.partial:
        was_replicated = axis in step.axes and axis not in step.source.cut_axes
        if coordinate and coordinate[axis] and was_replicated and op in _IDENTITIES:
            return lambda local: local.new_full(shape, _IDENTITIES[op])  # noqa: B023
    place = route(step, rank).receives.get(rank)
    if place is None:
        return lambda local: local.new_zeros(shape)
    region = Region(place, shape)

    def pad(local: Tensor) -> Tensor:
        result = local.new_empty(shape) if region.shape == shape else local.new_zeros(shape)
        region.write(result, local)
        return result

    return pad


def _reduce(step: Step, rank: int, device: torch.device) -> list[Action]:
    ranks = step.group(rank)
    group, op = group_of(ranks, device), "sum" if step.op == "avg" else step.op

    if step.kind == "all_reduce":

        def reduce(local: Tensor) -> Tensor:
            return group.all_reduce(local, op)

    else:
        pieces = _regions(route(step, rank).sends, ranks, local_shape(step.source, rank))
        shapes = [local_shape(step.target, peer) for peer in ranks]

        def reduce(local: Tensor) -> Tensor:
            terms = [piece.read(local) if piece else local.new_empty(shape) for piece, shape in zip(pieces, shapes)]
            return group.reduce_scatter(terms, op)

    def average(total: Tensor) -> Tensor:
        exact = total.is_floating_point() or total.is_complex()
        return total.div_(len(ranks), rounding_mode=None if exact else "trunc")

    return [reduce, average] if step.op == "avg" else [reduce]


class _Arrivals:
    """Where the pieces that a rank receives land: straight in its result, unless they cannot be views of it."""

    def __init__(self, regions: list[Region | None], staged_on: torch.device | None) -> None:
        self.regions, self.staged_on = regions, staged_on
        self.staged = [i for i, region in enumerate(regions) if region and (staged_on or not region.is_view)]

    def buffers(self, result: Tensor) -> list[Tensor]:
        return [
            region.read(result)
            if region and region.is_view and not self.staged_on
            else result.new_empty(region.shape if region else 0, device=self.staged_on)
            for region in self.regions
        ]

    def land(self, buffers: list[Tensor], result: Tensor) -> Tensor:
        for i in self.staged:
            self.regions[i].write(result, buffers[i])  # type: ignore[union-attr]
        return result


def _all_gather(step: Step, rank: int, here: torch.device, there: torch.device) -> Action:
    ranks, (sends, receives), shape = step.group(rank), route(step, rank), local_shape(step.target, rank)
    group, me = group_of(ranks, there), ranks.index(rank)
    mine = Region(sends[rank], local_shape(step.source, rank)) if rank in sends else None
    arrivals = _Arrivals(_regions(receives, ranks, shape), None)
    crosses = here != there

    def all_gather(local: Tensor) -> Tensor:
        result = local.new_empty(shape, device=there) if crosses else local.new_empty(shape)
        buffers = arrivals.buffers(result)
        if mine is None:
            group.all_gather(buffers[me], buffers)
        elif crosses:  # only the shard crosses the bus, straight into its place
            group.all_gather(buffers[me].copy_(mine.read(local)), buffers)
        else:
            group.all_gather(mine.read(local), buffers)
        return arrivals.land(buffers, result)

    return all_gather


def _all_to_all(step: Step, rank: int, here: torch.device, there: torch.device) -> Action:
    ranks, (sends, receives) = step.group(rank), route(step, rank)
    before, shape = local_shape(step.source, rank), local_shape(step.target, rank)
    via = carrier(step, rank, here, there)
    group = group_of(ranks, via)
    # What stays with this rank needs no carrier. On one device the collective copies it, which saves a call.
    kept = None
    if rank in sends and here != there:
        kept = Region(sends.pop(rank), before), Region(receives.pop(rank), shape)
    departures = _regions(sends, ranks, before)
    arrivals = _Arrivals(_regions(receives, ranks, shape), via if via != there else None)
    distinct = {region.box: region for region in departures if region}  # replicas ask for the same box
    boxes = [region.box if region else None for region in departures]
    crosses = via != here

    def all_to_all(local: Tensor) -> Tensor:
        result = local.new_empty(shape, device=there)
        pieces = {box: region.read(local) for box, region in distinct.items()}
        if crosses:
            pieces = {box: piece.to(via) for box, piece in pieces.items()}
        buffers = arrivals.buffers(result)
        group.all_to_all([local.new_empty(0, device=via) if box is None else pieces[box] for box in boxes], buffers)
        if kept:
            kept[1].write(result, kept[0].read(local))
        return arrivals.land(buffers, result)

    return all_to_all


def carrier(step: Step, rank: int, here: torch.device, there: torch.device) -> torch.device:
    """The device on which an all-to-all runs. All ranks choose the same type."""
    source, target = step.source, step.target
    if here.type == there.type:
        return there if rank in target.mesh else here
    if {*source.mesh.ranks} != {*target.mesh.ranks}:
        return torch.device("cpu")  # the one device that every rank has
    # The smaller of the two shards crosses the bus. In a tie the accelerator does the work.
    before, after = source.mesh.size(source.cut_axes), target.mesh.size(target.cut_axes)
    return here if (after, there.type == "cpu") > (before, False) else there
