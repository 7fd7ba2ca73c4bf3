"""What a module sees in place of a sharded parameter, and carrying its writes back to the shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.fsdp import buckets
from shardwise.fsdp.buckets import Member
from shardwise.tensor import aliasing, autograd
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.spec import spec_of

_data: Any = Tensor.data


class GatheredParameter(nn.Parameter):
    """A plain tensor, except that it remembers its `.data`: writes through that escape the version counter."""

    _aliases: tuple[Tensor, ...] = ()

    @property
    def data(self) -> Tensor:
        alias = _data.__get__(self)
        self._aliases += (alias,)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        _data.__set__(self, value)


def stand_in(member: Member, gathered: Tensor) -> Tensor:
    if member.sharding.used_as is None:
        gathered.__class__ = GatheredParameter
    else:
        gathered = wrap(gathered, spec_of(*member.sharding.used_as, None, gathered.dtype, gathered.device))
    vars(gathered).update(member.parameter._attributes())
    return gathered


def stamp(tensor: Tensor) -> tuple[object, ...]:
    """Changes with every write to a parameter or a stand-in."""
    if isinstance(tensor, DTensor):
        cell = aliasing.cell_of(tensor)
        return tensor._local.data_ptr(), aliasing.version_of(tensor._local), cell, cell.writes
    aliases = getattr(tensor, "_aliases", ())
    return tensor.data_ptr(), aliasing.version_of(tensor), sum(map(aliasing.version_of, aliases))


@torch.no_grad()
def write_back(members: Sequence[Member], edited: Sequence[Tensor], tag: int) -> list[Tensor]:
    """Gives each element of the shards the mean of the values that ranks changed it to. Returns the old wholes.

    Ranks need not change the same elements: `Embedding(max_norm=...)` rescales the rows of each rank's own batch.
    """
    before = buckets.gather(members, [member.parameter._local for member in members], tag)
    after = [autograd.unwrap(tensor).to(old.device) for tensor, old in zip(edited, before)]
    changed = [new != old for new, old in zip(after, before)]
    # In double precision the mean of equal values is exact.
    exact = [member._replace(reduce_dtype=torch.promote_types(member.dtype, torch.float64)) for member in members] * 2
    terms: buckets.Gradients = [*(new.where(mask, 0) for new, mask in zip(after, changed)), *changed]
    totals: list[Any] = buckets.replica_sum(exact, buckets.scatter_sum(exact, terms, tag), tag)
    for member, total, count in zip(members, totals, totals[len(members) :]):
        shard = member.parameter._local.data
        shard.copy_((total / count).to(shard).where((count != 0).to(shard.device), shard))
        aliasing.note_write(member.parameter)
    return before


@torch.no_grad()
def catch_up(member: Member, stand_in: Tensor, before: Tensor, tag: int) -> None:
    """Shows what was written through another stand-in of a tied parameter, where this one was not written to."""
    (now,), shown = buckets.gather([member], [member.parameter._local], tag), autograd.unwrap(stand_in).detach()
    shown.copy_(now.to(shown).where(shown == before.to(shown), shown))
