"""Trainers that were not adapted, with a distributed model: they give the right result, or an error that says how."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.base import formats, torch_private
from shardwise.base.containers import tensors_in
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseValueError
from shardwise.base.memory import HOST
from shardwise.base.text import name_ranks
from shardwise.checkpoint import loading, saving
from shardwise.checkpoint.coordinator import Coordinator
from shardwise.checkpoint.format import manifest
from shardwise.checkpoint.huggingface import one_writer, prompts
from shardwise.checkpoint.state import objects
from shardwise.comm.collectives import agreement
from shardwise.comm.collectives.group import group_of
from shardwise.integrations import free_functions
from shardwise.integrations.classes import adapt
from shardwise.integrations.pretrained import writes_shards
from shardwise.models import inputs
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import is_whole, spec_of

OPTIMIZER = "optimizer"  # the folder of the optimizer's shards within a Trainer's checkpoint
SHARDS = "shardwise"  # that of the models and optimizers within an Accelerator's state

_WAY_OUT = (
    "Use shardwise.adapt(Trainer) or shardwise.adapt(Accelerator) in place of the stock class, or in Lightning the "
    "ShardwiseStrategy of shardwise.integrations.lightning or shardwise.integrations.fabric."
)
_GUARDED = "_shardwise_same_batch"


# Batches


def wrap_in_ddp(original: Callable[..., None], ddp: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(ddp, module, *args, **kwargs)
    _guard_batches(module, dist.get_process_group_ranks(ddp.process_group))


def prepare_model(original: Callable[..., Any], accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if accelerator.num_processes > 1 and dist.is_initialized():
        free_functions.follow(None)
        _guard_batches(model, range(dist.get_world_size()))
    return original(accelerator, model, *args, **kwargs)


def _guard_batches(model: nn.Module, ranks: Iterable[int]) -> None:
    """Each of `ranks` is about to get a batch of its own. Where that would be wrong, the batches are compared."""
    ranks, groups = set(ranks), set()
    for parameter in (x for x in model.parameters() if isinstance(x, DTensor)):
        mesh, own_batches = parameter.device_mesh, set(spec_of(parameter).batch_axes)
        one_batch = mesh.group(tuple(axis for axis, span in enumerate(mesh.root_axes) if own_batches.isdisjoint(span)))
        is_unaveraged = parameter.requires_grad and not ranks <= set(mesh.grid.ranks)  # DDP never sees its gradient
        groups.add(tuple(sorted(ranks if is_unaveraged else ranks.intersection(one_batch.ranks))))
    for group in sorted(group for group in groups if len(group) > 1):
        if group not in vars(model).setdefault(_GUARDED, []):
            vars(model)[_GUARDED].append(group)
            model.register_forward_pre_hook(functools.partial(_compare_batches, group), with_kwargs=True, prepend=True)


@torch_private.breaks_the_graph
def _compare_batches(ranks: tuple[int, ...], model: nn.Module, args: Any, kwargs: Any) -> None:
    plain = [x for x in tensors_in((args, kwargs)) if not isinstance(x, DTensor) and x.layout is torch.strided]
    if differing := agreement.dissenters(inputs.digest(plain), group_of(ranks, HOST), "of a trainer's batch"):
        raise ShardwiseValueError(
            f"This {type(model).__name__} computes one batch on {name_ranks(ranks)} together, but "
            f"{name_ranks(differing)} got another batch than rank {ranks[0]}, as DDP and the stock trainers deal them "
            f"out. {_WAY_OUT}"
        )


def note_generation_batch(original: Callable[..., None], config: Any) -> None:
    """Afterwards nobody can tell whether the user chose the batch, or the number of steps that it lasts."""
    config._chosen_generation_batch_size = config.generation_batch_size
    original(config)


# Saving


def has_shards(state: Any) -> bool:
    """Also within a module, an optimizer or a dataclass, which a pickle would hold."""
    found = [*objects.leaves(state), *tensors_in(state)]
    for owner in found[:]:
        if isinstance(owner, nn.Module):
            found += (*owner.parameters(), *owner.buffers())
        elif isinstance(owner, torch.optim.Optimizer):
            found += tensors_in(owner.param_groups)
    return not all(is_whole(part) for x in found if isinstance(x, Tensor) for part in formats.parts(x))


def refuse_to_save_shards(original: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
    """For a function that every rank calls, and that writes the first rank's `state`."""
    if has_shards(state):
        raise ShardwiseRuntimeError(
            "This would save the first rank's shards alone, and nobody could load them. "
            f"{_WAY_OUT} Then call its save_state, save_model or save_checkpoint, or call shardwise.save."
        )
    return original(state, *args, **kwargs)


