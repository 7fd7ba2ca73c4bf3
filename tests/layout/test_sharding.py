"""Runs and cuts against the index sets that they stand for."""

import itertools
import math
import random

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.mesh import Mesh
from tests.random_layouts import indices, owned, random_cut, random_layout, random_mesh

seeds = given(st.integers(0, 2**32).map(random.Random))
examples = settings(max_examples=250, deadline=None, derandomize=True, database=None)
index_sets = st.sets(st.integers(0, 11))


def as_runs(numbers):
    return runs.coalesce((number, number + 1) for number in sorted(numbers))


def coordinates(mesh):
    return itertools.product(*map(range, mesh.shape))


def check_runs(held):
    assert all(a < b for a, b in itertools.pairwise(bound for run in held for bound in run))


def check_cut(cut, size, mesh):
    assert not cut or math.prod(factor.size for factor in cut) == size
    assert all(factor.axes for factor in cut[1:]) and (not cut or cut[-1].axes)
    for factor in (factor for factor in cut if factor.axes):
        assert len(factor.shards) == mesh.size(factor.axes)
        assert sorted(i for piece in factor.shards for i in indices(piece)) == list(range(factor.size))
        for piece in factor.shards:
            check_runs(piece)


def draw_dim(rng):
    mesh, size = random_mesh(rng, 12), rng.choice([0, 1, 5, 8, 12, 24, 36])
    return random_cut(rng, size, mesh, tuple(rng.sample(range(mesh.ndim), rng.randint(1, mesh.ndim)))), size, mesh


def flat_indices(parts, sizes, mesh, coordinate):
    block = np.ix_(*[owned(part, size, mesh, coordinate) for part, size in zip(parts, sizes)])
    return np.arange(math.prod(sizes)).reshape(sizes)[block].ravel().tolist()


@examples
@given(index_sets, index_sets, st.integers(0, 12))
def test_runs_behave_as_sets(left, right, bound):
    assert runs.length(as_runs(left)) == len(left)
    assert runs.count_below(as_runs(left), bound) == sum(number < bound for number in left)
    assert runs.intersect(as_runs(left), as_runs(right)) == as_runs(left & right)
    assert runs.product(as_runs(left), as_runs(right), 12) == as_runs({a * 12 + b for a in left for b in right})
    check_runs(as_runs(left))


def test_the_default_cut_is_chunk_nested_in_axis_order():
    mesh = Mesh((3, 2))
    for size, axes in itertools.product(range(20), [(0,), (0, 1), (1, 0)]):
        for coordinate in coordinates(mesh):
            piece = torch.arange(size)
            for axis in axes:
                piece = [*piece.chunk(mesh.shape[axis]), piece[:0], piece[:0]][coordinate[axis]]
            assert owned(shardings.chunked(size, mesh, axes), size, mesh, coordinate).tolist() == piece.tolist()


@examples
@seeds
def test_held_runs_are_the_digits_product(rng):
    cut, size, mesh = draw_dim(rng)
    check_cut(cut, size, mesh)
    for coordinate in coordinates(mesh):
        expected = owned(cut, size, mesh, coordinate).tolist()
        assert shardings.held(cut, size, mesh, coordinate) == as_runs(expected)
        assert shardings.as_one_factor(cut).shard(mesh, coordinate) == as_runs(expected)
        assert shardings.local_size(cut, size, mesh, coordinate) == len(expected)


@examples
@seeds
def test_join_flattens_the_locals_and_split_undoes_it(rng):
    mesh = random_mesh(rng, 12)
    sizes = tuple(rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 3)))
    parts = random_layout(rng, mesh, sizes).shardings
    joined = shardings.join(zip(parts, sizes))
    check_cut(joined, math.prod(sizes), mesh)
    again = shardings.split(joined, sizes)
    assert again is not None
    for coordinate in coordinates(mesh):
        expected = flat_indices(parts, sizes, mesh, coordinate)
        assert owned(joined, math.prod(sizes), mesh, coordinate).tolist() == expected
        assert flat_indices(again, sizes, mesh, coordinate) == expected


@examples
@seeds
def test_split_unflattens_the_locals_or_declines(rng):
    cut, size, mesh = draw_dim(rng)
    sizes, left = [], size
    for _ in range(rng.randint(1, 2)):
        sizes.append(rng.choice([n for n in range(1, 37) if left % n == 0]))
        left //= sizes[-1]
    sizes.append(left)
    parts = shardings.split(cut, sizes)
    for part, part_size in zip(parts or (), sizes):
        check_cut(part, part_size, mesh)
    for coordinate in coordinates(mesh) if parts else ():
        assert flat_indices(parts, sizes, mesh, coordinate) == owned(cut, size, mesh, coordinate).tolist()


def test_split_follows_whole_rows_only():
    mesh = Mesh((2,))
    assert shardings.split(shardings.chunked(8, mesh, (0,)), (4, 2)) == [
        shardings.chunked(4, mesh, (0,)),
        shardings.WHOLE,
    ]
    assert shardings.split(shardings.chunked(6, mesh, (0,)), (3, 2)) is None


@examples
@seeds
def test_a_sliced_cut_holds_a_slice_of_each_local(rng):
    cut, size, mesh = draw_dim(rng)
    (start, stop), step = sorted([rng.randint(0, size), rng.randint(0, size)]), rng.choice([1, 1, 2, 3])
    chosen, result = range(start, stop, step), shardings.sliced(cut, start, stop, step)
    if result is None:
        assert step > 1
        return
    check_cut(result, len(chosen), mesh)
    for coordinate in coordinates(mesh):
        expected = [i for i in owned(cut, size, mesh, coordinate) if i in chosen]
        assert [chosen[i] for i in owned(result, len(chosen), mesh, coordinate)] == expected


@examples
@seeds
def test_subdividing_chunks_each_local(rng):
    cut, size, inner = draw_dim(rng)
    mesh = Mesh((*inner.shape, 3))
    result = shardings.subdivided(cut, size, mesh, (inner.ndim,))
    check_cut(result, size, mesh)
    for coordinate in coordinates(mesh):
        piece = torch.from_numpy(owned(cut, size, mesh, coordinate))
        expected = [*piece.chunk(3), piece[:0], piece[:0]][coordinate[-1]]
        assert owned(result, size, mesh, coordinate).tolist() == expected.tolist()
