"""Which stacks of experts run on local tokens, and which rank gets which experts, as data."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from shardwise.layout import runs
from shardwise.models.ep import recognition
from shardwise.parallel import weights


@dataclass(frozen=True)
class StackPlan:
    """A stack that is known to be row-wise."""

    module: str
    experts_per_rank: tuple[int, ...]  # along `ep`; a single number without it


def plan_stacks(model: nn.Module, ranks: int) -> tuple[tuple[StackPlan, ...], dict[str, str]]:
    """For `ranks` ranks along `ep`. Also, for each module that only looks like such a stack, why it is left out."""
    stacks, left_out = [], {}
    for name, module, doubt in recognition.candidates(model):
        if doubt:
            left_out[name] = doubt
        else:
            shares = weights.shares(len(next(module.parameters())), ranks)
            stacks.append(StackPlan(name, tuple(map(runs.length, shares))))
    return tuple(stacks), left_out
