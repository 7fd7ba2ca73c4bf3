"""Wrote the files beside it, with the source of the first release (commit a09a31c) on PYTHONPATH.

Do not run it again with a later source: the files stand for those that users have.
"""

from pathlib import Path

import torch
from torch import nn

import shardwise


def plain_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 7), nn.Linear(7, 3), nn.Linear(3, 1))


def main():
    mesh = shardwise.init_device_mesh("cpu", (2,))
    sharded, styled = plain_model(), plain_model()
    shardwise.fully_shard([sharded[1], sharded[2]], mesh=mesh)
    shardwise.fully_shard(sharded[0], mesh=mesh).set_modules_to_forward_prefetch([sharded[1]])
    shardwise.fully_shard(sharded, mesh=mesh)
    plan = {"0": shardwise.SequenceParallel(), "1": shardwise.ColwiseParallel(), "2": shardwise.RowwiseParallel()}
    shardwise.parallelize_module(styled, mesh, plan)
    torch.save((sharded, styled), Path(__file__).with_name(f"rank{mesh.get_rank()}.pt"))


if __name__ == "__main__":
    shardwise.spawn(main, 2)
