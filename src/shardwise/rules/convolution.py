"""Convolutions: plain, grouped and transposed. A sharded spatial dim stays sharded: see `halo`."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from shardwise.rules.form import Call, Dim, Function, Misfit, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools import halo
from shardwise.rules.tools.arguments import by_name, with_arguments
from shardwise.rules.tools.dtypes import sums_exactly
from shardwise.rules.tools.shapes import image_order


def for_each_dim(values: int | Sequence[int], count: int) -> list[int]:
    """An argument that gives one value for all the spatial dims, or one for each."""
    values = [values] if isinstance(values, int) else list(values)
    if len(values) not in (1, count):
        raise Misfit
    return values * (count // len(values))


def zeroed(values: list[int], index: int) -> list[int]:
    return [0 if at == index else value for at, value in enumerate(values)]


@rule("convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def convolution(call: Call) -> Rule | Function:
    x, weight, groups = call.input, call.weight, call.groups
    transposed = call.arguments.get("transposed", "transpose" in call.op.name())
    spatial = weight.ndim - 2
    if spatial < 1 or x.ndim - spatial not in (1, 2) or groups < 1 or weight.shape[0] % groups:
        raise Misfit
    points = _pointwise_dims(call, spatial)
    if (dim := halo.sharded_spatial_dim(x, spatial, but=[dim for dim in points if dim is not None])) is not None:
        return _with_halo(call, dim, transposed) if x.ndim == weight.ndim else _as_a_batch(call)

    outer, inner = ("in", "out") if transposed else ("out", "in")
    sizes = {"group": groups, outer: weight.shape[0] // groups, inner: weight.shape[1]}
    if x.shape[-spatial - 1] != groups * sizes["in"]:
        raise Misfit

    def channels(label: str) -> Dim:
        return ("group", label) if groups > 1 else label

    def kernel(site: Site) -> Function | None:
        return with_arguments(call, groups=site.size("group")) if site.is_sharded("group") else None

    batch = ["batch"] * (x.ndim == weight.ndim)
    return Rule(
        {x: [*batch, channels("in"), *points], weight: [channels(outer), inner], call.bias: [channels("out")]},
        [[*batch, channels("out"), *points]],
        summed=["in"] if sums_exactly(x.dtype) else [],
        sizes=sizes,
        addends=[call.bias],
        order=image_order(x, weight) if batch else None,
        kernel=kernel,
    )


def _pointwise_dims(call: Call, spatial: int) -> list[Any]:
    """The labels of the spatial dims. One passes through if each row of the result needs only that row."""
    paddings = 0 if isinstance(call.padding, str) else call.padding
    given = call.weight.shape[2:], call.stride, paddings, call.arguments.get("output_padding", 0)
    along = zip(*(for_each_dim(each, spatial) for each in given))
    return [dim if each == (1, 1, 0, 0) else None for dim, each in enumerate(along, call.input.ndim - spatial)]


def _as_a_batch(call: Call) -> Function:
    return by_name(call, lambda input, **others: call.op(input.unsqueeze(0), **others).squeeze(0))


def _with_padding_in_numbers(call: Call) -> Function:
    spatial = call.weight.ndim - 2
    if call.padding != "valid" and (call.padding != "same" or set(for_each_dim(call.stride, spatial)) != {1}):
        raise Misfit
    reaches = zip(for_each_dim(call.dilation, spatial), call.weight.shape[2:])
    totals = [dilation * (size - 1) * (call.padding == "same") for dilation, size in reaches]
    odd = [width for total in reversed(totals) for width in (0, total % 2)]  # an odd row goes at the end

    def convolve(input: Tensor, padding: str, **others: Any) -> Tensor:
        padded = F.pad(input, odd) if any(odd) else input
        return call.op.overloadpacket.default(padded, padding=[total // 2 for total in totals], **others)

    return by_name(call, convolve)


def _with_halo(call: Call, dim: int, transposed: bool) -> Rule | Function:
    if isinstance(call.padding, str):
        return _with_padding_in_numbers(call)
    x, at, spatial = call.input, dim - 2, call.input.ndim - 2
    paddings = for_each_dim(call.padding, spatial)
    stride, dilation, padding = (for_each_dim(each, spatial)[at] for each in (call.stride, call.dilation, paddings))
    extent = dilation * (call.weight.shape[dim] - 1) + 1
    if stride < 1 or padding < 0 or extent < 1:
        raise Misfit
    if transposed:
        return _transposed_with_halo(call, dim, extent, stride, paddings)
    size = (x.shape[dim] + 2 * padding - extent) // stride + 1
    if size < 1:
        raise Misfit
    windows = halo.sliding(x, dim, size, extent, stride, padding)
    return halo.over_windows(call, dim, windows, size, with_arguments(call, padding=zeroed(paddings, at)))


def _transposed_with_halo(call: Call, dim: int, extent: int, stride: int, paddings: list[int]) -> Rule:
    """Input row `i` reaches the `extent` results from `i * stride - padding` on."""
    x, at = call.input, dim - 2
    padding, extras = paddings[at], for_each_dim(call.output_padding, x.ndim - 2)
    size = (x.shape[dim] - 1) * stride - 2 * padding + extent + extras[at]
    if size < 1 or not 0 <= extras[at] < max(stride, for_each_dim(call.dilation, x.ndim - 2)[at]):
        raise Misfit
    step = -(-size // (stride * halo.shard_count(x, dim)))
    share = step * stride
    start = min(-((extent - 1 - padding) // stride), padding // stride)
    skipped = padding - start * stride
    length = max((skipped + share - 1) // stride, -((extent - skipped - share) // stride)) + 1
    unpadded = with_arguments(call, padding=zeroed(paddings, at), output_padding=zeroed(extras, at))

    def compute(*args: Any, **kwargs: Any) -> Tensor:
        return unpadded(*args, **kwargs).narrow(dim, skipped, share)

    return halo.over_windows(call, dim, halo.Windows(start, step, length, x.shape[dim]), size, compute)
