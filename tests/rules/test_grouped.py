import torch
import torch.nn.functional as F

from shardwise import Replicate, Shard
from tests.oracle import check
from tests.ranks import on_ranks


@on_ranks(3)
def test_grouped_products_on_pieces_of_any_alignment(mesh):
    offsets = torch.tensor([2, 2, 7], dtype=torch.int32)  # the second group is empty
    rows, up, down = (torch.randn(shape, requires_grad=True) for shape in [(7, 8), (3, 4, 8), (3, 4, 8)])

    def two_layers(rows, up, down):
        return F.grouped_mm(F.grouped_mm(rows, up.mT, offs=offsets).tanh(), down, offs=offsets)

    check(mesh, two_layers, rows, up, down, placements=[(Replicate(),), (Shard(1),), (Shard(1),)])
    check(mesh, two_layers, rows, up, down, most=6)
