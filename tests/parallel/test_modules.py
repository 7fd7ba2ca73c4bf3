import pytest
import torch
from torch import nn

import shardwise
from shardwise import Replicate, Shard
from tests.oracle import same
from tests.ranks import on_ranks


@on_ranks(3)
def test_distribute_module_keeps_ties_hooks_and_attributes(mesh):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    weight = model[2].weight = model[0].weight
    weight.note, calls = "kept", []
    handle = weight.register_hook(lambda g: calls.append(g.shape))

    def partition(name, module, mesh):
        if name == "0":
            module.weight = nn.Parameter(shardwise.distribute_tensor(module.weight, mesh, [Shard(0)]))

    shardwise.distribute_module(model, mesh, partition, output_fn=lambda module, out, mesh: out.full_tensor())
    assert model[0].weight is weight is model[2].weight and weight.note == "kept"
    assert weight.placements == (Shard(0),) and model[1].running_mean.placements == (Replicate(),)
    for _ in range(2):
        out = model(torch.randn(3, 4))
        out.sum().backward()
        handle.remove()
    assert type(out) is torch.Tensor and calls == [(4, 4)]


@on_ranks(2)
def test_a_model_can_be_sharded_while_an_earlier_graph_lives(mesh):
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)), torch.randn(4, 3)
    earlier, view = model(x), model[0].weight.t()
    shardwise.distribute_module(model, mesh)
    same([model(x), model[0].weight.t()], [earlier, view])
    with pytest.raises(RuntimeError, match="recorded before"):
        earlier.sum().backward()
    del earlier, view
    model(x).sum().backward()
    same(model[1].bias.grad, torch.full((2,), 4.0))
