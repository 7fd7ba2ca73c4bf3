"""What is special about an optimizer: it numbers its parameters, and a fresh one has no state tensors to fill."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.format.manifest import Stored
from shardwise.checkpoint.format.values import OptimizerState
from shardwise.checkpoint.state.targets import empty_of
from shardwise.fsdp.sharding import resting_device
from shardwise.layout.layout import Layout
from shardwise.layout.sharding import WHOLE
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import spec_of

_COUNTERS = ("step", "mu_product", "eta", "mu")  # plain numbers in `torch.optim`, even beside a scalar parameter


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """In the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def saved_numbers(optimizer: torch.optim.Optimizer, names: list[str | None], saved: Any) -> list[int] | str:
    """The number in `saved` of each parameter, whose `names` are given. Or, as text, why the two do not fit."""
    numbers = _numbers_by_name_or_position(optimizer, names, saved)
    if isinstance(saved, OptimizerState) and not isinstance(numbers, str):
        for index, (parameter, name, number) in enumerate(zip(parameters_of(optimizer), names, numbers)):
            if list(parameter.shape) != saved.shapes[number]:
                shapes = f"{list(parameter.shape)}, and was saved for one of shape {saved.shapes[number]}"
                return f"has a parameter {name or index!r} of shape {shapes}"
    return numbers


def _numbers_by_name_or_position(
    optimizer: torch.optim.Optimizer, names: list[str | None], saved: Any
) -> list[int] | str:
    """By name if both sides have a name for every parameter."""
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


def is_number(shape: tuple[int, ...], parameter: Tensor, key: Any) -> bool:
    """Whether an entry of a parameter's state stays a plain scalar, such as the step count."""
    return not shape and (parameter.ndim > 0 or key in _COUNTERS)


def empty_beside(parameter: Tensor, key: Any, stored: Stored) -> Tensor:
    """Sharded like the parameter. Other shapes, such as Adafactor's rows, are so only if they were when saved."""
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


def load(optimizer: torch.optim.Optimizer, loaded: dict[str, Any]) -> None:
    """`loaded` has its state under this optimizer's numbers, and its groups as they were saved."""
    parameters = parameters_of(optimizer)
    positions = iter(range(len(parameters)))
    for group, own in zip(loaded["param_groups"], optimizer.param_groups):
        group["params"] = [next(positions) for _ in own["params"]]
        if "param_names" in own:
            group.pop("param_names", None)
    optimizer.load_state_dict(loaded)
    # That cast the state to each parameter's dtype, which would lose float32 moments of bfloat16 weights.
    for index, parameter in enumerate(parameters):
        for key, item in loaded["state"].get(index, {}).items():
            taken = optimizer.state[parameter].get(key)
            if isinstance(item, Tensor) and isinstance(taken, Tensor) and taken.dtype != item.dtype and key != "step":
                optimizer.state[parameter][key] = item.to(taken.device)
            elif isinstance(item, str):
                optimizer.state[parameter][key] = item
