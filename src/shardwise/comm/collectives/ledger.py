"""Comparing the ranks' collectives after the fact, where comparing them first would make the host wait.

A rank notes each call in a ledger, which chains their digests. A thread publishes the ledgers' heads in the job's
store, and checks those of each group's next rank against its own entries. So a rank makes two requests a tick,
whatever the number of ranks and of collectives. Only after a difference do the two ranks look for the first one.

The bits of plain floats are summed apart from the chain, since rounding may explain a difference in them. A rank whose
sum moves away from the next rank's asks for that rank's values, and then warns or raises.
"""

from __future__ import annotations

import atexit
import json
import math
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from shardwise.comm.collectives.rounding import Gap, Value, widest_gap
from shardwise.comm.collectives.signature import PLAIN, disagreement
from shardwise.comm.job import world
from shardwise.comm.job.faults import CommunicationError, DisagreementError
from shardwise.comm.job.world import World

Describe = Callable[[], str]
Entry = tuple[int, Describe, Sequence["Use"]]  # the arguments of `Ledger.add`
Reading = Callable[[bool], list[Entry] | None]  # takes whether it may wait for the device. None if it would have to.

_KEPT = 1 << 15  # entries: seconds of them, at the rate at which a host can launch collectives
_SHOWN = 4096  # of those, in the search for the first difference
_LATER = "Accelerators compare in the background, so this is raised later."
_EQUALIZE = "To give all ranks the first one's values, use shardwise.distribute_tensor(tensor, mesh)."
_ALARM, _REPORT = "ledger/alarm", "ledger/report"
_SETTLE_SECONDS = 3.0
_ANSWER_SECONDS = 10.0  # for the values of a rank whose bits differ. One that has ended in order has left them.
_PRINT_SECONDS = 1.5  # for the program to meet the error, before it is printed
_EXIT_SECONDS = 5.0  # and before the process ends. It may be waiting for a collective that will never complete.

_auditors: dict[None, Auditor] = world.cache()


class RoundingWarning(UserWarning):
    """A plain tensor that counts as replicated has other bits on another rank."""


class Use(NamedTuple):
    """Of plain tensors as replicas."""

    value: Value
    describe: Describe
    place: str


class Head(NamedTuple):
    """A ledger's entries up to some point."""

    length: int
    chain: int  # of their digests
    bits: int  # a sum over their values


class Page(NamedTuple):
    """What a rank publishes of a ledger."""

    head: Sequence[int] = (0, 0, 0)
    cleared: int = 0
    is_asking: bool = False  # for the next rank's values after `cleared`
    values: Sequence[Any] = ()  # for the previous rank: pairs of a length, and the values of that entry


class Ledger:
    """The calls that one rank has made among `ranks`. Get one from `ledger_for`.

    An entry has a digest, which all ranks must have alike. It may have values too, which may differ by rounding.
    """

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self.next, self.previous = ranks[(ranks.index(rank) + 1) % len(ranks)], ranks[ranks.index(rank) - 1]
        self.head = Head(0, 0, 0)
        self.confirmed = 0  # the length up to which the next rank's digests are known to agree
        self.cleared = 0  # and up to which its values have been compared too
        self.offered = 0  # up to which the previous rank gets this one's values without asking
        self._entries: deque[tuple[Head, Describe, Sequence[Use]]] = deque([(self.head, str, ())], _KEPT)
        self._drift = 0  # by how much the two ranks' bits differed at `confirmed`
        self._claim: Head | None = None  # a head of the next rank's, which this one has yet to reach
        self._awaited: deque[Reading] = deque()

    def add(self, digest: int, describe: Describe, uses: Sequence[Use] = ()) -> None:
        length, chain, bits = self.head
        if uses:
            bits += hash((length, *[use.value[:2] for use in uses]))
        head = Head(length + 1, hash((chain, digest)), bits)
        self._entries.append((head, describe, uses))
        self.head = head

    def add_later(self, reading: Reading) -> None:
        """For values that are on their way from a device. A ledger takes entries in one of the two ways only."""
        self._awaited.append(reading)

    def catch_up(self, may_wait: bool) -> None:
        while self._awaited and (entries := self._awaited[0](may_wait)) is not None:
            for entry in entries:
                self.add(*entry)
            self._awaited.popleft()

    def since(self, length: int) -> list[tuple[Head, Describe, Sequence[Use]]]:
        """The entries from that one on, as far as they are kept."""
        entries = list(self._entries)
        return entries[max(length - entries[0][0].length, 0) :]

    def agrees_with(self, head: Head) -> bool:
        """As far as both have come. A rank that is always ahead is checked at the head that it showed first."""
        for theirs in filter(None, (self._claim, head)):
            if theirs.length > self.head.length:
                self._claim = self._claim or theirs
                break
            if theirs.length > self.confirmed and (own := self.since(theirs.length)[0][0]).length == theirs.length:
                if own.chain != theirs.chain:
                    return False
                if own.bits - theirs.bits == self._drift and not self.is_asking:
                    self.cleared = theirs.length
                self.confirmed, self._drift = theirs.length, own.bits - theirs.bits
            elif theirs.length > self.confirmed:  # that entry is no longer kept
                self.cleared = self.confirmed = theirs.length
            self._claim = None
        return True

    @property
    def is_asking(self) -> bool:
        return self.cleared < self.confirmed

    def compare(self, values: Sequence[Any]) -> list[tuple[Gap, Use]]:
        """Where the `values` of the next rank's page have other bits than this rank's."""
        if not (self.is_asking and values):
            return []
        theirs, stop, found = dict(values), min(self.confirmed, values[-1][0]), []
        for head, _, uses in self.since(self.cleared + 1):
            if head.length <= stop and head.length in theirs:
                widest = widest_gap([use.value for use in uses], list(map(Value.from_json, theirs[head.length])))
                found += [(widest[0], uses[widest[1]])] if widest else []
        self.cleared = max(self.cleared, stop)
        return found

    def page(self, previous: Page) -> Page:
        """Also forgets the entries that both ranks are done with, since values take memory."""
        while self._entries[0][0].length < min(self.cleared, previous.cleared):
            self._entries.popleft()
        is_offering, values = previous.cleared < self.offered, []
        if self.head.bits and (is_offering or previous.is_asking):
            shown = self.since(previous.cleared + 1)[: None if is_offering else _SHOWN]
            values = [(head.length, [use.value.to_json() for use in uses]) for head, _, uses in shown]
        return Page(self.head, self.cleared, self.is_asking, values)


