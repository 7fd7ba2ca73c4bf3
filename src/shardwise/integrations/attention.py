"""Attention functions that are registered with Transformers, such as flash attention's, run on plain shards.

Their interface fixes the meaning of each dim, so they need no rule from the user. Nothing tells such a function where
its queries start, so it gets whole sequences: a sharding of those moves to the heads or the batch, and back.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base.arguments import leaves
from shardwise.base.text import name_of
from shardwise.integrations import attention_trial
from shardwise.layout import sharding as shardings
from shardwise.rules import attention
from shardwise.rules.form import Dims, Operand, Rule, Site
from shardwise.tensor.core import own_batches
from shardwise.tensor.dispatch import kernels
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import layout_of, relayout
from shardwise.tensor.ops.random.stream import mesh_stream, mode_on

_FLASH = "transformers.integrations.flash_attention"
_PER_HEAD = ("s_aux", "sinks", "alibi_slopes")
_PLAIN = (Tensor, type(None), bool, int, float, str, torch.dtype)


def look_up(original: Any, interface: Any, name: str) -> Any:
    """Transformers' other functions are made of operators, which have rules. Dynamo traces any function."""
    found = original(interface, name)
    if torch.compiler.is_dynamo_compiling() or getattr(found, "takes_dtensors", False):
        return found
    home = getattr(found, "__module__", None) or ""
    if home.startswith("transformers.") and home != _FLASH:
        return found
    return functools.update_wrapper(functools.partial(_attend, found), found)


def _attend(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) not in (4, 5) or not any(isinstance(x, DTensor) for x in args[1:4]):
        return function(*args, **kwargs)
    module, query, key, value = args[:4]
    options = {**dict(zip(["attention_mask"], args[4:])), **kwargs}
    if function.__module__ == _FLASH and len(query) > 1:
        options.pop("position_ids", None)  # it looks for packed documents in a batch of one row, as a shard may be
    roles = tuple(_role(name, x, query, key) for name, x in options.items() if isinstance(x, Tensor))
    if None in roles or not _is_understood(module, query, key, value, options):
        return function(*args, **kwargs)
    call = attention_trial.Call(function, module, (query, key, value), options, roles, len(args) == 5)
    if function.__module__ != _FLASH and not attention_trial.is_right_on_shards(call):
        return function(*args, **kwargs)
    mesh = next(x for x in args[1:4] if isinstance(x, DTensor)).device_mesh

    def kernel(site: Site, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> Any:
        key, value = attention.keys_at(site, key, value)
        axes = tuple(axis for sharding in site.shardings.values() for axis in shardings.axes_of(sharding))
        with mesh_stream(mesh, query.device, None, axes) if options.get("dropout") else contextlib.nullcontext():
            return call.on(query, key, value, *others)

    tensors = [query, *attention.with_keys_for(query, key, value, rows_stay=False), *leaves(options)]
    try:
        output, *rest = kernels.run(function, tensors, kernel, _rule, roles, given=options.values())
    except Exception as error:
        error.add_note(
            f"Shardwise calls {name_of(function)} on this rank's rows and heads, as plain tensors. If it needs the "
            "global tensors, set its attribute takes_dtensors to True."
        )
        raise
    return _as_the_queries(output, query), *rest


def _is_understood(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    """Any other call runs on the DTensors, where each kernel in it follows its own rule, or gathers."""
    tensors = [query, key, value, *leaves(options)]
    own = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
    return (
        query.ndim == key.ndim == value.ndim == 4
        and len(query) == len(key) == len(value)
        and all(x.shape[1] and query.shape[1] % x.shape[1] == 0 for x in (key, value))
        and all(isinstance(x, _PLAIN) or _is_numbers(x) for x in options.values())
        and not own_batches.has_activation(tensors)
        # The function could read a weight for each head from the module.
        and all(any(x is given for given in tensors) for x in own if query.shape[1] in x.shape)
        # Only operators can draw the very mask that one process draws.
        and (not options.get("dropout") or mode_on(query.device) == "shard")
    )


def _is_numbers(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(item, int | float) for item in value)


def _role(name: str, x: Tensor, query: Tensor, key: Tensor) -> str | None:
    """What the dims of a further tensor are; None if that is not known."""
    if name.startswith("cu_seq"):
        return "offsets"
    if x.ndim == 0 or name == "cache_position":
        return "whole"
    if name in _PER_HEAD and x.shape == query.shape[1:2]:
        return "heads"
    if len(x) in (1, len(query)) and x.ndim == 4 and x.shape[1] in (1, query.shape[1]):
        return "scores"
    is_per_token = x.ndim == 2 and (name == "attention_mask" or x.shape[1] in (query.shape[2], key.shape[2]))
    return "tokens" if is_per_token and len(x) in (1, len(query)) else None


def _rule(operands: Sequence[Operand], roles: tuple[str, ...]) -> Rule:
    query, key, value, *others = operands
    heads, key_heads, sizes = attention.head_labels(query, key, value)
    batch = None if "offsets" in roles else "batch"  # those count tokens through all rows
    dims: dict[Operand, Dims] = {query: [batch, heads], key: [batch, key_heads], value: [batch, key_heads]}
    by_role: dict[str, Dims] = {"heads": [heads], "scores": [batch, heads], "tokens": [batch]}
    for x, role in zip(others, roles):
        own = by_role.get(role, [])
        wanted = query.shape[1:] if role == "heads" else query.shape
        dims[x] = [dim if size == full else None for dim, size, full in zip(own, x.shape, wanted)]
    return Rule(dims, [[batch, None, heads], [batch, heads]], sizes=sizes)


def _as_the_queries(output: DTensor, query: Tensor) -> Tensor:
    """The layers after attention expect a sharded sequence to be sharded still."""
    if not (isinstance(query, DTensor) and layout_of(query).shardings[2] and query.device_mesh is output.device_mesh):
        return output
    batch, heads, rows, _ = layout_of(query).shardings
    return relayout(output, layout_of(output)._replace(shardings=(batch, rows, heads, shardings.WHOLE)))
