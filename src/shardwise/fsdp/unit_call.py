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
from shardwise.base.dispatch_state import in_backward
from shardwise.fsdp import aliases, buckets, casting, graph, kept, restoring, substitutes, tables
from shardwise.fsdp.buckets import Member
from shardwise.fsdp.schedule import schedule
from shardwise.fsdp.unit import Unit
from shardwise.tensor.core.saving import SavedByPlace
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import check_unchanged, held_by, local_of, share_elements, spec_of, version_of, view_of

_swapped_in: dict[UnitCall, None] = {}  # in the order of swapping, which is the same on all ranks
_saved = SavedByPlace()  # one for all units, since the outermost unit's hooks serve the inner ones


def run(unit: Unit, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a method of one of the unit's modules with its parameters gathered."""
    with contextlib.ExitStack() as stack:
        call, args, kwargs = _enter(stack, unit, module, args, kwargs)
        output = call.conclude(function(*args, **kwargs))
    if unit.scheme.own_batches and not in_backward():
        unit.notice_changes()  # backward refuses a parameter that this forward made, rather than leave it unaveraged
    return output


def _enter(stack: contextlib.ExitStack[Any], unit: Unit, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not in_backward():
        unit.expire()
        unit.notice_changes()
    stack.enter_context(schedule.forward(unit))
    # A nested tensor takes over any call that it is in, and needs a plain table.
    call = _call_for(unit, module, unit.has_tables and any(x.is_nested for x in containers.tensors_in((args, kwargs))))
    call.swap_in()
    call.note_stamps()
    stack.callback(call.leave_forward, module)
    kept.bring_up_to_date(unit, call.gathered)
    schedule.prefetch_forward(unit)
    if call.members and unit.reshard_after_forward is not False and torch.is_grad_enabled() and not in_backward():
        # Saved-tensor hooks that are in force stay in charge. A checkpoint around the unit saves nothing anyway, and
        # its recomputation, which runs without our hooks, must hand it the same tensors. `save_on_cpu` gets the weights
        # like any activation.
        stack.enter_context(_saved.including(call.gathered, call.on_save, chain=False))
    dtype, device = unit.input_dtype_and_device()
    if dtype or device:
        args, kwargs = stack.enter_context(casting.cast_meanwhile((args, kwargs), dtype, device))
    return call, args, kwargs


def _call_for(unit: Unit, module: nn.Module, with_tables: bool) -> UnitCall:
    """After `fully_shard([a, b])`, the forward of `b` goes on with the call that the forward of `a` began."""
    unfinished, unit.holder = unit.holder, None
    if isinstance(unfinished, UnitCall):
        if unfinished.can_serve(module):
            return unfinished
        unfinished.forget()
    return UnitCall(unit, with_tables)


def _memory(tensor: Tensor) -> object:
    """Equal for a tensor and its views."""
    local = held_by(tensor)
    return local.untyped_storage() if local.layout is torch.strided else id(local)


def _without_class(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, DTensor) else tensor.detach().as_subclass(Tensor)


class UnitCall:
    """Swaps the gathered parameters in for a forward, and again for its backward.

    The graph refers to it. So in between it holds no gathered tensor, and no node, which would make a cycle.
    """

    def __init__(self, unit: Unit, with_tables: bool) -> None:
        self.unit = unit
        self.members, self._places, self._staying = unit.members(with_tables)
        self._began = schedule.tick()
        self._awaited = {id(module) for module in unit.modules}
        self._tracked = torch.is_grad_enabled()
        self._trained = self._trained_now()
        self._has_graph = self._was_attached = False
        self.forget()

    def forget(self) -> None:
        self.gathered: list[Tensor] = []
        self._substitutes: list[Tensor] = []
        self._tables: list[tuple[tables.Loan, DTensor]] = []  # those that stay, with their substitutes
        self._swaps: list[swapping.Swap] = []
        self._token: Tensor | None = None
        self._replaced: dict[int, list[Tensor]] = {}  # old values, for `_fetch_for_view`

    def _trained_now(self) -> list[int]:
        return [index for index, member in enumerate(self.members) if held_by(member.parameter).requires_grad]

    def can_serve(self, module: nn.Module) -> bool:
        """The modules of a list share one node, and so one reduce-scatter."""
        holds_same = self._trained == self._trained_now() and all(
            slot.parameter is self.members[index].parameter for slot, index in self._places
        )
        return id(module) in self._awaited and self._tracked == torch.is_grad_enabled() and holds_same

    def gather(self, on_host: bool = False) -> None:
        gathered = self.unit.request(self.members)()
        if on_host:
            gathered = [tensor.cpu() for tensor in gathered]
            self.unit.release()
        if gathered is not self.gathered:
            self.gathered = gathered
            with torch.inference_mode(False), torch.enable_grad():
                self._attach()
            self._swaps = self._shown()
            for table, (_, shown) in zip(self._staying, self._tables):
                self._swaps += [(slot.owner, slot.name, shown) for slot in table.slots]

    def swap_in(self) -> None:
        self.gather()
        swapping.swap_in(self._swaps)
        _swapped_in[self] = None
        self.unit.users += 1

    def swap_out(self) -> None:
        swapping.swap_out(self._swaps)
        del _swapped_in[self]
        self.unit.users -= 1

    def _attach(self) -> None:
        """Makes the substitutes. Backward needs them too: a checkpoint inside the module reads the weights again."""
        unit, trained, linked = self.unit, self._trained_now(), {}
        if trained:
            members = [self.members[index] for index in trained]
            link = graph.Link(members, unit.reduction, unit.start, None if self._was_attached else self._reducing)
            shards = [held_by(member.parameter) for member in members]
            self._token, *tracked = graph.attach(link, shards, [self.gathered[index] for index in trained])
            linked = dict(zip(trained, tracked))
            if unit.overlaps and not in_backward():
                schedule.postpone(self._token.grad_fn.next_functions[0][0])  # type: ignore[union-attr]
        self._was_attached = True
        tensors = [linked[i] if i in linked else tensor.detach() for i, tensor in enumerate(self.gathered)]
        self._substitutes = list(map(substitutes.make, self.members, tensors))
        loans = [tables.Loan(x.member, unit.precision, unit.divisor, unit.reduction.tag) for x in self._staying]
        self._tables = [(loan, loan.substitute()) for loan in loans]

    def _shown(self) -> list[swapping.Swap]:
        if self.unit.has_formats:
            # A wrapper that was made outside inference mode could have no views inside it.
            with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
                return restoring.swaps(self.unit, self.members, self._places, self._substitutes, self.gathered)
        return [(slot.owner, slot.name, self._substitutes[index]) for slot, index in self._places]

    # Forward

    def note_stamps(self) -> None:
        self._stamps = list(map(substitutes.stamp, self._substitutes))

    def conclude(self, output: Any) -> Any:
        self.keep_edits(self.edited())
        if not in_backward():
            self._keep_settings()
        for loan, shown in self._tables:
            loan.keep_edits(shown)
        if self.unit.has_formats:
            restoring.refuse_writes(self._swaps)
        if self.unit.precision.output_dtype:
            output = casting.cast(output, self.unit.precision.output_dtype)
        has_parameters = self.members or self._staying
        return self._gated(output) if has_parameters and not torch.is_inference_mode_enabled() else output

    def _keep_settings(self) -> None:
        for substitute in self._substitutes:
            substitutes.keep_attributes(substitute)
        if len(self._trained) < len(self.members):
            for index in sorted(set(range(len(self.members))).difference(self._trained)):
                substitutes.keep_unfrozen(self.members[index], self._substitutes[index])

    def edited(self) -> list[int]:
        return [i for i, tensor in enumerate(self._substitutes) if substitutes.stamp(tensor) != self._stamps[i]]

    def keep_edits(self, edited: list[int]) -> None:
        if edited:
            self.write_back([self.members[i] for i in edited], [self._substitutes[i] for i in edited])
            self._note_ties(set(edited))
            self._keep_replaced(edited)

    def _keep_replaced(self, edited: list[int]) -> None:
        """The write-back has ended the values that a weight had before an assignment to its `.data`."""
        for index in edited:
            if _memory(self._substitutes[index]) is not _memory(self.gathered[index]):
                kept.forget(self.unit, self.members[index].parameter)
                self._replaced.get(index, [])[:] = [self.gathered[index]]

    def _note_ties(self, edited: set[int]) -> None:
        """As by `b.weight.data = a.weight.data` in forward. The shards get its values, but not the tie."""
        by_memory = collections.defaultdict(list)
        for call in _swapped_in:
            for slot, index in call._places:
                by_memory[_memory(call._substitutes[index])].append((slot, call._substitutes[index]))
        for target, tensor in [(slot, self._substitutes[i]) for slot, i in self._places if i in edited]:
            for source, other in by_memory[_memory(tensor)]:
                if source.parameter is not target.parameter:
                    pair = _without_class(other), _without_class(tensor)
                    if share_elements(*pair):
                        aliases.note_tie(source, target, aliases.view_between(*pair))

    def write_back(self, members: list[Member], edited: list[Tensor]) -> None:
        """Writes to the shards, and to the substitutes that other calls show for the same, tied parameters."""
        for member, before in zip(members, substitutes.write_back(members, edited, self.unit.reduction.tag)):
            for other in _swapped_in:
                for theirs, substitute in zip(other.members, other._substitutes):
                    if theirs.parameter is member.parameter and other is not self:
                        substitutes.catch_up(theirs, substitute, before, other.unit.reduction.tag)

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
        self.swap_out()
        self._awaited.discard(id(module))
        if self._awaited and not in_backward():
            unit.holder = self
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

    def on_save(self, index: int, saved: Tensor) -> Callable[[], Tensor]:
        is_member = index < len(self.members)
        member = self.members[index if is_member else self.gathered.member_of(index)]  # type: ignore[attr-defined]
        shard = held_by(member.parameter)
        if is_member and member.extension is None and saved is not held_by(self._substitutes[index]):
            replaced = self._replaced.setdefault(index, [])
            return functools.partial(self._fetch_for_view, index, shard, version_of(shard), shard.detach(), replaced)
        return functools.partial(self._fetch, index, shard, version_of(shard))

    def _fetch_for_view(self, index: int, shard: Tensor, version: int, old: Tensor, replaced: list[Tensor]) -> Tensor:
        """A saved weight follows an assignment to its `.data`. A view, as `linear` saves, keeps the old values."""
        current, member = self._fetch(index, shard, version), self.members[index]
        if not replaced and _memory(old) is not _memory(member.parameter):
            with torch.no_grad():
                replaced += buckets.gather([member], [old], self.unit.reduction.tag)
        return replaced[0] if replaced else current

    def _fetch(self, index: int, shard: Tensor, version: int) -> Tensor:
        """Backward may bypass the gates, as from a loss on an activation that a hook has caught."""
        check_unchanged(shard, version, "parameter shard")
        if self not in _swapped_in:
            if not in_backward():
                return self.unit.request(self.members)()[index]
            self._open()
        return self.gathered[index]

    def _enter_backward(self, time: int, predecessor: Unit | None) -> None:
        schedule.close_begun_after(time)
        if self not in _swapped_in:
            self._open()
            schedule.prefetch_backward(self.unit, predecessor)

    def _open(self) -> None:
        schedule.watch_backward()
        self.swap_in()
        schedule.note_opened(self.unit, self._began, self._close)

    def _close(self) -> None:
        if schedule.note_closed(self._close):
            self.swap_out()
            self.forget()
        if self.unit.reshard_after_backward:
            self.unit.release()

    def _reducing(self) -> None:
        self._close()
        schedule.note_reduction(self.unit)
