import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import DTensor, Partial, Replicate, Shard, local_map
from tests.oracle import check, kinds, place, same, values_and_gradients
from tests.ranks import on_ranks

ROWS, COLUMNS, ALL, TERMS = [Shard(0)], [Shard(1)], [Replicate()], [Partial()]


def randn(*shape):
    return torch.randn(*shape, requires_grad=True)


@pytest.mark.parametrize("rows", [2, 7])
@on_ranks(3)
def test_values_and_default_gradients(mesh, rows):
    x, w = randn(rows, 4), randn(4, 5)
    for out, given in [(ROWS, (ROWS, ALL)), (COLUMNS, (ALL, COLUMNS)), (TERMS, (COLUMNS, ROWS)), (ALL, (ALL, ALL))]:
        check(mesh, local_map(torch.matmul, out, given, redistribute_inputs=True), x, w, most=5)


@on_ranks(2, 2)
def test_a_replicated_result_beside_a_sharded_one_counts_once(mesh):
    def both(x, w):
        return {"product": x * w, "penalty": w.square().sum(), "name": 3}

    out = ([Shard(0), Replicate()], [Replicate(), Replicate()], None)
    x, w = randn(5, 3), randn(3)
    for placed in (place(w, mesh, *ALL * 2), place(w, mesh["tp"], *ALL), w):
        got = values_and_gradients(local_map(both, out), [place(x, mesh, *out[0]), placed])
        same(got, values_and_gradients(both, [x, w]))


@on_ranks(3)
def test_ragged_results_keep_their_shape_and_feed_another_call(mesh):
    @local_map(out_placements=ROWS, in_placements=(ROWS, None))
    def above(x, bound):
        return x[x > bound]

    x = torch.randn(11)
    with shardwise.trace() as trace:
        got = above(above(place(x, mesh, Shard(0)), -0.5), 0.0)
    assert not kinds(trace)
    same(got, x[x > 0])


@on_ranks(2)
def test_a_function_that_communicates_must_declare_its_gradients(mesh):
    def total(x, w):
        result = (x * w).sum()
        dist.all_reduce(result.detach(), group=mesh.get_group())
        return result

    x, w = torch.randn(5, 3), randn(3)
    operands = [place(x, mesh, Shard(0)), place(w, mesh, Replicate())]
    result = local_map(total, ALL)(*operands)
    with pytest.raises(shardwise.ShardwiseError, match="in_grad_placements"):
        result.backward()
    declared = local_map(total, ALL, in_grad_placements=(ROWS, TERMS))
    same(values_and_gradients(declared, operands), values_and_gradients(lambda x, w: (x * w).sum(), [x, w]))


@on_ranks(2)
def test_plain_arguments_and_mistakes(mesh):
    x = place(torch.ones(4, 4), mesh, Shard(0))
    assert not isinstance(local_map(torch.sin, ROWS, (ROWS,))(torch.ones(2)), DTensor)
    assert local_map(lambda x: None, None)(x) is None
    for mapped, message in [
        (local_map(torch.sin, ROWS, (COLUMNS,)), "redistribute_inputs=True"),
        (local_map(torch.sin, ROWS, ROWS), "in_placements"),
        (local_map(torch.sin, (ROWS, ROWS)), "out_placements"),
        (local_map(torch.sin, None), "returned a Tensor"),
    ]:
        with pytest.raises(shardwise.ShardwiseError, match=message):
            mapped(x)


@on_ranks(2)
def test_a_replicated_result_may_be_written_in_place(mesh):
    def both(x, w):
        return x * w.sum(), (w * w).sum()

    def program(x, w):
        scaled, penalty = local_map(both, (ROWS, ALL))(x, w)
        return penalty.add_(scaled.sum())

    check(mesh, program, randn(4), randn(2), placements=[ROWS, ALL])


