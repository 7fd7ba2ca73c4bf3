"""What a block found when it was called, for its recomputation.

Forward may update buffers, attributes and arguments, as batch norm and growing caches do, and so may the code after
it. Recomputation must read the old values, and must not update the new ones again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.arguments import Args, Kwargs, rebuild
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.job.caller import is_users_module
from shardwise.models.pp.remote import Remote
from shardwise.models.surroundings import Path, State, Surroundings, entries_of, refill
from shardwise.tensor.inner import held_by, writes_to

_SMALL_BUFFER, _SMALL_TENSOR = 1 << 16, 1 << 10  # elements
_DEPTH = 8


class _Found(NamedTuple):
    """A tensor that is no buffer. A large argument is not copied, since each block may get the same mask."""

    tensor: Tensor
    writes: int
    copy: Tensor | None


class Snapshot:
    """`keywords` are the dicts from which the call takes its keyword arguments."""

    def __init__(self, block: nn.Module | None, args: Args, keywords: Sequence[Kwargs]) -> None:
        modules = {} if block is None else dict(block.named_modules())
        self._name, self._keywords = type(block).__name__, keywords
        self._modes = {module: module.training for module in modules.values()}
        self._buffers = {module: dict(torch_private.buffers_of(module)) for module in modules.values()}
        self._values = {x: x.clone() for table in self._buffers.values() for x in table.values() if x is not None}
        # The checkpoint itself keeps and watches positional tensors, and may offload them.
        found = Surroundings((*keywords, *[x for x in args if not isinstance(x, Tensor)]), modules, _may_open)
        self._states = found.states
        self._entries = [
            (container, entries) for container, entries in found.opened if not isinstance(container, tuple)
        ]
        self._tensors: dict[int, _Found] = {}
        for x in filter(_is_watched, found.tensors):
            is_copied = x.numel() <= _SMALL_TENSOR or found.paths[id(x)][0] is not None
            self._tensors[id(x)] = _Found(x, writes_to(x), x.detach().clone() if is_copied else None)

    def slim_down(self) -> None:
        """After forward. Frees the copy of a causal mask, say, and lets go of graphs."""
        # Comparing waits for an accelerator, so small buffers are just kept.
        for buffer in [buffer for buffer in self._values if buffer.numel() > _SMALL_BUFFER]:
            if buffer.is_meta or torch.equal(held_by(buffer), held_by(self._values[buffer])):
                del self._values[buffer]
        for key, found in self._tensors.items():
            if found.tensor.numel() > _SMALL_TENSOR and writes_to(found.tensor) == found.writes:
                self._tensors[key] = found._replace(copy=None)
        self._detach()

    def _detach(self) -> None:
        """Through a tensor such as the last step's `self.loss`, each snapshot would keep the last one alive."""
        watched, self._tensors = self._tensors, {}
        detached: dict[int, Tensor] = {}

        def keep(may_detach: bool, old: Tensor) -> Tensor:
            new = old
            if may_detach and old.requires_grad and not isinstance(old, nn.Parameter):
                new = detached[id(old)] = detached[id(old)] if id(old) in detached else _without_graph(old)
            if found := watched.get(id(old)):
                self._tensors[id(new)] = _Found(new, writes_to(new) - (writes_to(old) - found.writes), found.copy)
            return new

        for container, entries in self._entries:
            change = functools.partial(keep, not any(container is each for each in self._keywords))
            entries.update(_with_tensors(change, entries))
        self._tensors |= {key: found for key, found in watched.items() if key not in detached}

    @contextlib.contextmanager
    def reinstated(self, args: Args) -> Iterator[Args]:
        """Gives the positional arguments, in which a tuple may hold other tensors now."""
        copies = {buffer: value.clone() for buffer, value in self._values.items()}
        old_values = {key: self._old_value(x) for key, x in self._tensors.items() if writes_to(x.tensor) != x.writes}

        def restored(entries: dict[Any, Any]) -> dict[Any, Any]:
            return entries | _with_tensors(lambda x: old_values.get(id(x), x), entries) if old_values else entries

        with contextlib.ExitStack() as undo:
            for container, entries in self._entries:
                undo.callback(refill, container, entries_of(container))
                refill(container, restored(entries))
            for state in self._states:
                undo.callback(State.of(state.owner).apply)
                state.apply()
            for module, table in self._buffers.items():
                if (buffers := torch_private.buffers_of(module)) or table:
                    undo.callback(refill, buffers, dict(buffers))
                    refill(buffers, {name: copies.get(x, x) for name, x in table.items()})
                if module.training != self._modes[module]:
                    undo.callback(setattr, module, "training", module.training)
                    module.training = self._modes[module]
            yield tuple(restored(dict(enumerate(args))).values())

    def _old_value(self, found: _Found) -> Tensor:
        if found.copy is None:
            raise ShardwiseRuntimeError(
                f"A tensor of shape {tuple(found.tensor.shape)} in the arguments or attributes of a {self._name} has "
                "been written to in place since that was called, so activation checkpointing cannot recompute it. "
                "Write out of place (x = x + y), or pass the block a clone."
            )
        return found.copy.detach().requires_grad_(found.tensor.requires_grad).clone()


def _may_open(value: Any, path: Path) -> bool:
    """A library's object on a module stays as it is. It may have taken over from something that we cannot put back, as
    the state of a quantized layer does from its weight, or serve another thread."""
    is_plain = isinstance(value, dict | list | tuple | collections.deque | types.SimpleNamespace)
    return len(path) <= _DEPTH and (is_plain or path[0] is None or is_users_module(type(value).__module__))


def _is_watched(x: Tensor) -> bool:
    return not (isinstance(x, Remote | nn.Parameter) or x.is_nested) and x.layout is torch.strided


def _without_graph(x: Tensor) -> Tensor:
    """It still needs a gradient, so that operators save what they saved in forward."""
    if isinstance(x, Remote):
        if x.weight is not None:
            return x
        if x.value is None:  # the block has not read it
            return torch.empty(x.shape, dtype=x.dtype, device="meta")
        x = x.value
    return x if x.grad_fn is None else x.detach().requires_grad_()


def _with_tensors(change: Callable[[Tensor], Tensor], entries: dict[Any, Any]) -> dict[Any, Any]:
    """The entries that are tensors or tuples. Any other container has entries of its own."""

    def changed(value: Any) -> Any:
        if not isinstance(value, tuple):
            return change(value) if isinstance(value, Tensor) else value
        items = list(map(changed, value))
        return value if all(new is old for new, old in zip(items, value)) else rebuild(type(value), items)

    return {key: changed(value) for key, value in entries.items() if isinstance(value, Tensor | tuple)}
