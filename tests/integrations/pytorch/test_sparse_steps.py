import pytest
import torch
from torch import nn

import shardwise
from shardwise.tensor import inner
from tests.ranks import on_ranks


@pytest.mark.parametrize("kind", ["SparseAdam", "Adagrad", "SGD"])
@pytest.mark.parametrize("differing", [None, "lr", "int", "tensor"])
@on_ranks(2)
def test_a_number_that_differs_by_rank_enters_a_sparse_tables_history(mesh, kind, differing):
    def number(name):
        return 2 + mesh.rank * (name == differing)

    table = shardwise.fully_shard(nn.Embedding(4, 2, sparse=True), mesh=mesh)
    optimizer = getattr(torch.optim, kind)(list(table.parameters()), lr=number("lr") / 10)
    table(torch.tensor([mesh.rank, 3])).sum().backward()
    table.weight.grad.div_(number("int")).mul_(torch.tensor(number("tensor")))
    optimizer.step()
    histories = mesh.everyone.exchange(str(int(inner.history.of(table.weight))).encode())
    assert len(set(histories)) == (2 if differing else 1)
