"""The random generators that datasets, samplers, collators and some models draw from."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from shardwise.comm.collectives.group import Group
from shardwise.models.changes import GENERATORS
from shardwise.models.data.contents import Contents


def capture() -> tuple[Any, ...]:
    """The states of Python's, NumPy's and PyTorch's global generators on the host. They compare with `==`."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), torch.get_rng_state().numpy().tobytes()


def restore(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(pickle.loads(states[1]))
    torch.set_rng_state(torch.frombuffer(bytearray(states[2]), dtype=torch.uint8))


@contextlib.contextmanager
def forked() -> Iterator[None]:
    """What is drawn in the block leaves no trace."""
    before = capture()
    try:
        yield
    finally:
        restore(before)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with forked():
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        yield


@contextlib.contextmanager
def of_first_rank(group: Group, first: tuple[Any, ...] | None = None) -> Iterator[None]:
    """Every rank draws what the first does. A generator that was seeded otherwise gets its own state back.

    It takes a message, unless the ranks have the `first` rank's states already.
    """
    own = capture()
    first = first or pickle.loads(
        group.exchange(b"" if group.index else pickle.dumps(own), "of a loader's generators")[0]
    )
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
    return any(isinstance(value, GENERATORS) for value in Contents(dataset).objects)
