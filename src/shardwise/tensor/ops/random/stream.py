"""Whose random numbers a mesh uses, and by which method they are laid over a tensor."""

from __future__ import annotations

import contextlib
import functools
import struct
import typing
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from shardwise.base import transforms
from shardwise.base.dispatch_state import in_backward
from shardwise.base.errors import ShardwiseError, ShardwiseRuntimeError, ShardwiseValueError
from shardwise.comm.collectives.subject import resuming
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.mesh import Axes
from shardwise.tensor.core import history
from shardwise.tensor.ops.random import kernels, seeds

Mode = Literal["auto", "shard", "exact", "counter"]
_MODES: dict[bytes, Mode] = {mode[0].encode(): mode for mode in typing.get_args(Mode)}
_mode: Mode = "auto"
_last_modes: dict[str, Mode] = {}  # by device type: that of the last draw outside backward
_HEADER = struct.Struct("<c5sQ")  # of a message: the mode, its subject, and the number of draws so far


def set_random_mode(mode: Mode) -> Mode:
    """Chooses how distributed tensors get random values, and returns the previous choice. Call it on all ranks.

    "exact" gives the bits that one process gets from the same seed. Each rank draws as many numbers as that process
    would. "shard" runs PyTorch's own kernels, fused ones too, on each rank's shard with a seed for that shard. Its
    values depend on the layout. "counter" computes each element from its position. Its values are the same on any mesh
    and layout, but are not those of plain PyTorch. "auto", the default, is "exact" on CPUs and "shard" on accelerators.

    Do not switch between a forward pass and its backward: activation checkpointing draws again.

    "exact" and "counter" take one message between the hosts for each draw, in which the ranks compare their generators.
    One that was in the first rank's state advances with it, and any other is left untouched. A device type without
    `default_generators` uses "exact" in place of "shard".

    In "exact", `uniform_`, `normal_`, `random_`, `cauchy_`, `log_normal_` and `geometric_` of a contiguous CPU tensor
    take extra memory for its shard and 262,144 elements. Any other draw holds the whole tensor during the call, and
    `bernoulli` of a tensor of probabilities on an accelerator gathers it. "counter" draws the whole tensor only for
    `random_` without an upper bound, or over more than 2^48 values.
    """
    global _mode
    if mode not in _MODES.values():
        raise ShardwiseValueError(f"The random mode is 'auto', 'shard', 'exact' or 'counter', not {mode!r}.")
    previous, _mode = _mode, mode
    if mode != previous:
        seeds.forget()  # so that the next draw compares the ranks' modes
    return previous


def mode_on(device: torch.device) -> Mode:
    """Never "auto". Seeding a shard takes the device's generator, which not every kind of device exposes."""
    if _mode in ("exact", "counter"):
        return _mode
    if device.type == "cpu":
        return "exact" if _mode == "auto" else "shard"
    return "shard" if device.type == "meta" or hasattr(_module_of(device.type), "default_generators") else "exact"


_module_of = functools.cache(torch.get_device_module)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = _module_of(device.type)
    if not module.default_generators:
        module.init()
    return module.default_generators[module.current_device() if device.index is None else device.index]


def mesh_stream(
    mesh: DeviceMesh, device: torch.device, generator: torch.Generator | None, sharded_axes: Axes = ()
) -> contextlib.AbstractContextManager[None]:
    """For one operator. Ranks draw the same within it, except along `sharded_axes` in the "shard" mode."""
    if device.type == "meta":
        return contextlib.nullcontext()
    mode = mode_on(device)
    if not in_backward():
        _last_modes[device.type] = mode
        history.set_draws(mesh, history.draws(mesh) + 1)
    elif torch.is_grad_enabled() and _last_modes.get(device.type, mode) != mode:
        raise ShardwiseRuntimeError(
            f"Backward draws again in the random mode {mode!r}, and the forward pass drew in "
            f"{_last_modes[device.type]!r}, so the gradients would be those of other values. Call "
            "shardwise.set_random_mode after backward."
        )
    if mode == "shard" and mesh.size() > 1:
        stream = _shard_stream(mesh, device, generator, sharded_axes)
    else:
        stream = (_exact_stream if mode == "exact" else first_rank_stream)(mesh, device, generator)
    return transforms.entered_outside(stream)


@contextlib.contextmanager
def _exact_stream(mesh: DeviceMesh, device: torch.device, generator: torch.Generator | None) -> Iterator[None]:
    with first_rank_stream(mesh, device, generator):
        kernels.check_alike(mesh, device, ())
        yield


