"""A `fully_shard` parameter that meets an activation outside its module.

That activation belongs to this rank's own batch, so it does not count as replicated. The parameter is
gathered instead, and its gradient is averaged over the ranks, as inside the module. The same goes for
whatever was computed from such parameters: its spec has their `batch_axes`.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardwise.base.arguments import Args, Kwargs, leaves, map_leaves, written_by
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.mesh import Axes
from shardwise.layout.placements import Partial, Replicate
from shardwise.rules.form import Function
from shardwise.tensor.core import reading
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor

_HALVES = (torch.float16, torch.bfloat16)
_JOINING = (torch.ops.aten.cat, torch.ops.aten.stack)
_ON_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")  # one element of a list never meets another


class Owner(Protocol):
    def divisors(self) -> dict[int, float]:
        """By the id of a parameter's local tensor: what replaces the number of batches in its average."""


owners: weakref.WeakSet[Owner] = weakref.WeakSet()


def per_rank_form(op: Any, args: Args, kwargs: Kwargs) -> Function | None:
    """How to run `op` if it joins such a parameter with an activation; None if it does not."""
    tensors = leaves((args, kwargs))
    shared = max((x._spec for x in tensors if isinstance(x, DTensor)), key=lambda spec: spec.batch_axes)
    if op.overloadpacket.__name__.startswith(_ON_LISTS) or not any(_is_activation(x, shared) for x in tensors):
        return None
    if any(map(_is_shared, written_by(op, args, kwargs))):
        return functools.partial(_edit, op) if torch.is_grad_enabled() and _has_plain(tensors) else None
    return functools.partial(_on_gathered, op)


def _is_shared(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and bool(tensor._spec.batch_axes)


def _is_activation(tensor: Tensor, shared: Spec) -> bool:
    """A plain tensor, or one on the tensor-parallel mesh. Not the scalars of optimizers and of clipping."""
    if isinstance(tensor, DTensor) and (_is_shared(tensor) or _batch_axes_of(tensor, shared)):
        return False
    return tensor.ndim > 0 or torch.is_grad_enabled()


def _batch_axes_of(tensor: DTensor, shared: Spec) -> Axes:
    """The axes of the tensor's mesh that are among the batch axes of `shared`. Of an unrelated mesh, all."""
    mesh = tensor.device_mesh
    spans = mesh.axes_in(shared.mesh.root) or (shared.batch_axes,) * mesh.ndim
    return tuple(axis for axis, span in enumerate(spans) if not set(span).isdisjoint(shared.batch_axes))


def _has_plain(tensors: list[Tensor]) -> bool:
    return any(not isinstance(tensor, DTensor) for tensor in tensors)


def _edit(op: Any, *args: Any, **kwargs: Any) -> Any:
    """What is written to a parameter counts as replicated, which this rank's own activation is not."""
    tensors = leaves((args, kwargs))
    mesh = next(filter(_is_shared, tensors)).device_mesh

    def replicated(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return tensor
        if tensor.requires_grad:
            tensor = _common_value(op, tensor, mesh)
        return DTensor.from_local(tensor, mesh, shape=tensor.shape)

    args, kwargs = map_leaves(replicated, (args, kwargs))
    return op(*args, **kwargs)


def _common_value(op: Any, tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Lets `weight.data += B @ A` through, as when an adapter is merged before any forward has sharded it.

    The graph cannot tell that from `x @ A` of this rank's own `x`, so the ranks compare their values.
    """
    sources = reading.leaves_behind(tensor.grad_fn) if tensor.grad_fn else [tensor]
    if not all(type(source) is nn.Parameter for source in sources):
        raise ShardwiseRuntimeError(
            f"{op} writes this rank's own activation, of shape {tuple(tensor.shape)}, into a tensor that comes "
            "from a fully_shard parameter, which all ranks share. Use the out-of-place operator, or make the "
            "method gather its parameters with register_fsdp_forward_method."
        )
    problem = (
        f"{op} writes a tensor of shape {tuple(tensor.shape)} into one that comes from a fully_shard parameter, which "
        "all ranks share. It was computed from parameters that are not sharded, as an adapter that was added after "
        "fully_shard is until the next forward, and "
    )
    if not (tensor.is_meta or _is_same_on_all_ranks(tensor.detach(), mesh)):
        raise ShardwiseRuntimeError(
            f"{problem}it differs between the ranks. Run one forward first, which gives all ranks the first rank's "
            "new parameters, or seed the ranks alike. If it is an activation, use the out-of-place operator."
        )

    def refuse(gradient: Tensor) -> None:
        raise ShardwiseRuntimeError(f"{problem}backward cannot pass that write. Use the out-of-place operator.")

    alias = tensor.view_as(tensor)
    alias.register_hook(refuse)
    return alias


def _is_same_on_all_ranks(tensor: Tensor, mesh: DeviceMesh) -> bool:
    mine = tensor.to(mesh.device)
    first = mine.clone(memory_format=torch.contiguous_format)
    mesh.everyone.broadcast(first, 0)
    agrees = bool(torch.isclose(mine, first, rtol=0, atol=0, equal_nan=True).all())
    return all(message[0] for message in mesh.everyone.exchange(bytes([agrees])))


def _on_gathered(op: Any, *args: Any, **kwargs: Any) -> Any:
    # Under mixed precision the activations are narrower than the shards, and only some operators promote.
    dtypes = {x.dtype for x in leaves((args, kwargs)) if x.is_floating_point() and not _is_shared(x)}
    promotes = torch.Tag.pointwise in op.tags or op.overloadpacket in _JOINING
    dtype = dtypes.pop() if len(dtypes) == 1 and dtypes.issubset(_HALVES) and not promotes else None
    args, kwargs = map_leaves(lambda x: _gathered(x, dtype) if _is_shared(x) else x, (args, kwargs), DTensor)
    return op(*args, **kwargs)


def _gathered(shared: DTensor, dtype: torch.dtype | None) -> Tensor:
    mesh, axes = shared.device_mesh, _batch_axes_of(shared, shared._spec)
    whole = shared.full_tensor(
        grad_placements=[Partial() if axis in axes else Replicate() for axis in range(mesh.ndim)]
    )
    if whole.requires_grad and torch.is_grad_enabled():
        whole = whole.view_as(whole)
        whole.register_hook(functools.partial(_averaged, _divisor(whole, mesh.grid.size(axes))))
    return whole.to(whole.device if whole.is_meta else mesh.device, dtype if whole.is_floating_point() else None)


def _divisor(gathered: Tensor, batches: int) -> float:
    """That of the parameters which `gathered` was computed from."""
    chosen = {key: divisor for owner in owners for key, divisor in owner.divisors().items()}
    if not chosen:
        return batches
    found = {chosen.get(id(leaf), batches) for leaf in reading.leaves_behind(gathered.grad_fn)}
    if len(found) > 1:
        raise ShardwiseRuntimeError(
            f"A tensor of shape {tuple(gathered.shape)} comes from parameters whose gradients are divided by different "
            f"factors, {sorted(found)}, and meets an activation outside their modules. Give the modules the same "
            "set_gradient_divide_factor, or let each parameter meet the activation on its own."
        )
    return found.pop() if found else batches


def _averaged(count: float, gradient: Tensor | None) -> Tensor | None:
    """A second backward passes through undivided: gradients of a rank's own activations are all `count` too large."""
    if gradient is None:
        return None
    value = gradient.detach()
    return value / count + (gradient - value) if gradient.requires_grad else value / count
