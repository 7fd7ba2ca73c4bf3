import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise import DTensor, Partial, Replicate, Shard
from tests.oracle import place, same
from tests.ranks import on_ranks


@on_ranks(3, transport=("shm", "gloo"))
def test_checked_names_the_first_operator_whose_replicas_differ(mesh):
    x = place(torch.ones(4, 2), mesh, Shard(0))
    differing = torch.ones(2) * (mesh.get_rank() == 2)
    x * differing  # a cached plan must not hide it
    with shardwise.checked():
        same(x * torch.ones(2) + shardwise.empty(2, device_mesh=mesh).zero_(), torch.ones(4, 2))
        for operand in (differing, DTensor.from_local(differing, mesh)):
            with pytest.raises(shardwise.ShardwiseError, match=r"operand 1 of mul.*ranks 0 and 2"):
                x.sin() * operand


@on_ranks(2, 2)
def test_checked_compares_only_the_ranks_that_hold_the_same_piece(mesh):
    with shardwise.checked():
        DTensor.from_local(torch.ones(2) * mesh.get_local_rank("dp"), mesh, [Shard(0), Replicate()]).sin()
        with pytest.raises(RuntimeError, match="ranks 2 and 3"):
            DTensor.from_local(torch.ones(2) * (mesh.get_rank() == 3), mesh, [Shard(0), Replicate()]).sin()


@on_ranks(3)
def test_strict_refuses_plain_operands_and_implicit_communication(mesh):
    x, pending = place(torch.ones(4, 2), mesh, Shard(0)), place(torch.ones(4, 2), mesh, Partial())
    with shardwise.strict():
        with pytest.raises(RuntimeError, match=r"from_local\(tensor, mesh, \[Replicate\(\)\]\)"):
            x + torch.ones(2)
        for call in (pending.relu, lambda: F.softmax(x, 0)):
            with pytest.raises(RuntimeError, match=r"redistribute\(mesh, \[Replicate\(\)\]\)"):
                call()
        explicit = pending.redistribute(mesh, [Shard(0)]).relu() + x * torch.tensor(2.0)
        assert explicit.sum().item() == 24
