import copy

import pytest
import torch
from torch import nn

import shardwise
from shardwise import Partial, Shard, ShardwiseError
from tests.oracle import place, same
from tests.ranks import on_ranks


@on_ranks(4, names=("world",))
def test_slices_of_unflattened_meshes_meet(mesh):
    one, other = mesh.unflatten(0, (2, 1, 2), ("dp", "cp", "tp")), mesh.unflatten(0, (1, 2, 2), ("pp", "a", "b"))
    x, y = torch.randn(5, 3), torch.randn(5, 3)
    for first, second in [(one["dp"], other["b"]), (one["tp"], other["b"]), (mesh, one["tp"]), (one["cp"], other["a"])]:
        for placement in (Shard(0), Partial()):
            a, b = place(x.requires_grad_(), first, Shard(1)), place(y.requires_grad_(), second, placement)
            same(a * b, x * y)
            (a * b).sum().backward()
            same([a.grad, b.grad], [y, x])
    with pytest.raises(ShardwiseError, match="unrelated"):
        place(x, mesh, Shard(0)) + place(x, shardwise.DeviceMesh("cpu", [1, 0, 2, 3]), Shard(0))


@on_ranks(4, names=("world",))
def test_fsdp_and_tensor_parallelism_on_differently_unflattened_meshes(mesh):
    tp = mesh.unflatten(0, (2, 2), ("batch", "tp"))["tp"]
    dp = mesh.unflatten(0, (1, 2, 2), ("pp", "fsdp", "tp"))["fsdp"]  # axis 1, as `tp` is of its own root
    want = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))
    plan = {"0": shardwise.ColwiseParallel(), "2": shardwise.RowwiseParallel()}
    model = shardwise.fully_shard(shardwise.parallelize_module(copy.deepcopy(want), tp, plan), mesh=dp)
    batches = torch.randn(2, 4, 3)
    mine = batches[dp.get_local_rank()]
    (model(mine).square().mean() + (place(mine, tp, Shard(0)) @ model[0].weight.t()).square().mean()).backward()
    (want(batches).square().mean() + (batches @ want[0].weight.t()).square().mean()).backward()
    same([p.grad for p in model.parameters()], [p.grad for p in want.parameters()])


@on_ranks(4)
def test_slices_of_pytorchs_unflattened_meshes_meet(mesh):
    from torch.distributed.device_mesh import init_device_mesh

    theirs = init_device_mesh("cpu", (4,), mesh_dim_names=("tp",))._unflatten(0, (1, 2, 2), ("pp", "dp", "tp"))
    x = torch.randn(5, 3)
    a, b, c = (shardwise.distribute_tensor(x, theirs[name], [Shard(0)]) for name in ("dp", "tp", "pp"))
    assert [t.device_mesh.mesh.tolist() for t in (a, b, c)] == [theirs[n].mesh.tolist() for n in ("dp", "tp", "pp")]
    both = shardwise.distribute_tensor(x, theirs["dp", "tp"], [Shard(0), Shard(1)])
    same([a * both, b * both], [x * x, x * x])
