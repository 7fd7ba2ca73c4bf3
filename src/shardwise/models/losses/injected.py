"""An auxiliary loss that an `autograd.Function` adds to the graph, and not to the loss, as DeepSeek's routers do.

    forward(ctx, x, auxiliary)  returns x
    backward(ctx, gradient)     returns gradient, and 1 for the auxiliary loss

Scaling the loss does not reach that 1, so every microbatch would add its auxiliary loss in full.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import function_listeners, held_by


@contextlib.contextmanager
def weighted(share: Callable[[], float]) -> Iterator[None]:
    """Around a microbatch's forward. Any other gradient than 1 stays: the program has scaled that itself."""

    def listen(cls: type, args: tuple[Any, ...], result: Any) -> None:
        if cls.__module__.startswith("shardwise.") or not _has_graph(result) or not result.ndim:
            return
        tensors = list(filter(_has_graph, args))
        numbers = [x for x in tensors if not (x.ndim or x.is_leaf)]
        if numbers and any(x.ndim and torch_private.is_alias_of(held_by(x), held_by(result)) for x in tensors):
            for number in numbers:
                number.register_hook(weigh)

    def weigh(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else torch.where(gradient == 1, gradient * share(), gradient)

    function_listeners.append(listen)
    try:
        yield
    finally:
        function_listeners.remove(listen)


def _has_graph(x: Any) -> bool:
    return type(x) in (Tensor, DTensor) and x.requires_grad and not transforms.is_active()
