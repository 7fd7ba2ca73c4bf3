"""The whole copies that a module shows in place of its shards."""

import copy

import pytest
import torch
from torch import nn

import shardwise
from shardwise import FullyShardedDataParallel, MixedPrecisionPolicy, ShardwiseError, fully_shard
from tests.fsdp.common import backward, check_gradients, gradients, mlp, sharded_twins, twins, weights
from tests.oracle import same
from tests.ranks import on_ranks


def stepped_while_unsharded(mesh):
    model, reference = sharded_twins(mlp(), mesh)
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (model, reference)]
    backward(model, reference, mesh)
    model[0].unshard()
    for optimizer in optimizers:
        optimizer.step()
    return model, reference


@on_ranks(2)
def test_outdated_copies_are_neither_shown_nor_written_back(mesh):
    model, reference = stepped_while_unsharded(mesh)
    with pytest.raises(ShardwiseError, match="old weights"):
        model.state_dict()
    model[0].weight.data[0] = 0
    with pytest.raises(ShardwiseError, match="shards had changed"):
        model[0].reshard()
    same(weights(model), weights(reference))


@on_ranks(2)
def test_a_save_takes_the_shards(mesh, tmp_path):
    (model, reference), loaded = stepped_while_unsharded(mesh), mlp()
    shardwise.save(model, tmp_path)
    shardwise.load(loaded, tmp_path)
    same(weights(loaded), weights(reference))


@on_ranks(2)
def test_a_load_finds_an_optimizers_parameters_by_name(mesh, tmp_path):
    model, reference = sharded_twins(mlp(), mesh)
    backward(model, reference, mesh)
    saved, reordered = torch.optim.Adam(model.parameters()), torch.optim.Adam(list(model.parameters())[::-1])
    saved.step()
    shardwise.save({"model": model, "optimizer": saved}, tmp_path)
    model[0].unshard()
    shardwise.load({"model": model, "optimizer": reordered}, tmp_path)
    same(*([optimizer.state[p] for p in model.parameters()] for optimizer in (reordered, saved)))


@on_ranks(2)
def test_zeroing_and_unfreezing_reach_the_shards(mesh):
    model, reference = sharded_twins(mlp(), mesh)
    backward(model, reference, mesh)
    model[0].requires_grad_(False)
    model[0].unshard()
    for each in (model, reference):
        each.zero_grad()
        each[0].requires_grad_(True)
    model[0].reshard()
    check_gradients(model, reference, mesh)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@on_ranks(2)
def test_a_cast_or_a_copy_that_would_go_wrong_is_refused(mesh):
    model = fully_shard(mlp(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.unshard()
    with pytest.raises(ShardwiseError, match="before copying"):
        copy.deepcopy(model)
    model.double()
    with pytest.raises(ShardwiseError, match="were cast"):
        model.reshard()


@on_ranks(2)
def test_writes_to_a_weight_that_two_units_share(mesh):
    model = nn.Sequential(nn.Embedding(6, 4, max_norm=0.5), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    model, reference = twins(model)
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    for each in (model, reference):
        each(torch.tensor([1, 2, 5])).square().sum().backward()
    same(gradients(model), gradients(reference))
    for each in (model, reference):
        with FullyShardedDataParallel.summon_full_params(each), torch.no_grad():
            each[0].weight[0], each[1].weight[5] = 7, 9
    same(weights(model), weights(reference))


@on_ranks(2)
def test_unfreezing_between_the_modules_of_one_unit(mesh):
    (model, reference), x = twins(mlp()), torch.randn(3, 7)
    fully_shard([model[0], model[2]], mesh=mesh)
    for each in (model, reference):
        each.requires_grad_(False)[0](x[:, :5])
        each.requires_grad_(True)[2](x).sum().backward()
    same(gradients(model), gradients(reference))
