"""Doing what a `ParallelPlan` says. The order in which a model is wrapped stands here, and nowhere else."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import formats, torch_private
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.fsdp import zero
from shardwise.fsdp.api import shard_modules
from shardwise.fsdp.module import FSDPModule
from shardwise.fsdp.policies import MixedPrecisionPolicy
from shardwise.layout.mesh import Axes
from shardwise.models import context_parallel, entry, first_values, report, resizing
from shardwise.models.compiling import compile_blocks
from shardwise.models.ep import expert_parallel
from shardwise.models.plan import ParallelPlan
from shardwise.models.pp.pipeline import Pipeline
from shardwise.models.pp.placement import Placement
from shardwise.models.pp.stages import Stages
from shardwise.models.recompute import recompute_blocks
from shardwise.models.tp import tensor_parallel
from shardwise.parallel import buckets, ties
from shardwise.parallel.styles import ParallelStyle
from shardwise.tensor.api.restoring import restore_in_forward
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import take_over


def apply_plan(model: nn.Module, mesh: DeviceMesh, plan: ParallelPlan, styles: Mapping[str, ParallelStyle]) -> None:
    """Changes `model` in place. `plan` was made for it and a mesh like `mesh`, with `styles` among its overrides."""
    with ties.watching(model.modules()):
        _apply_steps(model, mesh, plan, styles)


def _apply_steps(model: nn.Module, mesh: DeviceMesh, plan: ParallelPlan, styles: Mapping[str, ParallelStyle]) -> None:
    modules = dict(model.named_modules())
    blocks = [modules[name] for name in plan.blocks]

    # 1. Before any change, since it refuses models that differ between ranks. From here on nothing is sent.
    first_values.take_first_ranks_values(model, mesh)

    # With pp, each stage takes steps 2 to 6 on a mesh of its own. Other stages' weights go through them without values.
    whole_mesh, placement, loose = mesh, None, list[Tensor]()
    if plan.pp:
        placement = Placement(model, Stages(mesh), plan.pp)
        mesh, loose = placement.stages.own, placement.drop_other_stages()

    # 2. tp shards within each matrix.
    summed = tensor_parallel.shard_layers(model, mesh["tp"], plan.tp, styles) if plan.tp else set()

    # 3. ep deals out experts, each as tp has left it. Without ep a stack still runs on the rank's own tokens.
    expert_parallel.shard_stacks(model, mesh, plan.stacks, (mesh.axis("ep"),) if plan.uses("ep") else ())

    # Parameters of a subclass have become DTensors, and get their class back in forward.
    restore_in_forward(model)

    # 4. cp shards the sequence, in hooks that recomputation must repeat.
    input_steps = [context_parallel.shard_sequence(blocks, mesh, 1 - plan.batch_dim)] if plan.uses("cp") else []

    # 5. Compiling takes a block's forward with the hooks inside it. Recomputation wraps its call with its own hooks.
    if plan.backend:
        compile_blocks(blocks or [model], plan.backend)
    if plan.recompute:
        recompute_blocks(model, blocks, plan.keeps_products)

    # 6. FSDP shards further what tp and ep have left on a rank. Without it, forward has nothing added for a block.
    if plan.uses_fsdp:
        inner = [module for module, stages in placement.stages_of.items() if len(stages) == 1] if placement else blocks
        _make_units(model, inner, mesh, plan, summed, loose)
    else:
        _sum_gradients_over_tp(model, mesh, summed)
        _move_plain_tensors(model, mesh.device)

    # 7. pp skips another stage's module before FSDP could gather it.
    pipeline = None
    if placement is not None:
        if isinstance(model, FSDPModule):
            placement.share_root(model._unit, loose)
        placement.settle()
        pipeline, mesh = Pipeline(placement, plan.precision.param_dtype, plan.backend is not None), whole_mesh

    # 8. The entry is outermost: it shards the batch before anything else sees it.
    way_in = entry.Entry(mesh, plan.data_axes, plan.batch_dim, input_steps)
    way_in.pipeline = pipeline
    way_in.holds, way_in.is_permanent = 1, True
    way_in.additions = None if plan.uses_fsdp or pipeline else first_values.Additions(model, mesh)
    way_in.install(model)
    resizing.install(model, mesh)
    model.parallel_plan = report.describe(model, mesh, plan.zero_stage)  # type: ignore[assignment]


def _make_units(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: DeviceMesh,
    plan: ParallelPlan,
    summed: Collection[nn.Parameter],
    ignored: Collection[Tensor],
) -> None:
    """One for each block, and one for the rest. Only the model's own output is cast."""
    for parameter in summed:
        parameter._also_summed = (mesh.axis("tp"),)  # type: ignore[attr-defined]
    options: dict[str, Any] = {
        "shard_axes": plan.shard_axes,
        "ignored_params": ignored,
        "shard_placement_fn": functools.partial(expert_parallel.resting_placement, mesh.grid.size(plan.shard_axes)),
        "replica_axes": functools.partial(_replica_axes, plan.replica_axes),
    }
    outer = plan.precision
    inner = MixedPrecisionPolicy(outer.param_dtype, outer.reduce_dtype, None, outer.cast_forward_inputs)
    for block in blocks:
        shard_modules([block], mesh, mp_policy=inner, **options)
    shard_modules([model], mesh, mp_policy=outer, **options)
    if plan.zero_stage < 3:
        zero.keep_weights(model._units(recurse=True), plan.zero_stage)  # type: ignore[operator]


def _replica_axes(common: Axes, parameter: nn.Parameter) -> Axes:
    return common + getattr(parameter, "_also_summed", ())


def _sum_gradients_over_tp(model: nn.Module, mesh: DeviceMesh, summed: Collection[nn.Parameter]) -> None:
    if summed:
        slots = [slot for slot in buckets.slots_of(model.modules()) if getattr(*slot) in summed]
        buckets.sum_gradients_together(model, slots, mesh["tp"])


def _move_plain_tensors(model: nn.Module, device: torch.device) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_meta or isinstance(tensor, DTensor) or tensor.device == device:
            continue
        moved = tensor.detach().to(device)
        if formats.is_wrapper(tensor):
            torch.utils.swap_tensors(tensor, formats.with_attributes(moved, vars(tensor)))
        elif torch_private.has_compatible_shallow_copy_type(tensor, moved):
            tensor.data = moved  # which keeps its hooks, as `Module.to` does
        else:  # an out-of-tree backend
            take_over(tensor, moved)
