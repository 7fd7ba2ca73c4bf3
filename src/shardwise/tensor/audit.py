"""What `checked()` and `strict()` do at each operator."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from shardwise.base import memory
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.modes import state
from shardwise.base.text import show_type
from shardwise.comm.device_mesh import DeviceMesh
from shardwise.layout.layout import Layout
from shardwise.layout.placements import Replicate, from_layout
from shardwise.tensor.arguments import Args, Kwargs
from shardwise.tensor.dtensor import DTensor, held_by
from shardwise.tensor.plans import LocalPlan, Plan, Shortcut, ViewPlan, WritePlan

_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}


class _Outermost(threading.local):
    call: tuple[Any, list[Tensor]] | None = None  # the user's operator, while its decomposition runs


_outermost = _Outermost()


def name_of(func: Any) -> str:
    return getattr(func, "__name__", str(func))


def describe(tensor: Tensor) -> str:
    kind = show_type(tensor)
    return f"{kind} as {list(tensor.placements)}" if isinstance(tensor, DTensor) else f"plain {kind}"


def run(op: Any, shortcut: Shortcut, plan: Plan, operands: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
    outer = _outermost.call
    if state.strict and outer is None:
        refuse_plain_operands(op, operands)
    if isinstance(plan, LocalPlan):
        if state.strict:
            _refuse_communication(plan, operands, *(outer or (op, operands)))
        if state.checked and not isinstance(plan, ViewPlan):
            _check_operands(op, plan, operands, (outer or (op,))[0])
    _outermost.call = outer or (op, operands)
    try:
        return shortcut(operands, args, kwargs)
    finally:
        _outermost.call = outer


def refuse_plain_operands(op: Any, operands: list[Tensor]) -> None:
    for index, operand in enumerate(operands):
        if not isinstance(operand, DTensor) and operand.ndim:
            mesh = next(x for x in operands if isinstance(x, DTensor)).device_mesh
            raise ShardwiseRuntimeError(
                f"strict(): operand {index} of {name_of(op)} is a {describe(operand)} among DTensors. If it is the "
                f"same on every rank, say so: DTensor.from_local(tensor, mesh, {[Replicate()] * mesh.ndim})."
            )


def _refuse_communication(plan: LocalPlan, operands: list[Tensor], op: Any, given: list[Tensor]) -> None:
    for index, moves in plan.routes:
        if any(move.communicates for move in moves):
            refuse_move(operands[index], moves[-1].target, (op, given))
        if (
            isinstance(plan, WritePlan)
            and index in plan.written
            and set(moves[-1].target.cut_axes) - set(moves[0].source.cut_axes)
        ):
            refuse_move(operands[index], moves[0].source.settled(), (op, given))


def refuse_move(tensor: Tensor, target: Layout, call: tuple[Any, list[Tensor]] | None = None) -> None:
    """Under `strict()`, refuses communication that an operator needs. Outside an operator it was asked for."""
    call = call or _outermost.call
    if call is None:
        return
    op, given = call
    if not any(tensor is operand for operand in given):  # an intermediate of a decomposition
        tensor = next(x for x in given if isinstance(x, DTensor) and not x._layout.is_replicated)
        target = Layout.replicated(target.mesh, tensor.shape)
    raise ShardwiseRuntimeError(
        f"strict(): {name_of(op)} on {', '.join(map(describe, given))} would communicate. To ask for that, first call "
        f"redistribute(mesh, {list(from_layout(target))}) on the operand that is {describe(tensor)}."
    )


def _check_operands(op: Any, plan: LocalPlan, operands: list[Tensor], shown: Any) -> None:
    overwrites = op.overloadpacket.__name__ in _OVERWRITING  # its target may be uninitialised
    for index, (tensor, operand) in enumerate(zip(operands, plan.operands)):
        if operand not in plan.solution.rule.unread and not (overwrites and index == 0):
            check_replicas(tensor, plan.mesh, operand.layout, f"operand {index} of {name_of(shown)}")


def check_replicas(tensor: Tensor, mesh: DeviceMesh, layout: Layout, role: str) -> None:
    """Raises on every rank of `mesh` unless those that should hold the same bits of `tensor` do."""
    local = held_by(tensor)
    distinct = layout.cut_axes + layout.partial_axes
    if len(distinct) == mesh.ndim or local.is_meta or local.layout is not torch.strided:
        return
    digests = mesh.everyone.exchange(memory.digest(local))
    first: dict[int, tuple[int, bytes]] = {}
    for rank, digest in zip(mesh.grid.ranks, digests):
        other, expected = first.setdefault(mesh.grid.index(mesh.grid.coordinate(rank) or (), distinct), (rank, digest))
        if digest != expected:
            raise ShardwiseRuntimeError(
                f"checked(): {role}, {describe(tensor)}, counts as replicated, but differs between ranks {other} and "
                f"{rank}. Give every rank the same values (the same seed and batch), or, if each has its own part, "
                "say so with DTensor.from_local(part, mesh, [Shard(0)])."
            )
