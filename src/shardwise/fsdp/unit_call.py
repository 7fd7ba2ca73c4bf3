"""One use of a unit's parameters, from its forward to its backward."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import containers, swapping
from shardwise.fsdp import casting, graph, saved, stand_ins
from shardwise.fsdp.schedule import in_backward, schedule
from shardwise.fsdp.unit import Unit
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, local_of, spec_of, view_of

_lent: dict[UnitCall, None] = {}  # in the order of lending, which is the same on all ranks


def run(unit: Unit, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a method of one of the unit's modules with its parameters gathered."""
    with contextlib.ExitStack() as stack:
        visit, args, kwargs = _enter(stack, unit, module, args, kwargs)
        output = visit.conclude(function(*args, **kwargs))
    if unit.scheme.own_batches and not in_backward():
        unit.notice_changes()  # backward refuses a parameter that this forward made, rather than leave it unaveraged
    return output


def _enter(stack: contextlib.ExitStack[Any], unit: Unit, module: nn.Module, args: Any, kwargs: Any) -> Any:
    unit.end_unshard()
    if not in_backward():
        unit.expire()
        unit.notice_changes()
    stack.enter_context(schedule.forward(unit))
    visit, unit.unfinished = unit.unfinished, None
    if visit is not None and not visit.can_serve(module):
        visit.forget()
        visit = None
    visit = visit or UnitCall(unit)
    visit.lend()
    stack.callback(visit.leave_forward, module)
    schedule.prefetch_forward(unit)
    if unit.reshard_after_forward is not False and torch.is_grad_enabled() and not in_backward():
        shards = [held_by(member.parameter) for member in visit.members]
        stack.enter_context(saved.by_reference(visit.gathered, shards, visit.fetch))
    dtype = unit.precision.param_dtype if unit.precision.cast_forward_inputs else None
    device = unit.scheme.mesh.device if unit.is_root and unit.scheme.mesh.device_type != "cpu" else None
    if dtype or device:
        args, kwargs = stack.enter_context(casting.cast_meanwhile((args, kwargs), dtype, device))
    return visit, args, kwargs


def _memory(tensor: Tensor) -> object:
    """Equal for a tensor and its views."""
    local = held_by(tensor)
    return local.untyped_storage() if local.layout is torch.strided else id(local)


