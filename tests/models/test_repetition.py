"""Each recomputation of a block is compared with its forward."""

import pytest
import torch
from torch import nn

from shardwise import ShardwiseError, parallelize
from shardwise.models.repetition import _sample_of
from tests import simulator
from tests.fsdp.common import Net, gradients
from tests.models.compare import twins
from tests.oracle import same
from tests.ranks import on_ranks, on_simulator

SCHEDULE = {}
FORWARDS = {
    "a number": lambda net, x: net.down((net.up(x) * SCHEDULE["scale"].item()).tanh()),
    "a side branch": lambda net, x: (x * SCHEDULE["scale"].item()).sin() + net.down(net.up(x).tanh()),
    "a last factor": lambda net, x: x + net.down(net.up(x).tanh()) * SCHEDULE["scale"],
}


def blocks(forward):
    return nn.Sequential(*[Net(forward, up=nn.Linear(5, 90), down=nn.Linear(90, 5)) for _ in range(2)])


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("checkpointing", [True, "selective"])
@on_ranks(2, names=("dp",))
def test_a_global_that_changes_late_in_training_raises(mesh, forward, checkpointing):
    model, reference = twins(blocks(FORWARDS[forward]), mesh, activation_checkpointing=checkpointing)
    x = torch.randn(16, 5)
    for step in range(5):
        SCHEDULE["scale"] = torch.tensor(1.0 + step)
        for each in (model, reference):
            each(x).square().mean().backward()
    same(gradients(model), gradients(reference))
    loss = model(x).square().mean()
    SCHEDULE["scale"] = SCHEDULE["scale"] * 0.9
    with pytest.raises(ShardwiseError, match="recomputed a Net with other values"):
        loss.backward()


@on_simulator(2, names=("dp",))
def test_an_accelerator_asserts_and_the_host_does_not_wait(mesh):
    model = parallelize(blocks(FORWARDS["a number"]), mesh, activation_checkpointing=True)
    x, SCHEDULE["scale"] = torch.randn(16, 5).to(mesh.device), torch.tensor(1.0)
    for _ in range(5):
        with simulator.counting() as counts:
            model(x).sum().backward()
    assert not counts.syncs and counts.kernels.count("_assert_async") == 2


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 7), (3, 5, 100), (64, 64), (2, 300, 4)])
def test_a_sample_has_only_the_tensors_own_elements(shape):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    parts = [whole.transpose(0, -1), whole[..., 1:], whole[..., ::2], whole[..., :1].expand(shape)] if shape else []
    for x in (whole, *parts):
        length, step, starts = _sample_of(x.shape, x.stride())
        assert bool(length) == bool(x.numel())
        for start in (0, starts - 1):
            sample = x.as_strided((length,), (step,), x.storage_offset() + start)
            assert torch.isin(sample, x).all() and len(sample.unique()) == length
