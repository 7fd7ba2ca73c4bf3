"""The tensors among a model's arguments: finding them in any container, and sharding them by rows."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from shardwise.base import memory
from shardwise.base.arguments import rebuild
from shardwise.base.text import show_type
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout import sharding as shardings
from shardwise.layout.mesh import Axes
from shardwise.parallel import write_back
from shardwise.parallel.activations import distributed, in_order_of, on_mesh
from shardwise.tensor.compile.nodes import one_node
from shardwise.tensor.core.meshes import layout_on
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import attributes_of, relayout, spec_of

Named = Sequence[tuple[str, Any]]
Change = Callable[[str, Tensor], Tensor]

# Names only ever save work. A cache that was sharded would be copied back at every token.
CACHES = ("cache", "caches", "past")
# These are asked last how many rows the batch has, since they often have one row for all, or none.
COMPANIONS = ("mask", "masks", "position", "positions", "label", "labels")

_ATOMS = (int, float, bool, str, type(None))


def has_word(name: str, words: Sequence[str]) -> bool:
    return any(word in words for word in name.split("_"))


def tensors_in(named: Named) -> list[tuple[str, Tensor]]:
    """Each with the nearest key or field name above it. Caches are left out."""
    found = []

    def note(name: str, x: Tensor) -> Tensor:
        found.append((name, x))
        return x

    Substitution(note).of(named)
    return found


def with_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """In copies of the containers, which may be a dataset's own. `containers.replace_tensors` works in place."""
    return Substitution(lambda _, x: change(x), skipped=()).of([("", value)])[0]


def _copy_attributes(original: Tensor, new: Tensor) -> None:
    if isinstance(new, DTensor) and (isinstance(original, DTensor) or type(original) is Tensor):
        attributes = attributes_of(original) if isinstance(original, DTensor) else vars(original)
        vars(new).update({name: value for name, value in attributes.items() if not name.startswith("_")})


class Substitution:
    """Changes the tensors in copies of their containers. What the model does to the copies can be carried back."""

    def __init__(self, change: Change, skipped: Sequence[str] = CACHES) -> None:
        self._change, self._skipped = change, skipped
        self._done: dict[int, Any] = {}  # also since attention tells self-attention by `query is key`
        self._tensors: list[tuple[Tensor, Tensor]] = []  # each with what takes its place
        self._containers: list[tuple[Any, Any, dict[Any, Any]]] = []

    def of(self, named: Named) -> list[Any]:
        return [self._changed(name, value) for name, value in named]

    def _changed(self, name: str, value: Any) -> Any:
        if type(value) in _ATOMS or has_word(name, self._skipped):
            return value
        if isinstance(value, Tensor):
            if id(value) not in self._done:
                new = self._done[id(value)] = self._change(name, value)
                self._tensors.append((value, new))
                if not is_dynamo_compiling() and new is not value:
                    _copy_attributes(value, new)
            return self._done[id(value)]
        if isinstance(value, tuple):
            items = self.of(list(zip(getattr(value, "_fields", [name] * len(value)), value)))
            return value if all(new is old for new, old in zip(items, value)) else rebuild(type(value), items)
        entries = _entries(value)
        if not entries:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value  # it may contain itself
            changed = {key: self._changed(key if isinstance(key, str) else name, x) for key, x in entries.items()}
            if any(changed[key] is not x for key, x in entries.items()):
                twin = self._done[id(value)] = _copy_with(value, changed)
                self._containers.append((value, twin, _entries(twin)))
        return self._done[id(value)]

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """With the copies. The caller sees what it does to a tensor or puts into a container, as on one device."""
        output = write_back.call_with_copies(self._tensors, function, args, kwargs)
        for original, twin, before in self._containers:
            now = _entries(twin)
            if list(now) != list(before) or any(before[key] is not x for key, x in now.items()):
                own = _entries(original)
                unchanged = {id(before[key]): own[key] for key in before if key in own}
                _refill(original, {key: unchanged.get(id(x), x) for key, x in now.items()})
        return output


