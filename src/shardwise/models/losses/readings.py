"""What a microbatch's calls of PyTorch's loss functions say that its loss is a mean of."""

from __future__ import annotations

import math
from typing import NamedTuple

from shardwise.models.losses.records import Record


class Reading(NamedTuple):
    """
    Attributes:
        divisors: One for each mean in the loss. Empty if it shows none, and None if it is no mean that we can tell.
        is_sum: None where a sum and a mean are the same, as for a single row.
        by_labels: It is a mean over the labels that count, and not over rows or all targets.
    """

    divisors: tuple[float, ...] | None = ()
    is_sum: bool | None = False
    by_labels: bool = False


def reading_of(record: Record, rows: int) -> Reading:
    """A cross-entropy of labels always decides. Another function may be an auxiliary loss, unless it is the whole."""
    entropies, loss = [term for term in record.terms if term.has_labels], record.loss
    if counts := tuple(term.count for term in entropies if term.reduction == "mean"):
        return Reading(counts, by_labels=True)
    if not (loss and math.isfinite(loss)):
        return Reading(by_labels=bool(entropies))
    terms = entropies or [x for x in record.terms if math.isclose(x.total, loss, rel_tol=record.precision)][:1]
    if not terms or (not entropies and terms[0].reduction == "none"):
        return Reading()
    if terms[0].reduction in ("mean", "batchmean"):
        return Reading((terms[0].count,))
    count, size = sum(term.count for term in terms), sum(term.size for term in terms)
    found = sum(term.total for term in terms) / loss  # what the model has divided by itself
    divisor = min((count, size, rows, 1), key=lambda each: abs(each - found))
    means = [piece for piece in record.pieces if piece.is_mean]
    is_counted = any(piece.is_counted for piece in means)
    is_chance = divisor != count and (is_counted or (means and divisor == 1 and rows > 1))  # a scale undid the divisor
    if is_chance or not math.isclose(divisor, found, rel_tol=record.precision):  # it is scaled, or has other addends
        return Reading(by_labels=is_counted) if means else Reading(None)
    is_sum = None if divisor == 1 and 1 in (count, rows) else divisor == 1
    return Reading((divisor,), is_sum, by_labels=bool(entropies) and divisor == count and not is_sum)
