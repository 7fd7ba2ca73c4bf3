"""Routes on meshes far larger than any test job."""

import cProfile
import pstats
from collections import Counter

import pytest

from shardwise.layout.mesh import Mesh
from shardwise.layout.placements import Replicate, Shard, to_layout
from shardwise.reshard.boxes import numel
from shardwise.reshard.planner import plan
from shardwise.reshard.routes import route

R, S0, S1 = Replicate(), Shard(0), Shard(1)
GRID, OTHERS = Mesh((4, 4)), Mesh((4, 4), range(16, 32))


def only_step(mesh, before, other, after, shape=(64, 64)):
    (step,) = plan(to_layout(before, mesh, shape), to_layout(after, other, shape)).steps
    return step


def sent(step, rank, turn=0):
    return sum(numel(box) for peer, box in route(step, rank, turn).sends.items() if peer != rank)


@pytest.mark.parametrize(
    ("mesh", "before", "after"),
    [
        (GRID, [R, R], [R, R]),
        (GRID, [R, R], [S0, S1]),
        (GRID, [S0, R], [R, S0]),
        (GRID, [S1, R], [S0, S1]),
        (GRID, [R, S0], [S0, S0]),
        (Mesh((2, 2, 4)), [S0, S1, R], [S0, S1]),
    ],
)
def test_all_replicas_send_equally_much(mesh, before, after):
    step = only_step(mesh, before, OTHERS, after)
    assert len({sent(step, rank) for rank in range(16)}) == 1


def test_within_a_mesh_no_replica_serves_two_while_another_idles():
    step = only_step(GRID, [S0, R], GRID, [R, S0])
    assert max(sent(step, rank) for rank in range(16)) == 16 * 64


def test_turns_go_round_the_replicas():
    step = only_step(Mesh((4,)), [R], Mesh((1,), [4]), [R])
    assert Counter(peer for turn in range(8) for peer in route(step, 4, turn).receives) == dict.fromkeys(range(4), 2)


def test_a_sender_among_1024_ranks_agrees_with_its_receivers():
    mesh = Mesh((8, 16, 8))
    step = only_step(mesh, [S0, R, S1], mesh, [S1, S0, S0], (1001, 1001))
    sends = route(step, 77).sends
    assert sends
    assert all(numel(route(step, peer).receives[77]) == numel(box) for peer, box in sends.items())


@pytest.mark.parametrize(("before", "after"), [([S0, S1], [S1, S0]), ([S0, S0], [S1, S1]), ([S0, R], [S1, S0])])
def test_planning_work_is_linear_in_the_ranks(before, after):
    def calls(mesh):
        with cProfile.Profile() as profile:
            route(only_step(mesh, before, mesh, after, (4099, 4099)), 5)
        return pstats.Stats(profile).total_calls

    assert calls(Mesh((32, 32))) < 11 * calls(Mesh((10, 10)))


def test_plans_are_cached():
    assert only_step(GRID, [S0, S1], GRID, [S1, S0]) is only_step(GRID, [S0, S1], GRID, [S1, S0])
