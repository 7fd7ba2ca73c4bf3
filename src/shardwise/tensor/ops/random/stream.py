"""Whose random numbers a mesh uses, and by which method they are laid over a tensor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseValueError
from shardwise.comm.mesh.device_mesh import DeviceMesh

Mode = Literal["exact", "counter"]
_mode: Mode = "exact"


def set_random_mode(mode: Mode) -> Mode:
    """Chooses how distributed tensors get random values, and returns the previous choice. Call it on all ranks.

    "exact", the default, gives the bits that one process gets from the same seed. Each rank draws as many numbers as
    that process would. "counter" computes each element from its position, so a rank pays only for its own shard. Its
    values are the same on any mesh and layout, but are not those of plain PyTorch.

    Do not switch between a forward pass and its backward: activation checkpointing draws again.
    """
    global _mode
    if mode not in ("exact", "counter"):
        raise ShardwiseValueError(f"The random mode is 'exact' or 'counter', not {mode!r}.")
    previous, _mode = _mode, mode
    return previous


def is_counter_based() -> bool:
    return _mode == "counter"


@contextlib.contextmanager
def first_rank_stream(mesh: DeviceMesh, device: torch.device, generator: torch.Generator | None) -> Iterator[None]:
    """Within the block, every rank of `mesh` draws what its first rank draws.

    A rank that was in step with the first one stays so. Any other gets its own stream back, untouched.
    """
    if mesh.coordinate is None or mesh.size() == 1 or device.type == "meta":
        yield
        return
    get_state, set_state = _state_of(device, generator)
    own, group, mode = get_state(), mesh.everyone, _mode[0].encode()
    mine = bytes(own.numpy())
    messages = group.exchange(mode + (b"" if group.index else mine))
    if len({message[:1] for message in messages}) > 1:
        counting = [rank for rank, message in zip(group.ranks, messages) if message[:1] == b"c"]
        raise ShardwiseRuntimeError(
            f"Of {mesh}, only ranks {counting} are in the counter-based random mode. "
            "Call shardwise.set_random_mode alike on every rank."
        )
    first = messages[0][1:]
    if first == mine:
        yield
        return
    set_state(torch.frombuffer(bytearray(first), dtype=torch.uint8))
    try:
        yield
    finally:
        set_state(own)


def _state_of(
    device: torch.device, generator: torch.Generator | None
) -> tuple[Callable[[], Tensor], Callable[[Tensor], object]]:
    if generator is None and device.type != "cpu":
        module = torch.get_device_module(device)
        return functools.partial(module.get_rng_state, device), lambda state: module.set_rng_state(state, device)
    generator = generator or torch.default_generator
    return generator.get_state, generator.set_state
