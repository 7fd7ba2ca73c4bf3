"""`Piece`: one addend of a loss, and what it was divided by.

    errors[valid].mean()                    a mean of `valid.sum()` things, which the batch's values decide
    (errors * valid).sum() / valid.sum()    the same, as a sum with that divisor
    fused(hidden, labels) + 0.1 * z.mean()  an opaque piece, and a mean by rows, which the shapes decide
    (load * probabilities.mean(0)).sum()    a statistic of the microbatch, for which no weight is right

A piece's weight in each microbatch must be in proportion to what it was divided by.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from shardwise.comm.job.caller import is_named_by_model, model_line


class Origin(NamedTuple):
    """Of a number that one stage of a pipeline has computed. Only that stage knows its value and its pieces."""

    name: Hashable
    is_by_rows: bool


_SIZES = frozenset({"len", "shape", "size", "numel", "nelement"})


class Piece(NamedTuple):
    """One addend of a loss. Its numbers are tensors until `Recorder.read`.

    Attributes:
        kind: "opaque" if no reduction was seen, and "bent" if a function that is not linear has followed one.
            An "inner" one is a mean that went into a larger tensor, so it can be checked and not weighted apart.
        value: The piece when it first was one number.
        factors: What the sum was multiplied by, each with the exponent 1 or -1.
        applied: How many of those are in `value`.
        size: How many elements were summed.
        is_counted: That number, or a divisor, depends on the batch's values.
        has_rows: A divisor is a multiple of the microbatch's rows.
        is_columnwise: It began as one sum for each column, as a statistic does.
        guess: The line that divides by that multiple, if it could be a constant. Or one that scales the finished mean
            by a number that could follow the rows.
        is_guarded: A `clamp` or the like has left it as it was, which it need not in another batch.
        order: Of a norm, which is a sum again when it is raised to that power.
        mean_at: How many factors it had when it was a mean already, and got another.
        scaled_at: The last line that scaled it by a number which may hide the rows, as `len(x) / total` does.
        is_second: It follows a reduction along some dims, which may have been misread as to the rows.
        is_near_size: The code that scaled it also reads a size.
        scale: The product of its Python factors since it was a mean.
        is_added: It is a sum that was added to each element of a larger tensor.
    """

    kind: Literal["sum", "mean", "opaque", "bent", "statistic", "inner"]
    value: Any = None
    factors: tuple[tuple[Any, int], ...] = ()
    applied: int = 0
    size: int = 1
    is_counted: bool = False
    has_rows: bool = False
    is_columnwise: bool = False
    guess: str | None = None
    origin: Origin | None = None
    is_guarded: bool = False
    order: float | None = None
    mean_at: int | None = None
    scaled_at: str | None = None
    is_second: bool = False
    is_near_size: bool = False
    scale: float = 1.0
    is_added: bool = False

    def over_rows(self, is_guess: bool) -> Piece:
        return self if self.has_rows else self._replace(has_rows=True, guess=model_line() if is_guess else None)

    def times(self, factor: Any, exponent: int = 1) -> Piece:
        is_one = not isinstance(factor, Tensor) and factor == 1
        return self if is_one else self._replace(factors=(*self.factors, (factor, exponent)))

    def rescaled(self, guess: str | None) -> Piece:
        """A mean that is about to get another factor."""
        if self.mean_at is not None:
            return self._replace(guess=guess or self.guess)
        return self._replace(mean_at=len(self.factors), guess=guess or (None if self.is_counted else self.guess))

    def by_number(self, factor: float, exponent: int) -> Piece:
        """One that is about to be scaled by a Python number."""
        is_finished = (self.is_mean or self.kind in ("opaque", "inner")) and factor
        return self.scaled_here()._replace(scale=self.scale * (factor**exponent if is_finished else 1))

    def scaled_here(self) -> Piece:
        return self._replace(scaled_at=model_line(), is_near_size=self.is_near_size or is_named_by_model(_SIZES))

    def bent(self, result: Tensor) -> Piece:
        is_reduction = self.kind in ("sum", "mean", "bent", "inner") and not self.is_columnwise
        if self.kind == "opaque" and not self.factors:  # as unknown as it was
            return Piece("opaque", result, origin=origin_of(result))
        return self._replace(kind="bent" if is_reduction else "statistic", order=None)

    def mapped(self, function: Callable[[Any], Any]) -> Piece:
        factors = tuple((function(x), exponent) for x, exponent in self.factors)
        return self._replace(value=function(self.value), factors=factors)

    @property
    def is_mean(self) -> bool:
        """Half a sum is none."""
        return self.kind == "mean" and (self.is_counted or self.has_rows)

    @property
    def is_by_rows(self) -> bool:
        if self.kind == "opaque":
            return self.origin is not None and self.origin.is_by_rows
        return self.kind == "mean" and not self.is_counted

    @property
    def may_be_penalty_per_row(self) -> bool:
        """Its value is from before a Python number divided it."""
        return self.kind in ("mean", "bent") and not (self.is_counted or self.applied)

    @property
    def divisor(self) -> float:
        """0 if it is not known, or the piece does not count."""
        if not all(x and math.isfinite(x) for x, _ in self.factors):
            return 0.0
        return abs(math.prod(x**-exponent for x, exponent in self.factors))

    @property
    def later_divisor(self) -> float:
        """Of the factors since it was a mean."""
        return 1.0 if self.mean_at is None else self._replace(factors=self.factors[self.mean_at :]).divisor

    @property
    def divisor_of_value(self) -> float:
        """Of the factors that are not in `value`."""
        return self._replace(factors=self.factors[self.applied :]).divisor

    @property
    def amount(self) -> float:
        """`addend`, once its numbers have been read. NaN if they are not known."""
        factors = self.factors[self.applied :]
        if self.value is None or not all(x or exponent > 0 for x, exponent in factors):
            return math.nan
        return float(self.value * math.prod(x**exponent for x, exponent in factors))

    def addend(self) -> Tensor:
        """With its graph."""
        result: Tensor = self.value.sum() if self.value.ndim else self.value
        for factor, exponent in self.factors[self.applied :]:
            result = result * factor if exponent > 0 else result / factor
        return result


def origin_of(value: Any) -> Origin | None:
    return getattr(value, "origin_of_number", None)


def varying(losses: Sequence[Sequence[Piece]]) -> list[tuple[Piece, ...]]:
    """Each piece in all microbatches, unless any weights are right for it, as for a penalty on the parameters."""

    def is_constant(pieces: Sequence[Piece]) -> bool:
        return len({(piece.value, piece.divisor) for piece in pieces}) == 1 and pieces[0].value is not None

    return [pieces for pieces in zip(*losses) if any(x.divisor for x in pieces) and not is_constant(pieces)]


def is_penalty(pieces: Sequence[Piece]) -> bool:
    """Whether a piece has one value in all microbatches, before it is scaled. One that is 0 shows nothing."""
    return len(pieces) > 1 and len({x.value for x in pieces}) == 1 and all(x.value and x.divisor for x in pieces)
