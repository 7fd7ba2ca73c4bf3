"""The styles never let weights that are tied by their memory alone be trained apart unnoticed."""

import copy

import pytest
import torch
from torch import nn

import shardwise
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


@on_ranks(2)
def test_so_it_does_after_distribute_module(mesh):
    model = shardwise.distribute_module(tied(), mesh)
    energy(model, torch.randn(4, 5)).backward()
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


def sharded(mesh, way):
    if way == "fsdp":
        return fully_shard(tied(), mesh=mesh)
    return parallelize_module(tied(), mesh, BOTH if way == "both" else {"2": RowwiseParallel()})


@pytest.mark.parametrize("update", ["in place", "data", "foreach", "one of them"])
@pytest.mark.parametrize("way", ["fsdp", "both", "one"])
@on_ranks(2)
def test_an_update_by_hand_raises(mesh, way, update):
    model, x = sharded(mesh, way), torch.randn(4, 5)
    energy(model, x).backward()
    trained = [model[2].weight] if update == "one of them" else [model[0].weight, model[2].weight]
    with pytest.raises(ShardwiseError, match="an update has moved them apart"), torch.no_grad():
        if update == "foreach":
            torch._foreach_sub_(trained, [p.grad for p in trained])
        for p in trained if update != "foreach" else ():
            (p.data if update == "data" else p).sub_(0.1 * p.grad)
        model(x)


@pytest.mark.parametrize("way", ["fsdp", "both", "one"])
@on_ranks(2)
def test_a_load_after_backward_is_no_update(mesh, way, tmp_path):
    model, reference, x = sharded(mesh, way), tied(), torch.randn(4, 5)
    shardwise.save(model, tmp_path / "first")
    energy(model, x).backward()
    nn.init.normal_(reference[0].weight)
    model.load_state_dict(copy.deepcopy(reference.state_dict()))
    same(model(x), reference(x))
    shardwise.load(model, tmp_path / "first")
    same(model(x), tied()(x))


@pytest.mark.parametrize("way", ["fsdp", "both", "one"])
@on_ranks(2)
def test_a_load_of_only_one_of_them_raises_at_the_next_forward(mesh, way):
    model = sharded(mesh, way)
    model.load_state_dict({"2.weight": torch.ones(5, 5)}, strict=False)
    with pytest.raises(ShardwiseError, match="moved them apart"):
        model(torch.randn(4, 5))
