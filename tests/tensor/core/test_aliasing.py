"""Views that needed communication: `view(3, 4)` of 12 elements on 2 ranks is one."""

import pytest
import torch

from shardwise import DTensor, Partial, Shard
from tests.oracle import check, place, same
from tests.ranks import on_ranks


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7  # not the true one, so that it shows


@on_ranks(3)
def test_a_function_returns_the_input_that_it_marked_dirty(mesh):
    leaf = place(torch.randn(4, 5), mesh, Shard(0)).requires_grad_()
    x = leaf * 1
    assert DoubleInPlace.apply(x) is x
    x.sum().backward()
    same(leaf.grad, torch.full((4, 5), 7.0))


def written_by_a_function(x):
    y = x * 1
    DoubleInPlace.apply(y.view(3, 4))
    return y


def read_in_inference_mode(x):
    y = x * 1
    view = y.view(3, 4)
    y.mul_(2)
    with torch.inference_mode():
        view.sum()
    return view


def made_without_a_graph(x):
    y = x * 1
    with torch.no_grad():
        view = y.view(3, 4)
    view.detach().add_(x.sum())
    return y


def left_behind_by_new_data(x):
    y = x.detach().clone()
    view = y.view(3, 4)
    y.data = torch.zeros_like(y)
    view.add_(1)
    y.add_(2)
    return y, view


@pytest.mark.parametrize(
    "program", [written_by_a_function, read_in_inference_mode, made_without_a_graph, left_behind_by_new_data]
)
@on_ranks(2)
def test_it_behaves_as_a_view(mesh, program):
    check(mesh, program, torch.randn(12, requires_grad=True), placements=[(Shard(0),)])


@on_ranks(2)
def test_parts_of_a_pending_product(mesh):
    terms = torch.tensor([[1 + 2j], [3 + 4j]])
    z, want = DTensor.from_local(terms[mesh.rank], mesh, [Partial("product")]), terms.prod(0)
    same(
        [z.real, z.imag, torch.view_as_real(z), z.conj().imag],
        [want.real, want.imag, torch.view_as_real(want), -want.imag],
    )


@on_ranks(2)
def test_norms_of_a_view_that_only_one_rank_has_to_copy_for(mesh):
    rows = torch.ones(4, 2 - mesh.rank).t()  # a single row is contiguous in either order
    x = DTensor.from_local(rows, mesh, [Shard(0)], shape=(3, 4))
    flat = x.view(-1)
    x.mul_(2)
    same(list(torch._foreach_norm([flat, x])), [torch.tensor(48.0).sqrt()] * 2)


@pytest.mark.parametrize("inference", [False, True])
@on_ranks(2)
def test_writes_to_shards_that_no_version_counts(mesh, inference):
    with torch.inference_mode(inference):
        plain = torch.randn(12)
        x = place(plain.clone(), mesh, Shard(0))
        view = x.view(3, 4)
        x.to_local().data.mul_(2)
        same(view, plain.view(3, 4) * 2)
        view.to_local().data.add_(1)
        same(x, plain * 2 + 1)
        shard = torch.ones(6)
        view = DTensor.from_local(shard, mesh, [Shard(0)]).view(3, 4)
        shard.neg_()
        same(view, -torch.ones(3, 4))
