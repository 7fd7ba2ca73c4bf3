"""A progress line for long saves and loads, on a terminal only."""

from __future__ import annotations

import sys
import time

QUIET_SECONDS = 1.0


class Progress:
    """Follows one rank's share of the work, which stands for the job's."""

    def __init__(self, title: str, total: int, wanted: bool = True) -> None:
        self._title, self._total, self._done = title, max(total, 1), 0
        self._active = wanted and sys.stderr is not None and sys.stderr.isatty()
        self._next, self._shown = time.monotonic() + QUIET_SECONDS, False

    def advance(self, count: int) -> None:
        self._done += count
        if self._active and time.monotonic() >= self._next:
            self._next, self._shown = time.monotonic() + 0.2, True
            share = min(self._done / self._total, 1)
            print(f"\r{self._title} [{'#' * int(share * 20):20}] {share:.0%}", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
