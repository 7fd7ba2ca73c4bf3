"""`save`: each rank writes one file, and the first commits them all."""

from __future__ import annotations

import logging
import os
import threading
from concurrent.futures import Future
from typing import Any, Literal, overload

import torch
from torch import Tensor

from shardwise.base.errors import ShardwiseValueError
from shardwise.base.memory import HOST, fresh_copy
from shardwise.checkpoint import assignment, manifest, random_state, tensor_file, values
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.folder import Draft, parse_path
from shardwise.checkpoint.progress import Progress
from shardwise.checkpoint.snapshot import Snapshot
from shardwise.checkpoint.team import BackgroundTeam, Team
from shardwise.checkpoint.tensor_file import FileRecord
from shardwise.tensor import autograd, redistribute
from shardwise.tensor.dtensor import DTensor

Format = Literal["shardwise", "huggingface"]

_writer: threading.Thread | None = None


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
    the job stops, `path` holds the earlier checkpoint or this one, whole.

    With `background`, returns a future as soon as the state is copied. With `format="huggingface"`, `state` is a
    model, and the folder is one that `from_pretrained` opens.
    """
    wait_for_background_save()
    team = Team()
    team.attempt(_check_options, background, format)
    with torch.no_grad():
        if format == "huggingface":
            from shardwise.checkpoint.export import export

            export(state, path, team)
            return None
        job = _Save(state, path, team, copy=background)
    if background:
        return _start(job)
    job.write(team)
    return None


def wait_for_background_save() -> None:
    """Saves and loads keep their program order, and at most one copy of the state waits in memory."""
    if _writer is not None and _writer is not threading.current_thread():
        _writer.join()


def _check_options(background: bool, format: str) -> None:
    if format not in ("shardwise", "huggingface"):
        raise ShardwiseValueError(f"Unknown format {format!r}. Use 'shardwise' or 'huggingface'.")
    if background and format != "shardwise":
        raise ShardwiseValueError("An export gathers tensors as it writes, so it cannot run in the background.")


def begin_draft(path: Any, team: Team) -> Draft:
    target = team.attempt(parse_path, path)
    paths = team.distinct(os.path.normpath(path))
    if len(paths) > 1:
        shown = ", ".join(f"{text!r} on rank {ranks[0]}" for ranks, text in paths[:3])
        raise ShardwiseValueError(f"All ranks save one checkpoint together, so they pass the same path. Got {shown}.")
    return Draft(*team.first(lambda: Draft.begin(target).fields))


class _Save:
    """Making one does all that needs the state or the collectives. `write` needs neither."""

    def __init__(self, state: Any, path: Any, team: Team, copy: bool) -> None:
        snapshot = team.attempt(Snapshot, state)
        described = assignment.describe(snapshot.tensors, team)
        self._plan = assignment.assign(team.distinct(described), team)
        tree = team.attempt(values.encode, snapshot.tree, self._plan.renamed)
        self._state = values.merge(team.distinct(tree), team.size)
        self._random = _random_states(snapshot, team)
        # Sorted, since the ranks' dicts may differ in order.
        local = {name: settled_local(snapshot.tensors[name]) for name in sorted(snapshot.tensors)}
        self._pieces = team.attempt(self._own_pieces, local, copy)
        self.draft = begin_draft(path, team)

    def _own_pieces(self, local: dict[str, Tensor], copy: bool) -> dict[str, Tensor]:
        pieces = {}
        for stored_name, (name, rows) in self._plan.mine.items():
            piece = local[name] if rows is None else local[name].narrow(0, *rows)
            pieces[stored_name] = fresh_copy(piece, HOST) if copy else piece
        return dict(sorted(pieces.items(), key=lambda item: -item[1].itemsize))  # keeps every tensor aligned

    def write(self, team: Team, quiet: bool = False) -> None:
        try:
            records = team.exchange(team.attempt(self._write_file, team.rank, quiet))
            team.first(self._commit, {rank: FileRecord(*record) for rank, record in enumerate(records) if record}, team)
        except Exception:
            if team.rank == 0:
                self.draft.clear_leftovers()
            raise

    def _write_file(self, rank: int, quiet: bool) -> FileRecord | None:
        pieces, self._pieces = self._pieces, {}
        if not pieces:
            return None
        if not self.draft.folder.is_dir():
            raise _not_shared(rank, self.draft)
        total = sum(piece.nbytes for piece in pieces.values())
        with Progress(f"Saving {self.draft.target.name}", total, rank == 0 and not quiet) as progress:
            return tensor_file.write(self.draft.data_file(rank), pieces, pieces.values(), progress.advance, True)

    def _commit(self, records: dict[int, FileRecord], team: Team) -> None:
        present = set(os.listdir(self.draft.folder))
        for rank, record in records.items():
            if record.name not in present:
                raise _not_shared(rank, self.draft)
        position = {rank: index for index, rank in enumerate(records)}
        fields = {
            "ranks": team.size,
            "files": [record._asdict() for record in records.values()],
            "grids": [
                {"shape": shape, "sharded": sharded, "cuts": cuts, "files": [position[rank] for rank in writers]}
                for shape, sharded, cuts, writers in self._plan.grids
            ],
            "tensors": self._plan.tensors,
            "state": self._state,
            "random": self._random,
        }
        self.draft.put(manifest.NAME, manifest.dumps(fields))
        self.draft.publish()


def settled_local(tensor: Tensor) -> Tensor:
    """This rank's piece, after any reduction that is still owed."""
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor._layout.partial:
        return redistribute.conform(tensor, tensor._spec.with_layout(tensor._layout.settled()))
    return autograd.local_of(tensor)


def _random_states(snapshot: Snapshot, team: Team) -> dict[str, Any]:
    own = random_state.capture(random_state.devices_of(snapshot.tensors.values()))
    forks: dict[str, list[tuple[list[int], Any]]] = {}
    for ranks, states in team.distinct({name: values.encode(state, {}) for name, state in own.items()}):
        for name, state in states.items():
            forks.setdefault(name, []).append((ranks, state))
    return {name: values.fork(versions, team.size) for name, versions in forks.items()}


def _not_shared(rank: int, draft: Draft) -> CheckpointError:
    return CheckpointError(
        f"Rank {rank} and rank 0 do not see the same files in {draft.target}. Save on a file system that all ranks "
        "share, and from one job at a time. The earlier checkpoint, if there was one, is unchanged."
    )


def _start(job: _Save) -> Future[None]:
    global _writer
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    team = BackgroundTeam(job.draft.token)

    def run() -> None:
        try:
            try:
                job.write(team, quiet=True)
            finally:
                team.close()
        except BaseException as error:
            logging.getLogger("shardwise").error("The background save to %s failed: %s", job.draft.target, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    _writer = threading.Thread(target=run, name="shardwise-save")  # no daemon: an exit waits for it
    _writer.start()
    return future
