"""Pairing a state with a saved tree. Nothing changes here: the result is what to read, and what to do after that."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.base import formats, torch_private
from shardwise.base.arguments import map_leaves
from shardwise.base.errors import ShardwiseTypeError
from shardwise.base.text import show_type
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format import classes, values
from shardwise.checkpoint.format.manifest import Stored
from shardwise.checkpoint.format.values import Elsewhere, Path, Reference, label
from shardwise.checkpoint.state import objects, optimizers
from shardwise.checkpoint.state.snapshot import ATTRIBUTE, FORMAT, check_plain_data, scales_in, taken_apart


class Matcher:
    """`casts` lets a floating-point tensor take values of another floating-point dtype."""

    def __init__(self, state: Any, stored: Mapping[str, Stored], ranks: int, casts: bool) -> None:
        self._stored, self._ranks, self._casts = stored, ranks, casts
        self._parameter_names = objects.parameter_names(state)
        self.fills: dict[int, tuple[Tensor, str]] = {}  # by id: the user's tensors, each with the name to read
        self.made: list[tuple[Tensor, str]] = []  # new tensors
        self.ties: list[tuple[Tensor, str, str]] = []  # one tensor here, and two in the checkpoint
        self.steps: list[Callable[[], object]] = []  # to run once all tensors are filled
        self.modules: list[tuple[nn.Module, Path]] = []
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.mismatched: dict[str, str] = {}
        self._built: dict[str, Tensor] = {}  # by stored name, so that tied tensors stay tied
        self._refilled: dict[int, Any] = {}  # by the id of a dict or list: what was saved in its first place
        self._updated: dict[int, tuple[Any, Any, Any]] = {}  # likewise, of one with tensors: it, that, its new items
        self._unfilled: list[tuple[Tensor, str]] = []

    def match(self, state: Any, saved: Any) -> None:
        if objects.is_stateful(state):
            self._value(state, saved, ())
        elif isinstance(state, MutableMapping):
            self._container(state, saved, (), True)
        else:
            raise ShardwiseTypeError(
                f"load fills a dict, or an object with a state dict. Got a {type(state).__name__}."
            )
        self.missing += [key for tensor, key in self._unfilled if id(tensor) not in self.fills]  # else it is tied

    def _value(self, current: Any, saved: Any, path: Path, fixed: bool = True) -> Any:
        """The value that replaces `current`. Unless `fixed`, the saved tree decides which keys there are."""
        values.check_depth(path)
        saved = saved.value if isinstance(saved, Elsewhere) else saved
        if formats.is_wrapper(current):
            self._wrapper(current, saved, path)
        elif isinstance(current, Tensor):
            is_placeholder = not fixed and (current.numel() == 0 or not isinstance(saved, Reference))
            if is_placeholder and not self._fits(current, saved):
                return self._build(saved, path)
            self._fill(current, saved, path)
        elif isinstance(current, nn.Module):
            self._module(objects.unwrapped(current), saved, path)
        elif isinstance(current, torch.optim.Optimizer):
            self._optimizer(current, saved, path)
        elif objects.is_stateful(current):
            self._object(current, saved, path)
        elif next(objects.leaves(current), None) is not None:
            return self._container(current, saved, path, fixed)
        else:
            return self._plain_value(current, saved, path, fixed)
        return current

    def _wrapper(self, wrapper: Tensor, saved: Any, path: Path) -> None:
        """Its parts are filled, so they must mean what they did."""
        parts = taken_apart(wrapper)
        if isinstance(parts, Tensor):
            self._fill(parts, saved, path)
        elif isinstance(saved, dict) and saved.get(FORMAT) == parts[FORMAT]:
            self._items(parts, saved, path, True)
        else:
            self.mismatch(path, f"is {parts[FORMAT]}, and was saved as {self._show(saved)}")
        self.steps.append(functools.partial(formats.follow_device, wrapper))

    def _plain_value(self, current: Any, saved: Any, path: Path, fixed: bool) -> Any:
        """The program may hold a dict or a list under another name too, so those are refilled."""
        before = len(self.mismatched)
        built = self._build(saved, path, like=current)
        if len(self.mismatched) > before:
            return current
        if fixed and (refill := _way_to_refill(current, built)):
            first = self._refilled.setdefault(id(current), saved)
            if first is not saved and not _are_alike(first, saved):  # `dict.fromkeys(names, [])` has one list for all
                return built
            self.steps += [current.clear, functools.partial(refill, built)]
            if type(built) in (dict, list) or classes.describe(built) == classes.describe(current):
                return current
        return built

    def _container(self, current: Any, saved: Any, path: Path, fixed: bool) -> Any:
        is_mapping = isinstance(current, Mapping)
        if not isinstance(saved, dict if is_mapping else list | tuple):
            self.mismatch(path, f"is a {type(current).__name__}, and was saved as {self._show(saved)}")
            return current
        if not self._has_same_fields(current, saved, path):
            return current
        have = current if is_mapping else dict(enumerate(current))
        found = saved if isinstance(saved, dict) else dict(enumerate(saved))
        items = self._items(have, found, path, fixed)
        if not fixed or not isinstance(current, MutableMapping | list):
            return self._assemble(saved, items if is_mapping else list(items.values()), path, current)
        _, first, taken = self._updated.setdefault(id(current), (current, found, items))
        if any(x is not taken[key] and not _are_alike(first.get(key), found.get(key)) for key, x in items.items()):
            current = copy.copy(current)  # it stands in another place too, and takes other values there
        for key, item in items.items():
            if item is not have[key]:
                self.steps.append(functools.partial(current.__setitem__, key, item))
        return current

    def _items(self, have: Mapping[Any, Any], saved: dict[Any, Any], path: Path, fixed: bool) -> dict[Any, Any]:
        items = {}
        for key, current in have.items():
            if key in saved:
                items[key] = self._value(current, saved[key], (*path, key), fixed)
            elif isinstance(current, Tensor):
                self._unfilled.append((items.setdefault(key, current), label((*path, key))))
            elif fixed or next(objects.leaves(current), None) is not None:
                items[key] = current
                self.missing.append(label((*path, key)))
        for key, item in saved.items():
            if key in have:
                continue
            if fixed:
                self.unexpected.append(label((*path, key)))
            elif not isinstance(item, Elsewhere):
                items[key] = self._build(item, (*path, key), like=_item_like(have, key))
        return items

    def _module(self, module: nn.Module, saved: Any, path: Path) -> None:
        if not isinstance(saved, dict):
            return self.mismatch(path, f"is a module, and was saved as {self._show(saved)}")
        own = objects.own_state_dict(module)
        have = {objects.portable_name(key): item for key, item in own.items()}
        # Attributes are no part of a state dict, so either side may lack them.
        have |= {key: tensor for key, tensor in scales_in(have).items() if key in saved}
        saved = {key: item for key, item in saved.items() if key in have or ATTRIBUTE not in str(key)}
        items = self._items(have, saved, path, True)
        self.modules.append((module, path))
        if _needs_load_state_dict(module, own):
            own.update({key: items[objects.portable_name(key)] for key in own})
            self.steps.append(lambda: module.load_state_dict(own))

    def _optimizer(self, optimizer: torch.optim.Optimizer, saved: Any, path: Path) -> None:
        parameters = optimizers.parameters_of(optimizer)
        numbers = optimizers.saved_numbers(optimizer, [self._parameter_names.get(id(p)) for p in parameters], saved)
        if isinstance(numbers, str):
            return self.mismatch(path, numbers)
        settings, states = {key: item for key, item in saved.items() if key != "state"}, saved["state"]
        loaded = self._build(settings, path, like={"param_groups": optimizer.param_groups})
        # Entries of no parameter stay as they are.
        loaded["state"] = self._build({key: states[key] for key in states.keys() - set(numbers)}, path)
        for index, (parameter, number) in enumerate(zip(parameters, numbers)):
            if number in states:
                current = optimizer.state.get(parameter, {})
                loaded["state"][index] = self._parameter_state(parameter, current, states[number], (*path, index))
        self.steps.append(functools.partial(optimizers.load, optimizer, loaded))

    def _parameter_state(self, parameter: Tensor, current: dict[Any, Any], saved: Any, path: Path) -> dict[Any, Any]:
        """Fills the optimizer's tensors where it has ones that fit, and makes the others."""
        state: dict[Any, Any] = {}
        for key, item in saved.items():
            own = current.get(key)
            if formats.is_wrapper(own):
                self._wrapper(state.setdefault(key, own), item, (*path, key))
            elif isinstance(own, Tensor) and not own.is_sparse and self._fits(own, item):
                self._fill(state.setdefault(key, own), item, (*path, key))
            else:
                state[key] = self._build(item, (*path, key), functools.partial(optimizers.empty_beside, parameter, key))
        return state

    def _object(self, value: Any, saved: Any, path: Path) -> None:
        if not hasattr(value, "load_state_dict") and not isinstance(value, torch.Generator):
            raise ShardwiseTypeError(f"Cannot load {label(path)!r}: a {type(value).__name__} has no load_state_dict.")
        current, before = objects.state_dict_of(value), len(self.mismatched)
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):  # its rates may be one tensor now, and part later
            current = map_leaves(Tensor.clone, current)
        if isinstance(current, Mapping) and not isinstance(saved, dict):
            return self.mismatch(path, f"is a {type(value).__name__}, and was saved as {self._show(saved)}")
        loaded = self._value(current, saved, path, fixed=False)
        if len(self.mismatched) == before:
            self.steps.append(lambda: objects.load_into(value, loaded))

    def _fits(self, tensor: Tensor, saved: Any) -> bool:
        if not isinstance(saved, Reference):
            return False
        stored = self._stored[saved.name]
        may_cast = self._casts and stored.dtype.is_floating_point == tensor.dtype.is_floating_point
        is_scaled = stored.dtype.is_floating_point and stored.dtype.itemsize == 1  # quantized: it needs its scales
        return stored.shape == tensor.shape and (stored.dtype == tensor.dtype or (may_cast and not is_scaled))

    def _fill(self, tensor: Tensor, saved: Any, path: Path) -> None:
        check_plain_data(tensor, label(path))
        if not self._fits(tensor, saved):
            self.mismatch(path, f"is {show_type(tensor)}, and was saved as {self._show(saved)}")
        elif (first := self.fills.setdefault(id(tensor), (tensor, saved.name))[1]) != saved.name:
            self.ties.append((tensor, first, saved.name))

    def _build(self, saved: Any, path: Path, make: Callable[[Stored], Tensor] | None = None, like: Any = None) -> Any:
        """The saved value, with new tensors. They are plain and on the host, unless `make` makes them.

        `like` is what the state holds there, which may supply a class.
        """
        if isinstance(saved, Reference):
            return self._new_tensor(saved, path, make)
        if values.is_flat(saved):
            return list(saved)
        if isinstance(saved, dict) and FORMAT in saved:
            return self.mismatch(path, f"was saved as {saved[FORMAT]}. Put one there to fill")
        items: Any
        if isinstance(saved, dict):
            items = {
                self._build(key, path): self._build(item, (*path, key), make, _item_like(like, key))
                for key, item in saved.items()
                if not isinstance(item, Elsewhere)
            }
        elif isinstance(saved, list | tuple | set | frozenset | collections.deque):
            self._has_same_fields(like, saved, path)
            items = [self._build(item, (*path, i), make, _item_like(like, i)) for i, item in enumerate(saved)]
        else:
            return saved
        return self._assemble(saved, items, path, like)

    def _assemble(self, saved: Any, items: Any, path: Path, like: Any) -> Any:
        """A container of the class that was saved. `items` is a dict or a list."""
        if isinstance(saved, collections.deque):
            return collections.deque(items, saved.maxlen)
        if isinstance(saved, set | frozenset | collections.Counter):
            return type(saved)(items)
        origin = classes.origin_of(saved)
        if isinstance(saved, tuple):
            items = tuple(items)
            if origin is None and classes.fields_of(type(like)):  # version 1 kept no classes
                origin = classes.describe(like)
        if origin is None or len(origin.get("fields", items)) != len(items):
            return items
        try:
            return classes.build(origin, items, like)
        except CheckpointError as error:
            self.mismatch(path, str(error))
            return items

    def _has_same_fields(self, current: Any, saved: Any, path: Path) -> bool:
        own, theirs = classes.fields_of(type(current)), (classes.origin_of(saved) or {}).get("fields")
        if own is None or theirs is None or own == theirs:
            return True
        self.mismatch(path, f"has the fields {own}, and was saved with {theirs}")
        return False

    def _new_tensor(self, saved: Reference, path: Path, make: Callable[[Stored], Tensor] | None) -> Tensor | None:
        stored, origin = self._stored[saved.name], saved.origin or {"class": _TENSOR}
        if make is not None:
            self.made.append((make(stored), saved.name))
            return self.made[-1][0]
        if self._ranks > 1 and stored.is_sharded:
            self.mismatch(path, NO_LAYOUT)
        elif origin["class"] not in (_TENSOR, _PARAMETER):
            self.mismatch(path, f"was saved as a {origin['class']}. Put one of type {show_type(stored)} there to fill")
        elif saved.name not in self._built:
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
            tensor = nn.Parameter(tensor, False) if origin["class"] == _PARAMETER else tensor
            self._built[saved.name] = tensor.requires_grad_(bool(origin.get("grad")))
            self.made.append((tensor, saved.name))
        return self._built.get(saved.name)

    def mismatch(self, path: Path, text: str) -> None:
        self.mismatched[label(path) or "the state"] = text

    def _show(self, saved: Any) -> str:
        if isinstance(saved, dict) and FORMAT in saved:
            return saved[FORMAT]
        if not isinstance(saved, Reference):
            return f"a value of type {(classes.origin_of(saved) or {}).get('class', type(saved).__name__)}"
        return show_type(self._stored[saved.name])


