"""Trying a registered stack on random weights. That catches some false promises, and proves none true."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor, nn

from shardwise.base.module_copies import copy_without_weights
from shardwise.models.data import generators
from shardwise.models.ep.expert_stacks import with_experts
from shardwise.models.rollback import rolled_back

_TOKENS = 64
_MANY_TOKENS = 2**14  # for a capacity
_MOST_WORK = 2**28  # tokens times an expert's elements. So a wide stack is also tried with widths of about:
_NARROW = 4


def contradiction(module: nn.Module) -> str | None:
    """What shows that the stack cannot run in parts. None also if it does not run here at all, as on a GPU kernel."""
    widths = {size: size for parameter in module.parameters() for size in parameter.shape[1:]}
    found, common = _try(module, widths), math.gcd(*widths)
    if found or _crowd(module) == _MANY_TOKENS or common <= _NARROW:
        return found
    return _try(module, {size: size // common * _NARROW for size in widths})


def _crowd(stack: nn.Module) -> int:
    elements = sum(math.prod(parameter.shape[1:]) for parameter in stack.parameters())
    return min(_MANY_TOKENS, max(_TOKENS, _MOST_WORK // max(1, elements)))


def _try(module: nn.Module, widths: dict[int, int]) -> str | None:
    """`widths` has the size to try in place of each of the stack's own."""
    total = len(next(module.parameters()))

    def weights_for(x: Tensor) -> Tensor:
        shape = [*x.shape[:1], *(widths.get(size, size) for size in x.shape[1:])]
        return torch.randn(shape) / shape[-1] ** 0.5

    with rolled_back(module), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        twin = copy_without_weights(module, weights_for, deep=True)
        sizes = {name: x for name, x in vars(twin).items() if type(x) is int and x in widths and x != total}
        vars(twin).update({name: widths[x] for name, x in sizes.items()})  # such as `hidden_size`
        each = torch.arange(max(_TOKENS, total))
        routings = (
            torch.tensor([0, total - 1]).repeat(_TOKENS, 1),
            torch.stack([each, each + 1], 1) % total,  # a rank renumbers its experts, so each must be like the first
            torch.full((_crowd(twin), 1), total - 1),  # this exceeds a capacity that is any share of the tokens
        )
        for is_training, choices in itertools.product((True, False), routings):
            if found := _try_routing(twin.train(is_training), choices, list(widths.values())):
                return found
    return None


def _try_routing(stack: nn.Module, choices: Tensor, widths: list[int]) -> str | None:
    weights, before = torch.rand(choices.shape), dict(vars(stack))
    for tokens in (torch.randn(len(choices), width) for width in widths):
        states = generators.capture()
        try:
            result = stack.forward(tokens.clone(), choices, weights)
        except Exception:  # the width is wrong
            continue
        if generators.capture() != states:
            return "its forward draws random numbers, as dropout does"
        if changed := [name for name, value in vars(stack).items() if value is not before.get(name)]:
            return f"its forward sets {changed[0]}, which would then tell of one rank's tokens only"
        return _difference(stack, tokens, choices, weights, result)
    return None


def _difference(stack: nn.Module, tokens: Tensor, choices: Tensor, weights: Tensor, result: Tensor) -> str | None:
    """Runs each expert alone, on its first token and on the others."""
    expected, total = torch.zeros_like(tokens), len(next(stack.parameters()))
    try:
        for expert in choices.unique().tolist():
            own = {name: p[expert : expert + 1] for name, p in stack.named_parameters()}
            places = (choices == expert).nonzero()
            for rows, slots in (part.T for part in (places[:1], places[1:]) if len(part)):
                first = torch.zeros_like(choices[rows, :1])
                alone = with_experts(stack, type(stack), own, total).forward(tokens[rows], first, first + 1.0)
                expected[rows] += alone * weights[rows, slots, None]
    except Exception as error:
        return f"it fails with only some of its experts: {error!r}"
    if isinstance(result, Tensor) and result.shape == expected.shape and result.allclose(expected, 1e-3, 1e-4):
        return None
    return "on random weights its result is not the sum of what each expert gives alone, as with a capacity"
