"""An auxiliary loss that an `autograd.Function` adds to the graph, and not to the loss, as some routers do.

    forward(ctx, x, auxiliary)  returns x
    backward(ctx, gradient)     returns gradient, and 1 for the auxiliary loss

A microbatch's weight does not reach that 1, so each would add its auxiliary loss in full. Nothing shows whether that
loss is a mean or a sum, or whether the program has scaled it already.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.base.errors import ShardwiseValueError
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import function_listeners, held_by

_INJECTS = (
    "{} passes a tensor on, and takes a number with a gradient, as if to add an auxiliary loss in backward. "
    "forward_backward cannot weigh that, so each microbatch adds it in full. Add it to the loss in loss_fn. Or scale "
    "it by the microbatch's share yourself, and pass weight_fn=."
)
_compared: weakref.WeakSet[type] = weakref.WeakSet()  # once, since that makes the host wait


@contextlib.contextmanager
def noticed(is_refused: bool) -> Iterator[None]:
    """Around a microbatch's forward, and its backward, where a reentrant checkpoint makes its graph."""

    def listen(cls: type, args: tuple[Any, ...], result: Any) -> None:
        if cls.__module__.startswith(("shardwise.", "torch.")) or not _has_graph(result) or result.numel() == 1:
            return
        tensors = list(filter(_has_graph, args))
        if not any(x.numel() == 1 and not x.is_leaf for x in tensors):
            return
        alike = [x for x in tensors if x.shape == result.shape and x is not result]  # that one it has written to
        is_passed_on = any(torch_private.is_alias_of(held_by(x), held_by(result)) for x in alike)
        if is_passed_on and is_refused:
            raise ShardwiseValueError(_INJECTS.format(cls.__name__))
        if cls not in _compared and not result.is_meta:
            _compared.add(cls)
            if is_passed_on or any(torch.equal(x, result) for x in alike):
                warnings.warn(_INJECTS.format(cls.__name__), stacklevel=1)

    function_listeners.append(listen)
    try:
        yield
    finally:
        function_listeners.remove(listen)


def _has_graph(x: Any) -> bool:
    return type(x) in (Tensor, DTensor) and x.requires_grad and not transforms.is_active()
