"""Broadcasting, and the order of a result's dims in memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise.layout.layout import Shape
from shardwise.rules.form import Dim, Misfit, Operand


def broadcast(shapes: Sequence[Shape]) -> tuple[list[list[Dim]], list[Dim]]:
    """Labels for shapes that broadcast together, and for their result: dims are numbered as in the result.

    A dim of size 1 that is stretched gets no label, since every rank needs its one element.
    """
    ndim = max(map(len, shapes))
    sizes = [1] * ndim
    for shape in shapes:
        for dim, size in enumerate(shape, ndim - len(shape)):
            if size != 1:
                if sizes[dim] not in (1, size):
                    raise Misfit
                sizes[dim] = size
    labels: list[list[Dim]] = [
        [dim if size == sizes[dim] else None for dim, size in enumerate(shape, ndim - len(shape))] for shape in shapes
    ]
    return labels, list(range(ndim))


def memory_order(operands: Sequence[Operand], ndim: int, memory_format: Any = None) -> list[int] | None:
    """The dims of an elementwise result, outermost first: the first operand that orders two dims decides."""
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return [0, *range(2, ndim), 1]
    if memory_format == torch.contiguous_format or ndim < 2:
        return None
    spread = [
        [0] * (ndim - x.ndim) + [stride if size != 1 else 0 for size, stride in zip(x.shape, x.strides)]
        for x in operands
    ]
    inner_first = list(reversed(range(ndim)))
    for start in range(1, ndim):
        moving = start
        for other in reversed(range(start)):
            a, b = inner_first[other], inner_first[moving]
            verdict = next((s[a] - s[b] for s in spread if s[a] and s[b] and s[a] != s[b]), 0)
            if verdict < 0:
                break
            if verdict > 0:
                inner_first[other], inner_first[moving], moving = b, a, other
    return inner_first[::-1]


def probed_order(operands: Sequence[Operand], function: Callable[..., torch.Tensor]) -> list[int] | None:
    """The order of PyTorch's own result, seen on tiny CPU tensors. For operators that take any sizes, and zeros."""
    try:
        result = function(*map(_miniature, operands))
    except (RuntimeError, IndexError):  # the real call will say why
        return None
    if result.is_contiguous():
        return None
    return sorted(range(result.ndim), key=lambda dim: (-result.stride()[dim], result.shape[dim] == 1))


def _miniature(x: Operand) -> torch.Tensor:
    """Zeros with at most two elements along each dim, and strides that compare as those of `x` do."""
    shape, strides, step = [min(size, 2) for size in x.shape], [0] * x.ndim, 1
    for dim in sorted(filter(x.strides.__getitem__, range(x.ndim)), key=lambda dim: (x.strides[dim], x.shape[dim])):
        strides[dim], step = step, step * (shape[dim] or 1)
    dtype = torch.float32 if x.dtype.is_floating_point else x.dtype
    return torch.zeros(step, dtype=dtype, device="cpu").as_strided(shape, strides)


def is_permuted(*operands: Operand) -> bool:
    """Whether any has its dims in another order than their own."""
    steps = [[stride for size, stride in zip(x.shape, x.strides) if size > 1 and stride] for x in operands]
    return any(each != sorted(each, reverse=True) for each in steps)


def image_order(*operands: Operand) -> list[int] | None:
    """The order of an image operator's result: channels last if they are so in any of `operands`."""
    for x in operands:
        if x.ndim in (4, 5) and x.shape[1] > 1 and x.strides[1] == 1 and x.strides[-1] > 1 and has_channels_last(x):
            return [0, *range(2, x.ndim), 1]
    return None


def has_channels_last(x: Operand) -> bool:
    pairs = itertools.pairwise([0, *range(2, x.ndim), 1])
    return all(x.strides[outer] >= x.strides[inner] * x.shape[inner] for outer, inner in pairs)


def kept_order(*operands: Operand, only_on_cpu: bool = False) -> list[int] | None:
    """The order of a copy that keeps channels last, if all `operands` have them so. Dropout's mask depends on it."""
    if all(image_order(x) and x.numel and (x.device.type == "cpu" or not only_on_cpu) for x in operands):
        return image_order(*operands)
    return None


def in_order(result: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """`result` with its channels last if there is an `order`, else contiguous: a caller's `view` depends on that.

    It must not be a view, since a write to one would drop its hooks.
    """
    if order and result.ndim == 3:
        return result if result.mT.is_contiguous() else result.mT.contiguous().mT.clone()
    last = torch.channels_last if result.ndim == 4 else torch.channels_last_3d
    return result.contiguous(memory_format=last if order else torch.contiguous_format)
