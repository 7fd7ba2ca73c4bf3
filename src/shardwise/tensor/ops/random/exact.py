"""One rank's shard of what a single process would draw: every rank draws it all, and keeps its part."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.comm.redistribute.regions import Region
from shardwise.layout import runs
from shardwise.tensor.core.spec import Spec

Draw = Callable[[Tensor], Tensor]  # takes an uninitialised tensor, and returns random values in its shape

# On the CPU these take numbers from the generator element by element, so several calls equal one. Others seed a
# second generator at each call, and an accelerator's kernels deal numbers to threads by the size of the tensor.
SEQUENTIAL = {"uniform_", "normal_", "random_", "cauchy_", "log_normal_", "geometric_"}
_BLOCK = 16  # `normal_` transforms this many numbers together, and redraws the last block if it is incomplete
_BATCH = 1 << 18  # elements
_HINT_AFTER = 1 << 27  # elements drawn for other ranks: about a second
_discarded = 0


class RandomCostWarning(UserWarning):
    """The ranks spend much time on random numbers that they do not keep."""


def shard(spec: Spec, draw: Draw, sequential: bool) -> Tensor:
    """The local tensor of `draw` on a single-device tensor of `spec`."""
    _count_discarded(spec)
    if sequential and spec.device.type == "cpu" and spec.shape.numel() > _BATCH and spec.meta.is_contiguous():
        return _in_batches(spec, draw)
    # Kernels fill a tensor in the order of its memory, so the copy has the global strides.
    whole = draw(torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device))
    region = _region(spec)
    return region.read(whole) if region else whole.new_empty(spec.local_shape)


@functools.lru_cache(1024)
def _region(spec: Spec) -> Region | None:
    coordinate = spec.mesh.coordinate
    return (
        Region(spec.layout.runs(coordinate), spec.layout.shape)
        if coordinate is not None and all(spec.local_shape)
        else None
    )


def _in_batches(spec: Spec, draw: Draw) -> Tensor:
    """Treats the leading dims as one, of rows so short that a batch holds whole blocks of them."""
    shape, region = spec.layout.shape, _region(spec)
    lead = next(dim for dim in range(1, spec.ndim + 1) if math.prod(shape[dim:]) * _BLOCK <= _BATCH)
    rows, row_shape = math.prod(shape[:lead]), shape[lead:]
    step = _BATCH // math.prod(row_shape) // _BLOCK * _BLOCK
    bounds = [*range(0, rows - _BLOCK + 1, step), rows]  # the last batch is at least one block
    buffer = torch.empty((step + _BLOCK, *row_shape), dtype=spec.dtype, device=spec.device)
    local = buffer.new_empty(spec.local_shape)
    held = runs.span(0, 1) if region else ()
    for dim in range(lead if region else 0):
        held = runs.product(held, region.box[dim], shape[dim])  # type: ignore[union-attr]
    filled = 0
    for start, stop in itertools.pairwise(bounds):
        batch = draw(buffer[: stop - start])
        mine = tuple([(a - start, b - start) for a, b in runs.intersect(held, runs.span(start, stop))])
        if region and mine:
            values = Region((mine, *region.box[lead:]), batch.shape).read(batch)
            local.flatten(0, lead - 1)[filled : filled + len(values)] = values
            filled += len(values)
    return local


def _count_discarded(spec: Spec) -> None:
    global _discarded
    before, _discarded = _discarded, _discarded + spec.shape.numel() - math.prod(spec.local_shape)
    if before < _HINT_AFTER <= _discarded and spec.mesh.rank == spec.mesh.root.grid.ranks[0]:
        warnings.warn(
            f"To match one process bit for bit, this rank has drawn {_discarded:,} random numbers that belong to other "
            "ranks. With shardwise.set_random_mode('counter') or 'shard' each rank computes only its own, and the "
            "values are not those of plain PyTorch. Those of 'counter' are the same on any mesh.",
            RandomCostWarning,
            stacklevel=1,
        )
