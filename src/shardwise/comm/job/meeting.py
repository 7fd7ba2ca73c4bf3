"""A barrier in the store, at a few operations for each rank however many there are."""

import torch.distributed as dist

from shardwise.comm.job.peers import Peers


class Meeting:
    """Of `size` ranks, which pass the same `name`, unused so far. A `Watchdog` does the waiting: `poll(attend)`."""

    def __init__(self, peers: Peers, name: str, size: int) -> None:
        self._peers, self._key, self._size = peers, f"came/{name}", size
        self._has_arrived = self._is_full = False

    def arrive(self) -> bool:
        """Counts this rank, once. Returns whether the store has answered."""
        if not self._has_arrived:
            self._peers.use_store(self._count)
        return self._has_arrived

    def attend(self) -> bool:
        """Arrives, and returns whether all have."""
        if not self._is_full and self.arrive():
            self._peers.use_store(self._count)
        return self._is_full

    def _count(self, store: dist.Store) -> None:
        # Noted here and not by the caller, which may have given up on a slow store and will try again.
        self._is_full = store.add(self._key, 0 if self._has_arrived else 1) >= self._size
        self._has_arrived = True
