"""What some of TRL's trainers need beyond `Trainer`."""

from __future__ import annotations

from typing import Any

from shardwise.base.errors import ShardwiseNotImplementedError, ShardwiseValueError
from shardwise.integrations import accelerate, trainer
from shardwise.models.data.batches import BatchLayout


class WithReference(trainer.Adapted):
    """DPO and KTO."""

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, *rest: Any, **options: Any) -> Any:
        """KTO pairs the rows within each batch here, before the trainer has an Accelerator."""
        if self._layout is not None:
            self._count_whole_batches(args, self._layout)
        return super()._prepare_dataset(dataset, processing_class, args, *rest, **options)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """Every rank has all the values, and writes its own cache: that of a dataset in memory is not shared."""
        if self._layout is None:
            return super()._precompute_ref_logps(*args, **kwargs)
        with accelerate.as_one_process(process_index=0):
            return super()._precompute_ref_logps(*args, **kwargs)


class Generating(trainer.Adapted):
    """GRPO and RLOO."""

    def _count_whole_batches(self, args: Any, layout: BatchLayout) -> None:
        if args.use_vllm:
            raise ShardwiseNotImplementedError("use_vllm=True cannot read a Shardwise model's weights. Leave it off.")
        super()._count_whole_batches(args, layout)
        # The configuration has counted every rank as a data-parallel one.
        rows, chosen = args.per_device_train_batch_size, getattr(args, "_chosen_generation_batch_size", None)
        args.steps_per_generation = chosen // rows if chosen else args.steps_per_generation
        args.generation_batch_size = rows * args.steps_per_generation
        if args.generation_batch_size % args.num_generations:
            raise ShardwiseValueError(
                f"The {rows} rows of all data-parallel ranks, times steps_per_generation={args.steps_per_generation}, "
                f"must be a multiple of num_generations={args.num_generations}."
            )

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        """Every rank scores every completion. A judge may answer differently each time, so the first rank's count."""
        rewards = super()._calculate_rewards(*args, **kwargs)
        if self._layout is not None:
            rewards = self.accelerator.gather(rewards).clone()
            self._layout.mesh.root.everyone.broadcast(rewards, 0)
        return rewards
