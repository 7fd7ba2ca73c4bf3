"""Moves between random layouts on real ranks, against the single-process value."""

import math
import random

import numpy as np
import pytest
import torch

from shardwise import trace
from shardwise.comm.redistribute.moves import Move, between
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.placements import REDUCTIONS, Partial, Replicate, Shard, to_layout
from tests.random_layouts import lacked, local_of, random_pair, random_terms, reduced
from tests.ranks import on_ranks

CPU = torch.device("cpu")


def move_on(mesh, source, target):
    return Move(source, target, mesh.rank, CPU, CPU)


def layouts(mesh, shape, *placements):
    return [to_layout([placement], mesh.grid, shape) for placement in placements]


def strided(array):
    """The same values in a tensor that is not contiguous."""
    return torch.from_numpy(np.stack([array, array], axis=-1))[..., 0]


def check_stands_for(mesh, local, layout, value):
    """Pending reductions are carried out first, by a move that the other cases check."""
    if layout.partial:
        assert local.shape == layout.local_shape(layout.mesh.coordinate(mesh.rank))
        local = move_on(mesh, layout, layout.without_pending())(local.detach())
    torch.testing.assert_close(local, torch.from_numpy(local_of(value, layout.without_pending(), mesh.rank)))


@on_ranks(4, transport=("shm", "gloo"))
def test_any_layout_becomes_any_other_and_the_gradient_returns(mesh):
    for seed in range(120):
        rng = random.Random(seed)
        source, target = random_pair(rng, 4, rng.choice([(), ["sum"], ["sum"], REDUCTIONS]), marks=True)
        terms, gradient = random_terms(source, seed), random_terms(target.dual(), seed + 1)
        local = strided(local_of(terms, source, mesh.rank)).requires_grad_()
        move = move_on(mesh, source, target)
        with trace() as traced:
            result = move(local)
        result.backward(strided(local_of(gradient, target.dual(), mesh.rank)))

        check_stands_for(mesh, result, target, reduced(terms, source))
        check_stands_for(mesh, local.grad, source.dual(), reduced(gradient, target.dual()))
        assert np.array_equal(local.detach().numpy(), local_of(terms, source, mesh.rank))
        received = sum(collective.bytes_received for collective in traced.collectives)
        assert received == pytest.approx(8 * move.redistribution.received(mesh.rank), abs=2)
        assert source.partial or target.partial or received == 8 * lacked(source, target, mesh.rank)
        shares = result.numel() and result.untyped_storage().data_ptr() == local.untyped_storage().data_ptr()
        assert move.aliases or not shares


@on_ranks(3)
def test_second_derivatives(mesh):
    whole = torch.randn(4, 5, dtype=torch.double, requires_grad=True)
    replicated, rows, columns = layouts(mesh, whole.shape, Replicate(), Shard(0), Shard(1))

    def sharded(x):
        x = move_on(mesh, rows, columns)(move_on(mesh, replicated, rows)(x).sin())
        return move_on(mesh, columns, replicated)(x**3)

    def second(fn):
        (first,) = torch.autograd.grad(fn(whole).square().sum(), whole, create_graph=True)
        return torch.autograd.grad(first.square().sum(), whole)

    torch.testing.assert_close(second(sharded), second(lambda x: x.sin() ** 3))


@on_ranks(3)
def test_the_move_to_reduced_is_free_and_sums_the_gradient(mesh):
    replicated = Layout.replicated(mesh.grid, (2,))
    move, x = between(replicated, replicated._replace(reduced=(0,)), mesh.rank, CPU, CPU), torch.ones(2)
    assert between(replicated, replicated, mesh.rank, CPU, CPU) is None
    assert move(x) is x and not move.communicates and move.aliases
    reduced = move(x.requires_grad_())
    assert reduced.data_ptr() == x.data_ptr() and not reduced._is_view()
    (reduced * mesh.rank).sum().backward()
    assert x.grad.tolist() == [3, 3]


@on_ranks(3)
def test_a_sum_opens_with_the_value_on_coordinate_0(mesh):
    local = torch.arange(3.0)
    term = move_on(mesh, *layouts(mesh, (3,), Replicate(), Partial()))(local)
    assert term.tolist() == ([0, 1, 2] if mesh.rank == 0 else [0, 0, 0])
    term.add_(1)
    assert local.tolist() == [0, 1, 2]


@on_ranks(3, transport=("shm", "gloo"))
def test_every_dtype_moves_through_scattered_runs(mesh):
    shards = (((0, 1), (3, 4)), ((1, 2), (4, 6)), ((2, 3),))
    scattered = Layout(mesh.grid, (6, 4), ((shardings.Factor(6, (0,), shards),), shardings.WHOLE))
    stops = [*layouts(mesh, (6, 4), Replicate(), Shard(1)), scattered, *layouts(mesh, (6, 4), Replicate())]
    stops += [scattered, stops[1], stops[0]]
    for dtype in (torch.bool, torch.uint16, torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.complex128):
        local = whole = (torch.arange(24).view(6, 4) % 7).to(dtype)
        for source, target in zip(stops, stops[1:]):  # noqa: RUF007
            local = move_on(mesh, source, target)(local)
        assert local.dtype == dtype and local.tolist() == whole.tolist()


@on_ranks(3)
def test_meta_tensors_stay_meta(mesh):
    for pair in [(Shard(0), Replicate()), (Shard(0), Shard(1)), (Partial(), Shard(1)), (Partial(), Replicate())]:
        source, target = layouts(mesh, (4, 5), *pair)
        result = move_on(mesh, source, target)(torch.empty(source.local_shape(mesh.coordinate), device="meta"))
        assert result.is_meta and result.shape == target.local_shape(mesh.coordinate)


@on_ranks(2, 2, transport="shm")
def test_extra_memory_stays_within_the_source_and_target_shards(mesh):
    shape, choices = (1030, 514), [Replicate(), Shard(0), Shard(1), Partial()]
    sources = [to_layout([a, b], mesh.grid, shape) for a in choices for b in choices]
    for source in sources:
        for target in (layout for layout in sources if not layout.partial):
            local, move = torch.zeros(source.local_shape(mesh.coordinate)), move_on(mesh, source, target)
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                move(local)
            events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
            changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
            peak = np.cumsum([0, *changes]).max() / 4
            assert move.redistribution.peak(mesh.rank) <= peak, "the profiler missed the result"
            assert peak <= local.numel() + math.prod(target.local_shape(mesh.coordinate)), (source, target)
