"""The transport among CPU ranks that share no memory."""

import ctypes
import datetime
import functools
import struct
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.comm.collectives.signature import BALANCE_MODULUS, Signature, describe, disagreement, seal
from shardwise.comm.collectives.transport.backend import SMALL_BYTES, BackendTransport
from shardwise.comm.collectives.transport.interface import Transport
from shardwise.comm.job import environment, gloo_setup
from shardwise.comm.job.watchdog import FIRST_LOOK_SECONDS, Watchdog
from shardwise.comm.job.world import World

_SEAL = struct.Struct("qq")
_SHORT_MESSAGE = struct.Struct("q248s")  # a control message's length, and its start


class GlooTransport(BackendTransport):
    """A Gloo group of our own, so that the user's collectives and ours cannot interleave."""

    name = "gloo"
    staged_bytes = 2**21  # Gloo stages the rows once more, so whole ones would triple the memory

    def __init__(self, world: World, channel: str, ranks: tuple[int, ...], watchdog: Watchdog) -> None:
        self._is_large = gloo_setup.is_large(len(ranks))
        store = dist.PrefixStore(channel, world.store)
        never = environment.LONGEST_TIMEOUT  # the watchdog keeps time
        with gloo_setup.making_groups(world.size, lazy=self._is_large):
            group = watchdog.call(lambda: dist.ProcessGroupGloo(store, ranks.index(world.rank), len(ranks), never))
        super().__init__(world, channel, ranks, group, torch.device("cpu"))
        if self._is_large:  # connects the pairs while all are here, since that takes the store
            watchdog.call(lambda: self._gather_by_doubling(self._buffer(self.size, 1)))

    def begin(self, signature: Signature, checked: bool) -> None:
        super().begin(signature, checked)
        if checked:
            compare_signatures(self)

    # Gloo's rings take a step per rank. For little data, one step straight to every peer is quicker. In a
    # large group that would take a socket for each, so there it is a step for each power of two.

    def sums_natively(self, tensor: Tensor) -> bool:
        return tensor.nbytes > SMALL_BYTES and super().sums_natively(tensor)

    def gather_rows(self, rows: Tensor) -> None:
        mine = rows[self.index]
        if mine.nbytes > SMALL_BYTES:
            super().gather_rows(rows)
        elif self._is_large:
            self.watchdog().call(lambda: self._gather_by_doubling(rows))
        else:
            self.finish(self.group.alltoall_base(rows, mine.repeat(self.size, 1), [], [], dist.AllToAllOptions()))

    def _gather_by_doubling(self, rows: Tensor) -> None:
        """Bruck's all-gather: a rank that has the next n rows gets the n after those from the rank n places on.

        It blocks, and is for a thread of its own: a wait for a send or receive that times out closes Gloo's sockets.
        """
        own_first, have = rows.data.roll(-self.index, 0), 1
        while have < self.size:
            count = min(have, self.size - have)
            sent = self.group.send([own_first[:count]], (self.index - have) % self.size, 0)
            received = self.group.recv([own_first[have : have + count]], (self.index + have) % self.size, 0)
            sent.wait(), received.wait()
            have += count
        rows.data.copy_(own_first.roll(self.index, 0))

    def exchange(self, data: bytes) -> list[bytes]:
        starts = bytearray(_SHORT_MESSAGE.size * self.size)
        _SHORT_MESSAGE.pack_into(starts, _SHORT_MESSAGE.size * self.index, len(data), data)
        self.gather_rows(torch.frombuffer(starts, dtype=torch.uint8).view(self.size, -1))
        heads = list(_SHORT_MESSAGE.iter_unpack(starts))
        if all(size <= len(start) for size, start in heads):
            return [start[:size] for size, start in heads]
        return self._gather_messages(data, [size for size, _ in heads])

    def _gather_messages(self, data: bytes, sizes: list[int]) -> list[bytes]:
        messages = [bytearray(size) for size in sizes]
        messages[self.index][:] = data
        outs = [torch.frombuffer(message, dtype=torch.uint8) if message else self._buffer(0) for message in messages]
        self.all_gather(outs[self.index], outs)
        return [bytes(message) for message in messages]

    def finish(self, work: Any) -> None:
        try:
            if not self._has_finished(work, FIRST_LOOK_SECONDS):
                self.watchdog().until(functools.partial(self._has_finished, work))
        except BaseException:
            # Gloo cannot cancel work, and its destructor would wait for it at exit. So it is never destroyed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self.group, work)))
            raise

    def _has_finished(self, work: Any, seconds: float) -> bool:
        try:
            return work.wait(datetime.timedelta(seconds=seconds))
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return work.wait()
        except RuntimeError as error:
            raise self.watchdog().explain(str(error)) from error


def compare_signatures(transport: Transport) -> None:
    """Raises on all members unless they make the same call."""
    signature = transport.signature
    digests, balances = zip(*map(_SEAL.unpack, transport.exchange(_SEAL.pack(*seal(signature)))))
    if len(set(digests)) > 1 or sum(balances) % BALANCE_MODULUS:
        raise disagreement(transport.ranks, transport.exchange(describe(signature).encode(errors="replace")))
