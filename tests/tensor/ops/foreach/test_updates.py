"""Adam's update on the local tensors, against one process, and what the ranks know of it afterwards."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise
from shardwise import Replicate, Shard
from shardwise.tensor import inner
from shardwise.tensor.dispatch import plan_cache
from tests.oracle import place, same
from tests.ranks import on_ranks

KINDS = [{"foreach": False}, {"foreach": True}, {"fused": True}]


def agree(mesh, tensor):
    return len(set(mesh.everyone.exchange(str(int(inner.history.of(tensor))).encode()))) == 1


def trained(mesh, start, gradient=None, **options):
    weight = nn.Parameter(place(start, mesh, Shard(0)))
    weight.grad = place(start + 1, mesh, Shard(0)) if gradient is None else gradient
    return weight, torch.optim.AdamW([weight], **options)


@on_ranks(3)
def test_it_equals_one_process_and_plans_nothing(mesh):
    more = [{}, {"amsgrad": True, "maximize": True}]
    for kind, options, dtype in itertools.product(KINDS, more, (torch.float32, torch.cfloat)):
        if dtype.is_complex and "fused" in kind:
            continue
        start = [torch.randn(shape, dtype=dtype) for shape in ((5, 3), (1, 4), (), (2,))]
        homes = [Shard(0), Shard(0), Replicate()]

        def laid_out(tensors, homes=homes):
            return [*(place(x, mesh, home) for x, home in zip(tensors, homes)), tensors[-1].clone()]

        ours, theirs = [nn.Parameter(x) for x in laid_out(start)], [nn.Parameter(x.clone()) for x in start]
        optimizers = [torch.optim.Adam(group, 0.1, weight_decay=0.1, **kind, **options) for group in (ours, theirs)]
        for step in range(3):
            gradients = list(map(torch.randn_like, start))
            for parameter, gradient in zip(ours + theirs, laid_out(gradients) + gradients):
                parameter.grad = gradient
            plan_cache.forget()
            for optimizer in optimizers:
                optimizer.step()
            assert step == 0 or not plan_cache.entries
        same(ours, theirs)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@on_ranks(2)
def test_what_differs_by_rank_shows_in_the_histories(mesh, kind):
    start = torch.randn(4, 3)
    for lr, scale, steps in ((0, 0, 0), (mesh.rank, 0, 0), (0, mesh.rank, 0), (0, 0, mesh.rank)):
        flag = mesh.everyone.all_reduce(torch.tensor([lr, scale, steps])).tolist()
        weight, optimizer = trained(mesh, start, place(start, mesh, Shard(0)) * (1.0 + scale), lr=1.0 + lr, **kind)
        for _ in range(1 + steps):
            optimizer.step()
        assert agree(mesh, weight) == (not any(flag))
        if "fused" not in kind and flag[1]:
            assert not agree(mesh, optimizer.state[weight]["exp_avg"])
    for lr in (0.1, torch.tensor(0.1)) if "fused" in kind else (0.1,):  # a tensor takes the list operator's path
        weight, optimizer = trained(mesh, start, lr=lr, **kind)
        optimizer.step()
        assert agree(mesh, weight)
        optimizer.state[weight]["step"] += mesh.rank
        optimizer.step()
        assert not agree(mesh, weight)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@on_ranks(2)
def test_a_rank_may_take_dispatch_alone(mesh, kind):
    """As it does for a shard that only its own strides keep from being a view."""
    start = torch.randn(4, 3)
    (weight, optimizer), plain = trained(mesh, start, **kind), nn.Parameter(start.clone())
    plain.grad, before = start + 1, inner.stamp_of(weight)
    with mock.patch("shardwise.tensor.ops.foreach.updates._is_ordinary", return_value=mesh.rank == 0):
        optimizer.step()
    torch.optim.AdamW([plain], **kind).step()
    assert inner.stamp_of(weight) != before
    assert all(agree(mesh, x) for x in (weight, weight.grad, optimizer.state[weight]["exp_avg_sq"]))
    same(weight, plain)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@on_ranks(2)
def test_a_weight_that_is_a_copy_in_another_layout_is_written_back(mesh, kind):
    start = torch.randn(4, 3)
    (weight, optimizer), plain = trained(mesh, start, **kind), nn.Parameter(start.clone())
    weight.data = source = shardwise.distribute_tensor(start.clone(), mesh, [Shard(1)])
    plain.grad = start + 1
    optimizer.step()
    torch.optim.AdamW([plain], **kind).step()
    same([weight.detach(), source], [plain.detach(), plain.detach()])
