"""FSDP's settings while the gradients of several microbatches accumulate."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from shardwise.fsdp.module import FSDPModule
from shardwise.fsdp.unit import Unit


def units_in(modules: Iterable[nn.Module]) -> list[Unit]:
    parts = (part for module in modules for part in module.modules())
    return list(dict.fromkeys(part._unit for part in parts if isinstance(part, FSDPModule)))


class Accumulation:
    """Within the block each unit reduces once, and gathers once unless it was told to reshard after forward."""

    def __init__(self, model: nn.Module | None) -> None:
        """Without a model nothing changes, which suits a single microbatch."""
        self._settings = {
            unit: (
                unit.reshard_after_forward,
                unit.reshard_after_backward,
                unit.reduction.scatters,
                unit.reduction.all_reduces,
            )
            for unit in units_in([] if model is None else [model])
        }

    def __enter__(self) -> Accumulation:
        for unit in self._settings:
            if unit.reshard_after_forward is None or unit.reshard_after_forward is False:
                unit.reshard_after_forward = unit.reshard_after_backward = False
        return self

    def before_first_backward(self) -> None:
        for unit in self._settings:
            unit.reduction.scatters = unit.reduction.all_reduces = False

    def before_last_backward(self, modules: Iterable[nn.Module]) -> None:
        """Their reductions then run beside that backward."""
        for unit in units_in(modules) if self._settings else ():
            _, _, unit.reduction.scatters, unit.reduction.all_reduces = self._settings[unit]

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for unit, settings in self._settings.items():
            unit.reshard_after_forward, unit.reshard_after_backward, *stages = settings
            unit.reduction.scatters, unit.reduction.all_reduces = stages
            if kind is None and unit.reduction.is_on:
                unit.reduction.flush()
            if unit.reshard_after_backward:
                unit.release()
