"""`copy_`, in-place operators and views: the values, the layouts, and the collectives made."""

import pytest
import torch

import shardwise
from shardwise import DeviceMesh, DTensor, Partial, Replicate, Shard
from tests import simulator
from tests.oracle import check, kinds, layouts, place, same
from tests.random_programs import run_program
from tests.ranks import on_ranks


def traced(function):
    with shardwise.trace() as trace:
        function()
    return trace


@pytest.mark.parametrize(("dim", "source"), [(0, Replicate()), (1, Replicate()), (2, Shard(0)), (3, Shard(1))])
@on_ranks(3)
def test_copy_broadcasts_like_any_pointwise_operator(mesh, dim, source):
    column = torch.randn(4, 1)
    x, src = place(torch.zeros(2, 3, 4, 5), mesh, Shard(dim)), place(column, mesh, source)
    trace = traced(lambda: x.copy_(src))
    # Under Shard(1) the first rank alone holds the column, which every rank needs.
    assert len(trace.collectives) == (dim == 3)
    assert trace.bytes_received == (column.nbytes if dim == 3 and mesh.get_local_rank() else 0)
    assert x.placements == (Shard(dim),)
    same(x, column.expand(2, 3, 4, 5))


@pytest.mark.parametrize(
    ("target", "source", "collectives"),
    [
        (Shard(0), Replicate(), []),
        (Shard(0), Shard(1), ["all_to_all"]),
        (Shard(0), Partial(), ["reduce_scatter"]),
        (Replicate(), Shard(1), ["all_gather"]),
        (Replicate(), Partial(), ["all_reduce"]),
        (Partial(), Partial(), []),
        (Partial(), Replicate(), []),
        (Partial(), Shard(0), []),
    ],
)
@on_ranks(3)
def test_copy_moves_the_source_and_never_the_target(mesh, target, source, collectives):
    want = torch.randn(6, 3)
    x, src = place(torch.randn(6, 3), mesh, target), place(want, mesh, source)
    assert kinds(traced(lambda: x.copy_(src))) == collectives
    assert x.placements == (target,)
    same(x, want)


@on_ranks(3)
def test_partial_into_partial_copies_the_terms(mesh):
    x, src = (place(torch.randn(4), mesh, Partial()) for _ in range(2))
    assert torch.equal(x.copy_(src).to_local(), src.to_local())


@pytest.mark.parametrize("target", ["sum", "avg", "max", "min", "product"])
@on_ranks(3)
def test_anything_into_a_partial_keeps_the_total(mesh, target):
    def terms(op, dtype=torch.float32):
        return DTensor.from_local((torch.randn(4, 2) * (1 + mesh.get_local_rank())).to(dtype), mesh, [Partial(op)])

    sources = [terms("sum"), terms("max"), terms("avg"), terms("sum", torch.int64), torch.randn(2)]
    for src in [*sources, place(torch.randn(4, 2), mesh, Shard(0))]:
        x = terms(target)
        want = torch.zeros(4, 2).copy_(src)
        assert x.copy_(src).placements == (Partial(target),)
        same(x, want)
        same(x.add_(1).mul_(2).clamp_(0), (want + 1).mul(2).clamp(0))
        assert not traced(lambda x=x: x.fill_(3)).collectives
        same(x, torch.full((4, 2), 3.0))


@on_ranks(3)
def test_backward_through_copies_of_an_einsum(mesh):
    def product(a, b):
        out = torch.einsum("bik,bkj->bij", a, b)
        return out.clone().copy_(out * 2), torch.einsum("bii->bi", out)

    check(mesh, product, torch.randn(2, 4, 5, requires_grad=True), torch.randn(2, 5, 4, requires_grad=True))


@on_ranks(2, 2)
def test_an_in_place_operator_keeps_its_targets_layout(mesh):
    a, b = torch.randn(3, 5), torch.randn(5)
    for target in layouts(a, mesh):
        for other in layouts(b, mesh)[::2]:
            x = place(a.clone(), mesh, *target)
            assert x.add_(place(b, mesh, *other)).mul_(place(b, mesh, *other)).cumsum_(0) is x
            assert x.placements == target
            same(x, ((a + b) * b).cumsum(0), atol=1e-4)


@on_ranks(3)
def test_an_in_place_operator_never_broadcasts_its_target(mesh):
    row = torch.randn(1, 4)
    for target in layouts(row, mesh):
        x, tall = place(row.clone(), mesh, *target), place(torch.randn(3, 4), mesh, Shard(0))
        for write in (x.add_, x.copy_, x[0].mul_):
            with shardwise.trace() as trace, pytest.raises(RuntimeError, match="broadcast shape"):
                write(tall)
            assert not trace.collectives
        same(x, row)


