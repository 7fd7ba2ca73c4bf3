"""The user's gradient hooks. Each runs only on the stage that has its tensor, so the others miss what it writes.

That does no harm to a log. But a hook that replaces a gradient must not reach Python state which a hook on another
stage has changed. Every rank has the hooks of all stages, so the writer's rank sees whose state has changed.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseNotImplementedError
from shardwise.models.pp.reach import Reach, Snapshot, first_change
from shardwise.tensor.core.leaf_hooks import UsersHook
from shardwise.tensor.inner import held_by

Report = tuple[set[Hashable], set[Hashable]]  # the hooks whose state has changed, and those that replaced a gradient


class _Watched(UsersHook):
    """Of `GradientHooks._run`, a key and the hook."""

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.args[1]], 0)


class GradientHooks:
    def __init__(self) -> None:
        self._states: dict[Hashable, tuple[Reach, Snapshot]] = {}
        self._changed: set[Hashable] = set()
        self._replacing: set[Hashable] = set()

    def watch_all(self, weights: Iterable[Tensor], names: dict[nn.Module, str]) -> None:
        """Before a forward."""
        tables = [(f"parameter {index}", torch_private.hooks_of(held_by(x))) for index, x in enumerate(weights)]
        tables += [(name, torch_private.call_hooks_of(module)[2:]) for module, name in names.items()]
        for owner, pair in tables:
            for kind, table in enumerate(pair):
                own = [(handle, x.args[1] if isinstance(x, _Watched) else x) for handle, x in (table or {}).items()]
                for position, (handle, hook) in enumerate(entry for entry in own if _users_in(entry[1])):
                    table[handle] = self.watched((owner, kind, position), hook)

    def watched(self, key: Hashable, hook: Callable[..., Any]) -> Callable[..., Any]:
        """`key` names it on all ranks."""
        reach = Reach(_users_in(hook), ())
        self._states[key] = reach, reach.now()
        return _Watched(self._run, key, hook, reach)

    def _run(self, key: Hashable, hook: Callable[..., Any], reach: Reach, *given: Any) -> Any:
        before, result = reach.now(), hook(*given)
        if result is not None and result is not given[-1]:
            self._replacing.add(key)
        if written := _changed(before, reach.now()):
            for other, (its_reach, first) in self._states.items():
                if other not in self._changed and written & _changed(first, its_reach.now()):
                    self._changed.add(other)
        return result

    def report(self) -> Report:
        """After a backward. It lets go of the hooks, which may hold activations."""
        self._states = {}
        found, self._changed, self._replacing = (self._changed, self._replacing), set(), set()
        return found


def check(reports: Sequence[Report]) -> None:
    """Of all ranks of `pp`."""
    for writer, (changed, _) in enumerate(reports):
        for reader, (_, replacing) in enumerate(reports):
            if reader != writer and changed & replacing:
                raise ShardwiseNotImplementedError(
                    f"A hook on rank {reader} of 'pp' replaces a gradient, and shares Python state that a hook on rank "
                    f"{writer} has changed. Each hook runs only on the stage that has its tensor, so .grad may now be "
                    "wrong. Give each hook its own state, change .grad after backward, or use a mesh without 'pp'."
                )


def _changed(before: Snapshot, after: Snapshot) -> set[int]:
    """The ids of the new values."""
    pairs = ((place, before.get(place, (None, None)), entry) for place, entry in after.items())
    return {id(new[0]) for place, old, new in pairs if first_change({place: old}, {place: new})}


def _users_in(hook: Any) -> list[Any]:
    """Our wrappers hold the user's functions in their closures."""
    if isinstance(hook, UsersHook):
        return _users_in(hook.func)
    if isinstance(hook, dict):
        return [found for each in hook.values() for found in _users_in(each)]
    function = hook.func if isinstance(hook, functools.partial) else hook
    if not str(getattr(function, "__module__", "")).startswith("shardwise."):
        return [hook] if callable(hook) else []
    cells = function.__closure__ or () if isinstance(function, types.FunctionType) else ()
    return [found for cell in cells for found in _users_in(cell.cell_contents)]
