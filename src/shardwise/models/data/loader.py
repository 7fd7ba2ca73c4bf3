"""`distribute_loader`: the batches of a single-device `DataLoader`, of which each rank reads only its own rows."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shardwise.base import memory
from shardwise.base.containers import replace_tensors
from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.base.memory import HOST
from shardwise.layout import sharding as shardings
from shardwise.models.data.batches import BatchLayout, batch_layout, whole_batches
from shardwise.models.data.collation import Collation, Part, generators_restored
from shardwise.tensor.ops.random.stream import first_rank_stream

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers"),
)
_END = object()


def distribute_loader(loader: DataLoader[Any], model: nn.Module) -> DataLoader[Any]:
    """A loader with the same batches, ready for `model`, of which each data-parallel rank reads only its own rows.

        for batch in shardwise.distribute_loader(DataLoader(data, batch_size=32, shuffle=True), model):
            model(**batch).loss.backward()

    `loader` is the one that a single process would use, so its batch size counts the rows of all ranks. Short last
    batches and padding come out as they would there. Every rank iterates. While it does, a `fully_shard` model takes
    whole batches and gives the global loss, as a parallelized one does.
    """
    if not isinstance(loader, DataLoader):
        raise ShardwiseTypeError(f"distribute_loader takes a DataLoader first, and got a {type(loader).__name__}.")
    layout = batch_layout(model)
    return (
        loader if layout is None or isinstance(loader, DistributedLoader) else DistributedLoader(loader, layout, model)
    )


class DistributedLoader(DataLoader[Any]):
    """It shows the original's dataset, samplers and options, so code that rebuilds it gets whole batches."""

    def __init__(self, loader: DataLoader[Any], layout: BatchLayout, model: nn.Module | None = None) -> None:
        vars(self).update(vars(loader), _original=loader, _layout=layout, _model=model)

    def __len__(self) -> int:
        return len(self._original)

    _original: DataLoader[Any]
    _layout: BatchLayout
    _model: nn.Module | None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        mesh = self._layout.mesh
        batches = self._of_own_rows() if self._can_skip_rows() else self._whole()
        with contextlib.nullcontext() if self._model is None else whole_batches(self._model):
            while True:
                with first_rank_stream(mesh, HOST, None):  # for the shuffle, however the ranks were seeded
                    batch = next(batches, _END)
                if batch is _END:
                    return
                yield batch if mesh.device == HOST else replace_tensors(lambda x: x.to(mesh.device), batch)

    def _can_skip_rows(self) -> bool:
        """A stream has to be read to be skipped, and a subclass that iterates in its own way is left to do so."""
        mesh, axes, _ = self._layout
        is_indexed = self.batch_sampler is not None and not isinstance(self.dataset, IterableDataset)
        return mesh.grid.size(axes) > 1 and is_indexed and type(self._original).__iter__ is DataLoader.__iter__

    def _whole(self) -> Iterator[Any]:
        yield from self._original

    def _of_own_rows(self) -> Iterator[Any]:
        yield from map(self._collation, self._parts)

    @functools.cached_property
    def _collation(self) -> Collation:
        return Collation(self.collate_fn, self._layout)

    @functools.cached_property
    def _parts(self) -> DataLoader[Any]:
        dataset: Any = _Reader(self.dataset, self.collate_fn)
        options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
        sampler = _Requests(self.batch_sampler or (), self._layout)
        return DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=_as_it_is, **options)


class _Request(NamedTuple):
    fingerprint: int
    total: int
    indices: list[Any]  # this rank's
    seed: int


class _Requests:
    """For each batch of indices, those that the model would cut for this rank."""

    def __init__(self, batches: Iterable[Any], layout: BatchLayout) -> None:
        self._batches, self._layout, self._count = batches, layout, 0

    def __iter__(self) -> Iterator[_Request]:
        mesh, axes, _ = self._layout
        return self._requests(iter(self._batches), mesh.grid.index(mesh.coordinate or (), axes))

    def _requests(self, batches: Iterator[Any], part: int) -> Iterator[_Request]:
        mesh, axes, _ = self._layout
        stream = memory.digest(torch.get_rng_state())  # read, and not drawn from: one process makes no such draw
        for indices in map(list, batches):
            self._count += 1
            fingerprint = xxhash.xxh3_64_intdigest(repr(indices).encode())
            seed = xxhash.xxh32_intdigest(repr((stream, self._count, fingerprint, part)).encode())
            held = shardings.chunked(len(indices), mesh.grid, axes)[0].shards[part]
            yield _Request(fingerprint, len(indices), [index for a, b in held for index in indices[a:b]], seed)


class _Reader:
    """Random transforms get a seed that differs between the parts, and is the same on the ranks that share one."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` may look for its dataset here."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __getitem__(self, request: _Request) -> Part:
        dataset, part = self._dataset, Part(request.fingerprint, request.total, [])
        if not request.indices:
            return part
        with generators_restored():
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(request.seed)
            read_all = getattr(dataset, "__getitems__", None)
            rows = read_all(request.indices) if read_all else [dataset[index] for index in request.indices]
        return part._replace(rows=rows, batch=self._collate(copy.deepcopy(rows)) if get_worker_info() else None)


def _as_it_is(part: Any) -> Any:
    return part


def with_merged_batches(loader: DataLoader[Any], count: int) -> DataLoader[Any]:
    """The loader whose batches are `count` of the original's. For libraries whose batch size counts one rank's rows."""
    if count == 1 or isinstance(loader, DistributedLoader):
        return loader
    if loader.batch_sampler is None or type(loader).__iter__ is not DataLoader.__iter__:
        raise ShardwiseValueError(
            f"This {type(loader).__name__} makes its batches itself, so those of {count} ranks cannot be joined. "
            "Let it make the whole batch, and pass it through shardwise.distribute_loader(loader, model) first."
        )
    options = {name: getattr(loader, name) for name in (*_WORKER_OPTIONS, "collate_fn")}
    if loader.batch_size is None:
        return DataLoader(loader.dataset, batch_sampler=_Merged(loader.batch_sampler, count), **options)
    sampler = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
    return DataLoader(loader.dataset, loader.batch_size * count, sampler=sampler, drop_last=loader.drop_last, **options)


class _Merged:
    def __init__(self, batch_sampler: Any, count: int) -> None:
        self.batch_sampler, self._count = batch_sampler, count  # under the name by which libraries find `set_epoch`

    def __len__(self) -> int:
        return -(-len(self.batch_sampler) // self._count)

    def __iter__(self) -> Iterator[list[Any]]:
        batches = (batch for batch in self.batch_sampler)  # islice would restart a sampler that is its own iterator
        while group := list(itertools.islice(batches, self._count)):
            yield [index for batch in group for index in batch]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batch_sampler, "set_epoch"):
            self.batch_sampler.set_epoch(epoch)
