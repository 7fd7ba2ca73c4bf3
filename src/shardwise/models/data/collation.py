"""Making the batch of one process out of what each rank has read.

In general the ranks exchange their rows, and each collates all of them. No test could show that a collator needs less:
one that crops to the shortest row looks like one that stacks, until a shorter row comes.

A collator that is known to be row-wise gets only the rank's own rows, after those of the batch that decide the padding.
Their results are dropped. So few rows travel, however many ranks there are:

    rank 0 has   a a       collates   (a a . .)      rank 1 has   c c c c    collates   (a a . .)
                 b                    (c c c c)                                         (c c c c)
                                       a a . .                                           c c c c
                                       b . . .
"""

from __future__ import annotations

import pickle
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardwise.base.errors import ShardwiseValueError
from shardwise.base.text import name_ranks
from shardwise.comm.collectives import agreement
from shardwise.comm.collectives.group import Group
from shardwise.layout.placements import Replicate, Shard
from shardwise.models.data import generators
from shardwise.models.data import rows as row_data
from shardwise.models.data.batches import BatchLayout
from shardwise.models.data.reader import OwnRows, Reader, Request, WholeBatch, hash_of
from shardwise.models.inputs import with_tensors
from shardwise.tensor.dtensor import DTensor


class _Report(NamedTuple):
    indices: int  # a hash
    digest: bytes
    start: tuple[int, int] | None  # the `since` and `seeds` of a WholeBatch
    sizes: list[row_data.Sizes]  # of the `largest` of OwnRows