@on_ranks(3)
def test_copy_between_plain_and_distributed(mesh):
    want, x, plain = torch.randn(6, 2), place(torch.zeros(6, 2), mesh, Shard(0)), torch.zeros(6, 2)
    assert not traced(lambda: x.copy_(want)).collectives
    assert kinds(traced(lambda: plain.copy_(x))) == ["all_gather"]
    assert type(plain) is torch.Tensor
    same(plain, want)


@on_ranks(4)
def test_copy_between_meshes(mesh):
    left, right, want = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [3, 2]), torch.randn(4, 2)
    src, x = place(want, left, Shard(0)), place(torch.zeros(3, 4, 2), right, Shard(0))
    trace = traced(lambda: x.copy_(src))
    assert trace.bytes_received == (0 if mesh.get_rank() < 2 else want.nbytes)
    assert x.device_mesh is right and x.placements == (Shard(0),)
    same(x.redistribute(mesh, [Replicate()]), want.expand(3, 4, 2))


def copy_to_a_device_and_back():
    simulator.install()
    host, device = DeviceMesh("cpu", [0, 1]), DeviceMesh(simulator.NAME, [0, 1])
    want = torch.arange(8.0).view(4, 2)
    there = place(torch.zeros(4, 2), host, Shard(0)).redistribute(device, [Shard(0)])
    back = place(torch.zeros(4, 2), host, Shard(1))
    with simulator.counting() as counts:
        assert not traced(lambda: there.copy_(place(want, host, Shard(0)))).collectives
    assert counts.copies == [("in", want.nbytes // 2, True)]
    assert there.device.type == simulator.NAME and back.copy_(there).placements == (Shard(1),)
    same(back, want)
    same(torch.zeros(4, 2).copy_(there.copy_(want + 1)), want + 1)


def test_copy_between_devices():
    shardwise.spawn(copy_to_a_device_and_back, 2)


@on_ranks(2, 2)
def test_copy_between_slices_of_one_mesh(mesh):
    want = torch.randn(3, 5)
    src, x = place(want, mesh["dp"], Shard(0)), place(torch.zeros(3, 5), mesh["tp"], Shard(1))
    assert x.copy_(src).device_mesh is mesh["tp"] and x.placements == (Shard(1),)
    same(x, want)
    both = place(torch.zeros(3, 5), mesh, Shard(0), Shard(1))
    assert not traced(lambda: both.copy_(src)).collectives
    same(both, want)


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()])
@on_ranks(3)
def test_writes_through_views_reach_the_base_without_communication(mesh, placement):
    def write(x, w):
        x[1:].add_(1)
        x[5] = 0
        x[::2, -1] = 7
        x.t()[0].mul_(2)
        x.diagonal().neg_()
        w.data[3].zero_()

    want = torch.randn(7, 4), torch.randn(7, 4, requires_grad=True)
    got = [place(x.detach().clone().requires_grad_(x.requires_grad), mesh, placement) for x in want]
    assert not traced(lambda: write(*got)).collectives
    write(*want)
    same(got, list(want))


@on_ranks(3)
def test_a_write_to_the_base_shows_in_its_views(mesh):
    want = torch.randn(7, 4)
    x = place(want.clone(), mesh, Shard(0))
    views = [(y[1:], y[5], y.view(-1), y.t(), y.data) for y in (x, want)]
    assert not traced(lambda: x.add_(1)).collectives
    want.add_(1)
    same(*views)


@on_ranks(2)
def test_a_view_that_had_to_move_stays_tied_to_its_base(mesh):
    want = torch.randn(12)
    x = place(want.clone(), mesh, Shard(0))
    rows, plain_rows = x.view(3, 4), want.view(3, 4)  # the second row lies on both ranks
    assert not traced(lambda: rows * 2).collectives
    assert len(traced(lambda: rows[1].zero_()).collectives) == 1
    plain_rows[1].zero_()
    same(x, want)
    assert not traced(lambda: x.add_(1)).collectives
    assert len(traced(lambda: (rows * 2, rows * 3)).collectives) == 1
    same(rows, plain_rows + 1)


@on_ranks(3)
def test_random_programs_on_a_line(mesh):
    for seed in range(120):
        run_program(mesh, seed)


@on_ranks(2, 2)
def test_random_programs_on_a_grid(mesh):
    for seed in range(1000, 1060):
        run_program(mesh, seed)
