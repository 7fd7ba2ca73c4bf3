import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from shardwise import Partial, Replicate, Shard, ShardwiseError
from tests.oracle import check, kinds, place, same
from tests.ranks import on_ranks


@on_ranks(3)
def test_a_function_that_switches_grad_off_does_so_every_time(mesh):
    weight = place(torch.randn(4, requires_grad=True), mesh, Shard(0))
    for value in (2.0, 2.0, 3.0):
        torch.nn.init.constant_(weight, value)
        same(weight, torch.full((4,), value))


@on_ranks(3)
def test_errors_are_ours_and_show_the_operands(mesh):
    x = place(torch.ones(7, 2), mesh, Shard(0))
    wrong = [
        (RuntimeError, lambda: x + place(torch.ones(8, 2), mesh, Shard(0))),
        (RuntimeError, lambda: x @ x),
        (RuntimeError, lambda: x.view(3, 5)),
        (RuntimeError, lambda: x.t().view(-1)),
        (IndexError, lambda: x[7]),
        (IndexError, lambda: x.sum(2)),
        (IndexError, lambda: F.embedding(torch.tensor([7]), x)),
    ]
    for kind, call in wrong:
        with pytest.raises(kind, match=r"float32\[\d, \d\] as \[Shard") as raised:
            call()
        assert isinstance(raised.value, ShardwiseError)


@torch.library.custom_op("shardwise_tests::running_total", mutates_args=())
def running_total(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)


@on_ranks(3)
def test_an_operator_without_a_rule_gathers_and_warns_once(mesh):
    x = torch.randn(4, 2)
    with pytest.warns(UserWarning, match=r"running_total.*bytes") as warned:
        for placement in (Shard(0), Shard(1)):
            same(running_total(place(x, mesh, placement)), x.cumsum(0))
    assert len(warned) == 1


@on_ranks(2)
def test_dispatch_modes_see_the_same_local_operators_on_a_miss_and_a_hit(mesh):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op, args[0].shape))
            return op(*args, **(kwargs or {}))

    x, seen = place(torch.randn(26, 3), mesh, Shard(0)), []
    with Log():
        for _ in range(2):
            x.view(2, 13, 3).sin()
    assert seen == [(torch.ops.aten.view.default, (13, 3)), (torch.ops.aten.sin.default, (1, 13, 3))] * 2


@on_ranks(3)
def test_a_remembered_reduction_is_dropped_by_every_kind_of_write(mesh):
    x = torch.randn(4, 2)
    writes = [
        lambda t: t.mul_(2),
        lambda t: t.data.mul_(2),
        lambda t: t[:].mul_(2),
        lambda t: t.to_local().data.mul_(2),
    ]
    for write in writes:
        pending = place(x, mesh, Partial()).clone()
        with shardwise.trace() as trace:
            pending.sin(), pending.cos()
        assert kinds(trace) == ["all_reduce"]
        write(pending)
        same(pending.sin(), (2 * x).sin())


@on_ranks(3)
def test_views_that_needed_a_copy_stay_tied_to_their_base(mesh):
    def program(x):
        base = x.clone()
        regrouped, element = base.view(5, 4), base[3, 1]
        regrouped[1:].mul_(2)
        first = base * 1
        base.add_(1)
        element.neg_()
        return first, base, regrouped, element

    check(mesh, program, torch.randn(4, 5, requires_grad=True))


@on_ranks(2, 2)
def test_operands_on_sub_meshes_are_lifted(mesh):
    x, y = torch.randn(3, 1, requires_grad=True), torch.randn(5, requires_grad=True)
    a, b = place(x, mesh["dp"], Shard(0)), place(y, mesh["tp"], Shard(0))
    with shardwise.trace() as trace:
        product = a * b
    assert product.device_mesh is mesh and product.placements == (Shard(0), Shard(1)) and not trace.collectives
    for value in (product, x * y):
        value.square().sum().backward()
    same([product, a.grad, b.grad], [x * y, x.grad, y.grad])
    flat = place(torch.arange(10.0), mesh.flatten(), Shard(0))
    same(flat + place(torch.arange(10.0), mesh, Shard(0), Shard(0)), torch.arange(10.0) * 2)


@on_ranks(2, 2)
def test_unrelated_meshes_show_the_redistribute_to_write(mesh):
    line = shardwise.DeviceMesh("cpu", [0, 1, 3, 2])
    with pytest.raises(RuntimeError, match=r"redistribute\(first.device_mesh"):
        place(torch.ones(4), mesh, Shard(0), Replicate()) + place(torch.ones(4), line, Shard(0))


@on_ranks(2)
def test_to_copies_for_a_memory_format_only_where_pytorch_does(mesh):
    images = torch.randn(2, 3, 4, 5)
    for order in ((0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 1, 2)):
        x, cut = images.permute(order), place(images, mesh, Shard(0)).permute(order)
        for form in (torch.contiguous_format, torch.channels_last):
            got, want = cut.to(memory_format=form), x.to(memory_format=form)
            assert (got is cut, got.stride()) == (want is x, want.stride())
            same(got, want)


@on_ranks(2)
def test_sums_and_factories_compute_in_the_dtype_of_out(mesh):
    plain = torch.full((3, 4), 60000.0, dtype=torch.half)
    for function in (
        lambda x, out: torch.sum(x, 0, out=out),
        lambda x, out: torch.prod(x, 0, out=out),
        lambda x, out: torch.var(x * torch.eye(3, 4).half(), 0, out=out),
        lambda x, out: torch.cumsum(x[0], 0, out=out),
        lambda x, out: torch.randn(4, out=out, generator=torch.Generator().manual_seed(0)),
    ):
        wanted = torch.zeros(4, dtype=torch.float64)
        out = place(wanted.clone(), mesh, Shard(0))
        same(function(place(plain, mesh, Shard(1)), out), function(plain, wanted))


@on_ranks(2)
def test_autocast_leaves_a_call_with_out_alone(mesh):
    a, b = torch.randn(4, 6), torch.randn(6, 4)
    out = place(torch.zeros(4, 4), mesh, Shard(0))
    with torch.autocast("cpu"):
        same(torch.mm(place(a, mesh, Shard(1)), b, out=out), torch.mm(a, b, out=torch.zeros(4, 4)))


@on_ranks(2)
def test_a_hook_on_a_result_outlasts_a_write_to_it(mesh):
    def hooked(function, x):
        result = function(x)
        result.register_hook(lambda gradient: gradient * 2)
        return result.relu_()

    weight = torch.randn(4, 4, 3, 3)
    for function in (
        lambda x: torch.conv2d(x, weight, padding=1),
        lambda x: torch.group_norm(x, 2),
        lambda x: x.max(2).values,
        lambda x: x.mT.reshape(-1),
    ):
        check(mesh, functools.partial(hooked, function), torch.randn(2, 4, 6, 6, requires_grad=True), atol=1e-4)
