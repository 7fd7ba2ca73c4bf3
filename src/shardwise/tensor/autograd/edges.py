"""A `GradientEdge` of a DTensor leads into the graph of its local tensor, and would be given that one's gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from shardwise.tensor.autograd.graph import unwrap_gradient, wrap_gradient
from shardwise.tensor.dtensor import DTensor

_KEY = "shardwise.edge"  # with the output's number, in a node's metadata


def node_of(original: Callable[[Any], Any], tensor: Any) -> Any:
    """Wraps what `get_gradient_edge` asks. A shard has the same node as its DTensor, so the later call counts."""
    node = original(tensor)
    if isinstance(tensor, DTensor):
        node.metadata[_KEY, tensor.output_nr] = tensor._spec
    elif not isinstance(tensor, GradientEdge):
        node.metadata.pop((_KEY, tensor.output_nr), None)
    return node


def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the call of autograd's engine, since `autograd.grad` may get no DTensor at all."""
    results = original(*args, **kwargs)
    inputs = () if kwargs.get("accumulate_grad", True) else kwargs.get("inputs") or args[4]
    if GradientEdge not in map(type, inputs):
        return results
    return tuple(map(wrap_gradient, results, map(_spec_of, inputs)))


def with_plain_gradients(original: Callable[..., Any], roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps that call too. Dispatch never sees `plain.backward(dtensor)`."""
    if DTensor in map(type, gradients):
        gradients = tuple(map(_gradient_for, roots, gradients))
    return original(roots, gradients, *args, **kwargs)


def _gradient_for(root: Any, gradient: Any) -> Any:
    is_plain = type(root) in (Tensor, nn.Parameter, GradientEdge)
    return unwrap_gradient(gradient, _spec_of(root)) if is_plain else gradient


def _spec_of(edge: Any) -> Any:
    notes: Any = edge.node.metadata if isinstance(edge, GradientEdge) else None
    return notes.get((_KEY, edge.output_nr)) if notes else None
