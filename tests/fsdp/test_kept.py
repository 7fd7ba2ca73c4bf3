"""A view of a weight that a module keeps follows that weight."""

import pytest
import torch
from torch import nn

from shardwise import fully_shard, parallelize
from tests.fsdp.common import Net, check_training, energy, sharded_twins, twins, weights
from tests.oracle import same
from tests.ranks import on_ranks

VIEWS = {
    "itself": lambda weight: weight,
    "transposed": lambda weight: weight.t(),
    "detached": lambda weight: weight.detach(),
    "data": lambda weight: weight.data,
    "row": lambda weight: weight.detach()[1],
    "clone": lambda weight: weight.detach().clone(),
}


def caching(view):
    def forward(net, x):
        if not net.cache:
            net.cache.append(VIEWS[view](net.layer.weight))
        return net.layer(x).tanh() + (x[..., None] * net.cache[0]).sum(-1)

    return nn.Sequential(nn.Linear(5, 5), Net(forward, layer=nn.Linear(5, 5), cache=[]))


@pytest.mark.parametrize("view", VIEWS)
@on_ranks(2)
def test_with_own_batches(mesh, view):
    check_training(*sharded_twins(caching(view), mesh), mesh)


@pytest.mark.parametrize("view", VIEWS)
@on_ranks(2, names=("dp",))
def test_with_one_batch(mesh, view):
    (model, reference), x = twins(caching(view)), torch.randn(4, 5)
    parallelize(model, mesh)
    for each in (model, reference):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            energy(each, x).backward()
            optimizer.step()
    with torch.inference_mode():
        same([weights(model), model(x)], [weights(reference), reference(x)])


@on_ranks(2)
def test_weights_that_are_parts_of_one_buffer(mesh):
    def forward(net, x):
        if not net.cache:
            net.cache.append(net.first.weight.detach())
        return net.second(net.first(x)) + x @ net.cache[0]

    layers = {"first": nn.Linear(5, 5), "second": nn.Linear(5, 5)}
    model, reference = sharded_twins(nn.Sequential(Net(forward, cache=[], **layers)), mesh)
    for each in (model, reference):
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(each.parameters()).detach(), each.parameters())
    check_training(model, reference, mesh)


def replacing(net, x):
    if not net.cache:
        net.cache.append(net.layer.weight.data)
        net.layer.weight.data = net.layer.weight.data * 2
    return net.layer(x) + x @ net.cache[0]


@on_ranks(2)
def test_data_that_the_weight_no_longer_has_stay(mesh):
    model, reference = twins(Net(replacing, layer=nn.Linear(5, 5), cache=[]))
    check_training(fully_shard(model, mesh=mesh), reference, mesh)
