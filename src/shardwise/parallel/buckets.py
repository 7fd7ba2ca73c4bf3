"""One all-reduce for the gradients of many replicated parameters.

A replicated parameter that meets a sharded activation gets one term of its gradient on each rank. Left alone, each use
pays an all-reduce. Here the module's forward sees aliases in the reduced state instead, whose gradients stay
unsummed until they reach the one autograd node that made them all. Over a wire, a large bucket leaves as soon as it is
full, and backward goes on meanwhile.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from shardwise.base import torch_private, transforms
from shardwise.base.buckets import sum_as_one
from shardwise.base.patching import wrap_method
from shardwise.base.swapping import swap_in, swap_out
from shardwise.comm.collectives import background
from shardwise.comm.mesh.device_mesh import DeviceMesh, MeshKey
from shardwise.comm.redistribute.moves import between
from shardwise.comm.redistribute.transit import Gradients, Transit
from shardwise.layout.layout import Layout, summed_over
from shardwise.parallel.activations import meeting
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import attributes_of, local_of, memory_id, set_grad_keeper, set_original, spec_of, view_of

Slot = tuple[nn.Module, str]

BUCKET_BYTES = 16 * 2**20


def slots_of(modules: Iterable[nn.Module]) -> list[Slot]:
    return [(owner, name) for owner in modules for name, _ in owner.named_parameters(recurse=False)]


def sum_gradients_together(root: nn.Module, slots: Sequence[Slot], mesh: DeviceMesh) -> None:
    """Buckets the parameters in `slots`, which are replicated along `mesh`, for each forward of `root`.

    One that FSDP has not gathered by then joins a bucket of its block, the module above its owner.
    """
    parents = {child: parent for parent in root.modules() for child in parent.children()}
    blocks: dict[nn.Module, list[Slot]] = defaultdict(list)
    for slot in slots:
        blocks[parents.get(slot[0], root)].append(slot)
    for module, members in (blocks | {root: list(slots)}).items():
        if len(members) > 1:
            Bucket(module, members, mesh)


class Bucket:
    """Swaps in aliases of the parameters in `slots`, reduced along `mesh`, for the forward of `module`.

    It wraps that forward, since a forward hook would not run after a KeyboardInterrupt.
    """

    def __init__(self, module: nn.Module, slots: Sequence[Slot], mesh: DeviceMesh) -> None:
        self.slots, self.mesh = slots, mesh
        if type(module).forward is not nn.Module.forward:
            wrap_method(module, "forward", self._forward)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A compiled graph, or a transform, sums each gradient where it is made.
        if is_dynamo_compiling() or not torch.is_grad_enabled() or transforms.is_active():
            return forward(*args, **kwargs)
        shown = [(owner, name, torch_private.parameters_of(owner).get(name)) for owner, name in self.slots]
        taken: list[Any] = [entry for entry in shown if self._takes(entry[2])]
        aliases = _reduced_aliases(list({id(parameter): parameter for *_, parameter in taken}.values()), self.mesh)
        swaps = [(owner, name, aliases[id(parameter)]) for owner, name, parameter in taken]
        memories = [memory_id(alias) for *_, alias in swaps]
        attributes = [attributes_of(alias) for *_, alias in swaps]
        try:  # not `swapped`: where this frame runs under `torch.compile`, Dynamo would compile those of contextlib
            swap_in(swaps)
            return forward(*args, **kwargs)
        finally:
            swap_out(swaps)
            for (*_, parameter), (*_, alias), before, given in zip(taken, swaps, memories, attributes):
                _keep_attributes(parameter, alias, given)
                if memory_id(alias) is not before:  # the forward has assigned to `.data`
                    parameter.data = alias.data

    def _swap_in(self, module: nn.Module, args: Any) -> None:
        """Models that were pickled earlier have this hook and the next. The first call wraps their forward."""
        if not is_dynamo_compiling() and not vars(self).get("_has_wrapped"):
            self._has_wrapped = True
            wrap_method(module, "forward", self._forward)

    def _swap_out(self, module: nn.Module, args: Any, output: Any) -> None:
        pass

    _lend, _restore = _swap_in, _swap_out

    def _takes(self, parameter: Any) -> bool:
        if not isinstance(parameter, DTensor) or not parameter.requires_grad:
            return False
        spec = spec_of(parameter)
        return not any(spec.layout.shardings) and _reduced(spec, self.mesh.key) is not None


def _keep_attributes(parameter: DTensor, alias: DTensor, given: dict[str, Any]) -> None:
    """Passes on what forward has set or deleted, but no view with a graph: that leads to this call's bucket."""
    attributes = attributes_of(alias)
    for name in given.keys() - attributes.keys():
        vars(parameter).pop(name, None)
    for name, value in attributes.items():
        is_new = name not in given or given[name] is not value
        if is_new and not (isinstance(value, DTensor) and value.requires_grad and memory_id(value) is memory_id(alias)):
            vars(parameter)[name] = value


