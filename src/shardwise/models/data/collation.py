"""Making the batch of one process out of what each rank has read.

In general the ranks exchange their rows, and each collates all of them. No test could show that a collator needs less:
one that crops to the shortest row looks like one that stacks, until a shorter row comes.

A collator that is known to be row-wise gets only the rank's own rows, after those of the batch that decide the padding.
Their results are dropped. So few rows travel, however many ranks there are:

    rank 0 has   a a       collates   (a a . .)      rank 1 has   c c c c    collates   (a a . .)
                 b                    (c c c c)                                         (c c c c)
                                       a a . .                                           c c c c
                                       b . . .

Each batch takes one message, a report from each rank. That is enough if all rows are of one size, or if every rank has
read the whole batch. Otherwise rows travel, within the reports if they are small, and one more message compares what
the ranks have collated. The first rank's generators travel only for a batch that may draw from them.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import devices
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.text import name_ranks
from shardwise.comm.collectives import agreement, background
from shardwise.comm.collectives.group import Group
from shardwise.layout.placements import Replicate, Shard
from shardwise.models.data import generators
from shardwise.models.data import rows as row_data
from shardwise.models.data.batches import BatchLayout
from shardwise.models.data.reader import OwnRows, Reader, Request, Unread, WholeBatch, hash_of
from shardwise.models.inputs import with_tensors
from shardwise.tensor.dtensor import DTensor

END = object()
_ENCLOSED_BYTES = 2**20  # of the rows in all the reports on one batch
_REREADS = 32  # of a row, to see whether it is random
_PURPOSE = "of a loader's batch"


class _Report(NamedTuple):
    indices: int  # a hash
    generators: tuple[Any, ...] | None  # the first rank's, for a collator that may draw
    digest: bytes | None = None  # None for Unread
    start: tuple[int, int] | None = None  # the `since` and `seeds` of a WholeBatch
    sizes: Sequence[row_data.Sizes] = ()  # of the `largest` of OwnRows
    outline: bytes | None = None  # of its `batch`
    enclosed: list[bytes] | None = None  # its `largest` for a row-wise collator, and else its `rows`
    depends_on_order: bool = False
    sample: bytes | None = None


class Collation:
    def __init__(self, reader: Reader, layout: BatchLayout, has_workers: bool) -> None:
        self._reader, self._layout, self._has_workers, self._group = reader, layout, has_workers, layout.mesh.everyone
        grid = layout.mesh.grid
        parts = [grid.index(grid.coordinate(rank) or (), layout.axes) for rank in self._group.ranks]
        first = {part: member for member, part in reversed(list(enumerate(parts)))}
        self._senders = [first[part] for part in range(layout.parts)]  # the first member that holds each part
        self._sender_of = [first[part] for part in parts]
        self._is_sender = self._group.index in self._senders
        self._trusts_collator = reader.is_rowwise
        self._reads_whole_batches = False  # on some rank, and in this process, so reading may draw

    def batches(self, loader: Iterable[Any], sampler_may_draw: bool) -> Iterator[Any]:
        """One epoch. A loader draws in `iter` and for its first batch, and later too if `sampler_may_draw`."""
        self._reader.has_first_ranks_generators = True
        with generators.of_first_rank(self._group):
            return self._batches(iter(loader), sampler_may_draw)

    def _batches(self, reads: Iterator[Any], sampler_may_draw: bool) -> Iterator[Any]:
        may_draw = True
        while (batch := self._next(reads, may_draw or self._reads_whole_batches)) is not END:
            may_draw = sampler_may_draw
            yield batch

    def _next(self, reads: Iterator[Any], may_draw: bool) -> Any:
        with contextlib.ExitStack() as stack:

            def follow(states: tuple[Any, ...] | None = None) -> None:
                """Takes the first rank's generators for the rest of this batch."""
                if not self._reader.has_first_ranks_generators:
                    stack.enter_context(generators.of_first_rank(self._group, states))
                self._reader.has_first_ranks_generators = True

            self._reader.has_first_ranks_generators = False
            if may_draw:
                follow()
            read: Any = next(reads, END)
            return END if read is END else self._batch(read, follow)

    def _batch(self, read: OwnRows | WholeBatch | Unread, follow: Callable[[Any], None]) -> Any:
        reports = self._reports(read)
        if any(report.digest is None for report in reports):
            follow(reports[0].generators)
            read = self._reader[read.request] if isinstance(read, Unread) else read
            reports = self._reports(read)
        assert not isinstance(read, Unread)
        if any(report.start for report in reports):
            self._reads_whole_batches = not self._has_workers
            return self._sharded(self._whole(read, reports), read.request)
        assert isinstance(read, OwnRows)
        for member, sender in enumerate(self._sender_of):
            if reports[member].digest != reports[sender].digest:
                raise _other_data([self._group.ranks[member]], self._group.ranks[sender])
        if len({report.sample for report in reports} - {None}) > 1:
            self._check_datasets(read.request)
        if self._trusts_collator and (batch := self._of_own_rows(read, reports)) is not None:
            return batch
        self._trusts_collator = self._reader.is_known  # a declared one has failed for good
        follow(reports[0].generators)
        batch = self._reader.collate([row for part in self._all_rows(read, reports) for row in pickle.loads(part)])
        check_same(batch, self._group)
        return self._sharded(batch, read.request)

    def _reports(self, read: OwnRows | WholeBatch | Unread) -> list[_Report]:
        is_wanted = not (self._trusts_collator or self._has_workers or self._reader.has_first_ranks_generators)
        mine = _Report(
            hash_of(read.request.indices), generators.capture() if is_wanted and not self._group.index else None
        )
        if isinstance(read, WholeBatch):
            mine = mine._replace(digest=read.digest, start=(read.since, read.seeds))
        elif isinstance(read, OwnRows):
            rows = [row for _, row in read.largest] if self._reader.is_rowwise else [self._pickled_rows(read)]
            encloses = self._is_sender and sum(map(len, rows)) * self._layout.parts <= _ENCLOSED_BYTES
            mine = mine._replace(
                digest=read.digest,
                sizes=[sizes for sizes, _ in read.largest],
                outline=None if read.batch is None else row_data.outline(read.batch),
                enclosed=rows if encloses and read.rows is not None else None,  # else no row is padded
                depends_on_order=read.depends_on_order,
                sample=read.sample,
            )
        ranks, reports = self._group.ranks, list(map(pickle.loads, self._group.exchange(pickle.dumps(mine), _PURPOSE)))
        if others := [rank for rank, report in zip(ranks, reports) if report.indices != reports[0].indices]:
            raise ShardwiseValueError(
                f"The loader's sampler chose other rows on {name_ranks(others)} than on rank {ranks[0]}. Pass "
                "the loader that one process would use: no DistributedSampler, and the same seed on every rank."
            )
        if any(report.depends_on_order for report in reports):
            raise ShardwiseValueError(
                f"A row of this {type(self._reader.dataset).__name__} came out differently when it was read again, so "
                "it depends on the rows before it, as with a counter or a library's own generator. Each rank reads "
                f"only its own, and would get other values than one process. Set dataset.{row_data.ROWWISE} = False to "
                "have every rank read all, or to True to accept other random draws."
            )
        return reports

    def _check_datasets(self, request: Request) -> None:
        """One row has differed by rank. That is no mistake if it differs at each read, as with `default_rng()`."""
        try:
            digests = {self._reader.sample(request) for _ in range(_REREADS)}
        except Exception:  # only a worker can read it
            digests = set()
        heard = self._group.exchange(digests.pop() if len(digests) == 1 else b"", _PURPOSE)
        if all(heard) and (others := [rank for rank, digest in zip(self._group.ranks, heard) if digest != heard[0]]):
            raise _other_data(others, self._group.ranks[0])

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
        batch, states = pickle.loads(group.exchange(message, _PURPOSE)[source])
        if not self._has_workers:
            generators.restore(states)
        return batch

    def _of_own_rows(self, read: OwnRows, reports: list[_Report]) -> Any:
        """None if the batch holds more than tensors with a row for each example, or the collator is not row-wise."""
        places = [(sender, index) for sender in self._senders for index in range(len(reports[sender].sizes))]
        sizes = [reports[sender].sizes[index] for sender, index in places]
        if not sizes:
            return None
        batch = read.batch if all(each == sizes[0] for each in sizes) else None
        if batch is None or any(report.outline != reports[0].outline for report in reports):
            borrowed = self._borrow(read, reports, [places[position] for position in row_data.largest(sizes)])
            batch, common = self._padded(read, borrowed) if batch is None else (batch, b"")
            verdict = b"" if batch is None else row_data.outline(batch) + common
            if agreement.dissenters(verdict, self._group, _PURPOSE) or batch is None:
                return None
        return with_tensors(lambda x: self._distributed(x, 0, len(read.request.indices)), batch)

    def _padded(self, read: OwnRows, borrowed: list[bytes]) -> tuple[Any, bytes]:
        """This rank's part of the batch or None, and a digest that must be the same on all ranks.

        A collator that is only declared row-wise gets the borrowed rows after the rank's own too. If it sorts, mixes,
        scales or draws, those do not come out the same at both ends and on all ranks.
        """
        is_known, before = self._reader.is_known, generators.capture()
        own, count = pickle.loads(self._pickled_rows(read)), len(borrowed)
        rows = [*map(pickle.loads, borrowed), *own, *map(pickle.loads, () if is_known else borrowed)]
        total, stop, batch = len(rows), count + len(own), self._reader.collate(rows)
        if generators.capture() != before or not row_data.has_only_tensors(batch, total):
            generators.restore(before)
            return None, b""
        ends = [] if is_known else [slice(count), slice(stop, None)]
        digests = {row_data.digest([x[end] for _, x in row_data.fields(batch)]) for end in ends}
        return with_tensors(lambda x: x[count:stop].clone(), batch) if len(digests) < 2 else None, b"".join(digests)

    def _borrow(self, read: OwnRows, reports: list[_Report], places: list[tuple[int, int]]) -> list[bytes]:
        """For each member and index, that one of the member's largest rows."""
        lent: dict[int, Any] = {sender: reports[sender].enclosed for sender, _ in places}
        if None in lent.values():
            mine = {index: read.largest[index][1] for sender, index in places if sender == self._group.index}
            messages = self._group.exchange(pickle.dumps(mine) if mine else b"", _PURPOSE)
            lent = {sender: pickle.loads(messages[sender]) for sender in lent}
        return [lent[sender][index] for sender, index in places]

    def _all_rows(self, read: OwnRows, reports: list[_Report]) -> list[bytes]:
        """Those of each part."""
        enclosed = [rows[0] for sender in self._senders if (rows := reports[sender].enclosed)]
        if not self._reader.is_rowwise and len(enclosed) == len(self._senders):
            return enclosed
        messages = self._group.exchange(self._pickled_rows(read) if self._is_sender else b"", _PURPOSE)
        return [messages[sender] for sender in self._senders]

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
        return DTensor.from_local(to_device(shard.contiguous(), mesh.device), mesh, placements, shape=shape)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """For a tensor that nothing else writes, so that the host need not wait for the copy."""
    is_plain = type(x) is Tensor and x.is_cpu and x.layout is torch.strided and not (x.is_nested or x.requires_grad)
    return devices.upload(x, device) if is_plain and background.has_streams(device) else x.to(device)


def check_same(batch: Any, group: Group) -> None:
    """The model compares its inputs, but never sees a target that only the loss reads."""
    if others := agreement.dissenters(row_data.digest(batch), group, _PURPOSE):
        raise _other_data(others, group.ranks[0])


def _other_data(ranks: list[int], first: int) -> ShardwiseValueError:
    return ShardwiseValueError(
        f"The loader gave other values for the same rows on {name_ranks(ranks)} than on rank {first}. Give every rank "
        "the same dataset: seed any split or shuffle, and any generator of the dataset, the collator or worker_init_fn."
    )
