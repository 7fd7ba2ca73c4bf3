"""Gradients that accumulate without sync count exactly as those in `.grad` do on one device."""

import pytest
import torch

from shardwise import FullyShardedDataParallel
from tests.fsdp.common import energy, gradients, mlp, sharded_twins
from tests.oracle import same
from tests.ranks import on_ranks


def dropped(model, loss, sync):
    loss().backward()
    model.zero_grad()
    sync()
    loss().backward()


def frozen_meanwhile(model, loss, sync):
    loss().backward()
    model[0].weight.requires_grad_(False)
    model[2].requires_grad_(False)
    sync()
    loss().backward()


def for_some_parameters(model, loss, sync):
    loss().backward(inputs=[model[0].weight, model[2].bias])
    sync()
    loss().backward(inputs=[model[2].weight])


def with_gradients_taken_aside(model, loss, sync):
    loss().backward()
    first = torch.autograd.grad(loss(), model[2].weight)
    sync()
    second = torch.autograd.grad(loss(), model[2].weight)
    loss().backward()
    return first, second


def with_a_penalty_on_gradients(model, loss, sync):
    for _ in range(2):
        (gradient,) = torch.autograd.grad(loss(), model[2].weight, create_graph=True)
        (loss() + gradient.square().sum()).backward()
        sync()


@pytest.mark.parametrize(
    "steps", [dropped, frozen_meanwhile, for_some_parameters, with_gradients_taken_aside, with_a_penalty_on_gradients]
)
@on_ranks(2, transport=("shm", "gloo"))
def test_steps_that_begin_without_sync(mesh, steps):
    (model, reference), batches = sharded_twins(mlp(), mesh), torch.randn(2, 3, 5)
    model.set_requires_gradient_sync(False)
    got = steps(model, lambda: energy(model, batches[mesh.rank]), lambda: model.set_requires_gradient_sync(True))
    want = steps(reference, lambda: energy(reference, batches), lambda: None)
    same([got, gradients(model)], [want, gradients(reference)])


@on_ranks(2)
def test_a_weight_that_is_computed_from_a_parameter(mesh):
    (model, reference), x = sharded_twins(mlp(), mesh), torch.randn(3, 5)
    for each in (model, reference):
        torch.func.functional_call(each, {"0.weight": each[0].weight * 2}, (x,)).sum().backward()
    same(gradients(model), gradients(reference))


@on_ranks(2)
def test_zero_grad_reaches_accumulated_gradients_and_the_models_own_method(mesh):
    class Counting(torch.nn.Linear):
        def zero_grad(self, set_to_none=True):
            calls.append(set_to_none)

    calls, wrapper = [], FullyShardedDataParallel(Counting(2, 2))
    with wrapper.no_sync():
        wrapper(torch.ones(2)).sum().backward()
    wrapper.zero_grad()
    wrapper(torch.ones(2)).sum().backward()
    same([wrapper.module.bias.grad, calls], [torch.ones(2), [True]])
