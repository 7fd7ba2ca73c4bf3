"""PEFT's adapters, when they are added to a model that is laid out already."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.models.data import generators
from shardwise.models.entry import entry_of
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.ops.random.stream import first_rank_stream

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def inject(original: Callable[..., Any], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Every rank draws the first rank's initial values. They may be merged or saved before any forward sees them."""
    with contextlib.ExitStack() as stack:
        if (mesh := _mesh_of(model)) is not None:
            stack.enter_context(generators.of_first_rank(mesh.everyone))  # adapters are mostly made on the host
            stack.enter_context(first_rank_stream(mesh, mesh.device, None))
            stack.enter_context(_WholeValues())
        return original(tuner, model, *args, **kwargs)


def combine(original: Callable[..., Any], tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if _mesh_of(tuner) is None else _WholeValues():
        return original(tuner, *args, **kwargs)


def _mesh_of(model: nn.Module) -> DeviceMesh | None:
    """The largest that it is laid out on, if this rank is in that."""
    meshes = [entry.mesh for entry in map(entry_of, model.modules()) if entry is not None]
    meshes += [parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)]
    mesh = max(dict.fromkeys(meshes), key=lambda mesh: mesh.size(), default=None)
    return None if mesh is None or mesh.coordinate is None else mesh


class _WholeValues(TorchFunctionMode):
    """A new adapter is plain until the next forward, and PEFT assigns it values that come from sharded weights.

    Elsewhere `plain.data = dtensor` raises, since the two could not share their memory. PEFT drops the DTensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and isinstance(args[1], DTensor) and not isinstance(args[0], DTensor):
            args = args[0], args[1].full_tensor().detach().clone()
        return func(*args, **(kwargs or {}))
