"""Buffers that no checkpoint holds, such as rotary tables, in a model that was built on the meta device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import torch_private
from shardwise.base.module_copies import copy_without_weights
from shardwise.checkpoint.state.unset import is_unset

Initializer = Callable[[nn.Module], object]

_loaded = WeakIdKeyDictionary()  # of modules


def recompute(model: nn.Module) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """The name, the tensor and the right value of each such buffer that has no values. None if that is unknown.

    After `to_empty` they hold garbage. So this includes those that it left, and those of a Transformers model that
    was built on the meta device and never initialized or loaded. Any other keeps its value, which the program or a
    forward may have changed, as with dynamic rotary tables.
    """
    for prefix, module, initialize in _walk(model, "", None):
        own = {name: getattr(module, name, None) for name in sorted(torch_private.transient_buffer_names(module))}
        is_suspect = initialize and not (getattr(module, "_is_hf_initialized", False) or module in _loaded)
        wanted = {n: b for n, b in own.items() if b is not None and (b.is_meta or is_suspect or is_unset(b))}
        if wanted:
            with torch.inference_mode(False), torch.no_grad():  # we watch the version counters
                computed = _initialized(module, list(wanted), initialize or _reset)
            for name, buffer in wanted.items():
                if name in computed or buffer.is_meta:
                    yield prefix + name, buffer, computed.get(name)


def note_load(model: nn.Module) -> None:
    _loaded.update((module, True) for module in model.modules() if torch_private.transient_buffer_names(module))


def _walk(module: nn.Module, prefix: str, initialize: Initializer | None) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module, with the initializer of the nearest Transformers model around it."""
    initialize = getattr(module, "_init_weights", initialize) if hasattr(module, "base_model_prefix") else initialize
    yield prefix, module, initialize
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.", initialize)


def _reset(module: nn.Module) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()  # type: ignore[operator]


def _initialized(module: nn.Module, names: list[str], initialize: Initializer) -> dict[str, Tensor]:
    """Runs the initializer on a copy whose other tensors are meta, so that it can touch nothing else."""
    twin = copy_without_weights(module, _on_meta, deep=False)
    blanks = {name: torch.zeros_like(getattr(twin, name), device="cpu") for name in names}
    for name, blank in blanks.items():
        setattr(twin, name, blank)
    versions = {name: blank._version for name, blank in blanks.items()}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        initialize(twin)
    after = {name: getattr(twin, name) for name in names}
    written = [name for name in names if after[name] is not blanks[name] or after[name]._version != versions[name]]
    return {name: after[name] for name in written if not after[name].is_meta}


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty
