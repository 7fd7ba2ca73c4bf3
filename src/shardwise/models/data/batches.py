"""How a model takes its batches, and making any distributed model take them as a parallelized one does."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from torch import nn

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.fsdp.module import FSDPModule
from shardwise.fsdp.sharding import joined
from shardwise.fsdp.unit import Unit
from shardwise.fsdp.whole_batches import hold_whole_batches
from shardwise.layout import sharding as shardings
from shardwise.layout.mesh import Axes
from shardwise.models.blocks import usual_batch_dim
from shardwise.models.entry import Entry, entry_of
from shardwise.parallel.apply import LOCAL_STYLE
from shardwise.tensor.dtensor import DTensor


class BatchLayout(NamedTuple):
    """
    Attributes:
        mesh: The model's mesh.
        axes: The axes of it that shard the batch, ascending.
        dim: The dim of the inputs that counts examples.
    """

    mesh: DeviceMesh
    axes: Axes
    dim: int

    @property
    def parts(self) -> int:
        """The number of data-parallel ranks."""
        return self.mesh.grid.size(self.axes)

    def own_rows(self, total: int) -> slice:
        """Those of a batch that the model would give this rank."""
        if self.parts == 1:
            return slice(0, total)
        (factor,) = shardings.chunked(total, self.mesh.grid, self.axes)
        held = factor.shards[self.mesh.grid.index(self.mesh.coordinate or (), self.axes)]
        return slice(*held[0]) if held else slice(0, 0)


def batch_layout(model: nn.Module) -> BatchLayout | None:
    """That of the distributed model which `model` is or wraps. None if nothing in it is distributed."""
    if not isinstance(model, nn.Module):
        raise ShardwiseTypeError(f"Expected a model, which is an nn.Module, and got a {type(model).__name__}.")
    found = [BatchLayout(e.mesh, e.data_axes, e.batch_dim) for e in _entries(model) if e.is_permanent]
    units = _fully_sharded(model)
    if found and not units:
        return _the_same(model, found)
    meshes = [slot.sharding.came_as[0] for unit in units for slot in unit.slots if slot.sharding.came_as]
    taken = {id(slot.parameter) for unit in units for slot in unit.slots}
    taken.update(id(p) for unit in units if unit.users for module in unit.modules for p in module.parameters())
    meshes += [p.device_mesh for p in model.parameters() if isinstance(p, DTensor) and id(p) not in taken]
    inner, dim = max(meshes, key=lambda mesh: mesh.ndim, default=None), usual_batch_dim(model)
    if not units:
        return None if inner is None else BatchLayout(inner, (), dim)
    for outer in dict.fromkeys(unit.scheme.mesh for unit in units):
        mesh = outer if inner is None else joined(outer, inner) or outer
        found.append(BatchLayout(mesh, tuple(range(outer.ndim)), dim))
    return _the_same(model, found)


class whole_batches:
    """Within the block, `model` runs the single-device program, as it does after `parallelize`.

    Every rank passes the whole batch, or DTensors sharded by rows, and gets the global loss and the whole batch's
    gradients. A model that is parallelized, or not distributed, stays as it is. Blocks may nest and overlap.
    """

    # No generator, which would leave the block when it is collected: some callers enter it for good.

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._exits: list[contextlib.ExitStack[bool | None]] = []

    def __enter__(self) -> None:
        model, layout = self._model, batch_layout(self._model)
        units = _fully_sharded(model)
        if layout is not None and units and layout.parts > 1:
            _check_styles(model)
        with contextlib.ExitStack() as stack:
            for unit in units:
                stack.callback(hold_whole_batches, unit, -1)
                hold_whole_batches(unit, +1)
            if layout is not None and (units or not any(entry.is_permanent for entry in _entries(model))):
                axes = tuple(axis for axis in layout.axes if layout.mesh.size(axis) > 1)
                Entry(layout.mesh, axes, layout.dim, ()).install(model)
            for entry in _entries(model):
                entry.hold(+1)
                stack.callback(entry.hold, -1)
                stack.callback(setattr, entry, "compared", entry.compared)  # other code may feed the model later
            self._exits.append(stack.pop_all())

    def __exit__(self, *exception: object) -> None:
        self._exits.pop().close()


def _entries(model: nn.Module) -> list[Entry]:
    return list(dict.fromkeys(filter(None, map(entry_of, model.modules()))))


def _fully_sharded(model: nn.Module) -> list[Unit]:
    units = (module._unit for module in model.modules() if isinstance(module, FSDPModule))
    return list(dict.fromkeys(unit for unit in units if unit.scheme.own_axes))


def _the_same(model: nn.Module, layouts: list[BatchLayout]) -> BatchLayout:
    def rows(layout: BatchLayout) -> object:
        return layout.mesh.root.grid, [layout.mesh.root_axes[axis] for axis in layout.axes], layout.dim

    for other in layouts:
        if rows(other) != rows(layouts[0]):
            raise ShardwiseValueError(
                f"The parts of this {type(model).__name__} shard their batches differently: {layouts[0]} and {other}. "
                "Shard all of them over the same mesh, or pass the part that takes the batch."
            )
    return layouts[0]


def _check_styles(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if style := vars(module).get(LOCAL_STYLE):
            raise ShardwiseValueError(
                f"The {style} of {name or 'the model'!r} hands out local tensors. Where the model takes whole batches, "
                "those would hold only this rank's rows and be taken for all of them. Remove use_local_output=True "
                "and use_local_input=True from the plan, or lay the model out with shardwise.parallelize."
            )
