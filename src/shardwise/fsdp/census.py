"""Which parameters belong to a unit, and noticing that its modules have gained or lost some."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from shardwise.base import torch_private


class Census:
    """The parts of `modules` that no inner unit has taken, as they are when it is made."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.owners = list(dict.fromkeys(owner for module in modules for owner in _parts(module)))
        self._seen = self._outline()

    def places(self) -> list[tuple[nn.Module, str]]:
        tables = ((owner, torch_private.parameters_of(owner)) for owner in self.owners)
        return [(owner, name) for owner, table in tables for name, parameter in table.items() if parameter is not None]

    def is_outdated(self) -> bool:
        return self._outline() != self._seen

    def _outline(self) -> list[Any]:
        """Taken at every forward. It leaves out the parameters themselves, which may be swapped out at that time."""
        outline: list[Any] = []
        for owner in self.owners:
            outline += torch_private.submodules_of(owner).values()
            outline += [name for name, value in torch_private.parameters_of(owner).items() if value is not None]
            outline.append(None)
        return outline


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not hasattr(type(child), "_unsharded_class"):  # an `FSDPModule`
            yield from _parts(child)
