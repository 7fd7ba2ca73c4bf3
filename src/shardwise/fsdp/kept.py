"""Views of a gathered weight that a module keeps, as by `self.transposed = self.weight.t()` in its first forward.

On one device they follow the weight. Here they hold an earlier gather's memory, so a forward first gives that the
weight's values. Their graphs still lead to the shards.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import containers, formats, torch_private, transforms
from shardwise.fsdp.buckets import Member
from shardwise.tensor.inner import held_by, memory_id, stamp_of, writing

# By `memory_id`, which parts of one buffer share, and the parameter's id: the storages of its copies that are still
# alive, each with the parameter's stamp from when it was filled.
_copies: weakref.WeakKeyDictionary[Any, dict[int, weakref.WeakKeyDictionary[Any, Any]]] = weakref.WeakKeyDictionary()


def bring_up_to_date(modules: Sequence[nn.Module], members: Sequence[Member], gathered: Sequence[Tensor]) -> None:
    """Before a forward. The modules are searched only if a copy has outlived a write to its shard."""
    stale: dict[Any, tuple[Tensor, Any, tuple[Any, ...]]] = {}
    for member, whole in zip(members, gathered):
        if member.extension is None and not torch_private.is_alias_of(whole, held_by(member.parameter)):
            copies = _copies_of(member.parameter)
            stamp = copies[whole.untyped_storage()] = stamp_of(member.parameter)
            if len(copies) > 1:
                stale |= {storage: (whole, copies, stamp) for storage, then in copies.items() if then != stamp}
    for view, storage in _kept_by(modules) if stale else ():
        if storage in stale:
            whole, copies, stamp = stale.pop(storage)
            _fill(view, whole, is_counted=copies[storage][1] != stamp[1])
            copies[storage] = stamp


def _copies_of(parameter: Any) -> weakref.WeakKeyDictionary[Any, Any]:
    by_id = _copies.setdefault(memory_id(parameter), {})
    if id(parameter) not in by_id:
        by_id[id(parameter)] = weakref.WeakKeyDictionary()
    return by_id[id(parameter)]


def _kept_by(modules: Sequence[nn.Module]) -> Iterator[tuple[Tensor, Any]]:
    """With their storages. Parameters are left out, since a look at a table's substitute would gather it."""
    parts = [(vars(part), torch_private.parameters_of(part)) for module in modules for part in module.modules()]
    for tensor in containers.tensors_in([x for named, own in parts for x in named.values() if x is not own]):
        local = held_by(tensor)
        lacks_memory = nn.parameter.is_lazy(local) or formats.is_wrapper(local) or transforms.is_wrapped(local)
        if not lacks_memory and local.layout is torch.strided:
            yield tensor, local.untyped_storage()


def _fill(view: Tensor, whole: Tensor, is_counted: bool) -> None:
    """`is_counted`: whether the shard has a new version. Backward must then refuse the old values that it saved."""
    with torch.inference_mode(False), writing(view) as local:
        if local.dtype == whole.dtype and local.untyped_storage().nbytes() == whole.untyped_storage().nbytes():
            target = local if is_counted else local.data
            target.as_strided(whole.shape, whole.stride(), whole.storage_offset()).copy_(whole)


def forget(parameter: Any) -> None:
    """After a forward's assignment to its `.data`, which the earlier views do not follow on one device either."""
    _copies_of(parameter).clear()
