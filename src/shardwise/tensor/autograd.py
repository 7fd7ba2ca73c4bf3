"""Autograd's surface on a DTensor. The graph is on the local tensors, so each call is passed on to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseNotImplementedError, ShardwiseRuntimeError
from shardwise.tensor import redistribute
from shardwise.tensor.compiler import traced
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.overrides import override
from shardwise.tensor.spec import Spec

native_apply = torch_private.native_apply()
_raw = torch_private.DisableTorchFunctionSubclass
_raw_grad_fn = torch_private.TensorBase.grad_fn.__get__
_raw_requires_grad = torch_private.TensorBase.requires_grad


def local_of(tensor: DTensor) -> Tensor:
    """The local tensor, up to date and with its whole graph. Anything that reads values starts here."""
    if tensor._mirror is not None:
        tensor._mirror.refresh()
    local = tensor._local
    return local if local.requires_grad or not torch.is_grad_enabled() else bridged(tensor)


def bridged(tensor: DTensor) -> Tensor:
    """The local tensor, joined to any graph that C++ autograd has recorded on the wrapper.

    A reentrant checkpoint of a plain input through sharded weights leaves such a graph.
    """
    if not tensor._local.requires_grad:
        with _raw():
            node, wanted = _raw_grad_fn(tensor), _raw_requires_grad.__get__(tensor)
        if node is not None and traced.is_dynamos(tensor):
            with torch.enable_grad():
                tensor._local = tensor._local.requires_grad_().clone()
        elif node is not None:
            _check_ends_in_plain_tensors(node)
            with torch.enable_grad():
                tensor._local = native_apply.__get__(None, _Bridge)(tensor)
        elif wanted:  # a checkpoint's input, as saved-tensor hooks unpack it: recomputation must save what forward did
            tensor._local = tensor._local.detach().requires_grad_()
    return tensor._local


def _check_ends_in_plain_tensors(root: Any) -> None:
    if any(isinstance(leaf, DTensor) for leaf in leaves_behind(root)):
        raise ShardwiseRuntimeError(
            f"{root.name()} was applied to a DTensor behind Shardwise's back, so its gradient would be lost. "
            "If it is an autograd.Function whose apply was bound early, import shardwise before it. "
            "If it is a C++ extension, call it through shardwise.local_map."
        )


def leaves_behind(root: Any) -> Iterator[Tensor]:
    """The tensors into which backward would accumulate, starting at the node `root`."""
    nodes, seen = [root], {None, root}
    while nodes:
        for node, _ in nodes.pop().next_functions:
            if node not in seen:
                seen.add(node)
                nodes.append(node)
                if hasattr(node, "variable"):
                    yield node.variable


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: DTensor) -> Tensor:
        ctx.spec = wrapper._spec
        return wrapper._local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor | None:
        return wrap_gradient(gradient.detach(), ctx.spec)


def wrap_gradient(local: Tensor | None, spec: Spec | None) -> Tensor | None:
    """The gradient of a tensor of `spec`, or of a plain one if that is None, from its local part."""
    return local if local is None or spec is None else wrap(local, spec.dual().holding(local))


def unwrap_gradient(gradient: Any, spec: Spec | None) -> Any:
    """The inverse of `wrap_gradient`, for a gradient in any layout."""
    if gradient is None:
        return None
    if spec is None:
        return redistribute.whole(gradient) if isinstance(gradient, DTensor) else gradient
    if gradient.shape != spec.shape:
        raise ShardwiseRuntimeError(
            f"A tensor of shape {tuple(spec.shape)} got a gradient of shape {tuple(gradient.shape)}. "
            "A gradient has the global shape of its tensor."
        )
    return redistribute.conform(gradient, spec.dual())


def spec_or_none(value: Any) -> Spec | None:
    return value._spec if isinstance(value, DTensor) else None


def unwrap(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    if not traced.is_dynamos(value):
        local_of(value)
    return bridged(value)


def set_requires_grad(tensor: DTensor, value: bool) -> None:
    bridged(tensor).requires_grad_(value)
    with _raw():
        if _raw_grad_fn(tensor) is None:
            _raw_requires_grad.__set__(tensor, value)


def set_grad(tensor: DTensor, value: Tensor | None) -> None:
    if value is None:
        tensor._local.grad = tensor._grad_wrapper = None
        return
    local = tensor._local.grad = unwrap(value) if traced.is_dynamos(tensor) else unwrap_gradient(value, tensor._spec)
    tensor._grad_wrapper = value if isinstance(value, DTensor) and value._local is local else None


def register_hook(tensor: DTensor, hook: Callable[[Any], Tensor | None]) -> RemovableHandle:
    spec = tensor._spec  # not the tensor, which the hook would keep alive through its own graph

    def on_local(local: Tensor | None) -> Tensor | None:
        return None if local is None else unwrap_gradient(hook(wrap_gradient(local, spec)), spec)

    return unwrap(tensor).register_hook(on_local)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _roots(outputs: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    """The local tensors at which backward starts, and their gradients."""
    outputs = _as_tuple(outputs)
    gradients = (None,) * len(outputs) if gradients is None else _as_tuple(gradients)
    if len(gradients) != len(outputs):
        raise ShardwiseRuntimeError(f"Got {len(outputs)} tensors and {len(gradients)} gradients. Give one for each.")
    roots, seeds = [unwrap(output) for output in outputs], []
    for output, root, gradient in zip(outputs, roots, gradients):
        if gradient is not None or not isinstance(output, DTensor):
            seeds.append(unwrap_gradient(gradient, spec_or_none(output)))
        elif output.numel() != 1 or output.is_complex():
            raise ShardwiseRuntimeError(
                "grad can be implicitly created only for real scalar outputs, and this one is "
                f"{output.dtype} of shape {tuple(output.shape)}. Reduce it, or pass its gradient."
            )
        elif output._layout.marked:
            seeds.append(unwrap_gradient(root.new_ones(output.shape), output._spec))
        else:
            seeds.append(torch.ones_like(root))
    return roots, seeds


@override(torch_private.make_dual)
def _refuse_forward_mode(*args: Any, **kwargs: Any) -> None:
    raise ShardwiseNotImplementedError("Forward-mode AD does not work on DTensors. Use torch.autograd.functional.jvp.")


@override(Tensor.backward)
def _tensor_backward(tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(tensor, gradient, **options)


@override(torch.autograd.backward)
def _backward(tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any) -> None:
    if inputs is not None:
        inputs = inputs.values() if isinstance(inputs, dict) else [inputs] if isinstance(inputs, Tensor) else inputs
        inputs = [unwrap(value) for value in inputs]
    torch.autograd.backward(*_roots(tensors, grad_tensors), inputs=inputs, **options)


@override(torch.autograd.grad)
def _grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Tensor | None, ...]:
    if options.get("is_grads_batched"):
        raise ShardwiseRuntimeError("is_grads_batched does not work on DTensors. Call grad once for each vector.")
    roots, seeds = _roots(outputs, grad_outputs)
    gradients = torch.autograd.grad(roots, [unwrap(value) for value in inputs], seeds, **options)
    return tuple(wrap_gradient(gradient, spec_or_none(value)) for gradient, value in zip(gradients, inputs))