@functools.lru_cache(4096)
def _reduced(spec: Spec, key: MeshKey) -> tuple[Spec, tuple[int, ...]] | None:
    """`spec` reduced along those axes of the mesh on which it is replicated, and these axes; None without any."""
    spec, axes = meeting(spec, key.mesh)
    layout = spec.layout
    axes = tuple(sorted(set(axes).difference(layout.sharded_axes, layout.partial_axes, layout.reduced)))
    return (spec.with_layout(layout._replace(reduced=tuple(sorted(layout.reduced + axes)))), axes) if axes else None


@dataclasses.dataclass(eq=False)
class _GradientOf:
    """An alias's `.grad` and gradient hooks are its parameter's."""

    parameter: DTensor
    is_lasting: bool = True

    def meant_by(self, copy: DTensor) -> Tensor:
        return self.parameter

    def get(self) -> Tensor | None:
        return self.parameter.grad

    def set(self, value: Tensor | None) -> None:
        self.parameter.grad = value

    def before_requires_grad(self, local: Tensor, value: bool) -> None:
        """PyTorch refuses to freeze the alias, which is no leaf."""


def _reduced_aliases(parameters: list[DTensor], mesh: DeviceMesh) -> dict[int, DTensor]:
    """By the parameter's id. Buckets are filled by global sizes, so that all ranks fill them alike."""
    buckets: dict[tuple[Any, ...], list[tuple[DTensor, Spec]]] = defaultdict(list)
    filled = 0
    for parameter in parameters:
        spec, axes = _reduced(spec_of(parameter), mesh.key)  # type: ignore[misc]
        filled += spec.shape.numel() * spec.dtype.itemsize
        buckets[spec.mesh, axes, spec.dtype, spec.device, filled // BUCKET_BYTES].append((parameter, spec))
    aliases = {}
    for (on, axes, _, device, _), members in buckets.items():
        shards = [local_of(parameter) for parameter, _ in members]
        size = sum(spec.shape.numel() * spec.dtype.itemsize for _, spec in members)
        transit = Transit(shards, functools.partial(_summed, on, axes, device), may_lack=True)
        reduced = transit.arrive(shards, hurries=background.is_worth_hiding(size, device))
        for (parameter, spec), shard in zip(members, reduced):
            alias = aliases[id(parameter)] = view_of(parameter, shard, spec)
            vars(alias).update(attributes_of(parameter))
            set_grad_keeper(alias, keeper := _GradientOf(parameter))
            set_original(alias, keeper)
    return aliases


def _all_reduce(mesh: DeviceMesh, axes: tuple[int, ...], device: torch.device, flat: Tensor) -> Tensor:
    """As a move, so that it has a gradient of its own under `create_graph`."""
    total = Layout.replicated(mesh.grid, (len(flat),))
    return between(total._replace(partial=summed_over(axes)), total, mesh.rank, device, device)(flat)  # type: ignore[misc]


def _summed(mesh: DeviceMesh, axes: tuple[int, ...], device: torch.device, *gradients: Tensor | None) -> Gradients:
    """In one flat message. An unused parameter keeps grad=None."""
    terms = [gradient for gradient in gradients if gradient is not None]
    if not terms or mesh.coordinate is None:
        return gradients
    totals = iter(sum_as_one(terms, functools.partial(_all_reduce, mesh, axes, device)))
    return [None if gradient is None else next(totals) for gradient in gradients]
