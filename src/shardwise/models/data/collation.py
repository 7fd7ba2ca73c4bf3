"""Making one batch out of the rows that each rank has read, as the loader's `collate_fn` makes it in one process.

Most collators treat rows one by one and pad them to the longest. Then each rank collates its own, and only sizes
travel. We cannot know with what, or on which side, a collator pads. So a rank whose rows are too short borrows those of
the widest rank, collates both, and drops the borrowed ones:

    rank 0    a a        a a . .      rank 1    c c c c
              b          b . . .
              (c c c c)

Any other collator, such as one that packs sequences or draws random numbers, gets all rows on every rank.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.base import memory
from shardwise.base.containers import replace_tensors, tensors_in
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.text import name_ranks
from shardwise.layout.placements import Replicate, Shard
from shardwise.models.data.batches import BatchLayout
from shardwise.tensor.dtensor import DTensor


class Part(NamedTuple):
    """One rank's share of a batch."""

    fingerprint: int  # of the whole batch's indices
    total: int  # the whole batch's rows
    rows: list[Any]  # as the dataset gave them
    batch: Any = None  # those rows collated, if a worker has done that


class _Report(NamedTuple):
    fingerprint: int
    outline: str | None  # None without rows
    shapes: list[tuple[int, ...]]  # of each tensor, with 0 for the number of rows
    digest: bytes


