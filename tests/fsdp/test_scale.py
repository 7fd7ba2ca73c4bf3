"""What a unit costs the host on a job of any size, beside PyTorch's FSDP2. The job is fake, and so are its results."""

import collections
import sys
from unittest import mock

import pytest
import torch
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from shardwise.comm.collectives import group
from shardwise.comm.collectives.transport.accelerator import AcceleratorTransport
from shardwise.fsdp.unit import Unit
from tests import fake_cuda

PARAMETERS = 8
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


def stepper(ranks, rows, ours):
    """The accelerator's transport and packing, on tensors of the host, which FSDP2 can use too."""
    model, x = Weights(rows), torch.ones(rows, 2)
    if ours:
        shardwise.fully_shard(model, mesh=shardwise.init_device_mesh("cpu", (ranks,)), reshard_after_forward=True)
    else:
        torch.distributed.fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)), reshard_after_forward=True)

    def step():
        model(x).sum().backward()
        for parameter in model.parameters():
            parameter.grad = None

    step(), step()
    return step


def as_on_an_accelerator():
    def connect(here, ranks, device, *_):
        return AcceleratorTransport(here, "fake", ranks, torch.distributed.group.WORLD, device, None)

    return (
        mock.patch.object(group, "transport_for", connect),
        mock.patch.object(group.Group, "is_accelerated", True),
        mock.patch.object(Unit, "overlaps", False),
    )


def costs(ranks, rows, ours):
    """Tensor operations, those among them that are not views or allocations, and calls of functions."""
    transport, packing, no_thread = as_on_an_accelerator()
    with fake_cuda.job(ranks), transport, packing, no_thread:
        step, calls = stepper(ranks, rows, ours), []
        with Operations() as operations:
            step()
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            step()
        finally:
            sys.setprofile(None)
    kernels = [op for op in operations.seen if not (op.is_view or "empty" in op.name() or "resize" in op.name())]
    return Costs(len(operations.seen), len(kernels), calls.count("call") + calls.count("c_call"))


@pytest.mark.parametrize("rows", [1024, 1027])
def test_a_unit_costs_the_same_on_any_number_of_ranks(rows):
    few, many, theirs = costs(8, rows, ours=True), costs(1024, rows, ours=True), costs(1024, rows, ours=False)
    assert few == many
    # FSDP2 leaves the division to NCCL. It also keeps its gathered tensors and resizes their memory, where we make new
    # ones, which takes views and allocations but no kernels.
    assert many.kernels <= theirs.kernels + 1
    assert many.operations <= theirs.operations + 12 * PARAMETERS
    assert many.calls <= 1.25 * theirs.calls