def _entries(value: Any) -> dict[Any, Any]:
    """A mapping that is no dict is opened by its attributes, since its copy would share the dict behind it."""
    if isinstance(value, list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, nn.Module):
        return {}
    is_record = dataclasses.is_dataclass(type(value))
    if hasattr(value, "__dict__") and (is_record or isinstance(value, (Mapping, types.SimpleNamespace))):
        return dict(vars(value))
    if is_record:
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, Mapping) else {}


def _copy_with(value: Any, entries: dict[Any, Any]) -> Any:
    if type(value) is list:
        return list(entries.values())
    if type(value) is dict or (
        isinstance(value, Mapping) and not (isinstance(value, dict) or hasattr(value, "__dict__"))
    ):
        return entries
    is_builtin = isinstance(value, (list, dict, types.SimpleNamespace))
    twin = copy.copy(value) if is_builtin else object.__new__(type(value))
    _refill(twin, entries)
    return twin


def _refill(value: Any, entries: dict[Any, Any]) -> None:
    if isinstance(value, list):
        value[:] = entries.values()
    elif isinstance(value, dict) or (isinstance(value, Mapping) and not hasattr(value, "__dict__")):
        kept = [key for key in value if key in entries]
        is_in_order = kept == list(entries)[: len(kept)]
        for key in [key for key in value if key not in entries or not is_in_order]:
            del value[key]  # type: ignore[attr-defined]
        for key, x in entries.items():
            value[key] = x  # type: ignore[index]
    else:
        for key in getattr(value, "__dict__", {}).keys() - entries.keys():
            object.__delattr__(value, key)
        for key, x in entries.items():
            object.__setattr__(value, key, x)  # a dataclass may be frozen


def digest(plain: Sequence[Tensor]) -> bytes:
    """By which ranks compare the plain tensors of a call. Their order does not count."""

    def of(x: Tensor) -> bytes:
        has_values = x.layout is torch.strided and not (x.is_meta or x.is_nested)
        return show_type(x).encode() + (memory.digest(x) if has_values else b"")

    return b"".join(sorted(map(of, plain)))


def leading(tensors: Sequence[tuple[str, Tensor]]) -> Tensor | None:
    """The tensor that says how many rows the batch has."""
    candidates = [(name, x) for name, x in tensors if x.ndim]
    main = [x for name, x in candidates if not has_word(name, COMPANIONS)]
    return main[0] if main else candidates[0][1] if candidates else None


@one_node
def shard_rows(x: Tensor, lead: Tensor, mesh: DeviceMesh, dim: int, axes: Axes) -> Tensor:
    """`x` sharded over `axes` as `lead` is, or else evenly. A DTensor that they shard already stays as it is."""
    if is_split(x, mesh, axes) or x.layout is not lead.layout:
        return x
    whole = x if isinstance(x, DTensor) else distributed(x.to(mesh.device), mesh)
    layout, dim_of_x = layout_on(spec_of(whole), mesh), min(dim, x.ndim - 1)
    if layout is None or layout.shardings[dim_of_x]:
        return x
    sharding = shardings.chunked(x.shape[dim_of_x], mesh.grid, axes)
    if isinstance(lead, DTensor) and (theirs := layout_on(spec_of(lead), mesh)):
        given = theirs.shardings[min(dim, lead.ndim - 1)]
        sharding = given if tuple(sorted(shardings.axes_of(given))) == axes else sharding
    layout = layout._replace(
        partial=tuple(entry for entry in layout.partial if entry[0] not in axes),
        reduced=tuple(axis for axis in layout.reduced if axis not in axes),
    )
    # A copy, since a write to a slice would reach only this rank's rows of the caller's tensor.
    return in_order_of(whole, relayout(on_mesh(whole, mesh), layout.with_sharding(dim_of_x, sharding)).clone())


def is_split(x: Tensor, mesh: DeviceMesh, axes: Axes) -> bool:
    if not isinstance(x, DTensor):
        return False
    layout = layout_on(spec_of(x), mesh)
    return layout is None or not set(axes).isdisjoint(layout.sharded_axes)
