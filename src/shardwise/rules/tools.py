"""Pieces that rules of several families share."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise.layout.cut import WHOLE
from shardwise.layout.layout import Layout, Shape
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


def sums_exactly(dtype: torch.dtype) -> bool:
    """Whether terms in `dtype` still add up after widening. Narrow integers wrap, and bools saturate."""
    return dtype.is_floating_point or dtype.is_complex or dtype == torch.int64


# The functions below serve decompositions, which compute on distributed and plain tensors alike.


def layout_of(x: Any) -> Layout | None:
    """The layout of a distributed tensor; None for a plain one."""
    return getattr(x, "_layout", None)


def relayout(x: Any, layout: Layout) -> Any:
    """The distributed tensor `x` in another layout on its mesh, as an operator would fetch it."""
    return x._relayout(layout)


def settled(x: Any) -> Any:
    """`x` with its pending reductions done."""
    layout = layout_of(x)
    return relayout(x, layout.settled()) if layout and layout.partial else x


def whole_along(x: Any, dims: Sequence[int]) -> Any:
    """`x` with `dims` gathered, and its other cuts kept."""
    layout = layout_of(x)
    if layout is None:
        return x
    gathered = [dim % x.ndim for dim in dims]
    kept = tuple(WHOLE if dim in gathered else cut for dim, cut in enumerate(layout.cuts))
    return relayout(x, Layout(layout.mesh, layout.shape, kept))
