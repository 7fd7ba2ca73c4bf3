"""Passing any number of tensors, of any size and strides, through a buffer of a fixed size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 64  # a cache line, and a multiple of every element's size


def aligned_length(length: int, dtype: torch.dtype) -> int:
    """`length` elements, rounded up so that rows of them stay aligned. NCCL's fast path needs 16 bytes."""
    step = ALIGNMENT // dtype.itemsize
    return -(-length // step) * step


class Span(NamedTuple):
    """Up to `length` bytes of tensor number `item`, from `start` on, which lie at `offset` in the buffer."""

    item: int
    start: int
    length: int
    offset: int


def rounds(tensors: Sequence[Sequence[Tensor]], capacity: int) -> list[list[Span]]:
    """The fillings of the buffer; at least one. Each item gets room for the longest of its members' tensors."""
    fillings: list[list[Span]] = [[]]
    offset = 0
    for item, members in enumerate(tensors):
        start, end = 0, -(-max([tensor.nbytes for tensor in members]) // ALIGNMENT) * ALIGNMENT
        while start < end:
            if offset == capacity:
                fillings.append([])
                offset = 0
            length = min(end - start, capacity - offset)
            fillings[-1].append(Span(item, start, length, offset))
            start, offset = start + length, offset + length
    return fillings


def blocks(tensor: Tensor, start: int, length: int) -> list[Tensor]:
    """A few views that hold the tensor's bytes from `start` on, `length` at most, in row-major order."""
    size, itemsize = tensor.nbytes, tensor.itemsize
    if start >= size:
        return []
    if start == 0 and length >= size:
        return [tensor]
    return list(_blocks(tensor, start // itemsize, min(start + length, size) // itemsize))


def _blocks(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """The elements `start` to `stop`: the end of a row, whole rows, and the beginning of a row."""
    row = tensor.numel() // len(tensor)
    first, last = -(-start // row), stop // row  # the rows that are wanted whole
    if first > last:
        yield from _blocks(tensor[last], start % row, stop % row)
        return
    if start % row:
        yield from _blocks(tensor[first - 1], start % row, row)
    if first < last:
        yield tensor[first:last]
    if stop % row:
        yield from _blocks(tensor[last], 0, stop % row)
