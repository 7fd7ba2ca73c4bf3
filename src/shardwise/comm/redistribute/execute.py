"""Turns a redistribution's steps into functions of one rank's local tensor, worked out once and not at each call.

Groups are looked up at each call, since these functions may outlive the process group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from shardwise.comm.collectives.group import group_of
from shardwise.comm.redistribute.regions import Parts, Region
from shardwise.layout.layout import Layout, Shape
from shardwise.layout.placements import IDENTITIES
from shardwise.reshard.boxes import box_of, shape_of, within
from shardwise.reshard.routes import route
from shardwise.reshard.steps import Step

Action = Callable[[Tensor], Tensor]


def local_shape(layout: Layout, rank: int) -> Shape:
    return layout.local_shape(layout.mesh.coordinate(rank))


def actions(steps: Iterable[Step], rank: int, here: torch.device, there: torch.device) -> list[Action]:
    """What `rank` does, in order. Reductions run on the source's device, `here`; the exchange crosses to `there`."""
    found: list[Action] = []
    for step in steps:
        if step.kind == "pad":
            found.append(_pad(step, rank))
        elif len(step.group(rank)) == 1:  # a slice, or a collective of other ranks
            found.append(_slice(step, rank))
        elif step.reduces:
            found += _reduce(step, rank, here)
        else:
            found.append((_all_gather if step.kind == "all_gather" else AllToAll)(step, rank, here, there))
            here = there
    if here != there:
        found.append(lambda local: local.to(there, memory_format=torch.contiguous_format))
    return found


def _slice(step: Step, rank: int) -> Action:
    have, want = box_of(step.source, rank), box_of(step.target, rank)
    if have is not None and want is not None and all(want):
        return Region(within(want, have), shape_of(have)).read
    shape = local_shape(step.target, rank)
    return lambda local: local.new_empty(shape)


def _pad(step: Step, rank: int) -> Action:
    shape, coordinate = local_shape(step.target, rank), step.target.mesh.coordinate(rank)
    for axis, op in step.target.partial:
        was_replicated = axis in step.axes and axis not in step.source.sharded_axes
        if coordinate and coordinate[axis] and was_replicated and op in IDENTITIES:
            return lambda local: local.new_full(shape, IDENTITIES[op])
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
    ranks, op = step.group(rank), "sum" if step.op == "avg" else step.op

    def average(total: Tensor) -> Tensor:
        exact = total.is_floating_point() or total.is_complex()
        return total.div_(len(ranks), rounding_mode=None if exact else "trunc")

    found: list[Action]
    if step.kind == "all_reduce":
        found = [lambda local: group_of(ranks, device, rank).all_reduce(local, op)]
    else:
        terms, shape = (
            Parts(route(step, rank).sends, ranks, local_shape(step.source, rank)),
            local_shape(step.target, rank),
        )
        found = [lambda local: group_of(ranks, device, rank).reduce_scatter(terms.read(local), op)]
        if 0 in shape:
            found.append(lambda total: total.new_empty(shape))
    return [*found, average] if step.op == "avg" else found


def _all_gather(step: Step, rank: int, here: torch.device, there: torch.device) -> Action:
    ranks, (sends, receives), shape = step.group(rank), route(step, rank), local_shape(step.target, rank)
    mine = Region(sends[rank], local_shape(step.source, rank)) if rank in sends else None
    arrivals, me, crosses = Parts(receives, ranks, shape), ranks.index(rank), here != there

    def all_gather(local: Tensor) -> Tensor:
        result = local.new_empty(shape, device=there) if crosses else local.new_empty(shape)
        buffers = arrivals.buffers(result)
        shard = mine.read(local) if mine else buffers[me]
        if crosses and mine:  # only the shard crosses the bus, straight into its place
            shard = buffers[me].copy_(shard)
        group_of(ranks, there, rank).all_gather(shard, buffers)
        return arrivals.land(buffers, result)

    return all_gather


class AllToAll:
    """Sends each peer the part of the local tensor that it lacks, and assembles the result from theirs."""

    def __init__(self, step: Step, rank: int, here: torch.device, there: torch.device, turn: int = 0) -> None:
        sends, receives = route(step, rank, turn)
        before, self.shape = local_shape(step.source, rank), local_shape(step.target, rank)
        self.rank, self.ranks, self.carrier = rank, step.group(rank), _carrier(step, rank, here, there)
        # What stays with this rank needs no carrier. On one device the collective copies it, which saves a call.
        self._kept = None
        if rank in sends and here != there:
            self._kept = Region(sends.pop(rank), before), Region(receives.pop(rank), self.shape)
        self.departures, self.arrivals = Parts(sends, self.ranks, before), Parts(receives, self.ranks, self.shape)
        self._result_device = None if here == there else there
        self._send_device = None if self.carrier == here else self.carrier
        self._receive_device = None if self.carrier == there else self.carrier

    def __call__(self, local: Tensor, result: Tensor | None = None) -> Tensor:
        if result is None:
            device = self._result_device
            result = local.new_empty(self.shape, device=device) if device else local.new_empty(self.shape)
        buffers = self.arrivals.buffers(result, self._receive_device)
        group_of(self.ranks, self.carrier, self.rank).all_to_all(
            self.departures.read(local, self._send_device), buffers
        )
        self.keep(local, result)
        return self.arrivals.land(buffers, result, self._receive_device)

    def keep(self, local: Tensor, result: Tensor) -> None:
        """Copies what neither departs nor arrives."""
        if self._kept:
            self._kept[1].write(result, self._kept[0].read(local))


def _carrier(step: Step, rank: int, here: torch.device, there: torch.device) -> torch.device:
    """The device on which an all-to-all runs. All ranks choose the same type."""
    source, target = step.source, step.target
    if here.type == there.type:
        return there if rank in target.mesh else here
    if {*source.mesh.ranks} != {*target.mesh.ranks}:
        return torch.device("cpu")  # the one device that every rank has
    # The smaller of the two shards crosses the bus. In a tie the accelerator does the work.
    before, after = source.mesh.size(source.sharded_axes), target.mesh.size(target.sharded_axes)
    return here if (after, there.type == "cpu") > (before, False) else there
