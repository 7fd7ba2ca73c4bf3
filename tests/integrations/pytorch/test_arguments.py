import pytest
import torch
import torch.distributed._functional_collectives as funcol
import torch.distributed.tensor as theirs
from torch.distributed.tensor import _utils

import shardwise
from shardwise import DeviceMesh, DTensor, Replicate, Shard, ShardwiseError
from tests.oracle import layouts, place, same
from tests.ranks import on_ranks

BOTH = (shardwise.compute_local_shape_and_global_offset, _utils.compute_local_shape_and_global_offset)


def test_the_size_and_offset_of_a_shard_are_pytorchs():
    for case in [(size, parts, rank) for size in range(9) for parts in range(1, 5) for rank in range(parts)]:
        assert Shard.local_shard_size_and_offset(*case) == theirs.Shard.local_shard_size_and_offset(*case)


@on_ranks(2, 2)
def test_shape_and_offset_find_the_local_shard(mesh):
    x, their_mesh = torch.randn(5, 1), theirs.init_device_mesh("cpu", (2, 2))
    for placements in layouts(x, mesh):
        converted = [getattr(theirs, type(p).__name__)(*vars(p).values()) for p in placements]
        want = _utils.compute_local_shape_and_global_offset(x.shape, their_mesh, converted)
        for compute in BOTH:
            assert compute(x.shape, mesh, placements) == compute(x.shape, mesh, converted) == want
            assert compute(x.shape, their_mesh, placements) == want
    ragged = DTensor.from_local(torch.ones(mesh.rank + 1), mesh, [Shard(0), Shard(0)])
    runs = place(torch.ones(2, 4), mesh, Shard(1), Replicate()).flatten()
    for compute in BOTH:
        assert compute(ragged.shape, mesh, ragged.placements) == ((mesh.rank + 1,), (sum(range(mesh.rank + 1)),))
        assert compute((4,), DeviceMesh("cpu", [3 - mesh.rank]), [Shard(0)]) == ((0,), ())
        with pytest.raises(ShardwiseError, match="no single offset"):
            compute(runs.shape, mesh, runs.placements)
    with pytest.raises(ShardwiseError, match="default sharding"):
        ragged.placements[0].local_shard_size_and_offset(10, 2, 0)


@on_ranks(2, 2)
def test_functional_collectives_take_our_meshes(mesh):
    x = torch.tensor([float(mesh.rank)])
    for group, axis_mesh in [(mesh["tp"], mesh["tp"]), ((mesh, 0), mesh["dp"]), (mesh.flatten(), mesh.flatten())]:
        ranks, index = axis_mesh.mesh.float(), axis_mesh.get_local_rank()
        same(funcol.all_reduce(x, "sum", group) + 0, ranks.sum()[None])
        same(funcol.all_to_all_single(x.repeat(len(ranks)), None, None, group) + 0, ranks)
        same(funcol.broadcast(x, 1, group) + 0, ranks[1:2])
        shifted = funcol.permute_tensor(x, [*range(1, len(ranks)), 0], group)
        same(shifted + 0, ranks[index - 1][None])
    with pytest.raises(ShardwiseError, match="has 2 dims"):
        funcol.all_reduce(x, "sum", mesh)


@on_ranks(2, 2)
def test_functional_collectives_still_compile_whole(mesh):
    for group in (mesh.get_group("tp"), mesh["tp"], (mesh, 1)):
        reduce = torch.compile(
            lambda x, group: funcol.all_reduce(x, "sum", group) + 1, backend="aot_eager", fullgraph=True
        )
        same(reduce(torch.ones(2), group), torch.full((2,), 3.0))


@on_ranks(2, 2)
def test_comm_counts(mesh):
    with shardwise.CommDebugMode() as mode:
        place(torch.ones(4), mesh["tp"], Shard(0)).full_tensor()
    assert mode.comm_counts == {torch.ops.c10d_functional.all_gather_into_tensor: 1}
