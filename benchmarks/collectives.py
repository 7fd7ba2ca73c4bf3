"""The four collectives, through `redistribute`."""

import statistics

import torch
import torch.distributed.tensor as peer

import shardwise
from benchmarks.timing import on_two_ranks, print_table, race

SIZES = {"4 KiB": (4 << 10, 100), "1 MiB": (1 << 20, 20), "16 MiB": (16 << 20, 3)}  # of the whole tensor; repeats
COLLECTIVES = {
    "all-reduce": lambda api: (api.Partial(), api.Replicate()),
    "all-gather": lambda api: (api.Shard(0), api.Replicate()),
    "reduce-scatter": lambda api: (api.Partial(), api.Shard(0)),
    "all-to-all": lambda api: (api.Shard(0), api.Shard(1)),
}


def contender(api, placements, size):
    mesh, (source, target) = api.init_device_mesh("cpu", (2,)), placements(api)
    side = int((size // 4) ** 0.5)
    x = api.DTensor.from_local(torch.randn(side // 2 if source.is_shard() else side, side), mesh, [source])
    return lambda: x.redistribute(mesh, [target]).to_local()


def measure():
    apis = {"ours": shardwise, "peer": peer}
    return {
        label: {
            name: race({key: contender(api, placements, size) for key, api in apis.items()}, repeats)
            for name, placements in COLLECTIVES.items()
        }
        for label, (size, repeats) in SIZES.items()
    }


def main():
    rows = []
    for label, times in on_two_ranks(measure).items():
        cells = [
            f"{t['ours'] * 1e6:,.0f} / {t['peer'] * 1e6:,.0f}, {t['peer'] / t['ours']:.1f}x" for t in times.values()
        ]
        rows.append([label, *cells, f"{statistics.geometric_mean(t['peer'] / t['ours'] for t in times.values()):.1f}x"])
    print_table("Collectives, in µs: Shardwise / PyTorch", ["Size", *COLLECTIVES, "Geometric mean"], rows)


if __name__ == "__main__":
    main()
