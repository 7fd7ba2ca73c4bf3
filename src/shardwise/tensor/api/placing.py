"""Laying out whole tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base import checks, formats, shardable, torch_private, transforms
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.base.scope import Scope, scoped
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.comm.redistribute.moves import between
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Mesh
from shardwise.layout.placements import Placement, to_layout
from shardwise.tensor.core import history
from shardwise.tensor.core.aliasing import wrap_exposed
from shardwise.tensor.core.meshes import given_or_current
from shardwise.tensor.core.reading import shard_of_plain
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor, wrap


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """A copy of a whole tensor, laid out over the mesh. The result is a leaf, and requires a gradient if `tensor` does.

    The data is that of the rank at position `src_data_rank` along every mesh dim; the other ranks'
    tensors only lend their shape. With None, each rank slices its own tensor, and nothing is sent.
    """
    mesh = given_or_current(device_mesh)
    if not isinstance(tensor, Tensor):
        raise ShardwiseTypeError(f"distribute_tensor takes a tensor, and got a {type(tensor).__name__}.")
    shardable.check_tensor("The argument of distribute_tensor", tensor)
    formats.refuse_wrapper("distribute_tensor", tensor)
    layout = to_layout(placements, mesh.grid, tensor.shape)
    if isinstance(tensor, DTensor):
        if tensor.device_mesh == mesh and tensor._layout == layout:
            return tensor
        raise ShardwiseValueError(
            f"This tensor is already distributed, as {tensor.placements} on {tensor.device_mesh}. "
            f"Call its redistribute(mesh, {list(placements or ())}) instead."
        )
    if not tensor.is_leaf:
        raise ShardwiseRuntimeError(
            f"distribute_tensor makes a leaf, so no gradient would reach the {type(tensor.grad_fn).__name__} behind "
            "this tensor. Pass tensor.detach(), or keep the graph: DTensor.from_local(tensor, mesh).redistribute(...)."
        )
    if transforms.is_active() and transforms.follows(tensor):
        raise transforms.refusal(
            "distribute_tensor, which makes a new leaf", "Use DTensor.from_local(tensor, mesh).redistribute(...)."
        )
    placed = place(tensor, mesh, layout, src_data_rank)
    if src_data_rank is None:
        history.with_own_shard(placed)
    return placed.requires_grad_(tensor.requires_grad)


@scoped(lambda tensor, mesh, *_, **__: Scope(mesh=mesh))
def place(tensor: Tensor, mesh: DeviceMesh, layout: Layout, src_data_rank: int | None = 0) -> DTensor:
    """`distribute_tensor` for any layout, without the gradient."""
    check_source(src_data_rank, mesh)
    local, source = shard_of_plain(tensor.detach(), mesh), Layout.replicated(mesh.grid, tensor.shape)
    device = local.device if local.is_meta else mesh.device
    is_sent = src_data_rank is not None and not local.is_meta
    if is_sent:
        sender = mesh.grid.rank_at((src_data_rank or 0,) * mesh.ndim)
        source = Layout.replicated(Mesh((1,), (sender,)), tensor.shape)
        local = local if mesh.rank == sender else local.new_empty(0)
    move = between(source, layout, mesh.rank, local.device, device)
    local = move(local) if move else local
    if move is None or move.aliases or torch_private.is_alias_of(local, tensor):
        local = local.clone(memory_format=torch.contiguous_format)
    # A pending sum is an accumulator here, to whose term each rank may add by itself.
    make = wrap_exposed if layout.partial else wrap
    placed = make(local.detach(), make_spec(mesh, layout, None, local.dtype, local.device))
    return history.numbered(placed) if is_sent else placed


def check_source(src_data_rank: Any, mesh: DeviceMesh) -> None:
    if src_data_rank is not None:
        checks.expect_integer("src_data_rank", src_data_rank, "a position in the mesh, or None")
        if not 0 <= src_data_rank < min(mesh.shape):
            raise ShardwiseValueError(f"src_data_rank={src_data_rank} is no position in a mesh of shape {mesh.shape}.")
