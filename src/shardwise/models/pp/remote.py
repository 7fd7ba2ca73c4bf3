"""`Remote`: what the code between a model's blocks sees in place of a tensor that some stage has computed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import formats, torch_private
from shardwise.base.arguments import Args, Kwargs, leaves
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import history, layout_of, wrap

# The number of the pass that made a tensor, and its name in that pass. The name repeats from one pass to the next.
Key = tuple[Hashable, Hashable]


class Description(NamedTuple):
    """All of a tensor but its values. It means the same on each stage, so it names no process."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    requires_grad: bool
    # For a DTensor: the axes of the stage's mesh that its own spans, their names, and its layout without a grid.
    placed: tuple[tuple[Axes, ...], Any, Layout] | None = None
    history: int = 0

    @staticmethod
    def of(tensor: Tensor) -> Description:
        plain = Description(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type, tensor.requires_grad
        )
        if not isinstance(tensor, DTensor):
            return plain
        mesh, layout = tensor.device_mesh, layout_of(tensor)._replace(mesh=None)  # type: ignore[arg-type]
        return plain._replace(placed=(mesh.root_axes, mesh.mesh_dim_names, layout), history=history.of(tensor))

    def device(self, stage: DeviceMesh) -> torch.device:
        return stage.device if self.device_type == stage.device_type else torch.device(self.device_type)

    def layout(self, stage: DeviceMesh) -> tuple[DeviceMesh, Layout]:
        if self.placed is None:
            return stage, Layout.replicated(stage.grid, self.shape)
        mesh = stage._derive(*self.placed[:2])
        return mesh, self.placed[2]._replace(mesh=mesh.grid)

    def local_shape(self, stage: DeviceMesh) -> tuple[int, ...]:
        mesh, layout = self.layout(stage)
        return layout.local_shape(mesh.coordinate)

    def build(self, stage: DeviceMesh, local: Tensor) -> Tensor:
        """The tensor, from the contiguous shard that has arrived. Its dims get their old order in memory."""
        like = torch.empty_strided(self.shape, self.strides, device="meta")
        like = like if like.is_contiguous() else torch.empty_like(like)
        if self.placed is not None:
            spec = make_spec(*self.layout(stage), like.stride(), local.dtype, local.device)
            return history.give(wrap(local, spec), self.history)
        return local if like.is_contiguous() else local.new_empty_strided(self.shape, like.stride()).copy_(local)


def _asked_of_meta(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._meta(), name)(*args, **kwargs)


@formats.ordinary
class Remote(Tensor):
    """It has the tensor's shape and dtype on every rank, and its `value` on the ranks in `holders`.

    An operator on it runs on one stage, which tells the others the outcome: see `passes.py`. Remotes leave a model's
    forward only inside caches and attributes. There they act as the DTensor that their stage holds.

    Attributes:
        family: The key of the first Remote with its memory. A write to one member outdates the copies of all.
        is_anchored: Its memory outlives the pass, as a weight's does, so a write to a copy would be lost.
        is_copy: `value` is not that memory.
        is_read: A call has taken it as an operand.
        is_from_hook: A block's hook has made it.
        origin: The pass whose graph it hangs on, if it needs a gradient.
        origin_of_number: If it may be an addend of a microbatch's loss, what `losses/means.py` needs to know.
    """

    weight: Any = None
    value: Tensor | None = None
    is_anchored = is_copy = is_read = is_from_hook = False
    origin: Any = None
    origin_of_number: Any = None
    pipeline: Any
    key: Key
    family: Key
    holders: set[int]
    description: Description

    @staticmethod
    def make(pipeline: Any, key: Key, description: Description, holder: int) -> Remote:
        remote = _blank(description, pipeline.stages.own)
        vars(remote).update(pipeline=pipeline, key=key, family=key, holders={holder}, description=description)
        return remote

    def redescribe(self, description: Description) -> None:
        if description[:5] != self.description[:5]:
            torch_private.swap_tensor_impl(self, _blank(description, self.pipeline.stages.own))
        self.description = description

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        found = leaves((args, kwargs), Remote) or _in_slices(args)
        return found[0].pipeline.operate(func, args, kwargs or {})

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def apply_function(self, cls: Any, args: Args, kwargs: Kwargs) -> Any:
        return self.pipeline.apply_function(cls, args, kwargs)

    # What every rank knows

    shape = property(lambda self: torch.Size(self.description.shape))
    ndim = property(lambda self: len(self.description.shape))
    dtype = property(lambda self: self.description.dtype)
    device = property(lambda self: self.description.device(self.pipeline.stages.own))
    is_cpu = property(lambda self: self.description.device_type == "cpu")
    is_cuda = property(lambda self: self.description.device_type == "cuda")
    is_meta = property(lambda self: self.description.device_type == "meta")
    requires_grad = property(
        lambda self: self.description.requires_grad, lambda self, value: self.requires_grad_(value)
    )
    layout, is_nested, is_sparse, is_quantized, _version = torch.strided, False, False, False, 0
    grad_fn = property(lambda self: None if self.value is None else self.value.grad_fn)
    vars().update(
        (name, _asked_of_meta(name))
        for name in "size dim numel stride is_contiguous is_floating_point is_complex element_size __len__".split()  # noqa: SIM905
    )

    def is_inference(self) -> bool:
        return False

    def _meta(self) -> Tensor:
        with torch_private.without_dispatch_modes():
            return torch.empty_strided(*self.description[:2], dtype=self.description.dtype, device="meta")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Remote({self.dtype}{list(self.shape)}, on rank {sorted(self.holders)} of 'pp')"

    def full_tensor(self) -> Tensor:
        return self.pipeline.operate(_whole, (self,), {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.pipeline.operate(Tensor.detach, (self,), {}).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().__reduce_ex__(protocol)


formats.GO_FIRST.add(Remote)


def _blank(description: Description, stage: DeviceMesh) -> Remote:
    shape, strides, dtype, _, requires_grad, *_ = description
    with torch.inference_mode(False):
        return torch_private.make_wrapper_subclass(
            Remote, shape, strides, None, None, dtype, torch.strided, description.device(stage), False, requires_grad
        )


def _in_slices(args: Args) -> list[Remote]:
    return leaves([[each.start, each.stop, each.step] for each in leaves(args, slice)], Remote)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
