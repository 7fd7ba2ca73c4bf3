"""The ranks that save or load together. A step that fails on one of them raises on all."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from shardwise.base import errors
from shardwise.base.errors import ShardwiseError, ShardwiseRuntimeError
from shardwise.base.memory import HOST
from shardwise.base.text import name_ranks
from shardwise.checkpoint import errors as checkpoint_errors
from shardwise.checkpoint.errors import CheckpointOSError
from shardwise.comm.collectives import agreement
from shardwise.comm.collectives.group import group_of
from shardwise.comm.job import environment, world
from shardwise.comm.job.faults import CollectiveTimeoutError, CommunicationError, PeerError

T = TypeVar("T")

_ERRORS = vars(errors) | vars(checkpoint_errors)


class Coordinator:
    """`ranks`; by default all ranks of the job, or this process alone. `rank` counts within it. Messages are JSON."""

    def __init__(self, ranks: Sequence[int] | None = None) -> None:
        alone = not dist.is_initialized() and environment.rank_and_size()[1] == 1
        self._world = None if alone else world.join(HOST)
        own, size = (0, 1) if self._world is None else (self._world.rank, self._world.size)
        self.ranks = tuple(ranks or range(size))
        if own not in self.ranks:
            raise ShardwiseRuntimeError(f"Rank {own} holds no part of this model. Save it on {name_ranks(self.ranks)}.")
        self.rank, self.size = self.ranks.index(own), len(self.ranks)

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message."""
        return [message] if self.size == 1 else [json.loads(data) for data in self._swap(json.dumps(message).encode())]

    def distinct(self, message: Any) -> list[tuple[list[int], Any]]:
        """Each different message, with the ranks that passed it. Only one of those sends it."""
        if self.size == 1:
            return [([0], message)]
        versions = agreement.distinct(json.dumps(message).encode(), self._swap, self.rank)
        return [(ranks, json.loads(data)) for ranks, data in versions]

    def attempt(self, step: Callable[..., T], *arguments: Any) -> T:
        """Runs `step`, which must not communicate, and returns when it has succeeded on every rank."""
        result: Any = None
        error: ShardwiseError | None = None
        try:
            result = step(*arguments)
        except Exception as caught:
            error = _as_ours(caught)
        faults = self.exchange(error and [type(error).__name__, str(error), getattr(error, "errno", None)])
        if error is not None:
            raise error
        for rank, fault in zip(self.ranks, faults):
            if fault is not None:
                remote = _ERRORS.get(fault[0], ShardwiseRuntimeError)(f"On rank {rank}: {fault[1]}")
                if isinstance(remote, OSError):
                    remote.errno = fault[2]
                raise remote
        return result

    def first(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Runs `step` on the first rank, and gives every rank its result."""
        return self.exchange(self.attempt(lambda: step(*arguments) if self.rank == 0 else None))[0]

    def _swap(self, data: bytes) -> list[bytes]:
        return group_of(self.ranks, HOST).exchange(data)


class BackgroundCoordinator(Coordinator):
    """A team for another thread. It sends text through the job's store: collectives belong to the training loop."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._prefix, self._round = f"checkpoint/{name}", 0

    def _swap(self, data: bytes) -> list[bytes]:
        try:
            self._post(data)
            return self._job.store.multi_get(self._await_posts())
        except dist.DistError as error:
            lost = CommunicationError(f"A background save cannot use the job's store: {error}")
            self._job.fail(lost)  # the only way left to tell the others
            raise lost from error

    def close(self) -> None:
        """The first rank may host the store, so it leaves last, and clears the messages."""
        if self.size > 1 and self._job.peers.failure is None:
            with contextlib.suppress(RuntimeError):  # the outcome of the save is known by now
                self._post(b"")
                if self.rank == 0:
                    self._await_posts()
                    for done in range(1, self._round + 1):
                        for key in self._keys(done):
                            self._job.store.delete_key(key)

    @property
    def _job(self) -> world.World:
        assert self._world is not None
        return self._world

    def _keys(self, round_: int) -> list[str]:
        return [f"{self._prefix}/{round_}/{rank}" for rank in range(self.size)]

    def _post(self, data: bytes) -> None:
        self._round += 1
        self._job.store.set(self._keys(self._round)[self.rank], data.decode())

    def _await_posts(self) -> list[str]:
        keys, store, start = self._keys(self._round), self._job.store, time.monotonic()
        while not store.check(keys):
            waited = time.monotonic() - start
            time.sleep(min(0.001 + waited / 10, 0.5))
            if waited > 0.5:
                lost = [rank for rank in range(self.size) if self._is_lost(rank) and not store.check([keys[rank]])]
                if lost:
                    raise PeerError(f"{name_ranks(lost).capitalize()} ended or failed during a background save.")
            if waited > self._job.timeout:
                late = name_ranks(rank for rank, key in enumerate(keys) if not store.check([key]))
                raise CollectiveTimeoutError(f"A background save waited {waited:.0f} s for {late}.")
        return keys

    def _is_lost(self, rank: int) -> bool:
        peers = self._job.peers
        status = peers.status_of(rank) if rank in peers.neighbours else None
        return rank != self.rank and (peers.has_ended(rank) or bool(status and status.failure))


def _as_ours(error: Exception) -> ShardwiseError:
    if isinstance(error, ShardwiseError):
        return error
    ours: ShardwiseError
    if isinstance(error, OSError):
        ours = CheckpointOSError(str(error))
        ours.errno = error.errno
    else:
        ours = ShardwiseRuntimeError(f"{type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours
