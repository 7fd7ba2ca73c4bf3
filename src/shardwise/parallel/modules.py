"""`distribute_module`: a whole module as DTensors, partitioned by a function of the user's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwise.base import checks, formats, shardable
from shardwise.base.dispatch_state import mode_of_weights
from shardwise.base.errors import ShardwiseValueError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.layout import Layout
from shardwise.parallel import ties
from shardwise.tensor.api.placing import place
from shardwise.tensor.api.restoring import restore_in_forward
from shardwise.tensor.core.meshes import given_or_current
from shardwise.tensor.core.rebinding import adopt
from shardwise.tensor.dtensor import DTensor


def distribute_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> nn.Module:
    """Makes every parameter and buffer of `module` a DTensor, in place. Ties and optimizers keep working.

    `partition_fn(name, submodule, mesh)` may replace some with DTensors of its choice; the rest are
    replicated. `input_fn(module, inputs, mesh)` and `output_fn(module, outputs, mesh)` convert what
    goes into and comes out of `module`.
    """
    mesh = given_or_current(device_mesh)
    checks.expect("module", module, nn.Module, "an nn.Module")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        shardable.check_tensor(repr(name), tensor)
    formats.check_all([(repr(name), parameter) for name, parameter in module.named_parameters()])
    before, after = _with_mesh(input_fn, mesh), _with_mesh(output_fn, mesh)
    if partition_fn is not None:
        checks.expect_function("partition_fn", partition_fn, "name", "module", "device_mesh")
    with mode_of_weights(module.parameters()), ties.watching(module.modules()):
        if partition_fn is not None:
            _partition(module, mesh, partition_fn)
        for tensor in (*module.parameters(), *module.buffers()):
            with formats.stored(tensor) as parts:
                for part in parts:
                    if not isinstance(part, DTensor):
                        adopt(part, place(part, mesh, Layout.replicated(mesh.grid, part.shape)))
    restore_in_forward(module)
    if before:
        module.register_forward_pre_hook(before)
    if after:
        module.register_forward_hook(lambda owner, inputs, outputs: after(owner, outputs))
    return module


def _with_mesh(function: Callable[..., Any] | None, mesh: DeviceMesh) -> Callable[[nn.Module, Any], Any] | None:
    if function is None:
        return None
    try:
        count = len(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        raise checks.wrong_type("input_fn or output_fn", "a function of (module, values, mesh)", function) from None
    if count not in (2, 3):
        raise ShardwiseValueError(f"{function} takes {count} arguments. It should take (module, values, device_mesh).")
    return lambda module, values: function(module, values, mesh) if count == 3 else function(values, mesh)


def _partition(module: nn.Module, mesh: DeviceMesh, partition_fn: Callable[[str, nn.Module, DeviceMesh], None]) -> None:
    """Runs `partition_fn`, and moves each replacement that it makes into the parameter that it replaced."""
    slots = [
        (owner, name, parameter)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]
    for name, submodule in module.named_modules():
        partition_fn(name, submodule, mesh)
    for owner, name, original in slots:
        new = getattr(owner, name, None)
        if new is not original and isinstance(new, DTensor) and new.shape == original.shape:
            adopt(original, new)
            setattr(owner, name, original)
