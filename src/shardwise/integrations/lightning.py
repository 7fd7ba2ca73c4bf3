"""A strategy for `lightning.Trainer`."""

from __future__ import annotations

import contextlib
import signal
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ParallelStrategy, StrategyRegistry
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.signal_connector import _HandlersCompose
from torch.utils.data import DataLoader

from shardwise.base.errors import ShardwiseValueError
from shardwise.checkpoint.preemption import should_stop
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.integrations.strategies import folders
from shardwise.integrations.strategies.common import OneProgram
from shardwise.integrations.strategies.stock import end_one_program, plain
from shardwise.models.data.batches import batch_layout, whole_batches
from shardwise.models.data.loader import with_merged_batches

_OPTIMIZERS = "optimizer_states"


class ShardwiseStrategy(OneProgram, ParallelStrategy):
    """Runs a LightningModule's single-device program on all ranks.

    Lay the model out in `configure_model` on `self.device_mesh`, or before it reaches the Trainer. A DataLoader's
    `batch_size` counts the rows of one data-parallel rank. Checkpoints are folders that open on any mesh.

    Args:
        mesh: A DeviceMesh, or its sizes by name, such as `{"dp": 2, "tp": 2}`. By default the model's own, or else
            `dp` over all ranks.
    """

    _script_launcher = _SubprocessScriptLauncher
    is_distributed = True  # or `sync_dist` would not reach `reduce`
    reduce = OneProgram.all_reduce

    def __init__(self, mesh: DeviceMesh | Mapping[str, int] | None = None) -> None:
        super().__init__(mesh)
        self._run = contextlib.ExitStack()
        self._unread: folders.UnreadOptimizers | None = None
        self._requeue: tuple[int, Any] | None = None  # a signal, and Lightning's handler for it

    def setup_environment(self) -> None:
        super().setup_environment()
        self._layout = batch_layout(self.lightning_module)
        self.lightning_module._device_mesh = self.device_mesh
        self.lightning_module.trainer._accelerator_connector.use_distributed_sampler = False
        warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")  # values are global

    def model_to_device(self) -> None:
        model = self.lightning_module
        layout = batch_layout(model)
        if layout is None:
            raise ShardwiseValueError(
                f"Nothing in this {type(model).__name__} is distributed. In its configure_model, call "
                "shardwise.parallelize(self.model, self.device_mesh), or fully_shard."
            )
        self._adopt(model, layout)
        self._run.enter_context(whole_batches(model))

    def teardown(self) -> None:
        """The model stays on its mesh, and the job goes on."""
        self._run.close()
        end_one_program(self)
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    # Batches and results

    def process_dataloader(self, dataloader: Any) -> Any:
        return self._rows_of_this_rank(dataloader)

    def _merged(self, loader: DataLoader[Any], count: int) -> DataLoader[Any]:
        recorder: Any = loader.batch_sampler
        if not isinstance(recorder, _IndexBatchSamplerWrapper):
            return with_merged_batches(loader, count)
        # For `predict`, Lightning has rebuilt the loader to record each batch's indices. Those are the merged ones.
        inner = DataLoader(loader.dataset, batch_sampler=recorder._batch_sampler)
        recorder._batch_sampler = with_merged_batches(inner, count).batch_sampler
        return loader

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return _with_plain_scalars(super().training_step(*args, **kwargs))

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return _with_plain_scalars(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return _with_plain_scalars(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return plain(super().predict_step(*args, **kwargs))

    # Checkpoints

    def on_train_start(self) -> None:
        """Under Slurm, Lightning saves and requeues inside a signal handler. We run that between two batches."""
        slurm, self._requeue = self.cluster_environment, None
        if isinstance(slurm, SLURMEnvironment) and slurm.auto_requeue:
            number = slurm.requeue_signal
            if isinstance(signal.getsignal(number), _HandlersCompose):
                self._requeue = number, signal.signal(number, signal.SIG_IGN)  # Lightning's teardown undoes this
                should_stop([number])

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._requeue is not None and should_stop([self._requeue[0]]):
            (number, handler), self._requeue = self._requeue, None
            handler(number, None)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self._write(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        self.barrier()

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """The optimizers do not exist yet, so their tensors are read later."""
        path, self._unread = self.broadcast(checkpoint_path), None
        if not self.reduce_boolean_decision(folders.is_ours(path), all=False):
            return super().load_checkpoint(path, weights_only)
        outline = self._read_outline(path, weights_only)
        self._unread = folders.UnreadOptimizers(outline, _OPTIMIZERS, path)
        now = {key: value for key, value in outline.items() if key != _OPTIMIZERS}
        return outline | folders.filled(now, path, self.lightning_module.state_dict())

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._unread is None:
            return super().load_optimizer_state_dict(checkpoint)
        self._unread.load_into(self.optimizers, checkpoint[_OPTIMIZERS])


def _with_plain_scalars(outputs: Any) -> Any:
    """Callbacks read them on the first rank alone."""
    return folders.mapped(lambda x, _: x if x.ndim else plain(x), outputs)


StrategyRegistry.register("shardwise", ShardwiseStrategy, description="Shardwise", override=True)
