"""The transport among CPU ranks of one host.

Ranks move in rounds. In each, a rank writes its own slot, posts to every peer, waits for every peer, and reads their
slots. Rounds alternate between two sides of slots, so one meeting a round is enough: whoever has posted for round n has
finished reading round n - 1, whose side round n + 1 overwrites. The first round of a call also carries its signature.
"""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.comm.caller import caller
from shardwise.comm.signature import describe, disagreement, is_balanced, seal
from shardwise.comm.transport import semaphore
from shardwise.comm.transport.elements import assign, combine, same_elements
from shardwise.comm.transport.interface import Transport
from shardwise.comm.transport.segment import Segment, address_of
from shardwise.comm.transport.semaphore import post, try_wait
from shardwise.comm.watch import FIRST_LOOK_SECONDS
from shardwise.comm.world import World

# Up to here every rank reduces everything. PyTorch does that on one thread, so even a -0 or a NaN comes out the same.
_SMALL_BYTES = 32 * 1024
_DIGEST, _BALANCE, _LENGTH = range(3)  # the words of a header


class SharedMemoryTransport(Transport):
    name = "shm"

    def __init__(self, world: World, channel: str, ranks: tuple[int, ...], segment: Segment, may_spin: bool) -> None:
        super().__init__(world, channel, ranks)
        self._segment = segment
        self._may_spin = may_spin
        self._side = 0  # of the round to come
        self._others = [(self.index + step) % self.size for step in range(1, self.size)]
        self._outgoing = [segment.semaphore(self.index, other) for other in self._others]
        self._incoming = [segment.semaphore(other, self.index) for other in self._others]

    def all_reduce(self, tensor: Tensor, op: str) -> Tensor:
        segment, size, dtype = self._segment, tensor.nbytes, tensor.dtype
        in_pairs = self.size == 2 and op == "sum"  # sharing out the work would save nothing
        if size <= (segment.slot_bytes if in_pairs else _SMALL_BYTES):
            slots, shape = segment.slots[self._side], tensor.shape
            segment.write(slots[self.index], tensor, 0, size)
            self._open()
            return combine([segment.view(slot, dtype, shape) for slot in slots], op)
        result = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        reduce_chunk = self._reduce_whole_chunk if in_pairs else self._reduce_share_of_chunk
        for position, chunk in enumerate(result.view(-1).split(segment.slot_bytes // dtype.itemsize)):
            reduce_chunk(tensor, position * segment.slot_bytes, chunk, op)
        return result

    def _reduce_whole_chunk(self, tensor: Tensor, start: int, out: Tensor, op: str) -> None:
        segment, slots = self._segment, self._segment.slots[self._side]
        segment.write(slots[self.index], tensor, start, segment.slot_bytes)
        self._round(start)
        combine([segment.view(slot, out.dtype, out.shape) for slot in slots], op, out)

    def _reduce_share_of_chunk(self, tensor: Tensor, start: int, out: Tensor, op: str) -> None:
        """Each rank reduces one share in a first round, and all collect the shares in a second."""
        segment, slots = self._segment, self._segment.slots[self._side]
        share = -(-out.nbytes // (64 * self.size)) * 64
        segment.write(slots[self.index], tensor, start, segment.slot_bytes)
        self._round(start)
        shape = (max(0, min(share, out.nbytes - self.index * share)) // out.itemsize,)
        parts = [segment.view(slot + self.index * share, out.dtype, shape) for slot in slots]
        slots = segment.slots[self._side]
        combine(parts, op, segment.view(slots[self.index], out.dtype, shape))
        self._meet()
        for position, slot in enumerate(slots):
            segment.read(slot, out, position * share, share)

    def all_gather(self, mine: Tensor, outs: Sequence[Tensor]) -> None:
        segment, step = self._segment, self._segment.slot_bytes
        sources = self._others if same_elements(mine, outs[self.index]) else range(self.size)
        for start in range(0, max([out.nbytes for out in outs]) or 1, step):
            slots = segment.slots[self._side]
            segment.write(slots[self.index], mine, start, step)
            self._round(start)
            for source in sources:
                segment.read(slots[source], outs[source], start, step)

    def reduce_scatter(self, pieces: Sequence[Tensor], op: str) -> Tensor:
        segment, step, mine = self._segment, self._segment.cell_bytes, pieces[self.index]
        longest, dtype = max([piece.nbytes for piece in pieces]), mine.dtype
        own = (mine.detach() if mine.requires_grad else mine) if address_of(mine) else None  # else through its cell
        targets = range(self.size) if own is None else self._others
        if longest <= step:
            parts = [segment.view(cell, dtype, mine.shape) for cell in self._deal(pieces, targets, 0)]
            if own is not None:
                parts[self.index] = own
            return combine(parts, op)
        result = torch.empty(mine.shape, dtype=dtype, device="cpu")
        flat, own = result.view(-1), None if own is None else own.view(-1)
        for start in range(0, longest, step):
            span = slice(start // dtype.itemsize, (start + step) // dtype.itemsize)
            out = flat[span]
            parts = [segment.view(cell, dtype, out.shape) for cell in self._deal(pieces, targets, start)]
            if own is not None:
                parts[self.index] = own[span]
            combine(parts, op, out)
        return result

    def all_to_all(self, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
        segment, step, side = self._segment, self._segment.cell_bytes, self._side
        cells = self._deal(sends, self._others, 0, max([sends[other].nbytes for other in self._others]))
        for start in range(0, max(self._lengths(side)) or 1, step):
            if start:
                cells = self._deal(sends, self._others, start)
            for source in self._others:
                segment.read(cells[source], receives[source], start, step)
        assign(receives[self.index], sends[self.index])

    def _deal(self, pieces: Sequence[Tensor], targets: Sequence[int], start: int, length: int = 0) -> list[int]:
        """A round that gives each target a chunk of its piece. Returns the cells with each rank's chunk for this one."""
        segment, step, slots = self._segment, self._segment.cell_bytes, self._segment.slots[self._side]
        for target in targets:
            segment.write(slots[self.index] + target * step, pieces[target], start, step)
        self._round(start, length)
        return [slot + self.index * step for slot in slots]

    def broadcast(self, tensor: Tensor, source: int) -> None:
        segment, step = self._segment, self._segment.slot_bytes
        for start in range(0, tensor.nbytes or 1, step):
            slot = segment.slots[self._side][source]
            if source == self.index:
                segment.write(slot, tensor, start, step)
            self._round(start)
            if source != self.index:
                segment.read(slot, tensor, start, step)

    def exchange(self, data: bytes, compare: bool = True) -> list[bytes]:
        memory, step, side = self._segment.memory, self._segment.slot_bytes, self._side
        slots = self._write_bytes(data[:step])
        self._open(len(data), compare)
        lengths = self._lengths(side)
        messages = [memory[slot : slot + min(length, step)] for slot, length in zip(slots, lengths)]
        for start in range(step, max(lengths), step):
            slots = self._write_bytes(data[start : start + step])
            self._meet()
            for source, slot in enumerate(slots):
                messages[source] += memory[slot : slot + max(0, min(lengths[source] - start, step))]
        return messages

    def _write_bytes(self, data: bytes) -> list[int]:
        slots = self._segment.slots[self._side]
        self._segment.memory[slots[self.index] : slots[self.index] + len(data)] = data
        return slots

    def _round(self, start: int, length: int = 0) -> None:
        if start:
            self._meet()
        else:
            self._open(length)

    def _open(self, length: int = 0, compare: bool = True) -> None:
        """The first round of a call. All ranks read all headers, so if one finds a difference, all do."""
        words, headers = self._segment.words, self._segment.headers[self._side]
        digest, balance = seal(self.signature)
        mine = headers[self.index]
        words[mine + _DIGEST], words[mine + _BALANCE], words[mine + _LENGTH] = digest, balance, length
        self._meet()
        total, differs = 0, False
        for header in headers:
            total += words[header + _BALANCE]
            differs |= words[header + _DIGEST] != digest
        if compare and (differs or (total and not is_balanced(total))):
            description = describe(self.signature).encode(errors="replace")
            raise disagreement(self.ranks, self.exchange(description, compare=False))

    def _lengths(self, side: int) -> list[int]:
        words = self._segment.words
        return [words[header + _LENGTH] for header in self._segment.headers[side]]

    def _meet(self) -> None:
        self._side ^= 1
        for outgoing in self._outgoing:
            post(outgoing)
        for incoming in self._incoming:
            if try_wait(incoming):
                self._wait(incoming)

    def _wait(self, incoming: ctypes.c_void_p) -> None:
        if self._may_spin and not caller.is_worker and semaphore.spin(incoming):  # the worker's core is computing
            return
        if not semaphore.wait(incoming, FIRST_LOOK_SECONDS):
            self.watch().until(functools.partial(semaphore.wait, incoming), functools.partial(self._missing, incoming))

    def _missing(self, first: ctypes.c_void_p) -> list[int]:
        """The ranks that have not posted. Those before `first` have been waited for already."""
        unheard = list(zip(self._others, self._incoming))[self._incoming.index(first) :]
        return sorted(self.ranks[other] for other, incoming in unheard if not semaphore.is_posted(incoming))
