"""Our meshes and placements as arguments of PyTorch's helpers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from shardwise.base import torch_private
from shardwise.comm.mesh.device_mesh import DeviceMesh, mesh_by_id
from shardwise.integrations.pytorch.helpers import shape_and_offset
from shardwise.layout.mesh import Mesh
from shardwise.layout.placements import Placement, to_layout


@torch_private.runs_while_tracing
def _process_group(mesh: int, dim: int | str | None) -> Any:
    return mesh_by_id(mesh).get_group(dim)


def with_our_mesh(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(group, DeviceMesh):
        group = _process_group(id(group), None)
    elif isinstance(group, tuple) and len(group) == 2 and isinstance(group[0], DeviceMesh):
        group = _process_group(id(group[0]), group[1])
    return original(group, *args, **kwargs)


def with_our_placements(
    original: Callable[..., Any],
    global_shape: Sequence[int],
    mesh_shape: Sequence[int],
    my_coordinate: Any,
    placements: Sequence[Any],
    skip_offset: bool = False,
    **kwargs: Any,
) -> Any:
    if not any(isinstance(placement, Placement) for placement in placements):
        return original(global_shape, mesh_shape, my_coordinate, placements, skip_offset, **kwargs)
    if callable(my_coordinate):
        my_coordinate = [my_coordinate(axis) for axis in range(len(mesh_shape))]
    layout = to_layout(placements, Mesh(mesh_shape), global_shape)
    return shape_and_offset(layout, None if my_coordinate is None else tuple(my_coordinate), skip_offset)
