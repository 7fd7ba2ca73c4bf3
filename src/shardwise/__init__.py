"""Distributed tensors and sharded training for PyTorch, with single-device results."""

from shardwise.base.errors import ShardwiseError
from shardwise.base.modes import checked, strict
from shardwise.base.trace import trace
from shardwise.comm.device_mesh import DeviceMesh, init_device_mesh
from shardwise.launch.spawn import spawn

__all__ = [
    "DeviceMesh",
    "ShardwiseError",
    "checked",
    "init_device_mesh",
    "spawn",
    "strict",
    "trace",
]
