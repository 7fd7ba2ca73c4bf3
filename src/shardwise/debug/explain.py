"""`explain`: the layout of a tensor or a model, or the steps of a redistribution."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise.base import checks
from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.base.text import counted, printable, show_bytes, show_type, table
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.debug import blocks, pictures
from shardwise.layout import sharding as shardings
from shardwise.layout.placements import Placement, Shard, from_layout, normalize
from shardwise.models import report
from shardwise.reshard.steps import Step
from shardwise.tensor.api import redistribute
from shardwise.tensor.core.meshes import given_or_current
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import spec_of


class Explanation:
    """`str()` gives it as plain text, rich draws it in colour, and `svg` is its picture."""

    def __init__(self, title: str, notes: Sequence[str], grid: blocks.Grid | None = None) -> None:
        self._title, self._notes, self._grid = printable(title), list(map(printable, notes)), grid

    @property
    def svg(self) -> str:
        return pictures.as_svg(self._title, self._grid, self._notes)

    def __str__(self) -> str:
        return "\n".join([self._title, *([pictures.as_text(self._grid)] if self._grid else []), *self._notes])

    def __repr__(self) -> str:
        return f"<Explanation of {self._title}>"  # a prompt echoes it below the drawing

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich.text import Text  # which, unlike a string, is not read as markup

        yield Text(self._title, style="bold")
        if self._grid:
            yield pictures.for_rich(self._grid, options.max_width)
        yield from map(Text, self._notes)

    def _repr_svg_(self) -> str | None:
        return self.svg if self._grid else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def show(self) -> None:
        """Draws it on standard output."""
        try:
            from rich.console import Console
        except ImportError:
            return print(self)
        console = Console()
        if not (self._grid and console.is_terminal):  # a log gets no colours, and no lines folded at 80 columns
            return print(self)
        console.print(self)


def explain(
    source: Tensor | nn.Module,
    target: DTensor | Sequence[Placement] | None = None,
    *,
    mesh: DeviceMesh | None = None,
    show: bool = True,
) -> Explanation:
    """Shows which rank holds which block of a tensor, or the layouts and bytes of a model's parameters.

    With a `target`, a DTensor or placements on `mesh`, it shows the steps and bytes of redistributing to that.
    It never communicates, so one rank may call it alone. In a notebook the result draws itself, as a cell's value.

    With `show=False` nothing is printed: `str()` of the result gives its text, and `.svg` its picture. A picture shows
    two dims: the first two that are sharded, or else the last ones. Of more than eight shards along a dim, it shows the
    first four and the last.
    """
    checks.expect_flags(show=show)
    if target is not None or mesh is not None:
        explanation = _of_move(source, target, mesh)
    elif isinstance(source, DTensor):
        explanation = _of_tensor(spec_of(source))
    elif isinstance(source, Tensor):
        explanation = Explanation(
            f"{show_type(source)} on {source.device}", ["A plain tensor: this rank holds all of it."]
        )
    elif isinstance(source, nn.Module):
        explanation = _of_model(source)
    else:
        raise ShardwiseTypeError(f"explain takes a tensor or an nn.Module, and got a {type(source).__name__}.")
    if show and not _is_in_notebook():
        explanation.show()
    return explanation


def _is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _mesh_in_words(mesh: DeviceMesh) -> str:
    if mesh.mesh_dim_names is None:
        return f"a mesh of {' x '.join(map(str, mesh.shape))}"
    return ", ".join(f"{name}={size}" for name, size in zip(mesh.mesh_dim_names, mesh.shape))


def _of_tensor(spec: Spec) -> Explanation:
    title = f"{show_type(spec)} on {_mesh_in_words(spec.mesh)}"
    if 0 in spec.shape:
        return Explanation(title, [*_roles(spec), "The tensor has no elements."])
    grid, mesh = blocks.grid_of(spec.layout), spec.layout.mesh
    sizes = {rank: math.prod(spec.layout.local_shape(mesh.coordinate(rank))) for rank in sorted(mesh.ranks)}
    least, most, whole = (
        n * spec.dtype.itemsize for n in (min(sizes.values()), max(sizes.values()), spec.shape.numel())
    )
    held = " to ".join(dict.fromkeys(map(show_bytes, (least, most))))
    notes = [*_roles(spec), f"Each block names its ranks. A rank holds {held} of {show_bytes(whole)}."]
    if hidden := [dim for dim, sharding in enumerate(spec.layout.shardings) if sharding and dim not in grid[:2]]:
        notes.append(f"The ranks of a block divide it further, along dim {' and '.join(map(str, hidden))}.")
    if idle := [rank for rank, size in sizes.items() if not size]:
        notes.append(f"Empty on {'rank' if len(idle) == 1 else 'ranks'} {blocks.show_ranks(idle)}.")
    return Explanation(title, notes, grid)


def _roles(spec: Spec) -> Iterator[str]:
    layout = spec.layout
    roles = {axis: f"holds the terms of a pending {op}" for axis, op in layout.partial}
    roles |= {
        axis: f"shards dim {dim}"
        for dim, sharding in enumerate(layout.shardings)
        for axis in shardings.axes_of(sharding)
    }
    for axis, (name, placement) in enumerate(zip(spec.mesh.axis_names, spec.placements)):
        yield f"{name} {roles.get(axis, 'holds copies')}: {_short(placement)}"


def _short(placement: Placement) -> str:
    """Without the runs of a custom sharding, which the picture shows."""
    return f"{type(placement).__name__}({placement.dim})" if isinstance(placement, Shard) else repr(placement)


def _listed(placements: Sequence[Placement]) -> str:
    return f"[{', '.join(map(_short, placements))}]"


def _of_model(model: nn.Module) -> Explanation:
    parameters = list(model.parameters())
    title = f"{type(model).__name__}, {counted(sum(p.numel() for p in parameters), 'parameter')}"
    meshes = list(dict.fromkeys(p.device_mesh.root for p in parameters if isinstance(p, DTensor)))
    if not meshes:
        size = show_bytes(sum(p.numel() * p.dtype.itemsize for p in parameters))
        return Explanation(title, [f"No parameter is distributed: this rank holds all {size}."])
    if len({mesh.grid for mesh in meshes}) > 1:
        raise ShardwiseValueError(
            f"The parameters lie on unrelated meshes, {' and '.join(map(repr, meshes))}, which one table cannot show. "
            "Explain each part of the model by itself."
        )
    return Explanation(f"{title}, on {_mesh_in_words(meshes[0])}", report.describe(model, meshes[0]).table.split("\n"))


def _of_move(source: Any, target: Any, mesh: DeviceMesh | None) -> Explanation:
    if (
        not isinstance(source, DTensor)
        or target is None
        or (isinstance(target, Tensor) and not isinstance(target, DTensor))
    ):
        raise ShardwiseTypeError(
            "explain(source, target) takes a DTensor, and a DTensor or a list of placements. "
            f"Got a {type(source).__name__} and a {type(target).__name__}."
        )
    if isinstance(target, DTensor):
        if target.shape != source.shape or mesh is not None:
            raise ShardwiseValueError(
                f"A target tensor brings its own mesh, and has the source's shape, {tuple(source.shape)}. "
                f"Got one of shape {tuple(target.shape)}, and mesh={mesh}."
            )
        mesh, target = target.device_mesh, target.placements
    spec = spec_of(source)
    mesh = spec.mesh if mesh is None else given_or_current(mesh)
    goal, move = redistribute.resolve(spec, mesh.key, normalize(target, mesh.grid, spec.shape))
    title = f"{show_type(spec)} on {_mesh_in_words(spec.mesh)}"
    title += f", from {_listed(spec.placements)} to {_listed(goal.placements)}"
    if mesh is not spec.mesh:
        title += f" on {_mesh_in_words(mesh)}"
    if not move.communicates:
        return Explanation(title, ["No communication: each rank already holds what it needs."])

    ranks, itemsize = {*move.source.mesh.ranks, *move.target.mesh.ranks}, spec.dtype.itemsize
    meshes = (spec.mesh,) if spec.mesh is mesh else (spec.mesh.root, mesh.root)
    rows = [_step_row(step, meshes, spec, ranks) for step in move.redistribution.steps]
    received, peak = (
        show_bytes(max(map(of, ranks)) * itemsize) for of in (move.redistribution.received, move.redistribution.peak)
    )
    steps = table([("step", "axis", "most bytes received", "result"), *rows], numbers=(2,))
    total = f"A rank receives at most {received}, and holds at most {peak} besides its source."
    return Explanation(title, [*steps.split("\n"), total])


def _step_row(step: Step, meshes: Sequence[DeviceMesh], spec: Spec, ranks: set[int]) -> tuple[str, ...]:
    names = next(mesh for mesh in meshes if mesh.grid == step.source.mesh).axis_names
    axis = "+".join(names[axis] for axis in step.axes) if step.source.mesh == step.target.mesh else "between meshes"
    result = _listed(from_layout(step.target))
    if step.target.shape != spec.shape:
        result += f", viewed as {list(step.target.shape)}"
    kind = f"{step.kind} ({step.op})" if step.reduces else step.kind
    return kind, axis or "-", show_bytes(max(map(step.received, ranks)) * spec.dtype.itemsize), result
