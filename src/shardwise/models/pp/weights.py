"""A pipelined model's parameters and buffers. Each has one home, the first stage that reads it.

At rest it is a DTensor that its home holds (`stages.py`). During a pass its slots hold a `Remote`, and inside a module
of this stage the tensor that the other axes have made of it. A tied weight is a Remote like any other: it travels to
the second stage that reads it, and its gradient travels back.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.fsdp import deferred
from shardwise.layout.layout import Layout
from shardwise.models.pp import gradient_hooks
from shardwise.models.pp.remote import Description, Remote
from shardwise.models.pp.stages import Stages
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import (
    adopt,
    attributes_of,
    held_by,
    history,
    layout_of,
    note_gradient,
    relayout,
    version_of,
    wrap,
)

Slot = tuple[nn.Module, str]

_SPARSE = 2
_OF_THE_LAYOUT = ("_on_stage", "_sharding")  # attributes of a parameter


def slots_in(module: nn.Module, with_buffers: bool) -> Iterator[tuple[Slot, Tensor]]:
    """The module's own."""
    tables = torch_private.parameters_of(module), torch_private.buffers_of(module) if with_buffers else {}
    return (((module, name), x) for table in tables for name, x in table.items() if x is not None)


@dataclasses.dataclass(eq=False)
class Weight:
    """
    Attributes:
        home: The rank of `pp` that holds it.
        in_unit: An FSDP unit gathers it for its module. Any other is gathered when a pass first reads it.
        is_everywhere: Every stage keeps a copy, which follows the home's. So it is with scalars, which have no dim to
            shard, and with buffers that no state dict lists.
    """

    tensor: Tensor
    slots: list[Slot]
    home: int
    in_unit: bool = False
    is_everywhere: bool = False
    _layout: Layout | None = None
    _remote: tuple[object, Remote] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_remote": None}

    def note_layout(self) -> None:
        self._layout = layout_of(self.tensor) if isinstance(self.tensor, DTensor) else None

    @property
    def is_settled(self) -> bool:
        """Not if its `.data` has been given another shape since."""
        return self._layout is None or self._layout == layout_of(self.tensor)  # type: ignore[arg-type]

    def unsettle(self, stages: Stages) -> None:
        """Makes a DTensor of the whole mesh one that each stage has all of."""
        tensor: Any = self.tensor
        whole, tensor.grad = tensor.full_tensor().detach(), None
        layout = Layout.replicated(stages.own.grid, whole.shape)
        adopt(tensor, wrap(whole, make_spec(stages.own, layout, None, whole.dtype, whole.device)))
        for name in _OF_THE_LAYOUT:
            vars(tensor).pop(name, None)

    def drop_values(self) -> None:
        """On another stage, so that sharding it copies nothing to the device."""
        meta = torch.empty_like(self.tensor, device="meta").requires_grad_(self.tensor.requires_grad)
        torch_private.swap_tensor_impl(self.tensor, meta)

    def settle(self, stages: Stages, is_meta: bool) -> None:
        """Makes it the DTensor that its home holds, once the other axes have laid it out on this rank's stage."""
        tensor: Any = self.tensor
        if self.is_everywhere and not isinstance(tensor, DTensor):
            return
        on_stage = (tensor.device_mesh, layout_of(tensor)) if isinstance(tensor, DTensor) else None
        layout, local = stages.stored(self.home, stages.layout_of(tensor)), held_by(tensor).detach()
        device = torch.device("meta") if is_meta else stages.mesh.device
        if not (stages.plays(self.home) or self.is_everywhere):
            local = torch.empty(layout.local_shape(stages.mesh.coordinate), dtype=local.dtype, device=device)
        local = local.to(device).contiguous()
        adopt(tensor, wrap(local, make_spec(stages.mesh, layout, None, local.dtype, local.device)))
        tensor._on_stage = on_stage

    def remote(self, pipeline: Any, index: int, dtype: torch.dtype | None) -> Remote:
        tensor = self.tensor
        stamp = tensor.dtype, tensor.device, tensor.requires_grad, tensor.shape, index
        if self._remote is None or self._remote[0] != stamp:
            description = Description.of(self._on_stage(held_by(tensor), self._layouts()[1]))  # of an empty local too
            description = description._replace(shape=tuple(tensor.shape), strides=tensor.stride())
            remote = Remote.make(pipeline, (None, index), description._replace(dtype=self._dtype(dtype)), self.home)
            vars(remote).update(weight=self, is_anchored=True, _is_param=isinstance(tensor, nn.Parameter))
            self._remote = stamp, remote
        remote = self._remote[1]
        remote.value, remote.holders = None, {self.home}
        if remote.description.placed and isinstance(tensor, DTensor):
            remote.description = remote.description._replace(history=history.of(tensor))
        return remote

    def _dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        is_cast = dtype and isinstance(self.tensor, nn.Parameter) and self.tensor.is_floating_point()
        return dtype if dtype and is_cast else self.tensor.dtype

    def _layouts(self) -> tuple[tuple[DeviceMesh, Layout] | None, tuple[DeviceMesh, Layout] | None]:
        """On its stage: at rest, and in use. None stands for a plain tensor."""
        resting, sharding = getattr(self.tensor, "_on_stage", None), getattr(self.tensor, "_sharding", None)
        return resting, resting if sharding is None else sharding.used_as

    def _on_stage(self, local: Tensor, place: tuple[DeviceMesh, Layout] | None) -> Tensor:
        if place is None:
            return local
        tensor = wrap(local, make_spec(*place, None, local.dtype, local.device))
        return history.give(tensor, history.of(self.tensor))

    def is_gathered(self, dtype: torch.dtype | None) -> bool:
        """Whether `for_use` does any work."""
        resting, used = self._layouts()
        return used != resting or self._dtype(dtype) != self.tensor.dtype

    def for_use(self, dtype: torch.dtype | None) -> Tensor:
        """At home: gathered and cast, as a module would see it without `pp`."""
        resting, used = self._layouts()
        value = self._on_stage(held_by(self.tensor), resting)
        if used is not None and used != resting:
            value = relayout(value, used[1])  # type: ignore[arg-type]
        if isinstance(self.tensor, DTensor):
            attributes = attributes_of(self.tensor)
            vars(value).update({name: x for name, x in attributes.items() if name not in _OF_THE_LAYOUT})
        return value if value.dtype == self._dtype(dtype) else value.to(self._dtype(dtype))


