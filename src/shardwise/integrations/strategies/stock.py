"""The wrappers of `patches.LIGHTNING`. They serve any strategy, so nothing here imports Lightning."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shardwise.base.arguments import leaves
from shardwise.base.containers import tensors_in
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseValueError
from shardwise.integrations.stock import refuse_to_save_shards
from shardwise.integrations.strategies import folders
from shardwise.models.data.loader import DistributedLoader
from shardwise.models.pp.remote import Remote
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import is_whole

# The strategy under which all ranks now hold the same values. Compiled metrics read it, so it is no weak collection.
_one_program: weakref.ref[Any] | None = None


def begin_one_program(strategy: Any) -> None:
    global _one_program
    _one_program = weakref.ref(strategy)


def end_one_program(strategy: Any = None) -> None:
    """That of `strategy`, or of any."""
    global _one_program
    if _one_program is not None and (strategy is None or _one_program() is strategy):
        _one_program = None


def plain(value: Any) -> Any:
    """With global values in place of DTensors. Every rank calls it."""
    return folders.mapped(lambda x, _: x.full_tensor() if isinstance(x, DTensor) else x, value)


def rebuild_loader(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(loader, DistributedLoader):
        return loader.rebuilt(lambda inner: original(inner, *args, **kwargs))
    return original(loader, *args, **kwargs)


# Logs and metrics


def log(original: Callable[..., None], module: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("rank_zero_only") and isinstance(value, DTensor) and not is_whole(value):
        raise ShardwiseValueError(
            f"The value of {name!r} has the placements {value.placements}, so it takes all ranks to read it. Call "
            "self.log on every rank, without rank_zero_only=True. Only the first rank writes the log."
        )
    original(module, name, plain(value), *args, **kwargs)


def start(original: Callable[..., None], strategy: Any) -> None:
    end_one_program()
    original(strategy)


def move_to_device(original: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    (model,) = (*args, *kwargs.values()) or (strategy.model,)
    if any("parallel_plan" in vars(module) for module in model.modules()):
        begin_one_program(strategy)
    original(strategy, *args, **kwargs)


def wrap_update(original: Callable[..., Any], metric: Any, update: Callable[..., Any]) -> Any:
    """A metric of global values keeps plain states, which any rank may read alone."""

    @functools.wraps(update)
    def with_global_values(*args: Any, **kwargs: Any) -> Any:
        is_one_program = _one_program is not None and _one_program() is not None
        find = leaves if torch.compiler.is_dynamo_compiling() else tensors_in  # torch 2.11 cannot trace the second
        if is_one_program or any(isinstance(x, DTensor | Remote) for x in find((args, kwargs))):
            keep_to_itself(metric)
            args, kwargs = plain((args, kwargs))
        return update(*args, **kwargs)

    return original(metric, with_global_values)


def keep_to_itself(metric: Any) -> None:
    metric.distributed_available_fn = bool  # which returns False, and pickles without us


# Checkpoints


def save_trainer(original: Callable[..., None], strategy: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    refuse_to_save_shards(functools.partial(original, strategy), checkpoint, *args, **kwargs)


def save_fabric(original: Callable[..., None], strategy: Any, path: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    def save(_: object) -> None:
        original(strategy, path, state, *args, **kwargs)

    refuse_to_save_shards(save, strategy._convert_stateful_objects_in_state(state, kwargs.get("filter") or {}))


def save_file(original: Callable[..., None], checkpoint: Any, filepath: Any) -> None:
    if not folders.is_ours(filepath):
        return original(checkpoint, filepath)
    original(checkpoint, folders.beside(filepath))
    folders.replace(filepath)


def load_file(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    """One process opens our folder as it would the file."""
    if not folders.is_ours(path):
        return original(path, *args, **kwargs)
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise ShardwiseRuntimeError(
            f"{path} holds shards, and this call would read all of them on one rank of a job. Build the model, and "
            "pass ckpt_path= to a Trainer that has the ShardwiseStrategy, or call fabric.load. Without a Trainer, call "
            "shardwise.load({'state_dict': model}, path, strict=False) on every rank."
        )
    outline = folders.read_outline(path, lambda file: original(file, *args, **kwargs))
    outline.pop(folders.SHARDED, None)
    return folders.filled(outline, path, {})
