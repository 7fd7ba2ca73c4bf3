import numpy as np
import pytest
import torch

import shardwise
from shardwise import DTensor, Partial, Shard, ShardwiseError
from tests.oracle import layouts, place, same
from tests.ranks import on_ranks


def chunk(tensor, count, index, dim=0):
    pieces = tensor.chunk(count, dim)
    return pieces[index] if index < len(pieces) else tensor.narrow(dim, 0, 0)


@on_ranks(2, 2)
def test_distribute_tensor_takes_the_first_ranks_data(mesh):
    first = torch.randn(5, 1)
    for placements in layouts(first, mesh):
        mine = first + mesh.get_rank()
        placed = shardwise.distribute_tensor(mine, mesh, placements)
        assert placed.placements == placements and placed.shape == first.shape
        same([placed, mine], [first, first + mesh.get_rank()])
        if Partial() not in placements:
            want = first
            for axis, placement in enumerate(placements):
                want = chunk(want, 2, mesh.get_local_rank(axis), placement.dim) if placement.is_shard() else want
            same(placed.to_local(), want)


@on_ranks(3)
def test_distribute_tensor_from_another_rank_or_from_none(mesh):
    mine = torch.arange(4.0) + 10 * mesh.get_rank()
    same(shardwise.distribute_tensor(mine, mesh, [Shard(0)], src_data_rank=2), torch.arange(4.0) + 20)
    with shardwise.trace() as trace:
        own = shardwise.distribute_tensor(mine, mesh, [Shard(-1)], src_data_rank=None)
    assert not trace.collectives and own.placements == (Shard(0),)
    same(own.to_local(), chunk(mine, 3, mesh.get_rank()))
    own.zero_()
    assert mine[1] != 0


@on_ranks(3)
def test_from_local_finds_the_shape_of_ragged_pieces(mesh):
    x = torch.randn(2, 7)
    piece = x.split([1, 0, 6], 1)[mesh.get_rank()].clone().requires_grad_()
    ragged = DTensor.from_local(piece, mesh, [Shard(1)])
    assert ragged.shape == (2, 7) and ragged.placements != (Shard(1),)
    assert ragged.to_local().data_ptr() == piece.data_ptr()
    total = ragged * place(x, mesh, Shard(1))
    total.sum().backward()
    same([total, piece.grad], [x * x, piece])
    same(shardwise.distribute_tensor(x, mesh, ragged.placements).to_local(), piece)


@on_ranks(3)
def test_from_local_refuses_pieces_that_do_not_fit(mesh):
    with pytest.raises(ValueError, match=r"\{0: \(2, 1\), 1: \(2, 2\), 2: \(2, 3\)\}"):
        DTensor.from_local(torch.ones(2, mesh.get_rank() + 1), mesh, [Shard(0)])
    with shardwise.trace() as trace, pytest.raises(ValueError, match=r"shard of shape \(5,\)"):
        DTensor.from_local(torch.ones(5), mesh, [Shard(0)], shape=(4,))
    assert not trace.collectives


@on_ranks(3)
def test_run_check_keeps_the_first_replica(mesh):
    same(DTensor.from_local(torch.ones(2) * mesh.get_rank(), mesh, run_check=True).to_local(), torch.zeros(2))


@on_ranks(2, 2)
def test_factories(mesh):
    for placements in layouts(torch.ones(3, 1), mesh):
        where = {"device_mesh": mesh, "placements": placements}
        made = [shardwise.zeros(3, 1, **where), shardwise.ones((3, 1), **where), shardwise.full((3, 1), 7, **where)]
        same(made, [torch.zeros(3, 1), torch.ones(3, 1), torch.full((3, 1), 7)])
        blank = shardwise.empty(3, 1, dtype=torch.float64, requires_grad=True, **where)
        assert (blank.shape, blank.dtype, blank.placements) == ((3, 1), torch.float64, placements)
        assert blank.requires_grad and blank.is_leaf
        for name in ("rand", "randn"):
            torch.manual_seed(5)
            got = getattr(shardwise, name)(3, 1, **where)
            torch.manual_seed(5)
            same(got, getattr(torch, name)(3, 1), rtol=0, atol=0)


@on_ranks(3)
def test_python_values_are_global_and_repr_is_silent(mesh):
    x = torch.arange(4.0)
    cut = place(x, mesh, Shard(0))
    total = cut.sum()
    with shardwise.trace() as trace:
        assert "Shard(dim=0)" in repr(cut) and "Partial(sum)" in f"{total}"
    assert not trace.collectives
    assert (total.item(), float(total), int(total), f"{total:.1f}", bool(cut[3])) == (6, 6, 6, "6.0", True)
    assert cut.tolist() == cut.numpy().tolist() == np.asarray(cut).tolist() == [v.item() for v in cut] == x.tolist()
    assert (len(cut), cut.size(0), cut.numel(), cut.stride()) == (4, 4, 4, (1,))


@pytest.mark.parametrize(
    ("placements", "kind", "shown"),
    [
        ([Shard(0), Shard(1)], ValueError, r"2 placements.*1 dims"),
        ([Shard(2)], AssertionError, r"dim=2.*\(4, 3\)"),
        (Shard(0), TypeError, r"\[Shard\(dim=0\)\]"),
        (["shard"], TypeError, "'shard'"),
    ],
)
@on_ranks(2)
def test_wrong_placements_show_the_values(mesh, placements, kind, shown):
    for make in (shardwise.distribute_tensor, DTensor.from_local):
        with pytest.raises(kind, match=shown) as raised:
            make(torch.ones(4, 3), mesh, placements)
        assert isinstance(raised.value, ShardwiseError)
