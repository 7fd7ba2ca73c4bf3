"""Collectives on many parameters at once: one for each group of ranks, and in reductions for each dtype.

A gradient may be None on some ranks. They send zeros, and each message also counts who has one, so that a
gradient that no rank has stays None.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm.group import Group
from shardwise.fsdp.sharding import Sharding
from shardwise.tensor.dtensor import DTensor

Gradients = list[Tensor | None]


class Member(NamedTuple):
    """A parameter of a unit, as it is at one call."""

    parameter: DTensor
    sharding: Sharding
    dtype: torch.dtype  # once gathered
    reduce_dtype: torch.dtype


def gather(members: Sequence[Member], shards: Sequence[Tensor], tag: int) -> list[Tensor]:
    """The tensors that `shards` are pieces of, each with memory of its own, on the mesh's device."""
    mine = [shard.to(member.sharding.mesh.device, member.dtype) for member, shard in zip(members, shards)]
    gathered = [shard.new_empty(member.sharding.shape) for member, shard in zip(members, mine)]
    for group, indices in _bucketed(member.sharding.scatter_group for member in members).items():
        outs = [members[index].sharding.pieces(gathered[index]) for index in indices]
        _all_gather(group, [mine[index] for index in indices], outs, tag)
    return gathered


def gather_flat(group: Group, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], tag: int) -> list[Tensor]:
    """Tensors of `shapes`, of which each member of `group` holds its `tensor_split` of the elements."""
    gathered = [part.new_empty(shape) for part, shape in zip(parts, shapes)]
    _all_gather(group, parts, [tensor.view(-1).tensor_split(group.size) for tensor in gathered], tag)
    return gathered


def scatter_sum(members: Sequence[Member], gradients: Gradients, tag: int) -> Gradients:
    """This rank's piece of each gathered tensor's sum over its scatter group."""

    def reduce(group: Group, bucket: list[Member], terms: list[Tensor], counts: Tensor) -> list[Tensor]:
        pieces = [member.sharding.pieces(term) for member, term in zip(bucket, terms)]
        return _reduce_scatter(group, [*pieces, (counts,) * group.size], tag)

    groups, shapes = zip(*[(member.sharding.scatter_group, member.sharding.shape) for member in members])
    return _summed(members, gradients, groups, shapes, reduce)


def replica_sum(members: Sequence[Member], gradients: Gradients, tag: int) -> Gradients:
    """Each shard's sum over its replicas."""

    def reduce(group: Group, bucket: list[Member], terms: list[Tensor], counts: Tensor) -> list[Tensor]:
        return _unpacked(group.all_reduce(_packed([*terms, counts]), tag=tag), [*terms, counts])

    groups, shapes = zip(*[(member.sharding.replica_group, member.parameter._spec.local_shape) for member in members])
    return _summed(members, gradients, groups, shapes, reduce)


def _summed(
    members: Sequence[Member],
    gradients: Gradients,
    groups: Sequence[Group],
    shapes: Sequence[Sequence[int]],
    reduce: Callable[[Group, list[Member], list[Tensor], Tensor], list[Tensor]],
) -> Gradients:
    sums = list(gradients)
    for (group, dtype), indices in _bucketed(zip(groups, [member.reduce_dtype for member in members])).items():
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
        present = counts.tolist() if any(gradients[index] is None for index in indices) else [True] * len(indices)
        for index, total, is_present in zip(indices, totals, present):
            sums[index] = total if is_present else None
    return sums


def _bucketed(keys: Iterable[Hashable]) -> dict[Any, list[int]]:
    buckets: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        buckets.setdefault(key, []).append(index)
    return buckets


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unpacked(message: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    parts = message.split_with_sizes([like.numel() for like in likes])
    return [part.view(like.shape) for part, like in zip(parts, likes)]


def _all_gather(group: Group, mine: Sequence[Tensor], outs: Sequence[Sequence[Tensor]], tag: int) -> None:
    for indices in _bucketed(tensor.dtype for tensor in mine).values():
        columns = list(zip(*[outs[index] for index in indices]))
        sent = _packed([mine[index] for index in indices])
        rows = [sent if i == group.index else sent.new_empty(sum(x.numel() for x in c)) for i, c in enumerate(columns)]
        group.all_gather(sent, rows, tag=tag)
        for row, column in zip(rows, columns):
            for out, part in zip(column, _unpacked(row, column)):
                out.copy_(part)


def _reduce_scatter(group: Group, pieces: Sequence[Sequence[Tensor]], tag: int) -> list[Tensor]:
    columns = list(zip(*pieces))
    return _unpacked(group.reduce_scatter([_packed(column) for column in columns], tag=tag), columns[group.index])
