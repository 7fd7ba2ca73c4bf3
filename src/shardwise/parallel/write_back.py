"""A module gets a moved copy of an input. What it does to the copy reaches the caller's tensor, as on one device.

Writes are passed on when the call ends. Hooks, `.grad` and `requires_grad_` of a DTensor go to the original at once.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from shardwise.base import containers, overlaps, torch_private, transforms
from shardwise.base.arguments import Args, Kwargs
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.tensor import inner
from shardwise.tensor.compile import copies
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, memory_id, on_next_write, stamp_of, writes_to

T = TypeVar("T", bound=Tensor)


def install(module: nn.Module) -> None:
    """For a module whose pre-hook calls `in_place_of`."""
    module.register_forward_hook(_write_back, with_kwargs=True)


def in_place_of(module: nn.Module, original: Tensor, copy: T, *, may_keep: bool = False) -> T:
    """Notes that the module gets `copy`, and returns it. With `may_keep`, the link lasts as it does for a hook."""
    if is_dynamo_compiling():
        torch_private.call_on_variables(copies.note, original, copy)
    elif copy is not original and isinstance(copy, DTensor) and not is_compiling():
        if not (may_keep or has_users_hooks(module)):
            _Original(original, copy, module)
            return copy
        alias: Any = _alias(copy)
        _Original(original, alias, module, is_lasting=True)
        return alias
    return copy


def has_users_hooks(module: nn.Module) -> bool:
    """Whether a hook other than ours gets the module's inputs. It may use them after the call too.

    A `forward` that was assigned to the module itself counts as one.
    """
    for hook in torch_private.forward_hooks_of(module):
        if not is_ours(hook):
            return True
    forward = module.__dict__.get("forward")
    if forward is None:
        return False
    while isinstance(forward, functools.partial) and is_ours(forward) and forward.args:  # from `wrap_method`
        forward = forward.args[0]
    return getattr(forward, "__func__", None) is not type(module).forward


def is_ours(hook: Any) -> bool:
    origin = getattr(getattr(hook, "func", hook), "__module__", None)
    return origin is not None and origin[:10] == "shardwise."


def for_hooks(original: Tensor, copy: Tensor) -> Tensor:
    """`in_place_of`, for a layer that only reads its input. It needs no `install`: writes are passed on at once."""
    if is_compiling():
        return _unwritten(original, copy) if is_dynamo_compiling() else copy
    if not isinstance(copy, DTensor) or copy.shape != original.shape or held_by(copy) is held_by(original):
        return copy
    if not isinstance(original, DTensor):
        original = inner.as_replicated(original, inner.spec_of(copy))
    alias = _alias(copy)
    _Original(original, alias, is_lasting=True).listen(alias)
    return alias


def _unwritten(original: Tensor, copy: Tensor) -> Tensor:
    """While Dynamo traces: a write to `copy` raises if the original may still be read."""
    if isinstance(original, DTensor) or original.requires_grad:  # else `copy` only wraps it
        torch_private.call_on_variables(copies.note, original, copy)
        torch_private.call_on_variables(copies.end_call, copy)
    return copy


def _alias(copy: DTensor) -> DTensor:
    """The original may remember `copy`, so a lasting link from that would keep both alive."""
    return inner.view_of(copy, inner.local_of(copy), inner.spec_of(copy))


def _write_back(module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
    arguments = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if is_dynamo_compiling():
        return _pass_on_in_graph(arguments)
    while True:  # two hooks may have moved an input
        moved = {i: known for i, x in enumerate(arguments) if (known := _noted(module, x)) is not None}
        if not moved:
            return None
        pairs = [(known, arguments[i]) for i, known in moved.items()]
        arguments = [moved[i].tensor if i in moved else x for i, x in enumerate(arguments)]
        _pass_on(pairs, arguments, output)


def _noted(module: nn.Module, x: Tensor) -> _Original | None:
    known = inner.original_of(x) if isinstance(x, DTensor) else None
    return known if isinstance(known, _Original) and known.receiver is module else None


def call_with_copies(
    pairs: Sequence[tuple[Tensor, Tensor]], function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`pairs` has each tensor that the caller passed, and the one that is in its place among the arguments."""
    if is_dynamo_compiling():
        for original, copy in pairs:
            torch_private.call_on_variables(copies.note, original, copy)
        output = function(*args, **kwargs)
        _pass_on_in_graph([copy for _, copy in pairs])
        return output
    moved = [(_Original(original, copy), copy) for original, copy in pairs if copy is not original]
    output = function(*args, **kwargs)
    if moved:
        _pass_on(moved, [original for original, _ in pairs], output)
    return output


def _pass_on(moved: Sequence[tuple[_Original, Tensor]], arguments: Sequence[Tensor], output: Any) -> None:
    for original, copy in moved:  # first, since views of one buffer count its writes together
        original.end_call(copy)
    for original, copy in moved:
        original.take_changes(copy, arguments)
        # On one device such a result is the input itself, so a later write to it must reach that too.
        if isinstance(copy, DTensor) and (original.is_lasting or any(x is copy for x in containers.tensors_in(output))):
            original.listen(copy)


def _pass_on_in_graph(arguments: Sequence[Tensor]) -> None:
    for copy in arguments:
        while (original := torch_private.call_on_variables(copies.original_if_written, copy, *arguments)) is not None:
            write(original, copy)
            copy = original
    for copy in arguments:
        torch_private.call_on_variables(copies.end_call, copy)


