"""Exchanging short texts through the job's store, for a thread that must leave collectives to the training loop."""

from __future__ import annotations

import contextlib

import torch.distributed as dist

from shardwise.comm.job import watchdog
from shardwise.comm.job.faults import CommunicationError
from shardwise.comm.job.world import World


class StoreExchange:
    """Among all ranks of the job. They pass the same `prefix`, unused so far. `purpose` is a noun, for messages."""

    def __init__(self, world: World, prefix: str, purpose: str) -> None:
        self._world, self._prefix, self._purpose = world, prefix, purpose
        self._round = 0

    def exchange(self, data: bytes) -> list[bytes]:
        """As `Group.exchange`, for UTF-8."""
        try:
            self._post(data)
            return self._world.store.multi_get(self._await_posts())
        except dist.DistError as error:
            lost = CommunicationError(f"{self._purpose.capitalize()} cannot use the job's store: {error}")
            self._world.fail(lost)  # the only way left to tell the others
            raise lost from error

    def close(self) -> None:
        """The first rank may host the store, so it leaves last, and clears the messages."""
        if self._world.peers.failure is None:
            with contextlib.suppress(RuntimeError):  # every exchange has had its outcome by now
                self._post(b"")
                if self._world.rank == 0:
                    self._await_posts()
                    for done in range(1, self._round + 1):
                        for key in self._keys(done):
                            self._world.store.delete_key(key)

    def _keys(self, round_: int) -> list[str]:
        return [f"{self._prefix}/{round_}/{rank}" for rank in range(self._world.size)]

    def _post(self, data: bytes) -> None:
        self._round += 1
        self._world.store.set(self._keys(self._round)[self._world.rank], data.decode())

    def _await_posts(self) -> list[str]:
        keys, world = self._keys(self._round), self._world
        watchdog.await_keys(world.peers, world.store, keys, self._purpose, world.timeout)
        return keys
