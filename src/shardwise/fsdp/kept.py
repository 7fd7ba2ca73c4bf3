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
from shardwise.tensor.inner import held_by, writing

# Of a shard: the id of its memory, its version and its writes. The memory itself could keep the unit alive.
_State = tuple[int, int, int]
# By unit, its earlier copies: a weak reference to the storage, the parameter's id, and its state when that was filled.
_copies: weakref.WeakKeyDictionary[Any, list[tuple[weakref.ref[Any], int, _State]]] = weakref.WeakKeyDictionary()


def bring_up_to_date(unit: Any, gathered: Sequence[Tensor]) -> None:
    """Before a forward. The modules are searched only if a copy has outlived a write to its shard."""
    alive = {storage: (key, state) for held, key, state in _copies.get(unit, ()) if (storage := held()) is not None}
    now = {
        key: (whole, (id(memory), version, writes))
        for (key, _, extension, (_, version, memory, writes)), whole in zip(unit.stamps_of_copy, gathered)
        if not extension
    }
    alive |= {whole.untyped_storage(): (key, state) for key, (whole, state) in now.items()}
    # If a shard has been given other memory, the earlier views would not follow on one device.
    stale = {x for x, (key, then) in alive.items() if key in now and then != now[key][1] and then[0] == now[key][1][0]}
    for view, storage in _kept_by(unit.modules) if stale else ():
        if storage in stale:
            key, then = alive[storage]
            whole, state = now[key]
            _fill(view, whole, is_counted=then[1] != state[1])
            alive[storage] = key, state
            stale.remove(storage)
    _copies[unit] = [(weakref.ref(storage), *entry) for storage, entry in alive.items()]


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


def forget(unit: Any, parameter: Tensor) -> None:
    """After a forward's assignment to its `.data`, which the earlier views do not follow on one device either."""
    _copies[unit] = [entry for entry in _copies.get(unit, ()) if entry[1] != id(parameter)]
