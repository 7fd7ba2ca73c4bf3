"""Our tensors in PyTorch's functions that get, set and stage state dicts. `patches.py` lists them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.base import formats, torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.swapping import is_swapped
from shardwise.checkpoint.state.optimizers import is_number
from shardwise.fsdp.sharding import resting_device
from shardwise.layout.layout import Layout
from shardwise.layout.sharding import WHOLE
from shardwise.tensor.api.placing import place
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import history, local_of, spec_of, wrap

Original = Callable[..., Any]


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DTensor)


def _device_for(tensor: DTensor) -> torch.device:
    return resting_device(tensor) if tensor.is_meta else tensor.device


def _like(whole: Tensor, model: DTensor, src_data_rank: int | None = None) -> DTensor:
    """A copy of `whole`, sharded as `model` is in every dim of the same size."""
    spec = spec_of(model)
    shardings = [
        sharding if size == own else WHOLE
        for sharding, size, own in zip(spec.layout.shardings, whole.shape, spec.shape)
    ]
    layout = Layout(spec.layout.mesh, tuple(whole.shape), tuple(shardings))
    placed = place(whole, spec.mesh, layout, src_data_rank)
    local = local_of(placed)
    local = local if local.is_meta else local.to(_device_for(model))
    made = history.of_plain(whole, spec.mesh) if src_data_rank is None else history.of(placed)
    return history.give(wrap(local, spec.replace(layout=layout, strides=None, is_shifted=False).holding(local)), made)


def _fits(whole: Any, model: Any) -> bool:
    """Anything else is left to `load_state_dict`, which reports a wrong shape."""
    return isinstance(model, DTensor) and _is_plain(whole) and whole.shape == model.shape


def refuse_to_untie(original: Original, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `load_state_dict`. With `assign=True`, one device would give each name of a tied weight its own value."""
    assigns = kwargs.get("assign", args[1] if len(args) > 1 else False) and isinstance(state_dict, Mapping)
    first_names: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False) if assigns else ():
        if isinstance(parameter, DTensor) and isinstance(state_dict.get(name), Tensor):
            first = first_names.setdefault(id(parameter), name)
            if _differ(state_dict[first], state_dict[name]):
                raise ShardwiseRuntimeError(
                    f"{first!r} and {name!r} are one sharded parameter, and the state dict has different values for "
                    "them. assign=True keeps such a tie, so nothing was loaded. Untie them before you shard the model."
                )
    return original(module, state_dict, *args, **kwargs)


def _differ(first: Tensor, second: Tensor) -> bool:
    """Different shapes are left to `load_state_dict`."""
    if first is second or first.is_meta or second.is_meta or first.shape != second.shape:
        return False
    first, second = (formats.values_of(x).detach() for x in (first, second))
    return not torch.isclose(first, second.to(first.device, first.dtype), 0, 0, equal_nan=True).all()


