"""The job that this process is a rank of."""

import os
from typing import Any

import torch
import torch.distributed as dist

from shardwise.base import torch_private

_caches: list[dict[Any, Any]] = []


def cache() -> dict[Any, Any]:
    """A dict that is emptied when the default process group is replaced."""
    _caches.append({})
    return _caches[-1]


class World:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.store = dist.PrefixStore("shardwise", torch_private.default_store())


_world: World | None = None


def join(device: torch.device) -> World:
    global _world
    if not dist.is_initialized():
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
        else:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        _world = None
    if _world is None:
        _world = World()
    return _world


def backend_for(device: torch.device) -> str | None:
    """The torch.distributed backend for an accelerator, or None if its tensors must go through the host."""
    backend = dist.Backend.default_device_backend_map.get(device.type)
    return None if backend == "gloo" else backend
