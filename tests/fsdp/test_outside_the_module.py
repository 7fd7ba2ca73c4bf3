"""A sharded parameter that meets this rank's own activations while it is not gathered."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwise import ColwiseParallel, DTensor, MixedPrecisionPolicy, ShardwiseError, fully_shard, parallelize_module
from tests.fsdp.common import Net, check_gradients, check_training, energy, gradients, mlp, sharded_twins, twins
from tests.oracle import same
from tests.ranks import on_ranks

LOSSES = {
    "forward": lambda m, x: energy(m.forward, x),
    "weight": lambda m, x: F.linear(x, m[0].weight).square().mean() + energy(m, x),
    "derived": lambda m, x: (x @ F.normalize(m[0].weight).T).square().mean(),
    "penalty": lambda m, x: energy(m, x) + 0.1 * m[2].weight.square().sum(),
    "scalar": lambda m, x: energy(m, x) * m[2].bias.sum().exp(),
    "lookup": lambda m, x: m[2].weight[x.argmax(1)].square().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
@on_ranks(2, 2)
def test_gradients_are_averaged(mesh, name):
    for ranks in (mesh, mesh.flatten()):
        model, reference = twins(mlp())
        check_training(fully_shard(model, mesh=ranks), reference, ranks, LOSSES[name])


@pytest.mark.parametrize("name", LOSSES)
@on_ranks(3)
def test_the_divide_factor_applies(mesh, name):
    model, reference = twins(mlp())
    fully_shard(model, mesh=mesh).set_gradient_divide_factor(0.5)
    model, batches = copy.deepcopy(model), torch.randn(3, 3, 5)
    LOSSES[name](model, batches[mesh.get_rank()]).backward()
    (sum(LOSSES[name](reference, x) for x in batches) / 0.5).backward()
    same(gradients(model), gradients(reference))


@on_ranks(2)
def test_parameters_with_different_divide_factors_cannot_mix(mesh):
    model, _ = sharded_twins(mlp(), mesh)
    model[0].set_gradient_divide_factor(1.0)
    with pytest.raises(ShardwiseError, match=r"different factors, \[1.0, 2\]"):
        torch.randn(3, 7) * (model[0].bias + model[2].bias)


@on_ranks(2, 2)
def test_with_tensor_parallel_activations_and_weights(mesh):
    def loss(m, x):
        hidden = m[0](x)
        return (F.linear(hidden, m[2].weight) + F.linear(x, m[0].weight)).square().mean()

    model, reference = twins(mlp())
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()})
    fully_shard(model[0], mesh=mesh["dp"])
    check_training(fully_shard(model, mesh=mesh["dp"]), reference, mesh["dp"], loss)


@on_ranks(3)
def test_with_narrow_activations(mesh):
    model = Net(lambda n, x: F.linear(n.a(x), n.a.weight.t()), a=nn.Linear(5, 7))
    model, reference = sharded_twins(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    check_gradients(model, reference, mesh, rtol=3e-2, atol=5e-3)


@on_ranks(3)
def test_second_derivatives(mesh):
    model, reference = sharded_twins(mlp(), mesh)
    batches, loss = torch.randn(3, 3, 5), LOSSES["derived"]
    values = loss(model, batches[mesh.get_rank()]), sum(loss(reference, x) for x in batches) / 3
    for each, value in zip((model, reference), values):
        torch.autograd.grad(value, each[0].weight, create_graph=True)[0].square().sum().backward()
    same(gradients(model), gradients(reference))


@on_ranks(3)
def test_edits_stay_sharded_and_refuse_activations(mesh):
    layer = fully_shard(nn.Linear(5, 7), mesh=mesh)
    layer.weight.data.copy_(torch.ones(7, 5))
    with torch.no_grad():
        assert isinstance(layer.weight * torch.tensor(2.0), DTensor)
    same(layer.weight, torch.ones(7, 5))
    with pytest.raises(ShardwiseError, match="own activation"):
        layer.bias.new_zeros(3, 7).add_(layer(torch.randn(3, 5)))
