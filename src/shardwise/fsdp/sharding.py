"""How one parameter is sharded: the layout in which it rests, and the one in which it is used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import formats
from shardwise.base.errors import ShardwiseValueError
from shardwise.comm.collectives.group import Group
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.fsdp.packing import Columns, columns_of
from shardwise.fsdp.policies import CPUOffloadPolicy, OffloadPolicy
from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout, Shape
from shardwise.layout.mesh import Axes, Mesh
from shardwise.layout.placements import CustomShard, Placement, Replicate, Shard, from_pytorch, normalize
from shardwise.tensor.core.meshes import layout_on
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import adopt, conform, layout_of, local_of, spec_of, wrap

PlacementFn = Callable[[nn.Parameter], Placement | None]


@dataclass(frozen=True)
class Sharding:
    """A parameter is gathered over `scattered`. Its gradient is reduce-scattered back, and summed over `replicated`."""

    mesh: DeviceMesh
    layout: Layout
    scattered: Axes
    replicated: Axes
    dim: int
    sizes: tuple[int, ...]  # along `dim`, of the shards that this rank gathers
    shape: Shape  # of the local tensor that they make
    gathered: Layout  # in the reduced state wherever the ranks do different work with it
    came_as: tuple[DeviceMesh, Layout] | None  # before it was sharded; None for a plain tensor
    own_axes: Axes  # of the root mesh: those of a `fully_shard` call
    own_batches: bool  # false under `parallelize`, and within `whole_batches`
    is_offloaded: bool
    pins: bool = False  # whether its shard on the host is page-locked

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in Sharding.__annotations__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "gathered" in state else _from_first_release(**state))

    @property
    def used_as(self) -> tuple[DeviceMesh, Layout] | None:
        """What the module sees. None for a plain tensor."""
        return self.came_as if self.own_batches else (self.mesh, self.gathered)

    @property
    def batch_axes(self) -> Axes:
        """As in `Spec`."""
        return self.own_axes if self.own_batches else ()

    @functools.cached_property
    def scatter_group(self) -> Group:
        return self.mesh.group(self.scattered)

    @functools.cached_property
    def replica_group(self) -> Group:
        return self.mesh.group(self.replicated)

    @functools.cached_property
    def batches(self) -> int:
        """How many batches the gradient is averaged over."""
        return self.mesh.root.grid.size(self.batch_axes)

    @functools.cached_property
    def columns(self) -> Columns:
        """Its room in the rows of a collective over the scatter group."""
        shape = tuple(self.shape)
        sizes = self.sizes if self.scattered else shape[:1] or (1,)
        return columns_of(shape, self.dim if self.scattered else 0, sizes, self.scatter_group.index)

    def shards(self, gathered: Tensor) -> tuple[Tensor, ...]:
        """A view for each member of the scatter group."""
        return tuple(gathered.split_with_sizes(self.sizes, self.dim)) if self.scattered else (gathered,)

    def to_rest(self, shard: Tensor, was_meta: bool) -> Tensor | None:
        """A copy of a new shard, if it does not lie where it belongs. Assigning `.data` asks, as `to_empty` does."""
        if not self.is_offloaded or shard.is_meta:
            return None
        is_misplaced = self.pins and not shard.is_pinned() if shard.is_cpu else was_meta
        return _on_host(shard, self.pins) if is_misplaced else None

    def describes(self, parameter: Tensor) -> bool:
        """In a pipeline a parameter rests on the whole mesh, and `_on_stage` says what it is on its stage's."""
        if not isinstance(parameter, DTensor):
            return False
        mesh, layout = getattr(parameter, "_on_stage", None) or (parameter.device_mesh, layout_of(parameter))
        return layout == self.layout and mesh == self.mesh


def _on_host(shard: Tensor, pinned: bool) -> Tensor:
    return torch.empty(shard.shape, dtype=shard.dtype, device="cpu", pin_memory=pinned).copy_(shard)


def _from_first_release(used_as: Any, batch_axes: Axes, **fields: Any) -> dict[str, Any]:
    """The fields of a `Sharding`, from those that the first release pickled."""
    mesh = fields["mesh"]
    gathered: Any = Layout.replicated(mesh.grid, fields["layout"].shape)
    if used_as is not None:
        gathered = layout_on(make_spec(used_as[0], used_as[1], None, torch.float32, mesh.device), mesh)
    return fields | {
        "gathered": gathered._replace(reduced=tuple(sorted(fields["scattered"] + fields["replicated"]))),
        "came_as": used_as if batch_axes else None,
        "own_axes": batch_axes,
        "own_batches": bool(batch_axes),
    }


def root_axes_of(mesh: DeviceMesh) -> Axes:
    return tuple(sorted(sum(mesh.root_axes, ())))


