"""Keeping a gathered tensor out of what autograd saves, so that it can be freed until backward gathers it again.

Saved-tensor hooks save only the *place* of a view in it: shape, strides and offset. Nothing is freed by force, so a
view that the model keeps or returns stays valid.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import formats, torch_private
from shardwise.tensor.core import history
from shardwise.tensor.core.aliasing import check_unchanged, version_of
from shardwise.tensor.dtensor import DTensor, held_by, wrap

# Called with the index of a gathered tensor, and the view of it that is saved. Backward calls the result for the data.
OnSave = Callable[[int, Tensor], Callable[[], Tensor]]


class _Place(NamedTuple):
    fetch: Callable[[], Tensor]
    geometry: tuple[Any, ...]


class _Rebuilt(NamedTuple):
    """A wrapper of gathered tensors, as a quantized weight is, without them."""

    build: Callable[..., Tensor]
    parts: list[Any]


class SavedByPlace:
    """A set of gathered tensors, and the hooks that save places in them."""

    def __init__(self) -> None:
        # By storage and not by address, which is 0 for every meta tensor.
        self._gathered: dict[torch.UntypedStorage, tuple[OnSave, int, torch.dtype]] = {}

    @contextlib.contextmanager
    def including(self, gathered: Sequence[Tensor], on_save: OnSave, *, chain: bool) -> Iterator[None]:
        """Inside, views of `gathered` are saved by place.

        If saved-tensor hooks are in force already, `chain` puts ours in front, and they get all other tensors.
        Without it they stay in charge: they save places only if they are this set's, from an enclosing block.
        """
        entries = {
            tensor.untyped_storage(): (on_save, index, tensor.dtype)
            for index, tensor in enumerate(gathered)
            if tensor.numel() and tensor.untyped_storage() not in self._gathered
        }
        self._gathered.update(entries)
        outer = torch_private.saved_tensor_hooks(True)
        try:
            if torch_private.saved_tensor_hooks_allowed() and (chain or outer is None):
                pack, unpack = functools.partial(self._pack, outer), functools.partial(_unpack, outer)
                with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                    yield
            else:
                yield
        finally:
            for storage in entries:
                del self._gathered[storage]

    def _pack(self, outer: Any, tensor: Tensor) -> Any:
        if type(tensor) is not Tensor and formats.is_wrapper(tensor) and any(map(self._has, formats.parts(tensor))):
            return self._pack_part(outer, tensor)
        try:
            entry = None if isinstance(tensor, DTensor) else self._gathered.get(tensor.untyped_storage())
        except RuntimeError:  # sparse tensors and wrappers have no storage
            entry = None
        if entry is None or tensor.dtype is not entry[2] or tensor.is_conj() or tensor.is_neg():
            return outer[0](tensor) if outer else (tensor.detach(), version_of(tensor))
        on_save, index, _ = entry
        return _Place(on_save(index, tensor), (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def _has(self, part: Tensor) -> bool:
        return part.layout is torch.strided and held_by(part).untyped_storage() in self._gathered

    def _pack_part(self, outer: Any, part: Any) -> Any:
        if isinstance(part, DTensor):
            spec, made = part._spec, history.of(part)
            return _Rebuilt(lambda local: history.give(wrap(local, spec), made), [self._pack(outer, part._local)])
        if not formats.is_wrapper(part):
            return self._pack(outer, part)
        form, geometry = formats.Format.of(part), (part.shape, part.stride())
        attributes = formats.attributes_of(part)
        return _Rebuilt(
            lambda *parts: formats.with_attributes(form.build(parts, *geometry), attributes),
            [self._pack_part(outer, getattr(part, name)) for name in form.names],
        )


def saving_whole(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `original` without our hooks, so that the gathered tensors that it saves stay until backward."""
    hooks = None if torch.compiler.is_dynamo_compiling() else torch_private.saved_tensor_hooks(True)
    if hooks is None or getattr(hooks[1], "func", None) is not _unpack:
        return original(*args, **kwargs)
    ours = torch.autograd.graph.saved_tensors_hooks(*hooks)
    ours.__exit__()
    try:
        return saving_whole(original, *args, **kwargs)
    finally:
        ours.__enter__()


def _unpack(outer: Any, packed: Any) -> Tensor:
    if type(packed) is _Place:
        return packed.fetch().as_strided(*packed.geometry)
    if type(packed) is _Rebuilt:
        return packed.build(*[_unpack(outer, part) for part in packed.parts])
    if outer:
        return outer[1](packed)
    check_unchanged(*packed)
    return packed[0]
