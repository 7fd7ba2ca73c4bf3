"""Pieces of rules that work in two stages: a kernel on each rank's piece, then a finish on the distributed results."""

from typing import Any

import torch

from shardwise.base import torch_private
from shardwise.layout import cut as cuts
from shardwise.layout.cut import Cut
from shardwise.rules.form import Call, Derived, Dim, Function, Operand


def at_most(count: int, cut: Cut) -> Cut:
    """The cut of a dim to which each rank gives `count` of the elements that it holds under `cut`, or all of them."""
    factor = cuts.as_one_factor(cut)
    sizes = [min(count, sum(stop - start for start, stop in piece)) for piece in factor.pieces]
    return cuts.from_sizes(sizes, factor.axes)


def summaries(x: Operand, dims: list[int], count: int = 1) -> list[Dim]:
    """The labels of a result that has `count` elements from each rank along `dims`."""
    return [Derived(dim, lambda cut: at_most(count, cut)) if dim in dims else dim for dim in range(x.ndim)]


def by_name(call: Call, function: Function) -> Function:
    """A function of the operator's arguments that hands them all to `function` by name, defaults included."""
    known = call.arguments
    return lambda *args, **kwargs: function(**{**known, **dict(zip(known, args)), **kwargs})


def with_arguments(call: Call, **changes: Any) -> Function:
    """The operator with some of its arguments replaced."""
    op, known = call.op, call.arguments
    positional = [argument.name for argument in torch_private.schema(op).arguments if not argument.kwarg_only]

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = {**known, **dict(zip(known, args)), **kwargs, **changes}
        return op(*[arguments.pop(name) for name in positional], **arguments)  # dispatch is quickest by position

    return run


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch's kernels accumulate."""
    return torch.promote_types(dtype, torch.float32)


def result_dtype(op: Any, x: torch.Tensor) -> torch.dtype:
    """The dtype of `x`, or float32 where autocast is on and would run `op` in full precision."""
    key = is_autocast(x) and getattr(torch_private.DispatchKey, f"Autocast{x.device.type.upper()}", None)
    return torch.float32 if key and torch_private.has_kernel(op.name(), key) else x.dtype


def is_autocast(x: torch.Tensor) -> bool:
    """Whether autocast is on and applies to `x`."""
    eligible = x.is_floating_point() and x.dtype != torch.float64 and not x.is_meta
    return eligible and torch.is_autocast_enabled(x.device.type)


def product_dtype(x: torch.Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes `x`."""
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype


def image_order(*operands: Operand) -> list[int] | None:
    """The order of an image operator's result: channels last if they are so in any of `operands`."""
    for x in operands:
        if x.ndim in (4, 5) and x.shape[1] > 1 and x.strides[1] == 1 and x.strides[-1] > 1:
            return [0, *range(2, x.ndim), 1]
    return None


def in_order(result: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """`result` with the strides of an `image_order`: a caller's `view` depends on them."""
    return result.permute(order).contiguous().movedim(-1, 1) if order else result.contiguous()
