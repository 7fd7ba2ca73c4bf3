"""A module's hooks of the deprecated kind, from `register_backward_hook`.

PyTorch puts them on the last autograd node of the forward, which is a node of the local graph. So its gradients are
wrapped for them, where it is known which tensor they belong to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.containers import tensors_in
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.tensor.autograd.graph import note_computed, unwrap_gradient, wrap_gradient
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor

Specs = dict[int, Spec | None]  # by the position of a gradient. None for that of a plain tensor.


class Withheld(Tensor):
    """In place of a gradient that a hook would see only a part of. Any use raises."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise _refusal("used")


def _refusal(verb: str) -> ShardwiseRuntimeError:
    return ShardwiseRuntimeError(
        f"A hook from register_backward_hook has {verb} a gradient from inside a sharded module. It belongs to the "
        "last step of the forward, of which each rank has only its own part. Use register_full_backward_hook, which "
        "gets the gradients of the module's inputs and outputs."
    )


def after_registering(original: Callable[..., Any], module: nn.Module, inputs: Any, result: Any, node: Any) -> Any:
    """Wraps what a module calls once it has put the hooks on `node`."""
    if not torch.compiler.is_compiling():
        _wrap_hooks(module, inputs, result, node)
    return original(module, inputs, result, node)


def _wrap_hooks(module: nn.Module, inputs: Any, result: Any, node: Any) -> None:
    results = [x for x in tensors_in(result) if x.grad_fn is node]
    # One of ours moves or hands on a tensor, and one device would have another node in its place.
    is_ours = torch_private.function_of(node).__module__.startswith("shardwise.")
    if not is_ours and all(not isinstance(x, DTensor) or x._layout.is_replicated for x in results):
        return
    operands = [] if is_ours else [*tensors_in(inputs), *module.parameters()]
    edges = list(enumerate(node.next_functions))
    leaving = {index: _spec_of(x) for x in operands for index, edge in edges if _leads_to(edge, x)}
    arriving = {x.output_nr: _spec_of(x) for x in results}
    torch_private.wrap_module_hooks(node, module, lambda hook: _on_global(hook, leaving, arriving))


def _spec_of(tensor: Tensor) -> Spec | None:
    return tensor._spec if isinstance(tensor, DTensor) else None


def _leads_to(edge: tuple[Any, int], tensor: Tensor) -> bool:
    """Only for a DTensor. The gradient of a plain operand may be one rank's term of a sum."""
    node, number = edge
    if node is None or not isinstance(tensor, DTensor):
        return False
    return getattr(node, "variable", None) is tensor._local or (node is tensor.grad_fn and number == tensor.output_nr)


def _on_global(hook: Callable[..., Any], leaving: Specs, arriving: Specs) -> Callable[..., Any]:
    def on_local(grad_input: Sequence[Any], grad_output: Sequence[Any]) -> Any:
        given, outputs = _wrapped(grad_input, leaving), _wrapped(grad_output, arriving)
        result = hook(given, outputs)
        if not isinstance(result, tuple) or len(result) != len(given):
            return result  # None, or something for autograd to refuse
        return tuple(_unwrapped(*each, leaving, index) for index, each in enumerate(zip(result, given, grad_input)))

    return on_local


def _wrapped(gradients: Sequence[Any], specs: Specs) -> tuple[Any, ...]:
    return tuple(
        wrap_gradient(x, specs.get(index)) if x is None or index in specs else Tensor().as_subclass(Withheld)
        for index, x in enumerate(gradients)
    )


def _unwrapped(returned: Any, given: Any, local: Any, specs: Specs, index: int) -> Any:
    if returned is given and type(given) is Withheld:
        return local
    if returned is not None and (index not in specs or type(returned) is Withheld):
        raise _refusal("replaced")
    note_computed(returned)
    return unwrap_gradient(returned, specs.get(index))
