"""The user's gradient hooks on a DTensor. They lie on its local tensor, among the library's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import torch_private

_idle_passes = WeakIdKeyDictionary()  # by local tensor: the last backward pass that reached it without a gradient


class UsersHook(functools.partial[Any]):
    """Marks a hook as the user's."""


def any_in(*tables: dict[int, Any] | None) -> bool:
    return any(isinstance(hook, UsersHook) for table in tables if table for hook in table.values())


def after_accumulation(local: Tensor, hook: Callable[[], object]) -> RemovableHandle:
    def run(accumulated: Tensor) -> None:
        if _idle_passes.get(accumulated) != torch_private.backward_id():
            hook()

    return local.register_post_accumulate_grad_hook(UsersHook(run))


def skip_without_gradient(local: Tensor) -> None:
    """In backward: autograd runs the hooks after accumulation even if all that reaches the leaf is None."""

    def note(gradients: tuple[Tensor | None, ...]) -> None:
        handle.remove()
        if gradients[0] is None:  # another use of the leaf may have given one
            _idle_passes[local] = torch_private.backward_id()

    if local.requires_grad and any_in(torch_private.hooks_of(local)[1]):
        handle = torch.autograd.graph.get_gradient_edge(local).node.register_prehook(note)
