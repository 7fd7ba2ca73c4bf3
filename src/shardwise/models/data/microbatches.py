"""Dividing a batch into microbatches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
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
    parts = []

    def edge(length: int, index: int) -> int:
        return min(length, -(-length * index // count) + (is_uneven and 0 < index == count - 1))

    for index in range(count - in_pairs):
        bounds = [(edge(len(own), index), edge(len(own), index + 1 + in_pairs)) for own in held]
        if not (rows := [row for own, (start, stop) in zip(held, bounds) for row in own[start:stop]]):
            continue
        take = functools.partial(_take, size, dim, sharding, bounds, rows)
        parts.append(Part(_Division(take, batch, lead, dim, rows).of([("", batch)])[0], rows))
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


class _Division(inputs.Substitution):
    """Also takes `rows` of each array, and of each list or tuple with an entry for each row, such as captions or boxes.

    An entry is not divided further. A list whose tensors all have the batch's rows, as feature maps do, is opened.
    A tuple of numbers or tensors may have that length by chance, so it raises.
    """

    def __init__(self, take: Callable[[Tensor], Tensor], batch: Any, lead: Tensor, dim: int, rows: list[int]) -> None:
        super().__init__(lambda _, x: take(x), skipped=())
        self._batch, self._lead, self._dim, self._rows = batch, lead, dim, rows
        self._size = self._length(lead)

    def _length(self, x: Tensor | np.ndarray[Any, Any]) -> int | None:
        return x.shape[min(self._dim, x.ndim - 1)] if x.ndim else None

    def _changed(self, name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray) and self._length(value) == self._size:
            return value.take(self._rows, min(self._dim, value.ndim - 1))
        if type(value) in (list, tuple) and value is not self._batch and self._lists_rows(value):
            if type(value) is tuple and not all(isinstance(x, str | bytes | Mapping) for x in value):
                raise ShardwiseValueError(
                    f"Cannot tell whether the tuple {f'{name!r} ' if name else ''}in the batch has an entry for each "
                    f"of the {self._size} rows, or is one value for all, as (height, width) is. Make it a list to have "
                    "it divided. Or take it out of the batch, and let loss_fn pass it on."
                )
            return type(value)(value[row] for row in self._rows)
        return super()._changed(name, value)

    def _lists_rows(self, entries: Any) -> bool:
        tensors = [x for _, x in inputs.tensors_in([("", entries)])]
        if tensors and all(self._length(x) == self._size for x in tensors):
            return False
        if not any(x is self._lead for x in tensors):
            return len(entries) == self._size
        if all(isinstance(x, Tensor) and x.ndim == self._lead.ndim for x in entries):
            raise ShardwiseValueError(
                "Cannot divide the batch into microbatches, since its main input is a list of tensors of unequal "
                "lengths. Pad them to one tensor, or put a tensor with a row for each example first."
            )
        return False
