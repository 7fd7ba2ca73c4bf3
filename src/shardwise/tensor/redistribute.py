"""Changing a tensor's layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseValueError
from shardwise.base.modes import state
from shardwise.comm.device_mesh import DeviceMesh
from shardwise.comm.moves import Move, between
from shardwise.layout.layout import Layout
from shardwise.layout.placements import Placement, to_layout
from shardwise.tensor import aliasing, audit, autograd
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.meshes import endpoints, given_or_current
from shardwise.tensor.spec import Spec, spec_of


def redistribute(
    tensor: DTensor,
    mesh: DeviceMesh | None,
    placements: Sequence[Placement] | None,
    async_op: bool,
    forward_dtype: torch.dtype | None,
    backward_dtype: torch.dtype | None,
) -> DTensor:
    if not isinstance(placements, Sequence):
        raise ShardwiseRuntimeError(f"redistribute needs a list of placements, and got {placements!r}.")
    mesh = tensor._spec.mesh if mesh is None else given_or_current(mesh)
    target, move = _resolve(tensor._spec, mesh, id(mesh), tuple(placements))
    local = autograd.local_of(tensor)
    if move is None:
        local = local.to(forward_dtype or local.dtype)
        return aliasing.view_of(tensor, local, target.holding(local))
    local = move(local, forward_dtype, backward_dtype)
    if move.aliases:
        local = local.clone()  # or a write to the result would reach one replica of the source
    return wrap(local, target if forward_dtype is None else target.holding(local))


@functools.lru_cache(4096)
def _resolve(source: Spec, mesh: DeviceMesh, _: int, placements: tuple[Placement, ...]) -> tuple[Spec, Move | None]:
    layout = to_layout(placements, mesh.grid, source.shape)
    device = source.device if mesh.device == source.mesh.device or source.device.type == "meta" else mesh.device
    target = spec_of(mesh, layout, None, source.dtype, device)
    before, after = endpoints(source, target)
    if after.partial and (before.mesh != after.mesh or not set(after.partial) <= set(before.partial)):
        raise ShardwiseRuntimeError(
            f"Cannot redistribute from {source.placements} to {placements}: a Partial is a reduction that is still "
            "owed, and only a tensor that owes it can keep it. Use Replicate() or Shard(dim), or make the terms "
            "yourself with DTensor.from_local."
        )
    move = between(before, after, mesh.rank, source.device, device)
    return (target if move else spec_of(mesh, layout, source.strides, source.dtype, device)), move


def relayout(tensor: DTensor, layout: Layout) -> DTensor:
    """`tensor` in any `layout` on its mesh, to be read only: the result may be shared with other readers."""
    spec = tensor._spec
    if layout == spec.layout:
        return tensor
    autograd.local_of(tensor)
    moves = aliasing.route(spec.layout, layout, spec.mesh.rank, spec.device)
    if state.strict and any(move.communicates for move in moves):
        audit.refuse_move(tensor, layout)
    return wrap(aliasing.fetch(tensor, moves), spec.with_layout(layout))


def whole(tensor: DTensor) -> Tensor:
    """The global value, to be read only."""
    spec = tensor._spec
    if spec.mesh.coordinate is None:
        raise ShardwiseRuntimeError(
            f"Rank {spec.mesh.rank} is outside {spec.mesh}, so it cannot read the values of this tensor of shape "
            f"{tuple(spec.shape)}. Redistribute it to a mesh that holds this rank, or read it on that mesh's ranks only."
        )
    return autograd.local_of(relayout(tensor, Layout.replicated(spec.layout.mesh, spec.shape)))


def conform(value: Tensor, spec: Spec) -> Tensor:
    """This rank's piece of `value`, distributed or plain, in the layout and on the device of `spec`."""
    if value.shape != spec.shape:
        raise ShardwiseValueError(f"Expected a tensor of shape {tuple(spec.shape)}, and got {tuple(value.shape)}.")
    if isinstance(value, DTensor):
        local, (source, target) = autograd.local_of(value), endpoints(value._spec, spec)
    else:
        local, source, target = (
            piece_of_plain(value, spec.mesh),
            Layout.replicated(spec.layout.mesh, spec.shape),
            spec.layout,
        )
    move = between(source, target, spec.mesh.rank, local.device, spec.device)
    return move(local) if move else local


def piece_of_plain(plain: Tensor, mesh: DeviceMesh) -> Tensor:
    """A plain tensor counts as replicated: it is its own piece, except outside the mesh."""
    return plain if mesh.coordinate is not None else plain.flatten()[:0]
