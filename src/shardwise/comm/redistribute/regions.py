"""Reading and writing boxes of a local tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.base.dispatch_state import without_modes
from shardwise.layout import runs
from shardwise.layout.layout import Shape
from shardwise.layout.runs import Runs
from shardwise.reshard.boxes import Box, shape_of


class Region:
    """A non-empty box within tensors of one shape. It is a view where each dim is one run, as nearly always."""

    def __init__(self, box: Box, outer: Shape) -> None:
        self.box = box
        self.shape = shape_of(box)
        self.is_view = max(map(len, box), default=1) == 1
        self.narrowings = [
            (dim, held[0][0], self.shape[dim])
            for dim, held in enumerate(box)
            if len(held) == 1 and self.shape[dim] != outer[dim]
        ]
        self._indices: dict[torch.device, tuple[Any, ...]] = {}

    def read(self, tensor: Tensor) -> Tensor:
        """The region's elements: a view if `is_view`, else a copy."""
        for narrowing in self.narrowings:
            tensor = tensor.narrow(*narrowing)
        return tensor if self.is_view else tensor[self._index_on(tensor.device)]

    def write(self, tensor: Tensor, values: Tensor) -> None:
        for narrowing in self.narrowings:
            tensor = tensor.narrow(*narrowing)
        if self.is_view:
            tensor.copy_(values)
        else:
            values = values.to(tensor.device, tensor.dtype)
            bits = _SIGNED.get(tensor.dtype, tensor.dtype)
            tensor.view(bits)[self._index_on(tensor.device)] = values.view(bits)

    def _index_on(self, device: torch.device) -> tuple[Any, ...]:
        """Kept, since the host waits for each copy to an accelerator."""
        if device not in self._indices:
            with torch.inference_mode(False):  # autograd may save them later
                self._indices[device] = without_modes(self._index, device)
        return self._indices[device]

    def _index(self, device: torch.device) -> tuple[Any, ...]:
        """Index tensors from the first dim of several runs to the last. Being adjacent, they keep the dims' order."""
        ragged = [dim for dim, held in enumerate(self.box) if len(held) > 1]
        dims = range(ragged[0], ragged[-1] + 1)
        lists = [_spelled_out(self.box[dim]) if dim in ragged else np.arange(self.shape[dim]) for dim in dims]
        return (*[slice(None)] * ragged[0], *[torch.from_numpy(index).to(device) for index in np.ix_(*lists)])


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}  # index_put lacks these


def _spelled_out(held: Runs) -> np.ndarray:
    starts, stops = np.array(held).T
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)


class Parts:
    """A region of one local tensor, or None, for each rank of a group."""

    def __init__(self, boxes: dict[int, Box], ranks: tuple[int, ...], outer: Shape) -> None:
        self.regions = [Region(boxes[rank], outer) if rank in boxes else None for rank in ranks]
        self._tiling = _tiling(self.regions, outer)
        self._distinct = {region.box: region for region in self.regions if region}  # replicas ask for the same box
        self._are_views = all(region.is_view for region in self._distinct.values())

    def read(self, tensor: Tensor, device: torch.device | None = None) -> Sequence[Tensor]:
        """Each rank's part, copied to `device` if one is given."""
        if self._tiling and device is None:
            return tensor.unsafe_split_with_sizes(*self._tiling)
        parts = {box: region.read(tensor).to(device) for box, region in self._distinct.items()}
        nothing = tensor.new_empty(0, device=device)
        return [parts[region.box] if region else nothing for region in self.regions]

    def buffers(self, tensor: Tensor, device: torch.device | None = None) -> Sequence[Tensor]:
        """Where to receive the parts of `tensor`, on `device` if one is given. They are views of it where possible."""
        if self._are_views and device is None:
            return self.read(tensor)
        return [tensor.new_empty(region.shape if region else 0, device=device) for region in self.regions]

    def land(self, buffers: Sequence[Tensor], tensor: Tensor, device: torch.device | None = None) -> Tensor:
        """Completes `tensor` once its `buffers` are filled."""
        if not (self._are_views and device is None):
            for region, buffer in zip(self.regions, buffers):
                if region:
                    region.write(tensor, buffer)
        return tensor


def _tiling(regions: list[Region | None], outer: Shape) -> tuple[list[int], int] | None:
    """The sizes and the dim with which one `split` makes all the regions, if it can."""
    dims = {dim for region in regions if region for dim, _, _ in region.narrowings}
    if len(dims) != 1 or not all(region.is_view for region in regions if region):
        return None
    (dim,) = dims
    sizes = [region.shape[dim] if region else 0 for region in regions]
    tiles = itertools.starmap(runs.span, itertools.pairwise([0, *itertools.accumulate(sizes)]))
    in_order = all(region.box[dim] == tile for region, tile in zip(regions, tiles) if region)
    return (sizes, dim) if in_order and sum(sizes) == outer[dim] else None
