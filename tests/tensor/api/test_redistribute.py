"""`DTensor.redistribute`, against pieces cut with `torch.chunk`."""

import copy
import itertools
import math
import pickle
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import DeviceMesh, DTensor, Partial, Replicate, Shard, ShardwiseError, trace
from shardwise.comm.collectives import background
from tests.ranks import on_ranks

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def piece(whole, mesh, placements):
    if mesh.get_coordinate() is None:
        return whole.flatten()[:0]
    for placement, index, count in zip(placements, mesh.get_coordinate(), mesh.shape):
        if isinstance(placement, Shard):
            whole = [*whole.chunk(count, placement.dim), *[whole.narrow(placement.dim, 0, 0)] * count][index]
    return whole


def term(whole, mesh, placements):
    """A local tensor under `placements`. The terms of a Partial differ, and add up to the piece."""
    local = piece(whole, mesh, placements)
    for placement, index, count in zip(placements, mesh.get_coordinate() or (), mesh.shape):
        if placement == P:
            local = local * (index + 1 if index else 2 - count * (count + 1) // 2)
    return local.clone()


def check(shape, mesh, before, other, after, **options):
    """The value, the bytes and the gradient of one redistribution."""
    whole = torch.arange(math.prod(shape), dtype=torch.double).view(shape)
    local = term(whole, mesh, before).requires_grad_()
    source = DTensor.from_local(local, mesh, before, shape=shape)
    with trace() as traced:
        result = source.redistribute(other, after, **options)
    wanted = piece(whole, other, after)
    assert (result.device_mesh, result.placements, result.shape) == (other, tuple(after), shape)
    assert torch.equal(result.to_local(), wanted), (before, after)

    received = sum(collective.bytes_received for collective in traced.collectives) / 8
    if P not in before:
        assert received == len({*wanted.flatten().tolist()} - {*local.flatten().tolist()}), (before, after)
    else:  # uneven pieces may give one rank a whole row more to reduce
        terms = math.prod(count for count, placement in zip(mesh.shape, before) if placement == P)
        assert received <= local.numel() + wanted.numel() + (terms - 1) * max(shape), (before, after)

    result.to_local().backward(wanted + 0.5)
    assert torch.equal(local.grad, piece(whole + 0.5, mesh, before)), (before, after)
    assert torch.equal(local, term(whole, mesh, before))


def pairs(mesh, other):
    sources, targets = (
        itertools.product([R, S0, S1, P], repeat=mesh.ndim),
        itertools.product([R, S0, S1], repeat=other.ndim),
    )
    return list(itertools.product(sources, targets))


SHAPES = [(16, 8), (17, 9), (10, 18), (3, 1), (1, 5)]


@pytest.mark.parametrize(
    ("ranks", "shapes_per_pair"),
    [
        (list(range(8)), 5),
        ([3, 0, 7, 1, 6, 2, 5, 4], 5),
        (torch.arange(8).view(4, 2).tolist(), 2),
        ([[6, 1], [0, 5], [3, 7], [4, 2]], 1),
        pytest.param(torch.arange(8).view(2, 2, 2).tolist(), 1, marks=pytest.mark.slow),
    ],
    ids=["8", "8 permuted", "4x2", "4x2 permuted", "2x2x2"],
)
@on_ranks(8)
def test_every_pair_on_eight_ranks(ranks, shapes_per_pair):
    mesh, shapes = DeviceMesh("cpu", ranks), itertools.cycle(SHAPES)
    for before, after in pairs(mesh, mesh):
        for shape in itertools.islice(shapes, shapes_per_pair):
            check(shape, mesh, before, mesh, after)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([0, 1, 2, 3], [[0, 1], [2, 3]]),
        ([[0, 1], [2, 3]], [3, 1, 0, 2]),
        ([0, 1, 2], [3, 2]),
        ([0, 1], [2, 3]),
        ([2], [0, 3]),
    ],
    ids=["reshaped", "reordered", "overlapping", "disjoint", "with a bystander"],
)
@on_ranks(4, transport=("shm", "gloo"))
def test_every_pair_between_meshes(first, second):
    mesh, other = DeviceMesh("cpu", first), DeviceMesh("cpu", second)
    for (before, after), shape in zip(pairs(mesh, other), itertools.cycle(SHAPES)):
        check(shape, mesh, before, other, after)


@on_ranks(2, 2)
def test_between_slices_of_one_mesh(mesh):
    for source, target in itertools.permutations([mesh["dp"], mesh["tp"], mesh], 2):
        check((5, 3), source, [S0] * source.ndim, target, [S1] * target.ndim)


@on_ranks(4)
def test_a_model_split_over_two_meshes_trains():
    first, second = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])
    plain = [torch.randn(shape, requires_grad=True) for shape in [(5, 3), (3, 7)]]
    (plain[0].tanh() @ plain[1]).square().sum().backward()
    x, weight = (
        shardwise.distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_()
        for tensor, mesh, placement in zip(plain, (first, second), (S0, S1))
    )
    hidden = x.tanh().redistribute(second, [R]) @ weight
    assert hidden.shape == (5, 7) and (hidden.to_local().numel() == 0) == (second.get_coordinate() is None)
    hidden.square().sum().backward()
    torch.testing.assert_close(x.grad.to_local(), piece(plain[0].grad, first, [S0]))
    torch.testing.assert_close(weight.grad.to_local(), piece(plain[1].grad, second, [S1]))


