"""The dtypes in which PyTorch's kernels compute, which a rule's own kernel must match."""

from typing import Any

import torch

from shardwise.base import torch_private

aten = torch.ops.aten

# These only pass their operand on to another operator, so autocast's policy for that one holds for them too.
_PASSES_ON_TO = {
    aten.cross_entropy_loss.default: aten.nll_loss.default,
    aten.nll_loss_nd.default: aten.nll_loss.default,
    aten.special_softmax.default: aten.softmax.int,
    aten.special_log_softmax.default: aten.log_softmax.int,
    aten.special_logsumexp.default: aten.logsumexp.default,
}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch's kernels accumulate."""
    return torch.promote_types(dtype, torch.float32)


def result_dtype(op: Any, x: torch.Tensor) -> torch.dtype:
    """The dtype of `x`, or float32 where autocast is on and would run `op` in full precision."""
    operators = (op, _PASSES_ON_TO.get(op, op)) if is_autocast(x) else ()
    return torch.float32 if any(torch_private.autocast_kernel(each, x.device.type) for each in operators) else x.dtype


def is_autocast(x: torch.Tensor) -> bool:
    """Whether autocast is on and applies to `x`."""
    eligible = x.is_floating_point() and x.dtype != torch.float64 and not x.is_meta
    return eligible and torch.is_autocast_enabled(x.device.type)


def product_dtype(x: torch.Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes `x`."""
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype


def sums_exactly(dtype: torch.dtype) -> bool:
    """Whether terms in `dtype` still add up after widening. Narrow integers wrap, and bools saturate."""
    return dtype.is_floating_point or dtype.is_complex or dtype == torch.int64
