"""What one rank, or a worker of it, reads of each batch: its own rows where that is right, and else all of them."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch import Tensor
from torch.utils.data import Subset, default_collate, get_worker_info

from shardwise.models.data import generators, read_order
from shardwise.models.data import rows as row_data
from shardwise.models.data.batches import BatchLayout


class Request(NamedTuple):
    number: int  # counts the loader's batches over all epochs
    indices: list[Any]  # of the whole batch
    own: slice
    seed: int  # differs between the parts of a batch, and is the same on the ranks that share one


class Requests:
    def __init__(self, batches: Iterable[Any], layout: BatchLayout) -> None:
        self._batches, self._layout, self._count = batches, layout, 0

    def __iter__(self) -> Iterator[Request]:
        return self._requests(iter(self._batches))  # at once, as a DataLoader does, since a sampler may draw here

    def _requests(self, batches: Iterator[Any]) -> Iterator[Request]:
        stream = hash_of(generators.capture())  # read, and not drawn from: one process makes no such draw
        for indices in map(list, batches):
            self._count += 1
            own = self._layout.own_rows(len(indices))
            yield Request(self._count, indices, own, hash_of((stream, self._count, own.start, indices)) % 2**32)


def hash_of(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())


class OwnRows(NamedTuple):
    """
    Attributes:
        rows: Pickled. None if `batch` is enough, which spares images the pipe from a worker.
        largest: For a row-wise collator, the sizes and the pickles of the rows that may decide the padding.
        batch: The rows, if they are of one size and a known collator has stacked them.
        depends_on_order: A row came out differently when it was read again.
        sample: In a reader's first batch, a digest of a row that every rank has read.
    """

    request: Request
    digest: bytes
    rows: bytes | None
    largest: list[tuple[row_data.Sizes, bytes]]
    batch: Any = None
    depends_on_order: bool = False
    sample: bytes | None = None


class Unread(NamedTuple):
    """The batch needs the first rank's generators, and the reader was not given them."""

    request: Request


class WholeBatch(NamedTuple):
    """
    Attributes:
        since: The number of the first batch that this process read whole. It has made every draw since then.
        seeds: A hash of its generators before it read that batch.
    """

    request: Request
    digest: bytes
    since: int
    seeds: int
    batch: Any


