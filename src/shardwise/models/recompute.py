"""Activation checkpointing for each block of a model."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import Args, Kwargs
from shardwise.models import selective
from shardwise.models.repetition import Repetition
from shardwise.models.snapshot import Snapshot

_THEIR_CHECKPOINT, _THEIR_HOOKS = "_gradient_checkpointing_func", "_require_grads_hooks"  # in Transformers


def recompute_blocks(model: Any, blocks: Sequence[nn.Module], keeps_products: bool) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):  # which also keeps the KV cache from filling twice
        return _switch_on_their_own(model, {"context_fn": selective.contexts} if keeps_products else {})
    for block in blocks or [model]:
        torch_private.wrap_call(block, functools.partial(_selectively if keeps_products else _checkpointed, block))


def _switch_on_their_own(model: Any, options: Kwargs) -> None:
    """Of a Transformers model."""
    hooks = getattr(model, _THEIR_HOOKS, None)
    # Newer versions warn of the second name, and will remove it.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False, **options})
    if getattr(model, _THEIR_HOOKS, None) is not hooks:  # only reentrant checkpoints need them, and `torch.func` fails
        model.disable_input_require_grads()
    for module in model.modules():
        if (theirs := vars(module).get(_THEIR_CHECKPOINT)) is not None:
            vars(module)[_THEIR_CHECKPOINT] = functools.partial(_if_repeatable, theirs)


def has_checkpoint_in_forward(block: nn.Module) -> bool:
    """As a layer of a newer Transformers has. Older ones checkpoint the whole call."""
    is_on = vars(block).get("gradient_checkpointing") and _THEIR_CHECKPOINT in vars(block) and torch.is_grad_enabled()
    return bool(is_on) and type(block).forward.__code__.co_name == "forward_with_checkpointing"


@contextlib.contextmanager
def inside_its_checkpoint(block: nn.Module, wrap: Callable[[Any], Callable[..., Any]]) -> Iterator[None]:
    """Such a block checkpoints `wrap(call)` in place of `call`, and recomputes that too."""
    theirs = vars(block)[_THEIR_CHECKPOINT]
    vars(block)[_THEIR_CHECKPOINT] = lambda call, *args, **kwargs: theirs(wrap(call), *args, **kwargs)
    try:
        yield
    finally:
        vars(block)[_THEIR_CHECKPOINT] = theirs


def _is_repeatable() -> bool:
    """Backward recomputes outside any transform, and after `functional_call` has put the parameters back."""
    return not (transforms.is_active() or transforms.lent())


def _if_repeatable(checkpointed: Callable[..., Any], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_repeatable():
        return call(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():  # a graph has all that the block reads as its inputs
        return checkpointed(call, *args, **kwargs)
    return _from_snapshot(functools.partial(checkpointed, **kwargs), call, args)


def _checkpointed(block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _run(block, call, args, kwargs)


def _selectively(block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _run(block, call, args, kwargs, context_fn=selective.contexts)


def _run(block: nn.Module, call: Callable[..., Any], args: Args, kwargs: Kwargs, **options: Any) -> Any:
    if not (torch.is_grad_enabled() and _is_repeatable()):
        return call(*args, **kwargs)
    checkpointed = functools.partial(checkpoint, use_reentrant=False, **options)
    return _from_snapshot(checkpointed, functools.partial(call, **kwargs), args, block)


@torch_private.breaks_the_graph
def _from_snapshot(checkpointed: Callable[..., Any], call: Any, args: Args, block: nn.Module | None = None) -> Any:
    """`checkpointed(call, *args)`, whose recomputations find what the first run found."""
    bound = list(_bound_to(call))
    block = next((x for x in (block, *bound) if isinstance(x, nn.Module)), None)
    runs, before = itertools.count(), Snapshot(block, args, [x for x in bound if type(x) is dict])
    repetition = Repetition(block)

    def run(*args: Any) -> Any:
        if not next(runs):
            with repetition.forward():
                return call(*args)
        with before.reinstated(args) as restored, repetition.recomputation():
            return call(*restored)

    result = checkpointed(run, *args)
    before.slim_down()
    return result


torch_private.skip_frames(_from_snapshot.__code__, and_callees=True)


def _bound_to(call: Any) -> Iterator[Any]:
    """Transformers binds the layer and its keyword arguments to the function that it checkpoints."""
    if isinstance(call, functools.partial):
        yield call.keywords
        for part in (call.func, *call.args):
            yield from _bound_to(part)
    else:
        yield getattr(call, "__self__", call)
