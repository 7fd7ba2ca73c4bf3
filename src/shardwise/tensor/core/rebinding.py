"""Giving an existing tensor object other contents, so that ties, optimizers and hooks follow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError
from shardwise.tensor.core import aliasing, reading
from shardwise.tensor.core.overrides import override
from shardwise.tensor.core.spec import Spec, make_spec
from shardwise.tensor.dtensor import DTensor, wrap


def rebind(tensor: DTensor, local: Tensor, spec: Spec) -> None:
    """Makes `tensor` the wrapper of `local`."""
    torch_private.swap_tensor_impl(tensor, wrap(local, spec))
    tensor._local, tensor._spec, tensor._memo, tensor._grad_wrapper = local, spec, None, None


def become(tensor: DTensor, value: DTensor) -> None:
    """Makes `tensor` an alias of `value`. A leaf that requires a gradient stays that leaf."""
    local = value._local
    if tensor._local.is_leaf and tensor._local.requires_grad and local.grad_fn is None:
        local = _with_data(tensor._local, local)
    rebind(tensor, local, value._spec)
    tensor._cell, tensor._mirror = aliasing.cell_of(value), value._mirror


def set_data(tensor: DTensor, value: Tensor) -> None:
    """`tensor.data = value`. A value of the same shape takes the tensor's layout, as in any other write."""
    if not isinstance(value, Tensor):
        raise ShardwiseTypeError(f"A tensor's data has to be a tensor, not a {type(value).__name__}.")
    old, value = tensor._spec, value.detach()
    if not isinstance(value, DTensor):
        value = as_replicated(value, old)
    if value.shape == old.shape and (value._spec.mesh is not old.mesh or value._layout != old.layout):
        spec = make_spec(old.mesh, old.layout, None, value.dtype, value.device)
        value = wrap(reading.conform(value, spec).clone(memory_format=torch.contiguous_format), spec)
    if value.shape != old.shape:
        tensor.grad = None  # the old gradient does not fit the new layout
    spec = value._spec.replace(batch_axes=old.batch_axes)
    rebind(tensor, _with_data(tensor._local, reading.local_of(value)), spec)
    tensor._cell, tensor._mirror = aliasing.cell_of(value), None


def as_replicated(plain: Tensor, neighbour: Spec) -> DTensor:
    """A plain tensor as a DTensor on the mesh of `neighbour`."""
    layout = neighbour.layout.replicated(neighbour.layout.mesh, plain.shape)
    spec = make_spec(neighbour.mesh, layout, plain.stride(), plain.dtype, plain.device)
    return wrap(reading.shard_of_plain(plain, neighbour.mesh), spec)


def _with_data(local: Tensor, data: Tensor) -> Tensor:
    if torch_private.has_compatible_shallow_copy_type(local, data):
        local.data = data
        return local
    successor = data.detach().requires_grad_(local.requires_grad)  # as from meta to a real device
    _carry_hooks(torch_private.hooks_of(local), successor)
    return successor


@override(torch_private.has_compatible_shallow_copy_type)
def _can_set_data(tensor: Tensor, value: Tensor) -> bool:
    """`Module.to` and `to_empty` ask this. Yes makes them assign `.data`, which keeps the parameter."""
    return isinstance(tensor, DTensor)


def refuse_as_plain_data(original: Any, tensor: Tensor, value: Tensor) -> bool:
    """Wraps the operator that C++ asks, and nothing else, before it does `tensor.data = value`."""
    if isinstance(value, DTensor) and not isinstance(tensor, DTensor):
        raise ShardwiseRuntimeError(
            f"A plain tensor cannot take a DTensor of shape {tuple(value.shape)} as its .data. To shard a "
            "parameter, assign module.weight = nn.Parameter(dtensor). To take the values, use full_tensor()."
        )
    with torch_private.DisableTorchFunctionSubclass():
        return original(tensor, value)


