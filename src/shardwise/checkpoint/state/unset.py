"""Buffers that `to_empty` left as garbage, and that no checkpoint fills.

A program may set them after its load, so one that `load` cannot recompute raises only at the next forward.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import memory, torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by

_SAMPLE = 1024  # elements, which reveal a write that the version counter misses, as through `.data`

_left = WeakIdKeyDictionary()  # for each buffer, its version and its first elements
_awaited = WeakIdKeyDictionary()  # of those, the ones that a load has passed over
_guarded: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by id


def to_empty(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    for module in model.modules() if kwargs.get("recurse", True) else [model]:
        for name in torch_private.transient_buffer_names(module):
            buffer: Any = getattr(module, name, None)
            if type(buffer) in (Tensor, DTensor) and buffer.numel() and buffer.layout == torch.strided:
                note(buffer)
    return result


def convert(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Wraps what replaces a module's buffers with converted ones. Garbage that is cast or moved is still garbage."""
    if torch.compiler.is_compiling() or not _left:
        return original(module, *args, **kwargs)
    buffers = torch_private.buffers_of(module)
    unset = {name: buffer for name, buffer in buffers.items() if buffer is not None and is_unset(buffer)}
    result = original(module, *args, **kwargs)
    for name, old in unset.items():
        note(buffers[name])
        if old in _awaited:
            _awaited[buffers[name]] = True
    return result


@torch_private.breaks_the_graph
def note(buffer: Tensor) -> None:
    local = held_by(buffer)
    if not local.is_meta and not local.is_inference():
        _left[buffer] = local._version, _sample(local).clone()


def _sample(local: Tensor) -> Tensor:
    return local.detach().as_strided([min(local.numel(), _SAMPLE)], [1])


def is_unset(buffer: Tensor) -> bool:
    if buffer not in _left:
        return False
    (version, sample), local = _left[buffer], held_by(buffer)
    return local._version == version and memory.digest(_sample(local)) == memory.digest(sample)


def guard(model: nn.Module) -> None:
    """After a load. A parent may read a child's buffer, and a program may call the child alone, so both check."""
    owners = [module for module in model.modules() if any(map(is_unset, module.buffers(recurse=False)))]
    if owners:
        torch.compiler.assume_constant_result(_check)  # Dynamo then runs it, and does not trace it
        _awaited.update((buffer, True) for buffer in model.buffers() if buffer in _left)
        for module in {model, *owners}:
            _guarded[id(module)] = module
            module.register_forward_pre_hook(_before_forward)


def _before_forward(module: nn.Module, inputs: Any) -> None:
    _check(id(module))  # Dynamo of torch 2.11 passes only constants to a function that it does not trace


def _check(identity: int) -> None:
    module = _guarded.get(identity)
    for name, buffer in module.named_buffers() if module is not None and _awaited else ():
        if buffer in _awaited:
            if is_unset(buffer):
                raise ShardwiseRuntimeError(
                    f"The buffer {name!r} of {type(module).__name__} holds garbage: to_empty gave it memory, and no "
                    "checkpoint has it, since it is not persistent. Set it before the first forward, or in its "
                    "module's reset_parameters, which `load` runs. If any values will do, call zero_() on it."
                )
            del _awaited[buffer]
