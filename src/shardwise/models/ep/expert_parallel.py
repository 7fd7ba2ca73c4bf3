"""Dealing the experts of row-wise stacks out to ranks, and their forward on sharded tokens."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import transforms
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes
from shardwise.layout.placements import Shard
from shardwise.layout.sharding import WHOLE, DimSharding
from shardwise.models.ep import draws, expert_stacks, recognition
from shardwise.models.ep.plan import StackPlan
from shardwise.parallel import expert
from shardwise.parallel.activations import REPLICATE, arranged, distributed, on_mesh
from shardwise.parallel.write_back import has_users_hooks
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import adopt, history, layout_of, local_of, relayout, spec_of, wrap


def shard_stacks(model: nn.Module, mesh: DeviceMesh, stacks: Sequence[StackPlan], axes: Axes) -> None:
    """Without `axes`, each rank runs all the experts on its own tokens. A stack's own sorting would gather those."""
    modules = dict(model.named_modules())
    sizes = {modules[stack.module]: stack.experts_per_rank for stack in stacks}
    # All are described before any is changed, as two may share a parameter. A style in `overrides` may have given one
    # another forward, and then it stays a dense layer.
    layers = {module: _Layer(module, mesh, axes, sizes[module]) for module in sizes if "forward" not in vars(module)}
    for module, layer in layers.items():
        layer.install(module)


def resting_placement(ranks: int, parameter: nn.Parameter) -> Shard | None:
    """Where so many `ranks` shard a stack: within each expert if those are dealt out, or too few to go round."""
    if parameter.ndim != 3:
        return None
    is_dealt = isinstance(parameter, DTensor) and layout_of(parameter).shardings[0]
    return Shard(1) if is_dealt or 1 < len(parameter) < ranks <= parameter.shape[1] else None


