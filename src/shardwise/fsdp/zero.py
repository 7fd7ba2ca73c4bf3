"""ZeRO stages 1 and 2: the optimizer works on shards as ever, and each rank keeps whole weights between its steps."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from shardwise.base import torch_private
from shardwise.fsdp.unit import Unit
from shardwise.tensor.core import own_batches
from shardwise.tensor.inner import held_by


def keep_weights(units: Iterable[Unit], stage: int) -> None:
    """In stage 1 whole gradients accumulate too, until something reads them: see `deferred.py`."""
    _hear_of_steps()
    for unit in units:
        unit.reshard_after_forward = unit.reshard_after_backward = False
        unit.reduction.awaits_reading = stage == 1


@functools.cache
def _hear_of_steps() -> None:
    register_optimizer_step_post_hook(_release_stepped)


@torch_private.breaks_the_graph
def _release_stepped(optimizer: Any, *_: Any) -> None:
    """A unit would notice most steps by itself, but not a kernel's write to raw memory, and it would not prefetch."""
    keeping = [x for x in own_batches.owners if isinstance(x, Unit) and x.has_copy and not x.reshard_after_backward]
    if keeping:
        stepped = {id(held_by(parameter)) for group in optimizer.param_groups for parameter in group["params"]}
        for unit in keeping:
            if not stepped.isdisjoint(unit.shard_ids()):
                unit.release()
