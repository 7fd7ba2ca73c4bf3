"""A sharded parameter that meets this rank's own activations while it is not gathered."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise import (
    ColwiseParallel,
    DTensor,
    MixedPrecisionPolicy,
    Replicate,
    ShardwiseError,
    fully_shard,
    parallelize_module,
)
from tests.fsdp.common import Net, check_gradients, check_training, energy, gradients, mlp, sharded_twins, twins
from tests.oracle import same
from tests.ranks import on_ranks


class Fused(torch.autograd.Function):
    """A head and its loss, on raw memory."""

    @staticmethod
    def forward(ctx, x, weight):
        scores = torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)
        ctx.save_for_backward(scores @ weight, scores.T @ x)
        return scores.square().sum() / 200

    @staticmethod
    def backward(ctx, gradient):
        return tuple(gradient * saved / 100 for saved in ctx.saved_tensors)


def closing_over(x):
    class Scores(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: x @ weight.T)
        backward = staticmethod(lambda ctx, gradient: gradient.T @ x)

    return Scores.apply


def whole(weight):
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def replicated(weight):
    if not isinstance(weight, DTensor):
        return weight
    return weight.redistribute(placements=[Replicate()] * weight.device_mesh.ndim)


def replica(weight):
    return replicated(weight).to_local() if isinstance(weight, DTensor) else weight


LOSSES = {
    "function": lambda m, x: Fused.apply(m[0](x), m[2].weight) + Fused.apply(x, m[0].weight * 2),
    "closure": lambda m, x: closing_over(x)(m[0].weight).square().mean(),
    "checkpoint": lambda m, x: checkpoint(F.linear, x, m[0].weight, use_reentrant=True).square().mean(),
    "full_tensor": lambda m, x: Fused.apply(x, whole(m[0].weight)) + whole(m[2].weight.square().sum()) / 9,
    "redistribute": lambda m, x: F.linear(x, replicated(m[0].weight)).square().mean(),
    "to_local": lambda m, x: Fused.apply(x, replica(m[0].weight)),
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


@pytest.mark.parametrize("name", LOSSES)
@on_ranks(3)
def test_evaluation(mesh, name):
    (model, reference), x = sharded_twins(mlp(), mesh), torch.randn(3, 3, 5)[mesh.rank]
    with torch.no_grad():
        same(LOSSES[name](model, x), LOSSES[name](reference, x))


@pytest.mark.parametrize("dtype", [torch.float16, None])
@on_ranks(2)
def test_a_function_gets_the_dtype_that_the_module_would(mesh, dtype):
    class Dtype(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: weight.new_zeros(()))

    layer = fully_shard(nn.Linear(5, 7), mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            seen = {Dtype.apply(torch.ones(5).half(), weight).dtype for weight in (layer.weight, layer.weight.T)}
        assert seen == {dtype or torch.float32}


@on_ranks(2)
def test_a_functions_write_to_a_gathered_weight_raises(mesh):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x @ weight.mul_(2).T)

    layer, reference = twins(nn.Linear(5, 7))
    with pytest.raises(ShardwiseError, match=r"Doubling wrote to a tensor of shape \(7, 5\)"):
        Doubling.apply(torch.ones(5), fully_shard(layer, mesh=mesh).weight)
    same(layer.weight, reference.weight)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient.T @ ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "product", [Product.apply, F.linear, lambda x, w: x @ whole(w).T], ids=["apply", "op", "whole"]
)
@on_ranks(2)
def test_compiled(mesh, product):
    def loss(x, weight):
        return product(x, weight).square().mean()

    torch.compiler.reset()
    (model, reference), compiled = sharded_twins(mlp(), mesh), torch.compile(loss, backend="aot_eager")
    check_gradients(model, reference, mesh, lambda m, x: (compiled if m is model else loss)(x, m[0].weight))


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


def with_a_late_adapter(mesh):
    layer, reference = twins(nn.Linear(5, 7))
    fully_shard(layer, mesh=mesh)
    layer.adapter, reference.adapter = twins(nn.Sequential(nn.Linear(5, 2, bias=False), nn.Linear(2, 7, bias=False)))
    return layer, reference


def merge(layer):
    layer.weight.data += layer.adapter[1].weight @ layer.adapter[0].weight


@on_ranks(3)
def test_a_late_adapter_merges_before_any_forward(mesh):
    layer, reference = with_a_late_adapter(mesh)
    for each in (layer, reference):
        merge(each)
        del each.adapter
    same(layer.weight, reference.weight)
    check_training(layer, reference, mesh)


@on_ranks(3)
def test_a_late_adapter_that_differs_between_ranks_merges_only_after_a_forward(mesh):
    layer, reference = with_a_late_adapter(mesh)
    layer.adapter[0].weight.data += mesh.get_rank() == 2
    with pytest.raises(ShardwiseError, match=r"added after fully_shard.*differs between the ranks. Run one forward"):
        merge(layer)
    same(layer.weight, reference.weight)
    layer(torch.ones(5))
    merge(layer)
    merge(reference)
    same(layer.weight, reference.weight)


@on_ranks(3)
def test_no_gradient_is_lost_in_a_write_from_unsharded_parameters(mesh):
    layer, _ = with_a_late_adapter(mesh)
    merged = layer.bias.clone().add_(layer.adapter(torch.ones(5)))
    with pytest.raises(ShardwiseError, match="backward cannot pass"):
        merged.sum().backward()


@on_ranks(2)
def test_a_write_to_the_full_tensor_leaves_its_gradient_averaged(mesh):
    layer = fully_shard(nn.Linear(4, 4), mesh=mesh)
    weight = layer.weight.full_tensor()
    weight *= mesh.rank + 1
    weight.sum().backward()
    same(layer.weight.grad, torch.full((4, 4), 1.5))


WRITES = {
    "copy": lambda w, x: w.copy_(x.expand(w.shape)),
    "through data": lambda w, x: w.data.add_(x.expand(w.shape)),
    "assigned": lambda w, x: setattr(w, "data", x.repeat(w.shape)),
    "a row": lambda w, x: w.data.__setitem__(0, x.expand(5)),
    "a scalar": lambda w, x: w.data.mul_(x),
    "a list": lambda w, x: torch._foreach_add_([w.data], [x.repeat(w.shape)]),
    "a list and a scalar": lambda w, x: torch._foreach_mul_([w.data], x),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("has_grad", [False, True])
@on_ranks(2)
def test_a_plain_tensor_that_differs_between_ranks_is_no_weight(mesh, write, has_grad):
    layer = fully_shard(nn.Linear(5, 4), mesh=mesh, reshard_after_forward=False)
    layer(torch.ones(5))
    with pytest.raises(ShardwiseError, match="ranks disagree"):
        with torch.set_grad_enabled(has_grad):
            WRITES[write](layer.weight.detach() if write == "copy" else layer.weight, torch.tensor(1.0 + mesh.rank))
        layer(torch.ones(5))


@pytest.mark.parametrize("through_gradient", [False, True])
@on_ranks(2)
def test_a_plain_tensor_that_a_hook_writes_in_backward_is_compared(mesh, through_gradient):
    def update(weight):
        if through_gradient:
            torch._foreach_sub_([weight], [weight.grad * rate])
        else:
            weight.sub_(rate)

    layer, reference = twins(nn.Linear(5, 4))
    fully_shard(layer, mesh=mesh)
    rate = torch.tensor(0.5)
    for each in (layer, reference):
        each.weight.register_post_accumulate_grad_hook(update)
        each(torch.ones(5)).sum().backward()
    same(layer(torch.ones(5)), reference(torch.ones(5)))
    rate += mesh.rank
    with pytest.raises(ShardwiseError, match="ranks disagree"):
        layer(torch.ones(5)).sum().backward()
        layer(torch.ones(5))


@on_ranks(2)
def test_a_scalar_that_differs_between_ranks_and_meets_a_weight_without_grad(mesh):
    layer = fully_shard(nn.Linear(5, 4), mesh=mesh)
    with pytest.raises(ShardwiseError, match="ranks disagree"), torch.no_grad():
        (layer.weight * torch.tensor(1.0 + mesh.rank)).sum().item()
