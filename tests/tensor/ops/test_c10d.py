import pytest
import torch
import torch.distributed as dist

from shardwise import Partial, Replicate, Shard, ShardwiseError
from tests.oracle import place, same
from tests.ranks import on_ranks


@pytest.mark.parametrize("placement", [Replicate(), Shard(0), Shard(1), Partial()], ids=str)
@on_ranks(3)
def test_each_rank_takes_part_with_the_global_value(mesh, placement):
    want = torch.randn(6, 2)
    x = place(want, mesh, placement)
    same(x.exp(), want.exp())  # which leaves a pending sum remembered
    dist.all_reduce(x)
    same([x, x.exp()], [3 * want, (3 * want).exp()])
    dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(x, 1)
    same(x, 3 * want)
    assert x.placements == (placement,)

    for like in (x, want):
        parts = [torch.empty_like(like) for _ in range(3)]
        dist.all_gather(parts, x)
        same(parts, [3 * want] * 3)
    rows = torch.empty(2, 2)
    dist.reduce_scatter_tensor(rows, x)
    same(rows, 9 * want.chunk(3)[mesh.get_rank()])

    import torch.distributed._functional_collectives as functional

    same(functional.all_reduce(x, "sum", dist.group.WORLD) + 0, 9 * want)
    functional.all_reduce_inplace(x, "sum", dist.group.WORLD)
    same(x, 9 * want)


@on_ranks(3)
def test_a_logged_loss_is_right_however_it_was_written(mesh):
    want = torch.randn(7, 2)
    x = place(want, mesh, Shard(0)).requires_grad_()
    for loss in (x.square().mean(), torch.nn.functional.mse_loss(x, torch.zeros(7, 2))):
        logged = loss.detach()
        dist.all_reduce(logged)
        same(logged / 3, want.square().mean())


@on_ranks(2, 2)
def test_what_would_mix_shards_up_is_refused(mesh):
    want = torch.randn(4, 2)
    x = place(want, mesh, Replicate(), Shard(0))
    calls = {
        "only some ranks": lambda: dist.send(x, mesh.get_rank() ^ 1),
        "another result": lambda: dist.reduce(x, 0),
        "not in this group": lambda: dist.all_gather([want.clone(), want.clone()], x, mesh.get_group("dp")),
    }
    for reason, call in calls.items():
        with pytest.raises(ShardwiseError, match=f"{reason}.*full_tensor"):
            call()
    dist.all_reduce(x, group=mesh.get_group("tp"))
    dist.all_reduce(x, group=mesh.get_group("dp"))
    same(x, 4 * want)
