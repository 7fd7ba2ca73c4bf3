"""Dividing a batch into microbatches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base.errors import ShardwiseValueError
from shardwise.layout import sharding as shardings
from shardwise.layout.sharding import DimSharding
from shardwise.models import inputs
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import history, layout_of, local_of, spec_of, wrap


class Part(NamedTuple):
    """
    Attributes:
        rows: Those of the whole batch that it has.
    """

    batch: Any
    rows: list[int]


def named(batch: Any) -> inputs.Named:
    if isinstance(batch, Mapping):
        return [(str(name), value) for name, value in batch.items()]
    return [("", batch)]


def split(batch: Any, count: int, dim: int, is_uneven: bool = False, in_pairs: bool = False) -> list[Part]:
    """At most `count` parts, none empty. What has as many rows as the batch is divided, and the rest goes to all.

    Where the batch is sharded by rows, each part takes some of every rank's, so nothing travels.
    With `is_uneven` the last part gives a row of each rank to the one before it. With `in_pairs` each part is joined
    with the next.
    """
    lead = inputs.leading(inputs.tensors_in(named(batch)))
    if lead is None:
        raise ShardwiseValueError(f"Found no tensor with rows in the batch, which is a {type(batch).__name__}.")
    size, sharding = lead.shape[min(dim, lead.ndim - 1)], _sharding_of_rows(lead, dim)
    if count == 1 or size < 2:
        return [Part(batch, list(range(size)))]
    factor = shardings.as_one_factor(sharding) if sharding else None
    held = [[row for run in shard for row in range(*run)] for shard in factor.shards] if factor else [list(range(size))]
    count = min(count, max(map(len, held)))
    parts, listed = [], _listed_rows(batch, size, dim)
    rest = {name: None if name in listed else x for name, x in batch.items()} if listed else batch

    def edge(length: int, index: int) -> int:
        return min(length, -(-length * index // count) + (is_uneven and 0 < index == count - 1))

    for index in range(count - in_pairs):
        bounds = [(edge(len(own), index), edge(len(own), index + 1 + in_pairs)) for own in held]
        if not (rows := [row for own, (start, stop) in zip(held, bounds) for row in own[start:stop]]):
            continue
        take = functools.partial(_take, size, dim, sharding, bounds, rows)
        part, entries = inputs.with_tensors(take, rest), {name: [batch[name][row] for row in rows] for name in listed}
        parts.append(Part(part | entries if entries else part, rows))
    return parts


def _sharding_of_rows(x: Tensor, dim: int) -> DimSharding:
    return layout_of(x).shardings[min(dim, x.ndim - 1)] if isinstance(x, DTensor) else ()


def _take(
    size: int, dim: int, sharding: DimSharding, bounds: list[tuple[int, int]], rows: list[int], x: Tensor
) -> Tensor:
    dim = min(dim, x.ndim - 1)
    if not x.ndim or x.shape[dim] != size:
        return x
    if not sharding:
        return x.narrow(dim, rows[0], len(rows)).contiguous()
    if not isinstance(x, DTensor) or _sharding_of_rows(x, dim) != sharding:
        return x.index_select(dim, torch.tensor(rows, device="cpu").to(x.device, non_blocking=True))
    spec, axes = spec_of(x), shardings.axes_of(sharding)
    start, stop = bounds[spec.mesh.grid.index(spec.mesh.coordinate or (), axes)]
    shape = (*x.shape[:dim], len(rows), *x.shape[dim + 1 :])
    sizes = [b - a for a, b in bounds]
    layout = spec.layout._replace(shape=shape).with_sharding(dim, shardings.from_sizes(sizes, axes))
    part = wrap(local_of(x).narrow(dim, start, stop - start).clone(), spec.with_layout(layout))
    return history.give(part, history.mix(history.of(x), *itertools.chain(*bounds)))


def _listed_rows(batch: Any, size: int, dim: int) -> list[Any]:
    """The names of the lists with an entry for each row, such as captions or boxes. An entry is not divided further.

    A list whose tensors all have the batch's rows, as feature maps do, is taken to be no such list.
    """

    def has_rows(entries: list[Any]) -> bool:
        tensors = [x for _, x in inputs.tensors_in([("", entries)])]
        return bool(tensors) and all(x.ndim and x.shape[min(dim, x.ndim - 1)] == size for x in tensors)

    items = batch.items() if isinstance(batch, Mapping) else ()
    return [name for name, x in items if type(x) is list and len(x) == size and not has_rows(x)]