def ledger_for(here: World, name: str, ranks: Sequence[int]) -> Ledger:
    auditor = _auditors.get(None) or _auditors.setdefault(None, Auditor(here))
    if name not in auditor.ledgers:
        auditor.ledgers[name] = Ledger(here.rank, ranks)
    return auditor.ledgers[name]


def publish() -> None:
    """Once all ranks have called this, `check` covers all that they have done. It may wait for the device."""
    if auditor := _auditors.get(None):
        auditor.tick(is_final=True)


def check() -> None:
    """Raises if this rank and the next differ, or if any two have been found to."""
    if auditor := _auditors.get(None):
        auditor.settle(0)


def finding() -> DisagreementError | None:
    """The error for the program to raise, if the ledgers have been found to differ."""
    auditor = _auditors.get(None)
    if auditor is None or auditor.report is None:
        return None
    auditor.is_raised = True
    return DisagreementError(auditor.report)


def settle() -> None:
    """`check`, for a rank that is done. It gives the next ranks a moment to come as far."""
    if auditor := _auditors.get(None):
        auditor.settle(_SETTLE_SECONDS)


class Auditor:
    """The thread that compares this rank's ledgers with other ranks'."""

    def __init__(self, here: World) -> None:
        self.ledgers: dict[str, Ledger] = {}
        self.is_raised = False  # whether the program has met the disagreement
        self._world, self._pid = here, os.getpid()
        self._seconds = 0.25 if here.size <= 64 else 0.75
        self._turn = threading.Lock()
        self._published: dict[str, Page] = {}
        self._warned: set[str] = set()  # about these lines
        self._created: set[str] = set()
        self._alarm: Any = None
        self.report: str | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardwise-auditor", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def tick(self, is_final: bool = False) -> bool:
        """Returns whether the store has answered. A final one waits for the device, and leaves no need to ask."""
        with self._turn:
            ledgers = dict(self.ledgers)
            for ledger in ledgers.values():
                ledger.catch_up(may_wait=is_final)
                if is_final:
                    ledger.offered = ledger.head.length
            if self.report is None and not self._world.peers.use_store(lambda store: self._audit(store, ledgers)):
                return False
            if self.report is not None:
                self._world.fail(DisagreementError(self.report))
            return True

    def settle(self, seconds: float) -> None:
        start = time.monotonic()
        while True:
            has_answered, waited = self.tick(is_final=True), time.monotonic() - start
            if self.report is not None or (self._alarm and waited > _SETTLE_SECONDS):
                self.is_raised = True
                raise DisagreementError(self.report or _unexplained(*self._alarm[1:3]))
            is_confirmed = all(each.confirmed >= each.head.length for each in self.ledgers.values())
            asking = [each for each in self.ledgers.values() if each.is_asking]
            if has_answered and not (self._alarm or asking) and (is_confirmed or waited >= seconds):
                return
            if has_answered and asking and waited > _ANSWER_SECONDS:
                self.is_raised = True
                raise DisagreementError(_unexplained(self._world.rank, asking[0].next))
            if not has_answered and (waited > _SETTLE_SECONDS or self._world.peers.store is None):
                if seconds:  # its host has finished already
                    for ledger in asking:
                        warnings.warn(_unmeasured(self._world.rank, ledger), RoundingWarning, stacklevel=1)
                    return
                raise CommunicationError("The ranks cannot compare their collectives: the job's store does not answer.")
            time.sleep(0.01 + waited / 10)

    def _audit(self, store: dist.Store, ledgers: dict[str, Ledger]) -> bool:
        rank = self._world.rank
        keys = [_ALARM, _REPORT, *{f"ledger/{other}" for x in ledgers.values() for other in (x.next, x.previous)}]
        for key in set(keys) - self._created:  # reading a key that is missing would wait for it
            store.compare_set(key, "", "null")
            self._created.add(key)
        found = dict(zip(keys, map(json.loads, store.multi_get(keys))))

        def page_of(other: int, name: str) -> Page:
            return Page(*(found[f"ledger/{other}"] or {}).get(name, ()))

        self._alarm, self.report, report = found[_ALARM], found[_REPORT], None
        if self.report is None and self._alarm is not None and self._alarm[2] == rank:
            report = _first_difference(ledgers[self._alarm[0]], *self._alarm[1:])
        for name, ledger in ledgers.items() if self._alarm is None else ():
            theirs = page_of(ledger.next, name)
            if not ledger.agrees_with(Head(*theirs.head)):
                shown = [(head, describe()) for head, describe, _ in ledger.since(ledger.confirmed)[:_SHOWN]]
                self._alarm = json.loads(
                    store.compare_set(_ALARM, "null", json.dumps([name, rank, ledger.next, shown]))
                )
                break
            for gap, use in ledger.compare(theirs.values):
                report = report or self._judge(gap, use, ledger.next)
        if report is not None:
            self.report = json.loads(store.compare_set(_REPORT, "null", json.dumps(report)))
        pages = {name: ledger.page(page_of(ledger.previous, name)) for name, ledger in ledgers.items()}
        if pages != self._published:
            store.set(f"ledger/{rank}", json.dumps(pages))
            self._published = pages
        return True

    def _judge(self, gap: Gap, use: Use, other: int) -> str | None:
        """The report, if it is an error that the `other` rank has other bits."""
        rank = self._world.rank
        if gap.excess > 1:
            amount = f" by about {gap.relative:.1%}, and rounding explains {gap.tolerance:.2%}"
            theirs = f"{PLAIN} tensor in its place differs from that{amount if math.isfinite(gap.relative) else ''}"
            return f"{disagreement((rank, other), (use.describe().encode(), theirs.encode()))} {_EQUALIZE}\n{_LATER}"
        if use.place not in self._warned:
            message = (
                f"Ranks {rank} and {other} have different bits in {use.describe()}. It counts as replicated. They "
                f"differ by about {gap.relative:.0e} of its size, which the rounding of a GPU's kernels may explain. "
                f"If it does not, the results are wrong. {_EQUALIZE} To raise instead, use shardwise.checked(), or "
                "warnings.filterwarnings('error', '.*have different bits')."
            )
            try:
                warnings.warn(message, RoundingWarning, stacklevel=1)
            except RoundingWarning:  # this may not be the program's thread
                return f"{message}\n{_LATER}"
            self._warned.add(use.place)
        return None

    def _run(self) -> None:
        peers, unanswered = self._world.peers, 0
        while self.report is None and not self._stopped.wait(self._seconds):
            if peers.store is None or peers.failure is not None or _auditors.get(None) is not self:
                return
            self.tick()
            unanswered += self._alarm is not None
            if self.report is None and unanswered * self._seconds > _SETTLE_SECONDS:  # the other rank is gone
                self.report = _unexplained(*self._alarm[1:3])
                self.tick()
        if not self._stopped.wait(_PRINT_SECONDS) and not self.is_raised:
            os.write(2, f"shardwise: {self.report}\n".encode(errors="replace"))
        if not self._stopped.wait(_EXIT_SECONDS) and not self.is_raised:
            world.monitor.exit(DisagreementError(self.report))

    def _at_exit(self) -> None:
        """A script may end before its last calls have been compared."""
        if os.getpid() != self._pid:
            return
        self._stopped.set()
        self._thread.join(_SETTLE_SECONDS)
        if _auditors.get(None) is self and not (self.is_raised or hasattr(sys, "last_value")):
            try:
                self.settle(_SETTLE_SECONDS)
            except DisagreementError as error:
                world.monitor.exit(error)


def _first_difference(ledger: Ledger, other: int, rank: int, shown: list[Any]) -> str:
    """`shown` begins with the last entry that the two ranks agreed on."""
    entries = {head.length: (head, describe) for head, describe, _ in ledger.since(0)}
    for index, (theirs, description) in enumerate([(Head(*head), text) for head, text in shown if head[0] in entries]):
        own, describe = entries[theirs.length]
        if index and own.chain != theirs.chain:
            calls = sorted([(other, description.encode()), (rank, describe().encode())])
            return f"{disagreement(*zip(*calls))}\n{_LATER}"
    return _unexplained(other, rank)


def _unexplained(*ranks: int) -> str:
    return (
        f"Ranks {sorted(ranks)} disagree about one of their latest collectives. Look for a branch on the rank. "
        "Under shardwise.checked(), the call raises at once, with each rank's line."
    )


def _unmeasured(rank: int, ledger: Ledger) -> str:
    places = {use.place for _, _, uses in ledger.since(ledger.cleared + 1) for use in uses}
    return (
        f"Ranks {rank} and {ledger.next} have different bits in a plain tensor that counts as replicated, at one of "
        f"{sorted(places)}. The job ended before they could tell whether rounding explains it. {_EQUALIZE}"
    )
