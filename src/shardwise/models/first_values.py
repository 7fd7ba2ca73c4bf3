"""Making every rank start from the same model, without sending what is equal already."""

from __future__ import annotations

import torch
from torch import nn

from shardwise.base import memory
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.scope import Scope, scoped
from shardwise.base.text import show_type
from shardwise.comm.collectives import agreement
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor

_DIGEST_BYTES = 16


@scoped(lambda model, mesh: Scope(mesh=mesh))
@torch.no_grad()
def take_first_ranks_values(model: nn.Module, mesh: DeviceMesh) -> None:
    """Ranks that loaded one checkpoint, or were seeded alike, send only a digest of each tensor."""
    named = [*model.named_parameters(), *model.named_buffers()]
    group = mesh.everyone
    outline = repr([(name, show_type(x), x.is_meta) for name, x in named])
    if differing := agreement.dissenters(outline.encode(), group):
        raise ShardwiseValueError(
            f"The model on ranks {differing} differs from that on rank {group.ranks[0]} in the names, shapes or dtypes "
            "of its tensors, or in which of them are on the meta device. Build it alike on every rank."
        )
    tensors = [x for _, x in named if not (x.is_meta or isinstance(x, DTensor)) and x.layout is torch.strided]
    digests = group.exchange(b"".join(map(memory.digest, tensors)))
    for index, tensor in enumerate(tensors):
        if len({theirs[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES] for theirs in digests}) > 1:
            value = tensor.to(mesh.device, memory_format=torch.contiguous_format, copy=True)
            group.broadcast(value, 0)
            tensor.copy_(value)
