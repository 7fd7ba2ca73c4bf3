"""Ten times the work should take no more than ten times as long."""

import functools
import itertools

import torch
from torch import nn

import shardwise
from benchmarks.timing import on_two_ranks, print_table, race
from shardwise import Replicate, Shard
from shardwise.layout.mesh import Mesh
from shardwise.layout.placements import to_layout
from shardwise.reshard.planner import plan
from shardwise.reshard.routes import route


def fsdp_step(mesh, count):
    model = shardwise.fully_shard(nn.Sequential(*(nn.Linear(32, 32) for _ in range(count // 2))), mesh=mesh)
    optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(4, 32)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def gather(mesh, mebibytes):
    x = shardwise.ones(mebibytes * 256, 1024, device_mesh=mesh, placements=[Shard(0)])
    return functools.partial(x.redistribute, mesh, [Replicate()])


def planning(mesh, ranks):
    grid, sizes = Mesh((ranks // 8, 8)), itertools.count(100_000)  # a new size each time, so that nothing is cached

    def step():
        shape = (next(sizes), 100_000)
        found = plan(to_layout([Shard(0), Shard(1)], grid, shape), to_layout([Shard(1), Shard(0)], grid, shape))
        return [route(step, 1) for step in found.steps]

    return step


WORK = {
    "FSDP step, by parameters": (fsdp_step, 100),
    "all-gather, by MiB": (gather, 40),
    "planning a 2-D transpose for one rank, by ranks": (planning, 1024),
}


def measure():
    mesh = shardwise.init_device_mesh("cpu", (2,))
    return {name: race({n: make(mesh, n) for n in (size, 10 * size)}, 1, 5) for name, (make, size) in WORK.items()}


def main():
    rows = []
    for name, times in on_two_ranks(measure).items():
        small, large = times.values()
        rows.append([name, *(f"{n:,}: {t * 1e3:,.1f}" for n, t in times.items()), f"{large / small:.1f}x"])
    print_table("Scaling, in ms", ["Work", "Size", "Ten times that", "Growth"], rows)


if __name__ == "__main__":
    main()
