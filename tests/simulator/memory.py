"""The device's memory: who may touch it when, and when it may be used again."""

import collections
import functools
import threading
import types
import weakref

import torch
from torch.utils._device import _device_constructors

from tests.simulator import counters, streams

NAME = "simulated"

usage = types.SimpleNamespace(live=0, peak=0)
_freed_too_early = collections.defaultdict(list)  # by the stream whose pool has the memory: the uses still under way
_in_flight = []  # copies over the bus that the host has not waited for
_finishing = threading.RLock()


class Race(AssertionError):
    """On a GPU, the result would depend on timing."""


class Block:
    """One allocation, from the pool of the stream that was current."""

    def __init__(self, memory):
        self.memory, self.stream = memory, streams.current()
        self.nbytes = memory.nbytes()  # a kernel of the host may enlarge the memory behind an `out=`
        self.uses = collections.defaultdict(dict)  # stream -> (start, stop, writes) -> (count, name)
        self.recorded = set()  # by `record_stream`


def allocate(size, stride, dtype):
    """New memory holds NaN, or -1.

    A caching allocator hands freed memory straight to the next allocation on the same stream, and may split it. So any
    allocation fails while another stream may still use memory that this stream has freed.
    """
    stream = streams.current()
    for other, count, name in _freed_too_early.pop(stream, ()):
        if not stream.is_after(other, count):
            raise Race(f"{stream} reuses freed memory, which {name} on {other} may still be using")
    block = Block(torch.empty_strided(size, stride, dtype=dtype).untyped_storage().fill_(255))
    nbytes = block.nbytes
    storage = torch._C._construct_storage_from_data_pointer(block.memory.data_ptr(), torch.device(NAME, 0), nbytes)
    storage.block = block
    weakref.finalize(storage, _free, block).atexit = False
    counters.note("allocations", nbytes)
    counters.note("pool", (stream, nbytes))
    usage.live += nbytes
    usage.peak = max(usage.peak, usage.live)
    return storage


def _free(block):
    usage.live -= block.nbytes
    counters.note("pool", (block.stream, -block.nbytes))
    for stream, uses in block.uses.items():
        if stream is not block.stream and stream not in block.recorded:
            _freed_too_early[block.stream].append((stream, *max(uses.values())))


def on_host(tensor):
    """The CPU tensor that shares its memory with a tensor on the device. Reading it is no use of the device."""
    if tensor.device.type != NAME:
        return tensor
    block = getattr(tensor.untyped_storage(), "block", None)
    if block is None:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    host = torch.empty(0, dtype=tensor.dtype).set_(block.memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    host = host.conj() if tensor.is_conj() else host
    return host._neg_view() if tensor.is_neg() else host


def launch(name, reads, writes, stream=None):
    """Queues an operation, and fails unless it is ordered after each earlier use that it conflicts with."""
    stream = stream or streams.current()
    stream.launch()
    for tensor, is_write in [*((x, False) for x in reads), *((x, True) for x in writes)]:
        if tensor.device.type == NAME and tensor.numel():
            _use(tensor.untyped_storage().block, *_extent(tensor), is_write, stream, name)


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + last + 1) * tensor.itemsize


def _use(block, start, stop, is_write, stream, name):
    for other, uses in list(block.uses.items()):  # another thread may be reading the block too
        for (begin, end, wrote), (count, earlier) in list(uses.items()) if other is not stream else ():
            if (is_write or wrote) and begin < stop and start < end and not stream.is_after(other, count):
                verb = "writes" if is_write else "reads"
                raise Race(f"{name} on {stream} {verb} memory without waiting for {earlier} on {other}")
    block.uses[stream][start, stop, is_write] = stream.clock[stream], name


# Pinned memory


def is_pinned(tensor, device=None):
    return tensor.device.type == "cpu" and getattr(tensor.untyped_storage(), "pinned", False)


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _bits(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class _Transfer:
    """A copy between pinned memory and the device, under way until the host waits for it."""

    def __init__(self, pinned, arriving):
        self.pinned, self.arriving, self.stream = pinned.data, arriving, streams.current()
        self.count = self.stream.clock[self.stream]
        if arriving is not None:  # a host that reads too early gets NaN
            self.pinned.copy_(torch.full((pinned.itemsize,), 255, dtype=torch.uint8).view(pinned.dtype)[0])
        self.before = _bits(self.pinned)

    def overlaps(self, pinned):
        (start, stop), (begin, end) = _extent(pinned), _extent(self.pinned)
        return pinned.untyped_storage() is self.pinned.untyped_storage() and begin < stop and start < end

    def finish(self):
        with _finishing:
            if self not in _in_flight:
                return
            is_intact = torch.equal(self.before, _bits(self.pinned))
            if self.arriving is not None:
                with torch.inference_mode():  # the thread that waits need not be in the mode that the copy began in
                    self.pinned.copy_(self.arriving)
            _in_flight.remove(self)
        if not is_intact:
            raise Race(f"The host wrote to pinned memory during a copy on {self.stream}")


def copy_without_blocking(target, source):
    arrives = is_pinned(target)
    pinned = target if arrives else source
    for earlier in [x for x in _in_flight if (arrives or x.arriving is not None) and x.overlaps(pinned)]:
        if not streams.current().is_after(earlier.stream, earlier.count):
            raise Race(f"A copy on {streams.current()} uses pinned memory without waiting for one on {earlier.stream}")
        earlier.finish()
    if not arrives:
        on_host(target).copy_(source)
    _in_flight.append(_Transfer(pinned, on_host(source).clone() if arrives else None))


def _finish_transfers(clock=streams.host):
    for transfer in [x for x in _in_flight if clock.get(x.stream, 0) >= x.count]:
        transfer.finish()


def install():
    """A backend written in Python has no hooks for pinned memory or `record_stream`, so these are replaced."""

    def pinning(factory):
        @functools.wraps(factory)
        def make(*args, pin_memory=False, **kwargs):
            return _pinned(factory(*args, **kwargs)) if pin_memory else factory(*args, **kwargs)

        return make

    streams.on_host_wait.append(_finish_transfers)
    streams.on_poll.append(_finish_transfers)
    _device_constructors()  # caches the originals, which are what `with torch.device(...)` will be asked about
    torch.empty, torch.empty_like = pinning(torch.empty), pinning(torch.empty_like)
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor if is_pinned(tensor) else _pinned(tensor.clone())
    torch.Tensor.record_stream = lambda tensor, stream: tensor.untyped_storage().block.recorded.add(stream)
