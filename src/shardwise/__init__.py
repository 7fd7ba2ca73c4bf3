"""Distributed tensors and sharded training for PyTorch, with single-device results."""

from shardwise.base.errors import ShardwiseError
from shardwise.base.modes import checked, strict
from shardwise.base.trace import trace
from shardwise.comm.device_mesh import DeviceMesh, init_device_mesh
from shardwise.launch.spawn import spawn
from shardwise.layout.placements import Partial, Placement, Replicate, Shard
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.factories import empty, full, ones, rand, randn, zeros
from shardwise.tensor.placing import distribute_module, distribute_tensor
from shardwise.tensor.transfer import transfer

__all__ = [
    "DTensor",
    "DeviceMesh",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "ShardwiseError",
    "checked",
    "distribute_module",
    "distribute_tensor",
    "empty",
    "full",
    "init_device_mesh",
    "ones",
    "rand",
    "randn",
    "spawn",
    "strict",
    "trace",
    "transfer",
    "zeros",
]
