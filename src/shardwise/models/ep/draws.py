"""Noticing a random draw in a registered stack that its trial did not see, as when dropout is turned on later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.arguments import Args, Kwargs
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.memory import HOST
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.ops.random.stream import state_of_generator


@torch_private.breaks_the_graph
def states(device: torch.device) -> list[bytes]:
    """Those of PyTorch's generators on the host and on `device`. Reading them does not wait for the device."""
    return [state_of_generator(each, None)[0]().numpy().tobytes() for each in {HOST, device} if each.type != "meta"]


@torch_private.breaks_the_graph
def refuse_since(
    before: list[bytes], stack_of: Callable[[dict[str, Tensor]], nn.Module], own: dict[str, Tensor], *arguments: Tensor
) -> None:
    """Raises if the call of `stack_of(own)` that has just ended drew.

    Another thread may have moved the generators, as a loader's does. So the call is repeated under a watch, which only
    sees this thread, and would be too slow for every call. This rank may be alone in that, so it uses no DTensor.
    """
    if states(arguments[0].device) == before:
        return
    plain = {
        name: torch.ones((), dtype=x.dtype, device=x.device).expand(x.shape) if isinstance(x, DTensor) else x
        for name, x in own.items()
    }
    stack = stack_of(plain)
    with torch.no_grad(), _Watch(type(stack).__name__):
        stack.forward(*(x.clone() for x in arguments))


class _Watch(torch_private.TorchDispatchMode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise ShardwiseRuntimeError(
                f"{self._name} is a registered stack of experts, and its forward now draws random numbers ({op}). Each "
                "rank runs it on other tokens, so the draws would not be those of one process. Apply dropout to its "
                "result instead, or turn it on before parallelize, which then runs the stack as a dense layer."
            )
        return op(*args, **(kwargs or {}))
