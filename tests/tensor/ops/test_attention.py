import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardwise
from shardwise import Shard
from shardwise.comm.redistribute.moves import Move
from shardwise.layout.sharding import zigzag
from tests.oracle import kinds, place, same
from tests.ranks import on_ranks


def operands(mesh):
    plain = [torch.randn(2, heads, 9, 4, requires_grad=True) for heads in (4, 2, 2)]
    return plain, [place(x, mesh, Shard(2)) for x in plain]


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(("length", "ranks"), [(4096, 4), (1001, 3), (2, 4)])
def test_zigzag_covers_the_sequence_and_balances_causal_work(length, ranks):
    (factor,) = zigzag(length, ranks, 0)
    rows = [[row for run in shard for row in range(*run)] for shard in factor.shards]
    assert sorted(row for own in rows for row in own) == list(range(length))
    work = [sum(own) + len(own) for own in rows]
    assert max(work) - min(work) <= 2 * length


@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(2)
def test_gathered_keys_live_only_during_forward_and_backward(mesh, autocast):
    plain, placed = operands(mesh)
    copies, run = [], Move.run

    def watched(move, local):
        result = run(move, local)
        if result.numel() > local.numel():
            copies.append(StorageWeakRef(result.untyped_storage()))
        return result

    with pytest.MonkeyPatch.context() as patch, shardwise.trace() as trace:
        patch.setattr(Move, "run", watched)
        activations = [x * 1 for x in placed]  # kept, as by a KV cache
        with torch.autocast("cpu", enabled=autocast):
            loss = attend(*activations).to_local().float().square().sum()
        assert [copy.expired() for copy in copies] == [True] * 2
        loss.backward(retain_graph=True)
        assert [copy.expired() for copy in copies] == [True] * 4
    assert kinds(trace) == ["all_gather"] * 4 + ["reduce_scatter"] * 2
    if not autocast:
        loss.backward()
        (2 * attend(*plain).square().sum()).backward()
        same([x.grad for x in placed], [x.grad for x in plain])


@on_ranks(2)
def test_double_backward(mesh):
    results = []
    for inputs in operands(mesh):
        with sdpa_kernel(SDPBackend.MATH):
            gradients = torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)
        results.append(torch.autograd.grad(sum(x.square().sum() for x in gradients), inputs))
    same(*results, atol=1e-4)


@on_ranks(2)
def test_a_write_to_a_saved_tensor_is_noticed(mesh):
    query, key, value = (x * 1 for x in operands(mesh)[1])
    output = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    query.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
