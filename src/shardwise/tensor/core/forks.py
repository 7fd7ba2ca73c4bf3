"""One memory with two graphs, as when a gradient has to be summed or scaled between a DTensor and its shard.

Autograd forbids writing to a view that changes its gradient, so the two are no views of each other, and a write to one
is missing from the other's graph. That is harmless unless the other is used afterwards. Nothing tells us of a write to
a plain tensor, nor of a use. But autograd numbers its nodes in order, so backward can tell, and raises.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.tensor.core import aliasing
from shardwise.tensor.dtensor import DTensor

Edge = tuple[int, int]  # the number of a node, and which of its results a tensor is

_roots: list[Any] = []  # for each backward pass that is running, the tensors or edges at which it starts


def guard(origin: Tensor, alias: Tensor, tensor: DTensor) -> None:
    """For an `alias` that was just made of `origin`. One of the two is the local tensor of `tensor`."""
    first, second = torch_private.base_of(origin), torch_private.base_of(alias)
    if first is second or first.grad_fn is None or second.grad_fn is None:
        return
    old, new = _Branch(first), _Branch(second)
    # The graph cannot hold its own tensors, so each is read a last time when the other's user goes away.
    weakref.finalize(first, new.read, second).atexit = False
    weakref.finalize(tensor, old.read, first).atexit = False
    cell = aliasing.cell_of(tensor)  # `tensor` may be a passing view, whose base is written later
    cell.listeners = (cell.listeners or {}) | {old: old.read}
    first.grad_fn.register_prehook(functools.partial(_refuse_late_uses, old, new, tuple(tensor.shape)))


class _Branch:
    """Where the graph entered a tensor at first, and after each write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self.start: Edge = torch_private.number_of(tensor.grad_fn), tensor.output_nr
        self.writes: set[Edge] = set()

    def read(self, tensor: Tensor | None = None) -> None:
        tensor = self._tensor() if tensor is None else tensor
        node: Any
        node, result = (None, 0) if tensor is None else (tensor.grad_fn, tensor.output_nr)
        while node is not None and node.next_functions and torch_private.number_of(node) > self.start[0]:
            self.writes.add((torch_private.number_of(node), result))
            node, result = node.next_functions[0]  # the target of an in-place operator is its first operand

    def misses(self, other: _Branch, edge: Edge, user: int) -> bool:
        """Whether the node numbered `user` took this tensor at `edge`, though `other` had been written since."""
        return (edge == self.start or edge in self.writes) and any(edge[0] < at < user for at, _ in other.writes)


def run_backward(original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the call of autograd's engine, which does not show its graph to a hook."""
    _roots.append(roots)
    try:
        return original(roots, *args, **kwargs)
    finally:
        _roots.pop()


def _nodes_of_backward() -> Iterator[Any]:
    nodes: list[Any] = [x.grad_fn if isinstance(x, Tensor) else x.node for roots in _roots for x in roots]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
            yield node


def _refuse_late_uses(old: _Branch, new: _Branch, shape: tuple[int, ...], gradients: Any) -> None:
    old.read()
    new.read()
    if not (old.writes or new.writes):
        return
    for node in _nodes_of_backward():
        user = torch_private.number_of(node)
        edges = [(torch_private.number_of(source), result) for source, result in node.next_functions if source]
        if any(old.misses(new, edge, user) or new.misses(old, edge, user) for edge in edges):
            raise ShardwiseRuntimeError(
                f"A DTensor of shape {shape} shares its memory with a local tensor, and the gradient is summed or "
                "scaled between them, because of grad_placements or a Partial that is no sum. One of the two was "
                f"modified inplace and the other was used afterwards, in {node.name()}, so its gradient would lack "
                "that write. Write to a clone()."
            )
