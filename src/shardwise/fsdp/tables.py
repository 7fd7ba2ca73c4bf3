"""Embedding tables that a unit does not gather. `tensor/ops/tables/` fetches the rows that a batch reads.

The module sees a tensor with the shape and dtype of the gathered table, and without data. A lookup goes past it to the
shard. Any other use, such as `x @ self.table.weight.T`, gets the data then.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.base import formats, torch_private
from shardwise.base.patching import wrap_method
from shardwise.fsdp import substitutes
from shardwise.fsdp.buckets import Member
from shardwise.fsdp.policies import MixedPrecisionPolicy
from shardwise.fsdp.slots import Slot
from shardwise.layout import sharding as shardings
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import (
    arriving,
    attributes_of,
    await_again,
    held_by,
    history,
    local_of,
    memory_id,
    set_table,
    spec_of,
    writes_to,
    writing,
)
from shardwise.tensor.ops.tables.rows import Table

# A smaller table travels with its unit, which costs no collective of its own.
LARGE_ROWS, LARGE_ELEMENTS = 1 << 11, 1 << 16

_UNCOMPILED = "_shardwise_uncompiled"
_KINDS = (nn.Embedding, nn.EmbeddingBag)
_FORWARDS = tuple(kind.forward for kind in _KINDS)


def is_table(slot: Slot) -> bool:
    return isinstance(slot.owner, _KINDS) and slot.name == "weight"


def stays(member: Member, slots: Sequence[Slot], is_alone: bool) -> bool:
    """Whether a parameter that lies in `slots` stays. `is_alone`: its module is the unit, which keeps no copy.

    With a batch for each rank, ranks may call a module unequally often, unless it is a unit. A lookup is a collective.
    """
    parameter, sharding = member.parameter, member.sharding
    if not all(map(is_table, slots)) or parameter.ndim != 2 or sharding.dim or formats.format_of(parameter):
        return False
    if all(slot.owner.sparse for slot in slots) and parameter.requires_grad:
        return True
    is_large = len(parameter) >= LARGE_ROWS and parameter.numel() >= LARGE_ELEMENTS
    if not is_large or sharding.scatter_group.size * sharding.replica_group.size == 1:
        return False
    is_stock = all(type(slot.owner).forward in _FORWARDS and not slot.owner.scale_grad_by_freq for slot in slots)
    return not sharding.own_batches or (is_alone and is_stock and sharding.came_as is None)


class Staying(NamedTuple):
    member: Member
    slots: Sequence[Slot]


class Loan:
    """A table for the length of one unit call. It does not refer to its substitute, which refers to it."""

    def __init__(self, member: Member, precision: MixedPrecisionPolicy, divisor: float | None, tag: int) -> None:
        self._member, self._precision, self._divisor, self._tag = member, precision, divisor, tag

    def substitute(self) -> DTensor:
        parameter, sharding, dtype = self._member.parameter, self._member.sharding, self._member.dtype
        if sharding.own_batches:  # a plain tensor cannot wait for its data, so the module sees what others do outside
            spec = spec_of(parameter).replace(dtype=dtype)
        else:
            spec = make_spec(sharding.mesh, sharding.gathered, None, dtype, sharding.mesh.device)
        shown = history.copied(arriving(self._data, spec, local_of(parameter)), parameter)
        vars(shown).update(attributes_of(parameter))
        set_table(shown, self._for_lookup)
        self._kept = memory_id(shown), writes_to(shown)
        return shown

    def _data(self) -> Tensor:
        """The first use may be one without gradients, and a later one with."""
        with torch.inference_mode(False), torch.enable_grad():
            if self._member.sharding.own_batches:
                return local_of(self._member.parameter).to(self._member.dtype, copy=True)
            return held_by(self._gather())

    def _gather(self) -> Tensor:
        return substitutes.by_move(self._member.parameter, self._member.sharding, self._precision, self._divisor)

    def _for_lookup(self, shown: DTensor, writes_rows: bool) -> Table:
        """A lookup and any other use see each other's writes."""
        member, sharding = self._member, self._member.sharding
        self.keep_edits(shown)
        if writes_rows:
            await_again(shown, self._data)
        rows = len(shown) // sharding.mesh.grid.size(shardings.axes_of(sharding.gathered.shardings[0]))
        gather = self._gather if sharding.own_batches else None
        return Table(member.parameter, member.dtype, member.reduce_dtype, rows, gather)

    def keep_edits(self, shown: DTensor) -> None:
        if (now := (memory_id(shown), writes_to(shown))) == self._kept:
            return
        self._kept = now
        if not self._member.sharding.own_batches:
            substitutes.write_back([self._member], [shown], self._tag)
            return
        with writing(self._member.parameter) as shard:
            edited = local_of(shown).detach()
            shard.data.copy_(edited.to(shard).where(edited != shard.to(edited), shard))


def keep_out_of_graphs(owner: nn.Module) -> None:
    """A compiled graph would take the substitute for an input, and so gather it."""
    if _UNCOMPILED not in vars(owner):
        vars(owner)[_UNCOMPILED] = True
        wrap_method(owner, "forward", _forward)
    _tell_dynamo()


@functools.cache
def _tell_dynamo() -> None:
    torch_private.compile_frames(_forward.__code__)  # the module itself may be what is compiled
    torch_private.skip_frames(_uncompiled.__code__, and_callees=True)


def _forward(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() and torch_private.allows_no_graph_break():
        return method(*args, **kwargs)
    return _uncompiled(method, *args, **kwargs)


@torch_private.breaks_the_graph
def _uncompiled(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)
