"""Laying out an activation along `axis_mesh`, a 1-D mesh such as `mesh["tp"]`.

The activation may live on a larger mesh, with its batch sharded over other axes. Those axes are left as they are.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import transforms
from shardwise.base.modes import strict
from shardwise.base.scope import Scope, scoped
from shardwise.comm.mesh.device_mesh import DeviceMesh, MeshKey
from shardwise.comm.redistribute.moves import Move, between
from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes, Mesh
from shardwise.layout.placements import Partial, Placement, Replicate, Shard, normalize
from shardwise.layout.sharding import DimSharding, Factor
from shardwise.tensor.compile.nodes import one_move
from shardwise.tensor.core.meshes import common_mesh, layout_on
from shardwise.tensor.core.spec import Spec, in_order, make_spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import (
    as_replicated,
    history,
    local_of,
    moved,
    relayout,
    remembered,
    remembered_move,
    spec_of,
    view_of,
    wrap,
)
from shardwise.tensor.ops.products import StartedSum

REPLICATE = Replicate()

_along_axis = scoped(lambda x, axis_mesh, *_, **__: Scope(mesh=axis_mesh))


@one_move
def distributed(x: Tensor, axis_mesh: DeviceMesh, placement: Placement = REPLICATE) -> DTensor:
    """A plain `x` is this rank's shard under `placement`."""
    if isinstance(x, DTensor):
        return x
    if placement == REPLICATE:
        return as_replicated(x if x.is_meta else x.to(axis_mesh.device), _scalar_on(axis_mesh.key))
    return DTensor.from_local(x, axis_mesh, [placement])


@one_move
@_along_axis
def arranged(x: DTensor, axis_mesh: DeviceMesh, placement: Placement, *, reduced: bool = False) -> DTensor:
    """`x` with `placement` along `axis_mesh`. If the right dim is sharded already, it keeps that sharding.

    `reduced` says that the ranks will do different work with a gathered `x`, so that its backward is a reduce-scatter.
    """
    target, move = _resolve(spec_of(x), axis_mesh.key, placement, reduced)
    if move is None:
        return x
    local = moved(x, move, local_of(x))
    # A slice would keep the whole tensor alive, and a write to it would reach one replica only.
    return in_order_of(x, history.copied(wrap(local.clone() if move.aliases else local, target), x))


@one_move
@_along_axis
def for_split_work(x: Tensor, axis_mesh: DeviceMesh) -> Tensor:
    """`x` whole and reduced along `axis_mesh`, read-only. Q, K and V share one gather, and one sum in backward."""
    tracked = transforms.tracks(x)
    if not isinstance(x, DTensor):
        if not tracked or x.is_leaf:
            return distributed(x, axis_mesh)
        return remembered(x, axis_mesh.key, lambda: for_split_work(distributed(x, axis_mesh), axis_mesh))
    target, move = _resolve(spec_of(x), axis_mesh.key, REPLICATE, tracked)
    if move is None:
        return x
    if tracked or isinstance(x, nn.Parameter):
        with strict(False):  # the style asks for this move
            return relayout(on_mesh(x, target.mesh), target.layout)  # which remembers a result that has a graph
    local = local_of(x)
    # The storage changes with `base.data = y` if `x` is a view that has the very local tensor of `base`.
    key = target, local.untyped_storage(), torch.is_inference_mode_enabled()
    return remembered_move(x, key, lambda: history.copied(wrap(moved(x, move, local.detach()), target), x))


@one_move
@_along_axis
def handed_out(x: Tensor, axis_mesh: DeviceMesh, placement: Placement, use_local: bool | None) -> Tensor:
    """`arranged`, and then local if `use_local`. With None, only if replicated: that is what plain tensors mean."""
    x = distributed(x, axis_mesh)
    target, move = _resolve(spec_of(x), axis_mesh.key, placement, False)
    if not (use_local or (use_local is None and target.layout.is_replicated)):
        return arranged(x, axis_mesh, placement)
    if move is None or move.aliases or target.layout.reduced:
        local = arranged(x, axis_mesh, placement).to_local()
    else:
        local = in_order_of(x, moved(x, move, local_of(x)))
    return history.leaving(local, x, target.mesh) if target.layout.is_replicated else local


