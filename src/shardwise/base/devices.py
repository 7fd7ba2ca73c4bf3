"""Streams, by the device's own module, such as `torch.cuda`. Nothing here reads or sets the current device."""

import contextlib
from typing import Any

import torch

Stream = Any


def current_stream(device: torch.device) -> Stream:
    return torch.get_device_module(device).current_stream(device)


def new_stream(device: torch.device) -> Stream:
    """Of high priority, so that a collective's kernel starts while others fill the device."""
    return torch.get_device_module(device).Stream(device, priority=-1)


def on_stream(stream: Stream, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.get_device_module(device).stream(stream)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A small tensor of the host's on `device`. From pageable memory, the copy would wait for the stream."""
    if device.type in ("cpu", "meta"):
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)
