"""`trace()`: a record of the collectives that a piece of code makes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Collective:
    """One collective, as this rank saw it.

    `bytes_received` is the payload that had to come from other ranks, whatever the transport. For an all-reduce
    that is what a reduce-scatter and an all-gather bring: 2 (n - 1) / n of the tensor, on n ranks.
    """

    kind: str
    bytes_received: int
    ranks: tuple[int, ...]


@dataclass(eq=False)
class Trace:
    """The collectives of this process, in program order."""

    collectives: list[Collective] = field(default_factory=list)

    @property
    def bytes_received(self) -> int:
        return sum(collective.bytes_received for collective in self.collectives)


# Per process, not per thread: autograd runs an accelerator's backward on threads of its own.
active: list[Trace] = []


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Records every collective that this rank makes inside the block, backward included. Traces nest."""
    record = Trace()
    active.append(record)
    try:
        yield record
    finally:
        active.remove(record)
