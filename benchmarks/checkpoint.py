"""`shardwise.save` and `load` beside `torch.distributed.checkpoint` with PyTorch's DTensor, both at their defaults."""

import pathlib
import statistics
import tempfile
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as peer
from torch.distributed.device_mesh import init_device_mesh

import shardwise
from benchmarks.timing import on_two_ranks, print_table

STATES = {"1 GB in 60 tensors": (60, (2048, 2048), 3), "10,000 tensors of 4 kB": (10_000, (32, 32), 1)}


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = on_two_ranks(_measure, pathlib.Path(folder))
    header = ["state", "action", "Shardwise (s)", "PyTorch (s)", "speed-up"]
    print_table("Checkpoints, 2 ranks; files stay in the page cache", header, rows)


def _measure(folder):
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    meshes = {shardwise: shardwise.init_device_mesh("cpu", (2,)), peer: init_device_mesh("cpu", (2,))}
    dcp.save({"warm": torch.ones(1)}, checkpoint_id=folder / "warm")
    shardwise.save({"warm": torch.ones(1)}, folder / "warm")
    rows = []
    for title, (count, shape, rounds) in STATES.items():
        values = torch.randn(count, shape[0] * shape[1] // 2)
        saves = {shardwise: shardwise.save, peer: lambda state, path: dcp.save(state, checkpoint_id=path)}
        loads = {shardwise: shardwise.load, peer: lambda state, path: dcp.load(state, checkpoint_id=path)}
        for action, calls, dim in (("save", saves, 0), ("load", loads, 0), ("load, rows to columns", loads, 1)):
            seconds = {api: [] for api in meshes}
            states = {api: _state(api, mesh, values, shape, dim) for api, mesh in meshes.items()}
            for _ in range(rounds):
                for api, state in states.items():
                    seconds[api].append(_timed(calls[api], state, folder / f"{api.__name__}-{count}"))
            for name in states[peer]:
                assert torch.equal(states[shardwise][name].to_local(), states[peer][name].to_local())
            ours, theirs = (statistics.median(seconds[api]) for api in meshes)
            rows.append([title, action, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x"])
    return rows


def _state(api, mesh, values, shape, dim):
    local = [size // 2 if axis == dim else size for axis, size in enumerate(shape)]
    placed = {"device_mesh": mesh, "placements": [api.Shard(dim)], "shape": torch.Size(shape), "stride": (shape[1], 1)}
    return {f"w{i}": api.DTensor.from_local(row.view(local).clone(), **placed) for i, row in enumerate(values)}


def _timed(function, *args):
    dist.barrier()
    start = time.perf_counter()
    function(*args)
    dist.barrier()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
