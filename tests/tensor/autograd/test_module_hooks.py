"""A module's backward hooks get global gradients. A deprecated one raises where it uses one that is not."""

import copy
import warnings

import pytest
import torch
from torch import nn

import shardwise
from shardwise import Partial, Replicate, Shard, ShardwiseError
from tests.oracle import place, same
from tests.ranks import on_ranks


@on_ranks(2)
def test_it_sees_and_replaces_whole_gradients(mesh):
    module, weights = nn.Tanh(), torch.tensor([1.0, -1.0, -2.0, 3.0, 1.0])
    module.register_backward_hook(lambda _, leaving, arriving: (leaving[0] / arriving[0].norm() - leaving[0].mean(),))

    def run(x):
        return [torch.autograd.grad((module(y) * weights).sum(), x) for y in (x, x * 2)]

    x = torch.randn(5, requires_grad=True)
    for placement in (Shard(0), Replicate(), Partial()):
        same(run(place(x, mesh, placement)), run(x))


SHARDING = {
    "columns": lambda layer, mesh: shardwise.parallelize_module(
        layer, mesh, shardwise.ColwiseParallel(use_local_output=False)
    ),
    "rows": lambda layer, mesh: shardwise.parallelize_module(
        layer, mesh, shardwise.RowwiseParallel(input_layouts=Replicate())
    ),
}


@pytest.mark.parametrize("name", SHARDING)
@on_ranks(2)
def test_it_may_ignore_or_pass_on_what_has_no_global_value(mesh, name):
    warnings.simplefilter("ignore", FutureWarning)
    reference, x, norms = nn.Linear(4, 6), torch.randn(3, 4, requires_grad=True), []
    layer = SHARDING[name](copy.deepcopy(reference), mesh)

    def run(module, hook):
        with module.register_backward_hook(hook):
            return torch.autograd.grad(module(x).square().sum(), x)

    def look(_, leaving, arriving):
        norms.append(arriving[0].norm().item())
        return leaving

    same(run(layer, look), run(reference, look))
    assert norms[0] == pytest.approx(norms[1])
    for hook in (
        lambda _, leaving, arriving: norms.extend(each.norm() for each in leaving if each is not None),
        lambda _, leaving, arriving: (*leaving[:-1], torch.zeros(4, 6)),
    ):
        layer = SHARDING[name](copy.deepcopy(reference), mesh)
        with pytest.raises(ShardwiseError, match="register_full_backward_hook"):
            run(layer, hook)


@on_ranks(2)
def test_under_fully_shard_it_sees_the_gradients_of_its_own_batch(mesh):
    warnings.simplefilter("ignore", FutureWarning)
    reference, x, seen = nn.Linear(4, 6), torch.randn(3, 4, requires_grad=True) + mesh.rank, []
    for layer in (shardwise.fully_shard(copy.deepcopy(reference), mesh=mesh), reference):
        layer.register_backward_hook(lambda _, leaving, arriving: seen.append([*leaving, *arriving]))
        layer(x).square().sum().backward()
    same(*seen)


def through_a_hook(x, register, hook):
    module = nn.Tanh()
    if hook is not None:
        getattr(module, register)(lambda _, gradients, *__: hook(gradients[0]))
    module(x * 2).square().sum().backward()
    return x.grad


def scale_in_place(gradient):
    gradient.mul_(3)


FULL_HOOKS = ["register_full_backward_hook", "register_full_backward_pre_hook"]
CHANGES = {
    "returned": lambda gradient: (gradient * 3,),
    "in place": scale_in_place,
    "plain": lambda gradient: (torch.ones(gradient.shape),),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("register", FULL_HOOKS)
@on_ranks(2)
def test_a_full_hook_must_change_the_gradient_on_all_ranks(mesh, register, change):
    x, hook = torch.randn(5, requires_grad=True), CHANGES[change]
    same(through_a_hook(place(x, mesh, Shard(0)), register, hook), through_a_hook(x, register, hook))
    with pytest.raises(ShardwiseError, match="parts of different tensors"):
        through_a_hook(place(x, mesh, Shard(0)), register, hook if mesh.rank else None).full_tensor()


@pytest.mark.parametrize("register", FULL_HOOKS)
@on_ranks(2)
def test_a_full_hook_may_look_at_the_gradient_on_one_rank(mesh, register):
    def look(gradient):
        (gradient * 2).to_local().sum()
        return (gradient.clone(),)

    x = torch.randn(5, requires_grad=True)
    same(through_a_hook(place(x, mesh, Shard(0)), register, look if mesh.rank else None), through_a_hook(x, "", None))
