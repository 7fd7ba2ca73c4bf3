"""The Python state that a loss function can reach. Code that advances it must not run twice for one microbatch."""

from __future__ import annotations

import io
import types
from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch import nn

from shardwise.base.arguments import leaves
from shardwise.comm.job.caller import is_users_module
from shardwise.models.pp.remote import Remote
from shardwise.models.walk import WIDTH, Table, Watch

Snapshot = dict[tuple[str, int], tuple[Any, Any]]  # by a name and the id of its holder: a value, and its stamp


class Reach(Watch):
    """`roots` are functions and modules. The search does not enter the modules in `skipped`, unless they are roots."""

    def __init__(self, roots: Sequence[Any], skipped: Container[nn.Module]) -> None:
        super().__init__(roots, by_name=True, may_open=lambda x, _: not (isinstance(x, nn.Module) and x in skipped))

    def now(self) -> Snapshot:
        """What belongs to one pass is left out, as in a list that hooks fill for the loss."""
        return {
            (self.path_in(table, key), id(table.holder)): (x, self._stamp_in_a_pass(x))
            for table, _ in self.tables
            for key, x in table.read().items()
            if not (isinstance(x, types.FunctionType | type | types.ModuleType) or _is_remote(x))
        }

    def _stamp_in_a_pass(self, value: Any) -> Any:
        if isinstance(value, list | dict) and len(value) <= WIDTH:
            return sum(not _is_remote(x) for x in (value.values() if isinstance(value, dict) else value))
        return self.stamp_of(value)

    def stamp_of(self, value: Any) -> Any:
        """An iterator does not tell, so it always counts as advanced."""
        return object() if isinstance(value, Iterator) and not isinstance(value, io.IOBase) else super().stamp_of(value)


class WideReach(Reach):
    """Also into a library's module, such as a metric, whose state is in attributes that the program never names."""

    def _tables_of(self, value: Any, path: str) -> Iterator[Table]:
        yield from super()._tables_of(value, path)
        if isinstance(value, nn.Module) and path and not is_users_module(type(value).__module__):
            yield Table(value, path)


def first_change(before: Snapshot, after: Snapshot) -> str | None:
    for place in after | before:
        (old, old_stamp), (value, stamp) = before.get(place, (None, None)), after.get(place, (None, None))
        is_same = value is old or (isinstance(value, int | float | str) and type(old) is type(value) and old == value)
        if not is_same or stamp != old_stamp:
            return place[0]
    return None


def _is_remote(value: Any) -> bool:
    """A detached one is kept for a log, and so is a loss itself. Every stage has to get those."""
    found = leaves(value[:WIDTH], Remote) if isinstance(value, tuple) else [value] * isinstance(value, Remote)
    return any(x.requires_grad and (x.ndim or x.is_from_hook) for x in found)
