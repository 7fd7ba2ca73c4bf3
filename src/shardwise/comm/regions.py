"""Reading and writing a box of a local tensor."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.layout.layout import Shape
from shardwise.layout.runs import Runs
from shardwise.plan.boxes import Box, shape_of


class Region:
    """A non-empty box within tensors of one shape. It is a view where each dim is one run, as nearly always."""

    def __init__(self, box: Box, outer: Shape) -> None:
        self.box = box
        self.shape = shape_of(box)
        self.is_view = all(len(runs) == 1 for runs in box)
        self._narrowings = [
            (dim, runs[0][0], self.shape[dim])
            for dim, runs in enumerate(box)
            if len(runs) == 1 and self.shape[dim] != outer[dim]
        ]

    def read(self, tensor: Tensor) -> Tensor:
        """The region's elements: a view if `is_view`, else a copy."""
        for narrowing in self._narrowings:
            tensor = tensor.narrow(*narrowing)
        return tensor if self.is_view else tensor[self._index]

    def write(self, tensor: Tensor, values: Tensor) -> None:
        for narrowing in self._narrowings:
            tensor = tensor.narrow(*narrowing)
        if self.is_view:
            tensor.copy_(values)
        else:
            tensor[self._index] = values.to(tensor.device, tensor.dtype)

    @functools.cached_property
    def _index(self) -> tuple[Any, ...]:
        """Index tensors from the first dim of several runs to the last. Being adjacent, they keep the dims' order."""
        ragged = [dim for dim, runs in enumerate(self.box) if len(runs) > 1]
        dims = range(ragged[0], ragged[-1] + 1)
        lists = [_spelled_out(self.box[dim]) if dim in ragged else np.arange(self.shape[dim]) for dim in dims]
        return (*[slice(None)] * ragged[0], *map(torch.from_numpy, np.ix_(*lists)))


def _spelled_out(runs: Runs) -> np.ndarray:
    starts, stops = np.array(runs).T
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)
