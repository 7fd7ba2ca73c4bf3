"""Making a unit of `fully_shard` compute the global program for a while, as one of `parallelize` does."""

from __future__ import annotations

from shardwise.fsdp.unit import Unit
from shardwise.fsdp.unsharded import end_unshard


def hold_whole_batches(unit: Unit, change: int) -> None:
    """Adds or ends a hold. The ranks feed their own batches again once the last one has ended.

    Not a generator's context: that would end when it is collected, and `whole_batches(m).__enter__()` is meant to last.
    """
    unit.whole_batch_holds += change
    own_batches = unit.whole_batch_holds == 0
    if own_batches != unit.scheme.own_batches:
        end_unshard(unit)
        unit.set_own_batches(own_batches)
