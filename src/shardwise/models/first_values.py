"""Making every rank start from the same model, and from the same later additions to it."""

from __future__ import annotations

import itertools
import operator

import torch
from torch import nn

from shardwise.base import formats, torch_private
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.memory import HOST
from shardwise.base.scope import Scope, scoped
from shardwise.base.text import show_type
from shardwise.checkpoint.state import unset
from shardwise.comm.collectives import agreement
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.fsdp.first_values import take_first
from shardwise.fsdp.module import FSDPModule
from shardwise.tensor.dtensor import DTensor


def take_first_ranks_values(model: nn.Module, mesh: DeviceMesh) -> None:
    """Ranks that loaded one checkpoint, or were seeded alike, send only a digest of each tensor."""
    take_values([*model.named_parameters(), *model.named_buffers()], mesh)


class Additions:
    """Gives the first rank's values to what a model gains later, such as a new head. FSDP's units do so for theirs."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self._model, self._mesh = model, mesh
        self._seen = _plain_parameters(self._parts())

    def catch_up(self) -> None:
        parts = self._parts()
        now = _plain_parameters(parts)
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return
        seen = set(map(id, self._seen))
        if new := [("parameter", x) for x in now if id(x) not in seen]:
            take_values([*new, *(named for part in parts for named in part.named_buffers(recurse=False))], self._mesh)
        self._seen = now

    def _parts(self) -> list[nn.Module]:
        """Found at every call of the model, and several times as quickly as by `modules()`."""
        parts = [] if isinstance(self._model, FSDPModule) else [self._model]
        known = {*parts, None}
        for part in parts:
            for child in torch_private.submodules_of(part).values():
                if child not in known and not isinstance(child, FSDPModule):
                    known.add(child)
                    parts.append(child)
        return parts


def _plain_parameters(parts: list[nn.Module]) -> list[nn.Parameter]:
    return [x for part in parts for x in torch_private.parameters_of(part).values() if type(x) is nn.Parameter]


@scoped(lambda named, mesh: Scope(mesh=mesh))
@torch.no_grad()
def take_values(named: list[tuple[str, torch.Tensor]], mesh: DeviceMesh) -> None:
    group = mesh.everyone
    named = [(name, part) for name, x in named for part in formats.parts(x)]
    outline = repr([(name, show_type(x), x.is_meta) for name, x in named])
    if differing := agreement.dissenters(outline.encode(), group, "of a model's parameters"):
        raise ShardwiseValueError(
            f"The model on ranks {differing} differs from that on rank {group.ranks[0]} in the names, shapes or dtypes "
            "of its tensors, or in which of them are on the meta device. Build it alike on every rank."
        )
    tensors = [x for _, x in named if not (x.is_meta or isinstance(x, DTensor)) and x.layout is torch.strided]
    if not tensors:
        return
    # The first rank's garbage from `to_empty` is garbage here too, which a later load must know.
    is_garbage = torch.tensor(list(map(unset.is_unset, tensors)), device=HOST)
    take_first([*tensors, is_garbage], mesh)
    for tensor in () if is_garbage.is_meta else itertools.compress(tensors, is_garbage.tolist()):
        unset.note(tensor)
