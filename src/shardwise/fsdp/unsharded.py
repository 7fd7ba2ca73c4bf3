"""A unit's whole parameters, shown outside any forward: by `unshard` and `summon_full_params`."""

from __future__ import annotations

import json

from torch import Tensor

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.fsdp import stand_ins
from shardwise.fsdp.unit import Unit
from shardwise.fsdp.unit_call import UnitCall


def unshard(unit: Unit, on_host: bool = False) -> Unsharded:
    """Lends the gathered parameters until `Unit.end_unshard`."""
    if unit.unsharded is None:
        unit.expire()
        unit.notice_changes()
        unit.unsharded = Unsharded(unit, on_host)
    return unit.unsharded


class Unsharded(UnitCall):
    """Anything may happen while it lasts: to the stand-ins, to the shards, and on one rank only."""

    def __init__(self, unit: Unit, on_host: bool) -> None:
        super().__init__(unit)
        self.lend(on_host)
        self._shard_stamps = [stand_ins.stamp(member.parameter) for member in self.members]

    def show_gradients(self) -> None:
        for member, stand_in in zip(self.members, self._stand_ins):
            if member.parameter.grad is not None:
                stand_in.grad = member.parameter.grad.full_tensor().to(stand_in.device, stand_in.dtype, copy=True)

    def outdated(self) -> list[int]:
        """The members whose shards have changed."""
        return [i for i, seen in enumerate(self._shard_stamps) if stand_ins.stamp(self.members[i].parameter) != seen]

    def end(self, keep_changes: bool) -> None:
        try:
            if keep_changes:
                self._keep_changes()
        finally:
            self.take_back()
            self.forget()

    def _keep_changes(self) -> None:
        was_cast = [i for i, stand_in in enumerate(self._stand_ins) if stand_in.dtype != self.members[i].dtype]
        mine = json.dumps([self.edited(), self.outdated(), was_cast]).encode()
        found = zip(*map(json.loads, self.unit.scheme.mesh.everyone.exchange(mine, tag=self.unit.reduction.tag)))
        edited, outdated, cast = ({index for indices in lists for index in indices} for lists in found)
        if cast or edited & outdated:
            raise ShardwiseRuntimeError(
                f"A {type(self.unit.modules[0]).__name__} was unsharded, and its whole parameters were "
                + ("cast" if cast else "written to although their shards had changed, as by an optimizer's step")
                + ". The shards stay as they are. Call reshard() before the cast or the step."
            )
        self.keep_edits(sorted(edited))
        for index, stand_in in enumerate(self._stand_ins):
            if stand_in.requires_grad and index not in self._trained:
                self.members[index].parameter.requires_grad_()

    def catch_up(self, index: int, before: Tensor) -> None:
        super().catch_up(index, before)
        self._shard_stamps[index] = stand_ins.stamp(self.members[index].parameter)
