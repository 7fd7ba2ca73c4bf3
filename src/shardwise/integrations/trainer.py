"""A `transformers.Trainer` that runs the single-device program on the ranks of its model's mesh.

It gets the arguments that one process would need for the same batches, and an Accelerator that says it is one process.
Its own code for losses, accumulation and metrics then runs on global tensors, and so does that of any subclass.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from torch import nn
from transformers import Trainer, TrainingArguments

from shardwise.base.errors import ShardwiseValueError
from shardwise.base.text import listed
from shardwise.checkpoint import loading
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.huggingface import weights
from shardwise.checkpoint.state import random_state
from shardwise.integrations import accelerate
from shardwise.models.data.batches import BatchLayout, batch_layout, whole_batches

_BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size")
_SET_BY_MESH = ("_data_ranks", "_n_gpu", "_setup_devices", "distributed_state", "log_on_each_node", "save_on_each_node")


class _WholeBatch(int):
    """A batch size that counts the rows of `ranks`. `dataclasses.replace` carries over nothing but the fields."""

    ranks: int

    def __reduce__(self) -> Any:
        return int, (int(self),)  # what is saved opens without Shardwise

    def __deepcopy__(self, memo: Any) -> _WholeBatch:
        return self


for _dumper in (yaml.SafeDumper, yaml.Dumper):  # for `args.to_dict()`
    _dumper.add_representer(_WholeBatch, _dumper.represent_int)


def _whole_batch(args: Any, name: str, ranks: int) -> int:
    """The size in `args` is that of one rank, unless an adapted trainer has marked it, or all of `args`."""
    rows = getattr(args, name)
    whole = _WholeBatch(rows * ranks // getattr(rows, "ranks", getattr(args, "_data_ranks", 1)))
    whole.ranks = ranks
    return whole


class _TrainersAccelerator(accelerate.OneProgram):
    _gets_whole_batches = True
    process_index = 0  # by which subclasses pick their rows from gathered ones; `is_main_process` still tells the ranks


def _as_one_program(name: str) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._one_program(self.model):
            return getattr(super(Adapted, self), name)(*args, **kwargs)

    return functools.update_wrapper(method, getattr(Trainer, name))


class Adapted(Trainer):
    _layout: BatchLayout | None = None
    _copies: tuple[_Copy, ...] = ()
    _own_args: Any
    gather_function: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        model = next((x for x in (kwargs.get("model"), *args, *kwargs.values()) if isinstance(x, nn.Module)), None)
        self._layout = None if model is None else batch_layout(model)
        if self._layout is None:
            super().__init__(*args, **kwargs)
            return
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, TrainingArguments))
        copies = {id(x): _Copy(x, self._layout.parts) for x in given}

        def own(value: Any) -> Any:
            return copies[id(value)].args if id(value) in copies else value

        with self._one_program(model), contextlib.ExitStack() as self._until_made:
            super().__init__(*map(own, args), **{name: own(value) for name, value in kwargs.items()})
        self._copies = tuple(copies.values())
        mesh = self._layout.mesh
        random_state.take_first_ranks(mesh.root.everyone, mesh.device)  # a subclass may have seeded each rank apart

    @property
    def args(self) -> Any:
        """A stock trainer holds the caller's object, and so sees later changes to it."""
        for each in self._copies:
            each.catch_up()
        return self._own_args

    @args.setter
    def args(self, value: Any) -> None:
        """A subclass may assign its arguments again after `super().__init__`."""
        if self._layout is not None and "accelerator" in vars(self) and value is not self._own_args:
            self._copies = (_Copy(value, self._layout.parts),)
            value = self._copies[0].args
            self._count_whole_batches(value, self._layout)
            with accelerate.as_one_process():
                _keep_one_process(value)
        self._own_args = value

    def create_accelerator_and_postprocess(self) -> None:
        """This is where a trainer has its final arguments, and has not yet used them."""
        if self._layout is None:
            return super().create_accelerator_and_postprocess()
        self._until_made.enter_context(accelerate.as_one_process())  # making arguments resets Accelerate's state
        self._count_whole_batches(self.args, self._layout)
        super().create_accelerator_and_postprocess()
        accelerate.take_over(self.accelerator, self._layout, _TrainersAccelerator)
        _keep_one_process(self.args)
        options = getattr(self.gather_function, "keywords", {})
        self.gather_function = functools.partial(self.accelerator.gather_for_metrics, **options)

    def _count_whole_batches(self, args: Any, layout: BatchLayout) -> None:
        """Makes `args` those of one process with the same batches."""
        if args.fsdp or args.deepspeed or args.parallelism_config or args.auto_find_batch_size:
            raise ShardwiseValueError(
                "The model's mesh says how the work is split, so leave fsdp, deepspeed, parallelism_config and "
                "auto_find_batch_size out of the arguments."
            )
        for name in _BATCH_SIZES:
            setattr(args, name, _whole_batch(args, name, layout.parts))
        args._data_ranks = layout.parts
        args._n_gpu, args._setup_devices = min(args.n_gpu, 1), layout.mesh.device
        args.log_on_each_node = args.save_on_each_node = False

    @contextlib.contextmanager
    def _one_program(self, model: Any) -> Iterator[None]:
        if self._layout is None:
            yield
            return
        accelerate.join(self._layout)
        with accelerate.as_one_process(), whole_batches(model):
            yield
        # What the first rank wrote is there when any rank returns.
        self._layout.mesh.root.everyone.barrier("after a trainer's save")

    train, evaluate, predict = _as_one_program("train"), _as_one_program("evaluate"), _as_one_program("predict")
    save_model = _as_one_program("save_model")

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        if batch_layout(model) is not None:
            raise ShardwiseValueError("The trainer must know the mesh from the start. Pass model=, not model_init=.")
        return model

    def is_local_process_zero(self) -> bool:
        """Progress bars and printed logs go by this, and one rank's are enough."""
        return super().is_local_process_zero() if self._layout is None else self.is_world_process_zero()

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        if batch_layout(model) is None:
            super()._move_model_to_device(model, device)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Users also ask for a loader outside `train`, and a sampler may go by the number of processes."""
        with contextlib.nullcontext() if self._layout is None else accelerate.as_one_process():
            return super()._get_dataloader(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any, **options: Any) -> Any:
        """This sees the loader for training, whichever subclass made it."""
        if self._layout is not None and self._layout.parts > 1:
            rows = getattr(getattr(dataloader, "batch_sampler", None), "batch_size", None)
            if rows is not None and rows * self._layout.parts == self._train_batch_size:
                warnings.warn(
                    f"get_train_dataloader makes batches of {rows} rows, which is one rank's share. Under "
                    f"shardwise.adapt they are the batches of all ranks together, so a step trains on {rows} rows and "
                    f"not on {self._train_batch_size}. Take the size from self.args.train_batch_size.",
                    stacklevel=1,
                )
        return super().set_initial_training_values(args, dataloader, *rest, **options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        """`training_args.bin` has the batch sizes that the user gave, so that a run from it is the same run."""
        own = self.args
        self._own_args = copy.copy(own)
        try:
            for name in _BATCH_SIZES:
                setattr(self._own_args, name, _whole_batch(own, name, 1))
            self._own_args._data_ranks = 1
            super()._save(*args, **kwargs)
        finally:
            self._own_args = own

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        if self._layout is not None:
            self.accelerator.wait_for_everyone()

    def _save_rng_state(self, output_dir: str) -> None:
        """The ranks draw alike, so one file serves any mesh."""
        if self._layout is None or self.is_world_process_zero():
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self._load_own_shards(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        if not self._load_own_shards(self.state.best_model_checkpoint):
            super()._load_best_model()
        if self._layout is not None:
            self.accelerator.wait_for_everyone()  # the first rank goes on to delete checkpoints

    def _load_own_shards(self, folder: str) -> bool:
        """The stock way reads the whole model on every rank. Adapters are small enough for it."""
        if self._layout is None or weights.weights_at(Path(folder)) is None:
            return False
        result = loading.load(self.model, Path(folder), strict=False, random_state=False)
        unsaved = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        if unfit := [key for key in (*result.mismatched_keys, *result.missing_keys) if key not in unsaved]:
            raise CheckpointError(f"{folder} lacks {listed(unfit)}, or has them in other shapes than the model does.")
        return True


def _keep_one_process(args: Any) -> None:
    """The batch sizes stay those of one process outside `train`, so `world_size` must too. Taking turns is by rank."""
    args.main_process_first = copy.copy(args).main_process_first
    args.distributed_state = copy.copy(args.distributed_state)


class _Copy:
    """A trainer's own arguments. It changes them, and the caller may use the original again."""

    def __init__(self, original: TrainingArguments, ranks: int) -> None:
        self.args: Any = copy.copy(original)
        self._original, self._seen, self._ranks = original, dict(vars(original)), ranks

    def catch_up(self) -> None:
        """Takes over what has been assigned to the original since the last time."""
        now = vars(self._original)
        if len(now) == len(self._seen) and all(map(operator.is_, now.values(), self._seen.values())):
            return
        for name, value in now.items():
            if name not in _SET_BY_MESH and not (name in self._seen and self._seen[name] is value):
                setattr(
                    self.args, name, _whole_batch(self._original, name, self._ranks) if name in _BATCH_SIZES else value
                )
        self._seen = dict(now)
