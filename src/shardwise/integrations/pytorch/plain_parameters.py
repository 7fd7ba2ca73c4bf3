"""A plain parameter in an optimizer of DTensors counts as replicated, so the ranks compare its gradient.

Nothing else would notice: its update meets no DTensor, and each rank would go on to train a model of its own.
Clipping compares its norm, by which every shard is scaled.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import memory
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.modes import state
from shardwise.base.text import name_ranks, show_type
from shardwise.comm.collectives import agreement, replicas
from shardwise.comm.job import world
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.tensor.core import own_batches
from shardwise.tensor.dtensor import DTensor

_FOLDED = 1021  # a prime, so that the rows of a table start at different places


def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and not _has_closure(args, kwargs):
        _compare(optimizer)


def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """A closure makes the gradients during the step."""
    if not torch.compiler.is_compiling() and _has_closure(args, kwargs):
        _compare(optimizer)


def _has_closure(args: Any, kwargs: Any) -> bool:
    return callable(args[1] if len(args) > 1 else kwargs.get("closure"))


def _compare(optimizer: torch.optim.Optimizer) -> None:
    kinds = {kind for group in optimizer.param_groups for kind in set(map(type, group["params"]))}
    if DTensor not in kinds or kinds.isdisjoint((nn.Parameter, Tensor)) or not state.compares:
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    ignored = {key for unit in own_batches.owners for key in unit.ignored_ids()}
    plain = [x for x in parameters if type(x) in (nn.Parameter, Tensor) and x.requires_grad and id(x) not in ignored]
    if not plain or world.is_fake() or any(x.is_meta for x in plain):
        return
    meshes = [x.device_mesh for x in parameters if isinstance(x, DTensor)]
    way_out = "list it in ignored_params, or give it an optimizer of its own"
    _compare_summaries(plain, [_summary(x.grad) for x in plain], meshes, way_out)


def compare_norms(gradients: list[Tensor], order: float, meshes: list[DeviceMesh]) -> None:
    """Of the plain ones. All ranks of `meshes` call it."""
    plain = [x for x in gradients if type(x) in (nn.Parameter, Tensor) and not x.is_meta]
    if plain and state.compares and not world.is_fake():
        norms = torch._foreach_norm([x.coalesce().values() if x.is_sparse else x for x in plain], order)
        _compare_summaries(plain, list(map(_summary, norms)), meshes, "clip it in a call of its own")


def _compare_summaries(
    plain: list[Tensor], summaries: list[Tensor | None], meshes: list[DeviceMesh], way_out: str
) -> None:
    for mesh in _widest(meshes):
        if not mesh.everyone.is_accelerated:
            _compare_now(plain, summaries, mesh, way_out)
        elif found := [each for each in summaries if each is not None and each.device == mesh.device]:
            replicas.compare_later([torch.cat(found)], mesh.grid.ranks, "parameter's gradient", is_exact=False)


def _summary(gradient: Tensor | None) -> Tensor | None:
    """Every element counts, since a batch may touch only a few rows of a table. An accelerator adds them up first."""
    if gradient is None:
        return None
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    flat = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)
    if gradient.is_sparse:
        flat = torch.cat([flat, gradient.coalesce().indices().flatten().float()])
    if flat.is_cpu or len(flat) < 4 * _FOLDED:
        return flat
    end = len(flat) - len(flat) % _FOLDED
    return torch.cat([flat[:end].view(-1, _FOLDED).sum(0), flat[end:]])


def _widest(meshes: list[DeviceMesh]) -> list[DeviceMesh]:
    """Those through this rank that lie within no other."""
    by_ranks = {frozenset(mesh.grid.ranks): mesh for mesh in dict.fromkeys(meshes) if mesh.coordinate is not None}
    return [mesh for ranks, mesh in by_ranks.items() if not any(ranks < other for other in by_ranks)]


def _compare_now(plain: list[Tensor], summaries: list[Tensor | None], mesh: DeviceMesh, way_out: str) -> None:
    group, purpose = mesh.everyone, "of the gradients of plain parameters"
    digests = [b"" if summary is None else memory.digest(summary) for summary in summaries]
    if not agreement.dissenters(b",".join(sorted(digests)), group, purpose):  # a set's order differs between ranks
        return
    for parameter, digest in zip(plain, digests):
        if differing := agreement.dissenters(digest, group, purpose):
            raise ShardwiseRuntimeError(
                f"A plain parameter, {show_type(parameter)}, has another gradient on {name_ranks(differing)} than on "
                f"rank {group.ranks[0]}. Beside DTensors on {mesh} it counts as replicated, and the ranks would train "
                "different models. Put it in a module under fully_shard, or distribute it. If each rank is meant to "
                f"have its own, {way_out}."
            )
