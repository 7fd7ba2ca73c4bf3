"""A unit's whole parameters, shown outside any forward: by `unshard` and `summon_full_params`."""

from __future__ import annotations

import json

from torch import Tensor

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.fsdp.unit import Unit
from shardwise.fsdp.unit_call import UnitCall
from shardwise.tensor.inner import state_of

_unsharded: dict[Unit, Unsharded] = {}


def unshard(unit: Unit, on_host: bool = False) -> Unsharded:
    """Swaps the gathered parameters in until `end_unshard`."""
    if unit not in _unsharded:
        unit.expire()
        unit.notice_changes()
        _unsharded[unit] = Unsharded(unit, on_host)
    return _unsharded[unit]


def end_unshard(unit: Unit, keep_changes: bool = True) -> None:
    if unit in _unsharded:
        _unsharded.pop(unit).end(keep_changes)


def unsharded_call(unit: Unit) -> Unsharded | None:
    return _unsharded.get(unit)


class Unsharded(UnitCall):
    """User code runs while it lasts. That may write to the substitutes or to the shards, and on one rank only."""

    def __init__(self, unit: Unit, on_host: bool) -> None:
        super().__init__(unit)
        self.swap_in(on_host)
        self._shard_stamps = [state_of(member.parameter) for member in self.members]

    def show_gradients(self) -> None:
        for member, substitute in zip(self.members, self._substitutes):
            if member.parameter.grad is not None:
                substitute.grad = member.parameter.grad.full_tensor().to(substitute.device, substitute.dtype, copy=True)

    def outdated(self) -> list[int]:
        """The members whose shards have changed."""
        return [i for i, seen in enumerate(self._shard_stamps) if state_of(self.members[i].parameter) != seen]

    def end(self, keep_changes: bool) -> None:
        try:
            if keep_changes:
                self._keep_changes()
        finally:
            self.swap_out()
            self.forget()

    def _keep_changes(self) -> None:
        was_cast = [i for i, substitute in enumerate(self._substitutes) if substitute.dtype != self.members[i].dtype]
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
        for index, substitute in enumerate(self._substitutes):
            if substitute.requires_grad and index not in self._trained:
                self.members[index].parameter.requires_grad_()

    def catch_up(self, index: int, before: Tensor) -> None:
        super().catch_up(index, before)
        self._shard_stamps[index] = state_of(self.members[index].parameter)
