"""A group's shared memory, and copies between it and tensors.

    | a semaphore per ordered pair of ranks | a header per side and rank | a slot per side and rank |

The memory is an anonymous file, handed from rank to rank. It has no name to collide or be left behind, only ranks can
open it, and the size of /dev/shm does not limit it.
"""

import ctypes
import functools
import math
import mmap
import os

import torch
from torch import Tensor

from shardwise.base import torch_private
from shardwise.base.memory import address_of
from shardwise.comm.collectives.transport import semaphore
from shardwise.comm.collectives.transport.elements import BRIEF_BYTES, move, move_briefly
from shardwise.comm.collectives.transport.spans import ALIGNMENT, blocks

_SLOT_BYTES = 1024 * 1024  # what one rank writes and another reads should still be in the cache
_SMALLEST_CELL_BYTES = 32 * 1024
_HEADER_BYTES = 64
_VIEWS_KEPT = 256


class Segment:
    """Offsets are in bytes from the start. A slot can be used whole, or as one cell per rank."""

    def __init__(self, descriptor: int, ranks: int) -> None:
        self.ranks = ranks
        self.cell_bytes = max(_SLOT_BYTES // ranks // ALIGNMENT * ALIGNMENT, _SMALLEST_CELL_BYTES)
        self.slot_bytes = self.cell_bytes * ranks
        first_header = ranks * ranks * semaphore.BYTES
        first_slot = math.ceil((first_header + 2 * ranks * _HEADER_BYTES) / mmap.PAGESIZE) * mmap.PAGESIZE
        sides = [range(side * ranks, (side + 1) * ranks) for side in (0, 1)]
        self.headers = [[(first_header + place * _HEADER_BYTES) // 8 for place in side] for side in sides]  # in words
        self.slots = [tuple(first_slot + place * self.slot_bytes for place in side) for side in sides]
        length = first_slot + 2 * ranks * self.slot_bytes
        os.ftruncate(descriptor, length)
        self.memory = mmap.mmap(descriptor, length)
        self.words = memoryview(self.memory).cast("q")
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        # Making a view costs as much as a small collective.
        self.views = functools.lru_cache(_VIEWS_KEPT)(self._views)

    @staticmethod
    def create(ranks: int) -> int:
        """The descriptor of a new segment. Raises OSError where the system does not allow one."""
        descriptor = os.memfd_create("shardwise")
        try:
            os.fchmod(descriptor, 0o600)
            segment = Segment(descriptor, ranks)
            for pair in range(ranks * ranks):
                semaphore.initialize(segment.semaphore(*divmod(pair, ranks)))
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def semaphore(self, source: int, target: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._address + (target * self.ranks + source) * semaphore.BYTES)

    def _views(self, offsets: tuple[int, ...], dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
        """A tensor over the memory at each offset."""
        count = math.prod(shape)
        # A cache must not show in the caller's modes: selective checkpointing counts the ops of forward and replay.
        with torch.inference_mode(False), torch_private.without_dispatch_modes():
            rows = [torch.frombuffer(self.memory, dtype=dtype, count=count or 1, offset=offset) for offset in offsets]
            return tuple(row[:count].view(shape) for row in rows)

    def write(self, offset: int, tensor: Tensor, start: int, limit: int) -> None:
        """Copies the tensor's bytes from `start` on, `limit` at most, to `offset`."""
        count = tensor.nbytes - start
        count = limit if count > limit else count
        if count <= 0:
            return
        if address := address_of(tensor):
            (move_briefly if count < BRIEF_BYTES else move)(self._address + offset, address + start, count)
        else:
            for view, block in self._pair_up(offset, tensor.detach() if tensor.requires_grad else tensor, start, count):
                view.copy_(block)

    def read(self, offset: int, tensor: Tensor, start: int, limit: int) -> None:
        """Fills the tensor's bytes from `start` on, `limit` at most, from `offset`."""
        count = tensor.nbytes - start
        count = limit if count > limit else count
        if count <= 0:
            return
        if address := address_of(tensor):
            (move_briefly if count < BRIEF_BYTES else move)(address + start, self._address + offset, count)
        else:
            for view, block in self._pair_up(offset, tensor.data, start, count):
                block.copy_(view)

    def _pair_up(self, offset: int, tensor: Tensor, start: int, count: int) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for block in blocks(tensor, start, count):
            pairs.append((self.views((offset,), block.dtype, block.shape)[0], block))
            offset += block.nbytes
        return pairs
