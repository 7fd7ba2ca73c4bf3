"""Collectives on many parameters at once: one for each group of ranks, and in reductions for each dtype.

A gradient may be None on some ranks. They send zeros, and each message also counts who has one, so that a
gradient that no rank has stays None.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base.buckets import bucketed, sum_as_one
from shardwise.base.scope import Scope, scoped
from shardwise.comm.collectives.group import Group
from shardwise.fsdp.sharding import Sharding
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import spec_of

Gradients = list[Tensor | None]


class Member(NamedTuple):
    """A parameter of a unit, as it is at one call."""

    parameter: DTensor
    sharding: Sharding
    dtype: torch.dtype  # once gathered
    reduce_dtype: torch.dtype


def _scope(members: Sequence[Member], *_: Any, gathers: bool = False, **__: Any) -> Scope:
    return Scope(mesh=members[0].sharding.mesh if members else None, gathers_parameters=gathers)


@scoped(functools.partial(_scope, gathers=True))
def gather(members: Sequence[Member], shards: Sequence[Tensor], tag: int) -> list[Tensor]:
    """The tensors of which `shards` are the local shards, each with memory of its own, on the mesh's device."""
    mine = [shard.to(member.sharding.mesh.device, member.dtype) for member, shard in zip(members, shards)]
    gathered = [shard.new_empty(member.sharding.shape) for member, shard in zip(members, mine)]
    for group, indices in bucketed(member.sharding.scatter_group for member in members).items():
        outs = [members[index].sharding.shards(gathered[index]) for index in indices]
        group.all_gather_many([mine[index] for index in indices], outs, tag=tag)
    return gathered


@scoped(lambda *_, **__: Scope(gathers_parameters=True))
def gather_flat(group: Group, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], tag: int) -> list[Tensor]:
    """Tensors of `shapes`, of which each member of `group` holds its `tensor_split` of the elements."""
    gathered = [part.new_empty(shape) for part, shape in zip(parts, shapes)]
    group.all_gather_many(parts, [tensor.view(-1).tensor_split(group.size) for tensor in gathered], tag=tag)
    return gathered


@scoped(_scope)
def scatter_sum(members: Sequence[Member], gradients: Gradients, tag: int) -> Gradients:
    """This rank's shard of each gathered tensor's sum over its scatter group."""

    def reduce(group: Group, bucket: list[Member], terms: list[Tensor], counts: Tensor) -> list[Tensor]:
        shards = [member.sharding.shards(term) for member, term in zip(bucket, terms)]
        return group.reduce_scatter_many([*shards, (counts,) * group.size], tag=tag)

    groups, shapes = zip(*[(member.sharding.scatter_group, member.sharding.shape) for member in members])
    return _summed(members, gradients, groups, shapes, reduce)


@scoped(_scope)
def replica_sum(members: Sequence[Member], gradients: Gradients, tag: int) -> Gradients:
    """Each shard's sum over its replicas."""

    def reduce(group: Group, bucket: list[Member], terms: list[Tensor], counts: Tensor) -> list[Tensor]:
        return sum_as_one([*terms, counts], functools.partial(group.all_reduce, tag=tag))

    groups, shapes = zip(
        *[(member.sharding.replica_group, spec_of(member.parameter).local_shape) for member in members]
    )
    return _summed(members, gradients, groups, shapes, reduce)


def _summed(
    members: Sequence[Member],
    gradients: Gradients,
    groups: Sequence[Group],
    shapes: Sequence[Sequence[int]],
    reduce: Callable[[Group, list[Member], list[Tensor], Tensor], list[Tensor]],
) -> Gradients:
    sums = list(gradients)
    for (group, dtype), indices in bucketed(zip(groups, [member.reduce_dtype for member in members])).items():
        if group.size == 1:
            continue
        counts, terms = torch.ones(len(indices), dtype=dtype, device=group.device), []
        for position, index in enumerate(indices):
            if (term := gradients[index]) is None:
                counts[position] = 0
                term = counts.new_zeros(()).expand(shapes[index])
            terms.append(term.to(dtype))
        *totals, counts = reduce(group, [members[index] for index in indices], terms, counts)
        # Reading the counts waits for the device, which a rank that has every gradient need not do.
        present: list[Any] = [gradients[index] is not None for index in indices]
        if not (all(present) or counts.is_meta):
            present = counts.tolist()
        for index, total, is_present in zip(indices, totals, present):
            sums[index] = total if is_present else None
    return sums
