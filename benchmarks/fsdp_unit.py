"""What one FSDP unit costs the host on a job of any size, beside PyTorch's FSDP2.

The job is fake, and so are its results. Shardwise takes the accelerator's transport and packing, on tensors of the
host, which FSDP2 can use too.
"""

import collections
import contextlib
import statistics
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from benchmarks.timing import print_table
from shardwise.comm.collectives import group
from shardwise.comm.collectives.transport.accelerator import AcceleratorTransport
from shardwise.fsdp.unit import Unit

PARAMETERS = 8
FAKE_BACKEND = "_backends/fake.py"  # in a newer torch it is Python, and loops over the ranks
Costs = collections.namedtuple("Costs", "operations kernels calls")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "profiler":
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


class Weights(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(rows, 2) for _ in range(PARAMETERS))

    def forward(self, x):
        for weight in self.weights:
            x = x * weight
        return x


def stepper(ranks, rows, library):
    model, x = Weights(rows), torch.ones(rows, 2)
    if library == "Shardwise":
        shardwise.fully_shard(model, mesh=shardwise.init_device_mesh("cpu", (ranks,)), reshard_after_forward=True)
    elif library == "FSDP2":
        torch.distributed.fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)), reshard_after_forward=True)

    def step():
        model(x).sum().backward()
        for parameter in model.parameters():
            parameter.grad = None

    step(), step()
    return step


@contextlib.contextmanager
def fake_job(ranks):
    def connect(here, ranks, device, *_):
        return AcceleratorTransport(here, "fake", ranks, dist.group.WORLD, device, None)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.object(group, "transport_for", connect),
            mock.patch.object(group.Group, "is_accelerated", True),
            mock.patch.object(Unit, "overlaps", False),
        ):
            yield
    finally:
        dist.destroy_process_group()


def costs(step):
    """Tensor operations, those among them that are not views or allocations, and calls of functions."""
    calls = []
    with Operations() as operations:
        step()
    sys.setprofile(lambda frame, event, _: frame.f_code.co_filename.endswith(FAKE_BACKEND) or calls.append(event))
    try:
        step()
    finally:
        sys.setprofile(None)
    kernels = [op for op in operations.seen if not (op.is_view or "empty" in op.name() or "resize" in op.name())]
    return Costs(len(operations.seen), len(kernels), calls.count("call") + calls.count("c_call"))


def microseconds(steps, rounds=101, repeats=5):
    """The median processor time of each, over rounds in which they take turns."""
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start = time.thread_time()
            for _ in range(repeats):
                step()
            times[name].append((time.thread_time() - start) / repeats * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def main():
    torch.set_num_threads(1)
    table = []
    for ranks, rows in [(8, 1024), (8, 1027), (1024, 1024), (1024, 1027)]:
        with fake_job(ranks):
            steps = {library: stepper(ranks, rows, library) for library in ("Shardwise", "FSDP2", "plain")}
            counts, times = {library: costs(step) for library, step in steps.items()}, microseconds(steps)
        figures = [(each.kernels, each.operations, times[library]) for library, each in counts.items()]
        cells = [f"{ours - plain:,.0f} / {theirs - plain:,.0f}" for ours, theirs, plain in zip(*figures)]
        table.append([f"{ranks:,}", "uneven" if rows % ranks else "even", *cells])
    header = ["Ranks", "Shards", "Kernels and collectives", "With views and allocations", "Host time, µs"]
    print_table(
        f"What a unit of {PARAMETERS} parameters adds to forward and backward, Shardwise / FSDP2", header, table
    )


if __name__ == "__main__":
    main()
