"""Reading and writing by index, on every layout."""

import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise import Partial, Replicate, Shard
from tests.oracle import check, kinds, place, same
from tests.ranks import on_ranks


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def ints(*values):
    return torch.tensor(values)


def assign(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def bags(mode, **options):
    return lambda ids, table: F.embedding_bag(ids, table, ints(0, 2, 2, 5), mode=mode, **options)


def renormalized(ids, table):
    table = table.clone()
    return F.embedding(ids, table, max_norm=0.5), table


CASES = {
    "index_select": lambda: (lambda x, i: (x.index_select(0, i), x.index_select(1, i[1])), leaf(4, 2), ints(3, 0, 3)),
    "one index": lambda: (lambda x, i: (x[i], x[:, i], x[i[0, 0]]), leaf(4, 5), ints([3, -1], [0, -4])),
    "adjacent indices": lambda: (lambda x, i, j: x[:, i, j], leaf(2, 4, 5, 2), ints([3], [0]), ints(1, -1, 1, 2)),
    "separated indices": lambda: (lambda x, i, j: x[:, i, :, j], leaf(2, 4, 2, 5), ints(3, 0), ints(1, -1)),
    "boolean table": lambda: (lambda x, i: (x[i], x.index_select(0, i)), torch.rand(4, 2) > 0.5, ints(3, 0, 1)),
    "short gather": lambda: (lambda x, i: x.gather(1, i), leaf(5, 4), ints([3, 0, 3], [1, 1, 2])),
    "take": lambda: (torch.take, leaf(4, 2), ints([7, -8], [2, 2])),
    "take_along_dim": lambda: (lambda x, i: x.take_along_dim(i, 1), leaf(2, 4), ints([3, 0, 3])),
    "one_hot": lambda: (lambda i: (F.one_hot(i), F.one_hot(i, 7)), ints([0, 1], [4, 1])),
    "search": lambda: (
        lambda s, x: (torch.searchsorted(s, x), torch.bucketize(x, s[0]), torch.isin(x.round(), s.round())),
        *(torch.randn(2, 5).sort().values, torch.randn(2, 4)),
    ),
    "embedding by frequency": lambda: (
        lambda i, t: F.embedding(i, t, 3, scale_grad_by_freq=True),
        *(ints([0, 2], [2, 3], [2, 0]), leaf(4, 5)),
    ),
    "embedding with max_norm": lambda: (renormalized, ints([0, 2], [2, 3]), torch.randn(4, 5)),
    "bag sum": lambda: (bags("sum"), ints(0, 3, 1, 1, 2, 3), leaf(4, 2)),
    "bag mean": lambda: (bags("mean", padding_idx=1), ints(0, 3, 1, 1, 2, 3), leaf(4, 2)),
    "bag max": lambda: (bags("max"), ints(0, 3, 1, 1, 2, 3), leaf(4, 2)),
    "weighted bags": lambda: (
        lambda i, t, w: F.embedding_bag(i, t, mode="sum", per_sample_weights=w),
        *(ints([0, 3], [1, 1]), leaf(4, 2), leaf(2, 2)),
    ),
    "index_add": lambda: (
        lambda x, i, s: (x.index_add(0, i, s, alpha=2), x.clone().index_add_(0, i, s)),
        *(leaf(4, 2), ints(3, 0, 3, 1), leaf(4, 2)),
    ),
    "index_copy": lambda: (lambda x, i, s: x.clone().index_copy_(1, i, s), leaf(2, 4), ints(3, 0), leaf(2, 2)),
    "index_fill": lambda: (
        lambda x, i, v: (x.index_fill(0, i, v), x.clone().index_fill_(1, i - 1, 2.0)),
        *(leaf(4, 4), ints(3, 0), leaf()),
    ),
    "index_reduce": lambda: (
        lambda x, i, s: [x.index_reduce(0, i, s, how, include_self=False) for how in ("mean", "amax", "prod")],
        *(leaf(4, 2), ints(3, 0, 3), leaf(3, 2)),
    ),
    "scatter": lambda: (
        lambda x, i, s: (x.scatter(1, i, s), x.scatter(1, i, 2.0), x.t().clone().scatter_(0, i.t(), s.t())),
        *(leaf(2, 4), ints([3, 0], [1, 2]), leaf(2, 2)),
    ),
    "scatter into a corner": lambda: (
        lambda x, i, s: (x.scatter(1, i, s), x.clone().scatter_add_(1, i, s)),
        *(leaf(5, 4), ints([3, 0], [1, 2]), torch.randn(3, 3)),
    ),
    "scatter and reduce": lambda: (
        lambda x, i, s: [x.scatter_add(0, i, s), *(x.scatter_reduce(0, i, s, how) for how in ("mean", "amin"))],
        *(leaf(4, 2), ints([3, 0], [3, 2], [0, 0], [3, 1]), leaf(4, 2)),
    ),
    "assignment": lambda: (
        lambda x, i, v: (assign(x, (slice(None), i), v), assign(x, i, 1.0), assign(x, (i, i), v[0])),
        *(leaf(4, 5), ints(3, -4), leaf(4, 2)),
    ),
    "accumulate": lambda: (
        lambda x, i, j, v: (x.index_put((i, j), v, True), x.clone().index_put_((i, j), v[0], True)),
        *(leaf(4, 5, 2), ints([3], [3]), ints(1, -1, 1, 2), leaf(4, 2)),
    ),
    "put": lambda: (torch.put, leaf(4, 2), ints(7, -8, 2), leaf(3)),
    "bincount": lambda: (lambda i, w: (i.bincount(), i.bincount(w, 9)), ints(4, 0, 4, 1), torch.randn(4)),
    "view scatters": lambda: (
        lambda x, s: (x.slice_scatter(s[None], 0, 2, 3), x.select_scatter(s, 1, -1), x.diagonal_scatter(s)),
        *(leaf(4, 4), leaf(4)),
    ),
    "mask": lambda: (
        lambda x, m: (x[m], x[m[:, 0]], x[:, m[0]], x[m[:, 0], 1:], x.masked_select(m[..., None])),
        *(leaf(4, 5, 2), torch.rand(4, 5) > 0.4),
    ),
    "mask and index": lambda: (lambda x, m: x[m, ints(1, 0)], leaf(4, 2), ints(1, 0, 0, 1).bool()),
    "empty mask": lambda: (lambda x, m: (x[m], x[m].sum(), m.nonzero()), leaf(4, 2), torch.zeros(4, 2).bool()),
    "nonzero": lambda: (lambda x: (x.nonzero(), torch.where(x)), torch.randn(4, 5, 2).round()),
    "masked assignment": lambda: (
        lambda x, m, v: (assign(x, m, v), assign(x, m, v[0]), assign(x, m, v[0, 0]), x.index_put((m,), v, True)),
        *(leaf(4, 2, 2), ints([1, 0], [0, 0], [1, 1], [0, 1]).bool(), leaf(4, 2)),
    ),
    "masked_scatter": lambda: (torch.masked_scatter, leaf(4, 2), ints([1], [0], [1], [1]).bool(), leaf(4, 2)),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CASES)
@on_ranks(3)
def test_on_a_line(mesh, name):
    check(mesh, *CASES[name](), most=16)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@on_ranks(2, 2)
def test_on_a_grid(mesh, name):
    check(mesh, *CASES[name](), most=6)


@pytest.mark.parametrize("dim", [0, 1, 2])
@on_ranks(3)
def test_a_cache_is_written_and_read_where_it_lies(mesh, dim):
    want, at, new = torch.randn(4, 50, 2), ints(49, 3), torch.randn(4, 2, 2)
    cache = place(want.clone(), mesh, Shard(dim))

    def step(x):
        x[:, at] = new
        x.index_copy_(1, at - 1, new).index_add_(1, at, new).index_fill_(1, at - 2, 5)
        x.scatter_(1, (at - 3).view(1, 2, 1).expand(4, 2, 2), new)
        return x[:, at], x.index_select(1, at)

    with shardwise.trace() as trace:
        read = step(cache)
    assert not trace.collectives and cache.placements == (Shard(dim),)
    same((read, cache), (step(want), want))


@on_ranks(3)
def test_sharded_entries_add_up_without_moving(mesh):
    experts, rows = ints(2, 0, 2, 1, 2), torch.randn(5, 4)
    ids, source = place(experts, mesh, Shard(0)), place(rows, mesh, Shard(0))
    with shardwise.trace() as trace:
        sums = torch.ones(3, 4).index_add(0, ids, source)
    assert not trace.collectives and sums.placements == (Partial(),)
    same(sums, torch.ones(3, 4).index_add(0, experts, rows))


@pytest.mark.parametrize("replicated", [False, True])
@on_ranks(3)
def test_a_mask_gives_ragged_shards_and_sends_only_counts(mesh, replicated):
    rows, keep = torch.randn(6, 100), ints(1, 1, 0, 0, 0, 1).bool()
    x, mask = place(rows.clone(), mesh, Shard(0)), place(keep, mesh, Replicate() if replicated else Shard(0))
    with shardwise.trace() as trace:
        kept = x[mask]
        x[mask] = kept * 2
    assert len(kept.to_local()) == [2, 0, 1][mesh.get_local_rank()]
    assert kinds(trace) == ([] if replicated else ["all_reduce"] * 2) and trace.bytes_received < 100
    same((kept, x), (rows[keep], rows + rows * keep[:, None]))


@on_ranks(2)
def test_a_mask_over_many_rows_of_a_cut_dim(mesh):
    want = torch.randn(3000, 3)
    x = place(want, mesh, Shard(1))
    same((x[x > 1], (x > 1).nonzero()), (want[want > 1], (want > 1).nonzero()))


@on_ranks(3)
def test_a_lookup_keeps_every_bit(mesh):
    table = torch.tensor([-0.0, torch.inf, torch.nan, 0.0])
    picked = place(table, mesh, Shard(0))[ints(0, 1, 3)].full_tensor()
    assert picked.tolist() == [0, torch.inf, 0] and picked.signbit().tolist() == [True, False, False]


@on_ranks(3)
def test_an_index_outside_a_cut_dim_fails_on_every_rank(mesh):
    x, at = place(torch.zeros(4), mesh, Shard(0)), ints(0, 4)
    attempts = [
        lambda: x[at],
        lambda: x[-at - 1],
        lambda: x.index_select(0, -at),
        lambda: x.gather(0, at),
        lambda: x.index_put_((at,), torch.ones(2)),
        lambda: x.index_add_(0, at, torch.ones(2)),
        lambda: x.scatter_(0, at, 1.0),
    ]
    for attempt in attempts:
        with pytest.raises(shardwise.ShardwiseError, match=r"out of (bounds|range)"):
            attempt()
    same(x, torch.zeros(4))