def save_state(
    original: Callable[..., Any], folder: Any, models: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    """An adapted Accelerator that writes shards passes neither models nor optimizers."""
    saved = original(folder, models, optimizers, *args, **kwargs)
    if (models or optimizers) and Path(folder, SHARDS, manifest.NAME).exists():
        with contextlib.suppress(FileNotFoundError):  # another rank is deleting it too
            Path(folder, SHARDS, manifest.NAME).unlink()
            shutil.rmtree(Path(folder, SHARDS))
    return saved


def save_weights(original: Callable[..., None], trainer: Any, output_dir: Any = None, state_dict: Any = None) -> None:
    if not writes_shards(objects.unwrapped(trainer.model), {"state_dict": state_dict}):
        return original(trainer, output_dir, state_dict)
    write = functools.partial(original, trainer, output_dir)
    folder = trainer.args.output_dir if output_dir is None else output_dir
    with prompts.computed(objects.unwrapped(trainer.model)):
        one_writer.run(write, trainer.model, state_dict, may_write=trainer.args.should_save, folder=folder)


def _bare(optimizer: Any) -> torch.optim.Optimizer:
    return _bare(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def save_optimizer(original: Callable[..., None], trainer: Any, output_dir: str) -> None:
    optimizer = _bare(trainer.optimizer)
    if not any(isinstance(x, DTensor) for group in optimizer.param_groups for x in group["params"]):
        if trainer.args.should_save and Path(output_dir, OPTIMIZER, manifest.NAME).exists():
            shutil.rmtree(Path(output_dir, OPTIMIZER))  # an earlier run's, which would be loaded in its place
        return original(trainer, output_dir)
    saving.save(optimizer, Path(output_dir, OPTIMIZER))
    # Without Shardwise, Trainer would take a missing file for a fresh optimizer. This one it refuses, naming `adapt`.
    with _meanwhile(trainer.optimizer, "state_dict", lambda: adapt):
        original(trainer, output_dir)


def load_optimizer(original: Callable[..., None], trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or not Path(checkpoint, OPTIMIZER, manifest.NAME).exists():
        return original(trainer, checkpoint)
    loading.load(_bare(trainer.optimizer), Path(checkpoint, OPTIMIZER), random_state=False)
    with _meanwhile(trainer.optimizer, "load_state_dict", lambda _: None), torch.serialization.safe_globals([adapt]):
        original(trainer, checkpoint)


def watch_for_pre_emption(original: Callable[..., None], callback: Any, trainer: Any) -> None:
    original(callback, trainer)
    if callback.jit_manager is not None and any(isinstance(x, DTensor) for x in trainer.model.parameters()):
        callback.jit_manager = _AgreedRequest(callback.jit_manager)


class _AgreedRequest:
    """The callback's view of the manager of `enable_jit_checkpoint`. The signal handler keeps the manager itself."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    @property
    def is_checkpoint_requested(self) -> bool:
        """On any rank."""
        answers = Coordinator(purpose="about pre-emption").distinct(self._manager.is_checkpoint_requested)
        return any(answer for _, answer in answers)

    def execute_jit_checkpoint(self) -> None:
        try:
            self._manager.execute_jit_checkpoint()
        except FileNotFoundError as error:  # the ranks end the save together, and then race to delete one marker
            if not str(error.filename).endswith("checkpoint-is-incomplete.txt"):
                raise


@contextlib.contextmanager
def _meanwhile(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    vars(owner)[name] = method
    try:
        yield
    finally:
        del vars(owner)[name]