@on_ranks(2)
def test_the_gradient_of_a_plain_keyword_argument_is_summed(mesh):
    x, w = torch.randn(4), randn(1)
    local_map(lambda x, w: x * w, ROWS)(place(x, mesh, *ROWS), w=w).sum().backward()
    same(w.grad, x.sum(0, keepdim=True))


@on_ranks(2)
def test_a_write_reaches_an_argument_that_was_copied(mesh):
    x = place(torch.ones(3, 4), mesh, *COLUMNS)
    view = x.view(2, 6)
    local_map(lambda piece: piece.mul_(2), list(view.placements))(view)
    local_map(lambda piece: piece.add_(1), ROWS, (ROWS,), redistribute_inputs=True)(x)
    same(x, torch.full((3, 4), 3.0))


@on_ranks(2)
def test_a_replica_that_the_function_holds_gets_no_partial_gradient(mesh):
    x = place(randn(4, 2), mesh, *ROWS)
    plain, replica, rows = randn(2), place(randn(2), mesh, *ALL), place(randn(2), mesh, *ROWS)
    doubled, rows_seen = plain * 2, rows.to_local()
    for held in (
        lambda t: t * plain,
        lambda t: t.clone().mul_(doubled),
        lambda t: t * replica.to_local(),
        lambda t: t * rows.full_tensor(),
        lambda t: checkpoint(lambda u: u * plain, t, use_reentrant=True),
    ):
        for declared in (None, (ROWS,)):
            with pytest.raises(shardwise.ShardwiseError, match="not among its arguments"):
                local_map(held, ROWS, in_grad_placements=declared)(x).sum().backward()
    assert plain.grad is replica.grad is rows_seen.grad is None
    (gradient,) = torch.autograd.grad(local_map(lambda t: t * plain, ROWS)(x).sum(), x)
    same(gradient, plain.expand(4, 2))


@on_ranks(2)
def test_the_function_may_hold_what_says_how_it_is_laid_out(mesh):
    def program(x, rows, replica):
        if not isinstance(x, DTensor):
            return (x * 1).mul_(rows.sin()) * replica
        shard = rows.to_local().sin()
        return local_map(lambda t: t.mul_(shard) * replica.to_local(grad_placements=TERMS), ROWS)(x * 1)

    check(mesh, program, randn(4, 2), randn(4, 2), randn(2), placements=[ROWS, ROWS, ALL])


@on_ranks(2)
def test_compiled_code_refuses_a_held_replica_too(mesh):
    x, weight = place(randn(4, 2), mesh, *ROWS), randn(2)
    torch.compile(local_map(torch.sin, ROWS), backend="aot_eager")(x).sum().backward()
    same(x.grad, x.cos())
    with pytest.raises(Exception, match="not among its arguments"):
        torch.compile(local_map(lambda t: t * weight, ROWS), backend="aot_eager")(x).sum().backward()


@pytest.mark.parametrize("has_graph", [False, True])
@on_ranks(2)
def test_a_write_to_an_argument_cannot_take_a_held_weight_along(mesh, has_graph):
    x = shardwise.ones(4, device_mesh=mesh, placements=[Shard(0)], requires_grad=has_graph) * 2
    weight = torch.ones((), requires_grad=True)
    with pytest.raises(shardwise.ShardwiseError, match="wrote to an argument"):
        shardwise.local_map(lambda x: x.mul_(weight).numel(), None)(x)


@on_ranks(2)
def test_a_write_that_no_version_counts_reaches_a_moved_argument(mesh):
    def double(piece, times=2):
        return piece.data.mul_(times)

    plain = torch.randn(1, 4)  # so one rank's copy is empty
    x = place(plain.clone(), mesh, *COLUMNS)
    for _ in range(2):
        local_map(double, ROWS, (ROWS,), redistribute_inputs=True)(x)
    same(x, plain * 4)
    view = place(torch.ones(3, 4), mesh, *COLUMNS).view(2, 6)
    with pytest.raises(shardwise.ShardwiseError, match="would be lost"):
        local_map(double, list(view.placements))(view)


