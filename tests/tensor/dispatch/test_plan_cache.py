"""What one call leaves in the cache never changes the result of another."""

import itertools
import math

import torch
import torch.nn.functional as F

from shardwise import Partial, Replicate, Shard
from shardwise.tensor.core import spec
from shardwise.tensor.dispatch import plan_cache
from tests.oracle import place, same
from tests.ranks import on_ranks


@on_ranks(2)
def test_a_float_is_not_taken_for_a_further_integer(mesh):
    x = torch.randn(4, 6)
    cut = place(x, mesh, Shard(0))
    for calls in itertools.permutations([(1.0,), (3.0,), (2.0, 1), (1.0, 1)]):
        plan_cache.forget()
        for arguments in calls * 2:
            same(torch.linalg.vector_norm(cut, *arguments), torch.linalg.vector_norm(x, *arguments))


@on_ranks(2)
def test_a_rule_that_declined_one_float_is_asked_about_the_next(mesh):
    lstm, x = torch.nn.LSTM(3, 3, 2), torch.randn(5, 2, 3)
    for lstm.dropout in (0.0, 0.5, 0.0):
        torch.manual_seed(0)
        want = lstm(x)[0]
        torch.manual_seed(mesh.rank)
        same(lstm(place(x, mesh, Replicate()))[0], want)


@on_ranks(3)
def test_a_pending_sum_is_taken_before_a_number_that_does_not_distribute(mesh):
    x = torch.arange(1.0, 5.0)
    for k in (2.0, 0.0, 0, math.inf, -math.inf, math.nan, 3.0):
        pending = place(x, mesh, Partial())
        for function in (torch.mul, torch.div, lambda x, k: x.add(x, alpha=k), lambda x, k: x.clone().copy_(k)):
            same(function(pending, k), function(x, k))
    assert (pending * 2.0 / 3).placements == (Partial(),)


@on_ranks(2)
def test_a_users_function_runs_at_every_call(mesh):
    @torch.overrides.wrap_torch_function(lambda x: (x,))
    def scale(x):
        return x * factor

    x = torch.randn(3)
    for factor in (1.5, 5.0):
        same(scale(place(x, mesh, Shard(0))), x * factor)


@on_ranks(3)
def test_a_cached_plan_uses_each_calls_own_scalars(mesh):
    x = torch.arange(-2, 2)
    cut = place(x, mesh, Shard(0))
    for _ in range(2):
        for k in (1, True, 1.0, 2.5, 0.0, -0.0):
            same([cut * k, 1 / (cut * k), k + cut], [x * k, 1 / (x * k), k + x])
            same(F.leaky_relu(cut.float(), k), F.leaky_relu(x.float(), k))
        for i in range(3):
            same([cut[torch.tensor(i)], cut[i:]], [x[i], x[i:]])


@on_ranks(3)
def test_a_cached_plan_tells_equal_operands_apart(mesh):
    x, y = torch.randn(2, 4, 4)
    a, b = place(x, mesh, Shard(0)), place(y, mesh, Shard(0))
    same([a @ a, a.__rmatmul__(a), a.__rsub__(a)], [x @ x, x @ x, x - x])
    same([a @ b, a.__rmatmul__(b), a.__rsub__(b)], [x @ y, y @ x, y - x])


@on_ranks(2)
def test_caches_stay_bounded(mesh):
    limits = plan_cache.LIMIT, spec._LIMIT
    plan_cache.LIMIT = spec._LIMIT = 16
    try:
        x = place(torch.arange(100.0), mesh, Shard(0))
        for length in range(100):
            same(x[:length] * 2, torch.arange(float(length)) * 2)
        assert len(plan_cache.entries) <= 17 and len(spec._interned) <= 16
    finally:
        plan_cache.LIMIT, spec._LIMIT = limits
