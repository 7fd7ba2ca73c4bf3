"""The tensors that a load fills: the user's own, or new ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.checkpoint.format.manifest import whole_box
from shardwise.comm.redistribute.regions import Region
from shardwise.fsdp.sharding import resting_device
from shardwise.layout.placements import IDENTITIES
from shardwise.reshard.boxes import Box
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, layout_of, spec_of, take_over, wrap


class Target(NamedTuple):
    box: Box | None  # the elements to read; None on a rank that reads none
    local: Tensor  # where to put them
    is_live: bool  # whether the user can see `local` already
    finish: Callable[[], None]


def box_of(tensor: Tensor) -> Box | None:
    """The elements that this rank holds. None outside the tensor's mesh."""
    if not isinstance(tensor, DTensor):
        return whole_box(tensor.shape)
    coordinate = tensor.device_mesh.coordinate
    return None if coordinate is None else layout_of(tensor).runs(coordinate)


def copy_part(target: Target, whole: Tensor) -> None:
    if target.box is not None and target.local.numel():
        target.local.copy_(Region(target.box, whole.shape).read(whole))


def empty_of(spec: Spec) -> DTensor:
    return wrap(torch.empty(spec.local_shape, dtype=spec.dtype, device=spec.device), spec)


def with_memory(meta: Tensor, device: torch.device) -> Tensor:
    """A tensor like `meta` with memory: where its shard belongs if it has a mesh, else on `device`."""
    if isinstance(meta, DTensor):
        return empty_of(spec_of(meta).replace(strides=None, device=resting_device(meta)))
    return torch.empty(meta.shape, dtype=meta.dtype, device=device)


def target_of(tensor: Tensor, device: torch.device, is_live: bool = True) -> Target:
    """If the user holds `tensor`, fill and finish the target inside `with writing(tensor)`."""
    if tensor.is_meta:
        real = with_memory(tensor, device)
        inner = target_of(real, device, is_live=False)

        def finish() -> None:
            inner.finish()
            take_over(tensor, real)

        return inner._replace(finish=finish)
    if not isinstance(tensor, DTensor):
        return Target(whole_box(tensor.shape), tensor, is_live, lambda: _note_raw_write(tensor))
    layout, coordinate, local = layout_of(tensor), tensor.device_mesh.coordinate, held_by(tensor)
    # Of a pending sum, the first rank along the axis gets the value, and the others zeros.
    neutral = [IDENTITIES[op] for axis, op in layout.partial if op in IDENTITIES and coordinate and coordinate[axis]]

    def finish_distributed() -> None:
        if neutral:
            local.fill_(neutral[0])
        _note_raw_write(local)

    return Target(None if neutral else box_of(tensor), local, is_live, finish_distributed)


def _note_raw_write(local: Tensor) -> None:
    if not local.is_inference():
        torch.autograd.graph.increment_version(local)