class Collation:
    def __init__(self, reader: Reader, layout: BatchLayout, has_workers: bool) -> None:
        self._reader, self._layout, self._has_workers, self._group = reader, layout, has_workers, layout.mesh.everyone
        grid = layout.mesh.grid
        parts = [grid.index(grid.coordinate(rank) or (), layout.axes) for rank in self._group.ranks]
        first = {part: member for member, part in reversed(list(enumerate(parts)))}
        self._senders = [first[part] for part in range(layout.parts)]  # the first member that holds each part
        self._sender_of = [first[part] for part in parts]

    def __call__(self, read: OwnRows | WholeBatch) -> Any:
        reports = self._reports(read)
        if any(report.start for report in reports):
            return self._sharded(self._whole(read, reports), read.request)
        assert isinstance(read, OwnRows)
        for member, sender in enumerate(self._sender_of):
            if reports[member].digest != reports[sender].digest:
                raise _other_data([self._group.ranks[member]], self._group.ranks[sender])
        if self._reader.is_rowwise and (batch := self._of_own_rows(read, reports)) is not None:
            return batch
        messages = self._group.exchange(self._pickled_rows(read) if self._group.index in self._senders else b"")
        batch = self._reader.collate([row for sender in self._senders for row in pickle.loads(messages[sender])])
        check_same(batch, self._group)
        return self._sharded(batch, read.request)

    def _reports(self, read: OwnRows | WholeBatch) -> list[_Report]:
        indices = hash_of(read.request.indices)
        if isinstance(read, WholeBatch):
            mine = _Report(indices, read.digest, (read.since, read.seeds), [])
        else:
            mine = _Report(indices, read.digest, None, [sizes for sizes, _ in read.largest])
        ranks, reports = self._group.ranks, list(map(pickle.loads, self._group.exchange(pickle.dumps(mine))))
        if others := [rank for rank, report in zip(ranks, reports) if report.indices != reports[0].indices]:
            raise ShardwiseValueError(
                f"The loader's sampler chose other rows on {name_ranks(others)} than on rank {ranks[0]}. Pass "
                "the loader that one process would use: no DistributedSampler, and the same seed on every rank."
            )
        return reports

    def _whole(self, read: OwnRows | WholeBatch, reports: list[_Report]) -> Any:
        """The batch of the first rank to have read whole ones, which alone is sure to have made every draw.

        The others usually have the same. They lack it if only some rows draw, or if workers are seeded by rank.
        """
        group = self._group
        _, source = min((report.start[0], member) for member, report in enumerate(reports) if report.start)
        peers = [(rank, report) for rank, report in zip(group.ranks, reports) if report.start == reports[source].start]
        if others := [rank for rank, report in peers if report.digest != reports[source].digest]:
            raise _other_data(others, group.ranks[source])
        is_shared = all(report.start and report.digest == reports[source].digest for report in reports)
        if len(peers) == group.size or (is_shared and self._has_workers):  # else the generators must catch up too
            return read.batch
        message = row_data.dumps((read.batch, generators.capture())) if group.index == source else b""
        batch, states = pickle.loads(group.exchange(message)[source])
        generators.restore(states)
        return batch

    def _of_own_rows(self, read: OwnRows, reports: list[_Report]) -> Any:
        """None if the batch holds more than tensors with a row for each example."""
        places = [(sender, index) for sender in self._senders for index in range(len(reports[sender].sizes))]
        sizes = [reports[sender].sizes[index] for sender, index in places]
        if not sizes:
            return None
        is_stacked = self._reader.collate is default_collate and all(each == sizes[0] for each in sizes)
        batch, count = read.batch, len(read.request.indices[read.request.own])
        if not (is_stacked and all(report.sizes for report in reports)):  # a rank without rows needs the shapes too
            borrowed = self._borrow(read, [places[position] for position in row_data.largest(sizes)])
            if not (is_stacked and count):
                batch = self._reader.collate([*borrowed, *pickle.loads(self._pickled_rows(read))])
                is_usable = row_data.has_only_tensors(batch, len(borrowed) + count)
                batch = with_tensors(lambda x: x[len(borrowed) :].clone(), batch) if is_usable else None
        outline = sorted(repr((path, x.dtype, x.shape[1:])) for path, x in row_data.fields(batch) if x is not None)
        if agreement.dissenters(repr(outline).encode(), self._group) or batch is None:
            return None
        return with_tensors(lambda x: self._distributed(x, 0, len(read.request.indices)), batch)

    def _borrow(self, read: OwnRows, places: Collection[tuple[int, int]]) -> list[Any]:
        """For each member and index, that one of the member's largest rows."""
        mine = {index: read.largest[index][1] for sender, index in places if sender == self._group.index}
        messages = self._group.exchange(pickle.dumps(mine) if mine else b"")
        return [pickle.loads(pickle.loads(messages[sender])[index]) for sender, index in places]

    def _pickled_rows(self, read: OwnRows) -> bytes:
        return read.rows or row_data.dumps(self._reader.own_rows(read.request))

    def _sharded(self, batch: Any, request: Request) -> Any:
        """Keeps this rank's shard of each tensor that has a row for each example. Any other stays plain."""

        def shard(x: Tensor) -> Tensor:
            dim, own, total = min(self._layout.dim, x.ndim - 1), request.own, len(request.indices)
            is_plain = type(x) is Tensor and x.layout is torch.strided and not (x.is_nested or x.requires_grad)
            if not (is_plain and x.ndim and x.shape[dim] == total):
                return x
            return self._distributed(x.narrow(dim, own.start, own.stop - own.start).clone(), dim, total)

        return with_tensors(shard, batch) if self._layout.parts > 1 else batch

    def _distributed(self, shard: Tensor, dim: int, total: int) -> DTensor:
        mesh, axes, _ = self._layout
        placements = [Shard(dim) if axis in axes else Replicate() for axis in range(mesh.ndim)]
        shape = (*shard.shape[:dim], total, *shard.shape[dim + 1 :])
        return DTensor.from_local(shard.contiguous(), mesh, placements, shape=shape)


def check_same(batch: Any, group: Group) -> None:
    """The model compares its inputs, but never sees a target that only the loss reads."""
    if others := agreement.dissenters(row_data.digest(batch), group):
        raise _other_data(others, group.ranks[0])


def _other_data(ranks: list[int], first: int) -> ShardwiseValueError:
    return ShardwiseValueError(
        f"The loader gave other values for the same rows on {name_ranks(ranks)} than on rank {first}. Give every rank "
        "the same dataset, and the same seed for any generator of the dataset, the collator or worker_init_fn."
    )