class _Layer:
    """How one stack of experts is laid out, and its forward.

    Attributes:
        shares: The experts of each rank along `ep`.
        inner: How `tp` shards the other dims of each parameter, on `tp_mesh`.
        layouts: Both together, on the whole mesh.
    """

    def __init__(self, module: nn.Module, mesh: DeviceMesh, axes: Axes, sizes: Sequence[int]) -> None:
        parameters = dict(module.named_parameters())
        self.kind, self.mesh, self.signature = type(module), mesh, inspect.signature(module.forward)
        self.axes, self.total, self.is_registered = axes, sum(sizes), recognition.is_registered(module)
        self.shares = list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
        self.inner = {
            name: layout_of(p).shardings[1:] if isinstance(p, DTensor) else () for name, p in parameters.items()
        }
        dealt = shardings.from_sizes(sizes, self.axes) if self.axes else WHOLE
        self.layouts = {
            name: layout_of(self._on_mesh(p.detach())).with_sharding(0, dealt) for name, p in parameters.items()
        }

    @functools.cached_property
    def tp_mesh(self) -> DeviceMesh | None:
        return self.mesh["tp"] if "tp" in (self.mesh.mesh_dim_names or ()) else None

    def install(self, module: nn.Module) -> None:
        for name, parameter in module.named_parameters() if self.axes else ():
            shard = relayout(self._on_mesh(parameter.data), self.layouts[name])
            device = shard.device if shard.is_meta else self.mesh.device
            local = local_of(shard).to(device, copy=True, memory_format=torch.contiguous_format)
            value = wrap(local, spec_of(shard).holding(local))
            del shard
            adopt(parameter, value)
        forward = functools.partial(self.forward, module)
        module.forward = functools.update_wrapper(forward, module.forward, updated=())

    def forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        arguments = list(self.signature.bind(*args, **kwargs).arguments.values())
        if not _is_routing(arguments) or recognition.has_foreign_kernel(module):  # which may be chosen at any time
            return self.kind.forward(module, *args, **kwargs)
        if transforms.is_active():  # where a token goes would differ from sample to sample
            return self.kind.forward(module, *args, **kwargs)
        if not self.is_registered and any(map(has_users_hooks, module.children())):  # they must see all tokens
            return self.kind.forward(module, *args, **kwargs)
        arguments = list(map(self._on_mesh, arguments))
        home = layout_of(arguments[0]).shardings[0]
        if self.tp_mesh is not None:
            arguments[0] = arranged(arguments[0], self.tp_mesh, REPLICATE)
        rows = self._rows(arguments[0])
        local = [local_of(relayout(x, self._by_rows(x, rows))) for x in arguments]
        experts = functools.partial(self._compute, module, self._own_parameters(module, rows))
        result = (
            expert.routed(experts, self.shares, self.mesh.group(self.axes), *local) if self.axes else experts(*local)
        )
        spec = make_spec(self.mesh, self._by_rows(arguments[0], rows), None, result.dtype, result.device)
        sources = [x for x in (*arguments, *module.parameters()) if isinstance(x, DTensor)]
        return relayout(history.derived(wrap(result, spec), sources, 0), self._by_rows(arguments[0], home))

    def _on_mesh(self, x: Tensor) -> DTensor:
        return on_mesh(distributed(x, self.mesh), self.mesh)

    def _by_rows(self, x: Tensor, rows: DimSharding) -> Layout:
        return Layout(self.mesh.grid, tuple(x.shape), (rows, WHOLE))

    def _rows(self, tokens: DTensor) -> DimSharding:
        """The ranks along `ep` must have different tokens."""
        rows = layout_of(tokens).shardings[0]
        missing = tuple(axis for axis in self.axes if axis not in shardings.axes_of(rows))
        return shardings.subdivided(rows, len(tokens), self.mesh.grid, missing) if missing else rows

    def _own_parameters(self, module: nn.Module, rows: DimSharding) -> dict[str, Tensor]:
        """This rank's experts. They stay distributed along `tp`, where the operators' rules do the rest."""
        reduced = tuple(sorted(set(shardings.axes_of(rows)).difference(self.axes)))
        own = {}
        for name, layout in self.layouts.items():
            local = local_of(relayout(self._on_mesh(getattr(module, name)), layout._replace(reduced=reduced)))
            own[name] = local
            if self.tp_mesh is not None and any(self.inner[name]):
                inner = Layout(self.tp_mesh.grid, (len(local), *layout.shape[1:]), (WHOLE, *self.inner[name]))
                own[name] = wrap(local, make_spec(self.tp_mesh, inner, None, local.dtype, local.device))
        return own

    def _compute(self, module: nn.Module, own: dict[str, Tensor], tokens: Tensor, *routing: Tensor) -> Tensor:
        """A rank without tokens or experts makes one up. Its graph, and so its backward, must be like the others'."""
        if not self.shares[self.mesh.group(self.axes).index]:
            own = {name: _with_an_expert(parameter) for name, parameter in own.items()}
        count = len(tokens)
        if not count:
            tokens, routing = _with_a_row(tokens), tuple(map(_with_a_row, routing))
        stack_of = functools.partial(expert_stacks.with_experts, module, self.kind, total=self.total)
        before = draws.states(tokens.device) if self.is_registered else None
        result = stack_of(own).forward(tokens, *routing)
        if before is not None:
            draws.refuse_since(before, stack_of, own, tokens, *routing)
        result = result.full_tensor() if isinstance(result, DTensor) else result
        return result if count else result[:0]


def _with_a_row(x: Tensor) -> Tensor:
    """A token of ones for the first expert. Zeros could make a norm's gradient NaN."""
    return torch.cat([x, x.new_full((1, x.shape[1]), int(x.is_floating_point()))])


def _with_an_expert(empty: Tensor) -> Tensor:
    return torch.cat([empty, empty.detach().sum(0, keepdim=True)])  # of zeros, in the same layout


def _is_routing(arguments: list[Any]) -> bool:
    """Whether they are tokens, choices and weights. Any other call runs on DTensors, as a dense layer does."""
    if len(arguments) != 3 or not all(isinstance(x, Tensor) and x.ndim == 2 for x in arguments):
        return False
    tokens, choices, shares = arguments
    is_index = choices.dtype in (torch.int32, torch.int64)
    return is_index and choices.shape == shares.shape and len(choices) == len(tokens) and choices.shape[1] > 0
