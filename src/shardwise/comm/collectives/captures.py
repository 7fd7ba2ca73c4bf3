"""What a device's graph, such as a CUDA graph, holds of the ranks' comparisons.

A replay runs no Python but the call itself. So the capture notes what each replay has to compare.
"""

from __future__ import annotations

import itertools
import threading
from typing import Any

import torch

from shardwise.base import devices
from shardwise.comm.collectives.parcel import Parcel

_numbers = itertools.count(1)


class Capture:
    """
    Attributes:
        calls: For each group's ranks and device, a digest of its collectives.
        parcel: The summaries of plain tensors. Their kernels are in the graph, so each replay fills it anew.
        witnesses: All that were made of those summaries.
        entered: Those that a collective would have had compared, by line.
    """

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.calls: dict[tuple[tuple[int, ...], torch.device], int] = {}
        self.parcel = Parcel()
        self.witnesses: list[Any] = []
        self.entered: dict[frozenset[int], list[Any]] = {}


under_way: dict[int, Any] = {}  # by thread: a `Capture`


def current(device: torch.device) -> Capture | None:
    """The capture that records this thread's work on `device`."""
    capture = under_way.get(threading.get_ident())
    return capture if capture and device.type not in ("cpu", "meta") and devices.is_capturing(device) else None


def number() -> int:
    """Of this thread's capture, or 0. A graph must not use a copy that was made before it: no replay would renew it."""
    capture = under_way.get(threading.get_ident()) if under_way else None
    return capture.number if capture else 0


def is_unknown(device: torch.device) -> bool:
    """Whether a capture is under way that C++ has begun. A copy would not run now, and nothing tells of a replay."""
    return devices.is_capturing(device) and threading.get_ident() not in under_way
