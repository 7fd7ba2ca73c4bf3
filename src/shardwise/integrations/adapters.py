"""PEFT's adapters, when they are added to a model that is laid out already."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.models.data import generators
from shardwise.models.entry import largest_mesh
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.ops.random.stream import first_rank_stream

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def inject(original: Callable[..., Any], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Every rank draws the first rank's initial values. They may be merged or saved before any forward sees them."""
    with contextlib.ExitStack() as stack:
        if (mesh := largest_mesh(model)) is not None:
            stack.enter_context(generators.of_first_rank(mesh.everyone))  # adapters are mostly made on the host
            stack.enter_context(first_rank_stream(mesh, mesh.device, None))
            stack.enter_context(_WholeValues())
        return original(tuner, model, *args, **kwargs)


def combine(original: Callable[..., Any], tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if largest_mesh(tuner) is None else _WholeValues():
        return original(tuner, *args, **kwargs)


class _WholeValues(TorchFunctionMode):
    """A new adapter is plain until the next forward, and PEFT assigns it values that come from sharded weights.

    Elsewhere `plain.data = dtensor` raises, since the two could not share their memory. PEFT drops the DTensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and isinstance(args[1], DTensor) and not isinstance(args[0], DTensor):
            args = args[0], args[1].full_tensor().detach().clone()
        return func(*args, **(kwargs or {}))
