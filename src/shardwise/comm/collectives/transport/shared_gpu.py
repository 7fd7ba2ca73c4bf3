"""Refusing two ranks on one GPU, before NCCL does so with an error that names no way out."""

import os

import torch

from shardwise.base.text import name_ranks
from shardwise.comm.job.caller import user_line
from shardwise.comm.job.faults import CommunicationError
from shardwise.comm.job.meeting import Meeting
from shardwise.comm.job.world import World


def refuse_shared_gpu(here: World, channel: str, ranks: tuple[int, ...], device: torch.device) -> None:
    """Returns once each of `ranks` has claimed a GPU of its own. The first collective would wait for them anyway."""
    peers = here.peers
    identity = None if peers.store is None else _identity(device)
    if identity is None:
        return
    name = f"{channel} devices"
    peers.calls[name] = peers.calls.get(name, -1) + 1
    key = f"{name}/{peers.calls[name]}"
    watchdog = here.watchdog(name, ranks, f"the first collective among {name_ranks(ranks)}, at {user_line()}")
    owner = watchdog.poll(
        lambda: peers.use_store(lambda store: store.compare_set(f"{key}/{identity}", "", str(here.rank)))
    )
    if int(owner) != here.rank:
        raise CommunicationError(
            f"{name_ranks(sorted([int(owner), here.rank])).capitalize()} are on one GPU ({device} on rank "
            f"{here.rank}, which sees {torch.get_device_module(device).device_count()}), and NCCL needs one for each. "
            "Start no more ranks on a host than it has GPUs. If it has enough, make the mesh before anything else "
            "uses CUDA, or call torch.cuda.set_device(LOCAL_RANK) first. To share a GPU on purpose, set "
            "SHARDWISE_TRANSPORT=gloo, or give each rank its own NCCL_HOSTID."
        )
    watchdog.poll(Meeting(peers, key, len(ranks)).attend)


def _identity(device: torch.device) -> str | None:
    """Equal for ranks that NCCL takes to share a GPU. An index will not do, since each may see other devices."""
    module = torch.get_device_module(device)
    properties = module.get_device_properties(device) if hasattr(module, "get_device_properties") else None
    uuid = getattr(properties, "uuid", None)
    return None if uuid is None else f"{os.environ.get('NCCL_HOSTID', '')} {uuid}"
