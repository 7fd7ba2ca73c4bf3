"""What the tests of the numeric families share."""

import contextlib
import warnings

import torch

import shardwise
from shardwise import DTensor, Replicate, Shard
from shardwise.layout.sharding import Factor
from shardwise.tensor.dispatch.planning import GatherWarning
from tests.oracle import check, place, same


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@contextlib.contextmanager
def no_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", GatherWarning)
        yield


def check_ruled(mesh, function, *tensors, most=8, **options):
    """Values and gradients, on up to `most` combinations of layouts and on every cut of the first operand."""
    with no_fallback():
        check(mesh, function, *tensors, most=most, **options)
        for dim in range(tensors[0].ndim if len(tensors) > 1 or mesh.ndim > 1 else 0):
            rest = [[Replicate()] * mesh.ndim] * (len(tensors) - 1)
            first = [Shard((dim + axis) % tensors[0].ndim) for axis in range(mesh.ndim)]
            check(mesh, function, *tensors, placements=[first, *rest], **options)


def traced(mesh, function, x, dim, *others, **tolerance):
    """The result for `x` cut along `dim`, which must be the plain one, and the collectives that it took."""
    placed = place(x, mesh, Shard(dim))
    with shardwise.trace() as trace:
        result = function(placed, *others)
    same(result, function(x, *others), **tolerance)
    return result, trace


def cut_into(x, mesh, dim, pieces):
    """`x` on a line of ranks, each of which holds the given runs of `dim`."""
    whole = DTensor.from_local(x, mesh, [Replicate()], shape=x.shape)
    return whole._relayout(whole._layout.with_sharding(dim, (Factor(x.shape[dim], (0,), tuple(pieces)),)))
