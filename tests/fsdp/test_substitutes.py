"""What a forward does to a weight, besides computing with it, is done to the parameter."""

import pytest
import torch
from torch import nn

from shardwise import ShardwiseError, fully_shard, parallelize
from tests.fsdp.common import Net, energy, gradients, twins, weights
from tests.oracle import same
from tests.ranks import on_ranks

both_ways = pytest.mark.parametrize("shard", [fully_shard, parallelize])


def binarized(net, x):
    weight = net.layer.weight
    if not hasattr(weight, "_real_valued"):
        weight._real_valued = weight.data.clone()
    weight.data = weight._real_valued.sign()
    return net.layer(x)


def with_a_cached_view(net, x):
    weight = net.layer.weight
    if not hasattr(weight, "transposed"):
        weight.transposed = weight.detach().t()
    return net.layer(x) + x @ weight.transposed


def hooked_once(net, x):
    if not hasattr(net, "handle"):
        net.handle = net.layer.weight.register_hook(lambda gradient: gradient / 2)
    return net.layer(x)


def zeroing(net, x):
    net.zero_grad()
    return net.layer(x)


def reading_the_gradient(net, x):
    gradient = net.layer.weight.grad
    return net.layer(x) * (1 if gradient is None else 1 + gradient.abs().mean().item())


@both_ways
@pytest.mark.parametrize("forward", [binarized, with_a_cached_view, hooked_once, zeroing, reading_the_gradient])
@on_ranks(2, names=("dp",))
def test_attributes_hooks_and_gradients(mesh, forward, shard):
    (model, reference), x = twins(Net(forward, layer=nn.Linear(5, 3))), torch.randn(4, 5)
    shard(model, mesh=mesh)
    for each in (model, reference):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(3):
            energy(each, x).backward()
            if forward is binarized:
                each.layer.weight.data.copy_(each.layer.weight._real_valued)
            optimizer.step()
            if forward is binarized:
                each.layer.weight._real_valued.copy_(each.layer.weight.data)
    same([weights(model), gradients(model)], [weights(reference), gradients(reference)])


@both_ways
@on_ranks(2, names=("dp",))
def test_unfreezing(mesh, shard):
    net = Net(lambda net, x: net.layer.requires_grad_()(x), layer=nn.Linear(5, 3).requires_grad_(False))
    (model, reference), x = twins(net), torch.randn(4, 5)
    shard(model, mesh=mesh)
    with pytest.raises(ShardwiseError, match="forward unfroze"):
        energy(model, x).backward()
    for each in (model, reference):
        energy(each, x).backward()
    same(gradients(model), gradients(reference))


def freezing(net, x):
    net.layer.weight.requires_grad_(False)
    return net.layer(x)


def freezing_after_use(net, x):
    y = net.layer(x)
    net.layer.weight.requires_grad = False
    return y


def freezing_for_one_use(net, x):
    before = net.layer(x)
    frozen = net.layer.requires_grad_(False)(before.tanh())
    assert not net.layer.weight.requires_grad
    return net.layer.requires_grad_()(frozen.tanh())


@both_ways
@pytest.mark.parametrize("forward", [freezing, freezing_after_use, freezing_for_one_use])
@on_ranks(2, names=("dp",))
def test_freezing(mesh, forward, shard):
    (model, reference), x = twins(Net(forward, layer=nn.Linear(5, 5))), torch.randn(4, 5)
    shard(model, mesh=mesh)
    for _ in range(2):
        for each in (model, reference):
            energy(each, x).backward()
        same(gradients(model), gradients(reference))
        assert model.layer.weight.requires_grad == reference.layer.weight.requires_grad


def with_its_own_gradient(net, x):
    y = net.layer(x).tanh()
    (gradient,) = torch.autograd.grad(y.square().mean(), net.layer.weight, create_graph=True)
    net.seen.append(net.layer.weight)
    return nn.functional.linear(y, net.layer.weight - gradient)


@pytest.mark.parametrize("options", [{}, {"zero_stage": 1}, {"mixed_precision": torch.float64}])
@on_ranks(2, names=("dp",))
def test_autograd_grad_counts_all_uses_of_a_weight(mesh, options):
    (model, reference), x = twins(Net(with_its_own_gradient, layer=nn.Linear(5, 5), seen=[])), torch.randn(4, 5)
    parallelize(model, mesh, **options)
    results = []
    for each in (model, reference):
        loss = energy(each, x) + energy(each, 2 * x if "mixed_precision" in options else each(x))
        results.append(torch.autograd.grad(loss, each.seen[0]))
    same(*results)
