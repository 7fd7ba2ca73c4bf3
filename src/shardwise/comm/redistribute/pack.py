"""Many moves at once, into tensors that already exist.

Small tensors share a message, which saves a collective's latency for each. Large ones travel alone, from views of
the source to views of the target. So the extra memory is that of one batch, or of one shard that changes its dtype.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.comm.collectives.group import group_of
from shardwise.comm.redistribute.execute import AllToAll, actions, local_shape
from shardwise.comm.redistribute.moves import Move
from shardwise.comm.redistribute.regions import Region
from shardwise.reshard.steps import Step

BATCH_BYTES = 16 * 2**20
_ALONE_FROM = 1 / 16  # of a batch. From there on the two copies of packing cost more than a collective's latency.


class Copy(NamedTuple):
    move: Move  # to a layout with no pending reduction
    source: Tensor  # the two local tensors
    target: Tensor


def copy_all(copies: Iterable[Copy], batch_bytes: int = BATCH_BYTES) -> None:
    """Fills each target from its source, in the target's dtype. Not differentiable.

    The ranks of a move's meshes must all list it, and in the same order relative to their other common moves.
    """
    batches: dict[Hashable, _Batch] = {}
    for copy in copies:
        move = copy.move
        key = (move.source.mesh, move.target.mesh, move.source_device.type, move.target_device.type)
        batches.setdefault(key, _Batch(batch_bytes)).add(copy)
    for batch in batches.values():
        batch.flush()


class _Parcel(NamedTuple):
    """A tensor that is ready for its all-to-all."""

    exchange: AllToAll
    source: Tensor
    target: Tensor


class _Batch:
    """Copies between one pair of meshes. Every decision rests on global sizes, so that all ranks make the same."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._parcels: dict[Hashable, list[_Parcel]] = {}
        self._bytes = self._count = 0

    def add(self, copy: Copy) -> None:
        move, local, target = copy
        redistribution, rank, here = move.redistribution, move.rank, move.source_device
        local = local.view(local_shape(redistribution.source, rank))
        target, steps = target.view(local_shape(redistribution.target, rank)), redistribution.steps
        exchanges = bool(steps) and steps[-1].kind in ("all_gather", "all_to_all")
        for action in actions(steps[:-1] if exchanges else steps, rank, here, here):
            local = action(local)
        if exchanges:
            self._count += 1
            exchange = _exchange(move, self._count % len(move.source.mesh.ranks))
            self._post(_Parcel(exchange, local, target), steps[-1])
        else:
            target.copy_(local)

    def _post(self, parcel: _Parcel, step: Step) -> None:
        exchange, local, target = parcel
        replicas = len(step.target.mesh.ranks) // step.target.mesh.size(step.target.sharded_axes)
        size = math.prod(step.target.shape) * replicas * target.itemsize  # no rank sends or receives more
        if size >= self._capacity * _ALONE_FROM:
            exchange(local.to(target.dtype), target)
            return
        if self._bytes + size > self._capacity:
            self.flush()
        self._bytes += size
        self._parcels.setdefault((step.axes, exchange.carrier.type, target.dtype), []).append(parcel)

    def flush(self) -> None:
        for parcels in self._parcels.values():
            _send_together(parcels)
        self._parcels, self._bytes = {}, 0


@functools.lru_cache(4096)
def _exchange(move: Move, turn: int) -> AllToAll:
    return AllToAll(move.redistribution.steps[-1], move.rank, move.source_device, move.target_device, turn)


def _send_together(parcels: list[_Parcel]) -> None:
    ranks, carrier, like = parcels[0].exchange.ranks, parcels[0].exchange.carrier, parcels[0].target
    outgoing = zip(*[exchange.departures.read(source.to(like.dtype)) for exchange, source, _ in parcels])
    sends = [torch.cat([part.reshape(-1).to(carrier) for part in parts]) for parts in outgoing]
    incoming = list(zip(*[parcel.exchange.arrivals.regions for parcel in parcels]))
    receives = [like.new_empty(sum(_sizes(regions)), device=carrier) for regions in incoming]
    group_of(ranks, carrier).all_to_all(sends, receives)
    for regions, message in zip(incoming, receives):
        for parcel, region, part in zip(parcels, regions, message.split_with_sizes(_sizes(regions))):
            if region:
                region.write(parcel.target, part.view(region.shape))
    for exchange, source, target in parcels:
        exchange.keep(source, target)


def _sizes(regions: Sequence[Region | None]) -> list[int]:
    return [math.prod(region.shape) if region else 0 for region in regions]
