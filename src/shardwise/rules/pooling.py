"""Pooling. Samples and channels pass through, and a sharded spatial dim stays sharded: see `halo`."""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.rules.convolution import for_each_dim, zeroed
from shardwise.rules.form import Call, Function, Misfit, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools import halo
from shardwise.rules.tools.arguments import with_arguments
from shardwise.rules.tools.constants import constant
from shardwise.rules.tools.dtypes import wide


def named(*patterns: str, dims: tuple[int, ...] = (1, 2, 3)) -> list[str]:
    return [pattern.format(count) for pattern in patterns for count in dims]


def spatial_dims(call: Call) -> int:
    """How many the operator's name says: 2 for `avg_pool2d`."""
    count = int(re.findall(r"(\d)d", call.op.name())[0])
    if call.operands[0].ndim - count not in (1, 2):
        raise Misfit
    return count


@rule(*named("adaptive_max_pool{}d", "max_unpool{}d", "fractional_max_pool{}d"))
def plane_by_plane(call: Call) -> Rule:
    """Each channel of each sample is treated alone. Further operands, such as indices, have the same planes."""
    x = call.operands[0]
    planes = x.labels()[: x.ndim - spatial_dims(call)]
    dims = dict.fromkeys(call.operands, planes)
    if samples := call.arguments.get("random_samples"):
        dims[samples] = [None] * (2 - len(planes)) + planes
    return Rule(dims, [planes], order=halo.order_of(call) if len(planes) == 2 else None)


@rule(*named("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d"))
def adaptive_average(call: Call) -> Rule | Function:
    x, spatial = call.self, spatial_dims(call)
    sizes, wanted = x.shape[-spatial:], for_each_dim(call.output_size, spatial)
    if halo.sharded_spatial_dim(x, spatial) is None or any(not new or old % new for old, new in zip(sizes, wanted)):
        return plane_by_plane(call)
    if set(wanted) == {1}:
        return lambda x, *args, **kwargs: x.mean(list(range(-spatial, 0)), True)
    pool = getattr(torch.ops.aten, f"avg_pool{spatial}d").default
    return lambda x, *args, **kwargs: pool(x, [old // new for old, new in zip(sizes, wanted)])


class _Slide(NamedTuple):
    """How the pooling window moves along one dim."""

    dim: int
    extent: int
    stride: int
    padding: int
    size: int  # of the result
    paddings: list[int]  # of all the spatial dims, once this one's is filled in


def _slide(call: Call) -> _Slide | None:
    """Along the first sharded spatial dim, if there is one and the window has no gaps."""
    x, spatial = call.self, spatial_dims(call)
    dim = halo.sharded_spatial_dim(x, spatial)
    if dim is None or not x.dtype.is_floating_point:
        return None
    at, paddings = dim - x.ndim + spatial, for_each_dim(call.padding, spatial)
    given = call.kernel_size, call.stride or call.kernel_size, call.arguments.get("dilation", 1), paddings
    extent, stride, dilation, padding = (for_each_dim(each, spatial)[at] for each in given)
    if dilation != 1 or stride < 1 or not 0 <= 2 * padding <= extent:
        return None
    size = (x.shape[dim] + 2 * padding - extent + (stride - 1) * call.ceil_mode) // stride + 1
    size -= call.ceil_mode and (size - 1) * stride >= x.shape[dim] + padding  # no window starts in the padding
    return _Slide(dim, extent, stride, padding, size, zeroed(paddings, at)) if size > 0 else None


@rule(*named("avg_pool{}d"))
def average(call: Call) -> Rule:
    x, slide = call.self, _slide(call)
    if slide is None:
        return plane_by_plane(call)
    dim, extent, stride, padding, size, paddings = slide
    windows = halo.sliding(x, dim, size, extent, stride, padding)
    pooled = halo.over_windows(call, dim, windows, size, with_arguments(call, padding=paddings))
    low, high = (-padding, x.shape[dim] + padding) if call.count_include_pad else (0, x.shape[dim])
    counted = [min(start + extent, high) - max(start, low) for start in range(-padding, windows.stop, stride)[:size]]
    if call.arguments.get("divisor_override") or set(counted) == {extent}:
        return pooled
    finish: Any = pooled.then

    def rescaled(*args: Any, **kwargs: Any) -> Tensor:
        """Windows at the border were divided by rows that do not count."""
        result = finish(*args, **kwargs)
        factors = constant([extent / count for count in counted], wide(x.dtype), result)
        return (result * factors.view(-1, *[1] * (x.ndim - dim - 1))).to(result.dtype)

    pooled.then = rescaled
    return pooled


@rule(*named("max_pool{}d", "max_pool{}d_with_indices"))
def maximum(call: Call) -> Rule:
    x, slide = call.self, _slide(call)
    if slide is None:
        return plane_by_plane(call)
    dim, extent, stride, padding, size, paddings = slide
    # A window that reaches past the edge holds the edge too, so copies of it change no maximum.
    windows = halo.sliding(x, dim, size, extent, stride, padding)._replace(repeats_edge=True)
    pooled = halo.over_windows(call, dim, windows, size, with_arguments(call, padding=paddings))
    if "indices" not in call.op.name():
        return pooled
    finish: Any = pooled.then
    inner, share = math.prod(x.shape[dim + 1 :]), windows.step // stride

    def with_global_indices(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        values, indices = finish(*args, **kwargs)
        starts = torch.arange(size, device=indices.device) // share * windows.step + windows.start
        rows = indices // inner % windows.length + starts.view(-1, *[1] * (x.ndim - dim - 1))
        outer = indices // (inner * windows.length)
        return values, (outer * x.shape[dim] + rows.clamp(0, x.shape[dim] - 1)) * inner + indices % inner

    pooled.then = with_global_indices
    return pooled
