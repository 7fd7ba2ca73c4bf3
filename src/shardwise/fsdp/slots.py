"""The places where modules keep their parameters, and lending gathered tensors to them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.fsdp.sharding import Sharding

# For each slot that is lent: its own parameter, then the stand-ins. Units that share a submodule may overlap.
_stacks: dict[tuple[int, str], list[Tensor]] = {}


@dataclass(eq=False)
class Slot:
    owner: nn.Module
    name: str
    sharding: Sharding

    @property
    def parameter(self) -> Tensor | None:
        stack = _stacks.get((id(self.owner), self.name))
        return stack[0] if stack else torch_private.parameters_of(self.owner).get(self.name)


Loan = Iterable[tuple[Slot, Tensor]]


def is_lent(owner: nn.Module, name: str) -> bool:
    return (id(owner), name) in _stacks


def lend(loan: Loan) -> None:
    for slot, stand_in in loan:
        table = torch_private.parameters_of(slot.owner)
        _stacks.setdefault((id(slot.owner), slot.name), [table[slot.name]]).append(stand_in)
        table[slot.name] = stand_in


def take_back(loan: Loan) -> None:
    for slot, stand_in in loan:
        key, table = (id(slot.owner), slot.name), torch_private.parameters_of(slot.owner)
        stack = _stacks[key]
        if table.get(slot.name) is not stack[-1]:  # the module has been given another parameter meanwhile
            stack[0] = table.setdefault(slot.name, None)
        stack[:] = [tensor for tensor in stack if tensor is not stand_in]
        table[slot.name] = stack[-1]
        if len(stack) == 1:
            del _stacks[key]
