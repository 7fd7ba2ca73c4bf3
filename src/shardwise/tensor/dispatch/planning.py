"""From an operator and its operands to a plan: by its rule, else by its decomposition, else by gathering."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import Args, Kwargs, invoke, leaves, map_leaves, substitute
from shardwise.base.dispatch_state import without_modes
from shardwise.base.lowering import phase
from shardwise.base.schema import schema_of
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.layout import Layout
from shardwise.rules import registry
from shardwise.rules.form import Call, Function, Misfit, Operand, Rule, Site
from shardwise.rules.solver import Solution, solve
from shardwise.tensor.core import aliasing, gathering, reading, rebinding
from shardwise.tensor.core.gathering import GatherWarning as GatherWarning  # the released name
from shardwise.tensor.core.gathering import run_whole as run_whole
from shardwise.tensor.core.meshes import common_mesh, layout_on
from shardwise.tensor.dispatch import data_parallel, empties
from shardwise.tensor.dispatch.interception import Interception, NeedsWholeOperands
from shardwise.tensor.dispatch.plans import LocalPlan, OperatorPlan, ViewPlan, WritePlan
from shardwise.tensor.dtensor import DTensor, wrap

aten = torch.ops.aten
_FIXED_SHAPE = ("linear", "matmul", "mm", "bmm", "cat", "sum", "mean", "scaled_dot_product_attention")
# Where these have nothing to do they return the very object, whose `.grad` and `is_leaf` a view would lack.
_MAY_RETURN_SELF: dict[Any, Function] = {
    **dict.fromkeys([aten.positive, aten.real, aten.flatten], lambda x, *_, **__: x),
    aten.resolve_conj: lambda x: x.clone() if x.is_conj() else x,  # a spec has neither bit
    aten.resolve_neg: lambda x: x.clone() if x.is_neg() else x,
}
_RESIZED = (
    "A resize_ has moved a sharded tensor to new memory, and a view from before that is still held, so a write to one "
    "cannot reach the other. Delete the view, or make a new tensor instead of resizing."
)
_composite_kernel = functools.cache(torch_private.composite_kernel)


def plan(op: Any, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> OperatorPlan:
    return without_modes(_plan, op, args, kwargs, tensors)


def _plan(op: Any, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> OperatorPlan:
    schema, specs = schema_of(op), [x._spec for x in tensors if isinstance(x, DTensor)]
    # Three cases come before any rule: a copy between meshes, FSDP's own batches, and operators such as `t_`.
    if op is aten.copy_.default and len(specs) == 2 and _apart(*specs):
        return OperatorPlan(_copy_between_meshes)
    if any(spec.batch_axes for spec in specs) and (per_rank := data_parallel.per_rank_form(op, args, kwargs)):
        made = OperatorPlan(per_rank)
        made.has_own_batch = True
        return made
    mesh = common_mesh(specs, op)
    operands = [operand_of(x, mesh) for x in tensors]
    replicated = all(operand.layout.is_replicated for operand in operands)
    if schema.rebinds and (rebinder := _rebinder(op, replicated)):
        return OperatorPlan(rebinder)
    given, keywords = substitute((args, kwargs), operands)
    call = Call(op, operands, schema.by_name(given, keywords))
    if schema.may_view:
        _view_on_meta(call, args, kwargs, tensors)
        if op.overloadpacket in _MAY_RETURN_SELF and call.viewed and call.viewed[0] is _meta(tensors[0]):
            return OperatorPlan(_MAY_RETURN_SELF[op.overloadpacket])
    # The rule, which replicated operands do not need.
    entry = registry.find(op)
    asked = entry if entry and (entry.always or call.viewed or not replicated) else None
    try:
        found = asked.function(call) if asked else None
        if isinstance(found, Rule):
            return ruled_plan(call, mesh, found)
    except Misfit:
        _raise_as_pytorch_would(op, args, kwargs, tensors)
        return _gathering_plan(call, mesh, any_floats=False)
    if found is not None:
        return OperatorPlan(found)
    # Without one: PyTorch's decomposition, or else gathering.
    if not replicated and (composite := _composite_kernel(op)):
        return OperatorPlan(functools.partial(decompose, op, composite))
    return _gathering_plan(call, mesh, any_floats=not (asked or call.viewed))  # with other floats the rule may apply


def operand_of(tensor: Tensor, mesh: DeviceMesh) -> Operand:
    if isinstance(tensor, DTensor):
        spec = tensor._spec
        layout: Any = layout_on(spec, mesh)
        return Operand(layout, spec.strides, spec.dtype, spec.device, spec.batch_axes, spec.is_shifted)
    strides = tensor.stride() if tensor.layout is torch.strided else (0,) * tensor.ndim
    return Operand(Layout.replicated(mesh.grid, tensor.shape), strides, tensor.dtype, tensor.device)


def _meta(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        return tensor._spec.meta
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _view_on_meta(call: Call, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> None:
    metas = list(map(_meta, tensors))
    args, kwargs = substitute((args, kwargs), metas)
    try:
        call.viewed = leaves(torch_private.boxed(call.op)(*args, **kwargs))
    except RuntimeError:
        if len(tensors) == 1:
            raise
        call.is_view = True  # it depends on the values of another operand
    else:
        call.is_view = not call.viewed or torch_private.is_alias_of(call.viewed[0], metas[0])


def _raise_as_pytorch_would(op: Any, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> None:
    """Finds out, without gathering anything, whether shapes that fit no rule are an error."""
    if torch.Tag.pointwise in op.tags:
        torch.broadcast_shapes(*(x.shape for x in tensors))
    elif op.overloadpacket in (aten.matmul, aten.linear, aten.mm, aten.bmm):
        args, kwargs = substitute((args, kwargs), map(_meta, tensors))
        op(*args, **kwargs)


def ruled_plan(call: Call, mesh: DeviceMesh, rule: Rule) -> OperatorPlan:
    if rule.then is None:
        return _local_plan(call, mesh, rule)
    first, then = _local_plan(call, mesh, rule), rule.then
    is_new = not (call.is_view or schema_of(call.op).written)

    def run(*args: Any, **kwargs: Any) -> Any:
        result = then(first.run(first.function, invoke, leaves((args, kwargs)), args, kwargs), *args, **kwargs)
        if is_new and torch.is_grad_enabled() and not (phase.lowering or transforms.is_active()):
            for tensor in leaves(result, DTensor):
                _hide_view(tensor)
        return result

    return OperatorPlan(run)


def _hide_view(result: DTensor) -> None:
    """A rule may end in a view where the operator does not. A write to a view would drop its hooks."""
    local = result._local
    if local.requires_grad and torch_private.base_of(local) is not local:
        result._local = transforms.changing_gradient(local, lambda gradient: gradient, may_be_written=True)


def _local_plan(call: Call, mesh: DeviceMesh, rule: Rule) -> OperatorPlan:
    operands = call.operands
    targets = [
        *leaves([call.arguments[name] for name in schema_of(call.op).written], Operand),
        *filter(None, rule.mutates),
    ]
    written = [operands.index(target) for target in targets]
    in_place = targets and targets[0] not in rule.mutates
    solution = solve(rule, operands, targets[0] if in_place else None)
    kernel = _kernel(call, mesh, solution, written)
    function = kernel or torch_private.boxed(call.op)
    made: LocalPlan
    if written:
        made = WritePlan(function, mesh, operands, solution)
        made.written = written
    elif call.is_view:
        made = ViewPlan(function, mesh, operands, solution)
        made.viewed = call.viewed
    else:
        made = LocalPlan(function, mesh, operands, solution)
    made.is_direct = kernel is None
    made.is_fallback = not rule.operands and any(any(operand.layout.shardings) for operand in operands)
    made.has_fixed_shape = torch.Tag.pointwise in call.op.tags or call.op.overloadpacket.__name__ in _FIXED_SHAPE
    made.batch_axes = max([operand.batch_axes for operand in operands])
    return made if mesh.coordinate is not None else empties.AbsentPlan(made, written)


def _kernel(call: Call, mesh: DeviceMesh, solution: Solution, written: Sequence[int]) -> Function | None:
    """What this rank runs in the operator's place, if anything."""
    rule = solution.rule
    if rule.takes_empty and rule.kernel is None:
        return None
    site = Site(mesh.grid, mesh.coordinate or (0,) * mesh.ndim, solution.sizes, solution.choice)
    if not rule.takes_empty:
        site.padded = empties.empty_labels(site)
    kernel = rule.kernel(site) if rule.kernel else None
    if not site.padded:
        return kernel
    return empties.padded(kernel or torch_private.boxed(call.op), site, solution, call.operands, written)


