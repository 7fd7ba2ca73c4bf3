"""The tensors among a module's inputs and outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from shardwise.base.arguments import rebuild
from shardwise.fsdp.stand_ins import stamp
from shardwise.tensor.dtensor import DTensor


def replace_tensors(function: Callable[[Tensor], Tensor], value: Any, seen: set[int] | None = None) -> Any:
    """Applies `function` through tuples, lists, mappings and dataclasses.

    Whatever can be changed is changed in place, since it may be a cache that its owner goes on using.
    """
    if isinstance(value, Tensor):
        return function(value)
    seen = set() if seen is None else seen
    if isinstance(value, tuple):
        items = [replace_tensors(function, item, seen) for item in value]
        return value if all(new is old for new, old in zip(items, value)) else rebuild(type(value), items)
    entries: Iterable[tuple[Any, Any]]
    put: Any
    if isinstance(value, list | MutableMapping):
        entries, put = enumerate(value) if isinstance(value, list) else value.items(), type(value).__setitem__
    elif isinstance(value, types.SimpleNamespace):
        entries, put = vars(value).items(), setattr
    elif dataclasses.is_dataclass(type(value)):
        entries, put = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)], object.__setattr__
    else:
        return value
    if id(value) not in seen:
        seen.add(id(value))
        for key, old in list(entries):
            if (new := replace_tensors(function, old, seen)) is not old:
                put(value, key, new)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    replace_tensors(note, value)
    return found


def cast(value: Any, dtype: torch.dtype) -> Any:
    return replace_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


@contextlib.contextmanager
def cast_meanwhile(value: Any, dtype: torch.dtype | None, device: torch.device | None) -> Iterator[Any]:
    """`value` with its floating-point tensors as `dtype`, and its plain tensors moved from the host to `device`.

    Afterwards it has its own tensors back, with what was written to their copies.
    """
    copies: dict[int, Tensor] = {}
    originals: dict[int, tuple[Tensor, Any]] = {}
    tracked = torch.is_grad_enabled()

    def convert(tensor: Tensor) -> Tensor:
        new_dtype = dtype if tensor.is_floating_point() and tensor.dtype is not dtype else None
        new_device = device if tensor.is_cpu and not isinstance(tensor, DTensor) else None
        if new_dtype is None and new_device is None:
            return tensor
        if id(tensor) not in copies:  # attention tells self-attention by `query is key`
            with torch.inference_mode(False), torch.set_grad_enabled(tracked):  # for a version counter
                copy = copies[id(tensor)] = tensor.to(device=new_device, dtype=new_dtype)
            originals[id(copy)] = tensor, None if copy.is_sparse else stamp(copy)
        return copies[id(tensor)]

    def restore(tensor: Tensor) -> Tensor:
        original, before = originals.get(id(tensor), (tensor, None))
        if before is not None and stamp(tensor) != before and not (tracked and original.requires_grad):
            original.copy_(tensor)
        return original

    converted = replace_tensors(convert, value)
    try:
        yield converted
    finally:
        if copies:
            replace_tensors(restore, converted)
