"""Sets of indices along one dim, as runs.

Invariant: runs are half-open, non-empty, ascending, and never touch.
"""

from collections.abc import Iterable

Run = tuple[int, int]
Runs = tuple[Run, ...]


def span(start: int, stop: int) -> Runs:
    return ((start, stop),) if stop > start else ()


def coalesce(runs: Iterable[Run]) -> Runs:
    """Restores the invariant for ascending runs that may be empty or touch."""
    merged: list[Run] = []
    for start, stop in runs:
        if stop <= start:
            continue
        if merged and merged[-1][1] == start:
            merged[-1] = (merged[-1][0], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)


def length(runs: Runs) -> int:
    if len(runs) == 1:
        return runs[0][1] - runs[0][0]
    return sum([stop - start for start, stop in runs])


def count_below(runs: Runs, index: int) -> int:
    """How many of the indices are smaller than `index`: its local position, if it is one of them."""
    return sum([min(stop, index) - start for start, stop in runs if start < index])


def intersect(left: Runs, right: Runs) -> Runs:
    common = []
    i = j = 0
    while i < len(left) and j < len(right):
        start, stop = max(left[i][0], right[j][0]), min(left[i][1], right[j][1])
        if start < stop:
            common.append((start, stop))
        if left[i][1] <= right[j][1]:
            i += 1
        else:
            j += 1
    return tuple(common)


def product(outer: Runs, inner: Runs, inner_size: int) -> Runs:
    """The flat indices `o * inner_size + i` for each `o` in `outer` and `i` in `inner`."""
    if inner == span(0, inner_size):
        return coalesce((start * inner_size, stop * inner_size) for start, stop in outer)
    return coalesce(
        (row * inner_size + start, row * inner_size + stop)
        for rows in outer
        for row in range(*rows)
        for start, stop in inner
    )
