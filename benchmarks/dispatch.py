"""The time that a distributed tensor adds to small operators, over the same operators on its local tensors."""

import functools
import itertools

import torch
import torch.distributed.tensor as peer
import torch.nn.functional as F

import shardwise
from benchmarks.timing import HOST, on_two_ranks, print_table, race

SINGLE_OPS = {
    "add": lambda x, w: x + x,
    "multiply by a scalar": lambda x, w: x * 2.0,
    "silu": lambda x, w: F.silu(x),
    "add in place": lambda x, w: x.add_(1),
    "matmul": lambda x, w: x @ w,
    "sum over a dim": lambda x, w: x.sum(1),
    "view": lambda x, w: x.view(-1, 4, 4),
    "transpose": lambda x, w: x.transpose(0, 1),
    "slice": lambda x, w: x[:, :8],
}

ON_NEW_SHAPES = {"add": lambda x: x + x, "cat": lambda x: torch.cat([x, x], dim=1)}


def placers(device=HOST):
    """For each contender, a function that shards a tensor along a dim, or replicates it."""

    def of(api):
        mesh = api.init_device_mesh(device.type, (2,))
        return lambda x, dim=None: api.distribute_tensor(x, mesh, [api.Replicate() if dim is None else api.Shard(dim)])

    ours = of(shardwise)
    return {"plain": lambda x, dim=None: ours(x, dim).to_local(), "ours": ours, "peer": of(peer)}


def tiny_layers(place):
    """Ten layers on a batch of matrices that is sharded, so that nothing communicates."""
    x = place(torch.randn(4, 8, 16), 0)
    weights = [place(torch.randn(4, 16, 16) / 4, 0).requires_grad_() for _ in range(10)]
    seed = place(torch.ones(4, 8, 16), 0)

    def step():
        h = x
        for weight in weights:
            weight.grad = None
            h = torch.bmm(h, weight).relu()
        h.backward(seed)

    return step


def new_shapes(place, op, rows, count):
    operands = iter([place(torch.ones(rows, width), 0) for width in range(1, count + 1)])
    return lambda: op(next(operands))


@torch.no_grad()
def single_operators(device):
    operands = {k: (place(torch.randn(8, 16), 0), place(torch.randn(16, 16))) for k, place in placers(device).items()}
    return {
        name: race({k: functools.partial(op, *given) for k, given in operands.items()}, 1000, device=device)
        for name, op in SINGLE_OPS.items()
    }


def measure():
    places = placers()
    times = {"10 tiny layers, forward and backward": race({k: tiny_layers(p) for k, p in places.items()}, 50)}
    times |= single_operators(HOST)
    with torch.no_grad():
        for rows, (name, op) in zip(itertools.count(4, 2), ON_NEW_SHAPES.items()):
            steps = {k: new_shapes(place, op, rows, 10 * 41) for k, place in places.items()}
            times[f"{name}, on a shape seen for the first time"] = race(steps, 40)
    return times


def print_added(times):
    rows = []
    for name, t in times.items():
        ours, theirs = t["ours"] - t["plain"], t["peer"] - t["plain"]
        rows.append([name, *(f"{x * 1e6:,.1f}" for x in (t["plain"], ours, theirs)), f"{theirs / ours:.1f}x"])
    print_table("Dispatch, in µs", ["Work", "Plain", "Shardwise adds", "PyTorch adds", "Ratio"], rows)


def main():
    print_added(on_two_ranks(measure))


if __name__ == "__main__":
    main()
