import itertools
import pickle

import pytest
import torch

import shardwise
from shardwise import DTensor, Partial, Replicate, Shard, ShardwiseError
from tests import fake_cuda
from tests.oracle import place, same
from tests.ranks import on_new_ranks, on_ranks


def in_order(x, order):
    return torch.empty_permuted(x.shape, order).copy_(x)


@on_ranks(3)
def test_from_local_keeps_the_memory_order(mesh):
    for order, sizes in itertools.product(itertools.permutations(range(3)), [(2, 2, 2), (0, 1, 3), (1, 2, 0)]):
        whole = in_order(torch.randn(2, sum(sizes), 4), order)
        piece = whole.split(sizes, 1)[mesh.rank]
        x = DTensor.from_local(in_order(piece, order if piece.numel() else (0, 1, 2)), mesh, [Shard(1)])
        assert x.stride() == whole.stride()
        same([x.permute(order).view(-1), x.reshape(-1)], [whole.permute(order).view(-1), whole.reshape(-1)])
    images = torch.randn(1, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert DTensor.from_local(images, mesh, [Shard(0)]).is_contiguous(memory_format=torch.channels_last)
    assert DTensor.from_local(torch.ones(2, 1).expand(2, 3), mesh, [Shard(0)]).is_contiguous()


@on_ranks(3)
def test_ranks_agree_on_the_strides_of_pieces_that_differ_in_order(mesh):
    piece = in_order(torch.arange(6.0).view(2, 3), (0, 1) if mesh.rank else (1, 0))
    for placement, shape, strides in [(Shard(0), None, (1, 6)), (Partial(), None, (1, 2)), (Shard(0), (6, 3), (3, 1))]:
        x = DTensor.from_local(piece, mesh, [placement], shape=shape)
        assert x.stride() == strides
        same(x.reshape(-1), (piece * 3 if placement.is_partial() else piece.repeat(3, 1)).reshape(-1))


@on_ranks(3)
def test_run_check_compares_dtypes(mesh):
    piece = torch.ones(2, dtype=torch.int32 if mesh.rank == 1 else torch.float32)
    for placement, shape in [(Shard(0), None), (Shard(0), (6,)), (Replicate(), None), (Partial(), (2,))]:
        with pytest.raises(ShardwiseError, match=r"1: 'torch\.int32'"):
            DTensor.from_local(piece, mesh, [placement], run_check=True, shape=shape)


@on_ranks(3)
def test_writes_to_the_local_tensor_reach_every_reader(mesh):
    x = torch.randn(5, 4)
    weight = place(x.clone().requires_grad_(), mesh, Shard(0))
    weight._local_tensor.mul_(2)
    same(weight, x * 2)
    weight._local_tensor = weight._local_tensor + 1
    weight.square().sum().backward()
    same([weight, weight.grad], [x * 2 + 1, x * 4 + 2])
    with pytest.raises(ShardwiseError, match="holds a plain shard of shape"):
        weight._local_tensor = x

    pending = place(x, mesh, Partial())
    same(pending.relu(), x.relu())  # which may remember the sum
    pending._local_tensor.data.neg_()
    same(pending.relu(), (-x).relu())

    base = place(x, mesh, Shard(0))
    view = base.view(2, 10).view(4, 5).t()
    base._local_tensor.zero_()
    same(view, torch.zeros(5, 4))
    assert view._mirror is not None
    with pytest.raises(ShardwiseError, match="would not reach its base"):
        view._local_tensor.zero_()


@on_ranks(3)
def test_compiled_code_sees_the_same_memory_order(mesh):
    def function(piece):
        x = DTensor.from_local(piece.t(), mesh, [Shard(0)])
        return x * 2, x.reshape(-1), x.t().view(-1), x.contiguous()

    piece = (torch.arange(6.0).view(2, 3) + mesh.rank).requires_grad_()
    want, got = function(piece), torch.compile(function, backend="aot_eager", fullgraph=True)(piece)
    same(got, want)
    assert [x.stride() for x in got] == [x.stride() for x in want]


def device_of_a_shard_from_another_gpu():
    with fake_cuda.job(2), fake_cuda.devices():
        mesh = shardwise.init_device_mesh("cuda:1", (2,))
        with fake_cuda.tensors():
            return DTensor.from_local(torch.empty(2, device="cuda:0"), mesh, [Shard(0)], shape=(4,)).to_local().device


def test_from_local_compares_whole_devices():
    assert on_new_ranks(device_of_a_shard_from_another_gpu, 1) == [torch.device("cuda:1")]


LOOKS = [
    lambda x: x.to_local(),
    lambda x: x._local_tensor,
    lambda x: x.data.to_local(),
    lambda x: (repr(x), x.grad, x.data_ptr(), x.storage_offset(), x.detach()),
]


@on_ranks(2)
def test_one_rank_may_look_at_its_shard(mesh):
    values = torch.rand(4, 2)
    for look, early, tracked in itertools.product(LOOKS, (False, True), (False, True)):
        pending = place(values.clone().requires_grad_(tracked), mesh, Shard(0)).sum(0)
        with shardwise.trace() as trace:
            for now in (early, not early, False):
                if now and mesh.rank == 0:
                    look(pending)
                root = pending.sqrt()
        assert len(trace.collectives) == 1
        same(root, values.sum(0).sqrt())


@on_ranks(2)
def test_a_write_that_nothing_counts_outdates_a_sum(mesh):
    for early in (False, True):
        pending = place(torch.ones(4, 2), mesh, Shard(0)).sum(0)
        term = pending.to_local().numpy() if early else None
        for total in (4.0, 8.0, 16.0):
            same(pending.abs(), torch.full((2,), total))
            term = pending.to_local().numpy() if term is None else term
            term *= 2


@on_ranks(2)
def test_one_rank_may_add_to_its_term_of_an_accumulator(mesh):
    made = shardwise.zeros((), device_mesh=mesh, placements=[Partial()])
    for total in (made, shardwise.distribute_tensor(torch.zeros(()), mesh, [Partial()])):
        for step in range(3):
            assert total.item() == step
            if mesh.rank == step % 2:
                total.to_local().add_(1)


@on_ranks(2)
def test_a_write_to_the_shard_of_a_view_that_needed_communication(mesh):
    writes = [lambda t: t.mul_(2), lambda t: t.t().data.mul_(2), lambda t: torch.mul(t.clone(), 2, out=t)]
    for write in writes:
        x = place(torch.arange(12.0), mesh, Shard(0))
        write(x.view(3, 4).to_local())
        same(x, 2 * torch.arange(12.0))
    view = x.view(3, 4)
    shard = view.to_local()
    assert type(shard + 1) is type(pickle.loads(pickle.dumps(shard))) is torch.Tensor
    assert not shard.numpy().flags.writeable
    same(DTensor.from_local(shard, mesh, view.placements, shape=(3, 4)) + 1, view + 1)
    x.add_(1)
    assert "before a write to its base" in repr(view)
    with pytest.raises(ShardwiseError, match=r"to_local\(\) again"):
        shard.zero_()
    same(view, 2 * torch.arange(12.0).view(3, 4) + 1)

    leaf = place(torch.ones(12, requires_grad=True), mesh, Shard(0))
    y = leaf * 1
    y.view(3, 4).to_local().mul_(3)
    y.sum().backward()
    same(leaf.grad, torch.full((12,), 3.0))


@on_ranks(2)
def test_a_write_to_a_shard_joins_the_graph_of_its_tensor(mesh):
    leaf = place(torch.ones(4, requires_grad=True), mesh, Shard(0))
    x = leaf * 1
    x.to_local(grad_placements=[Shard(0)]).mul_(2)
    x.sum().backward()
    same(leaf.grad, torch.full((4,), 2.0))
