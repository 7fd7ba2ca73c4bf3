"""Random meshes and layouts, and what each rank should hold under them, worked out element by element.

The generators take a `random.Random`, so that Hypothesis can drive them and all ranks of a job can draw alike.
"""

import itertools
import math

import numpy as np

from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Mesh

COMBINE = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min, "product": np.prod}


def random_mesh(rng, world):
    while True:
        shape = [rng.choice([1, 2, 2, 2, 3, 4]) for _ in range(rng.randint(1, 3))]
        while math.prod(shape) > world:
            shape.pop(shape.index(max(shape)))
        if shape:
            count = math.prod(shape)
            return Mesh(shape, rng.sample(range(world), count) if rng.random() < 0.5 else range(count))


def random_shape(rng):
    return tuple(
        rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 12, 24, 0]) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3]))
    )


def random_cut(rng, size, mesh, axes):
    """The default cut, explicit bounds, scattered runs, or several factors."""
    style = rng.choice(["default", "default", "bounds", "scattered", "factors", "factors"])
    count = mesh.size(axes)
    if not axes or style == "default" or size == 0:
        return shardings.chunked(size, mesh, axes)
    if style == "bounds":
        bounds = [0, *sorted(rng.randint(0, size) for _ in range(count - 1)), size]
        return shardings.from_sizes([b - a for a, b in itertools.pairwise(bounds)], axes)
    if style == "scattered":
        owners = [rng.randrange(count) for _ in range(size)]
        pieces = [runs.coalesce((i, i + 1) for i in range(size) if owners[i] == piece) for piece in range(count)]
        return (shardings.Factor(size, axes, tuple(pieces)),)
    outer, split = rng.choice([n for n in range(1, size + 1) if size % n == 0]), rng.randint(0, len(axes) - 1)
    parts = [(outer, axes[:split]), (size // outer, axes[split:])]
    return shardings.join([(random_cut(rng, part, mesh, part_axes), part) for part, part_axes in parts])


def random_layout(rng, mesh, shape, reductions=(), marks=False):
    states = [*range(len(shape)), *range(len(shape)), "replicated"]
    states += ["partial"] * 2 * bool(reductions) + ["marked"] * marks
    chosen = {axis: rng.choice(states) for axis in rng.sample(range(mesh.ndim), mesh.ndim)}

    def axes_in(state):
        return tuple(axis for axis in chosen if chosen[axis] == state)

    return Layout(
        mesh,
        shape,
        tuple(random_cut(rng, size, mesh, axes_in(dim)) for dim, size in enumerate(shape)),
        tuple((axis, rng.choice(reductions)) for axis in sorted(axes_in("partial"))),
        tuple(sorted(axes_in("marked"))),
    )


def random_pair(rng, world, reductions=(), marks=False):
    shape, mesh = random_shape(rng), random_mesh(rng, world)
    other = mesh if rng.random() < 0.7 else random_mesh(rng, world)
    return random_layout(rng, mesh, shape, reductions, marks), random_layout(rng, other, shape, reductions, marks)


def indices(held):
    return np.array([i for run in held for i in range(*run)], dtype=int)


def index_of(box):
    return np.ix_(*map(indices, box))


def owned(cut, size, mesh, coordinate):
    """The indices of one dim that a coordinate holds, from the definition of factors as digits."""
    digits = [indices(factor.shard(mesh, coordinate)) for factor in cut] or [range(size)]
    sizes = [factor.size for factor in cut] or [size]
    return np.array([np.ravel_multi_index(number, sizes) for number in itertools.product(*digits)], dtype=int)


def shard_index(layout, rank):
    coordinate = layout.mesh.coordinate(rank)
    return np.ix_(*[owned(cut, size, layout.mesh, coordinate) for cut, size in zip(layout.shardings, layout.shape)])


def random_terms(layout, seed=0):
    """An array for each coordinate of the partial axes, with those axes first. Small integers keep sums exact."""
    shape = [layout.mesh.shape[axis] for axis in layout.partial_axes] + list(layout.shape)
    return np.array(np.random.default_rng(seed).integers(-9, 10, shape), dtype=float)


def term_of(terms, layout, rank):
    coordinate = layout.mesh.coordinate(rank)
    return terms[(*[coordinate[axis] for axis in layout.partial_axes], ...)]


def local_of(terms, layout, rank):
    return np.array(term_of(terms, layout, rank)[shard_index(layout, rank)]) if rank in layout.mesh else np.zeros(0)


def reduced(terms, layout):
    for _, op in layout.partial:
        terms = COMBINE[op](terms, axis=0)
    return terms


def assembled(local_by_rank, layout):
    """The global value that the locals stand for. Fails if replicas disagree or a local has the wrong shape."""
    terms = np.full_like(random_terms(layout), np.nan)
    for rank in layout.mesh.ranks:
        term_of(terms, layout, rank)[shard_index(layout, rank)] = local_by_rank[rank]
    for rank, local in local_by_rank.items():
        np.testing.assert_allclose(local, local_of(terms, layout, rank), rtol=1e-12, atol=1e-12, strict=True)
    assert not np.isnan(terms).any()
    return reduced(terms, layout)


def lacked(source, target, rank):
    """How many elements `rank` holds under `target` and not under `source`."""
    numbers = np.arange(math.prod(source.shape)).reshape(source.shape)
    have, want = ({*numbers[shard_index(side, rank)].flat} if rank in side.mesh else set() for side in (source, target))
    return len(want - have)
