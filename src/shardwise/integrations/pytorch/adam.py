"""Adam and AdamW update the local tensors directly. Their operators would be half of a training step's dispatches."""

from __future__ import annotations

from collections.abc import Callable
from math import pi
from typing import Any

import torch
from torch import Tensor

from shardwise.base import transforms
from shardwise.base.modes import state
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import history
from shardwise.tensor.ops.foreach import updates

_CONSTANTS = {bool, int, float, type(None)}


def update(original: Callable[..., None], *lists: Any, **options: Any) -> None:
    """Wraps `adam`. Its lists are parameters, gradients, two moments, AMSGrad's maxima, and step counts."""
    if torch.compiler.is_compiling() or not _is_elementwise(lists, options):
        return original(*lists, **options)
    *tensors, maxima, steps = lists
    is_fused = bool(options.get("fused"))
    shared = history.of_text(repr([(name, float(value or 0)) for name, value in sorted(options.items())]))
    # A fused optimizer counts its steps on the device. Reading them on an accelerator would make the host wait.
    digests = [shared + hash(step.item() * pi) if step.is_cpu or not is_fused else shared for step in steps]

    def on(given: updates.Lists) -> None:
        original(*given[:4], given[4] if maxima else maxima, steps, **options)

    updates.run(on, [*tensors, maxima] if maxima else tensors, digests, is_fused)


def _is_elementwise(lists: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether it updates DTensors, with no graph, and with no tensor that serves all elements but the step counts."""
    if len(lists) != 6 or DTensor not in map(type, lists[0]):
        return False
    if torch.is_grad_enabled() or state.checked or transforms.is_active():
        return False
    if options.get("capturable") and not options.get("fused"):
        return False
    return (
        _CONSTANTS.issuperset(map(type, options.values()))
        and set(map(type, lists[5])) == {Tensor}
        and len(set(map(len, filter(None, lists)))) == 1
    )
