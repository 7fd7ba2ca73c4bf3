"""A barrier in the store, at a few operations for each rank however many there are."""

import torch.distributed as dist

from shardwise.comm.job.peers import Peers

_OBJECTION = 2**32  # one counter holds both the arrivals and the objections


class Meeting:
    """Of `size` ranks, which pass the same `name`, unused so far. A `Watchdog` does the waiting: `poll(attend)`.

    A rank may object. Once all have come, each knows whether any did.
    """

    def __init__(self, peers: Peers, name: str, size: int, objects: bool = False) -> None:
        self._peers, self._key, self._size = peers, f"came/{name}", size
        self._vote = 1 + objects * _OBJECTION
        self._tally = 0  # until this rank has arrived

    @property
    def has_objection(self) -> bool:
        return self._tally >= _OBJECTION

    @property
    def _is_full(self) -> bool:
        return self._tally % _OBJECTION >= self._size

    def arrive(self) -> bool:
        """Counts this rank, once. Returns whether the store has answered."""
        if not self._tally:
            self._peers.use_store(self._count)
        return bool(self._tally)

    def attend(self) -> bool:
        """Arrives, and returns whether all have."""
        if not self._is_full:
            self._peers.use_store(self._count)
        return self._is_full

    def _count(self, store: dist.Store) -> None:
        # Noted here and not by the caller, which may have given up on a slow store and will try again.
        self._tally = store.add(self._key, 0 if self._tally else self._vote)
