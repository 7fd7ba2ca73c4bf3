"""What a call can read and change beside its operands: the containers that it was given, and its modules' attributes.

A block appends to a list of skip connections, fills a KV cache, leaves an auxiliary loss on itself, or draws from a
generator. A recomputation must find all that as the block did. Ranks of a pipeline that skip the block must see what it
changed. They have objects of their own in the same places, so each goes by its *path*.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.comm.job.caller import is_users_module
from shardwise.models.changes import CONTAINERS, Absent, Change, State, entries_of, global_streams, has_state, refill
from shardwise.models.walk import ATTRIBUTES, Walk

__all__ = ["Absent", "BufferChange", "Change", "Path", "State", "Surroundings", "entries_of", "follow", "refill"]

Path = tuple[Hashable, ...]

_CLOSED = ("logging", "threading", "weakref", "enum", "numpy")  # packages whose objects are not opened


class Surroundings(Walk):
    """The state before a call. It follows no code, since a global or a closure has no path.

    Args:
        modules: By their names within the one that is called.
        may_open: Whether to look into the object at a path. That of an argument starts with None.
    """

    def __init__(
        self, arguments: Any, modules: dict[str, nn.Module], may_open: Callable[[Any, Path], bool] = lambda *_: True
    ) -> None:
        super().__init__(lambda value, path: _is_data(value) and may_open(value, path))
        self.paths.update((id(module), (name,)) for name, module in modules.items())
        self._search([(arguments, (None,))])
        self._search([(module, (name,)) for name, module in modules.items()])
        self.opened = [(table.holder, entries) for table, entries in self.tables]
        self.tensors = [x for x in self.objects if isinstance(x, Tensor)]
        self.states = [*(global_streams() if modules else ()), *map(State.of, filter(has_state, self.objects))]

    def places(self) -> Iterator[tuple[Any, Any, Tensor]]:
        """Each tensor that can be replaced, with its container and its key there."""
        for container, entries in self.opened:
            if not isinstance(container, tuple):
                yield from ((container, key, item) for key, item in entries.items() if isinstance(item, Tensor))

    def new_states(self) -> list[State]:
        return [now for before in self.states if (now := State.of(before.owner)).value != before.value]


def _is_data(value: Any) -> bool:
    """Not another module, which has calls of its own, nor a library's callable, such as a kernel with its cache."""
    if isinstance(value, CONTAINERS):
        return True
    if isinstance(value, nn.Module | type | types.ModuleType) or has_state(value) or not hasattr(value, "__dict__"):
        return False
    module = str(type(value).__module__)
    return is_users_module(module) if callable(value) else module.partition(".")[0] not in _CLOSED


def follow(path: Path, arguments: Any, module: Any) -> Any:
    """This rank's object at `path`."""
    try:
        value = arguments if path[0] is None else module.get_submodule(path[0])
        for key in path[1:]:
            entries: Any = value if isinstance(value, CONTAINERS) and key is not ATTRIBUTES else vars(value)
            value = entries if key is ATTRIBUTES else entries[key]
    except (LookupError, AttributeError, TypeError):
        return Absent
    return value


class BufferChange(NamedTuple):
    """A module has assigned to a buffer."""

    container: nn.Module
    name: str
    value: Tensor | None
    is_transient: bool

    @staticmethod
    def of(module: nn.Module, name: str) -> BufferChange:
        is_transient = name in torch_private.transient_buffer_names(module)
        return BufferChange(module, name, torch_private.buffers_of(module)[name], is_transient)

    def apply(self) -> None:
        torch_private.buffers_of(self.container)[self.name] = self.value
        names = torch_private.transient_buffer_names(self.container)
        (names.add if self.is_transient else names.discard)(self.name)
