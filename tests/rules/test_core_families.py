"""The operators that transformers train with, on every layout."""

import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise import Partial, Replicate, Shard
from tests.oracle import check, kinds, place, same
from tests.ranks import on_ranks


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def labels():
    return torch.tensor([4, -100, 0, 2, 4])


CASES = {
    "broadcast": lambda: (lambda a, b: a * b + 2 - b / 3, leaf(4, 1, 2), leaf(5, 2)),
    "same operand twice": lambda: (lambda a: a * a + a, leaf(4, 2)),
    "reversed": lambda: (lambda a, b: (1 - a, a.__rsub__(b), 2 / (a * a + 1)), leaf(4, 2), leaf(4, 2)),
    "casts": lambda: (lambda a: (a.double(), a.float(), (a * 0.9).to(torch.int64), a.type_as(a)), leaf(4, 2)),
    "where": lambda: (lambda a, b: torch.where(a > 0, a, b), leaf(4, 2), leaf(2)),
    "likeness": lambda: (
        lambda a: (torch.ones_like(a), a.new_zeros(a.shape), a.new_ones(4, 5), a.new_full((3,), 2.0)),
        leaf(4, 2),
    ),
    "reshape": lambda: (lambda a: (a.view(5, 8), a.reshape(2, 2, 10), a.flatten(), a.view(10, 4, 1)), leaf(4, 5, 2)),
    "flatten and back": lambda: (lambda a: a.flatten().sin().view(2, 5, 4), leaf(2, 5, 4)),
    "squeeze": lambda: (lambda a: (a.squeeze(), a.unsqueeze(1), a.view(4)), leaf(1, 4, 1)),
    "permute": lambda: (
        lambda a: (a.mT, a.permute(2, 0, 1).reshape(-1), a.transpose(0, 1).contiguous()),
        leaf(4, 5, 2),
    ),
    "expand": lambda: (lambda a: a.expand(2, 4, 3), leaf(4, 1)),
    "slices": lambda: (lambda a: (a[1:], a[::3, 1], a[-1], a[5, 2], a[None, 2:2], a[1:6:2]), leaf(7, 4)),
    "split": lambda: (lambda a: (a.split(3), a.chunk(2, 1), a.unbind(1), a.narrow(0, -3, 2)), leaf(7, 4)),
    "empty": lambda: (lambda a: (a.view(0, 2, 2), a.sum(0), a + 1), leaf(0, 4)),
    "linear": lambda: (F.linear, leaf(2, 4, 5), leaf(2, 5), leaf(2)),
    "matmul": lambda: (torch.matmul, leaf(2, 1, 4, 5), leaf(4, 5, 2)),
    "matrix by vector": lambda: (torch.matmul, leaf(4, 2), leaf(2)),
    "addmm": lambda: (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), leaf(4), leaf(5, 2), leaf(2, 4)),
    "sums": lambda: (lambda a: (a.sum(), a.sum(0, keepdim=True), a.mean(), a.mean(1)), leaf(4, 2)),
    "extrema": lambda: (lambda a: (a.round().max(), a.amin(0), a.amax(1, keepdim=True)), leaf(4, 2)),
    "softmax": lambda: (lambda a: (a.softmax(0), a.log_softmax(1)), leaf(4, 2)),
    "layer norm": lambda: (lambda a, w, b: F.layer_norm(a, (4,), w, b), leaf(2, 5, 4), leaf(4), leaf(4)),
    "embedding": lambda: (lambda i, t: F.embedding(i, t, padding_idx=2), torch.tensor([[3, 2], [0, 3]]), leaf(4, 5)),
    "gather": lambda: (lambda a, i: a.gather(1, i), leaf(2, 4), torch.tensor([[3, 0, 3], [1, 1, 2]])),
    "cat and stack": lambda: (lambda a, b: (torch.cat([a, b], 1), torch.stack([a, b], -1)), leaf(4, 2), leaf(4, 2)),
    "cross entropy": lambda: (F.cross_entropy, leaf(5, 7), labels()),
    "weighted cross entropy": lambda: (
        lambda x, y, w: [F.cross_entropy(x, y, w, label_smoothing=0.1, reduction=r) for r in ("none", "mean", "sum")],
        *(leaf(5, 7), labels(), torch.rand(7)),
    ),
    "soft cross entropy": lambda: (F.cross_entropy, leaf(5, 4), leaf(5, 4)),
    "grouped attention": lambda: (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        *(leaf(2, 4, 5, 4), leaf(2, 2, 5, 4), leaf(2, 2, 5, 4)),
    ),
    "masked attention": lambda: (
        F.scaled_dot_product_attention,
        *(leaf(2, 2, 4, 4), leaf(2, 2, 5, 4), leaf(2, 2, 5, 4), torch.randn(4, 5)),
    ),
}


@pytest.mark.parametrize("name", CASES)
@on_ranks(3)
def test_on_a_line(mesh, name):
    check(mesh, *CASES[name]())


@pytest.mark.parametrize("name", CASES)
@on_ranks(2, 2)
def test_on_a_grid(mesh, name):
    check(mesh, *CASES[name](), most=16)


@on_ranks(3)
def test_column_then_row_communicates_once_each_way(mesh):
    x, up, down = (
        place(leaf(2, 5), mesh, Replicate()),
        place(leaf(7, 5), mesh, Shard(0)),
        place(leaf(5, 7), mesh, Shard(1)),
    )
    with shardwise.trace() as forward:
        y = F.linear(F.linear(x, up).relu(), down, torch.randn(5))
        loss = (y.sin() + y.cos()).sum()
    with shardwise.trace() as backward:
        loss.backward()
    assert y.placements == (Partial(),)
    assert kinds(forward) == kinds(backward) == ["all_reduce"]


@on_ranks(3)
def test_a_sum_stays_pending_only_where_that_is_linear(mesh):
    x = place(torch.randn(4, 2), mesh, Partial())
    with shardwise.trace() as pending:
        kept = [x + x, x * 2, x / 3, -x, x.t(), x.sum(0), x.clone(), x[1]]
    assert all(y.placements == (Partial(),) for y in kept) and not pending.collectives
    assert all(y.placements == (Replicate(),) for y in (x + 1, x.long(), x.clamp(0), x.max(), x * x))


@on_ranks(3)
def test_cross_entropy_leaves_the_logits_in_place(mesh):
    logits = place(leaf(5, 1000), mesh, Shard(1))
    with shardwise.trace() as trace:
        loss = F.cross_entropy(logits, labels())
        loss.backward()
    assert loss.placements == (Replicate(),)
    assert trace.bytes_received < 200


@on_ranks(2)
def test_heads_that_do_not_divide_are_realigned_not_gathered(mesh):
    x = torch.randn(1, 9 * 64)
    with shardwise.trace() as trace:
        heads = place(x, mesh, Shard(1)).view(1, 9, 64)
    assert heads.placements == (Shard(1),)
    assert trace.bytes_received <= 32 * 4
    same(heads, x.view(1, 9, 64))


@on_ranks(3)
def test_padding_puts_no_nan_into_another_operands_gradient(mesh):
    x, weight = leaf(2, 4, 3), leaf(4)
    check(mesh, lambda x, w: F.group_norm(x, 2, w, eps=0.0), x, weight, placements=[(Shard(0),), (Replicate(),)])