def share_gradients(weights: Sequence[Weight], stages: Stages, hooks: gradient_hooks.GradientHooks) -> None:
    """After a backward: a parameter has a gradient on all stages or on none, so that their optimizers act alike."""
    trained = [weight for weight in weights if weight.tensor.requires_grad]
    own = (
        bytes(weight.tensor.requires_grad for weight in weights),
        bytes(map(_kind_of_gradient, trained)),
        hooks.report(),
    )
    heard = stages.line.exchange(pickle.dumps(own), "of which parameters have a gradient")
    choices, flags, reports = zip(*map(pickle.loads, heard))
    if len(set(choices)) > 1:
        raise ShardwiseRuntimeError(
            f"The stages of a pipeline train different parameters: {[sum(each) for each in choices]} of them require "
            "a gradient. Freeze the same parameters on every rank, whichever stage holds them."
        )
    kinds = [(weight, kind) for index, weight in enumerate(trained) if (kind := flags[weight.home][index])]
    reached = [weight for weight, _ in kinds]
    for weight, kind in kinds:
        tensor, local = weight.tensor, held_by(weight.tensor)
        if weight.is_everywhere and stages.plays(weight.home):
            _ = tensor.grad  # which reduces what has accumulated without sync
        if local.grad is None and not stages.plays(weight.home):
            zeros = torch.zeros_like(local)
            local.grad = zeros.to_sparse(1) if kind == _SPARSE and not weight.is_everywhere else zeros
        if isinstance(tensor, DTensor):
            note_gradient(tensor)
    _copy_from_home([weight for weight in reached if weight.is_everywhere], lambda local: local.grad, stages)
    gradient_hooks.check(list(reports))


def _kind_of_gradient(weight: Weight) -> int:
    """0 for none, and 1 for a dense one."""
    if (gradient := held_by(weight.tensor).grad) is not None:
        return _SPARSE if gradient.is_sparse else 1
    return isinstance(weight.tensor, DTensor) and deferred.has_gradient(weight.tensor)


class CopiedBuffers:
    """Those that every stage keeps. After a pass, the others take what the home has written."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = [each for each in weights if each.is_everywhere and not isinstance(each.tensor, nn.Parameter)]
        self._versions = [version_of(held_by(weight.tensor)) for weight in self._weights]

    def share(self, stages: Stages) -> None:
        if self._weights:
            now = [version_of(held_by(weight.tensor)) for weight in self._weights]
            # A write through `.data` moves no version, so a scalar is always sent.
            own = [i for i, weight in enumerate(self._weights) if now[i] != self._versions[i] or not weight.tensor.ndim]
            lists = list(map(pickle.loads, stages.line.exchange(pickle.dumps(set(own)), "of which buffers changed")))
            written = [weight for index, weight in enumerate(self._weights) if index in lists[weight.home]]
            _copy_from_home(written, lambda local: local, stages)


@torch.no_grad()
def _copy_from_home(weights: Sequence[Weight], part: Callable[[Tensor], Any], stages: Stages) -> None:
    alike: dict[tuple[int, torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
    for weight in weights:
        tensor = part(held_by(weight.tensor))
        alike[weight.home, tensor.dtype, tensor.device].append(tensor.data)
    for (home, *_), tensors in alike.items():
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        stages.broadcast(flat, home)
        for tensor, values in zip(tensors, flat.split([x.numel() for x in tensors])) if not stages.plays(home) else ():
            tensor.copy_(values.view(tensor.shape))
