"""Softmax and the normalisation layers. Over a sharded dim only the statistics travel."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.layout import sharding as shardings
from shardwise.rules.form import Call, Dim, Function, Misfit, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools.arguments import by_name, with_arguments
from shardwise.rules.tools.dtypes import result_dtype, wide
from shardwise.rules.tools.shapes import broadcast, image_order, in_order


@rule("softmax", "log_softmax", "special_softmax", "special_log_softmax", "_softmax", "_log_softmax", "_safe_softmax")
def softmax(call: Call) -> Rule | Function:
    x, dim, op = call.self, call.dim, call.op
    dtype = torch.float32 if call.arguments.get("half_to_float") else call.arguments.get("dtype")
    if not x.is_sharded(dim) or not x.numel or not (dtype or x.dtype).is_floating_point:
        return Rule({x: x.labels([dim])}, [x.labels([dim])])
    logarithm, safe = "log" in op.name(), "safe" in op.name()

    def across_ranks(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = dtype or result_dtype(op, x)
        x = x.to(result).to(wide(result))
        peak = x.detach().amax(dim, keepdim=True)  # a shift changes no softmax, so it has no gradient
        scores = x - (peak.masked_fill(peak == -math.inf, 0) if safe else peak)
        weights = scores.exp()
        total = weights.sum(dim, keepdim=True)
        if safe:  # a row that is masked throughout gives zeros
            total = total.masked_fill(total == 0, 1)
        return (scores - total.log() if logarithm else weights / total).to(result).contiguous()

    return across_ranks


@rule("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(call: Call) -> Rule:
    dims = call.output.labels([call.dim])
    return Rule({call.grad_output: dims, call.output: dims}, [dims])


def standardized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `dims`, and its mean and variance, all in at least float32."""
    x = x.to(wide(x.dtype))
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt(), mean, variance


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """`x * weight + bias`, where `x` has `trailing` dims after those of the parameters."""
    if weight is not None:
        x = x * weight.view(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.view(*bias.shape, *[1] * trailing)


@rule("layer_norm", "native_layer_norm", "rms_norm")
def layer_norm(call: Call) -> Rule | Function:
    x, op, shape = call.input, call.op, tuple(call.normalized_shape)
    first = x.ndim - len(shape)
    if not shape or x.shape[first:] != shape or any(other.shape != shape for other in call.operands[1:]):
        raise Misfit
    dims, order = list(range(first, x.ndim)), image_order(x) if "rms" in op.name() else None
    if not x.is_sharded(*dims) or not x.numel or not x.dtype.is_floating_point:
        return Rule({x: x.labels(dims)}, [x.labels(dims)], order=order, takes_empty=True)

    def centred(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any) -> Any:
        result, mean, variance = standardized(input, dims, eps)
        result = affine(result, weight, bias).to(result_dtype(op, input)).contiguous()
        if "native" not in op.name():
            return result
        return result, *_statistics(mean.detach(), variance.detach(), eps, input, weight, mean.dtype)

    def scaled(input: Tensor, weight: Tensor | None, eps: float | None, **_: Any) -> Tensor:
        x = input.to(wide(input.dtype))
        power = x.square().mean(dims, True) + (torch.finfo(x.dtype).eps if eps is None else eps)
        return in_order(affine(x * power.rsqrt(), weight, None).to(result_dtype(op, input)), order)

    return by_name(call, scaled if "rms" in op.name() else centred)


def _statistics(
    mean: Tensor, variance: Tensor, eps: float, x: Tensor, weight: Tensor | None, on_accelerators: torch.dtype
) -> list[Tensor]:
    """The mean and the inverse deviation, in the dtype in which the native operators return them."""
    dtype = (x if weight is None else weight).dtype if x.is_cpu else on_accelerators
    return [part.to(dtype) for part in (mean, (variance + eps).rsqrt())]


@rule("group_norm", "native_group_norm")
def group_norm(call: Call) -> Rule | Function:
    x, op, native = call.input, call.op, "group" in call.arguments
    groups = call.group if native else call.num_groups
    channels = x.shape[x.dim(1)]
    if groups < 1 or channels % groups or any(other.shape != (channels,) for other in call.operands[1:]):
        raise Misfit
    sizes = {"group": groups, "within": channels // groups}

    def across_ranks(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any) -> Any:
        result, mean, variance = standardized(input.unflatten(1, (groups, -1)), list(range(2, x.ndim + 1)), eps)
        is_view = weight is None and bias is None  # a write to one would drop its hooks
        result = affine(result.flatten(1, 2), weight, bias, x.ndim - 2).to(result_dtype(op, input), copy=is_view)
        result = in_order(result, image_order(x))
        if not native:
            return result
        return result, *_statistics(mean.flatten(1), variance.flatten(1), eps, input, weight, input.dtype)

    def kernel(site: Site) -> Function | None:
        if native:
            count = site.size("group")
            return with_arguments(call, N=site.size("batch"), C=count * sizes["within"], group=count)
        return with_arguments(call, num_groups=site.size("group")) if site.is_sharded("group") else None

    parts = shardings.split(x.layout.shardings[1], [groups, channels // groups])
    if x.numel and (x.is_sharded(*range(2, x.ndim)) or (parts and parts[1]) or (x.is_sharded(1) and groups == 1)):
        return by_name(call, across_ranks)
    channel: Dim = ("group", "within")
    dims = {x: ["batch", channel], call.weight: [channel], call.bias: [channel]}
    # A second entry also keeps the solver from sharding within a group.
    return Rule(dims, [["batch", channel], ["batch", "group"]], sizes=sizes, kernel=kernel, order=image_order(x))


@rule("_weight_norm")
def weight_norm(call: Call) -> Function | None:
    v = call.v
    dims = [dim for dim in range(v.ndim) if call.dim == -1 or dim != v.dim(call.dim)]
    if not dims:
        return None
    broadcast([v.shape, call.g.shape])
    # PyTorch has one kernel for these cases, which autocast leaves alone. For the others it takes a norm, as here.
    is_fused = call.dim in (0, v.ndim - 1) and torch.float16 not in (v.dtype, call.g.dtype)
    dtype = v.dtype if is_fused else None
    return lambda v, g, *args, **kwargs: v * (g / torch.linalg.vector_norm(v, 2, dims, True, dtype=dtype))


@rule("renorm")
def renorm(call: Call) -> Rule:
    x, kept = call.self, call.self.dim(call.dim)
    dims = x.labels([dim for dim in range(x.ndim) if dim != kept])
    return Rule({x: dims}, [dims])
