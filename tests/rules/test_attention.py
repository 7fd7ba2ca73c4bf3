"""Attention: grouped queries, dropout, and cut sequences."""

import functools

import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise import Replicate, Shard
from tests.oracle import check, kinds, place, same, values_and_gradients
from tests.ranks import on_ranks
from tests.rules.families import check_ruled, cut_into, leaf

causal = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(("queries", "keys", "values"), [(8, 2, 2), (4, 1, 1), (9, 3, 3), (4, 2, 4), (2, 1, 1)])
@on_ranks(3)
def test_query_heads_stay_spread(mesh, queries, keys, values):
    operands = [leaf(2, heads, 5, 4) for heads in (queries, keys, values)]
    for others in (Shard(1), Replicate()):
        placements = [[Shard(1)], [others], [others]]
        check(mesh, causal, *operands, placements=placements)
        query, key, value = (place(x, mesh, *p) for x, p in zip(operands, placements))
        with shardwise.trace() as trace:
            assert causal(query, key, value).placements == (Shard(1),)
        assert bool(trace.collectives) == (others == Shard(1) and keys != 3)


@pytest.mark.slow
@on_ranks(2, 2)
def test_on_a_grid(mesh):
    check_ruled(mesh, causal, leaf(2, 6, 5, 4), leaf(2, 3, 7, 4), leaf(2, 3, 7, 2), most=12)
    check_ruled(mesh, causal, leaf(1, 2, 7, 4), leaf(1, 1, 3, 4), leaf(1, 1, 3, 4), most=4)


def striped(size, width):
    return [tuple((at, at + width) for at in range(rank * width, size, 2 * width)) for rank in range(2)]


SEQUENCES = {
    "uneven": (7, [((0, 5),), ((5, 7),)]),
    "empty": (3, [(), ((0, 3),)]),
    "short zigzag": (8, [((0, 2), (6, 8)), ((2, 6),)]),
    "long zigzag": (1400, [((0, 350), (1050, 1400)), ((350, 1050),)]),
    "striped": (12, striped(12, 1)),
    "wide stripes": (12, striped(12, 3)),
}


@pytest.mark.parametrize("name", SEQUENCES)
@on_ranks(2)
def test_causal_on_any_cut_of_the_sequence(mesh, name):
    size, pieces = SEQUENCES[name]
    operands = [leaf(1, heads, size, 4) for heads in (4, 2, 2)]

    def distributed(*operands):
        query, key, value = (cut_into(x, mesh, 2, pieces) for x in operands)
        result = causal(query, key, value)
        assert result._layout == query._layout
        return result

    same(values_and_gradients(distributed, operands), values_and_gradients(causal, operands))


@on_ranks(2)
def test_a_cut_sequence_moves_keys_and_values_and_keeps_no_scores(mesh):
    operands, saved = [place(leaf(2, 2, 256, 4), mesh, Shard(2)) for _ in range(3)], []

    def note(x):
        saved.append(x.untyped_storage().nbytes())
        return x

    with shardwise.trace() as trace:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            result = causal(*operands)
        result.backward(result.detach())
    # Backward gathers the keys and values again, so that the copies need not be kept.
    assert kinds(trace) == ["all_gather"] * 4 + ["reduce_scatter"] * 2
    assert max(saved) <= 2 * 2 * 256 * 4 * 4


@on_ranks(3)
def test_dropout_draws_the_mask_of_one_process(mesh):
    def dropped(query, key, value, mask=None):
        torch.manual_seed(3)
        return F.scaled_dot_product_attention(query, key, value, mask, 0.4, mask is None, enable_gqa=True)

    operands = leaf(2, 4, 5, 4), leaf(2, 2, 5, 4), leaf(2, 2, 5, 4)
    check_ruled(mesh, dropped, *operands, most=3)
    check_ruled(mesh, dropped, *operands, (torch.rand(5, 5) > 0.5).tril(-1), most=3)
