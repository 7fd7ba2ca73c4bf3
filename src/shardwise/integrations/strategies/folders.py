"""A Lightning checkpoint as a Shardwise folder.

The tensors are saved under their own keys. The rest is the *outline*: the checkpoint with meta tensors in their places.
It may hold any object, so Lightning's checkpoint IO writes and reads it. Its bytes are one more tensor of the folder,
which makes a save atomic as a whole.
"""

from __future__ import annotations

import copy
import io
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.arguments import rebuild
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.text import listed, show_type
from shardwise.checkpoint import loading, saving
from shardwise.checkpoint.coordinator import Coordinator
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format import manifest
from shardwise.checkpoint.state import optimizers as optimizer_state
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import writes_to

SHARDED = "shardwise sharded"  # Fabric's note of the keys under which it saved modules and optimizers
_OUTLINE = "lightning outline"


def mapped(function: Callable[[Tensor, Any], Any], value: Any, key: Any = None) -> Any:
    """`value` with `function(tensor, its key)` for each tensor in its dicts, lists and tuples. It is not changed."""
    if isinstance(value, Tensor):
        return function(value, key)
    if isinstance(value, dict | list | tuple):
        items = dict(value.items() if isinstance(value, dict) else enumerate(value))
        changed = {k: new for k, old in items.items() if (new := mapped(function, old, k)) is not old}
        if changed and isinstance(value, tuple):
            return rebuild(type(value), list((items | changed).values()))
        if changed:
            value = copy.copy(value)  # a state dict has attributes too
            for k, new in changed.items():
                value[k] = new
    return value


def _with_blanks(make: Callable[[Tensor, Any], Tensor], value: Any) -> Any:
    """As `mapped`, but keeps what a pickle would: ties, `requires_grad` and the class `Parameter`."""
    made: dict[int, Tensor] = {}

    def blank(old: Tensor, key: Any) -> Tensor:
        if id(old) not in made:
            new = make(old, key)
            new = nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new
            made[id(old)] = new.requires_grad_(old.requires_grad)
        return made[id(old)]

    return mapped(blank, value)


def is_ours(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(os.path.join(path, manifest.NAME))


def write(checkpoint: dict[str, Any], path: Any, write_file: Callable[[Any, Path], None], share: Any) -> None:
    """`share` gives every rank the first one's value."""
    coordinator, outline = (
        Coordinator(),
        _with_blanks(lambda x, _: torch.empty(x.shape, dtype=x.dtype, device="meta"), checkpoint),
    )

    def as_bytes() -> bytes:
        _Inspector(io.BytesIO()).dump(outline)
        with tempfile.TemporaryDirectory() as folder:
            write_file(outline, Path(folder, "outline.ckpt"))
            return Path(folder, "outline.ckpt").read_bytes()

    data = share(coordinator.attempt(lambda: as_bytes() if coordinator.rank == 0 else None))
    state = {**(_tensors(checkpoint) or {}), _OUTLINE: torch.frombuffer(bytearray(data), dtype=torch.uint8)}
    if coordinator.first(os.path.isfile, path):  # the last.ckpt of a run that began in one process
        saving.save(state, beside(path))
        coordinator.first(replace, path)
    else:
        saving.save(state, path)


def beside(path: Any) -> Path:
    return Path(path).with_name(f".{Path(path).name}.new")


def replace(path: Any) -> None:
    """No rename puts a folder in a file's place, or the reverse. The old one goes when the new one is whole."""
    (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)
    os.rename(beside(path), path)


class _Inspector(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            raise ShardwiseValueError(
                f"An object in the checkpoint holds a DTensor, {show_type(value)}, of which only the first rank's part "
                "would be saved. Save its state_dict() instead. If it is a model among the hyperparameters, leave it "
                "out with save_hyperparameters(ignore=...)."
            )
        return "tensor" if isinstance(value, Tensor) else None


def _tensors(value: Any) -> Any:
    """Without what leads to no tensor. An optimizer's state dict stays whole, so that `load` can lay it out."""
    if isinstance(value, Tensor) or _is_optimizer_state(value):
        return value
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _tensors(item)) is not None} or None
    if isinstance(value, list | tuple):
        items = list(map(_tensors, value))
        return items if any(item is not None for item in items) else None
    return None


