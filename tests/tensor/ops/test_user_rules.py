"""`register_rule`."""

import functools
import itertools
import warnings

import pytest
import torch

import shardwise
from shardwise import Partial, Shard
from shardwise.tensor.dispatch.planning import GatherWarning
from tests.oracle import check, kinds, place, same
from tests.ranks import on_ranks

_numbers = itertools.count()


def operator(function, schema, backward=None, mutates=()):
    """A new opaque operator, so that no test sees another's rule."""
    name = f"shardwise_tests::op{next(_numbers)}"
    op = torch.library.custom_op(name, function, mutates_args=mutates, schema=schema)
    if backward:
        op.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return op, name


def projection():
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w, gradient.flatten(0, -2).T @ x.flatten(0, -2)

    return operator(lambda x, w: x @ w.T, "(Tensor x, Tensor w) -> Tensor", backward)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@on_ranks(3)
def test_a_formula_replaces_the_plan_that_gathered(mesh):
    op, _ = projection()
    x, w = place(leaf(2, 4), mesh, Shard(1)), place(leaf(5, 4), mesh, Shard(1))
    with pytest.warns(GatherWarning, match="register_rule"), shardwise.trace() as before:
        want = op(x, w)
    shardwise.register_rule(op, "...k,nk->...n", summed="k")
    with shardwise.trace() as after:
        got = op(x, w)
    assert kinds(before) == ["all_gather"] * 2 and not after.collectives
    assert got.placements == (Partial(),)
    same(got, want)


@on_ranks(2, 2)
def test_a_formula_gives_values_and_gradients_on_every_layout(mesh):
    op, name = projection()
    shardwise.register_rule(name, "...k, nk -> ...n", summed="k")
    with warnings.catch_warnings():
        warnings.simplefilter("error", GatherWarning)
        check(mesh, op, leaf(1, 3, 5), leaf(3, 5))


@on_ranks(3)
def test_a_letter_that_is_not_summed_is_made_whole(mesh):
    op, _ = operator(lambda x: (x.amax(1), x.amin(1)), "(Tensor x) -> (Tensor, Tensor)")
    shardwise.register_rule(op, "ij->i,i")
    check(mesh, op, torch.randn(4, 5))


@on_ranks(3)
def test_a_function_picks_the_formula(mesh):
    op, name = operator(
        lambda x, dim=0, *, scale=1: x.cumsum(dim) * scale, "(Tensor x, int dim=0, *, int scale=1) -> Tensor"
    )
    packet = functools.reduce(getattr, name.split("::"), torch.ops)
    shardwise.register_rule(packet, lambda x, dim, scale: "_j->_j" if dim % x.ndim == 0 else "i_->i_")
    check(mesh, lambda x: (op(x), op(x, -1, scale=2)), torch.randn(4, 5))
    x = place(torch.randn(4, 5), mesh, Shard(0))
    with shardwise.trace() as trace:
        assert op(x, 1).placements == (Shard(0),)
    assert not trace.collectives


@on_ranks(3)
def test_a_function_gives_a_decomposition(mesh):
    op, _ = projection()
    shardwise.register_rule(op, lambda x, w: torch.nn.functional.linear)
    check(mesh, op, leaf(2, 4), leaf(5, 4))
    assert op(torch.randn(2, 4), place(leaf(5, 4), mesh, Shard(0))).placements == (Shard(1),)


@on_ranks(3)
def test_an_operator_that_writes(mesh):
    op, _ = operator(lambda x, y: x.add_(y) is None or None, "(Tensor(a!) x, Tensor y) -> ()", mutates=["x"])
    shardwise.register_rule(op, "...,...->...")
    want, y = torch.randn(4, 2), torch.randn(2)
    x = place(want.clone(), mesh, Shard(0))
    with shardwise.trace() as trace:
        op(x, y)
    assert not trace.collectives
    same(x, want + y)


@pytest.mark.parametrize(
    ("op", "rule", "summed", "kind", "message"),
    [
        (torch.sin, "i->i", "", TypeError, "local_map"),
        ("mylib::missing", "i->i", "", ValueError, "no operator"),
        ("aten::sin", 3, "", TypeError, "formula"),
        ("aten::sin", "ij", "", ValueError, "no formula"),
        ("aten::sin", "i...->i", "", ValueError, "no formula"),
        ("aten::sin", "i->ii", "", ValueError, "twice"),
        ("aten::sin", "ij->i", "i", ValueError, "summed"),
    ],
)
def test_bad_arguments_are_refused(op, rule, summed, kind, message):
    with pytest.raises(kind, match=message) as caught:
        shardwise.register_rule(op, rule, summed=summed)
    assert isinstance(caught.value, shardwise.ShardwiseError)


@on_ranks(2)
def test_a_formula_that_does_not_fit_names_the_shapes(mesh):
    op, _ = projection()
    shardwise.register_rule(op, "mk,nk->mn")
    with pytest.raises(ValueError, match=r"does not fit .* \[\(2, 3, 4\), \(5, 4\)\]"):
        op(place(leaf(2, 3, 4), mesh, Shard(0)), leaf(5, 4))
