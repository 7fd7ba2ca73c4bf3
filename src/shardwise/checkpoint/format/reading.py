"""Filling local tensors from stored shards, however differently the two are sharded."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base.memory import is_dense, memory_of
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format.manifest import Stored
from shardwise.checkpoint.format.tensor_file import FileRecord, TensorFile, size_of
from shardwise.comm.redistribute.regions import Region
from shardwise.layout import runs
from shardwise.reshard import boxes
from shardwise.reshard.boxes import Box

SLAB_BYTES = 4 << 20  # the most that passes through memory other than the target's
FILES_KEPT_OPEN = 256  # well below the usual limit of 1,024 descriptors


class _Slab(NamedTuple):
    """Consecutive rows of a shard, as elements `start:stop` of it, and the target's rows that they go to."""

    start: int
    stop: int
    target_rows: tuple[int | slice, ...]
    target_start: int


class _Route:
    """The elements that a shard and a target share. Rows are along the first dim where one fits in a slab."""

    def __init__(self, shard: Box, target: Box, part: Box, itemsize: int) -> None:
        shard, target, part = (box or (((0, 1),),) for box in (shard, target, part))  # a scalar is one row
        self._shape, self._target_shape = shape, target_shape = boxes.shape_of(shard), boxes.shape_of(target)
        self._rows = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) * itemsize <= SLAB_BYTES)
        rest = slice(self._rows + 1, None)
        self._row_shape, self.shard_size = shape[rest], math.prod(shape) * itemsize
        every_row = (((0, 1),),)  # a region leaves alone a dim that it spans, whatever its length
        self._source = Region(every_row + boxes.within(part[rest], shard[rest]), (1, *shape[rest]))
        self._target = Region(every_row + boxes.within(part[rest], target[rest]), (1, *target_shape[rest]))
        self.is_verbatim = shard[rest] == target[rest]
        self.slabs = list(self._slabs(shard, target, part, SLAB_BYTES // itemsize))
        self.size = sum(slab.stop - slab.start for slab in self.slabs) * itemsize

    def place(self, slab: Tensor, target_rows: Tensor) -> None:
        self._target.write(target_rows, self._source.read(slab.view(-1, *self._row_shape)))

    def _slabs(self, shard: Box, target: Box, part: Box, most: int) -> Iterator[_Slab]:
        dims = range(self._rows + 1)
        *outer, rows = [
            [(runs.count_below(shard[d], a), runs.count_below(target[d], a), b - a) for a, b in part[d]] for d in dims
        ]
        pairs = [[(a + i, b + i) for a, b, count in segments for i in range(count)] for segments in outer]
        row_size = math.prod(self._row_shape)
        for leading, (a, b, count) in itertools.product(itertools.product(*pairs), rows):
            source, destination = zip(*leading) if leading else ((), ())
            for skip in range(0, count, most // row_size):
                taken, start = min(most // row_size, count - skip), _flat((*source, a + skip), self._shape)
                index = (*destination, slice(b + skip, b + skip + taken))
                yield _Slab(start, start + taken * row_size, index, _flat((*destination, b + skip), self._target_shape))


def _flat(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    return sum(position * math.prod(shape[dim + 1 :]) for dim, position in enumerate(index))


@functools.lru_cache(4096)
def _route(shard: Box, target: Box, itemsize: int) -> _Route | None:
    part = boxes.overlap(shard, target)
    return None if part is None else _Route(shard, target, part, itemsize)


class _Read(NamedTuple):
    key: str
    dtype: torch.dtype
    route: _Route
    out: Tensor | None
    is_live: bool


class Reader:
    """Collects what a rank needs, then reads it in two passes, each file by file and front to back.

    The first pass checks every byte, and fills only tensors that the user does not hold yet. The second fills the
    live ones, so that damage is found before any of them changes.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reads: dict[FileRecord, list[_Read]] = {}
        self._files: dict[FileRecord, TensorFile] = {}
        self._staging: Tensor | None = None

    def add(self, name: str, stored: Stored, box: Box, out: Tensor | None, is_live: bool = False) -> None:
        """`out` is to get the elements `box` of a tensor. Without one, they are only checked."""
        for shard in stored.shards:
            if route := _route(shard.box, box, stored.dtype.itemsize):
                self._reads.setdefault(shard.file, []).append(
                    _Read(shard.key or name, stored.dtype, route, out, is_live)
                )

    @property
    def size(self) -> int:
        """The bytes that both passes go over."""
        return sum(read.route.size * (1 + read.is_live) for reads in self._reads.values() for read in reads)

    def check(self, advance: Callable[[int], None], until: contextlib.ExitStack[Any] | None = None) -> None:
        """Files stay open `until` that closes, since another job's save may delete them before the second pass."""
        for record, reads in self._reads.items():
            file = self._files[record] = TensorFile(self._folder, record)
            if until is not None and len(self._files) <= FILES_KEPT_OPEN:
                file.keep_open(until)
            for read in reads:
                if read.key not in file.entries or file.entries[read.key].size != read.route.shard_size:
                    raise CheckpointError(f"{file.path} lacks the shard of {read.key!r} that the manifest lists.")
            reads.sort(key=lambda read: file.entries[read.key].start)
            with file:
                for read in reads:
                    self._run(file, read, None if read.is_live else read.out, advance)

    def fill(self, advance: Callable[[int], None]) -> None:
        for record, reads in self._reads.items():
            with self._files[record] as file:
                for read in reads:
                    if read.is_live:
                        self._run(file, read, read.out, advance)

    def _run(self, file: TensorFile, read: _Read, out: Tensor | None, advance: Callable[[int], None]) -> None:
        route, itemsize = read.route, read.dtype.itemsize
        memory = memory_of(out) if out is not None and route.is_verbatim and _takes_bytes(out, read.dtype) else None
        for slab in route.slabs:
            start, size = slab.start * itemsize, (slab.stop - slab.start) * itemsize
            if memory is not None:
                at = slab.target_start * itemsize
                file.read(read.key, start, start + size, memory[at : at + size])
            elif out is None:
                file.read(read.key, start, start + size, None)
            else:
                staged = self._stage(size)
                file.read(read.key, start, start + size, memory_of(staged))
                route.place(staged.view(read.dtype), torch.atleast_1d(out)[slab.target_rows])
            advance(size)

    def _stage(self, size: int) -> Tensor:
        if self._staging is None:
            self._staging = torch.empty(SLAB_BYTES, dtype=torch.uint8, device="cpu")
        return self._staging[:size]


def read(folder: Path, name: str, stored: Stored, box: Box) -> Tensor:
    """The elements `box` of one tensor, on the host."""
    if stored.compute is not None:
        return Region(box, stored.shape).read(stored.compute()).contiguous()
    reader, tensor = Reader(folder), torch.empty(boxes.shape_of(box), dtype=stored.dtype, device="cpu")
    reader.add(name, stored, box, tensor)
    reader.check(lambda _: None)
    return tensor


def _takes_bytes(out: Tensor, dtype: torch.dtype) -> bool:
    return out.dtype == dtype and out.is_cpu and is_dense(out)


def check_sizes(folder: Path, records: list[FileRecord]) -> None:
    for record in records:
        size = size_of(folder / record.name)
        if record.size not in (None, size):
            fault = "truncated" if size < (record.size or 0) else "corrupt"
            raise CheckpointError(f"{folder / record.name} is {fault}: it has {size} bytes, and had {record.size}.")
