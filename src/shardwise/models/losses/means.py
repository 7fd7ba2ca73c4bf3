"""Following a loss back to the reductions that it is made of, which become its pieces (`pieces.py`)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from shardwise.base.arguments import Args, Kwargs, leaves
from shardwise.comm.job.caller import model_line
from shardwise.models.losses import halves, names
from shardwise.models.losses.marks import Marks, Notes
from shardwise.models.losses.orderings import Orderings
from shardwise.models.losses.pieces import Piece, origin_of


class Follower:
    """Hears of each call in one microbatch, which has `rows` of the batch's `all_rows`, along `dim`."""

    def __init__(self, rows: int = 1, all_rows: int = 1, dim: int = 0, follows_masks: bool = False) -> None:
        self._rows, self._all_rows, self._dim = rows, all_rows, dim
        self.marks, self.orderings = Marks(rows, follows_masks), Orderings(rows, dim)
        self._pieces, self._statistics = Notes(), Notes()
        self._inner = Notes()  # the pieces that went into a tensor of many numbers
        self.spread: list[Piece] = []  # added sums, and scaled ones as in `errors + penalty / len(errors)`
        self.is_paused = self.is_in_stage = self._has_reduced = False

    def in_stage(self) -> Follower:
        """For a module that only one stage runs."""
        inner = Follower(self._rows, self._all_rows, self._dim)
        inner.is_in_stage = True
        return inner

    def pieces_of(self, tensor: Tensor) -> tuple[Piece, ...]:
        return self._find(tensor) or (Piece("opaque", tensor, origin=origin_of(tensor)),)

    def before(self, name: str, args: Args) -> Args:
        """The arguments to note for a call that is about to run. One in place would hide what its target was."""
        if name not in names.UPDATES or not (args and isinstance(args[0], Tensor) and args[0].numel() == 1):
            return args
        if args[0].requires_grad and not self._find(args[0]):
            self._pieces.put(args[0], (Piece("opaque", args[0].clone(), origin=origin_of(args[0])),))
        starts_a_sum = not args[0].requires_grad and name.strip("_") in names.ADDS and any(map(self._weight_of, args))
        return (0, *args[1:]) if starts_a_sum else args

    def _find(self, value: Any) -> tuple[Piece, ...]:
        found: tuple[Piece, ...] = self._pieces.of(value)
        return found if found and value.requires_grad else ()

    def note_function(self, result: Tensor, scores: Tensor, has_labels: bool, is_mean: bool, count: Any) -> None:
        """Of a loss function that has reduced."""
        piece = Piece("sum", size=count if not has_labels else 1, is_counted=bool(self.marks.picked.of(scores)))
        if is_mean and has_labels:
            piece = piece._replace(kind="mean", is_counted=True).times(count, -1)
        elif is_mean:
            piece = self._averaged(piece, count, bool(self.marks.sliced.of(scores)))
        elif has_labels and scores.ndim > 1:
            piece = piece._replace(size=scores.numel() // max(1, scores.shape[1]))
        self._keep_reduction(result, [piece._replace(kind="statistic") if self._statistics.of(scores) else piece])

    def note(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Of any other call. `name` has no underscores around it."""
        first = args[0] if args else None
        self.marks.note(name, args, kwargs, result)
        if name in halves.NAMES:
            halves.warn_if_halved(name, args, kwargs, result, self._rows, self._dim)
        if name == "setitem" and (self._pieces or self._inner):
            self._mix(args[0], [x for x in (args[0], args[-1]) if self._find(x) or self._inner.of(x)])
            self._pieces.put(args[0], ())
        if not (isinstance(result, Tensor) and result.requires_grad):
            return
        is_number = result.numel() == 1
        if name in names.REDUCES and isinstance(first, Tensor) and first.ndim:
            self._reduce(name, first, args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis")), result)
        elif not result.ndim and (operand := self._collapsed(name, args)) is not None:
            self._collapse(name, operand, _order_of(name, args, kwargs), result)
        elif is_number or self._pieces or self._statistics or self._inner:
            operands = [x for x in leaves((args, kwargs)) if x.requires_grad]
            if not is_number:
                self._mix(result, operands)
                self._scale_inner(name, args, result)
                if name in names.ADDS:
                    sums = (x for each in operands if each.numel() == 1 for x in self._find(each) if x.kind == "sum")
                    self.spread += (x._replace(is_added=True) for x in sums)
            if is_number or any(map(self._find, operands)):
                pieces = self._combined(name, args, kwargs, operands, result)
                if result is first or not (is_number and self._find(result)):  # else a view of a piece
                    self._pieces.put(result, tuple(pieces))

    def _mix(self, result: Tensor, operands: list[Tensor]) -> None:
        """Among a row's own values, a mean by rows is only a statistic of the microbatch, as in `x - x.mean()`."""
        is_statistic = bool(operands) and all(self._statistics.of(x) or self._find(x) for x in operands)
        found = {id(piece): piece for x in operands for piece in (*self._find(x), *self._inner.of(x))}.values()
        whole = (x for x in found if x.value is not None and x.kind != "opaque" and not x.is_columnwise)
        if not is_statistic:
            self.spread += (x for each in operands for x in self._find(each) if x.scaled_at and x.value is not None)
        self._inner.put(result, tuple(x for x in whole if is_statistic or x.is_counted))
        self._statistics.put(result, is_statistic)

    def _scale_inner(self, name: str, args: Args, result: Tensor) -> None:
        """A vector of losses may be scaled by the rows before it is summed, as in `(losses * len(x)).sum()`."""
        exponent = 1 if name in names.MULTIPLIES else -1 if name in names.DIVIDES else 0
        if exponent and len(args) == 2 and isinstance(args[1], int | float) and self._statistics.of(result):
            self._inner.put(result, tuple(self._scaled(x, args[1], exponent) for x in self._inner.of(result)))

    def _collapsed(self, name: str, args: Args) -> Tensor | None:
        """The operand of a call that makes one number of many, and is not named after a sum or a mean."""
        if not (name in names.CONTRACTS or name in names.NORMS or name in names.EXTREMES):
            return None
        operands = [x for x in leaves(args) if x.requires_grad and x.ndim]
        return operands[0] if operands and not any(map(self._find, operands)) else None

    def _collapse(self, name: str, operand: Tensor, order: float | None, result: Tensor) -> None:
        self._reduce("sum", operand, None, result)
        if name not in names.CONTRACTS and order != 1:
            bent = [x.bent(result)._replace(order=order if x.kind == "sum" else None) for x in self._find(result)]
            self._pieces.put(result, tuple(bent))

    def _reduce(self, name: str, operand: Tensor, dims: Any, result: Tensor) -> None:
        """Reducing each row on its own is like any other work on it."""
        listed = dims if isinstance(dims, tuple | list) else [dims]
        given = [dim % operand.ndim for dim in listed if isinstance(dim, int)]
        if not result.numel() or (given and 0 not in given and self._dim not in given):
            self._has_reduced = True
            self._mix(result, [operand])
            return
        count, is_columnwise = operand.numel() // result.numel(), 0 < len(given) < operand.ndim
        pieces = self._find(operand)
        is_guess = bool(pieces or self.marks.sliced.of(operand))  # the rows are summed already, or some are left out
        if not pieces:
            kind: Any = "statistic" if self._statistics.of(operand) else "sum"
            inner = [x._replace(kind="inner") if x.kind == "mean" else x for x in self._inner.of(operand)]
            is_counted = bool(inner or self.marks.picked.of(operand))
            factors = tuple((total, -1) for total in self.marks.divisors.of(operand))
            own = Piece(kind, factors=factors, is_counted=is_counted, is_columnwise=is_columnwise)
            pieces = (own._replace(is_second=self._has_reduced or is_columnwise), *inner)
        pieces = tuple(x._replace(size=x.size * count) if x.value is None else x for x in pieces)
        if name == "mean":  # over a stack of losses, that only scales them
            pieces = tuple(
                self._averaged(x, count, is_guess) if x.value is None else x.times(count, -1) for x in pieces
            )
        elif name == "nanmean" and result.numel() == 1:
            self.marks.note_count(numbers := operand.isnan().logical_not().sum())
            pieces = tuple(self._scaled(x, numbers, -1) for x in pieces)
        self._keep_reduction(result, pieces)
        has_sequence_first = result.numel() == self._rows and (self._dim or operand.shape[0] % self._rows)
        if is_columnwise and result.numel() == result.shape[-1] and not has_sequence_first:
            self._statistics.put(result, True)

    def _averaged(self, piece: Piece, count: int, is_guess: bool = False) -> Piece:
        if piece.kind in ("sum", "mean"):
            piece = (piece if count % self._rows else piece.over_rows(is_guess))._replace(kind="mean")
        return piece.times(count, -1)

    def _keep_reduction(self, result: Tensor, pieces: Iterable[Piece]) -> None:
        if result.numel() == 1:  # a copy, since the loss may go on in place
            pieces = [
                x._replace(value=result.clone(), applied=len(x.factors)) if x.value is None else x for x in pieces
            ]
        self._pieces.put(result, tuple(pieces))

    def _combined(self, name: str, args: Args, kwargs: Kwargs, operands: list[Tensor], result: Tensor) -> list[Piece]:
        if result.ndim and not any(map(self._find, operands)) and not (name == "stack" and result.ndim == 1):
            return []  # such as the one output of a single row
        if args and (name in names.KEEPS or name in names.REDUCES or name in names.NEGATES):
            is_loss = _is_number(args[0]) and self._weight_of(args[0])
            pieces = self.pieces_of(args[0]) if is_loss and not result.ndim else self._find(args[0])
            return [x.times(-1) if name in names.NEGATES else x for x in pieces]
        if (name in names.MULTIPLIES or name in names.DIVIDES) and len(args) == 2 and not kwargs:
            is_swapped = name in names.MULTIPLIES and self._weight_of(args[1]) > self._weight_of(args[0])
            scaled, factor = args[::-1] if is_swapped else args
            if _is_number(factor) and self._weight_of(scaled) > 0 and self._weight_of(factor) < 2:
                pieces = self.pieces_of(scaled) if scaled.numel() == 1 else self._find(scaled)
                return [self._scaled(x, factor, 1 if name in names.MULTIPLIES else -1) for x in pieces]
        if name == "stack" and all(map(_is_number, operands)):
            return [piece for x in operands for piece in self.pieces_of(x)]
        if name in names.ADDS and len(args) == 2 and all(map(_is_number, args)):
            alpha = kwargs.get("alpha", 1)
            signs = (-alpha, 1) if name == "rsub" else (1, -alpha if "sub" in name else alpha)
            return [p.times(sign) for x, sign in zip(args, signs) if self._weight_of(x) for p in self.pieces_of(x)]
        if name in ("pow", "square") and args and len(norms := self._find(args[0])) == 1:
            power = args[1] if len(args) > 1 else kwargs.get("exponent", 2)
            if not isinstance(power, Tensor) and power == norms[0].order and not norms[0].factors:
                return [norms[0]._replace(kind="sum", value=result.clone(), order=None)]
        if name in names.LIMITS and (limited := self._limited(name, args, kwargs, result)):
            return limited
        bent = [piece.bent(result) for x in operands for piece in self._find(x)] if result.numel() == 1 else []
        return bent or ([Piece("statistic", result)] if name in names.SPREADS and not result.ndim else [])

    def _limited(self, name: str, args: Args, kwargs: Kwargs, result: Tensor) -> list[Piece]:
        """The batch's mean lies between those of its parts. So a limit that changes none of them leaves it too."""
        tensors = leaves((args, kwargs))
        if len(tensors) != 1 or result is tensors[0] or result.numel() != 1 or result.is_meta:
            return []
        pieces = self.pieces_of(tensors[0])
        is_opaque = [x.kind for x in pieces] == ["opaque"]
        if not (name == "nan_to_num" or is_opaque or [x.is_mean for x in pieces] == [True]):
            return []
        if bool(result == tensors[0]):
            return [x._replace(is_guarded=True) for x in pieces]
        return [Piece("statistic", result)] if is_opaque else []

    def _weight_of(self, value: Any) -> int:
        """2 for what holds a reduction, and 1 for anything else with a gradient, such as a learned scale."""
        if not (isinstance(value, Tensor) and value.requires_grad):
            return 0
        return 1 + any(x.kind not in ("opaque", "statistic") for x in self._find(value))

    def _scaled(self, piece: Piece, factor: Any, exponent: int) -> Piece:
        """A sum becomes a mean by a count or its reciprocal, or by a number that the microbatch's shapes may give."""
        is_tensor = isinstance(factor, Tensor)
        if not is_tensor and not (exponent < 0 and self.marks.is_count(factor)):
            piece = piece.by_number(factor, exponent)
        elif is_tensor and not (factor.requires_grad or self.marks.is_count(factor)):
            piece = piece.scaled_here()
        if piece.is_mean or (piece.kind == "opaque" and piece.origin):
            piece = piece.rescaled(model_line() if self._may_follow_rows(factor, exponent) else None)
        if piece.kind == "sum" or (piece.kind == "mean" and exponent < 0):
            if (exponent < 0 or is_tensor) and self.marks.is_count(factor):
                piece, factor = piece._replace(kind="mean", is_counted=True), self.marks.zero_if_empty(factor)
            elif exponent < 0 and not is_tensor:
                piece = piece.over_rows(is_guess=True) if self._counts_rows(factor, piece.size) else piece
                piece = piece._replace(kind="mean")
        elif piece.kind == "bent" and exponent < 0 and not is_tensor and factor == self._rows != 1:
            piece = piece._replace(guess=model_line())  # as in `weight.norm() / len(x)`
        return piece.times(factor, exponent)

    def _may_follow_rows(self, factor: Any, exponent: int) -> bool:
        """Of a mean's factor, as in `loss * len(x)`."""
        if isinstance(factor, Tensor):
            return exponent > 0 if self.marks.is_count(factor) else not factor.requires_grad
        return factor == self._rows != 1 or (
            isinstance(factor, int) and (factor % self._rows == 0 if exponent > 0 else factor == self._rows)
        )

    def _counts_rows(self, divisor: float, size: int) -> bool:
        """Whether the divisor of a sum of `size` things seems to grow with the rows, and to be no constant."""
        if divisor in (size, self._rows):
            return True
        if not divisor or divisor in (self._all_rows, size * self._all_rows / self._rows):
            return False
        return (divisor % self._rows if self._rows > 1 else size % divisor) == 0


def _order_of(name: str, args: Args, kwargs: Kwargs) -> float | None:
    """Of a norm that is a root of a sum over all elements."""
    if name not in names.NORMS:
        return None
    order = args[names.NORMS[name]] if len(args) > names.NORMS[name] else kwargs.get("p", kwargs.get("ord"))
    if order is None or order == "fro":
        return 2
    is_of_matrix = name == "linalg_norm" and args and args[0].ndim == 2
    return order if isinstance(order, int | float) and not is_of_matrix else None


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)
