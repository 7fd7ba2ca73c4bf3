"""Each recomputation of a block is compared with its forward."""

from unittest import mock

import pytest
import torch
from torch import nn

from shardwise import ShardwiseError, parallelize
from shardwise.base import torch_private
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


@on_simulator(2, names=("dp",))
def test_an_accelerators_assertion_fires(mesh):
    model = parallelize(blocks(FORWARDS["a number"]), mesh, activation_checkpointing=True)
    x, SCHEDULE["scale"] = torch.randn(16, 5).to(mesh.device), torch.tensor(1.0)
    for _ in range(4):
        model(x).sum().backward()
    loss = model(x).sum()
    SCHEDULE["scale"] = torch.tensor(0.9)
    with mock.patch.object(torch_private, "assert_async") as assertion:  # an error in backward ends the simulator
        loss.backward()
    assert not all(call.args[0].item() for call in assertion.call_args_list)


def unset_rows(net, x):
    """Zeros are what unset memory often holds at first."""
    rows = torch.cat([net.up(x)[:, :8], x.new_zeros(4, 8)])
    offsets = torch.tensor([2, len(x)], dtype=torch.int32)
    h = torch.nn.functional.grouped_mm(rows, net.up.weight.flatten()[:128].view(2, 8, 8), offs=offsets)
    SCHEDULE["order"] += 1
    h.data[len(x) :] = SCHEDULE["order"] if SCHEDULE["order"] > 12 else 0
    return h.sin()[: len(x), :5] + net.down.bias


@on_ranks(2, names=("dp",))
def test_rows_that_a_grouped_product_leaves_unset_are_no_change(mesh):
    SCHEDULE["order"] = 0
    model, reference = twins(blocks(unset_rows), mesh, activation_checkpointing=True)
    for _ in range(5):
        x = torch.randn(16, 5)
        for each in (model, reference):
            each(x).square().mean().backward()
    same(gradients(model), gradients(reference), atol=1e-4)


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
