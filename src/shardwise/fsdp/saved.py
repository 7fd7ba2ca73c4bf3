"""Keeping gathered parameters out of what autograd saves for backward.

Autograd gets a note of where in the parameter a saved tensor lies, and the data is looked up again when backward
asks for it. Nothing is freed by force, so a view that the module keeps or returns stays valid.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_private
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import check_unchanged, version_of

Fetch = Callable[[int], Tensor]  # a gathered parameter, by its index

# Fetch, index, dtype and shard. By storage and not by address, which is 0 for every meta tensor.
_replaceable: dict[torch.UntypedStorage, tuple[Fetch, int, torch.dtype, Tensor]] = {}


@contextlib.contextmanager
def by_reference(gathered: Sequence[Tensor], shards: Sequence[Tensor], fetch: Fetch) -> Iterator[None]:
    entries = {
        tensor.untyped_storage(): (fetch, index, tensor.dtype, shard)
        for index, (tensor, shard) in enumerate(zip(gathered, shards))
        if tensor.numel() and tensor.untyped_storage() not in _replaceable
    }
    _replaceable.update(entries)
    # Hooks that are in force stay so. They are an outer unit's, or a checkpoint's, which saves nothing at all.
    is_free = torch_private.saved_tensor_hooks_allowed() and torch_private.saved_tensor_hooks(True) is None
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if is_free else contextlib.nullcontext():
            yield
    finally:
        for storage in entries:
            del _replaceable[storage]


def _pack(tensor: Tensor) -> tuple[Tensor, int, Any]:
    """The tensor whose version matters, that version, and where to find the data if it is not in that tensor."""
    try:
        entry = None if isinstance(tensor, DTensor) else _replaceable.get(tensor.untyped_storage())
    except RuntimeError:  # sparse tensors and wrappers have no storage
        entry = None
    if entry is None or tensor.dtype is not entry[2] or tensor.is_conj() or tensor.is_neg():
        return tensor.detach(), version_of(tensor), None
    fetch, index, _, shard = entry
    return shard, version_of(shard), (fetch, index, tensor.shape, tensor.stride(), tensor.storage_offset())


def _unpack(packed: tuple[Tensor, int, Any]) -> Tensor:
    tensor, version, place = packed
    check_unchanged(tensor, version, "parameter shard" if place else "tensor")
    if place is None:
        return tensor
    fetch, index, *geometry = place
    return fetch(index).as_strided(*geometry)
