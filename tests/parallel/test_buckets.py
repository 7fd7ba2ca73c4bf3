import copy

import pytest
import torch
from torch import nn

import shardwise
from shardwise import SequenceParallel, Shard
from shardwise.parallel import buckets
from tests.oracle import place, same
from tests.overlap import at_any_size, events, spelled
from tests.ranks import on_accelerator, on_ranks


def order_of_backward(mesh):
    """Of three layers in two buckets, the first of which has one layer."""
    reference = nn.Sequential(*[nn.Linear(4, 4, bias=False) for _ in range(3)]).to(mesh.device)
    model, x = shardwise.distribute_module(copy.deepcopy(reference), mesh), torch.randn(5, 4).to(mesh.device)
    buckets.sum_gradients_together(model, buckets.slots_of(model.modules()), mesh)
    with at_any_size(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 100)
        loss = model(place(x, mesh, Shard(0))).square().sum()
        with events("mm") as order:
            loss.backward()
    reference(x).square().sum().backward()
    same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()])
    return order


@on_ranks(2, transport=("shm", "gloo"))
def test_a_full_bucket_leaves_while_backward_goes_on(mesh, transport):
    assert order_of_backward(mesh) == spelled("c c c c s0 c s1 w0 w1" if transport == "gloo" else "c c c c c")


@on_accelerator(2)
def test_buckets_leave_on_a_side_stream(mesh):
    assert order_of_backward(mesh) == spelled("c c c c s0 c s1 w0 w1")


def normed_blocks(mesh):
    reference = nn.Sequential(*[nn.Sequential(nn.LayerNorm(4), nn.Tanh()) for _ in range(2)])
    return shardwise.parallelize_module(copy.deepcopy(reference), mesh, {"*.0": SequenceParallel()}), reference


@on_ranks(2)
def test_a_block_is_compiled_while_its_aliases_have_gradients(mesh):
    model, reference = normed_blocks(mesh)
    for block in model:
        block.compile(backend="aot_eager", dynamic=False)
    for length in (4, 6):
        x = torch.randn(2, length, 4)
        model(place(x, mesh, Shard(1))).sum().backward()
        reference(x).sum().backward()
    same(*[[p.grad for p in each.parameters()] for each in (model, reference)])


def with_hook_on_weight(model, x):
    def clamp(module, args):
        module.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))

    model[0][0].register_forward_pre_hook(clamp)
    (model(x).sum() + model[0][0].weight.square().sum()).backward()
    return [p.grad for p in model.parameters()]


@on_ranks(2)
def test_a_hook_on_an_alias_gets_the_whole_gradient_of_its_parameter(mesh):
    (model, reference), x = normed_blocks(mesh), torch.randn(2, 3, 4)
    same(with_hook_on_weight(model, place(x, mesh, Shard(1))), with_hook_on_weight(reference, x))


def annotate(module, args):
    weight = module.weight
    weight.calls = getattr(weight, "calls", 0) + 1
    vars(weight).pop("is_fresh", None)
    if not hasattr(weight, "row"):
        weight.row = weight[None]
    return args[0] * weight.calls + weight.row


@on_ranks(2)
def test_attributes_that_forward_sets_on_an_alias_are_its_parameters(mesh):
    (model, reference), x = normed_blocks(mesh), torch.randn(2, 3, 4)
    for each, given in ((model, place(x, mesh, Shard(1))), (reference, x)):
        each[0][0].weight.is_fresh = True
        each[0][0].register_forward_pre_hook(annotate)
        for _ in range(3):
            each(given).square().sum().backward()
        assert each[0][0].weight.calls == 3 and not hasattr(each[0][0].weight, "is_fresh")
    same(*[[p.grad for p in each.parameters()] for each in (model, reference)])
