"""`save`: each rank writes one file, and the first commits them all."""

from __future__ import annotations

import contextlib
import functools
import os
from concurrent.futures import Future
from typing import Any, Literal, overload

import torch
from torch import Tensor

from shardwise.base import checks
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.memory import HOST, fresh_copy
from shardwise.checkpoint import assignment, divergence
from shardwise.checkpoint.background import raise_unseen, start_background_save, wait_for_background_save
from shardwise.checkpoint.coordinator import Coordinator
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format import manifest, tensor_file, values
from shardwise.checkpoint.format.folder import Draft, make_way, parse_path
from shardwise.checkpoint.format.tensor_file import FileRecord
from shardwise.checkpoint.huggingface import export
from shardwise.checkpoint.preemption import refuse_in_signal_handler
from shardwise.checkpoint.progress import Progress
from shardwise.checkpoint.state import random_state
from shardwise.checkpoint.state.snapshot import Snapshot
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import conform, layout_of, local_of, spec_of

Format = Literal["shardwise", "huggingface"]


@overload
def save(
    state: Any, path: str | os.PathLike[str], *, background: Literal[False] = ..., format: Format = ...
) -> None: ...
@overload
def save(state: Any, path: str | os.PathLike[str], *, background: Literal[True]) -> Future[None]: ...
def save(
    state: Any, path: str | os.PathLike[str], *, background: bool = False, format: Format = "shardwise"
) -> Future[None] | None:
    """Saves `state` and the random state in the folder `path`. Every rank calls it.

    `state` is a nested dict of tensors, modules, optimizers, anything with `state_dict`, and plain values. Whenever
    the job stops, `path` holds the earlier checkpoint or this one, whole. If another job is saving there, it waits.

    With `background`, returns a future as soon as the state is copied. With `format="huggingface"`, `state` is a
    model, and the folder is one that `from_pretrained` opens.

    Nothing is pickled. Containers may nest 64 levels deep. A plain value comes back exactly, or raises a TypeError:

    - None, numbers, strings, bytes, lists, tuples, sets, dicts, `Counter`, `deque`, paths, dtypes and devices are
      saved. Enums are refused, and so are subclasses of numbers, strings, sets and `deque`.
    - NumPy's arrays, scalars and masked arrays are saved, but not other subclasses, records or arrays of objects.
    - Named tuples are saved. So are `OrderedDict`, `defaultdict`, `torch.Size` and any other mapping, list or tuple `x`
      that `type(x)(items)` gives back, attributes included.
    - A `Partial` is saved as its total, and a sparse DTensor dense. Other sparse tensors, and `torch.qint8`, are
      refused.

    Tied weights and replicas are stored once, and so are DTensors on sub-meshes that agree. `torch.compile` and
    `checkpoint_wrapper` do not change the keys. Both `save` and `load` undo an earlier `unshard()`.

    The folder's lock is the file `shardwise.lock`, which exists only during a save. If its holder was killed on this
    host, the next save goes ahead at once. On another host, or without `flock`, it goes ahead once the file has not
    changed for 20 s. A job that was only frozen for that long raises when it wakes, and changes nothing. A background
    save waits for the lock before it returns.
    """
    refuse_in_signal_handler()
    failure = wait_for_background_save()
    coordinator = Coordinator()
    future = _save(state, path, background, format, coordinator)
    if failure is not None:  # only now, since this may be the job's last chance to save
        coordinator.attempt(raise_unseen, failure, f"This later save {'has begun' if future else 'is complete'}. ")
    return future


def _save(state: Any, path: Any, background: bool, format: str, coordinator: Coordinator) -> Future[None] | None:
    options = coordinator.gather(_checked_options, background, format)
    if other := next((rank for rank, own in enumerate(options) if own != options[0]), None):
        raise ShardwiseValueError(
            f"All ranks save one checkpoint together, so they pass the same options. Got {options[0]} on rank 0, and "
            f"{options[other]} on rank {other}."
        )
    with torch.no_grad():
        if format == "huggingface":
            model = coordinator.attempt(export.checked_model, state)
            divergence.refuse(dict(model.named_parameters()), coordinator)
            export.write(model, _begin_draft(path, coordinator), coordinator)
            return None
        job = _Save(state, path, coordinator, copy=background)
    if background:
        return start_background_save(functools.partial(job.write, quiet=True), job.draft)
    job.write(coordinator)
    return None


def _checked_options(background: bool, format: str) -> str:
    checks.expect_flags(background=background)
    if format not in ("shardwise", "huggingface"):
        raise ShardwiseValueError(f"Unknown format {format!r}. Use 'shardwise' or 'huggingface'.")
    if background and format != "shardwise":
        raise ShardwiseValueError("An export gathers tensors as it writes, so it cannot run in the background.")
    return f"background={bool(background)}, format={format!r}"


