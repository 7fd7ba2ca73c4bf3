"""`map_whole` gives what `map` gives on one device, and makes each call once."""

import pytest
import torch

import shardwise
from shardwise import Partial, Replicate, Shard, ShardwiseError, map_whole
from shardwise.comm.redistribute.owners import deal
from shardwise.tensor.api import map_whole as module
from shardwise.tensor.inner import history
from tests.oracle import kinds, layouts, place, same
from tests.ranks import on_accelerator, on_ranks


def total(mesh, count):
    return mesh.everyone.all_reduce(torch.tensor(count, device=mesh.device)).item()


def check_every_layout(mesh):
    plain = [torch.randn(shape) for shape in [(5, 3), (1, 7), (0, 2), (2, 3, 2), ()] for _ in range(25)]
    placed = [place(x.to(mesh.device), mesh, *(each := layouts(x, mesh))[i % len(each)]) for i, x in enumerate(plain)]
    seen = []

    def function(x, scale):
        seen.append(type(x))
        return x.flatten().cumsum(0).view(x.shape) * scale, (x > 0).sum()

    got = map_whole(function, placed, range(len(plain)))
    assert total(mesh, len(seen)) == len(plain) and set(seen) == {torch.Tensor}
    for x, (result, _) in zip(placed, got):
        assert list(result.placements) == [Replicate() if p.is_partial() else p for p in x.placements]
    same([(a.cpu(), b.cpu()) for a, b in got], list(map(function, plain, range(len(plain)))), atol=1e-3)


@on_ranks(2, 2, transport=("shm", "gloo"))
def test_every_layout(mesh):
    check_every_layout(mesh)


@on_accelerator(2, 2)
def test_on_an_accelerator(mesh):
    check_every_layout(mesh)


@pytest.mark.parametrize(
    ("placements", "collectives"),
    [
        ((Shard(0), Shard(1)), ["all_to_all", "all_to_all"]),
        ((Replicate(), Shard(0)), ["all_to_all", "all_to_all", "all_gather"]),
        ((Replicate(), Replicate()), ["all_gather"]),
    ],
    ids=str,
)
@on_ranks(2, 2)
def test_the_work_is_balanced_in_few_collectives(mesh, placements, collectives):
    plain, seen = [torch.randn(n, n) for n in [4] * 16 + [8] * 2], []
    placed = [place(x, mesh, *placements) for x in plain]
    with shardwise.trace() as trace, shardwise.strict():
        got = map_whole(lambda x: seen.append(len(x) ** 3) or x @ x, placed)
    assert kinds(trace) == collectives and sum(seen) == 512
    assert len(set(mesh.everyone.exchange(str(history.of_each(got)).encode()))) == 1
    same(got, [x @ x for x in plain])


def test_dealing_to_many_ranks():
    assert len(set(deal([1.0] * 500, range(1024)))) == 500


@on_ranks(2, 2)
def test_shampoo_on_several_meshes_with_state_written_in_place(mesh):
    def whiten(gradient, left, right):
        roots = []
        for statistic, term in ((left, gradient @ gradient.T), (right, gradient.T @ gradient)):
            values, vectors = torch.linalg.eigh(statistic.add_(term))
            roots.append(vectors * values**-0.25 @ vectors.T)
        return roots[0] @ gradient @ roots[1]

    pair = shardwise.DeviceMesh("cpu", [3, 1])
    homes = [(mesh, Shard(0), Shard(0)), (mesh["tp"], Shard(1)), (mesh["dp"], Partial()), (pair, Shard(0)), None] * 2

    def placed(tensors):
        return [place(x, *home) if home else x.clone() for x, home in zip(tensors, homes)]

    state = [[torch.eye(n) for _ in homes] for n in (5, 3)]
    ours = [placed(state[0]), [x.clone() for x in state[1]]]
    known = [index for index, home in enumerate(homes) if not home or home[0].get_coordinate() is not None]
    for _ in range(2):
        gradients = [torch.randn(5, 3) for _ in homes]
        got, want = map_whole(whiten, placed(gradients), *ours), list(map(whiten, gradients, *state))
        assert [x.shape for x in got] == [x.shape for x in want]
        for mine, theirs in zip([got, *ours], [want, *state]):
            same([mine[i] for i in known], [theirs[i] for i in known], atol=1e-4)


@on_ranks(2)
def test_large_arguments_go_in_rounds(mesh):
    plain = [torch.randn(4, 4) for _ in range(8)]
    placed = [place(x, mesh, Shard(0)) for x in plain]
    with pytest.MonkeyPatch.context() as patch, shardwise.trace() as trace, torch.inference_mode():
        patch.setattr(module, "ROUND_BYTES", 128)
        assert map_whole(lambda x: x.neg_() is None or None, placed) == [None] * 8
    assert kinds(trace) == ["all_to_all"] * 4
    same(placed, [-x for x in plain])


@on_ranks(2)
def test_a_failure_on_one_rank_raises_on_all_and_changes_nothing(mesh):
    plain = [torch.eye(3), torch.ones(3, 3)]
    placed = [place(x.clone(), mesh, Shard(0)) for x in plain]
    for message, call in {
        "singular": lambda: map_whole(lambda x: torch.linalg.inv(x.mul_(2)), placed),
        "random numbers": lambda: map_whole(torch.rand_like, placed[:1]),
        "plain dense tensors": lambda: map_whole(len, placed),
        "passed 3 times": lambda: map_whole(torch.Tensor.add_, placed[:1] * 2, placed),
        "passed 2 times": lambda: map_whole(torch.Tensor.neg_, [placed[0][:2], placed[0].data.t()]),
        "list or dict": lambda: map_whole(lambda x, state: state.update(step=1), placed, [{"step": 0}] * 2),
        "equally long": lambda: map_whole(torch.add, placed, placed[:1]),
        r"Pass \[tensor\]": lambda: map_whole(torch.neg, placed[0]),
        "no gradient": lambda: map_whole(torch.neg, [placed[0].clone().requires_grad_()]),
    }.items():
        with pytest.raises(ShardwiseError, match=message):
            call()
        same(placed, plain)
    assert len(set(mesh.everyone.exchange(str(torch.rand(3)).encode()))) == 1


@on_ranks(2)
def test_writes_through_data_and_to_interleaved_views(mesh):
    def update(x, state):
        x.data.mul_(2)
        state["sum"].data = state["sum"] + x

    plain = torch.randn(5, 4)
    placed = place(plain.clone(), mesh, Shard(0))
    states = [{"sum": place(torch.ones(5, 2), mesh, Shard(1))} for _ in range(2)]
    map_whole(update, placed.chunk(2, 1), states)
    same(placed, plain * 2)
    same([state["sum"] for state in states], list((plain * 2 + 1).chunk(2, 1)))
