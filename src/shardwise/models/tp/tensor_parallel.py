"""The `tp` step: cuts the pairs of layers that the probe found, and says where their sums are taken."""

from __future__ import annotations

import fnmatch
import functools
from typing import Any

import torch
from torch import nn

from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.placements import Shard
from shardwise.models import entry
from shardwise.models.build import Build
from shardwise.models.tp import pairing
from shardwise.parallel import styles, weights
from shardwise.parallel.activations import REPLICATE, arranged, for_split_work, handed_out
from shardwise.tensor.dtensor import DTensor


def step(build: Build, axis: int) -> None:
    model, line = build.model, build.mesh["tp"]
    parameters = dict(model.named_parameters())
    shardings = pairing.choose(build.channels, {name: tuple(p.shape) for name, p in parameters.items()}, line.size())
    _add_hints(build, shardings, line)
    free = {name: p for name, p in parameters.items() if p not in build.claimed}
    for name, parameter in free.items():
        weights.lay_out(parameter, line, None, *shardings.dims.get(name, ()))
    whole = free.keys() - shardings.dims.keys() - shardings.keys - build.channels.tables.keys()
    for name in whole if build.sequence_parallel else whole & shardings.shared:
        build.summed[free[name]] += (axis,)

    columns, rows = (
        {free[name] for name in names if name in free} for names in (shardings.columns | shardings.keys, shardings.rows)
    )
    sum_output = functools.partial(_sum_output, line, 1 - build.batch_dim if build.sequence_parallel else None)
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and module.out_proj.weight in rows:  # it calls no submodule
            module.register_forward_pre_hook(functools.partial(_gather_inputs, line))
            module.register_forward_hook(sum_output)
        elif weights.output_dim(module) is None:
            continue
        elif module.weight in columns and not isinstance(module, nn.Embedding):  # a tied weight is in both sets
            if build.sequence_parallel:  # otherwise the input is whole, and its readers share its mark
                styles.gather_input(module, line)
        elif module.weight in rows:
            module.register_forward_hook(sum_output)


def _gather_inputs(line: DeviceMesh, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Query, key and value. Those that were one tensor stay one."""
    gathered = {id(x): for_split_work(x, line) for x in args[:3]}
    return tuple(gathered.get(id(x), x) for x in args)


def _sum_output(line: DeviceMesh, sequence_dim: int | None, module: nn.Module, args: Any, output: Any) -> Any:
    """A replicated result with no gradient goes on as a plain tensor, so that decoding pays less for dispatch."""
    if isinstance(output, tuple):
        return _sum_output(line, sequence_dim, module, args, output[0]), *output[1:]
    if not isinstance(output, DTensor):
        return output
    if sequence_dim is None or output.ndim < 2 or entry.is_generating():
        return handed_out(output, line, REPLICATE, False if torch.is_grad_enabled() and output.requires_grad else None)
    return arranged(output, line, Shard(min(sequence_dim, output.ndim - 2)))


def _add_hints(build: Build, shardings: pairing.Shardings, line: DeviceMesh) -> None:
    """Follows a Hugging Face `tp_plan` for the layers that no input of the probe reached."""
    names = {parameter: name for name, parameter in build.model.named_parameters()}
    for owner in build.model.modules():
        hints = getattr(getattr(owner, "config", None), "base_model_tp_plan", None)
        for path, layer in owner.named_modules() if isinstance(hints, dict) else ():
            dim, weight = weights.output_dim(layer), names.get(getattr(layer, "weight", None))  # type: ignore[arg-type]
            if dim is None or weight is None or weight in build.channels.reached or weight in shardings.dims:
                continue
            style = next((style for key, style in hints.items() if fnmatch.fnmatchcase(path, key)), None)  # type: ignore[union-attr]
            if style in ("colwise", "rowwise"):
                dim = dim if style == "colwise" else 1 - dim
                shardings.dims[weight] = dim, weights.feature_sharding(layer.weight.shape[dim], line, None, 1)
                (shardings.columns if style == "colwise" else shardings.rows).add(weight)
