"""A torch.distributed backend with NCCL's rules. Gloo carries the bytes.

What would hang NCCL or corrupt memory raises here: ranks that differ in the kind of call, the dtype or the count.
"""

import functools
import zlib

import torch
import torch.distributed as dist

from tests.simulator import counters, memory, streams
from tests.simulator.memory import NAME, on_host

BACKEND = "simulated_ccl"

_DTYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
_REDUCERS = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax, "AVG": torch.mean}


class Work(dist.Work):
    """Keeps the tensors alive until a stream has waited, as ProcessGroupNCCL does."""

    def __init__(self, event=None, tensors=()):
        super().__init__()
        self._event, self._tensors = event, tensors

    def wait(self, timeout=None):
        if self._event is not None:
            self._event.wait()
        self._tensors = ()
        return True


class ProcessGroup(dist.ProcessGroup):
    """PyTorch lets a backend in Python replace the whole group, so this one also serves the "cpu:gloo" beside it."""

    may_hang = False  # for tests of what happens then: the host goes on until it waits for the device

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._connect = functools.partial(dist.ProcessGroupGloo, dist.PrefixStore("wire", store), rank, size, timeout)
        self._stream, self._name, self._is_started = streams.Stream(), "", False

    def getBackendName(self):
        return BACKEND

    def _set_group_name(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    @functools.cached_property
    def _wire(self):
        return self._connect()

    def _from_all(self, tensor):
        """The ranks' tensors of one size, stacked."""
        mine = on_host(tensor).contiguous().view(-1).view(torch.uint8)
        rows = mine.new_empty((self.size(), len(mine)))
        if mine.numel():
            self._wire.allgather([list(rows)], [mine]).wait()
        return rows.view(-1).view(tensor.dtype).view(self.size(), tensor.numel())

    def _run(self, kind, reads, writes, options, count, move, *details):
        """`count` is the elements of one rank's part, if all ranks must agree on it."""
        tensors = [*reads, *writes]
        devices = {tensor.device.type for tensor in tensors}
        if devices == {"cpu"} and "cpu:" in dist.get_backend_config(self):
            move()
            return Work()
        if devices != {NAME}:
            raise RuntimeError(f"{kind} got tensors on {sorted(devices)}, and its backend serves one device")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError(f"{kind}: tensors must be contiguous")
        dtype = tensors[0].dtype
        if dtype not in _DTYPES or any(tensor.dtype is not dtype for tensor in tensors):
            raise TypeError(f"{kind} does not support {[tensor.dtype for tensor in tensors]}")
        if not self._is_started:  # a communicator starts at its first use, which waits for all of its ranks
            self._is_started = True
            counters.note("communicators", self)
        self._meet(f"{kind} of {count} x {dtype} {details}")
        # A blocking call runs on the current stream. Any other runs on the group's, behind the current one.
        is_async = getattr(options, "asyncOp", True)
        stream = self._stream if is_async else streams.current()
        stream.wait_stream(streams.current())
        memory.launch(kind, reads, writes, stream)
        size = (count or 0) * dtype.itemsize
        starts = [tensor.storage_offset() * dtype.itemsize for tensor in tensors]
        aligned = not any(start % 16 for start in (*starts, size if "gather" in kind or "scatter" in kind else 0))
        counters.note("collectives", counters.Collective(kind, self, stream, dict(stream.clock), size, aligned))
        if not streams.hung.is_set():
            move()
            streams.keep_for_replay(move)
        return Work(stream.record_event(), tensors) if is_async else None

    def _meet(self, call):
        digest = torch.tensor([zlib.crc32(call.encode())])
        try:
            if not streams.hung.is_set() and len(self._from_all(digest).unique()) > 1:
                raise RuntimeError(f"NCCL would hang: the other ranks do not all make this {call}")
        except RuntimeError:  # also Gloo's, when a rank has left
            if not self.may_hang:
                raise
            streams.hung.set()

    def _reduced(self, tensor, options):
        return _REDUCERS[_reduction(options)](self._from_all(tensor), 0).to(tensor.dtype)

    def allreduce(self, tensors, options=None):
        (tensor,) = tensors

        def move():
            on_host(tensor).copy_(self._reduced(tensor, options).view(tensor.shape))

        return self._run("all_reduce", [], tensors, options, tensor.numel(), move, _reduction(options))

    def broadcast(self, tensors, options):
        (tensor,), root = tensors, options.rootRank

        def move():
            on_host(tensor).copy_(self._from_all(tensor)[root].view(tensor.shape))

        reads, writes = (tensors, []) if root == self.rank() else ([], tensors)
        return self._run("broadcast", reads, writes, options, tensor.numel(), move, root)

    def all_gather_single(self, output, mine, options=None):
        if output.numel() != mine.numel() * self.size():
            raise ValueError("The output must be the input times the number of ranks")

        def move():
            on_host(output).copy_(self._from_all(mine).view(output.shape))

        return self._run("all_gather", [mine], [output], options, mine.numel(), move)

    def allgather(self, outputs, inputs, options=None):
        (outs,), (mine,) = outputs, inputs

        def move():
            for out, row in zip(outs, self._from_all(mine), strict=True):
                on_host(out).copy_(row.view(out.shape))

        return self._run("all_gather", inputs, outs, options, mine.numel(), move)

    def reduce_scatter_single(self, mine, terms, options=None):
        if terms.numel() != mine.numel() * self.size():
            raise ValueError("The input must be the output times the number of ranks")

        def move():
            on_host(mine).copy_(self._reduced(terms, options).view(self.size(), *mine.shape)[self.rank()])

        return self._run("reduce_scatter", [terms], [mine], options, mine.numel(), move, _reduction(options))

    def all_to_all_single(self, output, sent, output_sizes, input_sizes, options=None):
        def move():
            sizes = [self._elements(output, output_sizes), self._elements(sent, input_sizes)]
            table = self._from_all(torch.tensor(sizes)).view(self.size(), 2, self.size())
            if not torch.equal(table[:, 0], table[:, 1].T):
                raise RuntimeError(f"NCCL would hang: ranks expect {table[:, 0]}, and are sent {table[:, 1].T}")
            flat = [on_host(x).view(-1).view(torch.uint8) for x in (output, sent)]
            in_bytes = [[size * sent.itemsize for size in side] for side in sizes]
            self._wire.alltoall_base(*flat, *in_bytes, dist.AllToAllOptions()).wait()

        return self._run("all_to_all", [sent], [output], options, None, move)

    def _elements(self, tensor, rows):
        """For each rank. Without `rows`, the tensor is split evenly."""
        return [part.numel() for part in (tensor.split(rows) if rows else tensor.tensor_split(self.size()))]

    def send(self, tensors, peer, tag=0):
        return self._transfer("send", tensors, peer)

    def recv(self, tensors, peer, tag=0):
        return self._transfer("recv", tensors, peer)

    def _transfer(self, kind, tensors, peer):
        """Runs on the group's stream, and tells the allocator so. Unlike NCCL's, it blocks until it is matched."""
        (tensor,) = tensors
        if tensor.device.type != NAME or not tensor.is_contiguous() or tensor.dtype not in _DTYPES:
            raise ValueError(f"{kind} takes a contiguous tensor on the device, of a dtype that NCCL has")
        if not self._is_started:
            self._is_started = True
            counters.note("communicators", self)
        move, stream = getattr(self._wire, kind), self._stream
        digest = zlib.crc32(f"{tensor.numel()} x {tensor.dtype}".encode())
        move([senders := torch.tensor([digest])], peer, 0).wait()
        if senders != digest:
            raise RuntimeError(f"NCCL would hang: rank {peer} does not send {tensor.numel()} x {tensor.dtype}")
        stream.wait_stream(streams.current())
        memory.launch(kind, *((tensors, []) if kind == "send" else ([], tensors)), stream)
        tensor.record_stream(stream)
        counters.note("collectives", counters.Collective(kind, self, stream, dict(stream.clock), tensor.nbytes, True))
        move([on_host(tensor).view(-1).view(torch.uint8)], peer, 0).wait()
        return Work(stream.record_event())

    def barrier(self, opts=None):
        self._meet("barrier")
        if streams.hung.is_set():
            streams.synchronize()
        return Work()

    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single


def _reduction(options):
    return "SUM" if options is None else getattr(options, "reduceOp", options).op.name


def install():
    # The Gloo group that ours replaces must stay alive, or a rank that is still connecting to it fails.
    register, replaced = dist.ProcessGroup._register_backend, []
    dist.ProcessGroup._register_backend = lambda *args: replaced.append(args) or register(*args)
    dist.Backend.register_backend(BACKEND, ProcessGroup, devices=[NAME])
