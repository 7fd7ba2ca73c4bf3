"""The places where a unit's modules keep their parameters."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from shardwise.base.swapping import own_parameter
from shardwise.fsdp.sharding import Sharding


@dataclass(eq=False)
class Slot:
    owner: nn.Module
    name: str
    sharding: Sharding

    @property
    def parameter(self) -> Tensor | None:
        """The sharded parameter, also while the module sees a gathered one."""
        return own_parameter(self.owner, self.name)
