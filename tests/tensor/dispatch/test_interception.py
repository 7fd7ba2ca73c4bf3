"""Functions that stand-ins find hard to follow."""

import pytest
import torch
from torch.overrides import handle_torch_function, has_torch_function

import shardwise
from shardwise import Shard
from tests.oracle import check, place, same
from tests.ranks import on_ranks


def intercepted(body):
    """`body` as a function of PyTorch's own kind, which hands itself to `__torch_function__`."""

    def function(*tensors):
        return handle_torch_function(function, tensors, *tensors) if has_torch_function(tensors) else body(*tensors)

    return function


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@on_ranks(2)
def test_a_function_that_reshapes_a_tensor_in_place(mesh):
    def body(x):
        y = x.sin().unsqueeze_(0).transpose_(0, 2)
        return y * y.shape[0]

    check(mesh, intercepted(body), leaf(3, 2))


@on_ranks(2)
def test_a_kernel_that_reads_memory_gets_the_whole_operands(mesh):
    def pack(x, lengths):
        return torch.ops.aten.tensor_split.tensor_indices_or_sections.decompose(x, lengths)

    check(mesh, intercepted(pack), leaf(4, 2), torch.tensor([1, 3]))


@on_ranks(2)
def test_choosing_an_overload_reads_no_values(mesh):
    x, mask = place(leaf(4, 2), mesh, Shard(0)), torch.ones(4, 2).bool()
    with shardwise.trace() as trace:
        assert torch.ops.aten.masked_fill(x, mask, torch.tensor(2.0)).placements == (Shard(0),)
    assert not trace.collectives


@on_ranks(2)
def test_a_function_that_keeps_its_operand_for_later(mesh):
    kept, want = [], torch.randn(3, 2)
    keep = intercepted(kept.append)
    keep(x := place(want, mesh, Shard(0)))
    kept[0].mul_(2)
    same(x, 2 * want)
    keep(x.requires_grad_())
    with pytest.raises(shardwise.ShardwiseError, match="gradient would be lost"):
        kept[1].sum()