class UnitCall:
    """The graph holds on to it. So between forward and backward it holds no tensor, and no node of that graph."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.members, self._places = unit.members()
        self.began = schedule.tick()
        self._awaited = {id(module) for module in unit.modules}
        self._tracked = torch.is_grad_enabled()
        self._trained = self._trained_now()
        self._has_graph = self._was_attached = False
        self.forget()

    def forget(self) -> None:
        self.gathered: list[Tensor] = []
        self._stand_ins: list[Tensor] = []
        self._token: Tensor | None = None

    def _trained_now(self) -> list[int]:
        return [index for index, member in enumerate(self.members) if held_by(member.parameter).requires_grad]

    def can_serve(self, module: nn.Module) -> bool:
        """The modules of a list share one node, and so one reduce-scatter."""
        holds_same = self._trained == self._trained_now() and all(
            slot.parameter is self.members[index].parameter for slot, index in self._places
        )
        return id(module) in self._awaited and self._tracked == torch.is_grad_enabled() and holds_same

    def lend(self, on_host: bool = False) -> None:
        gathered = self.unit.request(self.members)()
        if on_host:
            gathered = [tensor.cpu() for tensor in gathered]
            self.unit.release()
        if gathered is not self.gathered:
            self.gathered = gathered
            with torch.inference_mode(False), torch.enable_grad():
                self._attach()
        self._stamps = list(map(stand_ins.stamp, self._stand_ins))
        swapping.swap_in((slot.owner, slot.name, self._stand_ins[index]) for slot, index in self._places)
        _lent[self] = None
        self.unit.users += 1

    def take_back(self) -> None:
        swapping.swap_out((slot.owner, slot.name, self._stand_ins[index]) for slot, index in self._places)
        del _lent[self]
        self.unit.users -= 1

    @property
    def is_lent(self) -> bool:
        return self in _lent

    def _attach(self) -> None:
        """Makes the stand-ins. Those made for backward serve a checkpoint inside the module, which reads them again."""
        unit, tensors = self.unit, [tensor.detach() for tensor in self.gathered]
        if trained := self._trained_now():
            members = [self.members[index] for index in trained]
            link = graph.Link(members, unit.reduction, unit.start, None if self._was_attached else self._reducing)
            shards = [held_by(member.parameter) for member in members]
            self._token, *tracked = graph.attach(link, shards, [tensors[index] for index in trained])
            for index, tensor in zip(trained, tracked):
                tensors[index] = tensor
            if unit.overlaps and not in_backward():
                schedule.postpone(self._token.grad_fn.next_functions[0][0])  # type: ignore[union-attr]
        self._was_attached = True
        self._stand_ins = list(map(stand_ins.stand_in, self.members, tensors))

    # Forward

    def conclude(self, output: Any) -> Any:
        self.keep_edits(self.edited())
        if self.unit.precision.output_dtype:
            output = casting.cast(output, self.unit.precision.output_dtype)
        return self._gated(output) if self.members and not torch.is_inference_mode_enabled() else output

    def edited(self) -> list[int]:
        return [i for i, tensor in enumerate(self._stand_ins) if stand_ins.stamp(tensor) != self._stamps[i]]

    def keep_edits(self, edited: list[int]) -> None:
        if edited:
            members, tensors = [self.members[i] for i in edited], [self._stand_ins[i] for i in edited]
            for member, before in zip(members, stand_ins.write_back(members, tensors, self.unit.reduction.tag)):
                for other in _lent:
                    for index, theirs in enumerate(other.members):
                        if theirs.parameter is member.parameter and other is not self:
                            other.catch_up(index, before)

    def catch_up(self, index: int, before: Tensor) -> None:
        stand_ins.catch_up(self.members[index], self._stand_ins[index], before, self.unit.reduction.tag)

    def _gated(self, output: Any) -> Any:
        found = containers.tensors_in(output)
        if not found and hasattr(output, "__dict__") and not isinstance(output, nn.Module | type):
            self._gated(vars(output))  # an object of any other class, such as a distribution
            return output
        chosen = [tensor for tensor in found if tensor.requires_grad]
        if not chosen and self._tracked and self._token is not None:  # other ranks may have used the parameters
            chosen = [tensor for tensor in found if tensor.is_floating_point()]
        self._has_graph = self._tracked and (bool(chosen) or not found)
        if not (chosen and self._tracked):
            return output
        entering = functools.partial(self._enter_backward, schedule.tick(), schedule.finish(self.unit))
        distinct = {id(x): x for x in chosen}
        names = collections.Counter(map(_memory, distinct.values()))
        gated = {key: self._gate(x, entering, is_shared=names[_memory(x)] > 1) for key, x in distinct.items()}
        return containers.replace_tensors(lambda tensor: gated.get(id(tensor), tensor), output)

    def _gate(self, output: Tensor, entering: Callable[[], None], is_shared: bool) -> Tensor:
        local = graph.gate(local_of(output), self._token, entering, is_shared)
        return view_of(output, local, spec_of(output)) if isinstance(output, DTensor) else local

    def leave_forward(self, module: nn.Module) -> None:
        unit = self.unit
        self.take_back()
        self._awaited.discard(id(module))
        if self._awaited and not in_backward():
            unit.unfinished = self
            schedule.release_later(unit)
            return
        self.forget()
        if in_backward():  # a checkpoint's recomputation, whose backward is next
            schedule.release_later(unit)
        elif self._has_graph:
            unit.await_backward(self.members)
        elif unit.reshard_after_forward is not False:
            unit.release()

    # Backward

    def fetch(self, index: int) -> Tensor:
        """Backward may bypass the gates, as from a loss on an activation that a hook has caught."""
        if self.is_lent:
            return self.gathered[index]
        if not in_backward():
            return self.unit.request(self.members)()[index]
        schedule.open(self)
        return self.gathered[index]

    def _enter_backward(self, time: int, predecessor: Unit | None) -> None:
        schedule.close_begun_after(time)
        if not self.is_lent:
            schedule.open(self)
            schedule.prefetch_backward(self.unit, predecessor)

    def _reducing(self) -> None:
        schedule.close(self)
        schedule.note_reduction(self.unit)
