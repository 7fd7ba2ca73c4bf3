"""Giving an existing tensor object other contents, so that ties, optimizers and hooks follow."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import formats, torch_private
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError
from shardwise.tensor.core import aliasing, history, leaf_hooks, reading, ties
from shardwise.tensor.core.meshes import endpoints
from shardwise.tensor.core.overrides import override
from shardwise.tensor.core.spec import Spec, make_spec, memory_order
from shardwise.tensor.dtensor import DTensor, wrap


def rebind(tensor: DTensor, local: Tensor, spec: Spec) -> None:
    """Makes `tensor` the wrapper of `local`."""
    torch_private.swap_tensor_impl(tensor, wrap(local, spec))
    tensor._local, tensor._spec, tensor._memo, tensor._grad_wrapper = local, spec, None, None
    vars(tensor).pop("_fetch", None)


def become(tensor: DTensor, value: DTensor) -> None:
    """Makes `tensor` an alias of `value`. A leaf that requires a gradient stays one, and keeps its gradient."""
    local, old, gradient = value._local, tensor._local, tensor.grad if tensor._local.is_leaf else None
    if old.is_leaf and old.requires_grad and local.grad_fn is None:
        local = _with_data(old, local) if value._layout == tensor._layout else _next_leaf(tensor, local)
    elif old.retains_grad and local.requires_grad:
        local.retain_grad()
    _alias(tensor, local, value._spec, value)
    if gradient is not None and local.is_leaf:
        _keep_gradient(tensor, gradient)


def _alias(tensor: DTensor, local: Tensor, spec: Spec, value: DTensor) -> None:
    """`rebind`, to a local tensor that shares memory with that of `value`."""
    rebind(tensor, local, spec)
    tensor._cell, tensor._mirror, tensor._offset = aliasing.cell_of(value), value._mirror, value._offset
    tensor._cell.has_views, tensor._history, tensor._cuts = True, value._history, value._cuts
    if tensor._cell.tie is not None:
        tensor._cell.tie.hold(tensor)
    if tensor._cell.wrappers is not None:
        tensor._cell.wrappers[id(tensor)] = tensor


def _next_leaf(tensor: DTensor, data: Tensor) -> Tensor:
    """The local tensor of a leaf whose layout changes. An earlier graph would give it gradients in the old one."""
    hooks = torch_private.hooks_of(tensor._local)
    if hooks[0]:
        raise ShardwiseRuntimeError(
            f"Cannot reshape a leaf of shape {tuple(tensor.shape)} in place: it has gradient hooks that expect that "
            f"shape, as {tensor.placements}. Register them afterwards."
        )
    tensor._local.register_hook(functools.partial(_refuse_earlier_graph, "a leaf of it was reshaped in place"))
    successor = data.detach().requires_grad_()
    _carry_hooks(hooks, successor)
    return successor


def _keep_gradient(tensor: DTensor, gradient: DTensor) -> None:
    """As in PyTorch, a leaf that changes shape keeps its old gradient, to which backward cannot add."""
    if gradient.shape == tensor.shape:
        tensor.grad = gradient
        return
    local, kept = tensor._local, torch.empty_like(tensor._local)
    local.grad = kept  # the setter checks the shape
    kept.data = gradient._local
    tensor._grad_wrapper = aliasing.view_of(gradient, kept, gradient._spec)
    owner, outdated, shapes = weakref.ref(local), weakref.ref(kept), (tuple(tensor.shape), tuple(gradient.shape))

    def refuse(_: Tensor) -> None:
        if outdated() is not None and getattr(owner(), "grad", None) is outdated():
            raise ShardwiseRuntimeError(
                f"A leaf of shape {shapes[0]} has a gradient of shape {shapes[1]}, from before it was reshaped in "
                "place. Set its grad to None before the next backward."
            )

    if local.requires_grad:
        local.register_hook(refuse)


def reshape_in_place(view: Callable[..., Any], tensor: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    """An operator such as `t_`, given its functional form. Even under `no_grad`, the tensor keeps its graph."""
    is_parameter, tracked = tensor.is_leaf and tensor.requires_grad, torch.is_grad_enabled()
    if is_parameter and tracked:
        raise ShardwiseRuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
    with torch.inference_mode(tensor.is_inference()), torch.set_grad_enabled(not is_parameter):
        value = view(tensor, *args, **kwargs)
    if not tracked and value.grad_fn is not None and _is_permuted(tensor, value):
        raise ShardwiseRuntimeError(
            f"Under no_grad, this moves the elements of a tensor of shape {tuple(tensor.shape)} behind the back of "
            "its graph, which would give each the gradient of another. Call it with gradients on, or detach() first."
        )
    become(tensor, value)
    return tensor


def _is_permuted(before: DTensor, after: DTensor) -> bool:
    steps = [[(size, stride) for size, stride in zip(x.shape, x.stride()) if size > 1] for x in (before, after)]
    moved = steps[0] != steps[1] or aliasing.offset_of(before) != aliasing.offset_of(after)
    return moved and before.shape == after.shape and before.numel() > 0


def set_data(tensor: DTensor, value: Tensor) -> None:
    """`tensor.data = value`. A value of the same shape takes the tensor's layout, as in any other write."""
    if not isinstance(value, Tensor):
        raise ShardwiseTypeError(f"A tensor's data has to be a tensor, not a {type(value).__name__}.")
    value = formats.values_of(value) if formats.format_of(tensor) else value
    formats.refuse_wrapper("Assigning it to a DTensor's .data", value)
    value = as_assigned(value, tensor._spec)
    old, given, resting = tensor._spec, value, None
    if value.shape == old.shape:
        value = alias_in_layout(value, make_spec(old.mesh, old.layout, None, value.dtype, value.device), tracked=False)
    else:
        tensor.grad = None  # the old gradient does not fit the new layout
    if not isinstance(value, DTensor):
        value = as_replicated(value, old)
    local = reading.local_of(value)
    sharding = getattr(tensor, "_sharding", None)  # FSDP's, which may keep the shard on the host, pinned
    if sharding is not None and (resting := sharding.to_rest(local.detach(), tensor.is_meta)) is not None:
        value = wrap(resting, value._spec.holding(resting))
    data = aliasing.data_of(value)
    aliasing.cell_of(tensor).tell_listeners()
    _alias(tensor, _with_data(tensor._local, data._local), data._spec.replace(batch_axes=old.batch_axes), data)
    if resting is not None or not tensor._layout.is_replicated:
        ties.tie(tensor, given)


