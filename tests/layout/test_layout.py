"""Meshes, layouts and their public spelling."""

import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.base.errors import ShardwiseError
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Mesh
from shardwise.layout.placements import REDUCTIONS, CustomShard, Partial, Replicate, Shard, from_layout, to_layout
from tests.random_layouts import random_layout, random_mesh, random_shape

seeds = given(st.integers(0, 2**32).map(random.Random))
examples = settings(max_examples=200, deadline=None, derandomize=True, database=None)


@examples
@seeds
def test_peers_differ_only_along_their_axes(rng):
    mesh = random_mesh(rng, 24)
    axes = tuple(rng.sample(range(mesh.ndim), rng.randint(0, mesh.ndim)))
    coordinate = mesh.coordinate(rank := rng.choice(mesh.ranks))
    peers = [mesh.coordinate(peer) for peer in mesh.peers(coordinate, axes)]
    assert mesh.rank_at(coordinate) == rank and mesh.coordinate(24) is None
    assert [mesh.index(peer, axes) for peer in peers] == list(range(mesh.size(axes)))
    assert all(peer[axis] == coordinate[axis] for peer in peers for axis in range(mesh.ndim) if axis not in axes)
    assert pickle.loads(pickle.dumps(mesh)) == mesh


@examples
@seeds
def test_placements_rebuild_their_layout(rng):
    layout = random_layout(rng, random_mesh(rng, 12), random_shape(rng), REDUCTIONS)
    assert to_layout(from_layout(layout), layout.mesh, layout.shape) == layout


@examples
@seeds
def test_the_dual_swaps_partial_and_marked(rng):
    layout = random_layout(rng, random_mesh(rng, 12), random_shape(rng), ["sum"], marks=True)
    dual = layout.dual()
    assert (dual.shardings, dual.reduced, dual.partial_axes) == (layout.shardings, layout.partial_axes, layout.reduced)
    assert dual.dual() == layout


@examples
@seeds
def test_a_lifted_layout_leaves_each_rank_its_elements(rng):
    parent = Mesh((2, 3, 2))
    parent_axes = rng.choice([[(1,)], [(0,), (2,)], [(2,), (1,)], [(0, 1), (2,)]])
    layout = random_layout(rng, Mesh(map(parent.size, parent_axes)), random_shape(rng))
    lifted = layout.lifted(parent, parent_axes)
    for coordinate in map(parent.coordinate, parent.ranks):
        assert lifted.runs(coordinate) == layout.runs(tuple(parent.index(coordinate, axes) for axes in parent_axes))


def test_an_unusual_cut_is_never_shown_as_a_plain_shard():
    mesh = Mesh((2,))
    (placement,) = from_layout(Layout(mesh, (10,), (shardings.from_sizes([7, 3], (0,)),)))
    assert isinstance(placement, CustomShard) and placement != Shard(0) and "0:7 | 7:10" in repr(placement)
    with pytest.raises(ShardwiseError, match="size 12"):
        to_layout([placement], mesh, (12,))


@pytest.mark.parametrize(
    ("make", "error", "shown"),
    [
        (lambda: [Shard(0)], ValueError, "1 placements.*2 dims"),
        (lambda: [Shard(2), Replicate()], AssertionError, r"dim=2.*\(4, 5\)"),
        (lambda: [Shard(-3), Replicate()], AssertionError, "dim=-3"),
        (lambda: Shard(0), TypeError, "list"),
        (lambda: [Shard, Replicate()], TypeError, "no placement"),
        (lambda: [Shard(0.5), Replicate()], TypeError, "0.5"),
        (lambda: [Partial("mean"), Replicate()], ValueError, "mean.*avg"),
    ],
)
def test_bad_placements_are_shown_in_the_error(make, error, shown):
    with pytest.raises(error, match=shown) as caught:
        to_layout(make(), Mesh((2, 2)), (4, 5))
    assert isinstance(caught.value, ShardwiseError)
