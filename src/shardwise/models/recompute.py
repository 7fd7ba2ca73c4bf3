"""Activation checkpointing for each block of a model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.base import torch_private
from shardwise.models.build import blocks_of

Buffers = dict[tuple[nn.Module, str], torch.Tensor]


def recompute_blocks(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):  # which also keeps the KV cache from filling twice
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return
    for block in blocks_of(model) or [model]:
        torch_private.wrap_call(block, functools.partial(_checkpointed, block))


def _checkpointed(block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Forward may update buffers, as batch norm and spectral norm do. Recomputation starts from copies of the old."""
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    runs, before = itertools.count(), _copies(_buffers(block))

    def run(*args: Any) -> Any:
        if not next(runs):
            return call(*args, **kwargs)
        current = _buffers(block)
        _install(_copies(before))
        try:
            return call(*args, **kwargs)
        finally:
            _install(current)

    return checkpoint(run, *args, use_reentrant=False)


def _buffers(block: nn.Module) -> Buffers:
    return {
        (owner, name): buffer
        for owner in block.modules()
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
    }


def _copies(buffers: Buffers) -> Buffers:
    """A buffer that modules share stays shared."""
    made = {id(buffer): buffer.clone() for buffer in buffers.values()}
    return {place: made[id(buffer)] for place, buffer in buffers.items()}


def _install(buffers: Buffers) -> None:
    for (owner, name), buffer in buffers.items():
        setattr(owner, name, buffer)