def set_source(tensor: Tensor, source: Tensor) -> Tensor:
    """`tensor.set_(source)`: an assignment to `.data` that counts as a write."""
    if not isinstance(tensor, DTensor):
        raise ShardwiseRuntimeError(
            f"A plain tensor cannot share the memory of a DTensor of shape {tuple(source.shape)} that is not "
            "replicated. To take the values, pass set_ its full_tensor()."
        )
    if tensor.dtype != source.dtype:
        raise ShardwiseRuntimeError(f"Could not set tensor of type {source.dtype} to a tensor of type {tensor.dtype}.")
    if torch.is_grad_enabled() and (tensor.requires_grad or source.requires_grad):
        raise ShardwiseRuntimeError("set_ has no derivative. Call it under torch.no_grad(), or use copy_.")
    set_data(tensor, source)
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor._local)
    return tensor


def as_assigned(value: Tensor, spec: Spec) -> Tensor:
    """The plain tensor that `value` is a view of, if it is one and `spec` needs a copy, as in `vector_to_parameters`.

    A mirror would miss writes through `.data` or NumPy, and hold the whole tensor for good. A tie does neither.
    """
    if not isinstance(value, DTensor) or value._cell is None or not value._cell.is_plain or value._mirror is not None:
        return value
    is_whole = value._spec.mesh is spec.mesh and value._layout.is_replicated and value.shape == spec.shape
    return value._local if is_whole and not spec.layout.is_replicated else value


