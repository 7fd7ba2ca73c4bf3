"""`torch.compile` inside and around sharded modules."""

import gc
import weakref

import pytest
import torch
from torch import nn

from shardwise import fully_shard
from tests.fsdp.common import Net, check_training, energy, twins
from tests.ranks import on_ranks

INSIDE = {"backend": "aot_eager", "fullgraph": True}


@pytest.mark.parametrize("order", ["compile first", "shard first", "whole model"])
@on_ranks(2)
def test_compiled_training_frees_its_weights(mesh, order):
    torch.compiler.reset()
    model, reference = twins(nn.Sequential(*(Block() for _ in range(3))))
    blocks = list(model)
    for index, block in enumerate(blocks):
        model[index] = fully_shard(torch.compile(block, **INSIDE) if order == "compile first" else block, mesh=mesh)
        if order == "shard first":
            block.compile(**INSIDE)
    fully_shard(model, mesh=mesh)
    runner = torch.compile(model, backend="aot_eager") if order == "whole model" else model
    check_training(Renamed(runner), reference, mesh)

    model[1].unshard()
    storage = weakref.ref(blocks[1].layer.weight.untyped_storage())  # the next forward uses this copy
    gc.disable()
    try:
        loss = energy(runner, torch.randn(3, 5))
        assert storage() is None
    finally:
        gc.enable()
    loss.backward()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5)

    def forward(self, x):
        return x + self.layer(x).tanh()


class Renamed:
    """A model whose parameters have the names that they had before it was compiled."""

    def __init__(self, model):
        self.model, self.parameters = model, model.parameters

    def __call__(self, x):
        return self.model(x)

    def named_parameters(self):
        return [(name.replace("_orig_mod.", ""), parameter) for name, parameter in self.model.named_parameters()]


def reading(net, x):
    return net.layer(x) + x @ net.layer.weight.data.t()


def writing(net, x):
    net.layer.weight.data.clamp_(-0.2, 0.2)
    return net.layer(x)


def assigning(net, x):
    net.layer.weight.data = net.layer.weight.data.clamp(-0.2, 0.2)
    return net.layer(x)


@pytest.mark.parametrize(("forward", "fullgraph"), [(reading, True), (writing, True), (assigning, False)])
@on_ranks(2)
def test_the_data_of_a_weight(mesh, forward, fullgraph):
    torch.compiler.reset()
    model, reference = twins(Net(forward, layer=nn.Linear(5, 3)))
    fully_shard(model, mesh=mesh).compile(backend="aot_eager", fullgraph=fullgraph)
    check_training(model, reference, mesh)
