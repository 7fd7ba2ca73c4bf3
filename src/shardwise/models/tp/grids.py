"""Grids: integer tensors that broadcast to the tensor whose elements they label. Dims count from the end."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def varying(grid: Tensor) -> tuple[int, ...]:
    return tuple(dim for dim in range(-grid.ndim, 0) if grid.shape[dim] > 1)


def fits(grid: Tensor, shape: Sequence[int]) -> bool:
    return grid.ndim <= len(shape) and all(grid.shape[dim] == shape[dim] for dim in varying(grid))


def aligned(grid: Tensor, ndim: int) -> Tensor:
    return grid[(None,) * (ndim - grid.ndim)]


def compact(grid: Tensor) -> Tensor:
    """Size 1 in each dim along which the labels do not change, and no leading dim of size 1."""
    for dim in varying(grid):
        first = grid.narrow(dim, 0, 1)
        if grid.stride(dim) == 0 or torch.equal(grid, first.expand_as(grid)):
            grid = first
    return grid.reshape(grid.shape[min(varying(grid), default=-1) :])


def concatenated(parts: Sequence[Tensor], sizes: Sequence[int], dim: int, ndim: int) -> Tensor:
    """A part that is the same for all heads gets the label 0, or it would tie the heads together."""
    parts = [aligned(part, ndim) for part in parts]
    shape = [max(part.shape[other] for part in parts) for other in range(ndim)]
    expanded = []
    for part, size in zip(parts, sizes):
        shape[dim] = size
        is_shared = any(part.shape[other] != shape[other] for other in range(-ndim, 0) if other != dim)
        expanded.append((torch.zeros_like(part) if is_shared else part).expand(shape))
    return compact(torch.cat(expanded, dim))
