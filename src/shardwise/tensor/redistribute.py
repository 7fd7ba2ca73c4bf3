"""Changing a tensor's layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.base.modes import state
from shardwise.comm.device_mesh import DeviceMesh
from shardwise.comm.moves import Move, between
from shardwise.layout.layout import Layout
from shardwise.layout.placements import Placement, normalize, to_layout
from shardwise.tensor import aliasing, audit, autograd
from shardwise.tensor.compiler import traced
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
    source = tensor._spec
    if type(mesh) is not DeviceMesh or type(placements) not in (list, tuple) or forward_dtype or backward_dtype:
        _check_arguments(mesh, placements, forward_dtype, backward_dtype)
        mesh = source.mesh if mesh is None else given_or_current(mesh)
    try:
        target, move = resolve(source, mesh, id(mesh), tuple(placements))  # type: ignore[arg-type]
    except TypeError:  # perhaps from hashing something that is no placement
        normalize(placements, mesh.grid, source.shape)
        raise
    local = autograd.local_of(tensor)
    if forward_dtype is not None:
        target = target.replace(dtype=forward_dtype)

    if async_op and move.communicates and not traced.phase.lowering:
        return _arriving(move.start(local, forward_dtype, backward_dtype), target, local)
    if not move.aliases:
        return wrap(move(local, forward_dtype, backward_dtype), target)
    if move.source == move.target and forward_dtype in (None, source.dtype) and backward_dtype in (None, source.dtype):
        tracked = local.requires_grad and torch.is_grad_enabled()
        return aliasing.view_of(tensor, local.view_as(local) if tracked else local.detach(), target)
    # A view would let a write reach one replica of the source, and would keep the whole of it alive.
    return wrap(move(local, forward_dtype, backward_dtype).clone(memory_format=torch.contiguous_format), target)


def _check_arguments(mesh: object, placements: object, forward_dtype: object, backward_dtype: object) -> None:
    if placements is None and isinstance(mesh, list | tuple):
        raise ShardwiseRuntimeError(f"redistribute takes the mesh first. Write redistribute(placements={mesh!r}).")
    if not isinstance(placements, Sequence):
        raise ShardwiseRuntimeError(f"redistribute needs a list of placements, and got {placements!r}.")
    for name, dtype in (("forward_dtype", forward_dtype), ("backward_dtype", backward_dtype)):
        if not isinstance(dtype, torch.dtype | None):
            raise ShardwiseTypeError(f"{name} must be a torch.dtype, such as torch.bfloat16, and is {dtype!r}.")


@functools.lru_cache(4096)
def resolve(source: Spec, mesh: DeviceMesh, _: int, placements: tuple[Placement, ...]) -> tuple[Spec, Move]:
    """The result's spec, and the move to it. `_` is the mesh's id: equal meshes may be slices of different roots."""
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
    if move := between(before, after, mesh.rank, source.device, device):
        return target, move
    return spec_of(mesh, layout, source.strides, source.dtype, device), Move(before, after, mesh.rank, device, device)


def _arriving(wait: Callable[[], Tensor], spec: Spec, source: Tensor) -> DTensor:
    """A tensor whose data is on its way. It has no `_local` of its own, so the first use finds `_Arrival`."""
    differentiable = spec.dtype.is_floating_point or spec.dtype.is_complex
    tensor = wrap(source if differentiable and torch.is_grad_enabled() else source.detach(), spec)
    del tensor._local
    vars(tensor)["_wait"] = wait
    return tensor


class _Arrival:
    """The class's `_local`. An instance's own hides it, so tensors that have their data pay nothing for it."""

    def __get__(self, tensor: DTensor | None, owner: type) -> Any:
        if tensor is None:
            return self
        own = vars(tensor)
        if "_wait" not in own:
            raise AttributeError("_local")
        own["_local"] = own["_wait"]()
        del own["_wait"]
        return own["_local"]


DTensor._local = _Arrival()  # type: ignore[assignment]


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
            f"{tuple(spec.shape)}. Redistribute it to a mesh that holds this rank, or read it on the others only."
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
