"""A unit: parameters that are gathered together, and the gathered copy of them that may exist."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardwise.base import formats, torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.swapping import own_parameter
from shardwise.comm.collectives import background
from shardwise.comm.collectives.group import group_of
from shardwise.comm.collectives.subject import sending
from shardwise.comm.job import world
from shardwise.fsdp import aliases, buckets, extensions, latecomers, tables
from shardwise.fsdp.buckets import Member
from shardwise.fsdp.census import Census
from shardwise.fsdp.packed import Packed, Parts
from shardwise.fsdp.policies import MixedPrecisionPolicy
from shardwise.fsdp.reduction import Reduction, at_once
from shardwise.fsdp.sharding import Scheme
from shardwise.fsdp.slots import Slot
from shardwise.tensor.api.restoring import restore_for
from shardwise.tensor.core import own_batches
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, history, local_of, set_batch_axes, state_of

# By set of ranks, which therefore agree on the count. A dry run counts apart, since one rank may make it alone.
_units_made: dict[tuple[tuple[int, ...], bool], int] = world.cache()


class _Copy(NamedTuple):
    stamps: object  # of the shards that it was gathered from
    get: Callable[[], list[Tensor]]


class Holder(Protocol):
    """Refers to a unit's copy without having it swapped in, and so must be told when that is released."""

    def forget(self) -> None: ...


