"""Finding a dataset whose rows depend on what was read before, as with a counter. A rank cannot skip rows of it.

Many datasets change as they are read, and most do so harmlessly: they fill a cache, keep a file open or count for a
log. So a change only leads to a trial, in which some rows are read again and must come out the same. Each batch that
changes the dataset has one, since its rows may start to depend on the order at any time.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import itertools
import math
import re
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.base import memory
from shardwise.models.data import contents
from shardwise.models.data import rows as row_data

_OPAQUE = (Iterator, ctypes.c_int, ctypes.c_long, ctypes.c_double)  # files, counts and shared values: may have changed
_SMALL = 1024  # elements of an array that is watched
_FIRST_TRIALS = 4
_LONGEST_LOG = 2**24  # entries that a trial adds to one


class _Slot(NamedTuple):
    """An item of a dict or a list, or an attribute of anything else."""

    holder: Any
    key: Any

    def get(self) -> Any:
        """Not by a subclass's own `__getitem__`, which may be the dataset's."""
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key)
        if isinstance(self.holder, list):
            return list.__getitem__(self.holder, self.key) if self.key < list.__len__(self.holder) else None
        return getattr(self.holder, self.key, None)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


class State:
    """What a dataset holds at one moment. It keeps references, and copies nothing large."""

    def __init__(self, dataset: Any) -> None:
        found = contents.of(dataset)
        self._slots = [(slot, slot.get()) for value in found for slot in _slots(value)]
        self._marks = [(value, mark) for value in found if (mark := _mark(value)) is not None]
        self.is_opaque = any(isinstance(value, _OPAQUE) for value in found)
        self.uses_a_library = any(map(contents.is_of_unknown_library, found))

    def renewed(self, dataset: Any) -> State:
        """The state now. The search is slow, and finds the same objects unless there are new slots or values."""
        slots = [(slot, slot.get()) for slot, _ in self._slots]
        if any(now is not old and not _is_number(now) for (_, now), (_, old) in zip(slots, self._slots)):
            return State(dataset)
        marks = [(value, _mark(value)) for value, _ in self._marks]
        resized = [(x, old) for (x, now), (_, old) in zip(marks, self._marks) if type(old) is int and now != old]
        if any(old < contents.WIDTH or hasattr(x, "__dict__") for x, old in resized):
            return State(dataset)
        state = copy.copy(self)
        state._slots, state._marks = slots, marks
        return state

    def has_changed(self) -> bool:
        is_written = any(_mark(value) != mark for value, mark in self._marks)
        return is_written or any(slot.get() is not value for slot, value in self._slots)

    def counters(self) -> list[_Slot]:
        """The numbers that have moved since, also as arrays of one element, and any `itertools.count`."""
        arrays = [(x, mark) for x, mark in self._marks if type(mark) is bytes and math.prod(x.shape) == 1]
        written = {id(x) for x, mark in arrays if _mark(x) != mark}

        def counts(before: Any, now: Any) -> bool:
            has_moved = _is_number(now) and type(now) is type(before) and bool(now != before)
            return has_moved or id(now) in written or type(now) is itertools.count

        return [slot for slot, value in self._slots if counts(value, slot.get())]

    def logs(self) -> list[list[Any]]:
        """The lists that have grown since."""
        return [value for value, length in self._marks if isinstance(value, list) and list.__len__(value) > length]

    def numberings(self) -> list[tuple[dict[Any, Any], dict[Any, int]]]:
        """The dicts that have gained only integers since, each with those entries."""
        grown = [(x, len(x) - size) for x, size in self._marks if type(x) in (dict, defaultdict) and len(x) > size]
        gains = [(x, dict(itertools.islice(reversed(x.items()), count))) for x, count in grown]
        return [(x, new) for x, new in gains if all(type(number) is int for number in new.values())]

    def take_back_accounts(self) -> None:
        """Of the numbers and the lists."""
        for slot, value in self._slots:
            if _is_number(value) and slot.get() is not value and type(slot.get()) is type(value):
                slot.set(value)
        for value, length in self._marks:
            if isinstance(value, list):
                del value[length:]


def _slots(value: Any) -> Iterator[_Slot]:
    if isinstance(value, types.FunctionType):
        yield from (_Slot(value.__globals__, name) for name in value.__code__.co_names if name in value.__globals__)
        yield from (_Slot(cell, "cell_contents") for cell in value.__closure__ or () if cell != types.CellType())
    elif isinstance(value, dict | list):
        keys = dict.keys(value) if isinstance(value, dict) else range(list.__len__(value))
        yield from (_Slot(value, key) for key in itertools.islice(keys, contents.WIDTH))
    if not isinstance(value, type | types.ModuleType) and type(getattr(value, "__dict__", None)) is dict:
        yield from (_Slot(vars(value), name) for name in list(vars(value)))
        kinds = type(value).__mro__
        yield from (_Slot(kind, name) for kind in kinds for name, x in vars(kind).items() if type(x) in (int, float))


def _mark(value: Any) -> Any:
    """Something that a write to `value` changes, other than one to a slot."""
    if isinstance(value, dict | list | set | deque):
        return len(value)
    if type(value) is np.ndarray and value.size <= _SMALL:
        return value.tobytes()
    if type(value) is Tensor and value.is_cpu and value.numel() <= _SMALL:
        return memory.digest(value) if value.layout is torch.strided and not value.is_nested else None
    attributes = getattr(value, "__dict__", None)
    return len(attributes) if type(attributes) is dict else None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.number)


class Trials:
    """Of a dataset that one of `parts` ranks reads."""

    def __init__(self, dataset: Any, parts: int) -> None:
        self._dataset, self._lead, self._batches = dataset, 2 * parts, 0
        self._state: State | None = None
        self._counters: list[_Slot] | None = None  # None until a long trial has found them

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": None, "_counters": None}  # a worker has its own copy of the dataset

    def before_batch(self) -> None:
        """What changes between batches, as by `set_epoch`, is the same on all ranks, and calls for no trial."""
        self._batches += 1
        if self._state is None:
            self._state = State(self._dataset)
        elif self._state.has_changed():
            self._state = self._state.renewed(self._dataset)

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
        state, last = self._state.renewed(self._dataset), len(rows) - 1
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
            self._state = state.renewed(self._dataset)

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


def _place(slot: _Slot) -> tuple[int, Any]:
    return id(slot.holder), slot.key


def _ahead(counter: Any, lead: int) -> Any:
    if type(counter) is itertools.count:
        start = re.fullmatch(r"count\((\d+)\)", repr(counter))
        return itertools.count(int(start[1]) * lead + 1) if start else counter
    if isinstance(counter, np.ndarray | Tensor):
        return counter + counter * lead if counter.dtype not in (bool, torch.bool) else counter
    return counter * lead + 1 if _is_number(counter) else counter