def alias_in_layout(value: Tensor, spec: Spec, tracked: bool) -> DTensor:
    """`value` in the layout of `spec`, for `.data =` and `.grad =`, after which a write to either shows in both.

    If that takes a copy, one of the two becomes a mirror of the other. It is `value` where possible, since that is
    most often a temporary, and a mirror that nobody uses costs nothing. A plain tensor cannot be one: see `ties.py`.
    """
    given = value if isinstance(value, DTensor) else as_replicated(value, spec)
    if given._spec.mesh is spec.mesh and given._layout == spec.layout and given.device == spec.device:
        return given
    same_ranks = set(given._spec.mesh.root.grid.ranks) == set(spec.mesh.root.grid.ranks)
    can_tie = given is value and same_ranks and given.device == spec.device
    order = memory_order(given.shape, given.stride()) if can_tie and spec.mesh.coordinate else None
    with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
        local = reading.conform(value, spec)
        dims = order or list(range(local.ndim))
        local = torch.empty_permuted(local.shape, dims, dtype=local.dtype, device=local.device).copy_(local)
    spec = spec.replace(strides=given.stride() if can_tie else None, is_shifted=False).holding(local)
    if not can_tie:
        result = history.copied(wrap(local, spec), given)
        if given is value:
            refuse_writes(aliasing.cell_of(given), aliasing.cell_of(result), _out_of_reach(given._spec, spec))
            refuse_writes(aliasing.cell_of(result), aliasing.cell_of(given), _out_of_reach(spec, given._spec))
        return result
    source, target = endpoints(given._spec, spec)
    with torch.no_grad():
        if aliasing.cell_of(given).has_views or given._grad_of is not None:  # views and autograd would not follow
            mirror = aliasing.Mirror(aliasing.data_of(given), source, target, local.data)
            return aliasing.view_of(given, local, spec.replace(is_shifted=given._spec.is_shifted), mirror)
        result = history.copied(wrap(local, spec), given)
        mirror = aliasing.Mirror(aliasing.data_of(result), target, source, given._local.data)
        given._cell, given._mirror, given._memo, given._history = result._cell, mirror, None, result._history
        return result


def _out_of_reach(here: Spec, there: Spec) -> str:
    return (
        f"A tensor of shape {tuple(here.shape)} on {here.mesh} was written to. An assignment to .data or .grad has "
        f"made it one with a tensor on {there.mesh}, which the write cannot reach. Assign a clone(), or use copy_."
    )


def refuse_writes(cell: aliasing.Cell, twin: aliasing.Cell, message: str) -> None:
    """For two copies that are one memory on one device and cannot be kept equal, for as long as both are held."""
    own, other, writes = weakref.ref(cell), weakref.ref(twin), cell.writes

    def refuse() -> None:
        written, copy = own(), other()
        if written is not None and copy is not None:
            refuse_writes(written, copy, message)
            if written.writes != writes:  # listeners also hear of the next assignment to `.data`
                raise ShardwiseRuntimeError(message)

    cell.listeners = (cell.listeners or {}) | {other: refuse}


def copy_in_layout(value: Tensor, spec: Spec) -> DTensor:
    """Its values, in new memory and tied to nothing."""
    local = reading.conform(value, spec).clone(memory_format=torch.contiguous_format)
    given = value if isinstance(value, DTensor) else as_replicated(value, spec)
    return history.copied(wrap(local, spec.holding(local)), given)


def as_replicated(plain: Tensor, neighbour: Spec) -> DTensor:
    """A plain tensor as a DTensor on the mesh of `neighbour`."""
    layout = neighbour.layout.replicated(neighbour.layout.mesh, plain.shape)
    spec = make_spec(neighbour.mesh, layout, plain.stride(), plain.dtype, plain.device)
    made = history.of_plain(plain, neighbour.mesh)
    return history.give(wrap(reading.shard_of_plain(plain, neighbour.mesh), spec), made)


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
            f"A plain tensor cannot take a DTensor of shape {tuple(value.shape)} as its .data. To take the "
            "values, use copy_() or full_tensor(). To shard a parameter, assign module.weight = nn.Parameter(dtensor)."
        )
    if type(value) in formats.GO_FIRST and type(tensor) is not type(value):  # it has no memory either
        raise ShardwiseRuntimeError(
            f"A tensor cannot take one of shape {tuple(value.shape)} that a stage of a pipeline has computed as its "
            ".data. To take the values, use copy_()."
        )
    with torch_private.DisableTorchFunctionSubclass():
        return original(tensor, value)


