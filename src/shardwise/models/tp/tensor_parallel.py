"""Applying a `TensorParallelPlan`: shards the parameters, and adds the hooks that gather inputs and sum outputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.placements import Shard
from shardwise.models import entry
from shardwise.models.tp.plan import TensorParallelPlan
from shardwise.parallel import styles, weights, write_back
from shardwise.parallel.activations import REPLICATE, arranged, for_split_work, handed_out
from shardwise.parallel.apply import parallelize_module
from shardwise.tensor.dtensor import DTensor


def shard_layers(
    model: nn.Module, tp_mesh: DeviceMesh, plan: TensorParallelPlan, overrides: Mapping[str, styles.ParallelStyle]
) -> set[nn.Parameter]:
    """Returns the replicated parameters whose gradients must be summed over `tp_mesh`.

    A style may run any code, so only now is it known which parameters `overrides` lay out. Those keep that layout.
    """
    parallelize_module(model, tp_mesh, overrides, src_data_rank=None)
    free = {name: p for name, p in model.named_parameters() if not weights.is_laid_out(p)}
    sharded = {each.name: (each.dim, each.sharding) for each in plan.sharded}
    for name, parameter in free.items():
        weights.lay_out(parameter, tp_mesh, None, *sharded.get(name, ()))

    modules = dict(model.named_modules())
    for module in (modules[layer.module] for layer in plan.gathered_inputs if layer.weight in free):
        if isinstance(module, nn.MultiheadAttention):
            module.register_forward_pre_hook(functools.partial(_gather_inputs, tp_mesh))
        else:
            styles.gather_input(module, tp_mesh)
    for module in (modules[layer.module] for layer in plan.summed_outputs if layer.weight in free):
        if plan.sequence_dim is None:
            styles.overlap_sum(module, tp_mesh)
        styles.before_users_hooks(module, functools.partial(_sum_output, tp_mesh, plan.sequence_dim, as_dtensor=True))
        module.register_forward_hook(functools.partial(_sum_output, tp_mesh, plan.sequence_dim))
    for module in (modules[layer.module] for layer in plan.shared_outputs if layer.weight in free):
        styles.before_users_hooks(module, functools.partial(_share_output, tp_mesh))
        module.register_forward_hook(functools.partial(_share_output, tp_mesh))
    return {free[name] for name in plan.summed_gradients if name in free}


def _gather_inputs(tp_mesh: DeviceMesh, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Query, key and value. Those that were one tensor stay one."""
    gathered = {id(x): for_split_work(x, tp_mesh) for x in args[:3]}
    if write_back.has_users_hooks(module):
        gathered = {id(x): write_back.for_hooks(x, gathered[id(x)]) for x in args[:3]}
    return tuple(gathered.get(id(x), x) for x in args)


def _share_output(tp_mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
    return arranged(output, tp_mesh, REPLICATE, reduced=True) if isinstance(output, DTensor) else output


def _sum_output(
    tp_mesh: DeviceMesh, sequence_dim: int | None, module: nn.Module, args: Any, output: Any, as_dtensor: bool = False
) -> Any:
    """A replicated result with no gradient goes on as a plain tensor, so that decoding pays less for dispatch."""
    if isinstance(output, tuple):
        return _sum_output(tp_mesh, sequence_dim, module, args, output[0], as_dtensor), *output[1:]
    if not isinstance(output, DTensor):
        return output
    if sequence_dim is None or output.ndim < 2 or entry.is_generating():
        as_dtensor = as_dtensor or (torch.is_grad_enabled() and output.requires_grad)
        return handed_out(output, tp_mesh, REPLICATE, False if as_dtensor else None)
    return arranged(output, tp_mesh, Shard(min(sequence_dim, output.ndim - 2)))
