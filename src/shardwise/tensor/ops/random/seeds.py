"""Seeds that the ranks of a mesh agree on without a message for each draw.

A draw seeds the generator for this rank's shard, runs PyTorch's own kernel, and leaves the generator with a new seed: a
hash of the one that it found. Plain tensors advance a generator but keep its seed. So the seed counts the draws, and
whatever restores a generator, as activation checkpointing and resuming do, restores that count too.

Ranks that once heard the first rank's seed can compute all its later ones. They note those under their own seed. If a
draw finds a seed without a note, or with any but the latest, the user has set it, and the ranks must tell each other
again. A rank that was seeded alone so never draws: the others send no message, or one that counts other draws.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from shardwise.base.dispatch_state import in_backward
from shardwise.comm.mesh.device_mesh import DeviceMesh, MeshKey

Ranks = frozenset[int]

_KEPT = 1 << 15  # notes: far more than the draws between a forward pass and its backward


class First(NamedTuple):
    """The seed that the ranks of a mesh follow."""

    seed: int
    agreement: int = -1  # this rank's number for the message that it goes back to, if there is one


@dataclasses.dataclass(slots=True)
class _Note:
    firsts: dict[Ranks, First]
    as_one: Ranks = frozenset()  # these share a generator's state, so the meshes among them need not ask
    is_used: bool = False  # by a draw. Only a recomputation comes back to it on all ranks for certain.
    outside: _Note | None = None  # the note that this one, of a block of `as_one`, has replaced


_notes: dict[int, _Note] = {}  # oldest first
_agreements: dict[tuple[Ranks, str], int] = {}  # the latest, by the kind of generator
_numbers = itertools.count()


def mixed(*parts: object) -> int:
    return xxh3_64_intdigest(repr(parts).encode()) >> 1


def forget() -> None:
    _notes.clear()


def describe(own: int) -> list[Any] | None:
    """The note under a seed, for a checkpoint. A mesh may follow another seed than its first rank has by now."""
    note = _notes.get(own)
    if note is None or not note.firsts:
        return None
    return [note.is_used, sorted([_packed(ranks), first.seed] for ranks, first in note.firsts.items())]


def resume(own: int, described: list[Any]) -> None:
    """Each mesh asks once more, and hears the seed that it followed."""
    is_used, firsts = described
    _put(own, _Note({_unpacked(ranks): First(seed) for ranks, seed in firsts}, is_used=is_used))


def _packed(ranks: Ranks) -> bytes:
    """Every rank saves this, so a plain list would grow with the square of the job."""
    return zlib.compress(bytes(rank in ranks for rank in range(max(ranks) + 1)))


def _unpacked(ranks: bytes) -> Ranks:
    return frozenset(rank for rank, is_in in enumerate(zlib.decompress(ranks)) if is_in)


def is_next(seed: int) -> bool:
    """Whether a draw left this seed, and nothing has set it since."""
    return seed in _notes and (not _notes[seed].is_used or in_backward())


@functools.lru_cache(256)
def _identity(key: MeshKey) -> tuple[Ranks, int]:
    """A mesh's ranks, and a number that tells it from other meshes through this rank, but not from parallel rows."""
    mesh = key.mesh
    ranks = mesh.grid.ranks
    place = [rank - ranks[0] for rank in ranks] if mesh.root is mesh else (mesh.root.shape, mesh.root_axes)
    return frozenset(ranks), mixed(place)


@functools.lru_cache(1024)
def _is_within(some: Ranks, ranks: Ranks) -> bool:
    return some <= ranks


def followed(own: int, mesh: DeviceMesh, kind: str) -> tuple[First, bool]:
    """The seed that `mesh` follows as far as this rank knows, and whether all its ranks are sure to know the same."""
    note, (ranks, _) = _notes.get(own), _identity(mesh.key)
    if note is None or not (ranks in note.firsts or _is_within(ranks, note.as_one)):
        return First(own), False
    first = note.firsts[ranks if ranks in note.firsts else note.as_one]
    is_recomputed = in_backward() and first.agreement >= 0
    is_latest = first.agreement == _agreements.get((ranks, kind)) or _is_within(ranks, note.as_one) or is_recomputed
    return first, is_latest and is_next(own)


def agree(seed: int, mesh: DeviceMesh, kind: str) -> First:
    """For a seed that the ranks have just heard. From now on, one that goes back to an earlier state must ask."""
    key = _identity(mesh.key)[0], kind
    if not (in_backward() and key in _agreements):  # a recomputation puts the generator back afterwards
        _agreements[key] = next(_numbers)
    return First(seed, _agreements[key])


def take(own: int, first: First, mesh: DeviceMesh) -> tuple[int, int]:
    """The key of one draw by `mesh`, the same on all its ranks, and this rank's seed afterwards."""
    note, (ranks, identity) = _notes.get(own) or _Note({}), _identity(mesh.key)
    key = mixed("draw", identity, first.seed)
    kept = note if is_next(own) else _revisited(note)
    note.is_used = True
    return key, _advance(own, _Note({**kept.firsts, ranks: first}, kept.as_one), ranks, key)


def _revisited(note: _Note | None) -> _Note:
    """Some ranks may not have come back to a used note. So each mesh asks again, and hears the seed it followed."""
    return _Note({ranks: First(first.seed) for ranks, first in note.firsts.items()} if note else {})


def _advance(own: int, note: _Note, ranks: Ranks, key: int) -> int:
    """Each of `ranks` mixes `key` into its seed, so the meshes among them know what their first rank gets."""
    firsts = {
        some: First(mixed(first.seed, key), first.agreement) if _is_within(some, ranks) else first
        for some, first in note.firsts.items()
    }
    after = mixed(own, key)
    if not (in_backward() and after in _notes):  # a recomputation changes nothing
        _put(after, _Note(firsts, note.as_one))
    return after


def _put(seed: int, note: _Note | None) -> None:
    _notes.pop(seed, None)
    if note is not None:
        _notes[seed] = note
    if len(_notes) > _KEPT:
        for old in list(_notes)[: _KEPT // 4]:
            del _notes[old]


@contextlib.contextmanager
def as_one(mesh: DeviceMesh, generator: torch.Generator, own: int, are_ours: bool) -> Iterator[list[int]]:
    """For a block in which all ranks of `mesh` have set `generator` to the first rank's state, so that no draw asks.

    `own` is this rank's seed outside it. If there were draws, the list gets its next one. `are_ours` says that all
    seeds came from draws. One that the user set keeps no note, since some ranks may set it again and others not.
    """
    (ranks, identity), first = _identity(mesh.key), generator.initial_seed()
    note, hidden, after = _notes.get(own), _notes.get(first), list[int]()
    outside = _notes[own] if are_ours else _revisited(note and (note.outside or note))
    wider = {some: seed for some, seed in outside.firsts.items() if not _is_within(some, ranks)}
    inside = _Note({**wider, ranks: First(first)}, ranks, outside=outside if own == first else None)
    outside.is_used = True  # a rank that comes back to it after a draw must ask, as the first rank does
    _put(first, inside)
    try:
        yield after
    finally:
        last = generator.initial_seed()
        outside.is_used = last != first or inside.is_used
        if not (inside.is_used and are_ours):
            _put(first, hidden)
        if last != first and last not in _notes:  # the block set a seed, which only ranks in the first's state keep
            _put(own, inside if own == first and inside.is_used and are_ours else None)
        elif outside.is_used:
            _notes.get(last, inside).is_used = True  # it holds only within the block
            after.append(_advance(own, outside, ranks, mixed("block", identity, first)))
