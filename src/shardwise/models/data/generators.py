"""The random generators that datasets, samplers and collators draw from."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from shardwise.comm.collectives.group import Group

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SEARCH_DEPTH, _SEARCH_WIDTH = 6, 32  # of `holds_generator`, which must not visit each of a million rows


def capture() -> tuple[Any, ...]:
    """The states of Python's, NumPy's and PyTorch's global generators on the host. They compare with `==`."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), torch.get_rng_state().numpy().tobytes()


def restore(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(pickle.loads(states[1]))
    torch.set_rng_state(torch.frombuffer(bytearray(states[2]), dtype=torch.uint8))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    before = capture()
    for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        set_seed(seed)
    try:
        yield
    finally:
        restore(before)


@contextlib.contextmanager
def of_first_rank(group: Group) -> Iterator[None]:
    """Every rank draws what the first does. A generator that was seeded otherwise gets its own state back."""
    own = capture()
    first = pickle.loads(group.exchange(b"" if group.index else pickle.dumps(own))[0])
    if first == own:
        yield
        return
    restore(first)
    try:
        yield
    finally:
        restore(tuple(now if mine == theirs else mine for now, mine, theirs in zip(capture(), own, first)))


def holds_generator(dataset: Any) -> bool:
    """Whether it or a transform in it has a generator of its own, such as `self.rng`, which `capture` misses."""
    level, seen = [dataset], {}
    for _ in range(_SEARCH_DEPTH):
        seen.update({id(value): value for value in level})
        level = list({id(part): part for value in level for part in _parts(value) if id(part) not in seen}.values())
        if any(isinstance(value, _GENERATORS) for value in level):
            return True
    return False


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return [*cells, *(x for x in named if isinstance(x, _GENERATORS))]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, type | types.ModuleType | torch.Tensor):
        return ()
    items = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
    methods = [getattr(type(value), name, None) for name in ("__getitem__", "__call__")]
    return [*itertools.islice(items, _SEARCH_WIDTH), *getattr(value, "__dict__", {}).values(), *methods]
