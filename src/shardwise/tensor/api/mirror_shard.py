"""What `to_local` gives for a view that needed communication."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from shardwise.base import torch_private
from shardwise.base.arguments import Args, Kwargs, leaves, map_leaves
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.tensor.core import aliasing
from shardwise.tensor.core.watch import counting_writes
from shardwise.tensor.dtensor import DTensor

_as_plain = torch_private.DisableTorchFunctionSubclass


class MirrorShard(Tensor):
    """A local tensor that is part of a mirror. A write to it, or to a view of it, goes on to the mirror's base."""

    _view: DTensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        shards = leaves((args, kwargs), cls)
        with _as_plain():
            versions = list(map(aliasing.version_of, shards))
            result = func(*args, **(kwargs or {}))
            written = [x for x, version in zip(shards, versions) if aliasing.version_of(x) != version]
        for shard in written:
            _pass_on(shard._view)
        if func is Tensor.numpy or func is Tensor.__array__:
            result.flags.writeable = result.flags.owndata

        def kept(value: Tensor) -> Tensor:
            with _as_plain():
                source = next((x for x in shards if torch_private.is_alias_of(value, x)), None)
            return value if source is None or type(value) is not Tensor else following(source._view, value)

        return map_leaves(kept, result)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._as_leaf(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_leaf().__reduce_ex__(protocol)

    def _as_leaf(self) -> Tensor:
        return plain(self).detach().requires_grad_(self.requires_grad)


def following(view: DTensor, local: Tensor) -> Tensor:
    """`local`, which shares memory with the local tensor of `view`."""
    shard = counting_writes(local).as_subclass(MirrorShard)
    shard._view = view
    return shard


def plain(local: Tensor) -> Tensor:
    return local.as_subclass(Tensor) if type(local) is MirrorShard else local


def _pass_on(view: DTensor) -> None:
    if aliasing.is_outdated(view):
        raise ShardwiseRuntimeError(
            f"This is the to_local() of a view of shape {tuple(view.shape)} that needed communication, and its base "
            "was written after that call. A write to it would undo that one. Call to_local() again."
        )
    aliasing.note_write(view)
