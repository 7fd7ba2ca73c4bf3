"""The transport among CPU ranks that share no memory."""

import ctypes
import datetime
import functools
import mmap
import struct
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.base.memory import is_dense
from shardwise.base.modes import state
from shardwise.comm.collectives.signature import Signature, agree, disagreement, seal
from shardwise.comm.collectives.transport.backend import SMALL_BYTES, BackendTransport
from shardwise.comm.collectives.transport.elements import as_bytes, assign, assign_bytes, combine
from shardwise.comm.collectives.transport.spans import ALIGNMENT
from shardwise.comm.job import environment, gloo_setup
from shardwise.comm.job.watchdog import FIRST_LOOK_SECONDS, Watchdog
from shardwise.comm.job.world import World

_HEADER = struct.Struct("qqq8x")  # of an envelope: the seal, and a control message's length
# The room in all envelopes together: if they travel at their full size, and if only what they hold does.
_PADDED_BYTES, _TRIMMED_BYTES = 2**14, 2**21
_LEAST_ROOM = 192
_STRAIGHT_BYTES = 2**18  # a shard that is worth a message of its own
_MOST_STRAIGHT = 4  # ranks. Each step of it has an empty message for every other pair.


class GlooTransport(BackendTransport):
    """A Gloo group of our own, so that the user's collectives and ours cannot interleave."""

    name = "gloo"
    staged_bytes = 2**21  # Gloo stages the rows once more, so whole ones would triple the memory

    def __init__(self, world: World, channel: str, ranks: tuple[int, ...], watchdog: Watchdog) -> None:
        self._is_large = gloo_setup.is_large(len(ranks))
        self._trims = gloo_setup.takes_short_messages() and not self._is_large
        room = (_TRIMMED_BYTES if self._trims else _PADDED_BYTES) // len(ranks)
        self._room = max(room // ALIGNMENT * ALIGNMENT, _LEAST_ROOM)
        self._step = _HEADER.size + self._room
        self._inbox = mmap.mmap(-1, len(ranks) * self._step, access=mmap.ACCESS_COPY)  # unused pages cost nothing
        self._must_compare = False
        store = dist.PrefixStore(channel, world.store)
        never = environment.LONGEST_TIMEOUT  # the watchdog keeps time
        with gloo_setup.making_groups(world.size, lazy=self._is_large):
            group = watchdog.call(lambda: dist.ProcessGroupGloo(store, ranks.index(world.rank), len(ranks), never))
        super().__init__(world, channel, ranks, group, torch.device("cpu"))
        if self._is_large:  # connects the pairs while all are here, since that takes the store
            watchdog.call(lambda: self._gather_by_doubling(self._buffer(self.size, 1)))

    # Gloo ends the process if a message is longer than its receiver expects. So a call begins with a round of
    # envelopes, whose room is fixed. Each holds a rank's seal, and its data too if that fits.

    def begin(self, signature: Signature, history: int, checked: bool) -> None:
        super().begin(signature, history, checked)
        self._must_compare = checked or state.compares

    def agreed_group(self) -> Any:
        if self._must_compare:
            self._gather_in_envelopes(self._buffer(0))
        return self.group

    def _gather_in_envelopes(self, data: Tensor, length: int = 0) -> Tensor:
        """Every rank's `data`, a row of bytes. The next round overwrites them."""
        envelopes = self._envelopes(length)
        assign(envelopes[self.index, _HEADER.size : _HEADER.size + len(data)], data)
        if self._is_large:
            self.watchdog().call(lambda: self._gather_by_doubling(envelopes))
        else:
            self._post(envelopes[self.index, : self._sent_bytes(len(data))].expand(self.size - 1, -1), envelopes)
        self._compare_seals()
        return envelopes[:, _HEADER.size : _HEADER.size + len(data)]

    def _scatter_in_envelopes(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """Every rank's `shards[index]`. The next round overwrites them."""
        envelopes, mine = self._envelopes(0), shards[self.index].detach()
        sent = self._buffer(self.size - 1, self._sent_bytes(max(shard.nbytes for shard in shards)))
        sent[:, : _HEADER.size] = envelopes[self.index, : _HEADER.size]
        for envelope, shard in zip(sent, [*shards[: self.index], *shards[self.index + 1 :]]):
            assign(envelope[_HEADER.size : _HEADER.size + shard.nbytes], as_bytes(shard))
        self._post(sent, envelopes)
        self._compare_seals()
        rows = envelopes[:, _HEADER.size : _HEADER.size + mine.nbytes].view(mine.dtype)
        return [mine if rank == self.index else row.view(mine.shape) for rank, row in enumerate(rows)]

    def _envelopes(self, length: int) -> Tensor:
        """A row for each rank, with this one's header filled in."""
        _HEADER.pack_into(self._inbox, self._step * self.index, *seal(self.signature, self.history), length)
        return torch.frombuffer(self._inbox, dtype=torch.uint8).view(self.size, self._step)

    def _sent_bytes(self, used: int) -> int:
        return _HEADER.size + used if self._trims else self._step

    def _post(self, sent: Tensor, envelopes: Tensor) -> None:
        """Sends a row of `sent` to each other rank, and receives theirs into their rows of `envelopes`."""
        sends = [sent.shape[1] * (rank != self.index) for rank in range(self.size)]
        rooms = [self._step * (rank != self.index) for rank in range(self.size)]
        if self.index:  # Gloo's rooms adjoin, so this rank's own row counts as the unused end of the one before
            rooms[self.index - 1] += self._step
        inbox, outbox = envelopes[0 if self.index else 1 :].view(-1), sent.contiguous().view(-1)
        self.finish(self.group.alltoall_base(inbox, outbox, rooms, sends, dist.AllToAllOptions()))

    def _compare_seals(self) -> None:
        """After the first round of a call."""
        must_compare, self._must_compare = self._must_compare, False
        if must_compare and not agree([header[:2] for header in self._headers()]):
            raise disagreement(self.ranks, self.exchange(self.description()))

    def _headers(self) -> list[tuple[int, int, int]]:
        return [_HEADER.unpack_from(self._inbox, start) for start in range(0, len(self._inbox), self._step)]

    # Gloo's rings take a step per rank. For little data, one step straight to every peer is quicker. In a
    # large group that would take a socket for each, so there it is a step for each power of two.

    def all_reduce(self, tensor: Tensor, op: str) -> Tensor:
        # Gathering whole tensors saves a step. Between two ranks it also sends no more than a ring.
        if not 0 < tensor.nbytes <= (self._room if self.size == 2 else min(self._room, SMALL_BYTES)):
            return super().all_reduce(tensor, op)
        parts = self._gather_in_envelopes(as_bytes(tensor)).view(tensor.dtype).unbind()
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        combine(parts, op, out=result.view(-1))
        return result

    def sums_natively(self, tensor: Tensor) -> bool:
        return tensor.nbytes > (_TRIMMED_BYTES if self._trims else SMALL_BYTES) and super().sums_natively(tensor)

    def gather_rows(self, rows: Tensor) -> None:
        mine = rows[self.index]
        if mine.nbytes <= self._room:
            rows.copy_(self._gather_in_envelopes(mine))
        elif self._is_large and mine.nbytes <= SMALL_BYTES:
            self.agreed_group()
            self.watchdog().call(lambda: self._gather_by_doubling(rows))
        else:
            super().gather_rows(rows)

    def reduce_scatter(self, shards: Sequence[Tensor], op: str) -> Tensor:
        if not self._is_large and max(shard.nbytes for shard in shards) <= self._room:
            mine = shards[self.index]
            return combine(self._scatter_in_envelopes(shards), op, out=mine.new_empty(mine.shape))
        if self._goes_straight(shards):
            return self._reduce_straight([shards], op)[0]
        return super().reduce_scatter(shards, op)

    # Gloo's all-gather copies through a buffer of its own, and a list of tensors has to be packed first. Those copies
    # cost more than the sockets do. Among a few ranks, a large shard goes from where it lies to where it belongs.

    def _goes_straight(self, members: Sequence[Tensor]) -> bool:
        return self.size <= _MOST_STRAIGHT and min(member.nbytes for member in members) >= _STRAIGHT_BYTES

    def all_gather_many(self, mine: Sequence[Tensor], outs: Sequence[Sequence[Tensor]]) -> None:
        straight = list(map(self._goes_straight, outs))
        if packed := [index for index, goes in enumerate(straight) if not goes]:
            super().all_gather_many([mine[index] for index in packed], [outs[index] for index in packed])
        self._send_straight(
            [[as_bytes(own)] * self.size for own in compress(mine, straight)], [*compress(outs, straight)]
        )
        for own, members in compress(zip(mine, outs), straight):
            assign(members[self.index], own)

    def reduce_scatter_many(self, shards: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        straight = list(map(self._goes_straight, shards))
        packed = [members for members, goes in zip(shards, straight) if not goes]
        small = iter(super().reduce_scatter_many(packed) if packed else ())
        large = iter(self._reduce_straight([*compress(shards, straight)], "sum"))
        return [next(large if goes else small) for goes in straight]

    def _reduce_straight(self, shards: Sequence[Sequence[Tensor]], op: str) -> list[Tensor]:
        mine = [members[self.index].detach() for members in shards]
        terms = [[own if rank == self.index else own.new_empty(own.shape) for rank in range(self.size)] for own in mine]
        self._send_straight(shards, terms)
        return [combine(each, op, out=each[0 if self.index else 1]) for each in terms]  # into a term that is read first

    def _send_straight(self, sends: Sequence[Sequence[Tensor]], receives: Sequence[Sequence[Tensor]]) -> None:
        """An all-to-all for each pair of lists, which leaves out this rank's own entry."""
        started = []
        for departures, arrivals in zip(sends, receives):
            for step in range(1, self.size):
                target, source = (self.index + step) % self.size, (self.index - step) % self.size
                sent, arrival = as_bytes(departures[target]), arrivals[source]
                room = as_bytes(arrival) if is_dense(arrival) else self._buffer(arrival.nbytes)
                sizes = [
                    [len(x) * (rank == peer) for rank in range(self.size)]
                    for x, peer in ((room, source), (sent, target))
                ]
                started.append(
                    (self.agreed_group().alltoall_base(room, sent, *sizes, dist.AllToAllOptions()), arrival, room)
                )
        for work, arrival, room in started:
            self.finish(work)
            if not is_dense(arrival):
                assign_bytes(arrival, room)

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
        fits = 0 < len(data) <= self._room
        self._gather_in_envelopes(
            torch.frombuffer(bytearray(data), dtype=torch.uint8) if fits else self._buffer(0), len(data)
        )
        sizes = [size for _, _, size in self._headers()]
        if max(sizes) > self._room:
            return self._gather_messages(data, sizes)
        offsets = range(_HEADER.size, len(self._inbox), self._step)
        return [self._inbox[offset : offset + size] for offset, size in zip(offsets, sizes)]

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
