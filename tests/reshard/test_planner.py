"""The planner against a simulation of all ranks in one process."""

import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Mesh
from shardwise.layout.placements import REDUCTIONS, Partial, Replicate, Shard, to_layout
from shardwise.reshard.cost import cost
from shardwise.reshard.planner import plan
from shardwise.reshard.routes import route
from tests.random_layouts import (
    COMBINE,
    assembled,
    index_of,
    lacked,
    local_of,
    random_pair,
    random_terms,
    reduced,
)

WORLD = 12
R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
seeds = given(st.integers(0, 2**32).map(random.Random))
examples = settings(max_examples=400, deadline=None, derandomize=True, database=None)


def shape_on(layout, rank):
    return layout.local_shape(layout.mesh.coordinate(rank))


def simulate_step(step, before, received):
    routes = {rank: route(step, rank) for rank in before}
    after = {}
    for rank, (sends, receives) in routes.items():
        group = step.group(rank)
        assert all(step.group(peer) == group for peer in group)
        assert all(peer in group and rank in routes[peer].receives for peer in sends)
        pieces = {peer: before[peer][index_of(routes[peer].sends[rank])] for peer in receives}
        after[rank] = result = np.full(shape_on(step.target, rank), 0.0 if step.kind == "pad" else np.nan)
        if step.kind in ("all_reduce", "reduce_scatter") and pieces:
            result[...] = COMBINE[step.op]([pieces[peer] for peer in group], axis=0)
        else:
            for peer, piece in pieces.items():
                result[index_of(receives[peer])] = piece
        if step.kind == "pad" and rank in step.target.mesh:
            for axis, op in reversed(step.target.partial):
                was_replicated = axis in step.axes and axis not in step.source.sharded_axes
                if was_replicated and step.target.mesh.coordinate(rank)[axis] and op in ("sum", "product"):
                    result[...] = op == "product"
        count = sum(piece.size for peer, piece in pieces.items() if peer != rank)
        received[rank] += count * 2 / len(group) if step.kind == "all_reduce" else count
    return after


def simulate(source, target, changes_device=False):
    """Runs the plan, checks the value and the plan's own accounts, and returns what each rank received."""
    planned, terms = plan(source, target, changes_device), random_terms(source)
    held = {rank: local_of(terms, source, rank).reshape(shape_on(planned.source, rank)) for rank in range(WORLD)}
    received = dict.fromkeys(held, 0)
    for step in planned.steps:
        held = simulate_step(step, held, received)
    held = {rank: local.reshape(shape_on(target, rank)) for rank, local in held.items()}
    np.testing.assert_allclose(assembled(held, target), reduced(terms, source), atol=1e-9)
    assert {rank: planned.received(rank) for rank in held} == pytest.approx(received)
    assert planned.communicates == any(received.values())
    return received


@examples
@seeds
def test_each_rank_receives_exactly_what_it_lacks(rng):
    source, target = random_pair(rng, WORLD, marks=True)
    received = simulate(source, target)
    assert received == {rank: lacked(source, target, rank) for rank in received}
    assert len(plan(source, target).steps) <= 1
    assert cost(source, target) == pytest.approx(sum(received.values()) / len(target.mesh.ranks))
    assert all(plan(source, target).peak(rank) <= math.prod(shape_on(target, rank)) for rank in received)


@examples
@seeds
def test_sums_cost_at_most_a_reduce_scatter_and_the_target(rng):
    source, target = random_pair(rng, WORLD, ["sum"])
    target = target.without_pending()
    received = simulate(source, target, changes_device=rng.random() < 0.2)
    terms = source.mesh.size(source.partial_axes)
    sources, targets = ([math.prod(shape_on(side, rank)) for rank in received] for side in (source, target))
    assert sum(received.values()) <= sum(sources) * (terms - 1) / terms + sum(targets) + 1e-6
    assert all(plan(source, target).peak(rank) <= sources[rank] + targets[rank] for rank in received)


@examples
@seeds
def test_any_state_becomes_any_state(rng):
    source, target = random_pair(rng, WORLD, rng.choice([["sum"], [rng.choice(REDUCTIONS)], REDUCTIONS]), marks=True)
    received = simulate(source, target)
    assert (cost(source, target) > 0) == any(received.values())


@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [
        ([R, R], [S0, S1], [("slice", ())]),
        ([S0, R], [S0, S0], [("slice", ())]),
        ([S0, S1], [R, R], [("all_gather", (0, 1))]),
        ([S0, S0], [S0, R], [("all_gather", (1,))]),
        ([S0, R], [R, S1], [("all_gather", (0,))]),
        ([S0, R], [S1, R], [("all_to_all", (0,))]),
        ([S0, S0], [S0, S1], [("all_to_all", (1,))]),
        ([P, P], [R, R], [("all_reduce", (0, 1))]),
        ([P, P], [P, R], [("all_reduce", (1,))]),
        ([P, R], [R, S0], [("slice", ()), ("all_reduce", (0,))]),
        ([P, P], [S0, S1], [("reduce_scatter", (0, 1))]),
        ([R, P], [S0, S0], [("reduce_scatter", (1,))]),
        ([P, P], [S0, R], [("reduce_scatter", (0,)), ("all_reduce", (1,))]),
        ([P, S0], [R, S1], [("reduce_scatter", (0,)), ("all_to_all", (0, 1))]),
        ([Partial("max"), P], [R, R], [("all_reduce", (0,)), ("all_reduce", (1,))]),
        ([S0, S0], [S0, P], [("pad", (1,))]),
        ([R, S1], [P, P], [("pad", (0, 1))]),
    ],
)
def test_the_collectives_are_the_natural_ones(before, after, steps):
    source, target = (to_layout(placements, Mesh((2, 3)), (17, 7)) for placements in (before, after))
    assert [(step.kind, step.axes) for step in plan(source, target).steps] == steps


def test_a_transposed_grid_receives_one_shard():
    source, target = (to_layout(placements, Mesh((4, 4)), (64, 64)) for placements in ([S0, S1], [S1, S0]))
    received = [plan(source, target).received(rank) for rank in range(16)]
    assert received == [0 if rank % 5 == 0 else 16 * 16 for rank in range(16)]


def test_a_long_flattened_dim_is_not_spelled_out():
    mesh = Mesh((2,))
    flat = shardings.join([(shardings.WHOLE, 10**12), (shardings.chunked(8, mesh, (0,)), 8)])
    source = Layout(mesh, (8 * 10**12,), (flat,))
    for placement in (R, S0):
        (step,) = plan(source, to_layout([placement], mesh, source.shape)).steps
        assert step.source.shape == (10**12, 8)
        assert all(len(runs) == 1 for box in route(step, 0).receives.values() for runs in box)
