"""`distribute_loader`: the batches of a single-device `DataLoader`, of which each rank reads only its own rows."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.base.memory import HOST
from shardwise.base.scope import Scope, scoped
from shardwise.models.data import generators
from shardwise.models.data.batches import BatchLayout, batch_layout, whole_batches
from shardwise.models.data.collation import END, Collation, check_same, to_device
from shardwise.models.data.reader import Reader, Requests, start_worker
from shardwise.models.data.rows import name_of
from shardwise.models.inputs import with_tensors

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers"),
)
# Their samplers draw from the global generators only at the start of an epoch.
_KNOWN_SAMPLERS = ("builtins.list", "builtins.range", "torch.", "accelerate.", "transformers.", "trl.", "shardwise.")


def distribute_loader(loader: DataLoader[Any], model: nn.Module) -> DataLoader[Any]:
    """A loader with the same batches, ready for `model`, of which each data-parallel rank reads only its own rows.

        for batch in shardwise.distribute_loader(DataLoader(data, batch_size=32, shuffle=True), model):
            model(**batch).loss.backward()

    `loader` is the one that a single process would use, so its batch size counts the rows of all ranks. Short last
    batches and padding come out as they would there. Every rank iterates. While it does, a `fully_shard` model takes
    whole batches and gives the global loss, as a parallelized one does.

    Random transforms make every rank read all rows, to draw what one process draws, and so does an unknown collator
    in workers. Setting `shardwise_rowwise = True` on the dataset or the collator avoids that: see docs/data.md.

    A batch takes one message between the hosts if a known collator gets rows of equal size, and otherwise two. Each of
    these adds one: rows of over 1 MiB in all, a sampler of your own, and reading all rows without workers. If a batch
    holds more than tensors, such as file names, the ranks exchange their rows.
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
        seed_workers_alike(loader)
        vars(self).update(vars(loader), **_state_methods(loader))
        vars(self).update(_original=loader, _layout=layout, _model=model, _persistent=None)

    _original: DataLoader[Any]
    _layout: BatchLayout
    _model: nn.Module | None
    _persistent: tuple[Collation, DataLoader[Any]] | None

    def __getattr__(self, name: str) -> Any:
        """What a subclass adds, such as `set_epoch`, which programs call only if it is there."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """No generator: a DataLoader draws its seed here, and others may draw before its first batch, as in `zip`."""
        return self._for_the_model(self._batches())

    def _for_the_model(self, batches: Iterator[Any]) -> Iterator[Any]:
        with contextlib.nullcontext() if self._model is None else whole_batches(self._model):
            while (batch := self._next(batches)) is not END:
                yield batch

    def rebuilt(self, rebuild: Callable[[DataLoader[Any]], DataLoader[Any]]) -> DistributedLoader:
        return DistributedLoader(rebuild(self._original), self._layout, self._model)

    @scoped(lambda self, _: Scope(mesh=self._layout.mesh))
    def _next(self, batches: Iterator[Any]) -> Any:
        batch = next(batches, END)
        return batch if self._layout.mesh.device == HOST else with_tensors(self._to_device, batch)

    def _to_device(self, x: Tensor) -> Tensor:
        is_reused = type(x) is Tensor and not self.pin_memory and x.is_pinned()  # perhaps, by whoever pinned it
        return x.to(self._layout.mesh.device) if is_reused else to_device(x, self._layout.mesh.device)

    @scoped(lambda self: Scope(mesh=self._layout.mesh))
    def _batches(self) -> Iterator[Any]:
        """A stream has to be read to be skipped, and a subclass that iterates in its own way is left to do so."""
        is_indexed = self.batch_sampler is not None and not isinstance(self.dataset, IterableDataset)
        if is_indexed and type(self._original).__iter__ is DataLoader.__iter__:
            collation, inner = self._persistent or self._indexed()
            return collation.batches(inner, _may_draw(self.batch_sampler))
        with generators.of_first_rank(self._layout.mesh.everyone):
            return self._whole_batches(iter(self._original))

    def _whole_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        group, may_draw = self._layout.mesh.everyone, True
        while True:
            with generators.of_first_rank(group) if may_draw else contextlib.nullcontext():
                batch = next(batches, END)
            check_same(batch, group)  # a stream may also end sooner on one rank
            is_stock = type(self._original).__iter__ is DataLoader.__iter__
            may_draw = not (is_stock and self.num_workers and isinstance(self.dataset, IterableDataset))
            yield batch

    def _indexed(self) -> tuple[Collation, DataLoader[Any]]:
        """For one epoch, since a program may change the collator or the transforms. Persistent workers keep theirs."""
        original = self._original
        reader: Any = Reader(original.dataset, original.collate_fn, self._layout)
        options = {name: getattr(original, name) for name in _WORKER_OPTIONS}
        options["worker_init_fn"] = functools.partial(start_worker, original.worker_init_fn)
        inner = DataLoader(reader, batch_size=None, sampler=self._requests, collate_fn=_as_it_is, **options)
        made = Collation(reader, self._layout, original.num_workers > 0), inner
        vars(self)["_persistent"] = made if original.persistent_workers else None
        return made

    @functools.cached_property
    def _requests(self) -> Requests:
        assert self.batch_sampler is not None
        return Requests(self.batch_sampler, self._layout)


def _state_methods(loader: DataLoader[Any]) -> dict[str, Any]:
    """Those of a loader that resumes within an epoch. Lightning looks for them without asking `__getattr__`."""
    return {name: getattr(loader, name) for name in ("state_dict", "load_state_dict") if hasattr(loader, name)}


def _may_draw(sampler: Any) -> bool:
    """Whether it, or one within it, may draw from the global generators in the middle of an epoch."""
    inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler", "unmerged")]
    return not name_of(sampler).startswith(_KNOWN_SAMPLERS) or any(_may_draw(x) for x in inner if x is not None)


def _as_it_is(part: Any) -> Any:
    return part


def seed_workers_alike(loader: DataLoader[Any]) -> None:
    """Transformers and Lightning mix the rank into a worker's seed. One process is rank 0."""
    initialize: Any = loader.worker_init_fn
    name = name_of(getattr(initialize, "func", initialize))
    if name.startswith(("transformers.", "lightning")) and name.endswith((".seed_worker", ".pl_worker_init_function")):
        loader.worker_init_fn = functools.partial(initialize, rank=0)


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
        merged = DataLoader(loader.dataset, batch_sampler=_Merged(loader.batch_sampler, count), **options)
    else:
        options["sampler"] = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
        merged = DataLoader(loader.dataset, loader.batch_size * count, drop_last=loader.drop_last, **options)
    vars(merged).update(_state_methods(loader))
    return merged


class _Merged:
    """It stands in for a batch sampler, with no level between: libraries look only so deep to set epochs and seeds."""

    _SHOWN = ("sampler", "batch_sampler", "set_epoch")

    def __init__(self, batch_sampler: Any, count: int) -> None:
        self.unmerged, self._count = batch_sampler, count
        self.drop_last = bool(getattr(batch_sampler, "drop_last", False))
        if getattr(type(batch_sampler), "__iter__", None) is BatchSampler.__iter__:
            self.batch_size = batch_sampler.batch_size * count  # Accelerate reckons the last batch's size from it

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unmerged, name) if name in self._SHOWN else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.unmerged, name, value) if name in self._SHOWN else super().__setattr__(name, value)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.unmerged), self._count)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        batches = (list(batch) for batch in self.unmerged)  # islice would restart a sampler that is its own iterator
        while group := list(itertools.islice(batches, self._count)):
            if len(group) == self._count or not self.drop_last:
                yield [index for batch in group for index in batch]
