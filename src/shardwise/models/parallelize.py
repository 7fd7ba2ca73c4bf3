"""`parallelize`: one line that lays a whole model out over a mesh."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.fsdp.api import shard_modules
from shardwise.fsdp.module import FSDPModule
from shardwise.fsdp.policies import MixedPrecisionPolicy
from shardwise.layout.mesh import Axes
from shardwise.models import context_parallel, entry, first_values, report, resizing
from shardwise.models.build import Build, blocks_of, usual_batch_dim
from shardwise.models.ep import expert_parallel
from shardwise.models.recompute import recompute_blocks
from shardwise.models.tp import probe, tensor_parallel
from shardwise.models.tp.channels import Channels
from shardwise.parallel import buckets
from shardwise.parallel.apply import checked_steps, matching, parallelize_module
from shardwise.parallel.styles import ParallelStyle
from shardwise.parallel.weights import lay_out
from shardwise.tensor.core.meshes import given_or_current
from shardwise.tensor.dtensor import DTensor

M = TypeVar("M", bound=nn.Module)
Overrides = Mapping[str, ParallelStyle | None]


def _shard(build: Build, axis: int) -> None:
    build.batch_axes += (axis,)
    build.shard_axes += (axis,)


def _replicate(build: Build, axis: int) -> None:
    build.batch_axes += (axis,)
    build.replica_axes += (axis,)


# What each name of a mesh dim does, in the order in which the steps run.
STEPS: dict[str, Callable[[Build, int], None]] = {
    "dp": _shard,
    "dp_replicate": _replicate,
    "tp": tensor_parallel.step,
    "ep": expert_parallel.step,
    "cp": context_parallel.step,
}


def parallelize(
    model: M,
    mesh: DeviceMesh | None = None,
    *,
    sequence_parallel: bool = False,
    mixed_precision: torch.dtype | MixedPrecisionPolicy | None = None,
    activation_checkpointing: bool = False,
    overrides: Overrides | None = None,
    example_inputs: probe.Example | None = None,
    batch_dim: int | None = None,
) -> M:
    """Lays `model` out over `mesh`, in place, and returns it. `print(model.parallel_plan)` shows what was chosen.

    The names of the mesh's dims say what to do: `dp` is fully sharded data parallelism, `dp_replicate` is data
    parallelism with whole copies, `tp` is tensor parallelism, `ep` spreads experts, and `cp` cuts the sequence. The
    program stays the single-device one: every rank passes the whole batch, or a DTensor made of its own part, and gets
    the global loss. The weights are those of the mesh's first rank.

    Args:
        sequence_parallel: Between the layers that `tp` cuts, cut activations along the sequence.
        mixed_precision: The dtype to compute in, or a whole policy. The optimizer sees the parameters' own dtype.
        activation_checkpointing: Recompute each block in backward.
        overrides: For `tp`: patterns of module names, as in `parallelize_module`, each with a style, or with None to
            keep the module replicated.
        example_inputs: For `tp`: a small input for the model's forward, if the guessed ones do not fit it. A tensor,
            a tuple of arguments, or a dict of keyword arguments.
        batch_dim: The dim of the inputs that counts examples. By default 0, or 1 for layers with `batch_first=False`.
    """
    mesh = given_or_current(mesh)
    names = _checked_names(model, mesh)
    precision = _as_policy(mixed_precision)
    batch_dim = _checked_batch_dim(model, batch_dim)
    if "tp" not in names and (sequence_parallel or overrides):
        raise ShardwiseValueError(f"sequence_parallel and overrides need a mesh dim named 'tp', and {mesh} has none.")
    styles, kept_whole = _checked_overrides(model, mesh, overrides or {})
    active = [name for name in STEPS if name in names and mesh.size(name) > 1]
    channels = probe.follow(model, example_inputs) if "tp" in active else Channels()

    first_values.take_first_ranks_values(model, mesh)
    build = Build(model, mesh, batch_dim, sequence_parallel, channels)
    if "tp" in active:
        _apply_overrides(build, styles, kept_whole)
    for name in active:
        STEPS[name](build, names.index(name))
    expert_parallel.keep_tokens_in_place(build)
    if activation_checkpointing:
        recompute_blocks(model)
    _manage_parameters(build, precision)
    way_in = entry.Entry(mesh, tuple(sorted(build.batch_axes)), batch_dim, build.input_steps)
    way_in.holds, way_in.is_permanent = 1, True
    way_in.install(model)
    resizing.install(model, mesh)
    model.parallel_plan = report.describe(model, mesh)  # type: ignore[assignment]
    if "tp" in active and not overrides:
        _warn_if_little_is_sharded(model)
    return model


def _checked_names(model: nn.Module, mesh: DeviceMesh) -> tuple[str, ...]:
    if not isinstance(model, nn.Module):
        raise ShardwiseTypeError(f"parallelize takes an nn.Module, and got a {type(model).__name__}.")
    names = mesh.mesh_dim_names or ()
    if not names or not set(names) <= set(STEPS):
        raise ShardwiseValueError(
            f"parallelize goes by the names of the mesh's dims, and got {mesh}. Give init_device_mesh mesh_dim_names "
            f"from among {tuple(STEPS)}."
        )
    if mesh.coordinate is None:
        raise ShardwiseValueError(f"Rank {mesh.rank} is not in {mesh}. Call parallelize on that mesh's ranks only.")
    if any(isinstance(part, FSDPModule) or "parallel_plan" in vars(part) for part in model.modules()):
        raise ShardwiseValueError(
            f"This {type(model).__name__} is already sharded. Call parallelize once, on the whole."
        )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise ShardwiseValueError(f"{name} is already a DTensor. To choose some layouts yourself, pass overrides=.")
        if nn.parameter.is_lazy(parameter):
            raise ShardwiseValueError(f"{name} is lazy, and has no shape yet. Run the model once before parallelize.")
    return names


def _as_policy(precision: torch.dtype | MixedPrecisionPolicy | None) -> MixedPrecisionPolicy:
    if precision is None or isinstance(precision, MixedPrecisionPolicy):
        return precision or MixedPrecisionPolicy()
    if not (isinstance(precision, torch.dtype) and precision.is_floating_point):
        raise ShardwiseTypeError(
            f"mixed_precision takes a dtype such as torch.bfloat16 or a policy, not {precision!r}."
        )
    return MixedPrecisionPolicy(param_dtype=precision, reduce_dtype=torch.float32)


def _checked_batch_dim(model: nn.Module, batch_dim: int | None) -> int:
    if batch_dim is None:
        return usual_batch_dim(model)
    if batch_dim not in (0, 1):
        raise ShardwiseValueError(f"batch_dim is 0 or 1, not {batch_dim!r}. For another dim, pass DTensors as inputs.")
    return batch_dim


def _checked_overrides(
    model: nn.Module, mesh: DeviceMesh, overrides: Overrides
) -> tuple[dict[str, ParallelStyle], list[nn.Module]]:
    if not isinstance(overrides, Mapping) or not all(isinstance(pattern, str) for pattern in overrides):
        raise ShardwiseTypeError(f"overrides is a dict from patterns of module names to styles, not {overrides!r}.")
    styles = {pattern: style for pattern, style in overrides.items() if style is not None}
    if styles:
        checked_steps(model, mesh["tp"], styles)
    return styles, [module for pattern in overrides if pattern not in styles for module in matching(model, pattern)]


def _apply_overrides(build: Build, styles: Mapping[str, ParallelStyle], kept_whole: list[nn.Module]) -> None:
    parallelize_module(build.model, build.mesh["tp"], styles, src_data_rank=None)
    for parameter in (parameter for module in kept_whole for parameter in module.parameters()):
        lay_out(parameter, build.mesh["tp"], None)
    build.claimed.update(parameter for parameter in build.model.parameters() if isinstance(parameter, DTensor))


def _manage_parameters(build: Build, precision: MixedPrecisionPolicy) -> None:
    """Gathers, casts and sums gradients block by block. Where none of that is needed, forward has nothing added."""
    model, mesh = build.model, build.mesh
    if not (build.shard_axes or build.replica_axes or precision != MixedPrecisionPolicy()):
        for axes in sorted(set(build.summed.values())):
            slots = [slot for slot in buckets.slots_of(model.modules()) if build.summed.get(getattr(*slot)) == axes]
            buckets.sum_gradients_together(model, slots, mesh[tuple(mesh.mesh_dim_names[axis] for axis in axes)])  # type: ignore[index]
        for module in model.modules():
            _move_plain_tensors(module, mesh.device)
        return
    for parameter, axes in build.summed.items():
        parameter._also_summed = axes  # type: ignore[attr-defined]
    options: dict[str, Any] = {
        "shard_axes": build.shard_axes,
        "shard_placement_fn": expert_parallel.resting_placement,
        "replica_axes": functools.partial(_replica_axes, build.replica_axes),
    }
    inner = MixedPrecisionPolicy(precision.param_dtype, precision.reduce_dtype, None, precision.cast_forward_inputs)
    for block in blocks_of(model):
        shard_modules([block], mesh, mp_policy=inner, **options)
    shard_modules([model], mesh, mp_policy=precision, **options)


def _replica_axes(common: Axes, parameter: nn.Parameter) -> Axes:
    return common + getattr(parameter, "_also_summed", ())


def _move_plain_tensors(module: nn.Module, device: torch.device) -> None:
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if not (tensor.is_meta or isinstance(tensor, DTensor)) and tensor.device.type != device.type:
            tensor.data = tensor.data.to(device)


def _warn_if_little_is_sharded(model: Any) -> None:
    parameters = dict(model.named_parameters())
    whole = sum(parameters[name].numel() for name in model.parallel_plan.unrecognized)
    if whole > sum(parameter.numel() for parameter in parameters.values()) / 2:
        warnings.warn(
            "parallelize found no way to cut most of this model over 'tp'. That part is replicated, "
            "which is correct but saves nothing. print(model.parallel_plan) lists it. If the model has pairs of linear "
            "layers, pass example_inputs= or overrides=.",
            stacklevel=3,
        )
