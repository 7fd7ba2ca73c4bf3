"""Everything that all ranks know about a distributed tensor. Interned, so that it makes a cheap cache key."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from shardwise.base.dispatch_state import without_modes
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout import placements
from shardwise.layout.layout import Layout, Shape
from shardwise.layout.mesh import Axes

_LIMIT = 1 << 14
_FIELDS = ("mesh", "layout", "strides", "dtype", "device", "batch_axes", "is_shifted")
_interned: dict[tuple[Any, ...], Spec] = {}


class Spec:
    """Compared by identity. Get one from `make_spec`.

    The strides are those of the single-device tensor. They decide, alike on every rank, whether an
    operator returns a view or a copy; the local tensor has strides of its own.

    `batch_axes` are the axes of the root mesh along which each rank runs a batch of its own. They are set on
    `fully_shard`'s parameters and on what is computed from them: see `own_batches.py`.

    `is_shifted` marks a view that starts after the start of its memory. The offset itself would give each
    row of a tensor a spec of its own.
    """

    def __init__(
        self,
        mesh: DeviceMesh,
        layout: Layout,
        strides: Shape,
        dtype: torch.dtype,
        device: torch.device,
        batch_axes: Axes,
        is_shifted: bool,
    ):
        self.mesh, self.layout, self.strides, self.dtype, self.device = mesh, layout, strides, dtype, device
        self.batch_axes, self.is_shifted = batch_axes, is_shifted
        self.shape = torch.Size(layout.shape)
        self.ndim = len(layout.shape)
        self.local_shape = layout.local_shape(mesh.coordinate)

    @functools.cached_property
    def placements(self) -> tuple[placements.Placement, ...]:
        return placements.from_layout(self.layout)

    @functools.cached_property
    def outline(self) -> str:
        """The mesh and the placements, as a constant that Dynamo's guards compare without calling Python."""
        return sys.intern(f"{self.mesh.key.number} {[(each, getattr(each, 'cut', None)) for each in self.placements]}")

    @functools.cached_property
    def meta(self) -> torch.Tensor:
        """The single-device tensor without its data."""
        return without_modes(torch.empty_strided, self.shape, self.strides, dtype=self.dtype, device="meta")

    @functools.cached_property
    def split(self) -> int:
        """Stands for which dims are sharded along which axes. The sizes of a square tensor's messages do not tell."""
        return hash(tuple([(dim, factor.axes) for dim, each in enumerate(self.layout.shardings) for factor in each]))

    @functools.cached_property
    def order(self) -> list[int] | None:
        """The single-device tensor's `memory_order`."""
        return memory_order(self.layout.shape, self.strides)

    def __deepcopy__(self, memo: dict[int, Any]) -> Spec:
        """For code that copies a tensor attribute by attribute."""
        return self

    def dual(self) -> Spec:
        """The spec of the gradient."""
        return self._dual

    @functools.cached_property
    def _dual(self) -> Spec:
        return self.with_layout(self.layout.dual())

    def replace(self, **changes: Any) -> Spec:
        """The changes are arguments of `make_spec`."""
        return make_spec(**{name: vars(self)[name] for name in _FIELDS} | changes)

    def with_layout(self, layout: Layout) -> Spec:
        """The spec of a contiguous copy in `layout`."""
        return make_spec(self.mesh, layout, None, self.dtype, self.device, self.batch_axes)

    def holding(self, local: torch.Tensor) -> Spec:
        """This spec with the dtype and device of `local`."""
        if local.dtype is self.dtype and local.device == self.device:
            return self
        return self.replace(dtype=local.dtype, device=local.device)


def make_spec(
    mesh: DeviceMesh,
    layout: Layout,
    strides: Shape | None,
    dtype: torch.dtype,
    device: torch.device,
    batch_axes: Axes = (),
    is_shifted: bool = False,
) -> Spec:
    """`strides=None` means contiguous."""
    if strides is None:
        strides = dense_strides(layout.shape)
    key = (mesh.key, layout, strides, dtype, device, batch_axes, is_shifted)
    spec = _interned.get(key)
    if spec is None:
        if len(_interned) >= _LIMIT:
            _interned.clear()  # two equal specs cost a cache miss, nothing more
        spec = _interned[key] = Spec(mesh, layout, strides, dtype, device, batch_axes, is_shifted)
    return spec


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, with the dims in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dims from outermost to innermost. None if that is their own order, or the tensor is empty or expanded."""
    steps = [stride for size, stride in zip(shape, strides) if size > 1]
    if 0 in shape or 0 in steps or steps == sorted(steps, reverse=True):
        return None
    # A dim of size 1 has the stride of the next one outside it.
    return sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))


def in_order(x: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """`x` with its dims in a `memory_order`, which a move forgets. Dropout deals out its numbers in that order."""
    if order is None or x.ndim != len(order):  # it is flat outside the mesh
        return x
    return x.permute(*order).contiguous().permute(*map(order.index, range(x.ndim)))
