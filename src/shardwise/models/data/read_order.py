"""Finding a dataset whose rows depend on what was read before, as with a counter. A rank cannot skip rows of it.

Many datasets change as they are read, and most do so harmlessly: they fill a cache, keep a file open or count for a
log. So a change only leads to a trial, in which some rows are read again and must come out the same. Each batch that
changes the dataset has one, since its rows may start to depend on the order at any time.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.models.data import rows as row_data
from shardwise.models.data.contents import Contents, Slot, is_number

_FIRST_TRIALS = 4
_LONGEST_LOG = 2**24  # entries that a trial adds to one


class Trials:
    """Of a dataset that one of `parts` ranks reads."""

    def __init__(self, dataset: Any, parts: int) -> None:
        self._dataset, self._lead, self._batches = dataset, 2 * parts, 0
        self._state: Contents | None = None
        self._counters: list[Slot] | None = None  # None until a long trial has found them

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": None, "_counters": None}  # a worker has its own copy of the dataset

    def before_batch(self) -> None:
        """What changes between batches, as by `set_epoch`, is the same on all ranks, and calls for no trial."""
        self._batches += 1
        if self._state is None:
            self._state = Contents(self._dataset)
        elif self._state.has_changed():
            self._state = self._state.renewed()

    def is_suspect(self) -> bool:
        """Whether this batch may have changed the dataset."""
        state = self._state
        return state is not None and (
            state.is_opaque or (state.uses_a_library and self._is_long) or state.has_changed()
        )

    @property
    def _is_long(self) -> bool:
        """The first batches have long trials, and later ones at doubling intervals. The others read only one row."""
        return self._batches <= _FIRST_TRIALS or self._batches.bit_count() == 1

    def depends_on_order(self, read: Callable[[int], Any], rows: list[Any]) -> bool:
        """`rows` have just been read, and `read` reads one again by its position."""
        assert self._state is not None
        if not (rows and self.is_suspect()):
            return False
        state, last = self._state.renewed(), len(rows) - 1
        wanted = {position: row_data.digest(rows[position]) for position in (0, last)}

        def differs(position: int) -> bool:
            return row_data.digest(read(position)) != wanted[position]

        try:
            if self._counters is not None and not self._is_long:
                if self._differs_ahead(differs, last, []):
                    return True
                if set(map(_place, state.counters())) <= set(map(_place, self._counters)):
                    return False
            if any(_numbers_by_arrival(*each, lambda: differs(0)) for each in self._state.numberings()):
                return True
            if any(map(differs, wanted)):  # that ends with the last row, so a cursor is back where it was
                return True
            self._counters, logs = state.counters(), state.logs()
            return bool(self._counters or logs) and self._differs_ahead(differs, last, logs)
        finally:  # the dataset's own accounts do not show the trial
            state.take_back_accounts()
            self._state = state.renewed()

    def _differs_ahead(self, differs: Callable[[int], bool], position: int, logs: list[list[Any]]) -> bool:
        """One process would have counted `parts` times as far, and twice that before the next long trial."""
        with contextlib.ExitStack() as stack:
            for slot in self._counters or ():
                stack.callback(slot.set, slot.get())
                slot.set(_ahead(slot.get(), self._lead))
            for log in logs:
                stack.callback(log.__delitem__, slice(len(log), None))
                log.extend(log[-1:] * min(len(log) * self._lead, _LONGEST_LOG))
            with contextlib.suppress(LookupError):  # it was a position in a ring
                return differs(position)
        return differs(position)


def _numbers_by_arrival(table: dict[Any, Any], new: dict[Any, int], differs: Callable[[], bool]) -> bool:
    """A vocabulary that grows looks like a cache. But had another word come first, the new ones had other numbers."""
    for key in new:
        del table[key]
    size, table[object()] = len(table), len(table)
    try:
        return differs() and any(table.get(key, number) != number for key, number in new.items())
    except Exception:  # it is no such table
        return False
    finally:
        while len(table) > size:
            table.popitem()
        table.update(new)


def _place(slot: Slot) -> tuple[int, Any]:
    return id(slot.table.holder), slot.key


def _ahead(counter: Any, lead: int) -> Any:
    if type(counter) is itertools.count:
        start = re.fullmatch(r"count\((\d+)\)", repr(counter))
        return itertools.count(int(start[1]) * lead + 1) if start else counter
    if isinstance(counter, np.ndarray | Tensor):
        return counter + counter * lead if counter.dtype not in (bool, torch.bool) else counter
    return counter * lead + 1 if is_number(counter) else counter
