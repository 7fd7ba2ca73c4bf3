"""Checking that a block's recomputation repeats its forward.

A snapshot cannot hold all that a block may read: a global variable, a library's state, or a parameter that it updates
itself. So both runs measure the activations that they save. Comparing those waits for an accelerator, and is done only
for a block's first calls.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import devices, torch_private
from shardwise.base.dispatch_state import without_modes
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.modes import FIRST_CALLS

# The relative change of a norm that is put down to rounding. Some kernels add their terms in no fixed order.
_ROUNDING = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}

_calls: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class Repetition:
    """Of one call of a block. Both contexts go inside the checkpoint's own."""

    def __init__(self, block: nn.Module | None) -> None:
        self._name, self._is_checked = type(block).__name__, False
        self._norms: list[Tensor | None] = []
        self._rounding = 0.0
        if block is not None and (calls := _calls.get(block, 0)) < FIRST_CALLS:
            self._is_checked, _calls[block] = True, calls + 1

    def forward(self) -> contextlib.AbstractContextManager[None]:
        def note(saved: Tensor) -> None:
            self._norms.append(without_modes(_norm, saved))
            self._rounding = max(self._rounding, _ROUNDING.get(saved.dtype, 0))

        return _seeing_saved(note) if self._is_checked else contextlib.nullcontext()

    def recomputation(self) -> contextlib.AbstractContextManager[None]:
        norms = iter(self._norms)
        if not self._is_checked:
            return contextlib.nullcontext()
        return _seeing_saved(lambda saved: without_modes(self._compare, next(norms, None), saved))

    def _compare(self, first: Tensor | None, saved: Tensor) -> None:
        if first is None or (second := _norm(saved)) is None:
            return
        before, now = first.item(), second.item()
        if math.isfinite(before) and math.isfinite(now) and not math.isclose(before, now, rel_tol=self._rounding):
            raise ShardwiseRuntimeError(
                f"Activation checkpointing recomputed a {self._name} with other values: a tensor of norm {before:.6g} "
                f"now has {now:.6g}. The block reads something that has changed since its forward, such as a global "
                "variable, a library's state, a parameter, or a tensor that was written through .data. Keep such "
                "state in a buffer or an attribute, or pass activation_checkpointing=False."
            )


def _norm(saved: Tensor) -> Tensor | None:
    """None for what is no activation. A kernel's own scratch, for one, may be partly unset."""
    if type(saved) is not Tensor or not saved.requires_grad or saved.dtype not in _ROUNDING or saved.is_meta:
        return None
    if (
        saved.layout is not torch.strided
        or saved.is_nested
        or (not saved.is_cpu and devices.is_capturing(saved.device))
    ):
        return None
    return torch.linalg.vector_norm(saved.detach(), dtype=torch.promote_types(saved.dtype, torch.float32))


@contextlib.contextmanager
def _seeing_saved(see: Callable[[Tensor], None]) -> Iterator[None]:
    """Shows it each tensor before the checkpoint's hook gets that."""
    hooks = torch_private.saved_tensor_hooks(True)
    if hooks is None:
        yield
        return

    def pack(saved: Tensor) -> Any:
        see(saved)
        return hooks[0](saved)

    with torch.autograd.graph.saved_tensors_hooks(pack, hooks[1]):
        yield