def _is_optimizer_state(value: Any) -> bool:
    return isinstance(value, dict) and {"state", "param_groups"} <= value.keys()


def read_outline(path: Any, read_file: Callable[[Path], Any]) -> dict[str, Any]:
    state: dict[str, Any] = {_OUTLINE: None}
    loading.load(state, path, strict=False, random_state=False)
    if state[_OUTLINE] is None:
        raise CheckpointError(f"{path} was not saved by Lightning or Fabric. Open it with shardwise.load.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "outline.ckpt").write_bytes(state[_OUTLINE].numpy().tobytes())
        return read_file(Path(folder, "outline.ckpt"))


def filled(outline: dict[str, Any], path: Any, like: Mapping[str, Any]) -> dict[str, Any]:
    """With its tensors. Those with a DTensor of their name and shape in `like` get its layout, and others are whole."""

    def empty(saved: Tensor, key: Any) -> Tensor:
        own = like.get(key)
        if isinstance(own, DTensor) and own.shape == saved.shape:
            return torch.empty_like(own, dtype=saved.dtype)
        return torch.empty_like(saved, device="cpu")

    checkpoint = _with_blanks(empty, outline)
    load_part(_tensors(checkpoint) or {}, path)
    return checkpoint


def load_part(state: dict[str, Any], path: Any) -> None:
    result = loading.load(state, path, strict=False, random_state=False)
    if unfit := [*result.mismatched_keys, *result.missing_keys]:
        raise CheckpointError(
            f"{path} lacks {listed(unfit)}, or has them for other parameters or in other shapes. Resume with the model "
            "and the optimizers that were saved."
        )


class _Unread(Tensor):
    """A meta tensor that also counts the writes to its `.data`."""

    __torch_function__ = torch_private.disabled_torch_function
    data = property(Tensor.detach, Tensor.data.__set__)  # type: ignore[attr-defined]


class UnreadOptimizers:
    """The outlines of optimizers that do not exist yet. Until they do, `on_load_checkpoint` may edit those."""

    def __init__(self, outline: dict[str, Any], key: str, path: Any) -> None:
        self._key, self._path = key, path
        # It holds each meta tensor, so that no other gets its id.
        self._places = {id(x): (x, writes_to(x), place) for place, x in _by_place(outline.get(key))}
        for x, *_ in self._places.values():
            if type(x) is Tensor:
                x.__class__ = _Unread

    def load_into(self, optimizers: Sequence[torch.optim.Optimizer], edited: Sequence[dict[str, Any]]) -> None:
        """Each gets its edited outline, with the saved values in place of the meta tensors."""
        optimizers = list(optimizers[: len(edited)])
        if not optimizers:
            return
        load_part({self._key: optimizers}, self._path)
        saved = dict(_by_place([optimizer.state_dict() for optimizer in optimizers]))

        def value_of(x: Tensor, key: Any) -> Tensor:
            if not x.is_meta:
                return x
            _, writes, place = self._places.get(id(x), (None, None, None))
            if place not in saved or writes != writes_to(x):
                raise CheckpointError(
                    f"on_load_checkpoint has changed, computed or moved an optimizer's {key!r}, which has no values "
                    f"there: it is read from {self._path} once the optimizer exists. Delete it, put a real tensor in "
                    "its place, or change optimizer.state in on_train_start."
                )
            return saved[place]

        for optimizer, wanted in zip(optimizers, mapped(value_of, edited)):
            numbers = [number for group in wanted["param_groups"] for number in group["params"]]
            positions = {number: position for position, number in enumerate(numbers)}
            state = {positions.get(number, number): own for number, own in wanted["state"].items()}
            groups = list(map(dict, wanted["param_groups"]))
            optimizer_state.load(optimizer, {**wanted, "state": state, "param_groups": groups})


def _by_place(value: Any, *place: Any) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _by_place(item, *place, key)