def keep_in_conversions(is_traceable: Any, tensor: Tensor) -> bool:
    """Wraps what `Module.to` asks before it swaps a parameter for a new one."""
    return not isinstance(tensor, DTensor) and is_traceable(tensor)


def adopt(parameter: Tensor, value: DTensor) -> None:
    """Turns a parameter or buffer into `value`, in place. Its attributes, hooks, format and gradient stay."""
    formats.strip(parameter)
    gradient, requires_grad = parameter.grad, parameter.requires_grad
    if isinstance(parameter, DTensor):
        if parameter._grad_history is not None:
            parameter._grad_history.handle.remove()
        hooks, local = torch_private.hooks_of(parameter._local), reading.local_of(value).detach()
        if hooks[0] and parameter._layout != value._layout:
            raise ShardwiseRuntimeError(
                f"Cannot lay out a parameter of shape {tuple(parameter.shape)} anew: it has gradient hooks that expect "
                f"{parameter.placements}. Register them after the last call that shards it."
            )
        _carry_hooks(hooks, local.requires_grad_(requires_grad))
        rebind(parameter, local, value._spec)
        parameter._cell = parameter._mirror = None
        _begin_history(parameter)
    else:
        hooks, successor = torch_private.hooks_of(parameter), wrap(reading.local_of(value).detach(), value._spec)
        if requires_grad and parameter.is_leaf and not parameter.is_inference():
            refuse = functools.partial(_refuse_earlier_graph, "its parameters were sharded")
            with torch.inference_mode(False):  # in which a leaf has no node
                torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(refuse)
        if isinstance(parameter, nn.Parameter):
            successor = nn.Parameter(successor, requires_grad)  # type: ignore[assignment]
        # As `torch.utils.swap_tensors` does, but that refuses a parameter that a graph or a weak reference holds.
        torch_private.swap_tensor_impl(parameter, successor.requires_grad_(requires_grad))
        parameter.__class__, successor.__class__ = DTensor, parameter.__class__
        vars(parameter).update(vars(successor))
        vars(successor).clear()  # it is now the plain parameter, which such a graph keeps alive
        _begin_history(parameter)  # type: ignore[arg-type]
        _carry_hooks(hooks, parameter)
    if gradient is not None:
        parameter.grad = copy_in_layout(gradient, parameter._spec.dual())  # type: ignore[attr-defined]


def _begin_history(parameter: DTensor) -> None:
    """Tells the parameters of a model apart, however their values were made."""
    if parameter._grad_history is not None:
        parameter._grad_history.handle.remove()
    parameter._grad_history = None
    aliasing.follow_gradient(history.numbered(parameter))


def _refuse_earlier_graph(event: str, gradients: Any) -> None:
    raise ShardwiseRuntimeError(f"This graph was recorded before {event}. Run the forward again.")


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
        is_users = leaf_hooks.any_in(after_accumulation)
        tensor.register_post_accumulate_grad_hook(leaf_hooks.UsersHook(after) if is_users else after)


@override(Tensor.detach_, torch.detach_)
def _detach_in_place(tensor: DTensor) -> DTensor:
    local = reading.local_of(tensor)
    gradient = tensor.grad if local.is_leaf or local.retains_grad else None
    try:
        local.detach_()  # in place, so that `p.grad.detach_()` reaches the gradient that `p` holds
    except RuntimeError:  # a view cannot be
        local = local.detach()
        local.grad = None if gradient is None else gradient._local
    rebind(tensor, local, tensor._spec)
    tensor._grad_wrapper = gradient
    return tensor


def take_over(meta: Tensor, real: Tensor) -> None:
    """Makes `meta` hold what `real` does. It stays the same object, so ties and optimizers follow."""
    if isinstance(meta, DTensor):
        meta.data = real
        return
    real = nn.Parameter(real, meta.requires_grad) if isinstance(meta, nn.Parameter) else real
    vars(real).update(vars(meta))
    torch.utils.swap_tensors(meta, real.requires_grad_(meta.requires_grad))
