"""A result has its dims in PyTorch's order in memory, since dropout deals out its numbers in that order."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from shardwise import Shard
from tests.operator_sweep import order_of
from tests.oracle import place, same
from tests.ranks import on_ranks

CASES = {
    "stack": lambda x: torch.stack([x, x], -1) * 1,
    "stack of rows": lambda x: torch.stack([x[0], x[1]]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "index": lambda x: x[torch.tensor([1, 0, 1])],
    "index of channels": lambda x: x[:, torch.tensor([1, 0, 1])],
    "einsum": lambda x: torch.einsum("bchw,dc->bdhw", x, torch.ones(3, 4)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "avg_pool1d": lambda x: F.avg_pool1d(x[0], 2),
    "max_pool2d": lambda x: F.max_pool2d(x[:1], 2),
    "huber_loss": lambda x: F.huber_loss(x, x * 2, reduction="none"),
    "rfft": lambda x: torch.fft.rfft(x, dim=2).abs(),
}


@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_a_dropout_after_an_operator_on_permuted_dims(mesh, name):
    def run(x):
        result = CASES[name](x.permute(order).contiguous().permute(*map(order.index, range(4))))
        torch.manual_seed(0)
        return torch.tensor(order_of(result)), F.dropout(result)

    x = torch.arange(2 * 4 * 8 * 6.0).view(2, 4, 8, 6).sin()
    for order, dim in itertools.product([(0, 1, 2, 3), (0, 2, 3, 1), (0, 2, 1, 3), (0, 1, 3, 2)], range(4)):
        same({(order, dim): run(place(x, mesh, Shard(dim)))}, {(order, dim): run(x)})