def resting_device(tensor: DTensor) -> torch.device:
    """Where a tensor's shard belongs once it has memory."""
    sharding = getattr(tensor, "_sharding", None)
    return torch.device("cpu") if sharding is not None and sharding.is_offloaded else tensor.device_mesh.device


@dataclass(frozen=True)
class Scheme:
    """How a unit shards its parameters. `shard_modules` explains the fields."""

    mesh: DeviceMesh
    shard_axes: Axes
    replica_axes: Axes | Callable[[nn.Parameter], Axes]
    own_axes: Axes
    own_batches: bool
    placement_fn: PlacementFn | None
    offload: OffloadPolicy

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release pickled no `own_axes`."""
        vars(self).update({"own_axes": root_axes_of(state["mesh"]) if state["own_batches"] else ()} | state)

    @property
    def pins(self) -> bool:
        return getattr(self.offload, "pin_memory", False) and self.mesh.device_type not in ("cpu", "meta")

    def sharding_for(self, parameter: Tensor) -> Sharding:
        """Checks all that can be wrong, and changes nothing. A parameter that another unit has sharded stays so."""
        known = getattr(parameter, "_sharding", None)
        if known is not None and known.describes(parameter):
            return self._shared(known)
        if known is not None and isinstance(parameter, DTensor) and parameter.device_mesh == known.mesh:
            # Its `.data` has been given another shape. It stays sharded as it was before this unit, as by `tp`.
            mesh, gathered = known.mesh, _refitted(known.gathered, parameter.shape)
            came_as = known.came_as and (known.came_as[0], _refitted(known.came_as[1], parameter.shape))
        elif self._is_derived(parameter):
            mesh, gathered, came_as = self.mesh, Layout.replicated(self.mesh.grid, parameter.shape), None
        else:
            mesh, gathered = self._starting_point(parameter)
            came_as = (parameter.device_mesh, layout_of(parameter)) if isinstance(parameter, DTensor) else None
        dim = self._dim(parameter)
        replica_axes = self.replica_axes(parameter) if callable(self.replica_axes) else self.replica_axes  # type: ignore[arg-type]
        free = [axis for axis in dict.fromkeys(self.shard_axes + replica_axes) if axis not in gathered.sharded_axes]
        scattered = () if dim is None else tuple(axis for axis in free if axis in self.shard_axes)
        replicated = tuple(sorted(axis for axis in free if axis not in scattered))
        dim, shape = dim or 0, gathered.local_shape(mesh.coordinate)
        layout, sizes = gathered, ()
        if scattered:
            layout = layout.with_sharding(
                dim, shardings.subdivided(layout.shardings[dim], layout.shape[dim], mesh.grid, scattered)
            )
            sizes = tuple(map(runs.length, shardings.chunked(shape[dim], mesh.grid, scattered)[0].shards))  # type: ignore[assignment]
        gathered = gathered._replace(reduced=tuple(sorted(free)))
        use = gathered, came_as, self.own_axes, self.own_batches, isinstance(self.offload, CPUOffloadPolicy)
        return Sharding(mesh, layout, scattered, replicated, dim, sizes, shape, *use, self.pins)

    def for_parts_of(self, wrapper: Tensor) -> Scheme:
        """Each is sharded along the wrapper's dim. One that has nothing to divide there, as one scale, stays whole."""
        dim = self._dim(wrapper)
        return replace(self, placement_fn=functools.partial(_along, dim))

    def apply(self, parameter: Tensor, sharding: Sharding) -> None:
        """Makes `parameter` a DTensor of this rank's shard, in place."""
        formats.strip(parameter)
        is_sharded = sharding.describes(parameter)
        if not (is_sharded and spec_of(parameter).batch_axes == sharding.batch_axes):  # type: ignore[arg-type]
            local = local_of(parameter).data  # no view, which would keep the parameter from being swapped
            if (
                not is_sharded
                and isinstance(parameter, DTensor)
                and (hasattr(parameter, "_sharding") or self._is_derived(parameter))
            ):
                gathered = make_spec(
                    sharding.mesh, sharding.gathered._replace(reduced=()), None, local.dtype, local.device
                )
                local = conform(parameter.data, gathered)
            local = self._stored(local if is_sharded else sharding.shards(local)[sharding.scatter_group.index])
            spec = make_spec(sharding.mesh, sharding.layout, None, local.dtype, local.device, sharding.batch_axes)
            adopt(parameter, wrap(local, spec))
        parameter._sharding = sharding  # type: ignore[attr-defined]

    def share_first_value(self, parameter: Tensor) -> None:
        """For a parameter that joins late. By then the ranks' random streams have often gone apart."""
        formats.strip(parameter)
        if not (isinstance(parameter, DTensor) or parameter.is_meta):
            value = parameter.detach().to(self.mesh.device, copy=True, memory_format=torch.contiguous_format)
            self.mesh.everyone.broadcast(value, 0)
            parameter.data.copy_(value)

    def not_yet_sharded(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """The tensors of which each rank of the mesh has brought a copy of its own."""
        parts = {id(part): part for parameter in parameters for part in formats.parts(parameter)}.values()
        return [part for part in parts if not (hasattr(part, "_sharding") or self._is_derived(part))]

    def _is_derived(self, parameter: Tensor) -> bool:
        """Whether it was computed from sharded parameters, as by `weight_norm`, and has to be laid out anew."""
        if not (isinstance(parameter, DTensor) and parameter.device_mesh == self.mesh):
            return False
        if not self.own_axes:  # any other layout can stay, but no pending sum, as of rows from a sharded table
            return bool(layout_of(parameter).partial)
        return spec_of(parameter).batch_axes == self.own_axes or not self.own_batches

    def _stored(self, shard: Tensor) -> Tensor:
        device = shard.device if shard.is_meta else self.mesh.device
        if isinstance(self.offload, CPUOffloadPolicy) and not shard.is_meta:
            return _on_host(shard, self.pins)
        return shard.to(device, copy=True, memory_format=torch.contiguous_format)

    def _shared(self, known: Sharding) -> Sharding:
        if known.own_axes != self.own_axes or known.mesh.root.grid != self.mesh.root.grid:
            raise ShardwiseValueError(
                f"A parameter of shape {known.layout.shape} is already sharded over {known.mesh}, so it cannot be "
                f"sharded over {self.mesh} too. Give modules that share a parameter the same mesh."
            )
        return known if known.own_batches == self.own_batches else replace(known, own_batches=self.own_batches)

    def _starting_point(self, parameter: Tensor) -> tuple[DeviceMesh, Layout]:
        """The mesh on which the parameter will live, and its present layout there. That mesh starts with our axes."""
        if nn.parameter.is_lazy(parameter) or parameter.layout is not torch.strided:
            raise ShardwiseValueError(
                "Cannot shard a lazy or sparse parameter. Run a lazy module once first, or list it in ignored_params."
            )
        if not isinstance(parameter, DTensor):
            return self.mesh, Layout.replicated(self.mesh.grid, parameter.shape)
        mesh = joined(self.mesh, parameter.device_mesh) if self.own_axes else self.mesh
        layout = None if mesh is None else layout_on(spec_of(parameter), mesh)
        if mesh is None or layout is None or layout.partial:
            raise ShardwiseValueError(
                f"A parameter of shape {tuple(parameter.shape)} is {parameter.placements} on {parameter.device_mesh}, "
                f"so it cannot be sharded over {self.mesh} too. Slice both meshes from one, along different dims, "
                'as in parallelize_module(model, mesh["tp"], plan) and fully_shard(model, mesh=mesh["dp"]).'
            )
        return mesh, layout

    def _dim(self, parameter: Tensor) -> int | None:
        """The dim to shard, or None for a parameter that stays whole."""
        chosen = from_pytorch(self.placement_fn(parameter)) if self.placement_fn else None  # type: ignore[arg-type]
        if chosen is None:
            return 0 if parameter.ndim else None
        if not isinstance(chosen, Shard | Replicate) or isinstance(chosen, CustomShard):
            raise ShardwiseValueError(
                f"shard_placement_fn returned {chosen!r} for a parameter of shape {tuple(parameter.shape)}. "
                "Return Shard(dim), Replicate() or None."
            )
        (chosen,) = normalize([chosen], Mesh((1,)), parameter.shape)
        return getattr(chosen, "dim", None)


def _along(dim: int | None, part: Tensor) -> Placement:
    dims = [each for each in (dim, 0) if dim is not None and each < part.ndim and part.shape[each] > 1]  # type: ignore[operator, index]
    return Shard(dims[0]) if dims else Replicate()  # type: ignore[arg-type]


def _refitted(layout: Layout, shape: Shape) -> Layout:
    """For a tensor of `shape`: the same axes shard the same dims."""
    new = Layout.replicated(layout.mesh, shape)
    for dim, sharding in enumerate(layout.shardings if len(shape) == len(layout.shape) else ()):
        if sharding:
            fits = shape[dim] == layout.shape[dim]
            new = new.with_sharding(
                dim, sharding if fits else shardings.chunked(shape[dim], layout.mesh, shardings.axes_of(sharding))
            )
    return new


def joined(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh | None:
    """The mesh with the dims of both, if they are different slices of one."""
    inner_axes = inner.axes_in(outer.root) or ()
    spanned = sum(outer.root_axes + inner_axes, ())
    if not inner_axes or len(set(spanned)) != len(spanned):
        return None
    names = (outer.mesh_dim_names or ()) + (inner.mesh_dim_names or ())
    named = len(set(names)) == outer.ndim + inner.ndim
    return outer.root._derive(outer.root_axes + inner_axes, names if named else None)