def _gathering_plan(call: Call, mesh: DeviceMesh, any_floats: bool) -> OperatorPlan:
    if schema_of(call.op).returns_tensors or schema_of(call.op).written:
        gathering.warn(call.op, call.operands)
    return _local_plan(call, mesh, Rule({}, [()], any_floats=any_floats))  # names no dim, so all are gathered


def decompose(op: Any, kernel: Function, *args: Any, **kwargs: Any) -> Any:
    """Runs PyTorch's own definition of `op`, with each operator in it planned in turn."""
    device = leaves((args, kwargs), DTensor)[0].device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    casting = torch_private.autocast_kernel(op, device) if autocasts else None
    try:
        # Autocast's policy for `op` overrides those for its parts. Having cast, its kernel comes back here.
        with torch.autocast(device, enabled=False) if casting else nullcontext(), Interception() as interception:
            return interception.call(casting or kernel, args, kwargs)
    except NeedsWholeOperands:
        return run_whole(op, args, kwargs)


def _rebinder(op: Any, replicated: bool) -> Function | None:
    """For operators such as `t_` and `resize_`, which change what a tensor is a view of."""
    functional = registry.functional_form(op)

    def on_whole(x: DTensor, *args: Any, **kwargs: Any) -> DTensor:
        if op is aten.resize_.default and tuple(args[0]) == x.shape:
            return x
        if op is aten.resize_.default and _stays_in_its_memory(x, args[0], kwargs):
            return rebinding.reshape_in_place(lambda x: x.view(-1)[: math.prod(args[0])].view(args[0]), x)
        if not isinstance(x, DTensor) or x._layout.is_replicated:
            return op(x, *map_leaves(reading.whole, args, DTensor), **kwargs)
        old, size = aliasing.cell_of(x), x.numel()
        rebinding.become(x, rebinding.as_replicated(reading.whole(x).clone(), x._spec))
        op(x, *map_leaves(reading.whole, args, DTensor), **kwargs)
        if op.overloadpacket is not aten.set_ and size and x.numel():
            for written, other in itertools.permutations([old, aliasing.cell_of(x)]):
                rebinding.refuse_writes(written, other, _RESIZED)
        return x

    if functional is not None and schema_of(functional).may_view:
        return functools.partial(rebinding.reshape_in_place, functional)
    return None if replicated else rebinding.set_source if op is aten.set_.source_Tensor else on_whole


def _stays_in_its_memory(x: DTensor, size: list[int], options: Kwargs) -> bool:
    """Whether a `resize_` is a view, which the tensor's other views go on to follow. An emptied one keeps nothing."""
    is_usual = x.is_contiguous() and not x.requires_grad and options.get("memory_format") is None
    return is_usual and min(size, default=1) > 0 and math.prod(size) <= x.numel()


def _apart(target: Any, source: Any) -> bool:
    """Whether a copy has to cross from one mesh or device to another."""
    return layout_on(source, target.mesh.root) is None or (
        source.device != target.device and source.mesh is not target.mesh
    )


def _copy_between_meshes(target: DTensor, source: DTensor, non_blocking: bool = False) -> Tensor:
    source.expand(target.shape)  # raises unless it broadcasts
    layout, skipped = target._layout, target.ndim - source.ndim
    kept = [
        sharding if have == want else ()
        for sharding, have, want in zip(layout.shardings[skipped:], source.shape, layout.shape[skipped:])
    ]
    spec = target._spec.with_layout(Layout(layout.mesh, tuple(source.shape), tuple(kept)))
    local = reading.conform(source, spec)
    return target.copy_(wrap(local, spec.holding(local)))