@on_ranks(3)
def test_only_a_partial_tensor_stays_partial(mesh):
    terms = DTensor.from_local(torch.ones(4), mesh, [P])
    assert terms.redistribute(mesh, [P]).full_tensor().tolist() == [3] * 4
    other = DeviceMesh("cpu", [2, 1, 0])
    refused = [(terms.redistribute(mesh, [R]), mesh, P), (terms.redistribute(mesh, [S0]), mesh, P)]
    for tensor, target, placement in [*refused, (terms, mesh, Partial("max")), (terms, other, P)]:
        with pytest.raises(RuntimeError, match=r"Cannot redistribute .*Partial") as caught:
            tensor.redistribute(target, [placement])
        assert isinstance(caught.value, ShardwiseError)


@on_ranks(3)
def test_bad_arguments_are_named(mesh):
    x = shardwise.ones(4, 4, device_mesh=mesh, placements=[S0])
    for arguments, options, shown in [
        ((mesh,), {}, "placements"),
        (([R],), {}, r"placements=\[Replicate"),
        ((mesh, R), {}, "list"),
        ((mesh, [R, R]), {}, "2 placements"),
        ((mesh, [[R]]), {}, "no placement"),
        ((mesh, [Shard(2)]), {}, "out of range"),
        (("tp", [R]), {}, "DeviceMesh"),
        ((mesh, [R]), {"forward_dtype": "bfloat16"}, "forward_dtype"),
        ((mesh, [R]), {"backward_dtype": float}, "backward_dtype"),
    ]:
        with pytest.raises(ShardwiseError, match=shown):
            x.redistribute(*arguments, **options)


@on_ranks(3)
def test_a_write_to_a_slice_of_a_replica_leaves_the_replica_alone(mesh):
    x = shardwise.zeros(6, device_mesh=mesh, placements=[R])
    rows = x.redistribute(mesh, [S0]).add_(1)
    assert x.to_local().tolist() == [0] * 6 and rows.to_local().untyped_storage().nbytes() == 8


@on_ranks(3)
def test_an_unchanged_layout_gives_a_tensor_of_its_own(mesh):
    x = shardwise.ones(4, device_mesh=mesh, placements=[S0], requires_grad=True)
    assert not x.redistribute(mesh, [S0]).is_leaf
    with torch.no_grad():
        assert not x.redistribute(mesh, [S0]).requires_grad and x.requires_grad


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(3)
def test_dtypes_set_what_travels(mesh, async_op):
    whole, gradient = torch.randn(6, 6), torch.randn(6, 6)
    for after, forward, backward in itertools.product([S1, S0], [None, torch.bfloat16], [None, torch.float16]):
        x = shardwise.distribute_tensor(whole, mesh, [S0]).requires_grad_()
        with trace() as traced:
            y = x.redistribute(mesh, [after], forward_dtype=forward, backward_dtype=backward, async_op=async_op)
            y.to_local().backward(piece(gradient, mesh, [after]).to(forward))
        assert y.dtype == (forward or torch.float32) and x.grad.dtype == torch.float32
        assert torch.equal(y.full_tensor(), whole.to(forward))
        assert torch.equal(x.grad.full_tensor(), gradient.to(forward).to(backward).float())
        expected = [8 * (dtype or torch.float32).itemsize for dtype in (forward, backward)] if after == S1 else []
        assert [collective.bytes_received for collective in traced.collectives] == expected


@on_ranks(2, 2, transport=("shm", "gloo"))
def test_async_results_are_those_of_a_plain_call(mesh):
    for (before, after), shape in zip(pairs(mesh, mesh)[::5], itertools.cycle(SHAPES)):
        check(shape, mesh, before, mesh, after, async_op=True)
    check((5, 3), DeviceMesh("cpu", [0, 1]), [P], DeviceMesh("cpu", [1, 2]), [S1], async_op=True)


@pytest.mark.parametrize("tracked", [False, True])
@on_ranks(3)
def test_an_async_call_returns_before_any_data_moves(mesh, tracked):
    whole = torch.arange(20.0).view(4, 5)
    x = shardwise.distribute_tensor(whole, mesh, [S0]).requires_grad_(tracked)
    gate = threading.Event()
    held_up = background.start(lambda: gate.wait(30), mesh.device)
    results = [x.redistribute(mesh, [placement], async_op=True) for placement in (R, S1)]
    with torch.no_grad():
        x.zero_()
    assert results[1].shape == (4, 5) and results[1].placements == (S1,)
    gate.set()
    assert held_up.wait()
    assert torch.equal((results[1] + results[0]).full_tensor(), 2 * whole)
    assert results[0].requires_grad == tracked


@on_ranks(3)
def test_an_async_result_serves_as_any_other_tensor(mesh):
    whole = torch.arange(20.0).view(4, 5)
    x = shardwise.distribute_tensor(whole, mesh, [S0])
    for use in (copy.deepcopy, torch.nn.Parameter, lambda y: pickle.loads(pickle.dumps(y)), lambda y: y.add_(0)):
        assert torch.equal(use(x.redistribute(mesh, [S1], async_op=True)).full_tensor(), whole)
    x.requires_grad_()
    checkpoint(
        lambda y: y.redistribute(mesh, [S1], async_op=True).mul_(1).square(), x, use_reentrant=False
    ).sum().backward()
    assert torch.equal(x.grad.full_tensor(), 2 * whole)


def gather_for_rank_0_alone():
    mesh = shardwise.init_device_mesh("cpu", (2,))
    result = shardwise.ones(2**22, device_mesh=mesh, placements=[S0]).redistribute(mesh, [R], async_op=True)
    return result.to_local().sum().item() if mesh.get_rank() == 0 else None


def test_a_rank_that_never_uses_its_async_result_still_sends():
    assert shardwise.spawn(gather_for_rank_0_alone, 2) == [2**22, None]
