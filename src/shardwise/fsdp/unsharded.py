"""A unit's whole parameters, shown outside any forward: by `unshard` and `summon_full_params`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.swapping import Swap
from shardwise.fsdp import substitutes
from shardwise.fsdp.shown import Shown, shown_for
from shardwise.fsdp.unit import Unit
from shardwise.fsdp.unit_call import UnitCall
from shardwise.tensor.core import own_batches

_unsharded: dict[Unit, Unsharded] = {}


def unshard(unit: Unit, on_host: bool = False, casts: bool = True) -> Unsharded:
    """Swaps the gathered parameters in until `end_unshard`. `casts`: to the dtype of the computation."""
    if "pp" in (unit.scheme.mesh.mesh_dim_names or ()) and not unit.scheme.own_axes:
        raise ShardwiseRuntimeError("A pipelined model cannot be unsharded. Call full_tensor() on its parameters.")
    if unit in _unsharded and any(each.is_hidden or (each.is_cast and not casts) for each in _unsharded[unit].shown):
        end_unshard(unit)
    if unit not in _unsharded:
        unit.expire()
        unit.notice_changes()
        _unsharded[unit] = Unsharded(unit, on_host, casts)
    return _unsharded[unit]


def end_unshard(unit: Unit, keep_changes: bool = True) -> None:
    if unit in _unsharded:
        _unsharded.pop(unit).end(keep_changes)


def end_before_forward(unit: Unit) -> None:
    """A forward gathers from the shards, so writes must reach them: also those through a unit that is tied to it."""
    if _unsharded:
        end_unshard(unit)
        for shown in filter(None, [shown_for(slot.parameter) for slot in unit.slots]):
            for other in list(shown.users):
                end_unshard(other)


def unsharded_call(unit: Unit) -> Unsharded | None:
    return _unsharded.get(unit)


class Unsharded(UnitCall):
    """User code runs while it lasts. That may write to the substitutes or to the shards, and on one rank only."""

    def __init__(self, unit: Unit, on_host: bool, casts: bool) -> None:
        super().__init__(unit, with_tables=True)
        self.members = [member._replace(extension=None) for member in self.members]  # the values as they are stored
        if not casts:
            self.members = [member._replace(dtype=member.parameter.dtype) for member in self.members]
        self.gather(on_host)
        self.shown = [
            shown_for(member.parameter) or Shown(member, substitute, slots)
            for member, substitute, slots in zip(self.members, self._substitutes, self._all_slots())
        ]
        for each in self.shown:
            each.users.append(unit)
        unit.users += 1

    def _shown(self) -> list[Swap]:
        return []  # `Shown` makes the swaps

    def _all_slots(self) -> list[list[Any]]:
        """For each member, its slots here and those of other units in which it lies now."""
        found: dict[int, list[Any]] = {id(member.parameter): [] for member in self.members}
        for slot, index in self._places:
            found[id(self.members[index].parameter)].append(slot)
        others: list[Any] = [unit for unit in own_batches.owners if unit is not self.unit]
        for slot in [slot for unit in others for slot in unit.slots]:
            if (key := id(torch_private.parameters_of(slot.owner).get(slot.name))) in found:
                found[key].append(slot)
        return list(found.values())

    def show_gradients(self) -> None:
        for each in self.shown:
            if each.gradient.copy is None:
                each.gradient.show_whole(each.substitute)

    def shows_casts(self) -> bool:
        return any(each.is_cast for each in self.shown)

    def shows_old_values(self) -> bool:
        """Only after a write to a local shard, which unlike an operator's does not hide the copy."""
        return any(each.is_outdated() and not each.is_hidden for each in self.shown)

    def end(self, keep_changes: bool) -> None:
        for each in self.shown:
            each.users.remove(self.unit)
        ending = [each for each in self.shown if not each.users]  # a tied parameter waits for its last unit
        try:
            if keep_changes:
                self._keep_changes(ending)
        finally:
            for each in ending:
                each.hide()
                each.gradient.copy = None
            self.unit.users -= 1
            self.forget()
            self.shown = []  # their graph refers to this call

    def _keep_changes(self, shown: list[Shown]) -> None:
        edited, outdated, cast, edited_gradients, outdated_gradients = self._on_any_rank(
            shown,
            Shown.is_edited,
            Shown.is_outdated,
            lambda each: each.substitute.dtype != each.member.dtype,
            lambda each: each.gradient.is_edited(),
            lambda each: each.gradient.copy is not None and each.gradient.is_outdated(),
        )
        if cast or {*edited, *edited_gradients} & {*outdated} or {*edited_gradients} & {*outdated_gradients}:
            raise ShardwiseRuntimeError(
                f"A {type(self.unit.modules[0]).__name__} was unsharded, and its whole parameters or gradients were "
                + ("cast" if cast else "written to although their shards had changed, as by an optimizer's step")
                + ". The shards stay as they are. Call reshard() before the cast or the step."
            )
        if edited:
            self.write_back([each.member for each in edited], [each.substitute for each in edited])
        if edited_gradients:
            members = [each.member._replace(parameter=each.member.parameter.grad) for each in edited_gradients]
            copies: list[Any] = [each.gradient.copy for each in edited_gradients]
            substitutes.write_back(members, list(map(substitutes.part_of, members, copies)), self.unit.reduction.tag)

    def _on_any_rank(self, shown: list[Shown], *tests: Callable[[Shown], bool]) -> list[list[Shown]]:
        """For each test, those that pass it on some rank. One exchange."""
        mine = json.dumps([[index for index, each in enumerate(shown) if test(each)] for test in tests]).encode()
        heard = self.unit.scheme.mesh.everyone.exchange(mine, "of edits to parameters", tag=self.unit.reduction.tag)
        found = zip(*map(json.loads, heard))
        return [[shown[index] for index in sorted(set().union(*lists))] for lists in found]
