"""Which transport serves a set of ranks."""

import torch
import torch.distributed as dist

from shardwise.comm import process_groups, world
from shardwise.comm.transport.backend import AcceleratorTransport, BackendTransport
from shardwise.comm.transport.interface import Transport
from shardwise.comm.transport.staged import StagedTransport

HOST = torch.device("cpu")

_transports: dict[tuple[tuple[int, ...], torch.device], Transport] = world.cache()


def transport_for(ranks: tuple[int, ...], device: torch.device) -> Transport:
    """The transport among `ranks`, in ascending order. The first call may wait for the other members."""
    device = HOST if device.type == "cpu" else device
    if (ranks, device) not in _transports:
        _transports[ranks, device] = _connect(ranks, device)
    return _transports[ranks, device]


def _connect(ranks: tuple[int, ...], device: torch.device) -> Transport:
    here = world.join(device)
    if device == HOST:
        store = dist.PrefixStore(f"gloo/{ranks}", here.store)
        group = dist.ProcessGroupGloo(store, ranks.index(here.rank), len(ranks))
        return BackendTransport(ranks, here.rank, group, HOST)
    if world.backend_for(device) is None:
        return StagedTransport(transport_for(ranks, HOST))
    return AcceleratorTransport(ranks, here.rank, process_groups.process_group(ranks, device), device)