@on_ranks(2)
def test_writes_in_inference_mode(mesh):
    with torch.inference_mode():
        x = place(torch.ones(3, 4), mesh, *COLUMNS)
        view = x.view(2, 6)
        local_map(lambda piece: piece.mul_(2), list(view.placements))(view)
        local_map(lambda piece: piece.add_(1), ROWS, (ROWS,), redistribute_inputs=True)(x)
        same(view, torch.full((2, 6), 3.0))
        local_map(lambda piece: piece.mul_(2), COLUMNS)(x)
        same(view, torch.full((2, 6), 6.0))


@on_ranks(2)
def test_a_write_to_an_argument_whose_gradient_is_summed(mesh):
    def doubling(x, w):
        return x @ w.mul_(2)

    def clamping(x, w):
        with torch.no_grad():
            w.clamp_(-1, 1)
        return x.mul_(2) @ w

    x, w = randn(4, 3), randn(3, 5)
    for function in (local_map(doubling, ROWS), local_map(lambda x, w: x @ w.tanh_(), ROWS)):
        check(mesh, lambda x, w: (function(x, w := w * 1), w.sin()), x, w, placements=(ROWS, ALL))  # noqa: B023
        check(mesh, lambda x, w: (function(x, (w := w * 1)[:, 1:]), w.sin()), x, w, placements=(ROWS, ALL))  # noqa: B023
        check(mesh, lambda x, w: function(x, w * 1), x, w, placements=(ROWS, ALL))  # noqa: B023
    for gradients in (None, (ROWS, TERMS)):
        mapped = local_map(clamping, ROWS, in_grad_placements=gradients)
        check(mesh, lambda x, w: (mapped(x := x * 1, w), x), x, w, placements=(ROWS, ALL))  # noqa: B023


@on_ranks(2)
def test_a_write_to_an_argument_with_declared_gradients_is_right_unless_it_is_used_again(mesh):
    declared = local_map(lambda x, w: x @ w.mul_(2), ROWS, (ROWS, ALL), (ROWS, TERMS), redistribute_inputs=True)
    x, w = randn(4, 3), randn(3, 5)
    for placements in (ALL, COLUMNS):  # the second is moved
        for part in (lambda w: w, lambda w: w[:, 1:]):

            def once(x, w, part=part):
                w = w * 1
                return w.sum(), declared(x, part(w))

            check(mesh, once, x, w, placements=(ROWS, placements))
            argument = place(w, mesh, *placements) * 1
            result = declared(place(x, mesh, *ROWS), part(argument))
            with pytest.raises(shardwise.ShardwiseError, match="used afterwards"):
                (result.sum() + argument.sum()).backward()
    with pytest.raises(RuntimeError, match="clone"):  # a leaf, as in one process
        declared(place(x, mesh, *ROWS), place(w, mesh, *ALL))


@on_ranks(2)
def test_in_placements_in_compiled_code(mesh):
    def writing(x):
        x = x * 1
        return doubling(x) + x

    doubling = local_map(lambda piece: piece.mul_(2) + 1, ROWS, (ROWS,), redistribute_inputs=True)
    x = torch.randn(4, 3)
    for placements in (ROWS, COLUMNS):
        same(torch.compile(writing, backend="aot_eager")(place(x, mesh, *placements)), x * 4 + 1)


@on_ranks(3)
def test_higher_derivatives_through_a_replicated_result_beside_a_sharded_one(mesh):
    def both(x, w):
        return (x @ w).sin(), w.cos()

    def derivatives(function, x, w):
        loss, found = torch.matmul(*function(x, w)).sin().mean(), []
        for _ in range(3):
            found += torch.autograd.grad(loss, (x, w), create_graph=True)
            loss = found[-2].square().sum() + found[-1].square().sum()
        return found

    x, w = (torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(5, 4), (4, 4)])
    got = derivatives(local_map(both, (ROWS, ALL)), place(x, mesh, *ROWS), place(w, mesh, *ALL))
    same(got, derivatives(both, x, w))