def _begin_draft(path: Any, coordinator: Coordinator) -> Draft:
    target = coordinator.attempt(parse_path, path)
    paths = coordinator.distinct(os.path.normpath(os.fsdecode(path)))
    if len(paths) > 1:
        shown = ", ".join(f"{text!r} on rank {ranks[0]}" for ranks, text in paths[:3])
        raise ShardwiseValueError(f"All ranks save one checkpoint together, so they pass the same path. Got {shown}.")
    begun: list[Draft] = []  # on the first rank

    def begin() -> list[str]:
        make_way(path)
        begun.append(Draft.begin(target, coordinator.patience))
        return begun[0].fields

    try:
        fields = coordinator.first(begin)
    except BaseException:
        for draft in begun:
            draft.close()
        raise
    return begun[0] if begun else Draft(*fields)


class _Save:
    """The constructor does all that needs the state or a collective, so `write` can run on another thread."""

    def __init__(self, state: Any, path: Any, coordinator: Coordinator, copy: bool) -> None:
        snapshot = coordinator.attempt(Snapshot, state)
        described = assignment.describe(snapshot.tensors, coordinator)
        self._assignment = assignment.assign(coordinator.distinct(described), coordinator)
        divergence.refuse(snapshot.tensors, coordinator)
        tree = coordinator.attempt(values.encode, snapshot.tree, self._assignment.renamed)
        self._state = values.merge(coordinator.distinct(tree), coordinator.size)
        self._random = _random_states(snapshot, coordinator)
        # Sorted, since the ranks' dicts may differ in order.
        local = {name: _summed_shard(snapshot.tensors[name]) for name in sorted(snapshot.tensors)}
        self._shards = coordinator.attempt(self._own_shards, local, copy)
        self.draft = _begin_draft(path, coordinator)

    def _own_shards(self, local: dict[str, Tensor], copy: bool) -> dict[str, Tensor]:
        shards = {}
        for stored_name, (name, rows) in self._assignment.mine.items():
            shard = local[name] if rows is None else local[name].narrow(0, *rows)
            shards[stored_name] = fresh_copy(shard, HOST) if copy else shard
        return dict(sorted(shards.items(), key=lambda item: -item[1].itemsize))  # keeps every tensor aligned

    def write(self, coordinator: Coordinator, quiet: bool = False) -> None:
        with contextlib.closing(self.draft):
            records = coordinator.gather(self._write_file, coordinator.rank, quiet)
            coordinator.first(
                self._commit, {rank: FileRecord(*record) for rank, record in enumerate(records) if record}, coordinator
            )

    def _write_file(self, rank: int, quiet: bool) -> FileRecord | None:
        shards, self._shards = self._shards, {}
        if not shards:
            return None
        if not self.draft.folder.is_dir():
            raise _not_shared(rank, self.draft)
        total = sum(shard.nbytes for shard in shards.values())
        with Progress(f"Saving {self.draft.target.name}", total, rank == 0 and not quiet) as progress:
            return tensor_file.write(self.draft.data_file(rank), shards, shards.values(), progress.advance, True)

    def _commit(self, records: dict[int, FileRecord], coordinator: Coordinator) -> None:
        self.draft.check_locks()  # before another job's clearing is taken for a fault of the file system
        present = set(os.listdir(self.draft.folder))
        for rank, record in records.items():
            if record.name not in present:
                raise _not_shared(rank, self.draft)
        position = {rank: index for index, rank in enumerate(records)}
        fields = {
            "ranks": coordinator.size,
            "files": [record._asdict() for record in records.values()],
            "grids": [
                {"shape": shape, "sharded": sharded, "cuts": shardings, "files": [position[rank] for rank in writers]}
                for shape, sharded, shardings, writers in self._assignment.grids
            ],
            "tensors": self._assignment.tensors,
            "state": self._state,
            "random": self._random,
        }
        self.draft.put(manifest.NAME, manifest.dumps(fields))
        self.draft.publish()


def _summed_shard(tensor: Tensor) -> Tensor:
    """This rank's shard, after any pending sum or other reduction."""
    if not isinstance(tensor, DTensor):
        return tensor
    if layout_of(tensor).partial:
        return conform(tensor, spec_of(tensor).with_layout(layout_of(tensor).without_pending()))
    return local_of(tensor)


def _random_states(snapshot: Snapshot, coordinator: Coordinator) -> dict[str, Any]:
    own = random_state.capture_with_seeds(random_state.devices_of(snapshot.tensors.values()))
    forks: dict[str, list[tuple[list[int], Any]]] = {}
    for ranks, states in coordinator.distinct({name: values.encode(state, {}) for name, state in own.items()}):
        for name, state in states.items():
            forks.setdefault(name, []).append((ranks, state))
    return {name: values.fork(versions, coordinator.size) for name, versions in forks.items()}


def _not_shared(rank: int, draft: Draft) -> CheckpointError:
    return CheckpointError(
        f"Rank {rank} and rank 0 do not see the same files in {draft.target}. Save on a file system that all ranks "
        "share. The earlier checkpoint, if there was one, is unchanged."
    )
