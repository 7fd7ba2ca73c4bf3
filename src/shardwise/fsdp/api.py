"""`fully_shard`, and the function behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import checks, formats, shardable
from shardwise.base.dispatch_state import mode_of_weights
from shardwise.base.errors import ShardwiseAssertionError, ShardwiseTypeError, ShardwiseValueError
from shardwise.comm.job import world
from shardwise.comm.mesh.device_mesh import DeviceMesh, current_mesh, init_device_mesh
from shardwise.fsdp import extensions
from shardwise.fsdp.census import Census
from shardwise.fsdp.first_values import take_first
from shardwise.fsdp.module import FSDPModule, enlist
from shardwise.fsdp.packed import Packed
from shardwise.fsdp.policies import MixedPrecisionPolicy, OffloadPolicy
from shardwise.fsdp.sharding import PlacementFn, Scheme, root_axes_of
from shardwise.fsdp.slots import Slot
from shardwise.fsdp.unit import Unit, move_buffers
from shardwise.layout.mesh import Axes
from shardwise.parallel import ties
from shardwise.tensor.core.meshes import given_or_current

_FULL_PRECISION, _NO_OFFLOAD = MixedPrecisionPolicy(), OffloadPolicy()


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: PlacementFn | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
) -> Any:
    """Shards the parameters of a module, or of a list of modules, in place. Returns its argument.

    The parameters that no earlier call took form one unit: they are gathered together for the module's forward
    and backward, and their gradients are reduced together. So call this on each layer, and then on the model.
    Each rank feeds its own batch, and gradients are averaged over the ranks. The weights are those of the
    mesh's first rank.

    The module's class name gains the prefix `FSDP`, and `_get_name()` gives the original one. Scalars stay replicated.
    In less usual models:

    - If only some ranks use a parameter, the others' gradients count as zero, and on a GPU they wait once to learn of
      it. If no rank uses it, its `grad` stays None.
    - An `autograd.Function` that gets a weight outside its module gets it whole and plain, cast to the unit's
      `param_dtype` if the activations have that dtype. Its gradient is averaged. So is that of such a weight's
      `full_tensor()` or redistribution to `Replicate`, unless you pass `grad_placements`.
    - A view of a weight that the model keeps or returns stays valid, and keeps that weight's memory alive.
    - `autograd.grad` and `backward(create_graph=True)` reduce at once, even with gradient sync off.
    - Recomputation and backward share one gather. Reentrant checkpointing inside a unit costs one more reduce-scatter
      for each checkpoint.

    Args:
        mesh: 1-D to shard over it, or 2-D to replicate over the first dim and shard over the second.
            By default, all ranks.
        reshard_after_forward: whether to free the gathered parameters until backward. A number keeps them,
            sharded over that many neighbouring ranks. By default all but the outermost module free them.
        shard_placement_fn: gives `Shard(dim)`, `Replicate()` or None for a parameter. The default is `Shard(0)`.
        mp_policy: the dtypes of the computation and of the reduction.
        offload_policy: `CPUOffloadPolicy()` keeps the shards on the host.
        ignored_params: parameters to leave as they are. Their gradients are not averaged.
    """
    modules = _as_modules(module)
    mesh = default_mesh(modules) if mesh is None else given_or_current(mesh)
    if mesh.ndim > 2:
        raise ShardwiseValueError(
            f"fully_shard takes a 1-D mesh, or a 2-D one of (replicate, shard), and got {mesh}. "
            'Slice it, as in mesh["replicate", "shard"].'
        )
    with mode_of_weights(x for each in modules for x in each.parameters()):
        shard_modules(
            modules,
            mesh,
            shard_axes=(mesh.ndim - 1,),
            replica_axes=tuple(range(mesh.ndim - 1)),
            own_batches=True,
            reshard_after_forward=reshard_after_forward,
            shard_placement_fn=shard_placement_fn,
            mp_policy=mp_policy,
            offload_policy=offload_policy,
            ignored_params=ignored_params,
        )
    return module


def shard_modules(
    modules: Sequence[nn.Module],
    mesh: DeviceMesh,
    *,
    shard_axes: Axes,
    replica_axes: Axes | Callable[[nn.Parameter], Axes] = (),
    own_batches: bool = False,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: PlacementFn | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
) -> None:
    """Makes one unit of `modules`. By default it computes the global program, as `parallelize` does.

    Parameters may be plain, or DTensors on `mesh` or a slice of it. Each is sharded further over `shard_axes`, and
    ends up on `mesh`. The modules see DTensors on `mesh`, sharded as they were before, and in the reduced state on
    `shard_axes` and `replica_axes`: their gradients are summed over the first by one reduce-scatter, and over the
    second by one all-reduce. Either may be empty. `replica_axes` may be a function of the parameter. An axis that
    already shards a parameter is left alone for that parameter.

    With `own_batches`, the ranks of `mesh` run a program each, as under `fully_shard`: the modules see
    parameters as they were before this call, and the sums become means.
    """
    _check_options(mesh, shard_axes, reshard_after_forward, mp_policy, offload_policy)
    own_axes = root_axes_of(mesh) if own_batches else ()
    scheme = Scheme(mesh, shard_axes, replica_axes, own_axes, own_batches, shard_placement_fn, offload_policy)
    if shard_placement_fn is not None:
        checks.expect_function("shard_placement_fn", shard_placement_fn, "parameter")
    ignored = _identities(ignored_params)
    owners = Census(modules).owners
    found = [
        (owner, name, parameter)
        for owner in owners
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if id(parameter) not in ignored
    ]
    # Everything is checked before anything is changed, so that an error leaves the model as it was.
    named = [(f"{type(owner).__name__}.{name}", parameter) for owner, name, parameter in found]
    formats.check_all(named)
    for each in named:
        extensions.check(*each)
    wrappers = [entry for entry in found if formats.is_packed(entry[2])]
    found = [entry for entry in found if not formats.is_packed(entry[2])]
    for *_, wrapper in wrappers:
        list(map(scheme.for_parts_of(wrapper).sharding_for, formats.parts(wrapper)))
    shardings = {id(parameter): scheme.sharding_for(parameter) for _, _, parameter in found}
    if own_batches:
        take_first(scheme.not_yet_sharded([parameter for _, parameter in named]), mesh)
    packed = [Packed(owner, name, scheme, mp_policy) for owner, name, _ in wrappers]
    with ties.watching(owners):
        for _, _, parameter in found:
            scheme.apply(parameter, shardings[id(parameter)])
        for owner in owners:
            move_buffers(owner, mesh.device)
    inner = [part._unit for module in modules for part in module.modules() if isinstance(part, FSDPModule)]
    slots = [Slot(owner, name, shardings[id(parameter)]) for owner, name, parameter in found]
    reshard = _simplified(reshard_after_forward, mesh.grid.size(shard_axes))
    unit = Unit(modules, slots, packed, scheme, mp_policy, reshard)
    unit.enclose([each for each in dict.fromkeys(inner) if each.is_root])
    for module in modules:
        enlist(module, unit)


def default_mesh(modules: Sequence[nn.Module], device: torch.device | None = None) -> DeviceMesh:
    """That of a `with mesh:` block. Else all ranks, on the parameters' accelerator, or on any, or on the CPU."""
    if device is None:
        if (entered := current_mesh()) is not None:
            return entered
        placed = (p.device for module in modules for p in module.parameters() if p.device.type not in ("cpu", "meta"))
        device = next(placed, None) or torch.accelerator.current_accelerator(True) or torch.device("cpu")
    return init_device_mesh(device, (world.join(device).size,))


