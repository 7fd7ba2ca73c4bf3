"""Loading an optimizer. A fresh one has no state to fill, so its state is laid out after its parameters."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.checkpoint.format.manifest import Stored
from shardwise.checkpoint.format.values import OptimizerState, Path
from shardwise.checkpoint.state.targets import empty_of
from shardwise.fsdp.sharding import resting_device
from shardwise.layout.layout import Layout
from shardwise.layout.sharding import WHOLE
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import spec_of

if TYPE_CHECKING:
    from shardwise.checkpoint.state.matching import Matcher

_COUNTERS = ("step", "mu_product", "eta", "mu")  # plain numbers in `torch.optim`, even beside a scalar parameter


def match(matcher: Matcher, optimizer: torch.optim.Optimizer, saved: Any, path: Path) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    names = [matcher.parameter_names.get(id(parameter)) for parameter in parameters]
    numbers = _saved_numbers(optimizer, names, saved)
    if isinstance(numbers, str):
        return matcher.mismatch(path, numbers)
    if isinstance(saved, OptimizerState):
        for index, (parameter, name, number) in enumerate(zip(parameters, names, numbers)):
            if list(parameter.shape) != saved.shapes[number]:
                shapes = f"{list(parameter.shape)}, and was saved for one of shape {saved.shapes[number]}"
                return matcher.mismatch(path, f"has a parameter {name or index!r} of shape {shapes}")
    loaded = matcher.build({key: item for key, item in saved.items() if key != "state"}, path)
    # Entries of no parameter stay as they are.
    loaded["state"] = matcher.build({key: saved["state"][key] for key in saved["state"].keys() - set(numbers)}, path)
    for index, (parameter, number) in enumerate(zip(parameters, numbers)):
        if number in saved["state"]:
            current = optimizer.state.get(parameter, {})
            loaded["state"][index] = _state_of(matcher, parameter, current, saved["state"][number], (*path, index))
    positions = iter(range(len(parameters)))
    for group, own in zip(loaded["param_groups"], optimizer.param_groups):
        group["params"] = [next(positions) for _ in own["params"]]
        if "param_names" in own:
            group.pop("param_names", None)
    matcher.steps.append(functools.partial(_load, optimizer, parameters, loaded))


def _saved_numbers(optimizer: torch.optim.Optimizer, names: list[str | None], saved: Any) -> list[int] | str:
    """Each parameter's number in `saved`, by name where both sides have names, else by position. Or what is wrong."""
    kind = type(optimizer).__name__
    if not (isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()):
        return "is an optimizer, and was saved as something else"
    if isinstance(saved, OptimizerState) and saved.kind != kind:
        return f"is {kind}, and was saved as {saved.kind}"
    groups = [group["params"] for group in saved["param_groups"]]
    sizes, saved_sizes = [len(group["params"]) for group in optimizer.param_groups], list(map(len, groups))
    if sizes != saved_sizes:
        return f"has groups of {sizes} parameters, and was saved with groups of {saved_sizes}"
    by_position = [number for group in groups for number in group]
    known = saved.names if isinstance(saved, OptimizerState) else [None]
    if None in names or None in known or len(set(names)) != len(names):
        return by_position
    by_name, group_of = dict(zip(known, by_position)), {n: i for i, group in enumerate(groups) for n in group}
    for name, number in zip(names, by_position):
        if name not in by_name or group_of[by_name[name]] != group_of[number]:
            return f"has the parameter {name!r} in group {group_of[number]}, and was saved without it there"
    return [by_name[name] for name in names]


def _state_of(matcher: Matcher, parameter: Tensor, current: dict[Any, Any], saved: Any, path: Path) -> dict[Any, Any]:
    state: dict[Any, Any] = {}
    for key, item in saved.items():
        own = current.get(key)
        if isinstance(own, Tensor) and matcher.fits(own, item):
            matcher.fill(state.setdefault(key, own), item, (*path, key))
        else:
            state[key] = matcher.build(item, (*path, key), functools.partial(_empty_beside, parameter, key))
    return state


def is_number(shape: tuple[int, ...], parameter: Tensor, key: Any) -> bool:
    """Whether an entry of a parameter's state stays a plain scalar, such as the step count."""
    return not shape and (parameter.ndim > 0 or key in _COUNTERS)


def _empty_beside(parameter: Tensor, key: Any, stored: Stored) -> Tensor:
    """Cut as the parameter is. Other shapes, such as Adafactor's rows, are cut only if they were when saved."""
    shape, dtype = stored.shape, stored.dtype
    if is_number(shape, parameter, key):
        return torch.empty((), dtype=dtype, device="cpu")
    if not isinstance(parameter, DTensor):
        if shape == parameter.shape and not parameter.is_meta:
            return torch.empty_like(parameter, dtype=dtype)  # fused kernels need the parameter's strides
        return torch.empty(shape, dtype=dtype, device="cpu" if parameter.is_meta else parameter.device)
    spec = spec_of(parameter)
    layout = Layout.replicated(spec.layout.mesh, shape)
    if shape == spec.shape or (stored.is_sharded and len(shape) == spec.ndim):
        shardings = [
            sharding if size == own else WHOLE for sharding, size, own in zip(spec.layout.shardings, shape, spec.shape)
        ]
        layout = layout._replace(shardings=tuple(shardings))
    device = resting_device(parameter) if parameter.is_meta else spec.device
    return empty_of(spec.replace(layout=layout, strides=None, dtype=dtype, device=device))


def _load(optimizer: torch.optim.Optimizer, parameters: list[Tensor], loaded: dict[str, Any]) -> None:
    optimizer.load_state_dict(loaded)
    # That cast the state to each parameter's dtype, which would lose float32 moments of bfloat16 weights.
    for index, parameter in enumerate(parameters):
        for key, item in loaded["state"].get(index, {}).items():
            taken = optimizer.state[parameter].get(key)
            if isinstance(item, Tensor) and isinstance(taken, Tensor) and taken.dtype != item.dtype and key != "step":
                optimizer.state[parameter][key] = item.to(taken.device)
            elif isinstance(item, str):
                optimizer.state[parameter][key] = item
