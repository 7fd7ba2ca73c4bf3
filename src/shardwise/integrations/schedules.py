"""Schedules that were sized for the stock Accelerator, which steps a scheduler once for each rank.

An adapted one steps it once. A scheduler does not say how it was sized, so its numbers can only give cause to warn.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader


def warn_if_too_long(pairs: list[tuple[Any, Any]], told_processes: int, accumulation: int) -> None:
    """`pairs` are the arguments and results of one `prepare`. No scheduler among them knew a prepared length."""
    units = {told_processes: f"the num_processes={told_processes} that was read before prepare(), and is 1 now"}
    for given, prepared in pairs:
        with contextlib.suppress(TypeError):  # a stream may have no length
            if isinstance(given, DataLoader) and (before := len(given)) > (after := len(prepared)):
                cause = f"the {before} batches of a loader that has {after} once it is prepared"
                units |= dict.fromkeys((before, before // accumulation, -(-before // accumulation)), cause)
    planned = (x for x, _ in pairs if isinstance(x, LRScheduler) and not isinstance(x, ReduceLROnPlateau))
    counts = [count for scheduler in planned for count in _counts(scheduler)]
    fits = [(count, unit) for count in counts for unit in units if count >= unit > 1 and count % unit == 0]
    if fits:
        count, unit = max(fits)
        warnings.warn(
            f"The scheduler's {count} steps seem to be counted from {units[unit]}. Under shardwise.adapt a scheduler "
            "steps once for each step of the optimizer, and not once for each rank, so this schedule would run too "
            "slowly. Prepare the model and the loader first, and then make the scheduler and prepare it.",
            stacklevel=5,
        )


def _counts(value: Any, depth: int = 6) -> Iterator[int]:
    """The whole numbers in a scheduler, in those that it chains, and in its functions of the step."""
    if type(value) is int:
        yield value
    for part in _parts(value) if depth else ():  # a closure may hold its own scheduler
        yield from _counts(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, LRScheduler):
        return [part for name, part in vars(value).items() if name not in ("last_epoch", "_step_count")]
    if isinstance(value, functools.partial):
        return [*value.args, *value.keywords.values()]
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # a variable of its closure has no value yet
            found = inspect.getclosurevars(value)
            return [*found.nonlocals.values(), *found.globals.values()]
    return list(value) if isinstance(value, list | tuple) else []