@contextlib.contextmanager
def _shard_stream(mesh: DeviceMesh, device: torch.device, given: torch.Generator | None, axes: Axes) -> Iterator[None]:
    default = default_generator(device)
    generator = given or default
    own, coordinate, kind = generator.initial_seed(), mesh.coordinate, device.type if generator is default else "given"
    first, is_agreed = seeds.followed(own, mesh, kind)
    if not is_agreed and coordinate is not None:
        try:
            first = seeds.agree(int.from_bytes(_exchange(mesh, device, b"seed", first.seed.to_bytes(8))[0]), mesh, kind)
        except ShardwiseError as error:
            error.add_note(
                "This rank's generator was seeded or restored since its last draw on a DTensor, or this is the first. "
                "Seed or restore it on all ranks of the mesh, with any seeds, or on none."
            )
            raise
    kernels.check_alike(mesh, device, axes)
    key, after = seeds.take(own, first, mesh)
    generator.manual_seed(seeds.mixed("shard", key, coordinate and [coordinate[axis] for axis in sorted(axes)]))
    try:
        yield
    finally:
        generator.manual_seed(after)


@contextlib.contextmanager
def first_rank_stream(mesh: DeviceMesh, device: torch.device, generator: torch.Generator | None) -> Iterator[None]:
    """Within the block, every rank of `mesh` draws what its first rank draws. That takes one message.

    A rank that was in step with the first one stays so. Any other gets its own stream back, untouched. Draws in the
    "shard" mode need no further message within the block, and leave every rank with a new seed after it.
    """
    if mesh.coordinate is None or mesh.size() == 1 or device.type == "meta":
        yield
        return
    get_state, set_state = state_of_generator(device, generator)
    own = get_state()
    seeded = (generator or default_generator(device)) if mode_on(device) == "shard" else None
    seed = seeded.initial_seed() if seeded else 0
    mine = bytes(own.numpy())
    message = bytes([seeds.is_next(seed)]) + (b"" if mesh.everyone.index else mine)
    messages = _exchange(mesh, device, b"state", message)
    first, are_ours, after = messages[0][1:], all(message[0] for message in messages), list[int]()
    if first != mine:
        set_state(torch.frombuffer(bytearray(first), dtype=torch.uint8))
    try:
        with seeds.as_one(mesh, seeded, seed, are_ours) if seeded else contextlib.nullcontext(after) as after:
            yield
    finally:
        if seeded and after:
            seeded.manual_seed(*after)
        elif first != mine:
            set_state(own)


def _exchange(mesh: DeviceMesh, device: torch.device, subject: bytes, message: bytes) -> list[bytes]:
    """Every rank's message, once they are known to be in one mode and at the same draw."""
    group = mesh.everyone
    header = _HEADER.pack(mode_on(device)[0].encode(), subject, history.draws(mesh))
    message = header + kernels.threads_of(device).to_bytes(4) + message
    messages = resuming((), group.exchange, message, "of the random stream")  # the header names the cause better
    if others := [index for index, each in enumerate(messages) if each[: _HEADER.size] != messages[0][: _HEADER.size]]:
        seeds.forget()
        ranks = [group.ranks[index] for index in others]
        first, other = (_HEADER.unpack_from(bytes(messages[i]).ljust(_HEADER.size)) for i in (0, others[0]))
        history.set_draws(mesh, first[2])  # a program that catches the error can go on
        if first[0] != other[0] and first[0] in _MODES and other[0] in _MODES:
            raise ShardwiseRuntimeError(
                f"Of {mesh}, only ranks {ranks} are in the random mode {_MODES[other[0]]!r}. Call "
                "shardwise.set_random_mode alike on every rank."
            )
        raise ShardwiseRuntimeError(
            f"Of {mesh}, ranks {ranks} are not at the same random draw as rank {group.ranks[0]}, so their replicas "
            "would differ. Make each draw on a DTensor on all ranks of its mesh. Seed or restore the generator on all "
            "of them, with any seeds, or on none."
        )
    start = _HEADER.size + 4
    kernels.note(device, group.ranks, [int.from_bytes(each[_HEADER.size : start]) for each in messages])
    return [each[start:] for each in messages]


def state_of_generator(
    device: torch.device, generator: torch.Generator | None
) -> tuple[Callable[[], Tensor], Callable[[Tensor], object]]:
    if generator is None and device.type != "cpu":
        module = torch.get_device_module(device)
        return functools.partial(module.get_rng_state, device), lambda state: module.set_rng_state(state, device)
    generator = generator or torch.default_generator
    return generator.get_state, generator.set_state
