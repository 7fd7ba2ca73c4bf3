"""A unit under `torch.func` or forward-mode AD, or with plain tensors from `functional_call` in its slots.

The transforms cannot follow the nodes of `graph.py`, and some refuse saved-tensor hooks. So the gathered weights stay
in the graph until backward, and nothing is scheduled. A parameter reaches the module in one of three ways:

    the module's own                  gathered with the others, outside the transform, which takes it for a constant
    an input of the transform         by a move of its own, which every transform follows
    a plain tensor put in its place   as it is
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base import containers, memory, swapping, torch_private, transforms
from shardwise.comm.collectives import agreement
from shardwise.fsdp import buckets, casting, graph, substitutes
from shardwise.fsdp.buckets import Member
from shardwise.fsdp.reduction import at_once
from shardwise.fsdp.slots import Slot
from shardwise.fsdp.unit import Unit
from shardwise.tensor.core import own_batches
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, local_of


def is_needed(unit: Unit) -> bool:
    return transforms.is_active() or (bool(transforms.lent()) and any(_is_lent(slot.parameter) for slot in unit.slots))


def _is_lent(parameter: Tensor | None) -> bool:
    return id(parameter) in transforms.lent() and not isinstance(parameter, DTensor)


def run(unit: Unit, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """As `unit_call.run`."""
    transforms.refuse_recording()
    if not transforms.lent():
        transforms.call_outside(unit.notice_changes)
    slots = [(slot, parameter) for slot in unit.slots if (parameter := slot.parameter) is not None]
    if unit.scheme.own_batches and unit.is_root:
        _refuse_mixing_samples(unit, containers.tensors_in((args, kwargs)))
    shown = _substitutes(unit, list({id(parameter): (slot, parameter) for slot, parameter in slots}.values()))
    copies = [shown[id(parameter)] for _, parameter in slots if shown[id(parameter)] is not parameter]
    stamps = list(map(substitutes.stamp, copies))
    with contextlib.ExitStack() as stack:
        stack.enter_context(swapping.swapped([(slot.owner, slot.name, shown[id(each)]) for slot, each in slots]))
        unit.users += 1
        stack.callback(lambda: setattr(unit, "users", unit.users - 1))
        args, kwargs = stack.enter_context(casting.cast_meanwhile((args, kwargs), *unit.input_dtype_and_device()))
        output = function(*args, **kwargs)
    if stamps != list(map(substitutes.stamp, copies)):
        raise transforms.refusal(
            f"a write to a parameter in the forward of a sharded {type(unit.modules[0]).__name__}",
            "Change the parameter before the transform.",
        )
    return casting.cast(output, unit.precision.output_dtype) if unit.precision.output_dtype else output


def _substitutes(unit: Unit, places: Sequence[tuple[Slot, Tensor]]) -> dict[int, Tensor]:
    """By the id of the parameter."""
    shown: dict[int, Tensor] = {}
    constants = []
    for slot, parameter in places:
        if not isinstance(parameter, DTensor) and (_is_lent(parameter) or transforms.follows(parameter)):
            dtype = unit.precision.param_dtype
            shown[id(parameter)] = casting.cast(parameter, dtype) if dtype else parameter
        elif isinstance(parameter, DTensor) and (
            transforms.follows(local_of(parameter)) or not slot.sharding.describes(parameter)
        ):
            shown[id(parameter)] = substitutes.by_move(parameter, slot.sharding, unit.precision, unit.divisor)
        else:
            constants.append(transforms.call_outside(unit.member, slot, parameter))
    gathered = transforms.call_outside(_gathered, unit, constants) if constants else []
    return shown | {id(member.parameter): tensor for member, tensor in zip(constants, gathered)}


def _gathered(unit: Unit, members: list[Member]) -> list[Tensor]:
    shards = [local_of(member.parameter) for member in members]
    with torch.inference_mode(False), torch.no_grad():
        gathered = buckets.for_use(members, shards, unit.reduction.tag)
    if trained := [index for index, shard in enumerate(shards) if shard.requires_grad]:
        link = graph.Link([members[index] for index in trained], unit.reduction, at_once, None)
        _, *tracked = graph.attach(link, [shards[i] for i in trained], [gathered[i] for i in trained])
        for index, tensor in zip(trained, tracked):
            gathered[index] = tensor
    return list(map(substitutes.make, members, gathered))


def _refuse_mixing_samples(unit: Unit, inputs: Sequence[Tensor]) -> None:
    """Under `vmap(grad(...))` the i-th gradient would be the mean over each rank's i-th sample, and so no sample's."""
    outermost = next((batch.level for batch in transforms.batches()), None)
    if outermost is None:
        return
    own = [part for module in unit.modules for part in module.parameters() if own_batches.is_shared(part)]
    layers = [layer for parameter in own for layer in transforms.layers(held_by(parameter))]
    if not any(layer.requires_grad and torch_private.transform_level_of(layer) > outermost for layer in layers):
        return
    digest = b"".join(memory.digest(held_by(x)) for x in inputs if not x.is_meta)
    if others := agreement.dissenters(digest, unit.scheme.mesh.everyone, "of the samples under vmap"):
        raise transforms.refusal(
            f"per-sample gradients of sharded parameters, since ranks {others} have other samples than the first, and "
            "fully_shard would average each sample's gradient with theirs",
            "For the gradients of this rank's own samples, give functional_call each parameter's full_tensor(). For "
            "sharded ones, give all ranks the same samples.",
        )