class _Original:
    """The caller's tensor, and how it and its copy were when the call began. A DTensor that is the copy holds this."""

    def __init__(
        self, tensor: Tensor, copy: Tensor, receiver: nn.Module | None = None, *, is_lasting: bool = False
    ) -> None:
        self.tensor, self.receiver, self.is_lasting = tensor, receiver, is_lasting
        self._stamp, self._writes, self._required_grad = stamp_of(tensor), writes_to(copy), copy.requires_grad
        self._memory, self._node = None, held_by(copy).grad_fn
        if isinstance(copy, DTensor):
            self._memory = memory_id(copy)
            inner.set_original(copy, self)

    def _is_assigned(self, copy: Tensor) -> bool:
        return isinstance(copy, DTensor) and memory_id(copy) is not self._memory

    def meant_by(self, copy: DTensor) -> Tensor | None:
        """None once a write or `detach_` has made the copy's graph part from the original's."""
        is_joined = copy.requires_grad and self.tensor.requires_grad
        return self.tensor if is_joined and held_by(copy).grad_fn is self._node else None

    def before_requires_grad(self, copy: DTensor, value: bool) -> None:
        if value != copy.requires_grad and (value or self.meant_by(copy) is not None):
            self.tensor.requires_grad_(value)
            inner.follow_graph(copy, self.tensor)
            self._node, self._required_grad = held_by(copy).grad_fn, value

    def listen(self, copy: DTensor) -> None:
        """Passes each later write on at once. If the link lasts, only `copy` keeps the original alive."""
        _listen(weakref.proxy(self) if self.is_lasting else self, weakref.ref(copy))

    def take_write(self, copy: Tensor) -> None:
        """In shared memory the write is counted already. A second count would outdate what autograd has saved."""
        local = held_by(self.tensor)
        is_counted = _share_memory(local, copy) and not (local.is_inference() or transforms.is_active())
        with torch_private.preserving_version(local) if is_counted else contextlib.nullcontext():
            write(self.tensor, copy)

    def end_call(self, copy: Tensor) -> None:
        self.receiver = None
        # The link keeps the original alive, so it stays only if the module may come back for the gradient.
        has_gradient = self._required_grad and (held_by(self.tensor).is_leaf or held_by(copy).retains_grad)
        if isinstance(copy, DTensor) and not (has_gradient or self.is_lasting):
            inner.set_original(copy, None)
        if stamp_of(self.tensor) != self._stamp and not self._is_up_to_date(copy):
            raise ShardwiseRuntimeError(
                f"An input of shape {tuple(self.tensor.shape)} was written to under another name during a module's "
                "call, as a cache or an attribute. The module has a copy in another layout as its argument, which "
                "has not seen that write. Use one name for the tensor, or pass a clone() if the old values are meant."
            )

    def _is_up_to_date(self, copy: Tensor) -> bool:
        """It is if the move needed no new memory, or if the write went to another part of the original's base."""
        original = self.tensor
        if type(copy) is not Tensor and not isinstance(copy, DTensor):  # a pipeline's, which one stage shares
            return writes_to(copy) != self._writes
        if _share_memory(original, copy):
            return True
        if writes_to(copy) != self._writes or not inner.is_part(original):
            return False
        with torch.no_grad():
            return original.is_meta or overlaps.same_bits(_whole(original), _whole(copy))

    def take_changes(self, copy: Tensor, arguments: Sequence[Tensor]) -> None:
        original = self.tensor
        if self._required_grad and original.requires_grad and not copy.requires_grad:
            original.detach_()
        if self._is_assigned(copy):
            original.data = (copy if isinstance(original, DTensor) else _whole(copy)).detach().to(original.device)
        elif writes_to(copy) != self._writes:
            if sum(_share_elements(original, other) for other in arguments) > 1:
                raise ShardwiseRuntimeError(
                    f"A module wrote in place to an input of shape {tuple(original.shape)} that shares memory with "
                    "another input. It works on a copy in another layout, so the other has not seen that write. Pass "
                    "a clone() of one of them, or take the view inside the module."
                )
            if held_by(copy).grad_fn is not self._node and any(held_by(x).retains_grad for x in (original, copy)):
                raise ShardwiseRuntimeError(
                    f"A module wrote in place to an input of shape {tuple(original.shape)} that retains its gradient. "
                    "It works on a copy in another layout, so that gradient would lack the module's part. Write to a "
                    "clone() in the module."
                )
            self.take_write(copy)
        if isinstance(copy, DTensor) or type(copy) is Tensor:
            pass_on_gradient(original, copy)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return torch_private.is_alias_of(*(transforms.innermost(held_by(x)) for x in (first, second)))


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Two DTensors that were each made of a plain tensor are related only by their local tensors."""
    return inner.share_elements(first, second) or inner.share_elements(held_by(first), held_by(second))


def pass_on_gradient(original: Tensor, copy: Tensor) -> None:
    """After the call: the `requires_grad_` or `retain_grad` that a plain or cast copy could not pass on at once."""
    if not copy.requires_grad:
        return
    if held_by(copy).retains_grad and original.requires_grad:
        original.retain_grad()
    elif copy.is_leaf and not original.requires_grad:
        original.requires_grad_()

        def accumulate(gradient: Tensor) -> None:
            original.backward(gradient.to(original.device, original.dtype))

        copy.register_hook(accumulate)
        if copy.grad is not None:
            accumulate(copy.grad.clone())


def _listen(original: _Original, reference: weakref.ref[DTensor], is_written: bool = False) -> None:
    if (copy := reference()) is not None:
        if is_written:
            original.take_write(copy)
        on_next_write(copy, id(original.tensor), functools.partial(_listen, original, reference, True))


def write(original: Tensor, copy: Tensor) -> None:
    # PyTorch allows a write to such a leaf only through `.data` or without gradients.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not (original.is_leaf and original.requires_grad)):
        original.copy_(copy if isinstance(original, DTensor) else _whole(copy))


def _whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x
