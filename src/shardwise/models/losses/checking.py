"""Whether the shares that the microbatches had are those that their records ask for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from shardwise.base.errors import ShardwiseValueError
from shardwise.models.losses.labels import normalized
from shardwise.models.losses.pieces import Piece, is_penalty, varying
from shardwise.models.losses.readings import Reading
from shardwise.models.losses.records import Record

NOT_IN_BATCH = "the loss takes a cross-entropy of targets that are not in the batch"
BY_HAND = "the loss reduces its terms in its own way, or is a sum over a single row"
NO_MEAN = "the loss or a part of it shows no mean, as a sum of your own, a root, or a fused loss without `labels`"
UNSEEN = "an addend of the loss is fused, compiled or no mean, and may count by labels, as {}, or by rows, as {}"
PER_ROW = "the loss divides a penalty by the number of rows, which is another in a microbatch"
SCALED_PENALTY = "the loss scales a penalty by a number that follows the rows, which is another in a microbatch, at {}"
WITH_SUM = "the loss adds a penalty to a sum, so each microbatch would add it again"
ADDED_SUM = "the loss adds a sum over the rows to each row, and that sum is another in a microbatch"
SKIPPED = "one without labels was left out, and the loss also has a mean over all rows"
OTHER_TERMS = "one has no labels for the first term of the loss, but has another term, such as a second head's"
UNLIKE = "their losses show other terms, as when compiled code hides them. Compile only the blocks if you can"
LATE = " The microbatches have added to .grad already, so call zero_grad() before you go on."


def due(readings: list[Reading]) -> list[float] | None:
    """The shares that the loss functions ask for. None if they do not show it."""
    if any(reading.divisors is None for reading in readings):
        raise cannot_tell(BY_HAND, is_late=True)
    if any(reading.is_sum for reading in readings):
        return [1.0] * len(readings)
    columns = [normalized(column) for column in zip(*(reading.divisors or () for reading in readings)) if any(column)]
    if not columns or all(reading.is_sum is None for reading in readings):
        return None
    if other := next((column for column in columns if not agree(column, columns[0])), None):
        both = f"{shown(columns[0])} and {shown(other)}"
        raise cannot_tell(f"the loss has two cross-entropies, which ask for the shares {both}", is_late=True)
    return columns[0]


def shows_no_mean(record: Record, reading: Reading, knows_opaque: Callable[[], bool]) -> bool:
    """`knows_opaque` says whether there is a rule for a piece that shows nothing."""
    if reading.divisors or reading.by_labels or not record.pieces or any(x.is_mean for x in record.pieces):
        return False
    is_empty_sum = not record.loss and any(term.reduction == "sum" for term in record.terms)
    return not (is_empty_sum or (knows_opaque() and any(x.kind == "opaque" for x in record.pieces)))


def check_pieces(
    records: list[Record],
    readings: list[Reading],
    shares: list[float],
    rows: list[float],
    has_whole_count: bool,
    knows_opaque: Callable[[], bool],
) -> None:
    """A mean that is taken by hand is not mended, since its divisor need not be a count. `rows` are shares too."""
    if not has_whole_count and any(shows_no_mean(*each, knows_opaque) for each in zip(records, readings)):
        raise cannot_tell(NO_MEAN, is_late=True)
    columns = varying([record.addends for record in records])
    is_opaque = columns and all(pieces[0].kind == "opaque" for pieces in columns)
    if is_opaque and not (knows_opaque() or readings[0].divisors or readings[0].by_labels):
        raise cannot_tell(NO_MEAN, is_late=True)  # the means are only penalties
    # An addend that shows nothing, not even a divisor, is a mean over the labels only if no other one is.
    addends = columns if len(records) > 1 else [(x,) for x in records[0].addends]
    by_labels = [pieces for pieces in addends if pieces[0].kind == "opaque" or pieces[0].is_counted]
    is_unseen = any(x[0].kind == "opaque" and len({piece.divisor for piece in x}) == 1 for x in by_labels)
    if is_unseen and len(by_labels) > 1 and not agree(shares, rows):
        raise cannot_tell(UNSEEN.format(shown(shares), shown(rows)), is_late=True)
    for pieces in columns:
        check_penalty(pieces)
        first, divisors = pieces[0], [piece.divisor for piece in pieces]
        # An earlier stage's sum may be a penalty, and a sum over the whole batch's count is a mean.
        if first.kind == "opaque" or (not first.is_mean and (first.value is None or has_whole_count)):
            if len(set(divisors)) == 1:
                continue
        elif not all(piece.is_mean or piece.kind == "inner" for piece in pieces):
            raise cannot_tell(NO_MEAN, is_late=True)
        weights = normalized([row if x.is_by_rows else share for x, row, share in zip(pieces, rows, shares)])
        if not agree(column := normalized(divisors), weights):
            cause = f"a mean in the loss asks for the shares {shown(column)}, and not {shown(weights)}"
            raise cannot_tell(cause, is_late=True)


def check_sums(records: list[Record]) -> None:
    """A scaled mean may look like a sum, and so does a sum under a limit that only the whole batch's would reach."""
    has_mean = any(piece.is_mean for record in records for piece in record.pieces)
    if has_mean or any(pieces[0].kind == "bent" for pieces in varying([record.addends for record in records])):
        raise cannot_tell(BY_HAND, is_late=True)
    penalties = list(map(is_penalty, zip(*(record.addends for record in records))))
    if any(penalties) and not all(penalties):  # a small one passes as rounding in the loss's value
        raise cannot_tell(WITH_SUM, is_late=True)


