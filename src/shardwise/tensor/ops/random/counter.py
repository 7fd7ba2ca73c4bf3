"""Random values as a function of a key and an element's global position, so that a rank computes only its own.

The bits are SplitMix64's (Steele, Lea and Flood, 2014): the position steps a counter, which is then scrambled.
Each distribution makes an element from its 64 bits alone, mostly by the inverse of its cumulative function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise.rules.form import spelled_out
from shardwise.tensor.core.spec import Spec

Transform = Callable[[Tensor], Tensor]  # from 64 random bits to a value

_STEP, _MIX_1, _MIX_2 = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def transform_for(name: str, given: Mapping[str, Any], dtype: torch.dtype) -> Transform | None:
    """The counter-based form of the in-place operator `name` with the `given` arguments, if it has one."""
    match name:
        case "uniform_":
            return lambda bits: _between(bits, given["from"], given["to"], dtype.to_real())
        case "normal_":
            std = given["std"] / math.sqrt(2) if dtype.is_complex else given["std"]
            return lambda bits: _normal(bits, given["mean"], std, dtype)
        case "log_normal_":
            return lambda bits: _normal(bits, given["mean"], given["std"], dtype).exp_()
        case "bernoulli_":
            return lambda bits: _unit(bits) < given["p"]
        case "exponential_":
            return lambda bits: _unit(bits).log_().div_(-given["lambd"])
        case "geometric_":
            return lambda bits: _unit(bits).log_().div_(math.log1p(-given["p"])).ceil_()
        case "cauchy_":
            return lambda bits: _unit(bits).sub_(0.5).mul_(math.pi).tan_().mul_(given["sigma"]).add_(given["median"])
        case "random_" if given.get("to") is not None and (count := given["to"] - given.get("from", 0)) < 2**48:
            return lambda bits: _shifted(bits, 1).remainder_(count).add_(given.get("from", 0))
    return None


def shard(spec: Spec, transform: Transform, generator: torch.Generator | None) -> Tensor:
    """The local tensor of a random tensor of `spec`. Takes one key from the generator, whatever the size."""
    key = torch.empty((), dtype=torch.int64, device=spec.device).random_(-(2**63), None, generator=generator)
    local = torch.empty(spec.local_shape, dtype=spec.dtype, device=spec.device)
    if spec.mesh.coordinate is None or not local.numel():
        return local
    dims = list(zip(spec.shape, spec.layout.runs(spec.mesh.coordinate)))
    if local.is_complex():
        dims.append((2, ((0, 2),)))
    *outer, (width, held) = dims or [(1, ((0, 1),))]
    rows = key.new_zeros(1)
    for size, indices in outer:
        rows = (rows[:, None] * size + spelled_out(indices, spec.device)).flatten()
    rows, columns = rows.mul_(width).mul_(_STEP).add_(key), spelled_out(held, spec.device).mul_(_STEP)
    table = (torch.view_as_real(local) if local.is_complex() else local).view(len(rows), len(columns))
    batch = 1 << (15 if spec.device.type == "cpu" else 24)  # in the CPU's cache; or enough to fill an accelerator
    height = max(1, batch // len(columns))
    for some_rows, band in zip(rows.split(height), table.split(height)):
        for some_columns, block in zip(columns.split(batch), band.split(batch, 1)):
            block.copy_(transform(_scrambled(some_rows[:, None] + some_columns)))
    return local


def _shifted(bits: Tensor, count: int) -> Tensor:
    """Shifted right as an unsigned number."""
    return (bits >> count).bitwise_and_((1 << (64 - count)) - 1)


def _scrambled(counter: Tensor) -> Tensor:
    counter.bitwise_xor_(_shifted(counter, 30)).mul_(_MIX_1)
    counter.bitwise_xor_(_shifted(counter, 27)).mul_(_MIX_2)
    return counter.bitwise_xor_(_shifted(counter, 31))


def _unit(bits: Tensor) -> Tensor:
    """Uniform between 0 and 1, and never either."""
    return _shifted(bits, 11).bitwise_or_(1).double().mul_(2.0**-53)


def _between(bits: Tensor, low: float, high: float, dtype: torch.dtype) -> Tensor:
    values = _unit(bits).mul_(high - low).add_(low).to(dtype)
    return values.masked_fill_(values == high, low)  # rounding may reach the bound, which is excluded


def _normal(bits: Tensor, mean: float, std: float, dtype: torch.dtype) -> Tensor:
    """Box and Muller's transform, of the two halves of the bits."""
    real = torch.promote_types(dtype.to_real(), torch.float32)
    radius = _shifted(bits, 32).to(real).add_(0.5).mul_(2.0**-32).log_().mul_(-2).sqrt_()
    angle = bits.int().to(real).mul_(math.tau * 2.0**-32)
    return radius.mul_(angle.cos_()).mul_(std).add_(mean)