def _are_alike(first: Any, second: Any) -> bool:
    """By their text, since arrays and NaNs do not compare."""
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(first) == repr(second)


def _way_to_refill(current: Any, built: Any) -> Callable[[Any], None] | None:
    with contextlib.suppress(Exception):  # a frozen dict raises what it likes, as diffusers' does
        if any(isinstance(current, kind) and isinstance(built, kind) for kind in (dict, list)):
            refill = current.update if isinstance(current, dict) else current.extend
            refill({})
            return refill
    return None


def _item_like(like: Any, key: Any) -> Any:
    """What `like` holds under `key`. Failing that, another item or `like` itself may be of the class that is needed."""
    if isinstance(like, collections.defaultdict) and like.default_factory and key not in like:
        return like.default_factory()
    if isinstance(like, Mapping):
        return like[key] if key in like else _as_example(next(iter(like.values()), like))
    if isinstance(like, list | tuple) and isinstance(key, int) and key < len(like):
        return like[key]
    return _as_example(next(iter(like), like)) if isinstance(like, list | tuple | set | collections.deque) else None


def _as_example(value: Any) -> Any:
    """A named tuple would lend its fields to any tuple of its length, and a defaultdict its factory."""
    return None if classes.fields_of(type(value)) or isinstance(value, collections.defaultdict) else value


_TENSOR, _PARAMETER = classes.name_of(Tensor), classes.name_of(nn.Parameter)
NO_LAYOUT = (
    "was saved in shards, and the state has no tensor there to give it a layout. Put one there; for an optimizer, "
    "put the optimizer itself in the state, not its state dict"
)


def _needs_load_state_dict(module: nn.Module, state_dict: dict[str, Any]) -> bool:
    """Filling its own tensors is all that a usual module needs. PyTorch's method is quadratic in a list's length."""
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return (
        type(module).load_state_dict is not nn.Module.load_state_dict
        or any(id(item) not in own for item in state_dict.values())
        or any(map(torch_private.customizes_loading, module.modules()))
    )