def check_penalty(pieces: Sequence[Piece]) -> None:
    """Of a piece that varies. A sum over the rows would have changed with their number."""
    if is_penalty(pieces) and all(x.may_be_penalty_per_row for x in pieces):
        raise cannot_tell(PER_ROW, is_late=True)


def check_scales(losses: Iterable[Sequence[Piece]]) -> None:
    """A penalty needs the same factors in all parts."""
    for pieces in filter(is_penalty, zip(*losses)):
        if not all(agree([x.divisor_of_value], [pieces[0].divisor_of_value]) for x in pieces):
            raise cannot_tell(SCALED_PENALTY.format(pieces[0].scaled_at), is_late=True)


def check_added_sums(losses: Iterable[Sequence[Piece]]) -> None:
    """Only a penalty may be added to each row, as it is the same in all parts."""
    for pieces in zip(*losses):
        if all(x.is_added and x.divisor for x in pieces) and len({repr(x.value) for x in pieces}) > 1:
            raise cannot_tell(ADDED_SUM, is_late=True)


def check_orderings(records: Iterable[Record]) -> None:
    """A line orders across rows if it orders more things in one part than in another."""
    lengths: dict[str, set[int]] = {}
    for record in records:
        for line in sorted({line for line, _ in record.orderings}):
            own = {length for each, length in record.orderings if each == line}
            if lengths.setdefault(line, own) != own:
                raise ShardwiseValueError(
                    f"The loss sorts or selects across the rows of a microbatch, at {line}, so the microbatches do not "
                    "add up to the whole batch. Pass microbatches=1. Or, if a selection within each microbatch will "
                    f"do, pass weight_fn=, which gives what a microbatch counts for.{LATE}"
                )


def agree(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(first, second))


def shown(shares: Sequence[float]) -> list[float]:
    return [round(share, 4) for share in shares]


def cannot_tell(cause: str, is_late: bool = False) -> ShardwiseValueError:
    return ShardwiseValueError(
        f"forward_backward cannot tell what each microbatch counts for: {cause}. Let the loss be a mean, and pass "
        f"weight_fn=, which gives the number of things that it is the mean of in a microbatch.{LATE if is_late else ''}"
    )
