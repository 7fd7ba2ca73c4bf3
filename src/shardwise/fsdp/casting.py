"""Casting a module's inputs and outputs under mixed precision, and moving the inputs to the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.base.containers import replace_tensors
from shardwise.parallel.write_back import pass_on_gradient, write
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import state_of


def cast(value: Any, dtype: torch.dtype) -> Any:
    return replace_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


@contextlib.contextmanager
def cast_meanwhile(value: Any, dtype: torch.dtype | None, device: torch.device | None) -> Iterator[Any]:
    """`value` with its floating-point tensors as `dtype`, and its plain tensors moved to `device`.

    Afterwards it has its own tensors back, with what was written to their copies.
    """
    copies: dict[int, Tensor] = {}
    originals: dict[int, tuple[Tensor, Any]] = {}
    tracked = torch.is_grad_enabled()

    def convert(tensor: Tensor) -> Tensor:
        new_dtype = dtype if tensor.is_floating_point() and tensor.dtype is not dtype else None
        new_device = None if isinstance(tensor, DTensor) or tensor.is_meta or tensor.device == device else device
        if new_dtype is None and new_device is None:
            return tensor
        if id(tensor) not in copies:  # attention tells self-attention by `query is key`
            with torch.inference_mode(False), torch.set_grad_enabled(tracked):  # for a version counter
                copy = copies[id(tensor)] = tensor.to(device=new_device, dtype=new_dtype)
            originals[id(copy)] = tensor, None if copy.is_sparse else state_of(copy)
        return copies[id(tensor)]

    def restore(tensor: Tensor) -> Tensor:
        original, before = originals.get(id(tensor), (tensor, None))
        if before is not None and state_of(tensor) != before:
            write(original, tensor)
        if original is not tensor:
            pass_on_gradient(original, tensor)
        return original

    converted = replace_tensors(convert, value)
    try:
        yield converted
    finally:
        if copies:
            replace_tensors(restore, converted)
