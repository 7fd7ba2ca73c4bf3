"""TRL's trainers that generate what they train on: GRPO and RLOO. The others need nothing beyond `Trainer`."""

from __future__ import annotations

from typing import Any

from shardwise.base.errors import ShardwiseNotImplementedError, ShardwiseValueError
from shardwise.integrations import trainer
from shardwise.models.batches import BatchLayout


class Adapted(trainer.Adapted):
    def _arguments_for_one_process(self, given: Any, layout: BatchLayout) -> Any:
        if given.use_vllm:
            raise ShardwiseNotImplementedError("use_vllm=True cannot read a Shardwise model's weights. Leave it off.")
        args = super()._arguments_for_one_process(given, layout)
        # The configuration has counted every rank as a data-parallel one.
        args.generation_batch_size = args.per_device_train_batch_size * args.steps_per_generation
        if args.generation_batch_size % args.num_generations:
            raise ShardwiseValueError(
                f"The {args.per_device_train_batch_size} rows of all data-parallel ranks, times steps_per_generation="
                f"{args.steps_per_generation}, must be a multiple of num_generations={args.num_generations}."
            )
        return args

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        """Every rank scores every completion. A judge may answer differently each time, so the first rank's count."""
        rewards = super()._calculate_rewards(*args, **kwargs)
        if self._layout is not None:
            rewards = self.accelerator.gather(rewards).clone()
            self._layout.mesh.root.everyone.broadcast(rewards, 0)
        return rewards
