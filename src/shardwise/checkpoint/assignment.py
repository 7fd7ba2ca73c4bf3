"""Which rank writes which shard of which tensor. Every rank works out the same answer.

A tensor's shards form a grid: each dim is split into parts, and a cell is one part of each dim. Any rank that holds
a cell may write it, so the one with the least to write so far does.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from shardwise.base import memory
from shardwise.base.text import dtype_name, name_ranks
from shardwise.checkpoint.coordinator import Coordinator
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format.values import parse_dtype
from shardwise.layout import runs
from shardwise.layout.layout import Shape
from shardwise.layout.runs import Runs
from shardwise.reshard.boxes import Box, all_boxes, numel
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import local_of, spec_of

SPLIT_BYTES = 4 << 20  # a larger cell is divided among its holders

Shardings = tuple[tuple[Runs, ...], ...]


class StoredGrid(NamedTuple):
    shape: Shape
    sharded: bool  # whether no rank holds the tensor whole
    shardings: Shardings
    writers: tuple[int, ...]  # of each cell


@dataclass
class Assignment:
    tensors: dict[str, tuple[str, int]] = field(default_factory=dict)  # a dtype, and an index into `grids`
    grids: dict[StoredGrid, int] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # this rank's tensors that differ from the first rank's
    mine: dict[str, tuple[str, tuple[int, int] | None]] = field(default_factory=dict)  # own name, and local rows


@dataclass(eq=False)
class _Grid:
    shape: Shape
    shardings: Shardings
    holders: list[list[int]]  # of each cell

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [numel(box) for box in itertools.product(*self.shardings)]


def describe(tensors: dict[str, Tensor], coordinator: Coordinator) -> dict[str, Any]:
    """What this rank has. Every rank calls it."""
    digests = _digests(tensors, coordinator)
    indices: dict[Spec | Shape, int] = {}
    described = {}
    for name, tensor in tensors.items():
        source = spec_of(tensor) if isinstance(tensor, DTensor) else tensor.shape
        described[name] = [dtype_name(tensor.dtype), indices.setdefault(source, len(indices)), digests.get(name)]
    return {
        "tensors": described,
        "grids": coordinator.attempt(lambda: [_describe_grid(key, coordinator.size) for key in indices]),
    }


def _digests(tensors: dict[str, Tensor], coordinator: Coordinator) -> dict[str, str]:
    """A hash of each tensor that other ranks may have with other values.

    Those are plain tensors, such as batch-norm statistics, and DTensors on a sub-mesh, such as a pipeline stage's.
    """
    if coordinator.size == 1:
        return {}
    plain = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, DTensor)}
    on_some = {n: t for n, t in tensors.items() if isinstance(t, DTensor) and t.device_mesh.size() < coordinator.size}
    own = plain | {name: local_of(on_some[name]) for name in sorted(on_some)}  # sorted, since a mirror communicates
    digests = coordinator.attempt(lambda: {name: memory.digest(tensor).hex() for name, tensor in own.items()})
    shards = coordinator.exchange({name: digests[name] for name in on_some})
    for name, tensor in on_some.items():
        joined = " ".join(shards[rank].get(name, "") for rank in tensor.device_mesh.grid.ranks)
        digests[name] = xxhash.xxh3_128_hexdigest(joined.encode())
    return digests


def _describe_grid(source: Spec | Shape, size: int) -> list[Any]:
    if not isinstance(source, Spec):
        shardings = [[runs.span(0, n)] if n else [] for n in source]
        return [list(source), shardings, [list(range(size))] if math.prod(source) else []]
    boxes = all_boxes(source.layout.lifted(source.mesh.root.grid, source.mesh.root_axes))
    holders: dict[Box, list[int]] = {}
    for rank, box in boxes.items():
        holders.setdefault(box, []).append(rank)
    shardings = [sorted({part for part in parts if part}) for parts in zip(*holders)]
    return [list(source.shape), shardings, [holders[box] for box in itertools.product(*shardings)]]


def assign(descriptions: list[tuple[list[int], Any]], coordinator: Coordinator) -> Assignment:
    """From each distinct description and the ranks that gave it."""
    grids = [[_parse_grid(grid, set(ranks)) for grid in described["grids"]] for ranks, described in descriptions]
    versions: dict[str, dict[tuple[Any, ...], list[tuple[list[int], _Grid]]]] = {}
    for (ranks, described), own in zip(descriptions, grids):
        for name, (dtype, index, digest) in described["tensors"].items():
            identity = (dtype, digest, own[index].shape, own[index].shardings)
            versions.setdefault(name, {}).setdefault(identity, []).append((ranks, own[index]))
    result, loads, pooled = Assignment(), [0] * coordinator.size, functools.cache(_pool)
    for name, forks in versions.items():
        if len(forks) > 1 and any(digest is None for _, digest, *_ in forks):
            raise _disagreement(name, forks)
        for position, ((dtype, *_), sources) in enumerate(forks.items()):
            stored_name = f"{name}@{sources[0][0][0]}" if position else name
            if position and any(coordinator.rank in ranks for ranks, _ in sources):
                result.renamed[name] = stored_name
            grid = pooled(*[grid for _, grid in sources])
            if not all(grid.holders):
                raise CheckpointError(f"Some ranks hold shards of {name!r} and left it out of their state. Add it.")
            shardings, writers, rows = _share_out(grid, parse_dtype(dtype).itemsize, loads)
            stored = StoredGrid(grid.shape, len(grid.holders) > 1, shardings, tuple(writers))
            result.tensors[stored_name] = (dtype, result.grids.setdefault(stored, len(result.grids)))
            if coordinator.rank in writers:
                result.mine[stored_name] = (name, rows and rows[writers.index(coordinator.rank)])
    return result


def _parse_grid(fields: Any, present: set[int]) -> _Grid:
    shape, shardings, holders = fields
    parsed = tuple(tuple(tuple(map(tuple, part)) for part in parts) for parts in shardings)
    return _Grid(tuple(shape), parsed, [[rank for rank in ranks if rank in present] for ranks in holders])


def _pool(*grids: _Grid) -> _Grid:
    holders = [sorted(itertools.chain(*cell)) for cell in zip(*(grid.holders for grid in grids))]
    return _Grid(grids[0].shape, grids[0].shardings, holders)


def _share_out(grid: _Grid, itemsize: int, loads: list[int]) -> tuple[Shardings, list[int], Any]:
    """The shardings to store, each cell's writer, and if cells were divided, the local rows that each writes."""
    ways = min(map(len, grid.holders), default=1)
    if ways > 1:
        ways = min(ways, max(grid.sizes) * itemsize * 2 // SPLIT_BYTES)
    if ways <= 1 or any(len(part) > 1 for part in grid.shardings[0]):
        writers = [min(ranks, key=loads.__getitem__) for ranks in grid.holders]
        for writer, size in zip(writers, grid.sizes):
            loads[writer] += size * itemsize
        return grid.shardings, writers, None
    parts, writers, rows = [], [], []
    across = len(grid.holders) // len(grid.shardings[0])
    idlest = [sorted(ranks, key=loads.__getitem__) for ranks in grid.holders]
    for row, ((start, stop),) in enumerate(grid.shardings[0]):
        step = -(-(stop - start) // ways)
        for turn, first in enumerate(range(start, stop, step)):
            count = min(step, stop - first)
            parts.append(runs.span(first, first + count))
            for cell in range(row * across, (row + 1) * across):
                writers.append(idlest[cell][turn])
                rows.append((first - start, count))
                loads[writers[-1]] += grid.sizes[cell] * itemsize * count // (stop - start)
    return (tuple(parts), *grid.shardings[1:]), writers, rows


def _disagreement(name: str, forks: dict[tuple[Any, ...], list[tuple[list[int], _Grid]]]) -> CheckpointError:
    views = [
        f"{name_ranks(sources[0][0])}: {'DTensor' if digest is None else 'plain or on a sub-mesh'}, "
        f"{dtype}{list(shape)}, in {' x '.join(str(len(parts)) for parts in shardings) or 1} shards"
        for (dtype, digest, shape, shardings), sources in forks.items()
    ]
    return CheckpointError(
        f"The ranks disagree about {name!r} ({'; '.join(views[:4])}). Give different tensors different keys."
    )
