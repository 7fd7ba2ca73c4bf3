"""Where Gloo listens, whether it can at all, and when it connects."""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Iterator

import torch.distributed as dist

from shardwise.comm.job import environment

# Up to here a group connects all pairs at once: that is few sockets, and a death breaks one on every member.
MOST_FULLY_CONNECTED = 16


def is_large(size: int) -> bool:
    return size > MOST_FULLY_CONNECTED


def takes_short_messages() -> bool:
    """Whether a message may be shorter than its receiver expects. Gloo's TCP, its default on Linux, allows that."""
    return sys.platform == "linux" and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") == "TCP"


@contextlib.contextmanager
def making_groups(job_size: int, lazy: bool) -> Iterator[None]:
    """For the block in which Gloo groups are made. `lazy` ones connect each pair at its first use."""
    variables = {"TORCH_GLOO_LAZY_INIT": "1"} if lazy else {}
    if interface := _interface(job_size):
        variables["GLOO_SOCKET_IFNAME"] = interface
    with environment.defaults(**variables):
        yield


def can_listen(job_size: int) -> bool:
    interface = _interface(job_size)
    return interface is None or _can_listen_on(interface)  # without one, Gloo falls back to loopback


def can_cross_hosts(job_size: int) -> bool:
    """Left to itself, Gloo listens at the address of the host's name, which on many hosts is loopback."""
    if interface := _interface(job_size):
        return _can_listen_on(interface)
    with contextlib.suppress(OSError):
        address, *_ = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4]
        return not environment.is_loopback(str(address))
    return False


def _interface(job_size: int) -> str | None:
    """The user's choice; else loopback for a job on one host; else the one that the user has given to NCCL."""
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return chosen
    if environment.is_one_host(job_size) or environment.is_loopback(os.environ.get("MASTER_ADDR", "")):
        return environment.LOOPBACK_INTERFACE
    return next(filter(_can_listen_on, _interfaces_of_nccl()), None)


def _interfaces_of_nccl() -> list[str]:
    """NCCL_SOCKET_IFNAME lists prefixes, or whole names after "=". After "^" it only excludes, which chooses none."""
    text = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not text or text.startswith("^"):
        return []
    if text.startswith("="):
        return text[1:].split(",")
    return [name for prefix in text.split(",") for _, name in socket.if_nameindex() if name.startswith(prefix)]


@functools.cache
def _can_listen_on(interfaces: str) -> bool:
    try:
        for interface in interfaces.split(","):
            dist.ProcessGroupGloo.create_device(interface=interface)
    except (RuntimeError, ValueError):
        return False
    return True
