"""`parallelize(compile=...)`: each block's forward under `torch.compile`."""

from __future__ import annotations

import functools
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from shardwise.base import torch_private, transforms
from shardwise.base.patching import wrap_method
from shardwise.models import recompute

_TRACES = 16  # for each block: with and without a gradient, a mask or a cache, and for sizes of 1

# Dynamo's settings while it traces a block.
_SETTINGS = {
    "assume_static_by_default": False,  # as `dynamic=True`, which would set it at each call
    # By default it would miss a module's first hook, and a change to a plain parameter that stays in its place.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    # These would add Python to each call. The first makes a tensor of each float, such as a norm's epsilon.
    "specialize_float": True,
    "use_lamba_guard_for_object_aliasing": False,
    "record_runtime_overhead": False,
}

# A block's forward, and a copy of it with code of its own.
_twins: weakref.WeakKeyDictionary[nn.Module, tuple[FunctionType, FunctionType]] = weakref.WeakKeyDictionary()


def compile_blocks(blocks: Sequence[nn.Module], backend: str) -> None:
    """Only `forward` is compiled. Whatever wraps a block's call, such as FSDP or a pipeline, stays outside."""
    dynamo, traces = torch_private.dynamo_settings, _TRACES * len(blocks)  # it tells the layers of a KV cache apart
    dynamo.recompile_limit = max(dynamo.recompile_limit, traces)
    dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, traces)
    for block in blocks:
        wrap_method(block, "forward", _forward_of if "forward" in vars(block) else _forward_of_class, block, backend)


def trace_frame(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps Dynamo's tracing of a frame. Changing the settings around each call instead would slow down decoding."""
    if not _is_in_block():
        return original(*args, **kwargs)
    dynamo = torch_private.dynamo_settings
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(dynamo, name)}
    # With duck shapes, it takes a batch of 8 beside 8 heads for one size, and traces again when the batch changes.
    with dynamo.patch(settings), torch_private.shape_settings.patch(use_duck_shape=False):
        return original(*args, **kwargs)


def guard_methods(
    original: Callable[..., Any], /, tracer: Any, function: Any, args: Any, *rest: Any, **options: Any
) -> Any:
    """Wraps Dynamo's step into a function. It does not guard on methods, which libraries of fused kernels replace."""
    inner = original(tracer, function, args, *rest, **options)
    if args and _is_in_block() and (kind := torch_private.class_behind(args[0])):
        names = {name for base in kind.__mro__ for name, x in vars(base).items() if _code_of(x) is inner.f_code}
        if "forward" in names:  # Dynamo skips a module's `__call__`
            names.add("__call__")
        for name in names:
            if isinstance(getattr(kind, name), FunctionType | MethodType | property):
                torch_private.guard_method(tracer, kind, name)
    return inner


def _code_of(member: Any) -> CodeType | None:
    function = member.fget if type(member) is property else member.__func__ if type(member) is classmethod else member
    return function.__code__ if type(function) is FunctionType else None


def _is_in_block() -> bool:
    return any(frame.f_code is _call.__code__ for frame, _ in traceback.walk_stack(None))


def _forward_of_class(_: Any, block: nn.Module, backend: str, /, *args: Any, **kwargs: Any) -> Any:
    """The class may have got another `forward` since the block was wrapped."""
    return _forward_of(type(block).forward.__get__(block), block, backend, *args, **kwargs)


def _forward_of(method: Callable[..., Any], block: nn.Module, backend: str, /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint stays outside what is compiled, also where Transformers has put it into the block's `forward`."""
    if not (block.training and recompute.has_checkpoint_in_forward(block)) or torch.compiler.is_dynamo_compiling():
        return _forward(method, backend, *args, **kwargs)
    with recompute.inside_its_checkpoint(block, lambda call: functools.partial(_forward, call, backend)):
        return method(*args, **kwargs)


def _forward(method: Callable[..., Any], backend: str, /, *args: Any, **kwargs: Any) -> Any:
    # Dynamo has no guard that notices a new global hook.
    if torch.compiler.is_dynamo_compiling() or transforms.is_active() or any(torch_private.global_call_hooks()):
        return method(*args, **kwargs)
    if type(method) is MethodType and any(map(_is_cache, map(type, (*args, *kwargs.values())))):
        method = _with_own_traces(method)
    return _compiler(backend)(method, args, kwargs)


@functools.lru_cache(256)
def _is_cache(kind: type) -> bool:
    return hasattr(kind, "get_seq_length")


def _with_own_traces(method: MethodType) -> MethodType:
    """Each layer of a KV cache has its own trace. Dynamo keeps those on the code, and would try them all in turn."""
    block, function = method.__self__, method.__func__
    if not isinstance(block, nn.Module) or type(function) is not FunctionType:
        return method
    original, twin = _twins.get(block, (None, function))
    if original is not function:
        code = function.__code__.replace()
        twin = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        twin.__kwdefaults__, _twins[block] = function.__kwdefaults__, (function, twin)
    return MethodType(twin, block)


@functools.cache
def _compiler(backend: str) -> Callable[..., Any]:
    """One for all blocks, so that they share what is compiled. Dynamo starts at the method."""
    torch_private.skip_frames(_call.__code__, and_callees=False)
    return torch.compile(_call, backend=backend)


def _call(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)
