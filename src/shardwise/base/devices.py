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
