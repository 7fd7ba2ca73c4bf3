"""An `Accelerator` that runs the single-device program on the ranks of a model's mesh.

Accelerate thinks of ranks that each run a program of their own, and gathers, scales and wraps accordingly. Under
Shardwise all ranks run one program on global tensors. So it is told that it runs in one process, and what is left for
us is to read each rank's rows, to make values plain where they are gathered, and to save shards.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import find_batch_size, recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from shardwise.base import containers
from shardwise.base.errors import ShardwiseValueError
from shardwise.checkpoint import loading, saving
from shardwise.checkpoint.coordinator import Coordinator
from shardwise.checkpoint.gathering import full_state_dict
from shardwise.checkpoint.huggingface import one_writer
from shardwise.checkpoint.state import objects, random_state
from shardwise.comm.job import environment
from shardwise.integrations import free_functions, schedules
from shardwise.integrations.classes import mixed_in
from shardwise.integrations.stock import SHARDS, has_shards
from shardwise.models.data.batches import BatchLayout, batch_layout, whole_batches
from shardwise.models.data.loader import DistributedLoader, seed_workers_alike, with_merged_batches
from shardwise.models.inputs import with_tensors
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import memory_id


@contextlib.contextmanager
def as_one_process(**more: Any) -> Iterator[None]:
    """Libraries also read Accelerate's process-wide state, as `TrainingArguments.world_size` does."""
    view = {"distributed_type": DistributedType.NO, "num_processes": 1, "wait_for_everyone": dist.barrier, **more}
    before = [{name: table[name] for name in view if name in table} for table in _states()]
    for table in _states():
        table.update(view)
    try:
        yield
    finally:
        for table, saved in zip(_states(), [*before, before[0]]):  # the second may have been made meanwhile
            table.pop("wait_for_everyone", None)
            table.update(saved)


def _states() -> list[dict[str, Any]]:
    """`AcceleratorState` is a copy of `PartialState`, and empty until an Accelerator is made."""
    return [table for table in (vars(PartialState()), AcceleratorState._shared_state) if table]


def join(layout: BatchLayout) -> None:
    """On CPUs Accelerate may not have noticed the other ranks, and then each would take itself for the first."""
    if layout.mesh.root.size() != dist.get_world_size():
        raise ShardwiseValueError(
            f"The model is on {layout.mesh.root}, and the job has {dist.get_world_size()} ranks. "
            "shardwise.adapt needs a mesh of all of them."
        )
    place = {"process_index": dist.get_rank(), "local_process_index": environment.local_rank(dist.get_rank())}
    for table in _states():
        table.update(place)


def _in_one_process(name: str) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with as_one_process():
            return getattr(super(OneProgram, self), name)(*args, **kwargs)

    return functools.update_wrapper(method, getattr(Accelerator, name))


class _Registered:
    """Stands for an object of `register_for_checkpointing`. If it holds shards, Accelerate's file only says so."""

    def __init__(self, held: Any) -> None:
        self.held, self.is_sharded = held, False

    def state_dict(self) -> Any:
        state = self.held.state_dict()
        self.is_sharded = has_shards(state)
        return SHARDS if self.is_sharded else state

    def load_state_dict(self, state: Any) -> None:
        self.is_sharded = isinstance(state, str) and state == SHARDS
        if not self.is_sharded:
            self.held.load_state_dict(state)


def _sharded(registered: list[_Registered], folder: Any) -> Iterator[tuple[Any, Path]]:
    return ((x.held, Path(folder, f"{SHARDS}_{index}")) for index, x in enumerate(registered) if x.is_sharded)


class _Resuming(Accelerator):
    """Loads states with shards and stock ones, whether or not its own models are distributed."""

    _models: list[nn.Module]
    _optimizers: list[Any]
    _custom_objects: list[Any]
    step: int

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            saved = Path(self.project_dir, "checkpoints").glob("checkpoint_*")
            input_dir = max(saved, key=lambda folder: int(folder.name.rpartition("_")[2]), default=None)
        folder = Path(input_dir or "").expanduser()
        if input_dir is None or not (folder / SHARDS).exists():
            return self._load_stock_state(input_dir, *args, **kwargs)
        strict = kwargs.get("strict", True)

        def load(hooks: list[Any], given: Any) -> None:
            for hook in hooks:  # one that loads a model itself pops it
                hook(state["models"], given)
            loading.load_some(state, folder / SHARDS, True, True, functools.partial(_may_skip, state, strict))

        with self._without_shards() as state, _in_place_of_hooks(self._load_model_state_pre_hook, load):
            super().load_state(os.fspath(folder), *args, **kwargs)
            for held, path in _sharded(self._custom_objects, folder):
                loading.load(held, path, random_state=False)
        self.step = state["step"]

    def _load_stock_state(self, *args: Any, **kwargs: Any) -> None:
        super().load_state(*args, **kwargs)

    @contextlib.contextmanager
    def _without_shards(self) -> Iterator[dict[str, Any]]:
        """Hides the models and optimizers from Accelerate, and yields them as a state."""
        models, optimizers, custom = self._models, self._optimizers, self._custom_objects
        self._models, self._optimizers, self._custom_objects = [], [], list(map(_Registered, custom))
        try:
            yield {"models": list(models), "optimizers": [each.optimizer for each in optimizers], "step": self.step}
        finally:
            self._models, self._optimizers, self._custom_objects = models, optimizers, custom


