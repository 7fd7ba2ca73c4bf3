"""The objects that a dataset and its transforms hold, and the accounts that it keeps in them."""

from __future__ import annotations

import ctypes
import itertools
import math
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shardwise.comm.job.caller import is_users_module
from shardwise.models.changes import put
from shardwise.models.walk import Table, Watch

_OPAQUE = (Iterator, ctypes.c_int, ctypes.c_long, ctypes.c_double)  # files, counts and shared values: may have changed
_SMALL = 1 << 13  # bytes of an array that is watched. Each row may be one.
# Their random draws are from the global generators, if they make any.
_KNOWN = {"torch", "torchvision", "numpy", "PIL", "pandas", "pyarrow", "datasets", "tokenizers", "transformers"}


class Slot(NamedTuple):
    table: Table
    key: Any

    def get(self) -> Any:
        return self.table.read().get(self.key)

    def set(self, value: Any) -> None:
        put(self.table.holder, self.key, value)


class Contents(Watch):
    """At one moment. A library's code may use any attribute of a dataset, so all of them count."""

    def __init__(self, dataset: Any) -> None:
        super().__init__([dataset], by_name=False, small=_SMALL)
        self._dataset = dataset
        self.is_opaque = any(isinstance(value, _OPAQUE) for value in self.objects)
        self.uses_a_library = any(map(_is_of_unknown_library, self.objects))

    def renewed(self) -> Contents:
        """As they are now. The search is slow, and finds the same objects if only numbers have changed."""
        is_same = all(not change.gone and all(map(is_number, change.new.values())) for change in self.changes())
        return self.read_again() if is_same else Contents(self._dataset)

    def _slots(self) -> Iterator[tuple[Slot, Any, Any]]:
        """Each with its value then and now. The items of a deque move along."""
        for table, before in self.tables:
            if not isinstance(table.holder, tuple | deque):
                yield from ((Slot(table, key), before[key], x) for key, x in table.read().items() if key in before)

    def counters(self) -> list[Slot]:
        """The numbers that have moved since, also as arrays of one element, and any `itertools.count`."""
        written = {id(x) for x, _ in self.written() if isinstance(x, np.ndarray | Tensor) and math.prod(x.shape) == 1}

        def counts(before: Any, now: Any) -> bool:
            has_moved = is_number(now) and type(now) is type(before) and bool(now != before)
            return has_moved or id(now) in written or type(now) is itertools.count

        return [slot for slot, before, now in self._slots() if counts(before, now)]

    def logs(self) -> list[list[Any]]:
        """The lists that have grown since."""
        return [value for value, length in self.stamps if isinstance(value, list) and list.__len__(value) > length]

    def numberings(self) -> list[tuple[dict[Any, Any], dict[Any, int]]]:
        """The dicts that have gained only integers since, each with those entries."""
        grown = [(x, len(x) - size) for x, size in self.stamps if type(x) in (dict, defaultdict) and len(x) > size]
        gains = [(x, dict(itertools.islice(reversed(x.items()), count))) for x, count in grown]
        return [(x, new) for x, new in gains if all(type(number) is int for number in new.values())]

    def take_back_accounts(self) -> None:
        """Of the numbers and the lists."""
        for slot, before, now in self._slots():
            if now is not before and is_number(before) and type(now) is type(before):
                slot.set(before)
        for value, length in self.stamps:
            if isinstance(value, list):
                del value[length:]


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.number)


def _is_of_unknown_library(value: Any) -> bool:
    """Such a module, function or object may keep a generator or other state out of sight, as OpenCV does."""
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    package = module.partition(".")[0] if isinstance(module, str) else "builtins"
    return not (package in (*_KNOWN, "shardwise") or package in sys.stdlib_module_names or is_users_module(module))
