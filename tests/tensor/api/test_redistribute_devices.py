"""Redistribution between a CPU mesh and an accelerator's: a device written in Python, and CUDA if there is one."""

import itertools

import pytest
import torch

import shardwise
from shardwise import DeviceMesh, DTensor, Partial, Replicate, Shard
from tests import simulator
from tests.tensor.api.test_redistribute import piece, term

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
RANKS = 3


def meshes(device, ranks=tuple(range(RANKS))):
    if device == simulator.NAME:
        simulator.install()
    return DeviceMesh("cpu", list(range(RANKS))), DeviceMesh(device, list(ranks))


def cross_every_way(device):
    whole = torch.arange(35.0).view(7, 5)
    for ranks in ([0, 1, 2], [2, 0, 1], [1, 2]):
        for mesh, other in itertools.permutations(meshes(device, ranks)):
            for before, after, async_op in itertools.product([R, S0, S1, P], [R, S0, S1], [False, True]):
                local = term(whole, mesh, [before]).to(mesh.device).requires_grad_()
                source = DTensor.from_local(local, mesh, [before], shape=whole.shape)
                result = source.redistribute(other, [after], async_op=async_op)
                assert result.device == result.to_local().device == other.device and result.device_mesh == other
                assert torch.equal(result.to_local().cpu(), piece(whole, other, [after]))
                result.to_local().backward(piece(-whole, other, [after]).to(other.device))
                assert local.grad.device == mesh.device
                assert torch.equal(local.grad.cpu(), piece(-whole, mesh, [before]))

    host, accelerator = meshes(device, [1, 2])
    for source, target in ((host, accelerator), (accelerator, host)):
        have = {str(p): DTensor.from_local(term(whole, source, [p]), source, [p], shape=(7, 5)) for p in (R, S0, P)}
        want = {name: shardwise.empty(7, 5, device_mesh=target, placements=[S1]) for name in have}
        shardwise.transfer(have, want)
        assert all(torch.equal(tensor.to_local().cpu(), piece(whole, target, [S1])) for tensor in want.values())


def count_what_crosses_the_bus():
    (host, accelerator), whole = meshes(simulator.NAME), torch.zeros(6, 6)
    shard = whole.nbytes // RANKS
    for mesh, other, direction in ((host, accelerator, "in"), (accelerator, host, "out")):
        for before, after in itertools.product([R, S0, P], [R, S0, S1]):
            source = DTensor.from_local(term(whole, mesh, [before]), mesh, [before], shape=whole.shape)
            with simulator.counting() as counts:
                result = source.redistribute(other, [after])
            assert {copy.direction for copy in counts.copies} == {direction}
            crossed = sum(copy.bytes for copy in counts.copies)
            assert crossed == (whole.nbytes if before == after == R else shard), (before, after)
            if (direction, after) == ("in", R):  # gathered in place, with no staging copy
                assert [size for size in counts.allocations if size] == [result.to_local().nbytes]

    with pytest.raises(RuntimeError, match=r"two devices|operands on"):
        torch.maximum(whole.to(accelerator.device), whole)


def on_the_simulator():
    cross_every_way(simulator.NAME)
    count_what_crosses_the_bus()


def test_the_simulator():
    shardwise.spawn(on_the_simulator, RANKS)


@pytest.mark.accelerator
@pytest.mark.skipif(torch.cuda.device_count() < RANKS, reason="needs a GPU for each rank")
def test_cuda():
    shardwise.spawn(cross_every_way, RANKS, "cuda")
