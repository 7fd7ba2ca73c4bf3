"""Small tensors that go from a device to the host together, while the host goes on."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import devices
from shardwise.base.memory import HOST

Kind = tuple[torch.device, torch.dtype]
Place = tuple[Kind, int, int]  # of one tensor's elements in a parcel


class Parcel:
    """It takes one kernel and one copy for each dtype."""

    def __init__(self) -> None:
        self._tensors: dict[Kind, list[Tensor]] = defaultdict(list)
        self._lengths: dict[Kind, int] = defaultdict(int)

    def add(self, tensor: Tensor) -> Place:
        kind = tensor.device, tensor.dtype
        start = self._lengths[kind]
        self._tensors[kind].append(tensor)
        self._lengths[kind] += tensor.numel()
        return kind, start, self._lengths[kind]

    def pack(self) -> None:
        for tensors in self._tensors.values():
            if len(tensors) > 1:
                tensors[:] = [torch.cat([tensor.reshape(-1) for tensor in tensors])]

    def send(self) -> Delivery:
        """Once it is packed."""
        copies, events = {}, []
        for kind, (whole,) in self._tensors.items():
            copy = torch.empty(whole.shape, dtype=whole.dtype, device=HOST, pin_memory=not whole.is_cpu)
            copies[kind] = copy.copy_(whole, non_blocking=True)
            if not whole.is_cpu:
                events.append(devices.current_stream(whole.device).record_event())
        return Delivery(copies, events)


class Delivery(NamedTuple):
    copies: dict[Kind, Tensor]
    events: list[Any]

    def has_arrived(self, may_wait: bool) -> bool:
        for event in self.events if may_wait else ():
            event.synchronize()
        return may_wait or all(event.query() for event in self.events)

    def read(self, place: Place) -> Tensor:
        kind, start, stop = place
        return self.copies[kind].view(-1)[start:stop]
