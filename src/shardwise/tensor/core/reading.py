"""Reading a DTensor's values as a plain tensor: this rank's shard, the shard of another layout, or the whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseValueError
from shardwise.base.modes import state
from shardwise.base.scope import Scope, scoped
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.comm.redistribute.moves import between
from shardwise.layout.layout import Layout
from shardwise.tensor.core import aliasing, history, strictness
from shardwise.tensor.core.meshes import endpoints
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor, is_dynamos, wrap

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
        if node is not None and is_dynamos(tensor):
            gradient = tensor._local.grad
            with torch.enable_grad():
                tensor._local = tensor._local.requires_grad_().clone()
            tensor._local.grad = gradient
        elif node is not None:
            _check_ends_in_plain_tensors(node)
            with torch.enable_grad():
                tensor._local = native_apply.__get__(None, _Bridge)(tensor)
        elif wanted and torch_private.base_of(tensor._local) is tensor._local:  # a view follows `detach_` of its base
            # Only the wrapper requires a gradient when `checkpoint` unpacks a saved input. Its local tensor must too,
            # or the recomputation would save fewer tensors than the forward did.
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
        return wrap(gradient.detach(), ctx.spec.dual().holding(gradient))


def follow_graph(copy: DTensor, original: Tensor) -> None:
    """`original` has begun or ceased to require a gradient. Its `copy` keeps its memory, and does the same."""
    if copy._local is not original:
        with torch.enable_grad():
            local = copy._local.detach()
            copy._local = _Join.apply(conform(original, copy._spec), [local]) if original.requires_grad else local
    copy._memo = None


class _Join(torch.autograd.Function):
    """The graph of `source`, on other memory with the same values."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, memory: list[Tensor]) -> Tensor:
        return memory[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def spec_or_none(value: Any) -> Spec | None:
    return value._spec if isinstance(value, DTensor) else None


def unwrap(value: Any) -> Any:
    """Like `local_of`, for any value. It joins the graphs even where gradients are off, as in a Function's forward."""
    if not isinstance(value, DTensor):
        return value
    if not is_dynamos(value):
        local_of(value)
    return bridged(value)


def set_requires_grad(tensor: DTensor, value: bool) -> None:
    local = bridged(tensor)
    if tensor._grad_keeper is not None:
        tensor._grad_keeper.before_requires_grad(local, value)
    local.requires_grad_(value)
    aliasing.follow_gradient(tensor)
    with _raw():
        if _raw_grad_fn(tensor) is None:
            _raw_requires_grad.__set__(tensor, value)


def relayout(tensor: DTensor, layout: Layout) -> DTensor:
    """`tensor` in any `layout` on its mesh, to be read only: the result may be shared with other readers."""
    spec = tensor._spec
    if layout == spec.layout:
        return tensor
    local_of(tensor)
    moves = aliasing.route(spec.layout, layout, spec.mesh.rank, spec.device)
    if state.strict and any(move.communicates for move in moves):
        strictness.refuse_move(tensor, layout)
    return history.copied(wrap(aliasing.fetch(tensor, moves), spec.with_layout(layout)), tensor)


def whole(tensor: DTensor) -> Tensor:
    """The global value, to be read only."""
    spec = tensor._spec
    if spec.mesh.coordinate is None:
        raise ShardwiseRuntimeError(
            f"Rank {spec.mesh.rank} is outside {spec.mesh}, so it cannot read the values of this tensor of shape "
            f"{tuple(spec.shape)}. Redistribute it to a mesh that holds this rank, or read it on the others only."
        )
    return local_of(relayout(tensor, Layout.replicated(spec.layout.mesh, spec.shape)))


@scoped(lambda value, spec: Scope(mesh=spec.mesh))
def conform(value: Tensor, spec: Spec) -> Tensor:
    """This rank's shard of `value`, distributed or plain, in the layout and on the device of `spec`."""
    if value.shape != spec.shape:
        raise ShardwiseValueError(f"Expected a tensor of shape {tuple(spec.shape)}, and got {tuple(value.shape)}.")
    if isinstance(value, DTensor):
        local, (source, target) = local_of(value), endpoints(value._spec, spec)
    else:
        local, source, target = (
            shard_of_plain(value, spec.mesh),
            Layout.replicated(spec.layout.mesh, spec.shape),
            spec.layout,
        )
    move = between(source, target, spec.mesh.rank, local.device, spec.device)
    if move is None:
        return local
    return aliasing.moved(value, move, local) if isinstance(value, DTensor) else move(local)


def shard_of_plain(plain: Tensor, mesh: DeviceMesh) -> Tensor:
    """A plain tensor counts as replicated: it is its own shard, except outside the mesh."""
    return plain if mesh.coordinate is not None else plain.flatten()[:0]
