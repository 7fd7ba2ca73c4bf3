"""The styles never let weights that are tied by their memory alone be trained apart unnoticed."""

import pytest
import torch
from torch import nn

from shardwise import ColwiseParallel, RowwiseParallel, ShardwiseError, fully_shard, parallelize_module
from tests.fsdp.common import energy, weights
from tests.oracle import same
from tests.ranks import on_ranks

BOTH = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def tied(is_transposed=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 5))
    if is_transposed:
        model[2].weight = nn.Parameter(model[0].weight.t())
    else:
        model[2].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize("plan", [BOTH, {"2": RowwiseParallel()}])
@on_ranks(2)
def test_the_step_raises(mesh, plan, is_transposed):
    model, x = parallelize_module(tied(is_transposed), mesh, plan), torch.randn(4, 5)
    same(model(x), tied(is_transposed)(x))
    energy(model, x).backward()
    with pytest.raises(ShardwiseError, match="share memory"):
        torch.optim.SGD(model.parameters(), lr=0.1).step()


def check_step(model, reference):
    x = torch.randn(4, 5)
    for each in (model, reference):
        energy(each, x).backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    same(weights(model), weights(reference))


@on_ranks(2)
def test_a_tie_that_the_plan_leaves_alone(mesh):
    check_step(parallelize_module(tied(), mesh, {"3": RowwiseParallel()}), tied())


@on_ranks(1, 2)
def test_a_tie_that_ends_before_fully_shard(mesh):
    model, reference = parallelize_module(tied(), mesh["tp"], BOTH), tied()
    for each in (model, reference):
        each[2].weight.data = each[2].weight.data / 2
    check_step(fully_shard(model, mesh=mesh["dp"]), reference)
