"""torch.distributed process groups that only their members create, in any order.

`new_group` cannot do that: it names a group by how many came before it, which the members do not agree on.
"""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.job import environment, gloo_setup, world

_groups: dict[tuple[tuple[int, ...], str, str], dist.ProcessGroup] = world.cache()


def process_group(ranks: tuple[int, ...], device: torch.device, lane: str = "") -> dist.ProcessGroup:
    """A registered group of `ranks`, in that order, for tensors on `device`. Making it waits for nobody.

    Each `lane` has a group of its own.
    """
    if device.type == "meta":
        raise ShardwiseRuntimeError("A mesh on the meta device has no processes, and so no process groups.")
    here = world.join(device)
    accelerated = world.backend_for(device)
    default = dist.group.WORLD
    served = f"{device.type}:{accelerated}" if accelerated else "cpu:"
    if not lane and default is not None and ranks == tuple(range(here.size)) and served in dist.get_backend_config():
        return default
    backend = world.backends_of_group(device, here.size)
    if (ranks, backend, lane) not in _groups:
        _groups[ranks, backend, lane] = _create(here, ranks, backend, lane)
    return _groups[ranks, backend, lane]


def _create(here: world.World, ranks: tuple[int, ...], backend: str, lane: str) -> dist.ProcessGroup:
    shared = backend.removeprefix("cpu:gloo,")  # some ranks may lack Gloo
    name = "shardwise-" + hashlib.sha256(repr((ranks, shared, lane)).encode()).hexdigest()[:16]
    timeout = environment.as_duration(here.timeout)
    with _without_other_ranks(), gloo_setup.making_groups(here.size, lazy=True):
        group, _ = torch_private.new_process_group(
            len(ranks), ranks.index(here.rank), list(ranks), dist.Backend(backend), here.store, name, timeout=timeout
        )
    torch_private.process_group_registry.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


@contextlib.contextmanager
def _without_other_ranks() -> Iterator[None]:
    """Keeps NCCL from splitting the default group, which takes every rank."""
    default = dist.group.WORLD
    assert default is not None
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = bound
