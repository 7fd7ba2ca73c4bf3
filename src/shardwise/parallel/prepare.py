"""The styles that only change the layout of what goes into a module or comes out of it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from shardwise.base import checks
from shardwise.base.errors import ShardwiseAssertionError, ShardwiseValueError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.placements import Placement
from shardwise.parallel import write_back
from shardwise.parallel.activations import arranged, distributed, handed_out
from shardwise.parallel.styles import ParallelStyle, checked_placement

Layouts = Placement | Sequence[Placement | None] | None
Change = tuple[Placement | None, Placement | None]  # what a plain tensor is a shard of, and what it should become


@dataclass(kw_only=True, eq=False)
class PrepareModuleInput(ParallelStyle):
    """Brings a module's inputs into the desired layouts. An input whose entry is None is left alone.

    Args:
        input_layouts: For each positional input, what a plain tensor is this rank's shard of.
        desired_input_layouts: For each, the layout in which the module gets it.
        input_kwarg_layouts, desired_input_kwarg_layouts: The same for keyword inputs, by name.
        use_local_output: Whether the module gets local tensors.
    """

    input_layouts: Layouts = None
    desired_input_layouts: Layouts = None
    input_kwarg_layouts: Mapping[str, Placement] | None = None
    desired_input_kwarg_layouts: Mapping[str, Placement] | None = None
    use_local_output: bool = False

    def __post_init__(self) -> None:
        checks.expect_flags(use_local_output=self.use_local_output)
        self._positional = _changes("input_layouts", self.input_layouts, self.desired_input_layouts)
        for name in ("input_kwarg_layouts", "desired_input_kwarg_layouts"):
            checks.expect(name, getattr(self, name), Mapping | None, "a dict from names to placements")
        given, desired = self.input_kwarg_layouts or {}, self.desired_input_kwarg_layouts or {}
        if given.keys() != desired.keys():
            raise ShardwiseAssertionError(
                f"input_kwarg_layouts names {list(given)} and desired_input_kwarg_layouts names {list(desired)}. "
                "Give both the same names."
            )
        changes = _changes("input_kwarg_layouts", list(given.values()), [desired[name] for name in given])
        self._keywords = dict(zip(given, changes))

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.register_forward_pre_hook(functools.partial(self._prepare, device_mesh), with_kwargs=True)
        write_back.install(module)
        return module

    def _prepare(self, tp_mesh: DeviceMesh, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        def prepared(value: Any, change: Change) -> Any:
            if change[0] is None or not isinstance(value, Tensor) or self.use_local_output:
                return _changed(value, change, tp_mesh, self.use_local_output)
            x = distributed(value, tp_mesh, change[0])
            moved = _changed(x, change, tp_mesh, False, reduced=True)
            return write_back.in_place_of(module, x, moved, may_keep=True)

        if self._positional:
            _check_count(module, "positional inputs", args, self._positional)
            args = tuple(map(prepared, args, self._positional))
        return args, {name: prepared(value, self._keywords.get(name, (None, None))) for name, value in kwargs.items()}


@dataclass(kw_only=True, eq=False)
class PrepareModuleOutput(ParallelStyle):
    """Brings a module's outputs into the desired layouts. An output whose entry is None is left alone.

    Args:
        output_layouts: For each output, what a plain tensor is this rank's shard of.
        desired_output_layouts: For each, the layout in which it is returned.
        use_local_output: Whether to return local tensors. By default only replicated outputs are returned so.
    """

    output_layouts: Layouts
    desired_output_layouts: Layouts
    use_local_output: bool | None = None

    def __post_init__(self) -> None:
        checks.expect_flags(use_local_output=self.use_local_output)
        self._changes = _changes("output_layouts", self.output_layouts, self.desired_output_layouts)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.register_forward_hook(functools.partial(self._prepare, device_mesh))
        return module

    def _prepare(self, tp_mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
        outputs = output if isinstance(output, tuple) else (output,)
        _check_count(module, "outputs", outputs, self._changes)
        prepared = [_changed(*pair, tp_mesh, self.use_local_output) for pair in zip(outputs, self._changes)]
        return tuple(prepared) if isinstance(output, tuple) else prepared[0]


@dataclass(kw_only=True, eq=False)
class PrepareModuleInputOutput(ParallelStyle):
    """`PrepareModuleInput` and `PrepareModuleOutput` on one module. `use_local_input` goes to the first."""

    input_layouts: Layouts = None
    desired_input_layouts: Layouts = None
    input_kwarg_layouts: Mapping[str, Placement] | None = None
    desired_input_kwarg_layouts: Mapping[str, Placement] | None = None
    use_local_input: bool = False
    output_layouts: Layouts
    desired_output_layouts: Layouts
    use_local_output: bool | None = None

    def __post_init__(self) -> None:
        checks.expect_flags(use_local_input=self.use_local_input)
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=self.input_layouts,
            desired_input_layouts=self.desired_input_layouts,
            input_kwarg_layouts=self.input_kwarg_layouts,
            desired_input_kwarg_layouts=self.desired_input_kwarg_layouts,
            use_local_output=self.use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=self.output_layouts,
            desired_output_layouts=self.desired_output_layouts,
            use_local_output=self.use_local_output,
        )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return self.prepare_module_output._apply(self.prepare_module_input._apply(module, device_mesh), device_mesh)


def _changes(name: str, given: Layouts, desired: Layouts) -> list[Change]:
    before, after = (list(x) if isinstance(x, Sequence) else [] if x is None else [x] for x in (given, desired))
    if len(before) != len(after):
        raise ShardwiseAssertionError(
            f"{name} is {given} and desired_{name} is {desired}. Give both the same number of entries."
        )
    return [(checked_placement(name, old), checked_placement(name, new)) for old, new in zip(before, after)]


def _check_count(module: nn.Module, what: str, values: Sequence[Any], changes: Sequence[Change]) -> None:
    if len(values) != len(changes):
        raise ShardwiseValueError(
            f"This {type(module).__name__} has {len(values)} {what}, and its style has layouts for {len(changes)}. "
            "Give one layout for each, with None for those to leave alone. Keyword inputs go in input_kwarg_layouts."
        )


def _changed(value: Any, change: Change, tp_mesh: DeviceMesh, use_local: bool | None, reduced: bool = False) -> Any:
    given, desired = change
    if given is None or value is None:
        return value
    if not isinstance(value, Tensor):
        raise ShardwiseAssertionError(
            f"A {type(value).__name__} cannot have the layout {given}. Put None in its place."
        )
    tensor = distributed(value, tp_mesh, given)
    if reduced and desired is not None and tensor.requires_grad and not given.is_replicate():
        # What is gathered for a module is most likely for its column-parallel layers. Other uses stay correct.
        return arranged(tensor, tp_mesh, desired, reduced=True)
    return handed_out(tensor, tp_mesh, desired or given, use_local)
