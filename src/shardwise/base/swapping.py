"""Showing a module other tensors in place of its parameters, for a while.

Swaps of one place may nest, and may end in any order: two FSDP units that share a submodule both swap its weight, and
a gradient bucket swaps an alias in on top. The module sees the newest one that is still in force.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from shardwise.base import torch_private

Swap = tuple[nn.Module, str, Tensor]  # the owner of a parameter, its name there, and the substitute

# For each place that is swapped: its own parameter, then the substitutes.
_stacks: dict[tuple[nn.Module, str], list[Tensor]] = {}


def is_swapped(owner: nn.Module, name: str) -> bool:
    return (owner, name) in _stacks


def own_parameter(owner: nn.Module, name: str) -> Tensor | None:
    """The parameter that the place holds when no swap is in force."""
    stack = _stacks.get((owner, name))
    return stack[0] if stack else torch_private.parameters_of(owner).get(name)


def swap_in(swaps: Iterable[Swap]) -> None:
    for owner, name, substitute in swaps:
        table = torch_private.table_of(owner, name)
        _stacks.setdefault((owner, name), [table[name]]).append(substitute)
        table[name] = substitute


def swap_out(swaps: Iterable[Swap]) -> None:
    """Ends swaps that `swap_in` began. A parameter that was assigned to the module meanwhile stays."""
    for owner, name, substitute in swaps:
        stack, table = _stacks.get((owner, name)), torch_private.table_of(owner, name)
        if stack is None:  # an interrupt cut `swap_in` short
            continue
        if table.get(name) is not stack[-1]:
            stack[0] = table.setdefault(name, None)
        for position in range(len(stack) - 1, 0, -1):
            if stack[position] is substitute:
                del stack[position]
                break
        table[name] = stack[-1]
        if len(stack) == 1:
            del _stacks[owner, name]


@contextlib.contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    try:
        swap_in(swaps)
        yield
    finally:
        swap_out(swaps)