class Unit:
    """The settings of one `fully_shard` call, and its state between unit calls."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        slots: list[Slot],
        packed: list[Packed],
        scheme: Scheme,
        precision: MixedPrecisionPolicy,
        reshard_after_forward: bool | int | None,
    ) -> None:
        self.modules, self.scheme, self.precision = list(modules), scheme, precision
        self._set_slots(slots, packed)
        self.reshard_after_forward, self.reshard_after_backward = reshard_after_forward, True
        self.is_root = True
        self._inner: list[Unit] = []
        self._take_census()
        self.forward_prefetch: list[Unit] | None = None
        self.backward_prefetch: list[Unit] | None = None
        ranks = scheme.mesh.grid.ranks, scheme.mesh.device_type == "meta"
        _units_made[ranks] = _units_made.get(ranks, 0) + 1
        # The tag is on each of the unit's collectives, so that ranks in different units cannot mix weights up.
        self.reduction = Reduction(tag=_units_made[ranks])
        self._clones = 0
        self.__setstate__({})

    _outer: weakref.ref[Unit] | None = None  # set by that unit, so that a copy of a block does not take it along
    packed: Sequence[Packed] = ()  # the slots of their parts are among `slots`
    has_formats = False  # whether any parameter is or was of a class of its own: see `base/formats.py`
    has_tables = False  # whether any is the weight of an embedding: see `tables.py`
    whole_batch_holds = 0  # see `hold_whole_batches`
    users: int  # unit calls that have the copy swapped in
    successor: Unit | None  # what ran next in the last forward
    holder: Holder | None
    _copy: _Copy | None
    _remnant: _Copy | None  # with `reshard_after_forward=n`: what n ranks have kept between them, to gather from
    _is_for_backward: bool  # the copy or the remnant was kept for a backward

    @staticmethod
    def _idle_state() -> dict[str, Any]:
        nothing = "successor", "holder", "_copy", "_remnant"
        return {"users": 0, "_is_for_backward": False} | dict.fromkeys(nothing)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model starts with nothing gathered, and with a tag of its own."""
        self._clones += 1
        reduction = self.reduction.like(tag=hash((self.reduction.tag, self._clones)))
        state = vars(self) | self._idle_state() | {"reduction": reduction, "_clones": 0}
        state.pop("_outer", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | self._idle_state())
        self.reduction.start = self.start
        own_batches.owners.add(self)
        if "_census" in vars(self):
            self.enclose(self._inner)
            latecomers.expect(self, self._census.owners)
        else:
            self.complete_old_pickle()

    def _set_slots(self, slots: list[Slot], packed: list[Packed]) -> None:
        self.slots, self.packed = slots + [slot for each in packed for slot in each.slots], packed
        self.has_formats, self.has_tables = bool(packed), any(map(tables.is_table, slots))
        for slot in slots:
            self._note_format(slot, slot.parameter)

    def _note_format(self, slot: Slot, parameter: Tensor | None) -> None:
        if formats.format_of(parameter):
            self.has_formats = True
            restore_for(slot.owner, [(slot.owner, slot.name)])  # for a call of it that bypasses the unit

    def _take_census(self) -> None:
        self._census = Census(self.modules)
        self._ignored = list(set(self._census.places()) - self._places())

    def take_no_more(self) -> None:
        """For the root of a pipeline, which runs on every stage and so can gather nothing."""
        self._census = Census([])

    def complete_old_pickle(self) -> None:
        """The first release pickled no census. The unit and its modules all call this, and the last one succeeds."""
        if "_census" not in vars(self):
            with contextlib.suppress(AttributeError):  # on an object whose state has not been set yet
                parts = [part for module in self.modules for part in module.modules()]  # fails until all are set
                owners = set(Census(self.modules).owners)
                units = [vars(child).get("_unit") for part in parts if part in owners for child in part.children()]
                self._take_census()
                self.enclose([unit for unit in dict.fromkeys(units) if unit is not None and unit is not self])

    def enclose(self, inner: list[Unit]) -> None:
        self._inner = inner
        for unit in inner:
            unit.is_root, unit._outer = False, weakref.ref(self)

    def _places(self) -> set[tuple[nn.Module, str]]:
        return _places_of(*self.slots, *self.packed)

    def notice_changes(self) -> None:
        """Catches up with changed modules, here and in the enclosing units that are not running.

        `model.head(model.body(x))` never calls the root, whose unit has to shard a head that was replaced.
        """
        unit: Unit | None = self
        while unit is not None and not unit.users:
            if unit._census.is_outdated():
                unit.catch_up()
            unit = unit._outer() if unit._outer else None

    def ignored_ids(self) -> set[int]:
        return {id(torch_private.parameters_of(owner).get(name)) for owner, name in self._ignored}

    def will_shard(self, parameter: Tensor) -> bool:
        """Whether it is among those that the next forward takes in."""
        tables = map(torch_private.parameters_of, Census(self.modules).owners)
        return id(parameter) in {id(each) for table in tables for each in table.values()} - self.ignored_ids()

    def catch_up(self) -> None:
        """Takes in the parameters that its modules have gained, and lets go of those of modules that are gone."""
        census, ignored = Census(self.modules), self.ignored_ids()
        present = {part for module in self.modules for part in module.modules()}
        slots = [slot for slot in self.slots if slot.owner in present and not formats.is_packed(slot.parameter)]
        packed = [each for each in self.packed if each.owner in present and not each.is_outdated()]
        known = _places_of(*slots, *packed).union(self._ignored)
        for owner, name in census.places():
            parameter: Any = own_parameter(owner, name)
            if (owner, name) in known or id(parameter) in ignored:
                continue
            extensions.check(f"{type(owner).__name__}.{name}", parameter)
            if formats.is_packed(parameter):
                packed.append(Packed(owner, name, self.scheme, self.precision, is_late=True))
            else:
                slots.append(Slot(owner, name, self.scheme.sharding_for(parameter)))
                self.scheme.share_first_value(parameter)
                self._apply_late(slots[-1], parameter)
            move_buffers(owner, self.scheme.mesh.device)
        self._set_slots(slots, packed)
        self._census = census
        latecomers.expect(self, census.owners)
        vars(self).pop("overlaps", None)
        self.release()
        for slot in slots:
            if (parameter := slot.parameter) is not None:
                self._shard(slot, parameter)

    @property
    def param_dtype(self) -> torch.dtype | None:
        return self.precision.param_dtype

    @property
    def divisor(self) -> float | None:
        return self.reduction.divisor

    def input_dtype_and_device(self) -> tuple[torch.dtype | None, torch.device | None]:
        """What a forward's inputs are cast and moved to, if anything."""
        dtype, mesh = self.precision.param_dtype if self.precision.cast_forward_inputs else None, self.scheme.mesh
        return dtype, mesh.device if self.is_root and mesh.device_type != "cpu" else None

    def shard_ids(self) -> list[int]:
        return [id(held_by(parameter)) for slot in self.slots if (parameter := slot.parameter) is not None]

    def set_own_batches(self, own_batches: bool) -> None:
        """Switches between a batch for each rank and the global program. See `shard_modules`."""
        self.release()
        self.scheme = dataclasses.replace(self.scheme, own_batches=own_batches)
        for slot in self.slots:
            # A new object, since a graph that was recorded before keeps the old one.
            slot.sharding = sharding = dataclasses.replace(slot.sharding, own_batches=own_batches)
            parameter: Any = slot.parameter
            if parameter is not None and sharding.describes(parameter):
                set_batch_axes(parameter, sharding.batch_axes)
                parameter._sharding = sharding

    @property
    def has_copy(self) -> bool:
        return self._copy is not None

    def members(self, with_tables: bool = False) -> tuple[list[Member], list[tuple[Slot, int]], list[tables.Staying]]:
        """The parameters to gather, as they are now; for each slot the index of the one in it; the tables that stay."""
        members, places = self._all_members()
        if with_tables or not self.has_tables:
            return members, places, []
        slots: list[list[Slot]] = [[] for _ in members]
        for slot, index in places:
            slots[index].append(slot)
        is_alone = len(self.modules) == 1 and self.reshard_after_forward is not False
        gathered: list[Member] = []
        places, staying = [], []
        for member, own in zip(members, slots):
            if tables.stays(member, own, is_alone and own[0].owner is self.modules[0]):
                staying.append(tables.Staying(member, own))
                for slot in own:
                    tables.keep_out_of_graphs(slot.owner)
            else:
                places += [(slot, len(gathered)) for slot in own]
                gathered.append(member)
        return gathered, places, staying

    def _all_members(self) -> tuple[list[Member], list[tuple[Slot, int]]]:
        if self.packed and any(each.is_outdated() for each in self.packed):
            self.catch_up()
        members: list[Member] = []
        indices: dict[int, int] = {}
        places = []
        for slot in self.slots:
            if (parameter := own_parameter(slot.owner, slot.name)) is not None:
                index = indices.setdefault(id(parameter), len(members))
                if index == len(members):
                    if (member := slot.member_for(parameter)) is None and formats.is_packed(parameter):
                        self.catch_up()  # it has been quantized
                        return self._all_members()
                    members.append(member or slot.remember(self.member(slot, parameter)))
                places.append((slot, index))
        return members, places

    def _shard(self, slot: Slot, parameter: Any) -> None:
        if getattr(parameter, "_sharding", None) is not slot.sharding or not slot.sharding.describes(parameter):
            if not slot.sharding.describes(parameter):  # the module has been given another parameter
                slot.sharding = self.scheme.sharding_for(parameter)
                self.scheme.share_first_value(parameter)
            self._apply_late(slot, parameter)

    def _apply_late(self, slot: Slot, parameter: Tensor) -> None:
        """A view of a sharded parameter gets memory of its own if it has to be laid out anew."""
        units = [unit for unit in own_batches.owners if isinstance(unit, Unit)]
        is_view = isinstance(parameter, DTensor) and not (parameter.is_meta or slot.sharding.describes(parameter))
        tied = aliases.tied_to(parameter, (each for unit in units for each in unit.slots)) if is_view else []
        self.scheme.apply(parameter, slot.sharding)
        for other in tied:
            if not aliases.tied_to(parameter, [other]):
                aliases.note_tie(other, slot)

    def member(self, slot: Slot, parameter: Any) -> Member:
        self._shard(slot, parameter)
        if parameter.is_meta and self.scheme.mesh.device_type != "meta":
            raise ShardwiseRuntimeError(
                f"{type(slot.owner).__name__}.{slot.name} is still on the meta device. Call "
                "model.to_empty(device=...), and then initialize the weights or load them."
            )
        pins = getattr(self.scheme.offload, "pin_memory", False)
        if isinstance(slot.owner, Parts):  # codes and scales, which only their wrapper may cast
            return Member(parameter, slot.sharding, parameter.dtype, parameter.dtype, pins, slot.owner.extension)
        self._note_format(slot, parameter)
        extension = extensions.of_slot(slot, parameter, self.precision)
        if not parameter.dtype.is_floating_point or formats.holds_codes(parameter):
            return Member(parameter, slot.sharding, parameter.dtype, parameter.dtype, pins, extension)
        dtype = self.precision.param_dtype or parameter.dtype
        return Member(parameter, slot.sharding, dtype, self.precision.reduce_dtype or dtype, pins, extension)

    @functools.cached_property
    def overlaps(self) -> bool:
        """Whether collectives can run beside computation. In shared memory they are computation."""
        shardings = [slot.sharding for slot in self.slots]
        if any(s.is_offloaded and s.scatter_group.is_accelerated for s in shardings):
            return True  # the copies over the bus can
        groups = dict.fromkeys(group for s in shardings for group in (s.scatter_group, s.replica_group))
        return any(group.has_wire for group in groups)

    def start(self, job: Callable[[], Any], members: Sequence[Member], lane: str = "reductions") -> Callable[[], Any]:
        """The ranks compare the parameters' histories, so one that has skipped or changed an update is found."""
        about = history.of_all([member.parameter for member in members], self.scheme.mesh.grid)
        job = functools.partial(sending, about, job)
        if self.reduction.divisor is not None and lane != background.MAIN_LANE:  # each rank divides only its shard
            job = functools.partial(sending, (history.of_numbers([float(self.reduction.divisor)]), about[1]), job)
        return background.start(job, self.scheme.mesh.device, lane).wait if self.overlaps else at_once(job)

    def request(self, members: Sequence[Member]) -> Callable[[], list[Tensor]]:
        """Starts gathering, unless an up-to-date copy is here or under way. Returns the function that waits for it."""
        stamps, self._is_for_backward = _stamps(members), False
        if self._copy is None or self._copy.stamps != stamps:
            remnant, self._copy, self._remnant = self._remnant, None, None
            shards = [local_of(member.parameter) for member in members]
            job: Callable[[], list[Tensor]] = functools.partial(buckets.for_use, members, shards, self.reduction.tag)
            # Tensors made in inference mode would have no version counter, and could not be used in training.
            with torch.inference_mode(False), torch.set_grad_enabled(False):
                if self.has_formats and any(member.extension for member in members):
                    job = extensions.gather_job(members, self.reduction.tag)
                job = remnant.get if remnant and remnant.stamps == stamps else job
                self._copy = _Copy(stamps, self.start(job, members, background.MAIN_LANE))
        return self._copy.get

    @property
    def stamps_of_copy(self) -> Any:
        """For each member of the last `request`, how it was then."""
        return () if self._copy is None else self._copy.stamps

    def release(self) -> None:
        """Lets go of the copy, unless it is swapped in."""
        if not self.users:
            if self.holder is not None:
                self.holder.forget()
            self._copy = self._remnant = self.holder = None
            self._is_for_backward = False

    def await_backward(self, members: Sequence[Member]) -> None:
        """Keeps what `reshard_after_forward` says. Backward starts in the root, so by default that keeps its copy."""
        copy, choice = self._copy, self.reshard_after_forward
        if copy is None or self.users or choice is False:
            return
        if not (choice is None and self.is_root):
            self.release()
        if type(choice) is int and not (self.has_formats and any(member.extension for member in members)):
            self._keep_remnant(members, copy, choice)
        self._is_for_backward = True

    def expire(self) -> None:
        """Drops a copy that was kept for a backward that never came.

        It may be stale: `_stamps`, which tells whether a shard has changed, misses writes through `.data.to_local()`.
        """
        if self._is_for_backward:
            self.release()

    def _keep_remnant(self, members: Sequence[Member], copy: _Copy, count: int) -> None:
        """`count` neighbouring ranks keep the copy between them."""
        holders = self.scheme.mesh.group(self.scheme.shard_axes)
        first = holders.index // count * count
        group, tag = group_of(holders.ranks[first : first + count], holders.device), self.reduction.tag
        parts = [buckets.flat_part(group, tensor) for tensor in copy.get()]
        shapes = [member.sharding.shape for member in members]
        self._remnant = _Copy(copy.stamps, functools.partial(buckets.gather_flat, group, parts, shapes, tag))


def _places_of(*slots: Slot | Packed) -> set[tuple[nn.Module, str]]:
    return {(slot.owner, slot.name) for slot in slots}


def move_buffers(owner: nn.Module, device: torch.device) -> None:
    for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
        if not (buffer.is_meta or isinstance(buffer, DTensor)) and buffer.device != device:
            setattr(owner, name, buffer.to(device))


def _stamps(members: Sequence[Member]) -> object:
    return [(id(member.parameter), member.dtype, member.extension, state_of(member.parameter)) for member in members]
