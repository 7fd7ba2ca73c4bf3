"""Batch and instance normalisation. The statistics are those of the whole batch, however it is sharded."""

from typing import Any

import torch
from torch import Tensor

from shardwise.rules.form import Call, Function, Misfit, Rule
from shardwise.rules.normalization import affine, standardized
from shardwise.rules.registry import rule
from shardwise.rules.tools.arguments import by_name
from shardwise.rules.tools.dtypes import wide
from shardwise.rules.tools.shapes import image_order, in_order
from shardwise.rules.tools.stages import layout_of, relayout

aten = torch.ops.aten


def _by_channel(call: Call, whole: list[int], updates: bool, order: list[int] | None = None) -> Rule:
    x = call.input
    dims = {x: x.labels(whole), **{other: [1] for other in call.operands[1:]}}
    running = [call.running_mean, call.running_var] if updates else []
    return Rule(dims, [dims[x]], mutates=running, order=order)


def _check_channels(call: Call) -> None:
    channels = call.input.shape[call.input.dim(1)]
    if any(other.shape != (channels,) for other in call.operands[1:]):
        raise Misfit


@rule("batch_norm")
def batch_norm(call: Call) -> Rule | Function:
    _check_channels(call)
    x = call.input
    dims = [0, *range(2, x.ndim)] if call.training else []
    if x.is_sharded(*dims) and x.numel:
        return by_name(call, lambda **arguments: in_order(_across_the_batch(**arguments), image_order(x)))
    return _by_channel(call, dims, call.training, image_order(x))


def _across_the_batch(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **running: Any) -> Tensor:
    x, dims = input.to(wide(input.dtype)), [0, *range(2, input.ndim)]
    variance, mean = torch.var_mean(x, dims, correction=0)
    _update(mean, variance, x.numel() // x.shape[1], **running)
    scale = affine((variance + eps).rsqrt(), weight, None)
    shift = affine(torch.zeros_like(mean), None, bias)
    mean, scale, shift = _reduced(torch.stack([mean, scale, shift]), x).view(3, -1, *[1] * (x.ndim - 2)).unbind()
    return torch.addcmul(shift, x - mean, scale).to(input.dtype)


def _reduced(coefficients: Tensor, x: Tensor) -> Tensor:
    """`coefficients`, sharded like the channels of `x`. They move as one, so one all-reduce sums their gradients."""
    own, other = layout_of(coefficients), layout_of(x)
    if own is None or other is None or own.mesh != other.mesh:
        return coefficients
    layout = own.without_pending().with_sharding(0, ()).with_sharding(1, other.shardings[1])
    return relayout(
        coefficients, layout._replace(reduced=tuple(sorted({*other.sharded_axes} - {*layout.sharded_axes})))
    )


def _update(mean: Tensor, variance: Tensor, count: int, momentum: float, **running: Any) -> None:
    """Moves the running statistics towards those of `count` elements."""
    unbiased = variance.detach() * count / (count - 1)
    with torch.no_grad():
        for average, current in ((running["running_mean"], mean.detach()), (running["running_var"], unbiased)):
            if average is not None:
                average.copy_(average * (1 - momentum) + current * momentum)


@rule("instance_norm")
def instance_norm(call: Call) -> Rule | Function:
    _check_channels(call)
    x = call.input
    dims = list(range(2, x.ndim)) if call.use_input_stats else []
    updates = call.use_input_stats and bool(call.running_mean or call.running_var)

    def across_ranks(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **running: Any) -> Tensor:
        result, mean, variance = standardized(input, dims, eps)
        if updates:
            averages = torch.stack([mean, variance]).detach().flatten(2).mean(1).unbind()
            _update(averages[0], averages[1], x.numel // (x.shape[0] * x.shape[1]), **running)
        return affine(result, weight, bias, x.ndim - 2).to(input.dtype).contiguous()

    if dims and x.numel and (x.is_sharded(*dims) or (updates and x.is_sharded(0))):
        return by_name(call, across_ranks)
    return _by_channel(call, [0, *dims] if updates else dims, updates)


@rule("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
@rule("_batch_norm_with_update", "_batch_norm_no_update")
def with_statistics(call: Call) -> Function:
    """The forms that also return what their backward needs."""
    name = call.op.name()
    training = call.arguments.get("training", "with_update" in name)

    def normalize(input: Tensor, weight: Any, bias: Any, momentum: float, eps: float, **running: Any) -> Any:
        averages = running.get("running_mean"), running.get("running_var")
        result = aten.batch_norm.default(input, weight, bias, *averages, training, momentum, eps, True)
        dtype = (input if weight is None else weight).dtype if input.is_cpu else wide(input.dtype)
        saved = [result.new_empty(0, dtype=dtype) for _ in range(2)]
        if training:
            x = input.detach().to(wide(input.dtype))
            variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
            saved = [mean.to(dtype), (variance + eps).rsqrt().to(dtype)]
        reserve = [result.new_empty(0, dtype=torch.uint8)] if "update" in name else []
        return result, *saved, *reserve

    return by_name(call, normalize)
