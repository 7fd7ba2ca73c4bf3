"""Whole tensors on the first rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise.base.memory import HOST, fresh_copy
from shardwise.checkpoint import objects
from shardwise.checkpoint.team import Team
from shardwise.comm.moves import between
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Mesh
from shardwise.tensor import autograd
from shardwise.tensor.dtensor import DTensor

_FIRST_RANK = Mesh((1,), (0,))


def full_state_dict(state: Any) -> dict[str, Any]:
    """The state dict of a module, an optimizer or a dict of such, as plain tensors on the first rank's host.

    Every rank calls it, and the others get an empty dict. Tied weights stay tied.
    """
    rank, copies = Team().rank, {}

    def walk(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in copies:
                whole = on_first_rank(value)
                copies[id(value)] = (
                    value,
                    fresh_copy(whole, HOST) if rank == 0 else None,
                )  # holding it keeps its id taken
            return copies[id(value)][1]
        if objects.is_stateful(value):
            return walk(objects.state_dict_of(value))
        if next(objects.leaves(value), None) is None:
            return value
        if isinstance(value, Mapping):
            return {key: walk(item) for key, item in value.items()}
        return (list if isinstance(value, list) else tuple)(map(walk, value))

    with torch.no_grad():
        gathered = walk(state)
    return gathered if rank == 0 else {}


def on_first_rank(tensor: Tensor) -> Tensor:
    """The whole value on rank 0, to be read only. What other ranks get has no meaning."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh, local = tensor.device_mesh, autograd.local_of(tensor)
    source = tensor._layout.lifted(mesh.root.grid, mesh.root_axes)
    move = between(source, Layout.replicated(_FIRST_RANK, tensor.shape), mesh.rank, local.device, local.device)
    return move(local) if move else local
