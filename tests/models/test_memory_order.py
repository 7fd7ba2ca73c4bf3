"""Dropout deals out its numbers in the order of memory, so a move that the model did not ask for keeps that order."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise import Replicate, Shard
from tests.models.compare import twins
from tests.oracle import place, same
from tests.ranks import on_ranks
from tests.tensor.core.test_history import is_agreed


def drawn(function, *inputs):
    torch.manual_seed(1)
    return function(*inputs)


@pytest.mark.parametrize("is_tracked", [True, False])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(2, names=("tp",))
def test_the_transposed_output_of_batch_first_attention(mesh, sequence_parallel, is_tracked):
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.5, batch_first=True)
    model, reference = twins(layer, mesh, sequence_parallel=sequence_parallel)
    x = torch.randn(3, 4, 8)
    with torch.set_grad_enabled(is_tracked):
        same(drawn(model, x), drawn(reference, x))


@pytest.mark.parametrize("axis", ["dp", "cp"])
@on_ranks(2)
def test_a_transposed_input(mesh, axis):
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    model, reference = twins(nn.Sequential(nn.Dropout(), nn.Linear(5, 2)), mesh)
    x = torch.randn(3, 5, 4).mT
    same(drawn(model, x), drawn(reference, x))


@on_ranks(2)
def test_a_transposed_pending_sum(mesh):
    def function(x, weight):
        return F.dropout(F.linear(x, weight).transpose(0, 1).sin().cos())

    x, weight = torch.randn(3, 4, 6), torch.randn(5, 6)
    same(drawn(function, place(x, mesh, Replicate()), place(weight, mesh, Shard(1))), drawn(function, x, weight))


@on_ranks(2, names=("dp",))
def test_ranks_may_hold_an_equal_input_in_different_orders_unless_they_draw(mesh):
    model, reference = twins(nn.Sequential(nn.Dropout(), nn.Linear(5, 2)), mesh)
    x = torch.randn(3, 5, 4).mT
    own = x.contiguous() if mesh.rank else x
    same(model.eval()(own), reference.eval()(x))
    assert not is_agreed(model.train()(own))
