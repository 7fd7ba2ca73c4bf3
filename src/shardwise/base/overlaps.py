"""Tensors that share memory, such as tied weights in a state dict, and whether values for all of them fit together."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_WIDEST = 16  # bytes of a complex128
_EFFORT = 10_000  # steps of NumPy's search for a common byte. Beyond them, it answers that there is one.


class Extent(NamedTuple):
    """Where a tensor's elements lie, in bytes from any origin that all of a comparison have."""

    start: int
    stop: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(tensor: Tensor, start: int) -> Extent:
        strides = tuple([stride * tensor.itemsize for stride in tensor.stride()])
        last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides))
        return Extent(start, last + tensor.itemsize, tuple(tensor.shape), strides, tensor.itemsize)

    def meets(self, other: Extent) -> bool:
        """Whether they have a byte in common. Interleaved ones, such as a matrix's columns, have not."""
        if self.stop <= other.start or other.stop <= self.start or 0 in self.shape + other.shape:
            return False
        return np.may_share_memory(self._array(), other._array(), _EFFORT)  # type: ignore[arg-type]

    def _array(self) -> np.ndarray:
        """It is never read, so any address serves but 0."""
        interface = {"version": 3, "typestr": f"|V{self.itemsize}", "data": (self.start + _WIDEST, True)}
        interface |= {"shape": self.shape, "strides": self.strides}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def overlapping(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions of those that may share an element with another, in groups."""
    spans = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if tensor.numel() and not tensor.is_meta:
            spans[tensor.untyped_storage()].append((*span_of(tensor), position))
    groups: list[list[int]] = []
    for in_one_storage in spans.values():
        reach = 0
        for start, stop, position in sorted(in_one_storage):
            if start >= reach:
                groups.append([])
            groups[-1].append(position)
            reach = max(reach, stop)
    return [sorted(group) for group in groups if len(group) > 1]


def can_hold(targets: Sequence[Tensor], values: Sequence[Tensor]) -> bool:
    """Whether each of one group would have its value, once all were written. Tries that in other memory."""
    starts, stops = zip(*map(span_of, targets))
    first = min(starts) // _WIDEST * _WIDEST
    memory = targets[0].new_empty(-((first - max(stops)) // _WIDEST) * _WIDEST, dtype=torch.uint8)
    twins = [
        memory.view(x.dtype).as_strided(x.shape, x.stride(), (start - first) // x.itemsize)
        for x, start in zip(targets, starts)
    ]
    for twin, value in zip(twins, values):
        twin.copy_(value)
    return all(same_bits(twin, value) for twin, value in zip(twins[:-1], values))


def same_bits(tensor: Tensor, value: Tensor) -> bool:
    """Whether `value`, in the dtype of `tensor`, equals it. A NaN equals itself."""
    return torch.equal(bytes_of(tensor), bytes_of(value.to(tensor)))


def bytes_of(tensor: Tensor) -> Tensor:
    """A copy of its elements, in order."""
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def span_of(tensor: Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize
