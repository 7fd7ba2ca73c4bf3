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
from shardwise.comm.job import environment
from shardwise.comm.job.watchdog import FIRST_LOOK_SECONDS, Watchdog
from shardwise.comm.job.world import World

_SEAL = struct.Struct("qq")
_SHORT_MESSAGE = struct.Struct("q248s")  # a control message's length, and its start


class GlooTransport(BackendTransport):
    """A Gloo group of our own, so that the user's collectives and ours cannot interleave."""

    name = "gloo"
    staged_bytes = 2**21  # Gloo stages the rows once more, so whole ones would triple the memory

    def __init__(self, world: World, channel: str, ranks: tuple[int, ...], watchdog: Watchdog) -> None:
        # Gloo would hold the store while it waits for a late rank, so first wait for all to come.
        keys = [f"{channel}/came/{rank}" for rank in ranks]
        mine = keys[ranks.index(world.rank)]
        watchdog.poll(lambda: world.peers.use_store(lambda store: store.add(mine, 1)))
        watchdog.poll(lambda: world.peers.use_store(lambda store: store.check(keys)))
        store = dist.PrefixStore(channel, world.store)
        never = environment.LONGEST_TIMEOUT  # the watchdog keeps time
        with environment.gloo_interface(world.size):
            group = watchdog.call(lambda: dist.ProcessGroupGloo(store, ranks.index(world.rank), len(ranks), never))
        super().__init__(world, channel, ranks, group, torch.device("cpu"))

    def begin(self, signature: Signature, checked: bool) -> None:
        super().begin(signature, checked)
        if checked:
            digests, balances = zip(*map(_SEAL.unpack, self.exchange(_SEAL.pack(*seal(signature)))))
            if len(set(digests)) > 1 or sum(balances) % BALANCE_MODULUS:
                raise disagreement(self.ranks, self.exchange(describe(signature).encode(errors="replace")))

    # Gloo's rings take a step per rank. For little data, one step straight to every peer is quicker.

    def sums_natively(self, tensor: Tensor) -> bool:
        return tensor.nbytes > SMALL_BYTES and super().sums_natively(tensor)

    def gather_rows(self, rows: Tensor) -> None:
        mine = rows[self.index]
        if mine.nbytes > SMALL_BYTES:
            super().gather_rows(rows)
        else:
            self.finish(self.group.alltoall_base(rows, mine.repeat(self.size, 1), [], [], dist.AllToAllOptions()))

    def exchange(self, data: bytes) -> list[bytes]:
        starts = self._gather_messages(_SHORT_MESSAGE.pack(len(data), data), [_SHORT_MESSAGE.size] * self.size)
        heads = [_SHORT_MESSAGE.unpack(start) for start in starts]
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