def _as_modules(module: Any) -> list[nn.Module]:
    modules = list(module) if isinstance(module, list | tuple) else [module]
    if not modules:
        raise ShardwiseValueError("fully_shard got an empty list. Give it a module, or a list of some.")
    for each in modules:
        name = type(each).__name__
        if not isinstance(each, nn.Module):
            raise ShardwiseTypeError(f"fully_shard takes a module or a list of modules, and got a {name}.")
        shardable.check_module(each)
        if isinstance(each, FSDPModule):
            raise ShardwiseAssertionError(f"This {name} is already sharded. Call fully_shard once for each module.")
        if isinstance(each, nn.ModuleList | nn.ModuleDict) and type(each).forward is nn.Module.forward:
            raise ShardwiseValueError(
                f"A {name} has no forward in which to gather its parameters. Call fully_shard on each module in it, "
                "or on a list of them."
            )
    return list(dict.fromkeys(modules))


def _identities(parameters: Iterable[nn.Parameter] | None) -> set[int]:
    checks.expect("ignored_params", parameters, Iterable | None, "a set of parameters")
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters or ())
    for parameter in listed:
        if not isinstance(parameter, Tensor):
            raise ShardwiseTypeError(f"ignored_params holds parameters, and got a {type(parameter).__name__}.")
    return set(map(id, listed))


def _check_options(mesh: DeviceMesh, shard_axes: Axes, reshard: Any, precision: Any, offload: Any) -> None:
    if mesh.coordinate is None:
        raise ShardwiseValueError(
            f"Rank {mesh.rank} is not in {mesh}, so it can hold no shard. Shard on its ranks only."
        )
    size = mesh.grid.size(shard_axes)
    if not (
        reshard is None or isinstance(reshard, bool) or (type(reshard) is int and reshard > 0 and not size % reshard)
    ):
        raise ShardwiseValueError(
            f"reshard_after_forward={reshard!r} must be True, False, None or a divisor of {size}, the number of shards."
        )
    for name, policy, kind in (
        ("mp_policy", precision, MixedPrecisionPolicy),
        ("offload_policy", offload, OffloadPolicy),
    ):
        if not isinstance(policy, kind):
            raise ShardwiseTypeError(f"{name} takes a {kind.__name__} from shardwise, and got {policy!r}.")


def _simplified(reshard: bool | int | None, size: int) -> bool | int | None:
    return {size: True, 1: False}.get(reshard, reshard) if type(reshard) is int else reshard
