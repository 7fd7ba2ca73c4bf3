"""What a function of the program reads and writes besides its arguments: globals, closures, attributes and items."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.models.changes import Change, State, global_streams, has_state
from shardwise.models.walk import Watch

_SMALL = 2**19  # bytes of a tensor or an array whose values are kept


class Variables(Watch):
    """Their values at one moment. Of objects, such as `arguments`, only the attributes that the code names count."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        super().__init__([function, *arguments], by_name=True, width=sys.maxsize, small=_SMALL)
        self._streams = global_streams()
        self._copies = {
            id(x): x.detach().clone() for x in self.objects if type(x) is Tensor and x.numel() * x.itemsize <= _SMALL
        }

    def have_gained_data(self) -> bool:
        """Whether tensors or floats have been stored since. Counts and shapes are no data."""
        for table, before in self.tables:
            if change := table.change_since(before):
                old = set(map(id, before.values()))
                if _is_data([x for x in change.new.values() if id(x) not in old]):
                    return True
        written = self.written()
        return any(
            _is_data([*x - old]) if isinstance(x, set) else isinstance(x, Tensor | np.ndarray) for x, old in written
        )

    def restore(self) -> None:
        """Those that it puts back are no longer watched: the function itself changes them."""
        written, watched = self.written(), []
        for table, before in self.tables:
            change = table.change_since(before)
            if change is None:
                watched.append((table, before))
                continue
            moved = {*change.new, *change.gone}
            old = {key: x for key, x in before.items() if key in moved}
            Change(table.holder, old, tuple(moved - old.keys())).apply()
            if isinstance(table.holder, dict | type):
                rest = table._replace(keys=[key for key in table.keys or before if key not in moved])
                watched.append((rest, rest.read()))
        for x, stamp in written:
            if has_state(x, _SMALL):
                State(x, stamp).apply()
            elif id(x) in self._copies:
                with torch.no_grad():
                    x[...] = self._copies[id(x)]
        for stream in self._streams:
            stream.apply()
        moved = {id(x) for x, _ in written}
        self.stamps = [entry for entry in self.stamps if id(entry[0]) not in moved]
        self.tables, self._copies = watched, {}


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | np.ndarray | np.floating | float)