def assign_in_place(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Moves what `assign=True` has put in a DTensor's place into that DTensor, so that ties and optimizers follow."""
    tables = torch_private.parameters_of(module), torch_private.buffers_of(module)
    before = [(table, name, old) for table in tables for name, old in table.items()]
    original(module, *args, **kwargs)
    for table, name, old in before:
        new = table.get(name)
        is_ours = isinstance(old, DTensor) or is_swapped(module, name)  # a plain one, while a unit is unsharded
        if not is_ours or new is old or new is None or old is None or new.shape != old.shape:
            continue
        new = formats.values_of(new) if formats.format_of(old) else new
        if formats.is_third_party(new):  # of another format, so it stays as the new parameter that it is
            continue
        if isinstance(old, DTensor):
            new = _like(new, old) if _is_plain(new) else new
        elif isinstance(new, DTensor):
            new = new.full_tensor().detach()
        old.grad, old.data, table[name] = None, new, old


def flatten_parts(original: Original, state: Any) -> Any:
    """Each part of a sharded quantized weight is an entry of its own."""
    flat, paths = original(state)
    for key, value in list(flat.items()):
        if formats.is_wrapper(value) and any(isinstance(part, DTensor) for part in formats.parts(value)):
            path = paths.pop(key)
            del flat[key]
            for inner, holder, name in formats.places(value):
                flat[f"{key}.{inner}"], paths[f"{key}.{inner}"] = getattr(holder, name), (*path, inner)
    return flat, paths


def lay_out_optimizer_state(
    original: Original, param: Tensor, value: Tensor, param_id: int, param_groups: Any, key: Any = None
) -> Tensor:
    if not isinstance(param, DTensor):
        return original(param, value, param_id, param_groups, key)
    # Adafactor's rows have the parameter's dims too, some of them of size 1.
    follows = value.ndim == param.ndim and all(size in (1, own) for size, own in zip(value.shape, param.shape))
    if _is_plain(value) and follows and not is_number(value.shape, param, key):
        value = _like(value, param)
    if param.is_meta and not value.is_meta:  # the weights are loaded later, and a cast to meta would drop the state
        param = torch.empty((), dtype=param.dtype, device=resting_device(param))
    return original(param, value, param_id, param_groups, key)


def visit_as_distributed(
    original: Original, value: Any, on_sharded: Any, on_distributed: Any, on_plain: Any, **options: Any
) -> Any:
    """What PyTorch does with its own DTensor there needs only methods that ours has too."""
    if not isinstance(value, DTensor):
        return original(value, on_sharded, on_distributed, on_plain, **options)
    if not value.ndim and options.get("companion_obj") is None:
        value = value.clone()  # its staging would keep a scalar itself, which training goes on to change
    result = original(value, on_sharded, on_distributed, on_distributed, **options)
    if _is_plain(result) and value.device_mesh.coordinate is None:
        raise ShardwiseRuntimeError(
            f"Rank {value.device_mesh.rank} is outside {value.device_mesh}, so PyTorch cannot gather a tensor of shape "
            f"{tuple(value.shape)} from there for it. Use shardwise.full_state_dict."
        )
    return result


def _real_device(device: torch.device, own: dict[str, Any]) -> torch.device:
    """PyTorch loads an optimizer onto the device of its fresh state, which is meta if the weights come later."""
    if device.type != "meta":
        return device
    return next((resting_device(value) for value in own.values() if isinstance(value, DTensor)), device)


def shard_after_broadcast(
    original: Original, full: dict[str, Any], own: dict[str, Any], keys: list[str], device: torch.device, *args: Any
) -> None:
    before = {key: own.get(key) for key in keys}
    original(full, own, keys, _real_device(device, own), *args)
    own.update({key: _like(own[key], old) for key, old in before.items() if old is not None and _fits(own[key], old)})


def shard_full_state(
    original: Original, full: dict[str, Any], own: dict[str, Any], device: torch.device, **options: Any
) -> None:
    """As for PyTorch's own tensors, the values are those of the mesh's first rank."""
    ours = {key: _like(full[key], old, src_data_rank=0) for key, old in own.items() if _fits(full.get(key), old)}
    original({key: value for key, value in full.items() if key not in ours}, own, _real_device(device, own), **options)
    own.update(ours)


def _is_ours(model: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def follow_first_rank(original: Original, model: nn.Module, state: dict[str, Any], info: Any) -> Any:
    """PyTorch takes an empty dict to mean that there is no model to load, which only rank 0 can know."""
    if info.broadcast_from_rank0 and _is_ours(model):
        dist.broadcast_object_list(answer := [info.handle_model], src=0)
        info = dataclasses.replace(info, handle_model=answer[0])
    return original(model, state, info)


def match_unflattened(original: Original, model: nn.Module, optimizers: Any, state: Any, info: Any) -> None:
    """PyTorch unflattens the given state, and would then match it with a flattened one of the optimizer's own."""
    if _is_ours(model):
        info = dataclasses.replace(info, flatten_optimizer_state_dict=False)
    original(model, optimizers, state, info)


def stage_shard(original: Original, stager: Any, tensor: Tensor, memo: dict[int, Any], **options: Any) -> Tensor:
    if not isinstance(tensor, DTensor):
        return original(stager, tensor, memo, **options)
    local = stager.deepcopy_with_tensor_offload(local_of(tensor).detach(), memo, **options)
    return history.copied(wrap(local, spec_of(tensor).holding(local)), tensor)


def refuse_several_chunks(original: Original, writer: Any, plan: Any, *args: Any, **kwargs: Any) -> Any:
    counts = collections.Counter(item.index.fqn for item in plan.items)
    if names := [name for name, count in counts.items() if count > 1]:
        raise ShardwiseRuntimeError(
            f"HuggingFaceStorageWriter keeps one block of a tensor for each rank, and this rank holds several of "
            f'{names}. Use shardwise.save(model, folder, format="huggingface").'
        )
    return original(writer, plan, *args, **kwargs)
