"""The thread state of PyTorch's dispatcher: asking about it, leaving it, and coming back to it."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import Args, Kwargs

_KEYS = torch_private.DispatchKey.__members__
_ABOVE_OPERATORS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_SKIPPED = functools.reduce(
    operator.or_,
    (
        torch_private.DispatchKeySet(key)
        for name, key in _KEYS.items()
        if name in _ABOVE_OPERATORS or "Autocast" in name
    ),
)


def in_backward() -> bool:
    return torch_private.backward_id() != -1


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """For the kernel of a custom operator, which runs below autograd. What the block saves passes no outer hook."""
    excluded = functools.reduce(
        torch_private.DispatchKeySet.remove, map(_KEYS.get, _ABOVE_OPERATORS), torch_private.excluded_keys()
    )
    with (
        torch_private.ForceDispatchKeyGuard(torch_private.included_keys(), excluded),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        yield


def mode_of_weights(weights: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """For sharding them. Shards made in inference mode could never be trained, so weights stay what they are."""
    keeps_mode = not torch.is_inference_mode_enabled() or any(x.is_inference() for x in weights)
    return contextlib.nullcontext() if keeps_mode else torch.inference_mode(False)


@contextlib.contextmanager
def _modes_popped() -> Iterator[list[Any]]:
    modes = [torch_private.pop_dispatch_mode() for _ in range(torch_private.dispatch_mode_count())][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            torch_private.push_dispatch_mode(mode)


def without_modes(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Hides a call from dispatch modes and `torch.func`. They should see the same on a cache miss as on a hit."""
    if not (torch_private.dispatch_mode_count() or transforms.has_levels()):
        return function(*args, **kwargs)
    with _modes_popped(), transforms.suspended():
        return function(*args, **kwargs)


class DispatchState:
    """The caller's dispatch keys, modes and `torch.func` transforms."""

    def __init__(self) -> None:
        self._included, self._excluded = torch_private.included_keys(), torch_private.excluded_keys()
        self._modes: list[Any] = []
        self._levels: list[Any] = []

    def call_undecomposed(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Calls `function` with autograd, view tracking, autocast, dispatch modes and transforms off."""
        if torch_private.dispatch_mode_count():
            with _modes_popped() as self._modes:
                return self.call_undecomposed(function, args, kwargs)
        if transforms.has_levels():
            with transforms.suspended() as self._levels:
                return self.call_undecomposed(function, args, kwargs)
        with torch_private.ForceDispatchKeyGuard(torch_private.included_keys(), self._excluded | _SKIPPED):
            return function(*args, **kwargs)

    def call_restored(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """From within `call_undecomposed`, calls `function` as the caller would have."""
        for mode in self._modes:
            torch_private.push_dispatch_mode(mode)
        for level in self._levels:
            torch_private.push_transform_level(level)
        try:
            with (
                torch_private.ForceDispatchKeyGuard(self._included, self._excluded),
                torch_private.EnableTorchFunction(),
            ):
                return function(*args, **kwargs)
        finally:
            for _ in self._levels:
                torch_private.pop_transform_level()
            for _ in self._modes:
                torch_private.pop_dispatch_mode()
