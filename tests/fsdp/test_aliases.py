"""Weights that are tied by their memory alone serve for inference, and are never trained apart unnoticed."""

import pytest
import torch
from torch import nn

from shardwise import ShardwiseError, fully_shard, parallelize
from tests.fsdp.common import Net, check_training, energy, mlp, shard_layers, twins
from tests.oracle import same
from tests.ranks import on_ranks


def autoencoder():
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5))
    model[2].weight = nn.Parameter(model[0].weight.t())
    return model


@pytest.mark.parametrize("shard", [shard_layers, parallelize])
@on_ranks(2, names=("dp",))
def test_the_step_raises(mesh, shard):
    model, x = autoencoder(), torch.randn(4, 5)
    expected = model(x).detach()
    shard(model, mesh)
    model.load_state_dict(model.state_dict())
    same(model(x), expected)
    energy(model, x).backward()
    torch.optim.SGD([model[0].bias], lr=0.1).step()
    with pytest.raises(ShardwiseError, match="share memory, which their shards do not"):
        torch.optim.SGD(model.parameters(), lr=0.1).step()


@on_ranks(2)
def test_parts_of_one_buffer_are_not_tied(mesh):
    model, reference = twins(mlp())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    check_training(shard_layers(model, mesh), reference, mesh)


@on_ranks(2)
def test_a_tie_that_has_ended(mesh):
    model, reference = twins(autoencoder())
    shard_layers(model, mesh)
    for each in (model, reference):
        each[2].weight.data = each[2].weight.data / 2
    check_training(model, reference, mesh)


@pytest.mark.parametrize("shard", [shard_layers, fully_shard])
@on_ranks(2)
def test_a_tie_after_sharding(mesh, shard):
    model = shard(autoencoder(), mesh=mesh)
    model[2].weight = nn.Parameter(model[0].weight.t())
    energy(model, torch.randn(4, 5)).backward()
    with pytest.raises(ShardwiseError, match="share memory"):
        torch.optim.SGD(model.parameters(), lr=0.1).step()


def tying(net, x):
    net.decoder.weight.data = net.encoder.weight.data.t()
    return net.decoder(net.encoder(x).tanh())


@pytest.mark.parametrize("shard", [fully_shard, parallelize])
@on_ranks(2, names=("dp",))
def test_a_tie_in_forward(mesh, shard):
    model, reference = twins(Net(tying, encoder=nn.Linear(5, 8), decoder=nn.Linear(8, 5)))
    shard(model, mesh=mesh)
    x = torch.randn(4, 5)
    for each in (model, reference):
        for _ in range(2):
            energy(each, x).backward()
            torch.optim.SGD(each.encoder.parameters(), lr=0.1).step()
    same(model(x), reference(x))
    with pytest.raises(ShardwiseError, match="share memory"):
        torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize("shard", [fully_shard, parallelize])
@on_ranks(2, names=("dp",))
def test_a_tie_that_only_the_first_forward_makes(mesh, shard, is_transposed):
    def forward(net, x):
        if not net.is_tied:
            data, net.is_tied = net.encoder.weight.data, True
            net.decoder.weight.data = data.t() if is_transposed else data.view(5, 8)
        return net.decoder(net.encoder(x).tanh())

    model, reference = twins(Net(forward, encoder=nn.Linear(5, 8), decoder=nn.Linear(8, 5), is_tied=False))
    shard(model, mesh=mesh)
    x = torch.randn(4, 5)
    for each in (model, reference):
        for _ in range(2):
            energy(each, x).backward()
            torch.optim.SGD(each.encoder.parameters(), lr=0.1).step()
    same(model.state_dict(), reference.state_dict())
