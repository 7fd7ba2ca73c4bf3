"""`torch.optim.Muon` on sharded matrices. Momentum and the update work on shards, and `map_whole` orthogonalizes."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import torch_private
from shardwise.tensor.api.map_whole import run_calls
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import history


class _Options(NamedTuple):
    """Of a parameter group, as PyTorch passes them."""

    lr: Any
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    ns_steps: int
    eps: float
    adjust_lr_fn: str | None
    has_complex: bool


class _Matrix(NamedTuple):
    parameter: Tensor
    gradient: Tensor
    momentum: Tensor
    options: _Options


_waiting: contextvars.ContextVar[list[_Matrix] | None] = contextvars.ContextVar("waiting", default=None)


def step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, DTensor):
                return _step_as_one(original, optimizer, args, kwargs)
    return original(optimizer, *args, **kwargs)


def update(original: Callable[..., None], params: Any, grads: Any, muon_momentum_bufs: Any, **options: Any) -> None:
    """Of one parameter group. An option from a newer PyTorch leaves it to PyTorch's own code."""
    is_ours = any(isinstance(parameter, DTensor) for parameter in params) and set(options) == set(_Options._fields)
    if is_ours and not options["has_complex"] and all(gradient.ndim == 2 for gradient in grads):  # else it raises
        return _add_to_step(params, grads, muon_momentum_bufs, options)
    return original(params, grads, muon_momentum_bufs, **options)


@torch_private.breaks_the_graph
def _step_as_one(original: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
    """The groups only list their matrices, which are then updated together."""
    matrices: list[_Matrix] = []
    token = _waiting.set(matrices)
    try:
        loss = original(optimizer, *args, **kwargs)
    finally:
        _waiting.reset(token)
    _apply(matrices)
    return loss


@torch_private.breaks_the_graph
def _add_to_step(parameters: Any, gradients: Any, momenta: Any, options: dict[str, Any]) -> None:
    matrices = [_Matrix(*tensors, _Options(**options)) for tensors in zip(parameters, gradients, momenta)]
    waiting = _waiting.get()
    _apply(matrices) if waiting is None else waiting.extend(matrices)


@torch.no_grad()
def _apply(matrices: list[_Matrix]) -> None:
    directions = []
    for _, gradient, momentum, options in matrices:
        momentum.lerp_(gradient, 1 - options.momentum)
        direction = gradient.lerp(momentum, options.momentum) if options.nesterov else momentum
        directions.append(direction.bfloat16())  # the iteration's own first step, which halves the bytes sent
    is_state = [direction is matrix.momentum for direction, matrix in zip(directions, matrices)]
    calls = list(zip(directions, is_state, [matrix.options for matrix in matrices]))
    updates = run_calls(_orthogonalized, calls, _cost, may_hide_writes=False)
    for (parameter, _, _, options), orthogonal in zip(matrices, updates):
        if isinstance(orthogonal, DTensor):  # one rank has made it with its own options
            numbers = [float(x) for x in (*options.ns_coefficients, options.ns_steps, options.eps)]
            history.rewrite(orthogonal, history.mix(history.of(orthogonal), history.of_text(repr(numbers))))
        rate = options.lr.squeeze() if isinstance(options.lr, Tensor) else options.lr
        parameter.mul_(1 - rate * options.weight_decay)
        parameter.add_(orthogonal, alpha=-torch_private.muon_learning_rate(rate, options.adjust_lr_fn, parameter.shape))


def _orthogonalized(direction: Tensor, is_state: bool, options: _Options) -> Tensor:
    """PyTorch scales a bfloat16 argument in place. That write is worth sending back only if it is to the momentum."""
    given = direction if is_state else direction.clone()
    return torch_private.newton_schulz(given, options.ns_coefficients, options.ns_steps, options.eps)


def _cost(direction: Tensor, _: bool, options: _Options) -> float:
    short, long = sorted(direction.shape)
    return (options.ns_steps * short * (2 * long + short) + long) * short
