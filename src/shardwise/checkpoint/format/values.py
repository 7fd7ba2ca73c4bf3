"""The tree of a state as JSON. Tensors appear by name; all that JSON lacks is an object with one tag.

{"step": 3, "betas": (0.9, inf), "w": tensor}
{"dict": {"step": 3, "betas": {"tuple": [0.9, {"float": "inf"}]}, "w": {"tensor": "w"}}}
"""

from __future__ import annotations

import base64
import collections
import math
import pathlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardwise.base.errors import ShardwiseTypeError
from shardwise.base.text import dtype_name

DEPTH_LIMIT = 64

Path = tuple[Any, ...]  # the keys that lead to a value
Versions = list[tuple[list[int], Any]]  # encoded trees, each after the ranks that hold it


@dataclass(slots=True)
class Reference:
    """Stands for the tensor of this name."""

    name: str


@dataclass(slots=True)
class Elsewhere:
    """A value that only other ranks saved."""

    value: Any


class OptimizerState(dict[str, Any]):
    """An optimizer's state dict, and what it takes to find the right parameters again."""

    kind: str
    names: list[str | None]
    shapes: list[list[int]]


def label(path: Path) -> str:
    return ".".join(map(str, path))


def check_depth(path: Path) -> None:
    if len(path) > DEPTH_LIMIT:
        raise ShardwiseTypeError(f"The state nests over {DEPTH_LIMIT} levels, or holds itself, at {label(path[:8])!r}.")


def parse_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def encode(value: Any, renamed: Mapping[str, str], path: Path = ()) -> Any:
    """`renamed` gives other names to some references."""
    kind = type(value)
    if kind is Reference:
        return {"tensor": renamed.get(value.name, value.name)}
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Mapping):
        return _encode_mapping(value, renamed, path)
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        items = [encode(item, renamed, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, collections.deque):
            return {"deque": [items, value.maxlen]}
        if isinstance(value, set | frozenset):
            return {"set" if isinstance(value, set) else "frozenset": sorted(items, key=repr)}
        return items if isinstance(value, list) else {"tuple": items}
    return _encode_leaf(value, path)


def _encode_mapping(value: Mapping[Any, Any], renamed: Mapping[str, str], path: Path) -> Any:
    items = {key: encode(item, renamed, (*path, key)) for key, item in value.items()}
    if isinstance(value, OptimizerState):
        return {"optimizer": {"class": value.kind, "names": value.names, "shapes": value.shapes, "state": items}}
    is_counter = isinstance(value, collections.Counter)
    if not is_counter and all(type(key) is str for key in items):
        return {"dict": items}
    return {"counter" if is_counter else "items": [[encode(key, renamed, path), item] for key, item in items.items()]}


def _encode_leaf(value: Any, path: Path) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        array = np.asarray(value)  # the dtype of an empty string scalar has no size, and could not be read back
        fields = [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]
        return {"array" if isinstance(value, np.ndarray) else "scalar": fields}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, pathlib.PurePath):
        return {"path": str(value)}
    raise ShardwiseTypeError(
        f"Cannot save {label(path)!r}, of type {type(value).__qualname__}: checkpoints hold no pickles. Turn it into "
        "tensors, numbers, strings, lists or dicts, or give it `state_dict` and `load_state_dict` methods."
    )


def merge(trees: Versions, size: int) -> Any:
    """One tree for all `size` ranks, from encoded trees and the ranks that hold each. It forks where they differ."""
    if len(trees) == 1 or not all(isinstance(tree, dict) and "dict" in tree for _, tree in trees):
        return fork(trees, size)
    children: dict[str, Versions] = {}
    for ranks, tree in trees:
        for key, child in tree["dict"].items():
            children.setdefault(key, []).append((ranks, child))
    everyone = sorted(rank for ranks, _ in trees for rank in ranks)
    return fork([(everyone, {"dict": {key: merge(forks, size) for key, forks in children.items()}})], size)


def fork(trees: Versions, size: int) -> Any:
    """The tree if all ranks have the same, else a node with each version."""
    by_text: dict[str, tuple[list[int], Any]] = {}  # by text, since 1 == 1.0 == True
    for ranks, tree in trees:
        by_text.setdefault(repr(tree) if len(trees) > 1 else "", ([], tree))[0].extend(ranks)
    versions = list(by_text.values())
    return versions[0][1] if len(versions[0][0]) == size else {"by_rank": versions}


@dataclass
class Decoder:
    """Reads a tree as one rank sees it. `rank` is None in a job of another size, which gets the first versions."""

    rank: int | None
    references: set[str] = field(default_factory=set)
    forks: list[str] = field(default_factory=list)  # where such a job lost other ranks' versions

    def decode(self, node: Any, path: Path = ()) -> Any:
        if len(path) > DEPTH_LIMIT + 1:
            raise ValueError(f"it nests over {DEPTH_LIMIT} levels")
        if isinstance(node, list):
            return [self.decode(item, (*path, index)) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag == "tensor":
            self.references.add(body)
            return Reference(body)
        if tag in _LEAVES:
            return _LEAVES[tag](body)
        return self._decode_container(tag, body, path)

    def _decode_container(self, tag: str, body: Any, path: Path) -> Any:
        match tag:
            case "dict":
                return {key: self.decode(item, (*path, key)) for key, item in body.items()}
            case "items" | "counter":
                items = {self.decode(key, (*path, 0)): self.decode(item, (*path, key)) for key, item in body}
                return items if tag == "items" else collections.Counter(items)
            case "tuple" | "set" | "frozenset":
                return {"tuple": tuple, "set": set, "frozenset": frozenset}[tag](self.decode(list(body), path))
            case "deque":
                return collections.deque(self.decode(list(body[0]), path), body[1])
            case "optimizer":
                state = OptimizerState(self._decode_container("dict", body["state"], path))
                state.kind, state.names, state.shapes = body["class"], list(body["names"]), list(body["shapes"])
                return state
            case "by_rank":
                for ranks, version in body:
                    if self.rank in ranks:
                        return self.decode(version, path)
                if self.rank is None and len(body) > 1:
                    self.forks.append(label(path))
                first = self.decode(body[0][1], path)
                return first if self.rank is None else Elsewhere(first)
        raise ValueError(f"the tag {tag!r} at {label(path)!r} is unknown")


def _decode_array(fields: Any) -> np.ndarray:
    return np.frombuffer(base64.b64decode(fields[2]), np.dtype(str(fields[0]))).reshape(fields[1]).copy()


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "dtype": parse_dtype,
    "device": torch.device,
    "path": pathlib.Path,
    "array": _decode_array,
    "scalar": lambda fields: _decode_array(fields)[()],
}
