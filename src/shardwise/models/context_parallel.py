"""The `cp` step: cuts the sequence where it enters the model, and where it enters a block uncut."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from shardwise.comm.device_mesh import DeviceMesh
from shardwise.layout.placements import Shard
from shardwise.models import entry, inputs
from shardwise.models.build import Build, blocks_of
from shardwise.parallel.activations import arranged, distributed, on_mesh
from shardwise.parallel.context import zigzag
from shardwise.tensor.arguments import Args
from shardwise.tensor.dtensor import DTensor, wrap

# Masks, positions and labels stay whole, and each rank slices them. Images and sound have no sequence yet.
_NO_SEQUENCE = (*inputs.COMPANIONS, "pixel", "pixels", "features", "grid")


def step(build: Build, axis: int) -> None:
    build.replica_axes += (axis,)
    where = build.mesh, axis, 1 - build.batch_dim
    build.input_steps.append(functools.partial(_cut_input, *where))
    for block in blocks_of(build.model):
        block.register_forward_pre_hook(functools.partial(_cut_hidden_states, *where))


def _cut_input(mesh: DeviceMesh, axis: int, dim: int, name: str, x: Tensor) -> Tensor:
    is_sequence = x.ndim == (3 if x.is_floating_point() else 2) and not inputs.has_word(name, _NO_SEQUENCE)
    return _cut(x, mesh, axis, dim) if is_sequence else x


def _cut_hidden_states(mesh: DeviceMesh, axis: int, dim: int, block: nn.Module, args: Args) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].ndim == 3 and args[0].is_floating_point():
        return _cut(args[0], mesh, axis, dim), *args[1:]
    return None


def _cut(x: Tensor, mesh: DeviceMesh, axis: int, dim: int) -> Tensor:
    """Generation adds one token at a time, which leaves nothing to cut."""
    if entry.is_generating() or x.shape[dim] < 2:
        return x
    whole = on_mesh(x if isinstance(x, DTensor) else distributed(x.to(mesh.device), mesh), mesh)
    layout = whole._layout
    if axis in layout.cut_axes:
        return x
    if layout.cuts[dim]:
        return arranged(whole, mesh["cp"], Shard(dim))
    piece = whole._relayout(layout.settled().with_cut(dim, zigzag(x.shape[dim], mesh.size(axis), axis)))
    # A slice would keep the whole sequence alive.
    return wrap(piece._local.clone(), piece._spec)