def with_started_sum(x: DTensor, axis_mesh: DeviceMesh, started: StartedSum) -> DTensor:
    """`x` replicated along `axis_mesh`, if `started` is the sum that this takes. Otherwise `x` itself."""
    target, move = _resolve(spec_of(x), axis_mesh.key, REPLICATE, False)
    steps = [(step.kind, step.group(axis_mesh.rank)) for step in move.redistribution.steps] if move else []
    if move is None or steps != [("all_reduce", started.ranks)] or not started.is_of(x):
        return x
    return history.copied(wrap(move.given(local_of(x), started.wait()), target), x)


def in_order_of(x: DTensor, copy: Any) -> Any:
    """A moved `copy` of `x`, transposed in memory as `x` is. The model did not ask for the move."""
    ordered = in_order(copy, spec_of(x).order)
    # Ranks may hold an equal input in different orders.
    return history.give(ordered, history.of(copy)) if ordered is not copy and type(copy) is DTensor else ordered


def on_mesh(x: DTensor, mesh: DeviceMesh) -> DTensor:
    """The same tensor, seen from a mesh that contains its own."""
    spec = spec_of(x)
    return x if spec.mesh is mesh else view_of(x, local_of(x), lifted(spec, mesh))


def lifted(spec: Spec, mesh: DeviceMesh) -> Spec:
    return spec.replace(mesh=mesh, layout=layout_on(spec, mesh) or spec.layout)


def meeting(spec: Spec, part: DeviceMesh) -> tuple[Spec, Axes]:
    """`spec` on a mesh that contains `part` too, and the axes of that mesh which `part` spans."""
    sharded_by_all = Layout(part.grid, (0,), (shardings.chunked(0, part.grid, tuple(range(part.ndim))),))
    probe = make_spec(part, sharded_by_all, None, spec.dtype, spec.device)
    mesh = common_mesh([spec, probe], "a parallel style")
    return lifted(spec, mesh), lifted(probe, mesh).layout.sharded_axes


@functools.lru_cache(64)
def _scalar_on(key: MeshKey) -> Spec:
    mesh = key.mesh
    return make_spec(mesh, Layout.replicated(mesh.grid, ()), None, torch.float32, mesh.device)


@functools.lru_cache(4096)
def _resolve(spec: Spec, key: MeshKey, placement: Placement, reduced: bool) -> tuple[Spec, Move | None]:
    axis_mesh = key.mesh
    spec, axes = meeting(spec, axis_mesh)
    (placement,) = normalize([placement], axis_mesh.grid, spec.shape)
    layout = _placed(spec.layout, axes, placement, reduced)
    return spec.with_layout(layout), between(spec.layout, layout, axis_mesh.rank, spec.device, spec.device)


def _placed(layout: Layout, axes: Axes, placement: Placement, reduced: bool) -> Layout:
    if isinstance(placement, Shard) and set(axes) <= set(shardings.axes_of(layout.shardings[placement.dim])):
        return layout
    whole = Layout(
        layout.mesh,
        layout.shape,
        tuple(_without(sharding, axes, layout.mesh) for sharding in layout.shardings),
        tuple(entry for entry in layout.partial if entry[0] not in axes),
        tuple(axis for axis in layout.reduced if axis not in axes),
    )
    if isinstance(placement, Shard):
        dim = placement.dim
        return whole.with_sharding(
            dim, shardings.subdivided(whole.shardings[dim], layout.shape[dim], layout.mesh, axes)
        )
    if isinstance(placement, Partial):
        return whole._replace(partial=tuple(sorted([*whole.partial, *((axis, placement.reduce_op) for axis in axes)])))
    return whole._replace(reduced=tuple(sorted(whole.reduced + axes))) if reduced else whole


def _without(sharding: DimSharding, axes: Axes, mesh: Mesh) -> DimSharding:
    """The sharding after a gather along `axes`."""
    if set(axes).isdisjoint(shardings.axes_of(sharding)):
        return sharding

    def gathered(factor: Factor) -> Factor:
        kept = tuple(axis for axis in factor.axes if axis not in axes)
        if not kept:
            return Factor(factor.size)
        shards: dict[int, set[runs.Run]] = defaultdict(set)
        for coordinate in filter(None, map(mesh.coordinate, mesh.ranks)):
            shards[mesh.index(coordinate, kept)].update(factor.shard(mesh, coordinate))
        return Factor(factor.size, kept, tuple(runs.coalesce(sorted(shards[index])) for index in sorted(shards)))

    return shardings.join(((gathered(factor),), factor.size) for factor in sharding)
