"""Handing a `fully_shard` parameter to this rank's own program, outside its module.

The ranks go on to do different work with the values, so the gradient is averaged over them, as inside the module.
The same goes for whatever was computed from such parameters. All these are *shared*: their spec has `batch_axes`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import Args, Kwargs, leaves, map_leaves
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.layout.mesh import Axes
from shardwise.layout.placements import Partial, Placement, Replicate
from shardwise.tensor.core import aliasing, reading
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.core.watch import counting_writes
from shardwise.tensor.dtensor import DTensor, held_by


class Owner(Protocol):
    """A unit."""

    @property
    def param_dtype(self) -> torch.dtype | None: ...

    @property
    def divisor(self) -> float | None:
        """What replaces the number of batches in the average."""

    def shard_ids(self) -> list[int]:
        """Those of its parameters' local tensors."""

    def ignored_ids(self) -> set[int]:
        """Those of the parameters that it was told to leave to each rank."""


owners: weakref.WeakSet[Owner] = weakref.WeakSet()


def is_shared(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and bool(tensor._spec.batch_axes)


def has_activation(tensors: Sequence[Tensor]) -> bool:
    """Whether shared tensors meet one of this rank's own batch: a plain one, or one on the tensor-parallel mesh."""
    specs = [x._spec for x in tensors if isinstance(x, DTensor) and x._spec.batch_axes]
    if not specs:
        return False
    shared = max(specs, key=lambda spec: spec.batch_axes)
    # Optimizers and clipping bring scalars that are equal on all ranks. `loss + penalty` in evaluation does not.
    with_scalars = torch.is_grad_enabled() or any(spec.layout.partial and not spec.ndim for spec in specs)
    return any(
        (x.ndim or with_scalars) and not (isinstance(x, DTensor) and (is_shared(x) or _batch_axes_of(x, shared)))
        for x in tensors
    )


def activation_dtype(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """That of the floating-point tensors that are not shared, if they have one, and it is of half precision."""
    dtypes = {x.dtype for x in tensors if x.is_floating_point() and not is_shared(x)}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None


def gathered(shared: DTensor, dtype: torch.dtype | None) -> Tensor:
    """The whole tensor, on the mesh's device."""
    whole = shared.full_tensor()
    device = whole.device if whole.is_meta else shared.device_mesh.device
    return whole.to(device, dtype if whole.is_floating_point() else None)


def call_on_gathered(function: Callable[..., Any], name: str, args: Args, kwargs: Kwargs) -> Any:
    """For code that dispatch cannot see into, such as a fused head and loss. It gets plain, whole tensors."""
    tensors = leaves((args, kwargs))
    dtype = activation_dtype(tensors)
    shared = {id(x): x for x in tensors if isinstance(x, DTensor) and is_shared(x)}
    wholes = {key: gathered(x, dtype if dtype and _is_used_as(x, dtype) else None) for key, x in shared.items()}
    wholes = {key: counting_writes(whole) for key, whole in wholes.items()}
    versions = list(map(aliasing.version_of, wholes.values()))

    def replaced(value: Any) -> Any:  # other containers stay the caller's own objects
        has_shared = any(id(x) in wholes for x in leaves(value))
        return map_leaves(lambda x: wholes.get(id(x), x), value) if has_shared else value

    result = function(*map(replaced, args), **{key: replaced(value) for key, value in kwargs.items()})
    for whole, version in zip(wholes.values(), versions):
        if aliasing.version_of(whole) != version:
            raise ShardwiseRuntimeError(
                f"{name} wrote to a tensor of shape {tuple(whole.shape)} that is, or comes from, a fully_shard "
                "parameter. Outside the module it gets a gathered copy, so the write would be lost. Call it inside "
                "the module's forward, or pass it full_tensor() and use its result."
            )
    return result


def _is_used_as(shared: DTensor, dtype: torch.dtype) -> bool:
    """Whether its unit's policy casts it to `dtype`. Without one, a kernel may be meant to get wider weights."""
    local, cast = held_by(shared), {key for owner in owners if owner.param_dtype is dtype for key in owner.shard_ids()}
    sources = reading.leaves_behind(local.grad_fn) if local.grad_fn else [local, torch_private.base_of(local)]
    return not cast.isdisjoint(map(id, sources))


def is_tracked(tensor: Tensor) -> bool:
    """Whether it is shared, and a gradient will come back to it."""
    return is_shared(tensor) and transforms.tracks(tensor)


def read_averaging(shared: DTensor, read: Callable[..., Tensor], placements: Sequence[Placement] | None) -> Tensor:
    """`read(shared, grad_placements)` gives a local tensor, whose gradient this averages where the ranks share it.

    `placements` are those of that tensor; None for a whole one.
    """
    mesh, axes = shared.device_mesh, _batch_axes_of(shared, shared._spec)
    is_whole, placements = placements is None, placements or [Replicate()] * mesh.ndim
    local = read(shared, [Partial() if axis in axes else placement for axis, placement in enumerate(placements)])
    count = _divisor(transforms.innermost(local), mesh.grid.size(axes))
    return transforms.changing_gradient(local, functools.partial(averaged, count), may_be_written=is_whole)


def averaging(local: Tensor, count: float) -> Tensor:
    """An alias whose gradient is divided by `count`."""
    return transforms.changing_gradient(local, functools.partial(averaged, count))


def is_gathered(shared: DTensor) -> bool:
    """Whether it is a copy that all batches have alike, as after `redistribute` to `Replicate`."""
    axes = _batch_axes_of(shared, shared._spec)
    is_computed = not all(layer.is_leaf for layer in transforms.layers(held_by(shared)))
    return is_computed and all(shared.placements[axis].is_replicate() for axis in axes)


def batch_axes_of(tensor: DTensor) -> Axes:
    """The axes of its own mesh along which the ranks run batches of their own."""
    return _batch_axes_of(tensor, tensor._spec) if is_shared(tensor) else ()


def divisor_of(tensor: DTensor) -> float:
    """What the sum of the ranks' gradients for it is divided by."""
    axes = batch_axes_of(tensor)
    return _divisor(held_by(tensor), tensor.device_mesh.grid.size(axes)) if axes else 1


def _batch_axes_of(tensor: DTensor, shared: Spec) -> Axes:
    """The axes of the tensor's mesh that are among the batch axes of `shared`. Of an unrelated mesh, all."""
    mesh = tensor.device_mesh
    spans = mesh.axes_in(shared.mesh.root) or (shared.batch_axes,) * mesh.ndim
    return tuple(axis for axis, span in enumerate(spans) if not set(span).isdisjoint(shared.batch_axes))


def _divisor(gathered: Tensor, batches: int) -> float:
    """That of the parameters which `gathered` was computed from."""
    chosen = {key: divisor for owner in owners if (divisor := owner.divisor) for key in owner.shard_ids()}
    if not chosen:
        return batches
    sources = reading.leaves_behind(gathered.grad_fn) if gathered.grad_fn else [gathered]
    found = {chosen.get(id(leaf), batches) for leaf in sources}
    if len(found) > 1:
        raise ShardwiseRuntimeError(
            f"A tensor of shape {tuple(gathered.shape)} comes from parameters whose gradients are divided by different "
            f"factors, {sorted(found)}, and meets an activation outside their modules. Give the modules the same "
            "set_gradient_divide_factor, or let each parameter meet the activation on its own."
        )
    return found.pop() if found else batches


def averaged(count: float, gradient: Tensor | None) -> Tensor | None:
    """A second backward passes through undivided: gradients of a rank's own activations are all `count` too large."""
    if gradient is None:
        return None
    if transforms.is_active():  # a tangent is divided too
        return transforms.changing_gradient(gradient / count, lambda second: second * count)
    value = gradient.detach()
    return value / count + (gradient - value) if gradient.requires_grad else value / count
