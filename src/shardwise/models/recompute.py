"""Activation checkpointing for each block of a model."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.base import torch_private
from shardwise.models.build import blocks_of


def recompute_blocks(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):  # which also keeps the KV cache from filling twice
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return
    for block in blocks_of(model) or [model]:
        norms = [module for module in block.modules() if getattr(module, "track_running_stats", False)]
        torch_private.wrap_call(block, functools.partial(_checkpointed, norms))


def _checkpointed(norms: list[nn.Module], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    runs = itertools.count()

    def run(*args: Any) -> Any:
        with _statistics_kept(norms if next(runs) else []):
            return call(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


@contextlib.contextmanager
def _statistics_kept(norms: list[nn.Module]) -> Iterator[None]:
    """A recomputed batch must not count twice in the running statistics."""
    buffers = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in buffers:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in buffers:
            setattr(norm, name, buffer)
