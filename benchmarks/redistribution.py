"""Bytes and time of every redistribution on a (2, 2) mesh, beside PyTorch's DTensor in the same processes.

python -m benchmarks.redistribution [--all] [--side 512]
"""

import argparse
import itertools
import logging
import math
import os
import statistics
import time
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import tensor as peer
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from benchmarks.timing import print_table, race
from shardwise.comm.redistribute.moves import Move
from shardwise.layout.mesh import Mesh
from shardwise.layout.placements import to_layout

SOURCES = list(itertools.product(["R", "S0", "S1", "P"], repeat=2))
TARGETS = list(itertools.product(["R", "S0", "S1"], repeat=2))
PAIRS = [(source, target) for source in SOURCES for target in TARGETS if source != target]


def placements(library, names):
    spelled = {"R": library.Replicate(), "S0": library.Shard(0), "S1": library.Shard(1), "P": library.Partial()}
    return [spelled[name] for name in names]


class PeerBytes(TorchDispatchMode):
    """What PyTorch's collectives bring to this rank, counted as `shardwise.trace` counts."""

    def __init__(self):
        super().__init__()
        self.bytes_received = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.name().removeprefix("_c10d_functional::")
        if name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
            self.bytes_received += abs(result.nbytes - args[0].nbytes)
        elif name == "all_reduce":
            count = dist.distributed_c10d._resolve_process_group(args[2]).size()
            self.bytes_received += 2 * (count - 1) * result.nbytes // count
        elif op.namespace in ("_c10d_functional", "c10d", "_dtensor") and not name.startswith(("wait", "_wrap")):
            raise NotImplementedError(f"The bytes of {op} are not counted.")
        return result


def prepared(library, mesh, counter, pair, side):
    """A function that redistributes, its result, and the bytes that this rank received for it."""
    before, after = (placements(library, names) for names in pair)
    shape = [side // 2 ** pair[0].count(name) for name in ("S0", "S1")]
    local = (torch.arange(math.prod(shape)) % 97).float().view(shape)
    tensor = library.DTensor.from_local(local, mesh, before, shape=torch.Size((side, side)), stride=(side, 1))
    with counter() as counted:
        result = tensor.redistribute(mesh, after).to_local()
    return lambda: tensor.redistribute(mesh, after), result, counted.bytes_received


def measure_pairs(transport, side):
    os.environ["SHARDWISE_TRANSPORT"] = transport
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # PyTorch logs each all-to-all that it replaces with an all-gather
    our_mesh, their_mesh = shardwise.init_device_mesh("cpu", (2, 2)), peer.init_device_mesh("cpu", (2, 2))
    rows = []
    for pair in PAIRS:
        ours, result, our_bytes = prepared(shardwise, our_mesh, shardwise.trace, pair, side)
        theirs, expected, their_bytes = prepared(peer, their_mesh, PeerBytes, pair, side)
        torch.testing.assert_close(result, expected)
        seconds = race({"ours": ours, "theirs": theirs}, repeats=2, rounds=3)
        rows.append((our_bytes, their_bytes, seconds["ours"], seconds["theirs"]))
    return rows


class Row(NamedTuple):
    """One pair's figures, averaged over the ranks."""

    pair: tuple
    our_bytes: float
    their_bytes: float
    our_seconds: float
    their_seconds: float

    @property
    def speed_up(self):
        return self.their_seconds / self.our_seconds

    def cells(self):
        sizes = [f"{size / 1024:.0f}" for size in (self.our_bytes, self.their_bytes)]
        times = [f"{seconds * 1e6:.0f}" for seconds in (self.our_seconds, self.their_seconds)]
        return [*map(",".join, self.pair), *sizes, *times, f"{self.speed_up:.1f}x"]


def report(transport, side, show_all):
    by_pair = zip(*shardwise.spawn(measure_pairs, 4, transport, side))
    rows = [Row(pair, *map(statistics.fmean, zip(*by_rank))) for pair, by_rank in zip(PAIRS, by_pair)]
    moving = sorted((row for row in rows if row.our_bytes or row.their_bytes), key=lambda row: row.speed_up)
    print_table(
        f"Redistributing {side} x {side} float32 on a (2, 2) mesh: Shardwise on {transport}, PyTorch on Gloo",
        ["source", "target", "our KiB received", "their KiB", "our µs", "their µs", "speed-up"],
        [row.cells() for row in (rows if show_all else moving[:4] + moving[-4:])],
    )
    print()
    for label, group in (("communicate", moving), ("only slice", [row for row in rows if row not in moving])):
        ratios = [row.speed_up for row in group]
        print(
            f"{len(group)} pairs that {label}: speed-up {statistics.geometric_mean(ratios):.1f}x (geometric mean), "
            f"from {min(ratios):.1f}x to {max(ratios):.1f}x; slower in {sum(ratio < 1 for ratio in ratios)}."
        )
    share = sum(row.our_bytes for row in rows) / sum(row.their_bytes for row in rows)
    print(
        f"Bytes: {share:.0%} of PyTorch's in all; fewer in {sum(row.our_bytes < row.their_bytes for row in rows)} "
        f"pairs, more in {sum(row.our_bytes > row.their_bytes for row in rows)}."
    )


def planning_seconds(pair, mesh):
    times, cpu = [], torch.device("cpu")
    for size in range(8190, 8195):  # new shapes, so that no plan is cached
        source, target = (to_layout(placements(shardwise, names), mesh, (size, size)) for names in pair)
        start = time.perf_counter()
        Move(source, target, 1, cpu, cpu).prepare()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(side=512, show_all=False):
    for transport in ("shm", "gloo"):
        report(transport, side, show_all)
    pairs = [(("S0", "S1"), ("S1", "S0")), (("S0", "S0"), ("S1", "S1")), (("P", "S0"), ("R", "S1"))]
    meshes = [Mesh((10, 10)), Mesh((32, 32))]
    print_table(
        "Planning one rank's part, in ms",
        ["source", "target", "100 ranks", "1,024 ranks"],
        [[*map(",".join, pair), *[f"{planning_seconds(pair, mesh) * 1e3:.1f}" for mesh in meshes]] for pair in pairs],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="list every pair, not only the four worst and best")
    parser.add_argument("--side", type=int, default=512, help="of the square float32 tensor, a multiple of 4")
    options = parser.parse_args()
    if options.side < 4 or options.side % 4:
        parser.error("--side must be a positive multiple of 4")
    main(options.side, options.all)