def keep_in_conversions(is_traceable: Any, tensor: Tensor) -> bool:
    """Wraps what `Module.to` asks before it swaps a parameter for a new one."""
    return not isinstance(tensor, DTensor) and is_traceable(tensor)


def adopt(parameter: Tensor, value: DTensor) -> None:
    """Turns a parameter or buffer into `value`, in place. Its attributes, hooks and gradient come along."""
    gradient, requires_grad = parameter.grad, parameter.requires_grad
    if isinstance(parameter, DTensor):
        hooks, local = torch_private.hooks_of(parameter._local), reading.local_of(value).detach()
        if hooks[0] and parameter._layout != value._layout:
            raise ShardwiseRuntimeError(
                f"Cannot lay out a parameter of shape {tuple(parameter.shape)} anew: it has gradient hooks that expect "
                f"{parameter.placements}. Register them after the last call that shards it."
            )
        _carry_hooks(hooks, local.requires_grad_(requires_grad))
        rebind(parameter, local, value._spec)
        parameter._cell = parameter._mirror = None
    else:
        hooks, successor = torch_private.hooks_of(parameter), wrap(reading.local_of(value).detach(), value._spec)
        if requires_grad and parameter.is_leaf and not parameter.is_inference():
            torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(_refuse_earlier_graph)
        if isinstance(parameter, nn.Parameter):
            successor = nn.Parameter(successor, requires_grad)  # type: ignore[assignment]
        # As `torch.utils.swap_tensors` does, but that refuses a parameter that a graph or a weak reference holds.
        torch_private.swap_tensor_impl(parameter, successor.requires_grad_(requires_grad))
        parameter.__class__, successor.__class__ = DTensor, parameter.__class__
        vars(parameter).update(vars(successor))
        vars(successor).clear()  # it is now the plain parameter, which such a graph keeps alive
        _carry_hooks(hooks, parameter)
    if gradient is not None:
        parameter.grad = gradient
        parameter.grad = parameter.grad.clone()  # a slice would keep the whole gradient alive


def _refuse_earlier_graph(gradients: Any) -> None:
    raise ShardwiseRuntimeError("This graph was recorded before its parameters were sharded. Run the forward again.")


def _carry_hooks(hooks: tuple[Any, Any], tensor: Tensor) -> None:
    """Runs the hooks from their own dicts, so that the handles to them still work."""
    on_gradient, after_accumulation = hooks
    if not tensor.requires_grad:
        return

    def run_all(table: dict[int, Callable[[Any], Any]], value: Any) -> Any:
        for hook in list(table.values()) if value is not None else ():
            replaced = hook(value)
            value = value if replaced is None else replaced
        return value

    def after(accumulated: Tensor) -> None:
        run_all(after_accumulation, accumulated)

    if on_gradient:
        tensor.register_hook(lambda gradient: run_all(on_gradient, gradient))
    if after_accumulation:
        tensor.register_post_accumulate_grad_hook(after)


@override(Tensor.detach_, torch.detach_)
def _detach_in_place(tensor: DTensor) -> DTensor:
    local = reading.local_of(tensor)
    # In place where no view shares the local tensor, so that `p.grad.detach_()` reaches the gradient that `p` holds.
    if tensor._cell is None:
        with contextlib.suppress(RuntimeError):  # a view cannot be detached in place
            local.detach_()
    rebind(tensor, local.detach() if local.requires_grad else local, tensor._spec)
    return tensor


def take_over(meta: Tensor, real: Tensor) -> None:
    """Makes `meta` hold what `real` does. It stays the same object, so ties and optimizers follow."""
    if isinstance(meta, DTensor):
        meta.data = real
        return
    real = nn.Parameter(real, meta.requires_grad) if isinstance(meta, nn.Parameter) else real
    vars(real).update(vars(meta))
    torch.utils.swap_tensors(meta, real.requires_grad_(meta.requires_grad))
