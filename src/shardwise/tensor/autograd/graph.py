"""Autograd's surface on a DTensor. The graph is on the local tensors, so each call is passed on to them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import torch_private
from shardwise.base.arguments import leaves
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.collectives import subject
from shardwise.comm.collectives.subject import Subject
from shardwise.tensor.core import aliasing, history, leaf_hooks, reading, rebinding, ties
from shardwise.tensor.core.overrides import override
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor, as_sparse, held_by, is_dynamos, wrap

_mirror_hooks = WeakIdKeyDictionary()  # by local leaf: see `_keep_in_step`


class Owner(NamedTuple):
    """Whose `.grad` a DTensor is."""

    local: weakref.ref[Tensor]
    followed: aliasing.GradientHistory | None
    assigned: weakref.ref[Tensor] | None = None  # what the user assigned to `.grad`, if the DTensor only stands for it


def wrap_gradient(local: Tensor | None, spec: Spec | None) -> Tensor | None:
    """The gradient of a tensor of `spec`, or of a plain one if that is None, from its local part."""
    return local if local is None or spec is None else as_sparse(wrap(local, spec.dual().holding(local)))


def unwrap_gradient(gradient: Any, spec: Spec | None) -> Any:
    """The inverse of `wrap_gradient`, for a gradient in any layout."""
    if gradient is None:
        return None
    if spec is None:
        return reading.whole(gradient) if isinstance(gradient, DTensor) else gradient
    _check_shape(gradient, spec)
    return reading.conform(gradient, spec.dual())


def _check_shape(gradient: Tensor, spec: Spec) -> None:
    if gradient.shape != spec.shape:
        raise ShardwiseRuntimeError(
            f"A tensor of shape {tuple(spec.shape)} got a gradient of shape {tuple(gradient.shape)}. "
            "A gradient has the global shape of its tensor."
        )


def wrap_grad(tensor: DTensor, local: Tensor) -> DTensor:
    """What `tensor.grad` is, around the gradient of its local tensor."""
    gradient, followed = as_sparse(wrap(local, tensor._spec.dual().holding(local))), tensor._grad_history
    gradient._grad_of = Owner(weakref.ref(tensor._local), followed)
    if followed is not None:
        gradient._cell, gradient._history = followed.cell, followed.offset
        if followed.cell.tie is not None:
            followed.cell.tie.hold(gradient)
    elif not tensor._local.is_leaf:
        gradient._history = history.mix(history.of(tensor), 1)
    _list_wrapper(tensor, gradient)
    return gradient


def _list_wrapper(tensor: DTensor, gradient: DTensor) -> None:
    """FSDP may put off adding to a gradient, and must then hear of each use of it: see `inner.wrappers_of_grad`."""
    if "_sharding" in vars(tensor) and not is_dynamos(tensor):
        cell = aliasing.cell_of(gradient)
        if cell.wrappers is None and not cell.has_views and cell.tie is None:
            cell.wrappers = weakref.WeakValueDictionary()
        if cell.wrappers is not None:
            cell.wrappers[id(gradient)] = gradient


def set_grad(tensor: DTensor, value: Tensor | None) -> None:
    followed = tensor._grad_history
    if value is None:
        if followed is not None:
            followed.restart()
        tensor._local.grad = tensor._grad_wrapper = None
        return
    if is_dynamos(tensor):
        tensor._local.grad = reading.unwrap(value)
        tensor._grad_wrapper = value if isinstance(value, DTensor) else None
        return
    _check_shape(value, tensor._spec)
    given, value = value, rebinding.as_assigned(value, tensor._spec.dual())
    gradient = rebinding.alias_in_layout(value, tensor._spec.dual(), tracked=True)
    if "_sharding" in vars(tensor) and gradient is not tensor._grad_wrapper:
        cell = aliasing.cell_of(gradient)
        if cell.wrappers is not None or not isinstance(value, DTensor):  # another parameter's too, or a plain tensor
            cell.wrappers, cell.has_views = None, True
    tensor._local.grad, tensor._grad_wrapper = reading.local_of(gradient), gradient
    is_same = gradient is given or gradient._local is given or gradient._spec.mesh.coordinate is None
    gradient._grad_of = Owner(weakref.ref(tensor._local), followed, None if is_same else weakref.ref(given))
    if followed is not None:
        followed.cell, followed.offset = aliasing.cell_of(gradient), gradient._history
    if not gradient._layout.is_replicated:
        aliasing.cell_of(gradient)
        ties.tie(gradient, value)
    _list_wrapper(tensor, gradient)
    is_copy = gradient._mirror is not None or getattr(gradient._cell, "tie", None) is not None
    if is_copy and tensor._local.is_leaf and tensor._local.requires_grad:
        _keep_in_step(tensor._local, gradient, followed)


def follow_new_data(gradient: DTensor, data: Tensor) -> None:
    """After `x.grad.data = data`. Backward then adds to `data`, and what was assigned to `x.grad` has it too."""
    owner: Any = gradient._grad_of
    assigned, leaf = _still_assigned(gradient, owner), owner.local()
    if isinstance(assigned, DTensor):
        assigned.data = gradient
    elif assigned is not None and not isinstance(data, DTensor):
        assigned.data = data
    elif assigned is not None:
        assigned.data = reading.whole(gradient).detach()
        if not gradient._layout.is_replicated:
            ties.tie(gradient, assigned)
    is_mirrored = any(getattr(x, "_mirror", None) is not None for x in (gradient, data, assigned))
    if is_mirrored and gradient._layout.is_replicated:
        aliasing.lend(gradient)  # its local tensor may be the plain one that was assigned
    if (is_mirrored or aliasing.cell_of(gradient).tie) and leaf is not None and leaf.is_leaf and leaf.requires_grad:
        _keep_in_step(leaf, gradient, owner.followed, is_mirrored)


def _still_assigned(gradient: DTensor, owner: Owner) -> Tensor | None:
    """When the program drops it may differ by rank, so the ranks ask each other."""
    if owner.assigned is None:
        return None
    assigned = owner.assigned()
    held = gradient._spec.mesh.everyone.exchange(b"1" * (assigned is not None), "of an assigned tensor")
    if not any(held):
        gradient._grad_of = owner._replace(assigned=None)
    elif not all(held):
        raise ShardwiseRuntimeError(
            f"The .data of a gradient of shape {tuple(gradient.shape)} was assigned to, and only some ranks still hold "
            "the tensor that was assigned to that .grad. Assign its clone(), or delete it on all ranks."
        )
    return assigned


def _keep_in_step(
    leaf: Tensor, gradient: DTensor, followed: aliasing.GradientHistory | None, has_mirrors: bool = False
) -> None:
    """Backward adds to a gradient without dispatch. If that is a copy, it is read before and written back after."""
    held, owner = weakref.ref(gradient), weakref.ref(leaf)

    def if_assigned(action: Callable[[DTensor], object], _: Tensor) -> None:
        gradient = held()
        if gradient is not None and getattr(owner(), "grad", None) is gradient._local:
            action(gradient)

    def write_back(gradient: DTensor) -> None:
        if gradient._mirror is not None or has_mirrors:
            aliasing.note_write(gradient)
        elif (tie := aliasing.cell_of(gradient).tie) is not None and not (followed and followed.is_idle()):
            tie.note_accumulation()

    for handle in _mirror_hooks.pop(leaf, ()):
        handle.remove()
    _mirror_hooks[leaf] = (
        leaf.register_hook(functools.partial(if_assigned, reading.local_of)),
        leaf.register_post_accumulate_grad_hook(functools.partial(if_assigned, write_back)),
    )


def note_computed(gradient: Any, spec: Spec | None = None) -> None:
    """In backward: what the user's code has done to a gradient joins the histories of those that follow.

    Given the `spec` of its tensor, so do the values of a plain gradient, which counts as replicated.
    """
    if isinstance(gradient, DTensor) and history.of(gradient):
        subject.add_source(history.subject_of(gradient))
    elif spec is not None and type(gradient) is Tensor:
        subject.add_source((history.of_plain(gradient, spec.mesh), spec.layout.mesh))


def register_hook(tensor: DTensor, hook: Callable[[Any], Tensor | None]) -> RemovableHandle:
    spec = tensor._spec  # not the tensor, which the hook would keep alive through its own graph
    followed = tensor._grad_history

    def on_local(local: Tensor | None) -> Tensor | None:
        if local is None:
            return None
        given = wrap_gradient(local, spec)
        result = hook(given)
        if followed is None or not followed.is_by_hand:  # else other ranks do not run the hook
            note_computed(given if result is None else result)
        return unwrap_gradient(result, spec)

    return reading.unwrap(tensor).register_hook(leaf_hooks.UsersHook(on_local))


def register_plain_hook(plain: Tensor, spec: Spec, hook: Callable[[Any], Tensor | None]) -> RemovableHandle:
    """For a hook that was written for a copy of `plain` with `spec`, on that device and among other DTensors."""
    device = plain.device

    def on_plain(gradient: Tensor | None) -> Tensor | None:
        result = None if gradient is None else unwrap_gradient(hook(gradient.to(spec.device)), None)
        return None if result is None else result.to(device)

    return plain.register_hook(on_plain)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _roots(outputs: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    """The local tensors at which backward starts, and their gradients."""
    outputs = _as_tuple(outputs)
    gradients = (None,) * len(outputs) if gradients is None else _as_tuple(gradients)
    if len(gradients) != len(outputs):
        raise ShardwiseRuntimeError(f"Got {len(outputs)} tensors and {len(gradients)} gradients. Give one for each.")
    roots, seeds = [reading.unwrap(output) for output in outputs], []
    for output, root, gradient in zip(outputs, roots, gradients):
        if gradient is not None or not isinstance(output, DTensor):
            seeds.append(unwrap_gradient(gradient, reading.spec_or_none(output)))
        elif output.numel() != 1 or output.is_complex():
            raise ShardwiseRuntimeError(
                "grad can be implicitly created only for real scalar outputs, and this one is "
                f"{output.dtype} of shape {tuple(output.shape)}. Reduce it, or pass its gradient."
            )
        elif output._layout.reduced:
            seeds.append(unwrap_gradient(root.new_ones(output.shape), output._spec))
        else:
            seeds.append(torch.ones_like(root))
    return roots, seeds


def _sources(outputs: Any, gradients: Any) -> list[Subject]:
    """The histories of where a backward pass starts. The gradients that it makes take them on."""
    sources = [history.source_of(x) for x in leaves((outputs, gradients), DTensor)]
    for output, gradient in zip(_as_tuple(outputs), _as_tuple(gradients)):
        if isinstance(output, DTensor) and type(gradient) is Tensor:
            sources.append((history.of_plain(gradient, output.device_mesh), output._layout.mesh))
    return sources


@override(Tensor.backward)
def _tensor_backward(tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(tensor, gradient, **options)


@override(torch.autograd.backward)
def _backward(tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any) -> None:
    if inputs is not None:
        inputs = inputs.values() if isinstance(inputs, dict) else [inputs] if isinstance(inputs, Tensor) else inputs
        inputs = [reading.unwrap(_meant(value)) for value in inputs]
    run = functools.partial(torch.autograd.backward, *_roots(tensors, grad_tensors), inputs=inputs, **options)
    subject.starting_backward(_sources(tensors, grad_tensors), run)


@override(torch.autograd.grad)
def _grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Tensor | None, ...]:
    if options.get("is_grads_batched"):
        raise ShardwiseRuntimeError("is_grads_batched does not work on DTensors. Use torch.func's vmap and vjp.")
    roots, seeds = _roots(outputs, grad_outputs)
    inputs = [meant if _may_differ(meant := _meant(x), x) else x for x in inputs]
    run = functools.partial(torch.autograd.grad, roots, [reading.unwrap(value) for value in inputs], seeds, **options)
    return subject.starting_backward(_sources(outputs, grad_outputs), lambda: tuple(map(_gradient_of, inputs, run())))


def _meant(value: Any) -> Any:
    original = value._meant() if isinstance(value, DTensor) else None
    return value if original is None else original


def _may_differ(original: Tensor, copy: Any) -> bool:
    """Within the call and without hooks, the gradient of a moved input is the same, and need not be moved back."""
    if original is copy:
        return False
    return getattr(copy._original, "is_lasting", False) or bool(torch_private.hooks_of(held_by(original))[0])


def _gradient_of(value: Any, local: Tensor | None) -> Tensor | None:
    """A result of `autograd.grad`, while the sources of its pass are known."""
    gradient = wrap_gradient(local, reading.spec_or_none(value))
    if isinstance(gradient, DTensor) and isinstance(value, DTensor):
        history.give(gradient, history.mix(subject.audience_of(value._layout.mesh).history(), history.of(value)))
    return gradient
