"""Where a collective comes from, read off the stack. So the code that communicates passes nothing along for it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.trace import Collective, Site
from shardwise.comm import device_mesh, graph_ops
from shardwise.comm.caller import user_line
from shardwise.comm.device_mesh import DeviceMesh
from shardwise.fsdp import buckets
from shardwise.fsdp.module import FSDPModule
from shardwise.fsdp.unit import Unit
from shardwise.tensor import aliasing, audit, boundary, dispatch, planning, plans, redistribute
from shardwise.tensor.dtensor import DTensor

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (_OURS, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)
_FEATURES = {"fsdp": "FSDP", "parallel": "parallel style", "models": "parallelize"}  # by folder
_COMPILED = "compiled code"

_MODULE_CALLS = (torch_private.call_module.__code__, FSDPModule.__call__.__code__)
_PLAN_RUNS = (plans.LocalPlan.run.__code__, plans.ViewPlan.run.__code__, plans.WritePlan.run.__code__)
_TENSOR_MOVES = (aliasing.fetch.__code__, redistribute.redistribute.__code__, boundary.full_tensor.__code__)

_names: weakref.WeakKeyDictionary[nn.Module, tuple[str, int]] = weakref.WeakKeyDictionary()  # and the root's id
_serials: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()  # addresses recur
_next_serial = itertools.count()


@dataclasses.dataclass(frozen=True)
class StackSite(Site):
    """The fields are those of `Collective`."""

    mesh: DeviceMesh | None
    backward: bool
    module: str
    line: str
    cause: str
    asked: bool
    fallback: bool
    subject: int | None

    def collective(self, kind: str, bytes_received: int, ranks: tuple[int, ...]) -> Collective:
        fields = {name: value for name, value in vars(self).items() if name != "mesh"}
        fields["subject"] = hash((self.subject, ranks)) if kind == "all_gather" and self.subject is not None else None
        return Collective(
            kind, bytes_received, ranks, _axes(self.mesh, ranks) if self.mesh else _likely_axes(ranks), **fields
        )


def find() -> StackSite:
    frames, backward = list(_frames()), torch_private.backward_id() != -1
    # The call into Shardwise that is communicating: all up to the nearest module or code of the user's.
    call = list(itertools.takewhile(_is_plumbing, frames))
    modules = [frame.f_locals["self"] for frame in frames if frame.f_code in _MODULE_CALLS]
    forward = getattr(torch_private.current_node(), "site", None) if len(call) == len(frames) else None
    if isinstance(forward, StackSite):
        return dataclasses.replace(forward, backward=True, subject=None)
    ours = [frame for frame in call if frame.f_code.co_filename.startswith(_OURS)]
    operators = [frame.f_locals["func"] for frame in ours if frame.f_code is dispatch.call.__code__]
    cause = audit.name_of(operators[-1]).removeprefix("__").removesuffix("__") if operators else _feature(ours)
    return StackSite(
        mesh=next(filter(None, (_mesh_of(value) for frame in ours for value in frame.f_locals.values())), None),
        backward=backward,
        module=_name(modules[0], modules[-1], backward) if modules else "",
        line=user_line(),
        cause=cause,
        asked=not operators and cause != _COMPILED,
        fallback=any(map(_is_fallback, ours)),
        subject=None if backward else _subject(ours),
    )


def folder_of(frame: FrameType) -> str | None:
    """The folder of Shardwise in which the frame's code lies, if it is ours."""
    file = frame.f_code.co_filename
    return file[len(_OURS) :].partition(os.sep)[0] if file.startswith(_OURS) else None


def is_gathering(frame: FrameType | None) -> bool:
    """Whether the frame is part of FSDP's gathering of parameters."""
    while frame is not None and folder_of(frame) == "fsdp":
        if frame.f_code in (buckets.gather.__code__, buckets.gather_flat.__code__):
            return True
        frame = frame.f_back
    return False


def _frames() -> Iterator[FrameType]:
    """Outwards from the caller of `find`. In backward, only what the engine has called."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not torch_private.run_backward.__code__:
        yield frame
        frame = frame.f_back


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PLUMBING) and frame.f_code not in _MODULE_CALLS


def _feature(ours: Sequence[FrameType]) -> str:
    outermost = ours[-1]
    if outermost.f_code.co_filename == graph_ops.__file__:
        return _COMPILED
    if feature := _FEATURES.get(folder_of(outermost) or ""):
        return feature
    if outermost.f_code is DTensor.item.__code__:  # shared by all that read the values
        return outermost.f_locals["name"].strip("_")
    return outermost.f_code.co_name


def _is_fallback(frame: FrameType) -> bool:
    if frame.f_code not in _PLAN_RUNS:
        return frame.f_code is planning.run_whole.__code__
    plan = frame.f_locals["self"]
    return not plan.solution.rule.operands and any(any(operand.layout.cuts) for operand in plan.operands)


def _subject(ours: Sequence[FrameType]) -> int | None:
    """Stands for the values of the DTensor that is being moved."""
    tensor = next((frame.f_locals["tensor"] for frame in ours if frame.f_code in _TENSOR_MOVES), None)
    if tensor is None or type(local := vars(tensor).get("_local")) is not Tensor:
        return None
    serial = _serials.setdefault(local.untyped_storage(), next(_next_serial))
    writes = aliasing.cell_of(tensor).writes, aliasing.version_of(local)
    return hash((serial, local.storage_offset(), local.numel(), tensor.numel(), writes))


def _mesh_of(value: Any) -> DeviceMesh | None:
    if isinstance(value, list | tuple):
        return _mesh_of(value[0]) if value else None
    if isinstance(value, DTensor):
        return value._spec.mesh
    if isinstance(value, Unit):
        return value.scheme.mesh
    return value if isinstance(value, DeviceMesh) else None


def _likely_axes(ranks: tuple[int, ...]) -> tuple[str, ...]:
    """For a stack that shows no mesh, as in compiled code: the axes, if all meshes of these ranks agree on them."""
    found = {_axes(mesh, ranks) for mesh in list(device_mesh._meshes.values()) if mesh.root is mesh} - {()}
    return found.pop() if len(found) == 1 else ()


def _axes(mesh: DeviceMesh, ranks: tuple[int, ...]) -> tuple[str, ...]:
    if not all(rank in mesh.root.grid for rank in ranks):
        return ()
    spread = zip(*[mesh.root.grid.coordinate(rank) or () for rank in ranks])
    return tuple(name for name, indices in zip(mesh.root.axis_names, spread) if len(set(indices)) > 1)


def _name(module: nn.Module, root: nn.Module, backward: bool) -> str:
    """A block that backward recomputes is the root of its stack, and keeps the name that it had in forward."""
    if module not in _names or not (backward or _names[module][1] == id(root)):
        _names[module] = type(module).__name__, id(root)
        _names.update({part: (name or type(root).__name__, id(root)) for name, part in root.named_modules()})
    return _names[module][0]