@contextlib.contextmanager
def _in_place_of_hooks(hooks: dict[int, Any], call: Callable[[list[Any], Any], None]) -> Iterator[None]:
    """Where Accelerate would run the user's hooks, `call` gets them and the folder."""
    given = dict(hooks)
    hooks.clear()
    hooks[-1] = lambda *arguments: call(list(given.values()), arguments[-1])
    try:
        yield
    finally:
        hooks.clear()
        hooks.update(given)


def _left_by_hooks(models: list[nn.Module], hooks: list[Any], folder: Any) -> list[nn.Module]:
    """A hook that saves a model itself takes its state dict out of `weights`."""
    if not hooks:
        return models
    weights, shown = [model.state_dict() for model in models], list(models)
    given = weights[:]
    before = [(_memories(each), _memories(_tensors_of(model))) for each, model in zip(given, models)]
    for hook in hooks:
        hook(shown, weights, folder)
    left = [next((index for index, x in enumerate(given) if x is each), None) for each in weights]
    if len(Coordinator(purpose="of Accelerate's hooks").distinct(left)) > 1:
        raise ShardwiseValueError(
            "A hook of save_state has popped from `weights` on only some ranks. Take its `if "
            "accelerator.is_main_process:` away: every rank calls save_pretrained, and only the first writes."
        )
    for index in left:
        now = index is not None and (_memories(given[index]), _memories(_tensors_of(models[index])))
        if index is None or now != before[index]:
            raise ShardwiseValueError(
                "A hook of save_state has changed a state dict in `weights` or replaced a model's tensors, and shards "
                "are saved from the model itself. Let the hook pop that entry, and save it with accelerator.save."
            )
    return [models[index] for index in left if index is not None]


def _tensors_of(model: nn.Module) -> dict[str, Any]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def _memories(state: dict[str, Any]) -> list[tuple[str, Any]]:
    """Equal for as long as no entry is replaced, not even by an assignment to its `.data`."""
    tensors = ((key, x) for key, x in state.items() if isinstance(x, DTensor) or type(x) in (Tensor, nn.Parameter))
    return [(key, memory_id(x) if isinstance(x, DTensor) else x.data_ptr()) for key, x in tensors]


def _may_skip(state: dict[str, Any], strict: bool, key: str) -> bool:
    """As in Accelerate: what has not been prepared is not loaded, and `strict` is about a model's own keys."""
    kind, index, *inner = *key.split("."), ""
    if kind not in ("models", "optimizers") or not index.isdigit():
        return False
    return int(index) >= len(state[kind]) or (kind == "models" and not strict and any(inner))


class Adapted(_Resuming):
    """The stock class, until it prepares a distributed model."""

    _told_processes = 1  # what the program has read from `num_processes`

    @property
    def num_processes(self) -> int:
        self._told_processes = super().num_processes
        return self._told_processes

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        if any(self._take_over(model) for model in args if isinstance(model, nn.Module)):
            return self.prepare(*args, **kwargs)
        prepared = super().prepare(*args, **kwargs)
        if isinstance(self, OneProgram) and self.step_scheduler_with_optimizer and not self.split_batches:
            pairs = zip(args, prepared if len(args) > 1 else [prepared])
            schedules.warn_if_too_long(list(pairs), self._told_processes, self.gradient_accumulation_steps)
        self._told_processes = 1  # a later scheduler may be sized from what is prepared now
        return prepared

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._take_over(model):
            return self.prepare_model(model, *args, **kwargs)
        return super().prepare_model(model, *args, **kwargs)

    def _take_over(self, model: nn.Module) -> bool:
        layout = None if isinstance(self, OneProgram) else batch_layout(model)
        if layout is None:
            return False
        if self._dataloaders or self._models or self._schedulers:
            raise ShardwiseValueError(
                "This Accelerator has prepared other objects without knowing the mesh. Pass the distributed model to "
                "prepare() first, or in the same call as them."
            )
        take_over(self, layout, OneProgram)
        self._keeps_whole_batches = True
        return True


def take_over(accelerator: Any, layout: BatchLayout, kind: type[OneProgram]) -> None:
    join(layout)
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
        raise ShardwiseValueError(f"The model is sharded already, so leave {accelerator.distributed_type.value} off.")
    accelerator.__class__ = mixed_in(kind, type(accelerator))
    accelerator.batch_layout = layout
    free_functions.follow(layout.mesh.root)
    accelerator.dataloader_config = copy.copy(accelerator.dataloader_config)
    accelerator._would_dispatch = accelerator.dataloader_config.dispatch_batches
    accelerator.dataloader_config.dispatch_batches = False  # no rank reads for the others


