"""Passing a module's in-place writes on to its caller, when a hook has given it a moved copy of an input."""

from __future__ import annotations

import functools
import weakref
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import containers
from shardwise.base.arguments import Args, Kwargs
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import on_next_write, writes_to

T = TypeVar("T", bound=Tensor)

_originals = WeakIdKeyDictionary()  # by copy, for the length of the call: its original, and its writes at first


def install(module: nn.Module) -> None:
    """For a module whose pre-hook calls `in_place_of`."""
    module.register_forward_hook(_write_back, with_kwargs=True)


def in_place_of(original: Tensor, copy: T) -> T:
    """Notes that the module gets `copy`, and returns it."""
    if copy is not original and isinstance(copy, DTensor) and not is_compiling():
        _originals[copy] = original, writes_to(copy)
    return copy


def _write_back(module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
    if is_compiling() or not _originals:
        return
    for copy in (*args, *kwargs.values()):
        while isinstance(copy, DTensor) and copy in _originals:  # two hooks may have moved it
            original, writes = _originals.pop(copy)
            if writes_to(copy) != writes:
                _pass_on(original, copy)
            follow_if_returned(original, copy, output)
            copy = original


def follow_if_returned(original: Tensor, copy: DTensor, output: Any) -> None:
    """On one device such a result is the input itself, so a later write to it must reach that too."""
    if any(x is copy for x in containers.tensors_in(output)):
        _listen(original, weakref.ref(copy))


def _listen(original: Tensor, reference: weakref.ref[DTensor], is_written: bool = False) -> None:
    if (copy := reference()) is not None:
        if is_written:
            _pass_on(original, copy)
        on_next_write(copy, id(original), functools.partial(_listen, original, reference, True))


def _pass_on(original: Tensor, copy: DTensor) -> None:
    original.copy_(copy if isinstance(original, DTensor) else copy.full_tensor())
