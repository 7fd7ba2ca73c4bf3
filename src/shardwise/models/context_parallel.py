"""Context parallelism: shards the sequence where it enters the model, and where it enters a block whole."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from shardwise.base.arguments import Args
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.placements import Shard
from shardwise.layout.sharding import zigzag
from shardwise.models import entry, inputs
from shardwise.parallel import write_back
from shardwise.parallel.activations import arranged, distributed, in_order_of, on_mesh
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, history, layout_of, relayout, spec_of, wrap

# Masks, positions and labels stay whole, and each rank slices them. Images and sound have no sequence yet.
_NO_SEQUENCE = (*inputs.COMPANIONS, "pixel", "pixels", "features", "grid")


def shard_sequence(blocks: Iterable[nn.Module], mesh: DeviceMesh, sequence_dim: int) -> entry.InputStep:
    """Hooks the blocks, and returns what the model's entry must do to its inputs."""
    where = mesh, mesh.axis("cp"), sequence_dim
    for block in blocks:
        block.register_forward_pre_hook(functools.partial(_shard_hidden_states, *where))
        write_back.install(block)
    return functools.partial(_shard_input, *where)


def _shard_input(mesh: DeviceMesh, axis: int, dim: int, name: str, x: Tensor) -> Tensor:
    is_sequence = x.ndim == (3 if x.is_floating_point() else 2) and not inputs.has_word(name, _NO_SEQUENCE)
    return _sharded(x, mesh, axis, dim) if is_sequence else x


def _shard_hidden_states(mesh: DeviceMesh, axis: int, dim: int, block: nn.Module, args: Args) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].ndim == 3 and args[0].is_floating_point():
        return write_back.in_place_of(block, args[0], _sharded(args[0], mesh, axis, dim)), *args[1:]
    return None


def _sharded(x: Tensor, mesh: DeviceMesh, axis: int, dim: int) -> Tensor:
    """Generation adds one token at a time, which leaves nothing to shard."""
    if entry.is_generating() or x.shape[dim] < 2:
        return x
    whole = on_mesh(x if isinstance(x, DTensor) else distributed(x.to(mesh.device), mesh), mesh)
    layout = layout_of(whole)
    if axis in layout.sharded_axes:
        return x
    if layout.shardings[dim]:
        return arranged(whole, mesh["cp"], Shard(dim))
    shard = relayout(whole, layout.without_pending().with_sharding(dim, zigzag(x.shape[dim], mesh.size(axis), axis)))
    # A slice would keep the whole sequence alive.
    return in_order_of(whole, history.copied(wrap(held_by(shard).clone(), spec_of(shard)), shard))
