"""Planted faults. Each fails on the simulator, and the same program passes once it is mended."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from shardwise.comm.job.process_groups import process_group
from tests import simulator
from tests.oracle import same
from tests.ranks import on_simulator
from tests.simulator import Race, counting

mended_or_not = pytest.mark.parametrize("mended", [False, True])


def fails_unless(mended, error, match):
    return contextlib.nullcontext() if mended else pytest.raises(error, match=match)


def two_streams():
    return torch.simulated.current_stream(), torch.simulated.Stream()


@on_simulator(2)
def test_it_computes_what_the_host_does(mesh):
    model, x = torch.nn.TransformerEncoderLayer(8, 2, 6, dropout=0), torch.randn(3, 2, 8)
    want = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    got = torch.autograd.grad(model.to(mesh.device)(x.to(mesh.device)).sin().sum(), list(model.parameters()))
    same([gradient.cpu() for gradient in got], want)
    assert torch.empty(2, device=mesh.device).isnan().all()
    with pytest.raises(RuntimeError, match="device"):
        x.to(mesh.device) + x


@pytest.mark.parametrize("fault", [None, "cannot wait", "has not joined", "is not captured", "ends before"])
@on_simulator(2)
def test_a_capture_that_cuda_would_refuse(mesh, fault):
    (main, side), x = two_streams(), torch.ones(4, device=mesh.device)
    earlier = side.record_event()
    with fails_unless(not fault, RuntimeError, fault), simulator.capturing():
        if fault == "is not captured":
            main.wait_event(earlier)
        if fault != "has not joined":
            side.wait_stream(main)
        with side:
            x.add_(1)
        if fault != "ends before":
            main.wait_stream(side)
        if fault == "cannot wait":
            x.tolist()
    torch.simulated.synchronize()


@mended_or_not
@on_simulator(2)
def test_a_read_before_the_write_is_done(mesh, mended):
    (main, side), x = two_streams(), torch.ones(4, device=mesh.device)
    side.wait_stream(main)
    with side:
        x[:2].mul_(2)
    x[2:].sum()  # other elements
    if mended:
        main.wait_event(side.record_event())
    with fails_unless(mended, Race, "reads memory without waiting for mul"):
        x.sum()
    main.wait_stream(side)


@mended_or_not
@on_simulator(2)
def test_a_write_before_the_read_is_done(mesh, mended):
    (main, side), x = two_streams(), torch.ones(4, device=mesh.device)
    side.wait_stream(main)
    with side:
        x.sum()
    x.sum()  # two reads need no order
    if mended:
        side.synchronize()
    with fails_unless(mended, Race, "writes memory without waiting for sum"):
        x.zero_()
    main.wait_stream(side)


@pytest.mark.parametrize("mended", [None, "wait", "record_stream"])
@on_simulator(2)
def test_memory_that_is_freed_while_another_stream_reads_it(mesh, mended):
    (main, side), x = two_streams(), torch.ones(4, device=mesh.device)
    side.wait_stream(main)
    with side:
        x.sum()
    if mended == "record_stream":
        x.record_stream(side)
    del x
    if mended == "wait":
        main.wait_stream(side)
    with fails_unless(mended, Race, "reuses freed memory"):
        torch.empty(1, device=mesh.device)


@on_simulator(2)
def test_pinned_memory_belongs_to_a_copy_until_the_host_waits(mesh):
    x, pinned = torch.ones(4, device=mesh.device), torch.empty(4, pin_memory=True)
    pinned.copy_(x, non_blocking=True)
    assert pinned.isnan().all()
    torch.simulated.current_stream().record_event().synchronize()
    assert pinned.tolist() == [1] * 4
    x.copy_(pinned, non_blocking=True)
    pinned.zero_()
    with pytest.raises(Race, match="wrote to pinned memory"):
        torch.simulated.synchronize()


@on_simulator(2)
def test_the_counters(mesh):
    x, host = torch.ones(4, device=mesh.device), torch.ones(4)
    with counting() as quiet:
        (x * 2).view(2, 2).t().exp()
        x.copy_(host.pin_memory(), non_blocking=True)
        torch._foreach_mul_([x, x.clone()], 2)
    assert quiet.kernels == ["mul", "exp", "copy_", "_foreach_mul_"] and quiet.copies == [("in", 16, False)]
    assert not quiet.syncs
    with counting() as waiting:
        x[0].item(), x.nonzero(), x.copy_(host, non_blocking=True), x[torch.tensor([0])], x.cpu()
    assert len(waiting.syncs) == 5 and [copy.blocking for copy in waiting.copies] == [True] * 3


@on_simulator(2)
def test_the_process_group_has_nccls_rules(mesh):
    group, x = process_group((0, 1), mesh.device), torch.ones(4, 2, device=mesh.device)
    assert dist.get_backend_config(group).endswith(simulator.BACKEND)
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(x.t(), group=group)
    with pytest.raises(TypeError, match="int16"):
        dist.all_reduce(x.short(), group=group)
    with pytest.raises(RuntimeError, match="one device"):
        dist.all_gather([x.cpu(), x.cpu()], x, group=group)
    with pytest.raises(RuntimeError, match="would hang"):
        dist.all_reduce(x[: 1 + mesh.rank], group=group)
    work = dist.all_reduce(x, group=group, async_op=True)
    with pytest.raises(Race, match="without waiting for all_reduce"):
        x.sum()
    work.wait()
    assert x.sum().item() == 16


@on_simulator(2)
def test_a_communicator_starts_at_its_first_use(mesh):
    with counting() as counts:
        group = dist.new_group(backend=simulator.BACKEND)
        assert not counts.communicators
        for size in (4, 5):
            x = torch.ones(size, device=mesh.device)
            dist.all_gather([x.clone(), x.clone()], x, group)
    assert counts.communicators == [group] and [each.aligned for each in counts.collectives] == [True, False]


@on_simulator(2)
def test_another_thread_may_wait_for_a_copy_from_inference_mode(mesh):
    with torch.inference_mode():
        pinned = torch.empty(3, pin_memory=True).copy_(torch.ones(3, device=mesh.device), non_blocking=True)
        event = torch.simulated.current_stream().record_event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(event.synchronize).result()
    assert pinned.tolist() == [1, 1, 1]
