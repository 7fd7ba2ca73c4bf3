"""What a trace says about each collective."""

import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ColwiseParallel, Replicate, RowwiseParallel, Shard
from shardwise.base.trace import Collective, Trace
from tests.ranks import on_ranks


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def placed(mesh, *placements):
    return shardwise.distribute_tensor(torch.randn(6, 4), mesh, placements, src_data_rank=None)


def blocks():
    def block():
        return nn.ModuleDict({"up": nn.Linear(4, 6, bias=False), "down": nn.Linear(6, 4, bias=False)})

    return nn.Sequential(*(nn.Sequential(*block().values()) for _ in range(2)))


@on_ranks(2, 2)
def test_axis_line_and_who_asked(mesh):
    x = placed(mesh, Shard(0), Shard(1))
    with shardwise.trace() as trace:
        _, first = x.redistribute(mesh, [Replicate(), Shard(1)]), here()
        _, second = x.sum(1).exp(), here()
        _, third = x.sum().item(), here()
        _, fourth = placed(mesh["tp"], Shard(0)).full_tensor(), here()
    assert [(c.kind, c.axes, c.cause, c.asked, c.line, c.backward) for c in trace.collectives] == [
        ("all_gather", ("dp",), "redistribute", True, first, False),
        ("all_reduce", ("tp",), "exp", False, second, False),
        ("all_reduce", ("dp", "tp"), "item", True, third, False),
        ("all_gather", ("tp",), "full_tensor", True, fourth, False),
    ]
    assert all(c.seconds > 0 for c in trace.collectives) and not trace.hints()
    assert trace.bytes_by_axis == {"dp": 24, "tp": 12 + 48, "dp+tp": 6}
    header, row, *_ = (line.split() for line in str(trace).splitlines())
    assert header == ["#", "kind", "axis", "bytes", "time", "pass", "asked", "cause", "module", "line"]
    del row[5]  # the time
    assert " ".join(row) == f"0 all_gather dp 24 B ms forward yes redistribute - test_sites.py:{first.split(':')[-1]}"
    assert str(pickle.loads(pickle.dumps(trace))) == str(trace)


@on_ranks(2, 2)
def test_backward_points_at_the_forward(mesh):
    styles = {"*.0": ColwiseParallel(), "*.1": RowwiseParallel()}
    model = shardwise.parallelize_module(blocks(), mesh["tp"], styles)
    with shardwise.trace() as trace:
        output, line = model(torch.randn(3, 4, requires_grad=True)), here()
        output.sum().backward()
    assert [(c.module, c.backward) for c in trace.collectives] == [
        ("0.1", False),
        ("1.1", False),
        ("1.0", True),
        ("0.0", True),
    ]
    assert {(c.kind, c.axes, c.line) for c in trace.collectives} == {("all_reduce", ("tp",), line)}


@on_ranks(2, 2)
def test_a_recomputed_block_keeps_its_name(mesh):
    class Model(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=True)

    model = shardwise.parallelize_module(
        Model(blocks()[0]), mesh["tp"], {"0.0": ColwiseParallel(), "0.1": RowwiseParallel()}
    )
    with shardwise.trace() as trace:
        model(torch.randn(3, 4, requires_grad=True)).sum().backward()
    assert [(c.module, c.backward) for c in trace.collectives] == [("0.1", False), ("0.1", True), ("0.0", True)]


@on_ranks(2, 2)
def test_fsdp(mesh):
    model = blocks()
    for block in (*model, model):
        shardwise.fully_shard(block, mesh=mesh["dp"])
    with shardwise.trace() as trace:
        output, line = model(torch.randn(3, 4)), here()
        output.sum().backward()
    assert [(c.kind, c.module, c.backward) for c in trace.collectives] == [
        ("all_gather", "0", False),
        ("all_gather", "1", False),
        ("all_gather", "1", True),
        ("reduce_scatter", "1", True),
        ("all_gather", "0", True),
        ("reduce_scatter", "0", True),
    ]
    assert {(c.axes, c.cause, c.line) for c in trace.collectives} == {(("dp",), "FSDP", line)} and not trace.hints()


@on_ranks(2, 2)
def test_background_work_has_the_site_that_started_it(mesh):
    x = placed(mesh, Replicate(), Shard(0))
    with shardwise.trace() as trace:
        y, line = x.redistribute(mesh, [Replicate(), Replicate()], async_op=True), here()
        y.to_local()
    assert [(c.axes, c.cause, c.line) for c in trace.collectives] == [(("tp",), "redistribute", line)]


@pytest.mark.filterwarnings("ignore")
@on_ranks(2, 2)
def test_a_gather_fallback_is_pointed_out(mesh):
    @torch.library.custom_op("test_sites::ruleless", mutates_args=())
    def ruleless(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    x = placed(mesh, Replicate(), Shard(0))
    with shardwise.trace() as trace:
        torch.ops.test_sites.ruleless(x)
        x.sum(0).exp()
    assert [c.fallback for c in trace.collectives] == [True, False]
    (hint,) = trace.hints()
    assert "ruleless" in hint and "48 B" in hint and hint in str(trace)


@on_ranks(2, 2)
def test_only_gathers_of_one_unchanged_tensor_count_as_repeated(mesh):
    x = placed(mesh, Replicate(), Shard(0))
    with shardwise.trace() as trace:
        for _ in range(3):
            (x + 1).full_tensor()  # new tensors, likely at one address
        x.full_tensor()
        x.data.add_(1)
        x.full_tensor()
        x[:, :2].full_tensor(), x[:, 2:].full_tensor()
        assert not trace.hints()
        x.redistribute(mesh, [Replicate(), Replicate()])
        x.tolist()
    (hint,) = trace.hints()
    assert "gathered 3 times" in hint and "save 96 B" in hint


@on_ranks(2, 2)
def test_the_profiler_names_collectives(mesh):
    x = placed(mesh, Replicate(), Shard(0))
    with torch.profiler.profile() as profile:
        x.full_tensor(), x.sum().item()
    names = [event.name for event in profile.events() if event.name.startswith("shardwise::")]
    assert names == ["shardwise::all_gather", "shardwise::all_reduce"]


def test_a_long_table_is_cut_and_names_stay_text():
    trace = Trace([Collective("all_reduce", 1000, (0, 1), module="a\x1b[2J\nb")] * 300)
    assert "100 more" in str(trace) and "300.0 kB" in str(trace) and "\x1b" not in str(trace)
    assert len(trace.table().splitlines()) == 302
    assert str(Trace()) == "No collectives."
