"""Forward hooks inside a block, whose Python must run on every rank.

Transformers collects hidden states and router logits with hooks, and so do users. So the stage that runs the block
steps out of it for each hook: all ranks run the hook on Remotes, as they do the code between blocks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from shardwise.base import torch_private

_PART_OF_THE_MODULE = ("shardwise", "torch")  # their hooks compute weights or move activations, as `weight_norm` does


class Place(NamedTuple):
    module: str  # within the one that is called
    table: int  # 0 before forward, 1 after it
    position: int


def _foreign(table: dict[int, Any]) -> list[int]:
    def package(hook: Any) -> str:
        return package(hook.func) if isinstance(hook, functools.partial) else str(getattr(hook, "__module__", ""))

    return [key for key, hook in table.items() if package(hook).partition(".")[0] not in _PART_OF_THE_MODULE]


def of(module: nn.Module) -> list[Callable[..., Any]]:
    return [table[key] for table in torch_private.call_hooks_of(module)[:2] for key in _foreign(table)]


@contextlib.contextmanager
def relayed(modules: dict[str, nn.Module], relay: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `relay(place, hook, module, ...)` runs in place of each hook."""
    replaced = []
    try:
        for name, module in modules.items():
            for index, table in enumerate(torch_private.call_hooks_of(module)[:2]):
                for position, key in enumerate(_foreign(table) if table else ()):
                    replaced.append((table, key, table[key]))
                    table[key] = functools.partial(relay, Place(name, index, position), table[key])
        yield
    finally:
        for table, key, hook in replaced:
            if key in table:  # it may have removed itself
                table[key] = hook


def find(module: nn.Module, place: Place) -> Callable[..., Any] | None:
    """None if only other ranks have registered it."""
    table = torch_private.call_hooks_of(module.get_submodule(place.module))[place.table]
    keys = _foreign(table)
    return table[keys[place.position]] if place.position < len(keys) else None
