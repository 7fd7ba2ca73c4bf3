import pytest
import torch
import torch.distributed.tensor as pytorch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import parallel

import shardwise
from shardwise import Partial, Replicate, Shard
from tests.oracle import layouts, place, same
from tests.ranks import on_ranks


@on_ranks(2, 2)
def test_converters_share_memory_and_pass_gradients(mesh):
    x = torch.randn(3, 1, requires_grad=True)
    x.sin().square().sum().backward()
    for placements in layouts(x, mesh):
        ours = place(x, mesh, *placements)
        theirs = shardwise.to_torch_dtensor(ours)
        assert theirs.to_local().data_ptr() == ours.to_local().data_ptr()
        same(theirs.full_tensor(), x)
        assert shardwise.from_torch_dtensor(theirs).placements == placements
        shardwise.from_torch_dtensor(theirs.sin()).square().sum().backward()
        same(ours.grad, x.grad)


@on_ranks(2)
def test_a_sharding_that_pytorch_cannot_spell_is_refused(mesh):
    with pytest.raises(ValueError, match=r"redistribute to \[Shard\(dim=0\)\]"):
        shardwise.to_torch_dtensor(place(torch.ones(8), mesh, Shard(0))[3:])


@on_ranks(2, 2)
def test_pytorchs_meshes_placements_and_strided_shards(mesh):
    theirs = pytorch.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    x = torch.randn(5, 3)
    ours = shardwise.distribute_tensor(x, theirs["tp"], [pytorch.Shard(0)])
    assert ours.device_mesh is mesh["tp"] and ours.placements == (Shard(0),)
    same(ours.redistribute(theirs, [pytorch.Shard(1), pytorch.Replicate()]), x)
    assert shardwise.ones(5, device_mesh=theirs._flatten("all")).device_mesh is mesh.flatten("all")

    layer = nn.Linear(4, 8)
    weight = layer.weight.detach().clone()
    parallel.parallelize_module(layer, theirs["tp"], parallel.ColwiseParallel())
    fsdp.fully_shard(layer, mesh=theirs["dp"])
    same(shardwise.from_torch_dtensor(layer.weight), weight)

    layer, given = nn.Linear(3, 7), torch.randn(2, 3)
    want = layer(given)
    shardwise.parallelize_module(layer, theirs["tp"], shardwise.ColwiseParallel(output_layouts=pytorch.Replicate()))
    shardwise.fully_shard(layer, mesh=theirs["dp"], shard_placement_fn=lambda p: pytorch.Shard(0))
    same(layer(given), want)
    rows = [pytorch.Shard(0)]
    same(shardwise.local_map(torch.sin, rows, (rows,), device_mesh=theirs["tp"])(ours), x.sin())


@torch.library.custom_op("shardwise_tests::weighted_rows", mutates_args=())
def weighted_rows(x: torch.Tensor, scale: float, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight * scale


@on_ranks(3)
def test_register_sharding_and_comm_debug_mode(mesh):
    @shardwise.register_sharding(torch.ops.shardwise_tests.weighted_rows.default)
    def strategies(x, scale, weight):
        return [
            ([Replicate()], [Replicate(), None, Replicate()]),
            ([pytorch.Shard(0)], [pytorch.Shard(0), None, Replicate()]),
            ([Partial()], [Shard(1), None, Shard(0)]),
        ]

    x, weight = torch.randn(4, 5), torch.randn(5)
    for placement, expected in ((Shard(0), Shard(0)), (Shard(1), Partial())):
        with shardwise.CommDebugMode() as counted:
            got = weighted_rows(place(x, mesh, placement), 2.0, weight)
        assert got.placements == (expected,) and counted.get_total_counts() == 0
        same(got, x @ weight * 2)
    with shardwise.CommDebugMode() as counted:
        got.full_tensor()
    assert counted.get_comm_counts() == {torch.ops.c10d_functional.all_reduce: 1}


@on_ranks(2)
def test_implicit_replication_lifts_strict(mesh):
    with shardwise.strict(), shardwise.implicit_replication():
        total = place(torch.ones(3), mesh, Shard(0)) + torch.ones(3)
    same(total, torch.full((3,), 2.0))