class Reader:
    """The dataset of the inner DataLoader. Each worker has a copy."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], layout: BatchLayout) -> None:
        self.dataset, self.collate = dataset, collate
        self.is_rowwise = layout.dim == 0 and row_data.is_rowwise(collate)
        self.is_known = self.is_rowwise and row_data.is_known(collate)
        self.has_first_ranks_generators = True  # a worker always has: it is copied at the start of an epoch
        self._parts, self._declared = layout.parts, _declaration(dataset)
        # A declared dataset may give other rows each time.
        self._trials = None if self._declared else read_order.Trials(dataset, layout.parts)
        self._start: tuple[int, int] | None = None  # `since` and `seeds`
        self._is_first = True

    def __getitem__(self, request: Request) -> OwnRows | WholeBatch | Unread:
        if self._start is None:
            before = generators.capture()
            if self._may_skip_rows:
                if self._trials is not None:
                    self._trials.before_batch()
                rows = self.own_rows(request)
                if generators.capture() == before and (part := self._part(request, rows)):
                    sample = self._first_sample(request) if rows else None
                    return part._replace(depends_on_order=self._depends_on_order(request, rows), sample=sample)
                is_spoilt = self._depends_on_reads(request)  # they are about to be read again, which must not show
                generators.restore(before)  # a row's draws depend on those of all rows before it
                if is_spoilt:
                    return OwnRows(request, b"", row_data.dumps([]), [], depends_on_order=True)
            if not self.has_first_ranks_generators:
                return Unread(request)
            self._start = request.number, hash_of(before)
        batch = self.collate(self._read(request.indices))
        return WholeBatch(request, row_data.digest(batch), *self._start, batch)

    @functools.cached_property
    def _may_skip_rows(self) -> bool:
        """Any other collator may use a worker's generators or its id, so there it must get all rows."""
        can_collate = self.is_rowwise or get_worker_info() is None
        if self._parts == 1 or not can_collate:
            return False
        if self._declared is not None:
            return self._declared
        return _reads_rows_apart(self.dataset) and not generators.holds_generator(self.dataset)

    def _first_sample(self, request: Request) -> bytes | None:
        """Ranks that read only their own rows would never see that they have split or shuffled the dataset otherwise.

        If reading changes the dataset, only the index of a `random_split` is compared.
        """
        is_first, self._is_first = self._is_first, False
        if not (is_first and self._trials):
            return None
        if not self._trials.is_suspect():
            return self.sample(request)
        return row_data.digest(self.dataset.indices[request.indices[0]]) if type(self.dataset) is Subset else None

    def sample(self, request: Request) -> bytes:
        """Of its tensors and arrays alone, if it has any. A file's path beside them may be in a folder of this host."""
        with generators.seeded(0):
            row = self._read(request.indices[:1])
        return row_data.digest([x for _, x in row_data.fields(row) if isinstance(x, Tensor | np.ndarray)] or row)

    def _depends_on_order(self, request: Request, rows: list[Any]) -> bool:
        indices = request.indices[request.own]
        return self._trials is not None and self._trials.depends_on_order(lambda at: self._read([indices[at]])[0], rows)

    def _depends_on_reads(self, request: Request) -> bool:
        """The same trial for a dataset that draws, which gets the same numbers at each read."""

        def read(_: int) -> Any:
            with generators.seeded(0):
                return self._read(request.indices[:1])

        trials = self._trials
        return trials is not None and trials.is_suspect() and trials.depends_on_order(read, [read(0)])

    def own_rows(self, request: Request) -> list[Any]:
        with generators.seeded(request.seed) if self._declared else contextlib.nullcontext():
            return self._read(indices) if (indices := request.indices[request.own]) else []

    def _read(self, indices: list[Any]) -> Any:
        read_all = getattr(self.dataset, "__getitems__", None)
        return read_all(indices) if read_all else [self.dataset[index] for index in indices]

    def _part(self, request: Request, rows: Any) -> OwnRows | None:
        """None if the rows cannot travel or be joined, as when `__getitems__` returns a finished batch."""
        if type(rows) is not list or len(rows) != len(request.indices[request.own]):
            return None
        sizes = list(map(row_data.sizes_of, rows)) if self.is_rowwise else []
        is_even = self.is_known and bool(sizes) and all(each == sizes[0] for each in sizes)
        batch = self.collate(list(map(_detached, rows))) if is_even else None
        if is_even and not row_data.has_only_tensors(batch, len(rows)):
            batch = None
        try:
            largest = [(sizes[position], row_data.dumps(rows[position])) for position in row_data.largest(sizes)]
            pickled = None if batch is not None and self.collate is default_collate else row_data.dumps(rows)
        except (pickle.PicklingError, TypeError, AttributeError):
            return None
        return OwnRows(request, row_data.digest(rows), pickled, largest, batch)


def _detached(row: Any) -> Any:
    """Some collators assign to a row's fields."""
    return dict(row) if type(row) is dict else row


def _reads_rows_apart(dataset: Any) -> bool:
    """Like a collator, an unknown `__getitems__` may pad or scale each row by the others that it is asked for."""
    read_all = getattr(dataset, "__getitems__", None)
    match read_all and row_data.name_of(read_all):
        case "torch.utils.data.dataset.Subset.__getitems__":
            return _reads_rows_apart(dataset.dataset)
        case "torch.utils.data.dataset.StackDataset.__getitems__":
            parts = dataset.datasets
            return all(map(_reads_rows_apart, parts.values() if isinstance(parts, dict) else parts))
        case "datasets.arrow_dataset.Dataset.__getitems__":
            return dataset.format["type"] != "custom"  # the function of `with_transform` gets all rows at once
    return not read_all


def _declaration(dataset: Any) -> bool | None:
    own, inner = (
        getattr(dataset, row_data.ROWWISE, None),
        getattr(dataset, "__dict__", {}).get("dataset"),
    )  # of a Subset
    return own if isinstance(own, bool) else None if inner is None else _declaration(inner)


def start_worker(initialize: Callable[[int], None] | None, worker: int) -> None:
    """The user's code looks for its dataset in the worker's info, and not for our reader."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if initialize is not None:
        initialize(worker)
