"""Softmax, the normalisation layers and the losses."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise import Replicate, Shard
from tests.oracle import check, kinds, place, same
from tests.ranks import on_ranks
from tests.rules.families import check_ruled, leaf, traced

REDUCTIONS = ("none", "mean", "sum")


def each_reduction(loss, **options):
    return lambda *operands: [loss(*operands, reduction=reduction, **options) for reduction in REDUCTIONS]


def labels(*shape):
    return torch.randint(-1, 4, shape).apply_(lambda label: -100 if label < 0 else label)


def unit(*shape):
    return torch.rand(shape).requires_grad_()


CASES = {
    "layer norm": lambda: (lambda a, w, b: F.layer_norm(a, (5, 4), w, b), leaf(2, 5, 4), leaf(5, 4), leaf(5, 4)),
    "rms norm": lambda: (lambda a, w: F.rms_norm(a, (4,), w), leaf(5, 4), leaf(4)),
    "group norm": lambda: (lambda a, w, b: F.group_norm(a, 2, w, b), leaf(2, 6, 4), leaf(6), leaf(6)),
    "instance norm": lambda: (lambda a, w: F.instance_norm(a, weight=w), leaf(2, 4, 5), leaf(4)),
    "batch norm": lambda: (lambda a, w, b: F.batch_norm(a, None, None, w, b, True), leaf(4, 2, 5), leaf(2), leaf(2)),
    "weight norm": lambda: (torch._weight_norm, leaf(4, 5), leaf(4, 1)),
    "renorm": lambda: (lambda a: a.renorm(2, 0, 1.5), leaf(4, 5)),
    "squared error": lambda: (each_reduction(F.mse_loss), leaf(4, 2), leaf(4, 2)),
    "huber": lambda: (each_reduction(F.huber_loss, delta=0.5), leaf(4, 2), leaf(4, 2)),
    "binary": lambda: (each_reduction(F.binary_cross_entropy), unit(4, 2), unit(4, 2), torch.rand(2)),
    "divergence": lambda: (lambda a, b: F.kl_div(a, b, reduction="batchmean"), leaf(4, 2), unit(4, 2)),
    "margin": lambda: (each_reduction(F.multi_margin_loss), leaf(4, 5), torch.tensor([0, 4, 2, 2])),
    "triplet": lambda: (each_reduction(F.triplet_margin_loss), leaf(4, 5), leaf(4, 5), leaf(4, 5)),
    "likelihood": lambda: (each_reduction(F.nll_loss), leaf(2, 4, 5), labels(2, 5), torch.rand(4)),
    "cross entropy": lambda: (each_reduction(F.cross_entropy), leaf(2, 4, 5), labels(2, 5), torch.rand(4)),
    "smoothed": lambda: (each_reduction(F.cross_entropy, label_smoothing=0.2), leaf(5, 4), labels(5)),
    "one row": lambda: (each_reduction(F.cross_entropy), leaf(4), torch.tensor(3)),
    "all ignored": lambda: (F.cross_entropy, leaf(2, 4), torch.tensor([-100, -100])),
    "alignment": lambda: (
        lambda x, y: each_reduction(F.ctc_loss)(x.log_softmax(2), y, [5, 4], [2, 1]),
        *(leaf(5, 2, 4), torch.tensor([[1, 3], [2, 0]])),
    ),
}


@pytest.mark.parametrize("name", CASES)
@on_ranks(3)
def test_on_a_line(mesh, name):
    check_ruled(mesh, *CASES[name](), most=6)


@on_ranks(1, 2)
def test_with_an_axis_of_one_rank(mesh):
    for case in CASES.values():
        check_ruled(mesh, *case(), most=0)


@pytest.mark.slow
@on_ranks(2, 2)
def test_on_a_grid(mesh):
    for case in CASES.values():
        check_ruled(mesh, *case(), most=2)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(2), nn.InstanceNorm1d(2, affine=True, track_running_stats=True)])
@on_ranks(3)
def test_running_statistics(mesh, layer):
    for dim in range(3):
        plain, ours = copy.deepcopy(layer), copy.deepcopy(layer)
        for training in (True, True, False):
            x = torch.randn(4, 2, 5) * 3 + 1
            same(ours.train(training)(place(x, mesh, Shard(dim))), plain.train(training)(x))
            same(ours.state_dict(), plain.state_dict())


@on_ranks(3)
def test_batch_norm_takes_one_small_collective_each_way(mesh):
    x, layer = place(leaf(300, 2), mesh, Shard(0)), nn.BatchNorm1d(2)
    with shardwise.trace() as trace:
        y = layer(x)
        y.backward(y.detach())
    assert kinds(trace) == ["all_gather", "all_reduce"] and trace.bytes_received < 200


@on_ranks(3)
def test_only_statistics_travel(mesh):
    x = torch.randn(2, 600)
    for function in (lambda x: F.layer_norm(x, (600,)), lambda x: F.rms_norm(x, (600,)), lambda x: x.softmax(1)):
        result, trace = traced(mesh, function, x, 1)
        assert result.placements == (Shard(1),) and trace.bytes_received < 100
        assert not traced(mesh, function, x, 0)[1].collectives
    assert not traced(mesh, lambda x: F.group_norm(x, 3), x, 1)[1].collectives


@on_ranks(3)
def test_a_reduced_loss_is_replicated_by_one_collective(mesh):
    for loss, target in ((F.l1_loss, torch.randn(5, 4)), (F.cross_entropy, labels(5)), (F.nll_loss, labels(5))):
        result, trace = traced(mesh, loss, torch.randn(5, 4), 0, target)
        assert result.placements == (Replicate(),) and kinds(trace) == ["all_reduce"]


@on_ranks(2)
def test_cut_classes_take_one_collective_and_keep_one_copy_of_the_logits(mesh):
    logits, saved = place(leaf(6, 1000), mesh, Shard(1)), []
    with shardwise.trace() as trace:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            loss = F.cross_entropy(logits, labels(6))
        loss.backward()
    assert kinds(trace) == ["all_gather"]
    assert [size for size in saved if size > 100] == [6 * 500]


@on_ranks(2)
def test_cut_classes_with_extreme_logits(mesh):
    logits = torch.randn(3, 4) + torch.tensor([[0], [1e4], [-1e4]])
    logits[0, 2:] = -math.inf  # one rank holds nothing else
    target = torch.tensor([1, 3, 0])
    check(mesh, each_reduction(F.cross_entropy), logits.requires_grad_(), target, placements=[[Shard(1)], [Shard(0)]])


@on_ranks(2)
def test_cut_classes_twice_differentiated_and_in_half_precision(mesh):
    target, cut = torch.tensor([1, 3, 0]), [[Shard(1)]]
    check(
        mesh,
        lambda x: torch.autograd.grad(F.cross_entropy(x, target), x, create_graph=True),
        leaf(3, 5),
        placements=cut,
    )
    halves = leaf(3, 5, dtype=torch.bfloat16)
    check(mesh, lambda x: F.cross_entropy(x, target), halves, placements=cut, rtol=2e-2, atol=2e-3)
    with torch.autocast("cpu"):
        check(mesh, lambda x: F.cross_entropy(x, target), halves, placements=cut, rtol=1e-2)


@on_ranks(2)
def test_a_class_out_of_range_raises_on_every_rank(mesh):
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        F.cross_entropy(place(leaf(2, 4), mesh, Shard(1)), torch.tensor([1, 4]))


@on_ranks(2)
def test_results_have_the_strides_of_one_process(mesh):
    layers = (
        lambda x: x.softmax(3),
        lambda x: F.layer_norm(x, (5,)),
        lambda x: F.group_norm(x, 2),
        F.instance_norm,
        lambda x: F.batch_norm(x, None, None, training=True),
    )
    for shape, order in (((2, 4, 5, 3), (0, 1, 3, 2)), ((2, 3, 5, 4), (0, 3, 1, 2))):
        x = torch.randn(shape)
        for (index, layer), dim in itertools.product(enumerate(layers), (0, 2)):
            ours, plain = layer(place(x, mesh, Shard(dim)).permute(order)), layer(x.permute(order))
            assert ours.stride() == plain.stride(), (index, order, dim)
            same(ours, plain)


@on_ranks(2)
def test_a_hook_outlives_a_write_to_a_result_with_channels_last(mesh):
    def gradient(norm, x):
        y = norm(x.requires_grad_().contiguous(memory_format=torch.channels_last))
        y.register_hook(lambda gradient: gradient * 3)
        y.relu_().square().sum().backward()
        return x.grad

    x = torch.randn(2, 4, 4, 3, dtype=torch.float64)
    for norm in (lambda x: F.group_norm(x, 2), lambda x: F.batch_norm(x, None, None, training=True)):
        same(gradient(norm, place(x, mesh, Shard(2))), gradient(norm, x.clone()))