class _CountingLoader(DistributedLoader):
    """Notes the last batch's size, as Accelerate's dispatcher would. `gather_for_metrics` cuts its values to it."""

    def __init__(self, prepared: Any, layout: BatchLayout) -> None:
        super().__init__(prepared.base_dataloader, layout)
        vars(self)["_prepared"] = prepared

    def _for_the_model(self, batches: Iterator[Any]) -> Iterator[Any]:
        batch = None
        for batch in super()._for_the_model(batches):
            yield batch
        with contextlib.suppress(TypeError, ValueError, IndexError):  # it has no rows to count
            self._prepared.remainder = find_batch_size(batch)  # in time, since Accelerate reads one batch ahead


class OneProgram(_Resuming):
    batch_layout: BatchLayout
    _would_dispatch: bool | None  # the user's `dispatch_batches`, which by default is on for streams
    _keeps_whole_batches = False  # a Trainer holds them only while it runs
    _gets_whole_batches = False  # whether a loader's batch size counts the rows of all ranks

    num_processes, use_distributed, distributed_type, multi_device = 1, False, DistributedType.NO, False
    reduce, pad_across_processes = _in_one_process("reduce"), _in_one_process("pad_across_processes")
    gather_for_metrics, prepare = _in_one_process("gather_for_metrics"), _in_one_process("prepare")

    @property
    def device(self) -> torch.device:
        return self.batch_layout.mesh.device

    def wait_for_everyone(self) -> None:
        self.batch_layout.mesh.root.everyone.barrier("of Accelerate")

    @contextlib.contextmanager
    def main_process_first(self) -> Iterator[None]:
        with as_one_process(), super().main_process_first():
            yield

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        yield inputs  # the model splits them

    def check_trigger(self) -> bool:
        return any(self.batch_layout.mesh.root.everyone.exchange(b"set" * super().check_trigger(), "of a trigger"))

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, tensor)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """`evaluation_mode` leaves out the DDP wrapper, and nothing else."""
        is_distributed = batch_layout(model) is not None
        if is_distributed and self._keeps_whole_batches:
            whole_batches(model).__enter__()
        return super().prepare_model(model, False if is_distributed else device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        return super().prepare_optimizer(optimizer, device_placement=False)  # its state may be offloaded

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True  # so that it steps once, and not once for each rank
        return prepared

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        is_whole = self._gets_whole_batches or self.split_batches
        if not (is_whole or getattr(data_loader, "_is_accelerate_prepared", False)):
            data_loader = with_merged_batches(data_loader, self.batch_layout.parts)
        seed_workers_alike(data_loader)
        with as_one_process():
            return self._distributed(super().prepare_data_loader(data_loader, *args, **kwargs))

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return self._distributed(super().skip_first_batches(dataloader, num_batches))

    def _distributed(self, prepared: Any) -> Any:
        """Accelerate's own loader stays around ours, for its epochs, its seeds and its look-ahead."""
        inner = getattr(prepared, "base_dataloader", None)
        if inner is not None and not (isinstance(inner, DistributedLoader) or prepared.use_stateful_dataloader):
            is_stream, layout = isinstance(inner.dataset, IterableDataset), self.batch_layout
            counts = is_stream if self._would_dispatch is None else self._would_dispatch
            prepared.base_dataloader = _CountingLoader(prepared, layout) if counts else DistributedLoader(inner, layout)
        return prepared

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        if has_shards([x for x in objects.leaves(obj) if objects.is_stateful(x)]):
            raise ShardwiseValueError(
                "A pickled module or optimizer would hold one rank's shards. Save its state_dict()."
            )
        if not has_shards(obj):
            return super().save(obj, *args, **kwargs)
        tensors = containers.tensors_in(obj)
        whole: dict[int, Any] = dict(zip(map(id, tensors), full_state_dict(tensors)))
        if self.is_main_process:
            super().save(with_tensors(lambda x: whole.get(id(x), x), obj), *args, **kwargs)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock = functools.partial(super().save_model, model, *args, **kwargs)
        folder = args[0] if args else kwargs.get("save_directory")
        with as_one_process():
            one_writer.run(lambda _: stock(), model, coordinator=Coordinator(), folder=folder)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.wait_for_everyone()

        def choose(hooks: list[Any], folder: Any) -> None:
            state["models"] = _left_by_hooks(state["models"], hooks, folder)

        with self._without_shards() as state, _in_place_of_hooks(self._save_model_state_pre_hook, choose):
            folder = super().save_state(output_dir, *args, **kwargs)
            for held, path in _sharded(self._custom_objects, folder):
                saving.save(held, path)
        saving.save(state, Path(folder, SHARDS))
        return folder

    def _load_stock_state(self, *args: Any, **kwargs: Any) -> None:
        """Each rank looks for its step and its generators in a file of its own, and one process wrote the first's."""
        super()._load_stock_state(*args, **kwargs)
        mesh = self.batch_layout.mesh
        random_state.take_first_ranks(mesh.root.everyone, mesh.device)
        self.step = Coordinator(purpose="of Accelerate's step").exchange(self.step)[0]
