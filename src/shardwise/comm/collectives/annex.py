"""What a history carries beside its number, since not all ranks can have that in common at once.

A *part* counts only among some ranks. The third weight that `mesh["tp"]` makes differs from its second. But another
`tp` group may have made a tensor alone, and the weights of all groups may still meet on the whole mesh.

A *witness* stands for the values of a plain tensor on an accelerator, which the host cannot read without waiting.

Most histories have neither, and are plain ints.
"""

from __future__ import annotations

import itertools
from typing import Any

from shardwise.comm.collectives import replicas
from shardwise.comm.collectives.replicas import Ranks, Witness

_moments = itertools.count(1)


class Annexed(int):
    """A history with an annex.

    A tensor keeps its history as the sum of two numbers, one of which it shares with its views. Setting either is a
    subtraction, so a difference notes when it was made, and a sum has the annex of the later one.
    """

    parts: dict[Ranks, int] = {}  # noqa: RUF012  never changed in place
    witnesses: tuple[Witness, ...] = ()
    moment = 0

    def __add__(self, other: int) -> int:
        if type(other) is int and not other:  # as for the views of a tensor that was never written
            return self
        later = other if type(other) is Annexed and other.moment > self.moment else self
        return _annexed(int(self) + int(other), later.parts, later.witnesses, later.moment)

    __radd__ = __add__

    def __sub__(self, other: int) -> int:
        return _annexed(int(self) - int(other), self.parts, self.witnesses, next(_moments))

    def __rsub__(self, other: int) -> int:
        return _annexed(other - int(self), {}, (), next(_moments))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _annexed(number: int, parts: dict[Ranks, int], witnesses: tuple[Witness, ...], moment: int = 0) -> Annexed:
    history = Annexed(number)
    history.parts, history.witnesses, history.moment = parts, witnesses, moment
    return history


def confined(history: int, ranks: Ranks) -> int:
    """`history`, for a tensor that only `ranks` have computed alike."""
    own = history if type(history) is Annexed else Annexed(history)
    parts = {some: part for some, part in own.parts.items() if some < ranks}
    parts[ranks] = int(own) + sum([part for some, part in own.parts.items() if some >= ranks])
    return _annexed(0, parts, tuple([x for x in own.witnesses if all(line <= ranks for line in x.lines)]))


def witnessed(*witnesses: Witness) -> int:
    return _annexed(0, {}, witnesses)


def renewed(history: int, successors: dict[Witness, Witness]) -> int:
    """`history`, with some witnesses replaced."""
    if type(history) is not Annexed:
        return history
    return _annexed(int(history), history.parts, tuple([successors.get(x, x) for x in history.witnesses]))


def mix(*histories: int) -> int:
    """`hash(histories)`, with their annexes."""
    return with_annexes(hash(histories), histories) if Annexed in map(type, histories) else hash(histories)


def with_annexes(number: int, histories: tuple[int, ...]) -> int:
    parts: dict[Ranks, int] = {}
    witnesses: tuple[Witness, ...] = ()
    for history in histories:
        if type(history) is Annexed:
            for ranks, part in history.parts.items():
                parts[ranks] = hash((parts[ranks], part)) if ranks in parts else part
            if history.witnesses and history.witnesses is not witnesses:
                witnesses = replicas.joined(witnesses, history.witnesses)
    return _annexed(number, parts, witnesses) if parts or witnesses else number
