"""The interface for other folders keeps remembered moves and mirrors right."""

import contextlib

import torch

from shardwise import Partial, Shard
from shardwise.tensor import inner
from tests.oracle import place, same
from tests.ranks import on_ranks


def pending_sum(mesh, value):
    x = place(value, mesh, Partial()).clone()
    same(x.exp(), value.exp())  # which leaves the sum remembered
    return x


@on_ranks(3)
def test_a_write_is_seen_even_if_its_block_fails(mesh):
    want = torch.randn(4, 2)
    x = pending_sum(mesh, want)
    before = inner.stamp_of(x[0])
    with contextlib.suppress(ZeroDivisionError), inner.writing(x) as local:
        local.data.mul_(2)  # unseen by PyTorch's version counter
        raise ZeroDivisionError
    same(x.exp(), (2 * want).exp())
    assert inner.stamp_of(x[0]) != before


@on_ranks(3)
def test_an_exposed_shard_may_be_written_at_any_time(mesh):
    want = torch.randn(4, 2)
    x = pending_sum(mesh, want)
    local = inner.exposed(x)
    for factor in (2, 4):
        local.data.mul_(2)
        same(x.exp(), (factor * want).exp())


@on_ranks(3)
def test_a_view_that_needed_communication_follows_its_base_both_ways(mesh):
    want = torch.randn(4, 5)
    x = place(want, mesh, Shard(1)).clone()
    view = x.view(10, 2)
    assert inner.is_mirrored(view) and not inner.is_mirrored(x)
    x.add_(1)
    with inner.writing(view) as local:
        local.mul_(2)
    same(x, (want + 1) * 2)
