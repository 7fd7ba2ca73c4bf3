"""Having plain tensors on an accelerator compared between ranks, without making the host wait.

An operand's summary travels in the history of the result, as a *witness*, and enters a ledger when that is sent. So one
rank may use plain tensors in work of its own, as on CPUs.
"""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from shardwise.base import transforms
from shardwise.base.memory import HOST
from shardwise.base.modes import state
from shardwise.comm.collectives import captures
from shardwise.comm.collectives.ledger import Entry, Ledger, Use, ledger_for
from shardwise.comm.collectives.summary import Summary, read_arrivals
from shardwise.comm.job import world
from shardwise.comm.job.caller import user_line

Ranks = frozenset[int]

_CARRIED = 32  # witnesses in one history

_ledgers: dict[Ranks, Ledger | None] = world.cache()


class Witness:
    """One use of plain tensors as replicas.

    A *line* is the ranks of its mesh that differ from this one along one axis. It is compared along each by the first
    collective that spans it, and not on the whole mesh at once: one `tp` group may make a collective alone.
    """

    __slots__ = ("lines", "open_lines", "place", "role", "summary")

    def __init__(self, summary: Summary, lines: tuple[Ranks, ...], role: str) -> None:
        self.summary, self.lines, self.open_lines, self.role, self.place = summary, lines, lines, role, user_line()
        if summary.capture:
            summary.capture.witnesses.append(self)


def joined(*carried: tuple[Witness, ...]) -> tuple[Witness, ...]:
    """Those that have yet to be compared. A tensor that is never sent must not collect them without end."""
    found = tuple({witness: None for witnesses in carried for witness in witnesses if witness.open_lines})
    if len(found) <= _CARRIED:
        return found
    older, later = found[: -_CARRIED // 2], found[-_CARRIED // 2 :]
    by_line: dict[Ranks, list[Summary]] = defaultdict(list)  # a shard's replicas are equal along some lines only
    for witness in older:
        for line in witness.open_lines:
            by_line[line].append(witness.summary)
    return *[Witness(Summary([], others=folded), (line,), "operands") for line, folded in by_line.items()], *later


def enter(witnesses: Iterable[Witness], spans: Callable[[Ranks], bool]) -> None:
    """For a call that all ranks of each line that it `spans` are making."""
    by_line: dict[Ranks, list[Witness]] = defaultdict(list)
    for witness in witnesses:
        for line in filter(spans, witness.open_lines):
            capture = witness.summary.capture
            (capture.entered.setdefault(line, []) if capture else by_line[line]).append(witness)
            witness.open_lines = tuple([other for other in witness.open_lines if other is not line])
    _add(by_line)


def _add(by_line: dict[Ranks, list[Witness]]) -> None:
    for line, entering in by_line.items():
        if line not in _ledgers:
            here = world.join(HOST)
            _ledgers[line] = ledger_for(here, f"values {hash(line)}", sorted(line)) if here.peers.store else None
        if ledger := _ledgers[line]:
            ledger.add_later(functools.partial(_entries, entering))


def close(capture: captures.Capture) -> dict[Witness, tuple[Ranks, ...]]:
    """At its end, since its own witnesses never get values. Returns the lines that were still open."""
    found = {witness: witness.open_lines for witness in capture.witnesses if witness.open_lines}
    for witness in found:
        witness.open_lines = ()
    return found


def replay(capture: captures.Capture, left_open: dict[Witness, tuple[Ranks, ...]]) -> dict[Witness, Witness]:
    """After a replay: enters what the capture would have. Returns this replay's witnesses for those `left_open`."""
    delivery, made = capture.parcel.send(), dict[Summary, Summary]()

    def renewed(witness: Witness, open_lines: tuple[Ranks, ...] = ()) -> Witness:
        twin = copy.copy(witness)
        twin.summary, twin.open_lines = witness.summary.replayed(delivery, made), open_lines
        twin.role += " in a graph's replay"
        return twin

    _add({line: list(map(renewed, entered)) for line, entered in capture.entered.items()})
    return {witness: renewed(witness, lines) for witness, lines in left_open.items()}


def compare_later(tensors: Sequence[Tensor], ranks: Sequence[int], role: str, *, is_exact: bool = True) -> None:
    """In any order, and bit for bit or up to rounding. All of `ranks` call it."""
    if any(captures.is_unknown(x.device) for x in tensors if not (x.is_cpu or x.is_meta)):
        return
    if len(ranks) > 1 and state.compares:
        with transforms.suspended():
            plain = sorted(map(transforms.innermost, tensors), key=lambda x: (str(x.dtype), x.shape))
            summary = Summary([], others=[Summary([x], is_exact=is_exact) for x in plain])
        enter([Witness(summary, (_as_line(tuple(ranks)),), role)], lambda _: True)


@functools.lru_cache(64)
def _as_line(ranks: tuple[int, ...]) -> Ranks:
    return frozenset(ranks)


def _entries(witnesses: list[Witness], may_wait: bool) -> list[Entry] | None:
    """One for each dtype and shape. Equal digests count once: one rank may reuse what another computes again."""
    if any(witness.summary.value is None for witness in witnesses):
        read_arrivals(may_wait)
    by_kinds: dict[Any, list[Use]] = defaultdict(list)
    for witness in witnesses:
        summary = witness.summary
        if summary.value is None:
            return None
        describe = functools.partial(summary.describe, witness.role, witness.place)
        by_kinds[summary.kinds].append(Use(summary.value, describe, witness.place))
    entries: list[Entry] = []
    for uses in by_kinds.values():
        distinct = {use.value.digest: use for use in uses}
        entries.append((hash(tuple(distinct)), functools.partial(_describe, list(distinct.values())), uses))
    return entries


def _describe(uses: list[Use]) -> str:
    return "\n    and ".join([use.describe() for use in uses])
