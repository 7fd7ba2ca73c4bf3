"""A compiled tensor-parallel MLP, forward and backward, with the default backend."""

import torch
import torch.distributed.tensor.parallel as peer
from torch import nn
from torch.distributed import device_mesh

import shardwise
from benchmarks.timing import on_two_ranks, print_table, race

WIDTHS = {64: 30, 512: 5}  # and repeats
BLOCKS = 4


def contender(styles, meshes, width, compiled):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(BLOCKS))
    )
    plan = {"*.0": styles.ColwiseParallel(), "*.2": styles.RowwiseParallel()}
    styles.parallelize_module(model, meshes.init_device_mesh("cpu", (2,)), plan)
    run, x = torch.compile(model, fullgraph=True, dynamic=False) if compiled else model, torch.randn(128, width)

    def step():
        model.zero_grad()
        loss = run(x).square().mean()
        loss.backward()
        return loss.item()

    return step


def measure():
    results = {}
    for width, repeats in WIDTHS.items():
        steps = {
            "eager": contender(shardwise, shardwise, width, compiled=False),
            "ours": contender(shardwise, shardwise, width, compiled=True),
            "peer": contender(peer, device_mesh, width, compiled=True),
        }
        results[width] = race(steps, repeats), [steps[name]() for name in ("ours", "peer")]
    return results


def main():
    rows = [
        [
            str(width),
            *(f"{x * 1e3:.2f}" for x in t.values()),
            f"{t['peer'] / t['ours']:.1f}x",
            "{:.6f} / {:.6f}".format(*losses),
        ]
        for width, (t, losses) in on_two_ranks(measure).items()
    ]
    header = ["Width", "Shardwise, eager", "Shardwise, compiled", "PyTorch, compiled", "Ratio", "Losses"]
    print_table(f"{BLOCKS} tensor-parallel MLPs on 128 rows, in ms", header, rows)


if __name__ == "__main__":
    main()