class Collation:
    def __init__(self, collate: Callable[[list[Any]], Any], layout: BatchLayout) -> None:
        self._collate, self._layout = collate, layout
        grid = layout.mesh.grid
        self._parts = [grid.index(grid.coordinate(rank) or (), layout.axes) for rank in grid.ranks]  # by member
        self._is_rowwise = True
        self._tried: set[bool] = set()  # whether the batch on which it was tried needed padding

    def __call__(self, part: Part) -> Any:
        """The whole batch: DTensors cut by rows, or plain tensors that the model will cut."""
        if self._is_rowwise and part.rows and part.batch is None:
            part = part._replace(batch=self._quietly(part.rows))
        reports = self._reports(part)
        filled = [index for index, report in reports.items() if report.outline is not None]
        if not (self._is_rowwise and filled and len({reports[index].outline for index in filled}) == 1):
            return self._collate([row for rows in self._shared(part, reports.keys()) for row in rows])

        widest = self._widest({index: reports[index].shapes for index in filled})
        shapes = [tuple(map(max, zip(*each))) for each in zip(*(reports[index].shapes for index in filled))]
        short = [index for index, report in reports.items() if report.outline is None or report.shapes != shapes]
        padded = [index for index in short if index in filled]
        if bool(padded) not in self._tried:
            self._tried.add(bool(padded))
            first, *others = self._shared(part, {*widest, (padded or filled)[-1]})
            self._is_rowwise = self._treats_rows_alone(first, others[-1] if others else first)
            return self(part)
        batch = part.batch
        if short:
            borrowed = [row for rows in self._shared(part, widest) for row in rows]
            if self._parts[self._layout.mesh.everyone.index] in short:
                batch = self._quietly([*part.rows, *borrowed])
                batch = replace_tensors(lambda x: x.narrow(self._dim(x), 0, len(part.rows)).contiguous(), batch)
        return replace_tensors(lambda x: self._distributed(x, part.total), batch)

    def _dim(self, x: Tensor) -> int:
        return min(self._layout.dim, x.ndim - 1)

    def _quietly(self, rows: list[Any]) -> Any:
        """One process makes no such call, so it leaves the rows and the random generators as they were."""
        with generators_restored():
            return self._collate(copy.deepcopy(rows))

    def _reports(self, part: Part) -> dict[int, _Report]:
        """That of each part, in order. Ranks that hold the same part must agree on it."""
        tensors = tensors_in(part.batch) if self._is_rowwise else []
        shapes = [tuple(0 if dim == self._dim(x) else size for dim, size in enumerate(x.shape)) for x in tensors]
        digest = b"".join(memory.digest(x) for x in tensors if x.layout is torch.strided)
        mine = _Report(part.fingerprint, _outline(part.batch) if tensors else None, shapes, digest)
        group = self._layout.mesh.everyone
        found = list(map(pickle.loads, group.exchange(pickle.dumps(mine))))
        if others := [rank for rank, report in zip(group.ranks, found) if report.fingerprint != found[0].fingerprint]:
            raise ShardwiseValueError(
                f"The loader's sampler chose other rows on {name_ranks(others)} than on rank {group.ranks[0]}. Pass "
                "the loader that one process would use: no DistributedSampler, and the same seed on every rank."
            )
        reports: dict[int, _Report] = {}
        for rank, index, report in zip(group.ranks, self._parts, found):
            if reports.setdefault(index, report).digest != report.digest:
                raise ShardwiseValueError(
                    f"Ranks {group.ranks[self._parts.index(index)]} and {rank} compute on the same rows, and read "
                    "other values for them. Give every rank the same dataset, with no random generator of its own."
                )
        return dict(sorted(reports.items()))

    def _shared(self, part: Part, indices: Collection[int]) -> list[list[Any]]:
        """The rows of those parts, in order. The first rank that holds each sends it."""
        group, senders = self._layout.mesh.everyone, [self._parts.index(index) for index in sorted(indices)]
        messages = group.exchange(pickle.dumps(part.rows) if group.index in senders else b"")
        return [pickle.loads(messages[sender]) for sender in senders]

    @staticmethod
    def _widest(shapes: dict[int, list[tuple[int, ...]]]) -> set[int]:
        """Parts that between them reach the largest size in each dim of each tensor."""
        sizes = {index: [size for shape in own for size in shape] for index, own in shapes.items()}
        chosen = [max(sizes, key=lambda index: sum(sizes[index]))]
        for position in range(len(sizes[chosen[0]])):
            chosen.append(max((*chosen, *sizes), key=lambda index: sizes[index][position]))
        return set(chosen)

    def _treats_rows_alone(self, a: list[Any], b: list[Any]) -> bool:
        """Whether the rows of `a` and `b` come out the same, whatever their places and their number."""
        with generators_restored():
            before = _generator_states()
            x, y = self._collate(copy.deepcopy([*a, *b])), self._collate(copy.deepcopy([*b, *a]) + copy.deepcopy(a))
            draws = pickle.dumps(_generator_states()) != pickle.dumps(before)

        def is_rearranged(first: Tensor, second: Tensor) -> bool:
            if first.layout is not torch.strided or not first.ndim or first.shape[self._dim(first)] != len(a) + len(b):
                return False
            of_a, of_b = first.split([len(a), len(b)], self._dim(first))
            expected = torch.cat([of_b, of_a, of_a], self._dim(first))
            return expected.shape == second.shape and memory.digest(expected) == memory.digest(second)

        verdict = not draws and _outline(x) == _outline(y) and all(map(is_rearranged, tensors_in(x), tensors_in(y)))
        return all(self._layout.mesh.everyone.exchange(b"y" * verdict))

    def _distributed(self, shard: Tensor, total: int) -> DTensor:
        mesh, axes, _ = self._layout
        dim, shape = self._dim(shard), list(shard.shape)
        shape[dim] = total
        placements = [Shard(dim) if axis in axes else Replicate() for axis in range(mesh.ndim)]
        return DTensor.from_local(shard.contiguous(), mesh, placements, shape=shape)


def _outline(batch: Any) -> str:
    """All of a batch but the sizes and values of its tensors."""
    return repr(copy.deepcopy(batch, {id(x): (x.dtype, x.ndim) for x in tensors_in(batch)}))


def _generator_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Those of Python, NumPy and PyTorch on the host."""
    python, numpy, pytorch = _generator_states()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch.from_numpy(pytorch))
