"""Making a unit of `fully_shard` compute the global program for a while, as one of `parallelize` does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from shardwise.fsdp.unit import Unit
from shardwise.fsdp.unsharded import end_unshard


@contextlib.contextmanager
def on_whole_batches(unit: Unit) -> Iterator[None]:
    """These blocks may overlap. The ranks feed their own batches again once the last one has ended."""
    try:
        _hold(unit, +1)
        yield
    finally:
        _hold(unit, -1)


def _hold(unit: Unit, change: int) -> None:
    unit.whole_batch_holds += change
    own_batches = unit.whole_batch_holds == 0
    if own_batches != unit.scheme.own_batches:
        end_unshard(unit)
        unit.set_own_batches(own_batches)
