"""Softmax and the normalisation layers."""

from typing import Any

import torch

from shardwise.rules.form import Call, Function, Rule
from shardwise.rules.registry import rule


def shifted(x: torch.Tensor, dim: int) -> torch.Tensor:
    """`x` less its maximum along `dim`, in at least float32. The shift changes no softmax, so it has no gradient."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x - x.detach().amax(dim, keepdim=True)


@rule("softmax", "log_softmax", "special_softmax", "special_log_softmax")
def softmax(call: Call) -> Rule | Function:
    x, dim = call.self, call.dim
    if not x.is_cut(dim) or not x.numel or not (call.dtype or x.dtype).is_floating_point:
        return Rule({x: x.labels([dim])}, [x.labels([dim])])
    dtype, logarithm = call.dtype or x.dtype, "log" in call.op.name()

    def across_ranks(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        scores = shifted(x.to(dtype), dim)
        weights = scores.exp()
        total = weights.sum(dim, keepdim=True)
        return (scores - total.log() if logarithm else weights / total).to(dtype)

    return across_ranks


@rule("layer_norm", "rms_norm")
def layer_norm(call: Call) -> Rule:
    batch = call.input.labels()[: call.input.ndim - len(call.normalized_shape)]
    return Rule({call.input: batch}, [batch])
