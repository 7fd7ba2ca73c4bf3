"""Following a loss back to the reductions that it is made of, for those that no loss function of PyTorch's takes.

    errors[valid].mean()                    a mean of `valid.sum()` things, which the batch's values decide
    (errors * valid).sum() / valid.sum()    the same, as a sum with that divisor
    fused(hidden, labels) + 0.1 * z.mean()  an opaque piece, and a mean by rows, which the shapes decide
    (load * probabilities.mean(0)).sum()    a statistic of the microbatch, for which no weight is right

A piece's weight in each microbatch must be in proportion to what it was divided by.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardwise.base.arguments import Args, Kwargs, leaves
from shardwise.comm.job.caller import model_line
from shardwise.tensor.dtensor import DTensor, held_by

_REDUCES = frozenset(("sum", "nansum", "mean", "nanmean"))
_CONTRACTS = frozenset(("dot", "vdot", "inner", "matmul", "einsum", "tensordot", "linalg_vecdot"))
_NORMS = {"norm": 1, "linalg_norm": 1, "linalg_vector_norm": 1, "dist": 2}  # where each takes its order
_EXTREMES = frozenset(("max", "min", "amax", "amin", "logsumexp"))
_MULTIPLIES = frozenset(("mul", "rmul", "imul", "multiply"))
_DIVIDES = frozenset(("div", "truediv", "itruediv", "divide", "true_divide"))
_NEGATES = frozenset(("neg", "negative"))
_ADDS = frozenset(("add", "radd", "iadd", "sub", "rsub", "isub", "subtract"))
_KEEPS = frozenset(
    "to cpu float double half bfloat16 type type_as clone contiguous view view_as reshape squeeze unsqueeze flatten "  # noqa: SIM905
    "requires_grad".split()
)
_GUARDS = frozenset(("clamp", "clamp_min", "clip", "nan_to_num", "masked_fill", "where"))  # against 0 and NaN
_PICKS = frozenset(("getitem", "masked_select", "index_select"))
_SPREADS = frozenset(("var", "std"))
_UPDATES = frozenset(("add_", "sub_", "mul_", "div_", "__iadd__", "__isub__", "__imul__", "__itruediv__"))
_READS = frozenset(("item", "int", "float"))


class Origin(NamedTuple):
    """Of a number that one stage of a pipeline has computed. Only that stage knows its value and its pieces."""

    name: Hashable
    is_by_rows: bool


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
        guess: The line that divides by that multiple, if it could be a constant.
        order: Of a norm, which is a sum again when it is raised to that power.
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
    order: float | None = None

    def over_rows(self, is_guess: bool) -> Piece:
        return self if self.has_rows else self._replace(has_rows=True, guess=model_line() if is_guess else None)

    def times(self, factor: Any, exponent: int = 1) -> Piece:
        is_one = not isinstance(factor, Tensor) and factor == 1
        return self if is_one else self._replace(factors=(*self.factors, (factor, exponent)))

    def bent(self) -> Piece:
        is_reduction = self.kind in ("sum", "mean", "bent", "inner") and not self.is_columnwise
        if self.kind == "opaque" and not self.factors:  # as unknown as it was
            return self._replace(origin=None)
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
    def divisor(self) -> float:
        """0 if it is not known, or the piece does not count."""
        if not all(x and math.isfinite(x) for x, _ in self.factors):
            return 0.0
        return abs(math.prod(x**-exponent for x, exponent in self.factors))

    def addend(self) -> Tensor:
        """With its graph."""
        result: Tensor = self.value.sum() if self.value.ndim else self.value
        for factor, exponent in self.factors[self.applied :]:
            result = result * factor if exponent > 0 else result / factor
        return result


class _Notes(dict[int, tuple[Any, Any]]):
    """By tensor. One number is known by its address, since a sharded module returns an alias of it."""

    def of(self, tensor: Any) -> Any:
        if not self or not isinstance(tensor, Tensor):
            return ()
        address = _address_of(tensor)
        holder, note = self.get(address or id(tensor), (None, ()))
        return note if address or (holder is not None and holder() is tensor) else ()

    def put(self, tensor: Tensor, note: Any) -> None:
        address = _address_of(tensor)
        if note:  # a number is held, so that no other gets its address
            self[address or id(tensor)] = tensor if address else weakref.ref(tensor), note
        else:
            self.pop(address or id(tensor), None)


class Follower:
    """Hears of each call in one microbatch, which has `rows` of the batch's `all_rows`, along `dim`.

    Attributes:
        picked: Tensors whose first dim's size depends on the batch's values.
        masked: Integer tensors that a mask has changed. They are followed only if `follows_masks`.
    """

    def __init__(self, rows: int = 1, all_rows: int = 1, dim: int = 0, follows_masks: bool = False) -> None:
        self._rows, self._all_rows, self._dim, self._follows_masks = rows, all_rows, dim, follows_masks
        self._pieces, self._statistics, self.picked, self.masked = _Notes(), _Notes(), _Notes(), _Notes()
        self._counts = _Notes()  # numbers without a gradient that the microbatch's values have given
        self._read_counts: set[float] = set()
        self._inner = _Notes()  # the pieces that went into a tensor of many numbers
        self._totals = _Notes()  # sums and means without a gradient
        self._divisors = _Notes()  # the totals that a tensor has been divided by, as in `mask / mask.mean()`
        self._all_positions = _Notes()  # `arange(rows)`, which picks every row
        self.is_paused = self.is_in_stage = False

    def in_stage(self) -> Follower:
        """For a module that only one stage runs."""
        inner = Follower(self._rows, self._all_rows, self._dim)
        inner.is_in_stage = True
        return inner

    def pieces_of(self, tensor: Tensor) -> tuple[Piece, ...]:
        return self._find(tensor) or (Piece("opaque", tensor, origin=origin_of(tensor)),)

    def before(self, name: str, args: Args) -> Args:
        """The arguments to note for a call that is about to run. One in place would hide what its target was."""
        if name not in _UPDATES or not (args and isinstance(args[0], Tensor) and args[0].numel() == 1):
            return args
        if args[0].requires_grad and not self._find(args[0]):
            self._pieces.put(args[0], (Piece("opaque", args[0].clone(), origin=origin_of(args[0])),))
        starts_a_sum = not args[0].requires_grad and name.strip("_") in _ADDS and any(map(self._weight_of, args))
        return (0, *args[1:]) if starts_a_sum else args

    def _find(self, value: Any) -> tuple[Piece, ...]:
        found: tuple[Piece, ...] = self._pieces.of(value)
        return found if found and value.requires_grad else ()

    def note_count(self, count: Any) -> None:
        if isinstance(count, Tensor):
            self._counts.put(count, True)
        else:
            self._read_counts.add(count)

    def _is_count(self, x: Any) -> bool:
        return bool(x.ndim or self._counts.of(x)) if isinstance(x, Tensor) else x in self._read_counts

    def note_function(self, result: Tensor, scores: Tensor, has_labels: bool, is_mean: bool, count: Any) -> None:
        """Of a loss function that has reduced."""
        piece = Piece("sum", size=count if not has_labels else 1, is_counted=bool(self.picked.of(scores)))
        if is_mean and has_labels:
            piece = piece._replace(kind="mean", is_counted=True).times(count, -1)
        elif is_mean:
            piece = self._averaged(piece, count)
        elif has_labels and scores.ndim > 1:
            piece = piece._replace(size=scores.numel() // max(1, scores.shape[1]))
        self._keep_reduction(result, [piece._replace(kind="statistic") if self._statistics.of(scores) else piece])

    def note(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Of any other call. `name` has no underscores around it."""
        first = args[0] if args else None
        if self._follows_masks:
            self._follow_masks(first if name == "setitem" else result, leaves((args, kwargs)))
        if not isinstance(result, Tensor):
            if name in _READS and self._counts.of(first):
                self.note_count(result)
            elif name == "setitem" and (self._pieces or self._inner):
                self._mix(args[0], [x for x in (args[0], args[-1]) if self._find(x) or self._inner.of(x)])
                self._pieces.put(args[0], ())
            return
        if name == "arange":
            self._all_positions.put(result, result.numel() == self._rows)
        if self.picked or name in _PICKS:
            self._follow_picks(name, args, result)
        if self._totals or name in _REDUCES:
            self._follow_totals(name, args, result)
        is_number = result.numel() == 1
        if not result.requires_grad:
            if is_number and any(map(self._is_count, leaves(args))):
                self.note_count(result)
        elif name in _REDUCES and isinstance(first, Tensor) and first.ndim:
            self._reduce(name, first, args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis")), result)
        elif not result.ndim and (operand := self._collapsed(name, args)) is not None:
            self._collapse(name, operand, _order_of(name, args, kwargs), result)
        elif is_number or self._pieces or self._statistics or self._inner:
            operands = [x for x in leaves((args, kwargs)) if x.requires_grad]
            if not is_number:
                self._mix(result, operands)
            if is_number or any(map(self._find, operands)):
                pieces = self._combined(name, args, kwargs, operands, result)
                if result is first or not (is_number and self._find(result)):  # else a view of a piece
                    self._pieces.put(result, tuple(pieces))

    def _mix(self, result: Tensor, operands: list[Tensor]) -> None:
        """Among a row's own values, a mean by rows is only a statistic of the microbatch, as in `x - x.mean()`."""
        is_statistic = bool(operands) and all(self._statistics.of(x) or self._find(x) for x in operands)
        found = {id(piece): piece for x in operands for piece in (*self._find(x), *self._inner.of(x))}.values()
        whole = (x for x in found if x.value is not None and x.kind != "opaque" and not x.is_columnwise)
        self._inner.put(result, tuple(x for x in whole if is_statistic or x.is_counted))
        self._statistics.put(result, is_statistic)

    def _follow_masks(self, result: Any, operands: list[Tensor]) -> None:
        if isinstance(result, Tensor) and not result.is_floating_point():
            self.masked.put(result, any(x.dtype is torch.bool or self.masked.of(x) for x in operands))

    def _follow_picks(self, name: str, args: Args, result: Tensor) -> None:
        first = args[0] if args else None
        if not (result.ndim and isinstance(first, Tensor) and first.ndim):
            return
        indices = leaves(args[1:]) if name in _PICKS else ()
        takes_all = indices and self._all_positions.of(indices[0])  # as in `x[arange(len(x)), last]`
        if any(x.dtype is torch.bool or (x.ndim == 1 and not takes_all) for x in indices):
            self.picked.put(result, True)
            if not result.requires_grad:
                self.note_count(result.shape[0])
        elif self.picked.of(first) and (result.ndim == 1 or result.shape[0] == first.shape[0]):
            self.picked.put(result, True)

    def _follow_totals(self, name: str, args: Args, result: Tensor) -> None:
        """Weights that add up to 1 hide what a mean is divided by. That is followed while it stays a factor."""
        first = args[0] if args else None
        if not result.ndim:
            is_kept = (name in _KEEPS or name in _GUARDS or name in _ADDS) and self._totals.of(first)
            self._totals.put(result, not result.requires_grad and (name in _REDUCES or is_kept))
            return
        found: tuple[Tensor, ...] = ()
        if name in _MULTIPLIES:
            found = tuple(total for x in args for total in self._divisors.of(x))
        elif name in _GUARDS:
            found = max(map(self._divisors.of, args), key=len, default=())
        elif name in _DIVIDES and len(args) == 2:
            found = (*self._divisors.of(first), *filter(self._totals.of, args[1:]))
        elif name in _KEEPS or name in _NEGATES or name in _REDUCES:
            found = self._divisors.of(first)
        if found or result is first:
            self._divisors.put(result, found)

    def _collapsed(self, name: str, args: Args) -> Tensor | None:
        """The operand of a call that makes one number of many, and is not named after a sum or a mean."""
        if not (name in _CONTRACTS or name in _NORMS or name in _EXTREMES):
            return None
        operands = [x for x in leaves(args) if x.requires_grad and x.ndim]
        return operands[0] if operands and not any(map(self._find, operands)) else None

    def _collapse(self, name: str, operand: Tensor, order: float | None, result: Tensor) -> None:
        self._reduce("sum", operand, None, result)
        if name not in _CONTRACTS and order != 1:
            bent = [x.bent()._replace(order=order if x.kind == "sum" else None) for x in self._find(result)]
            self._pieces.put(result, tuple(bent))

    def _reduce(self, name: str, operand: Tensor, dims: Any, result: Tensor) -> None:
        """Reducing each row on its own is like any other work on it."""
        listed = dims if isinstance(dims, tuple | list) else [dims]
        given = [dim % operand.ndim for dim in listed if isinstance(dim, int)]
        if not result.numel() or (given and 0 not in given and self._dim not in given):
            self._mix(result, [operand])
            return
        count, is_columnwise = operand.numel() // result.numel(), 0 < len(given) < operand.ndim
        pieces = self._find(operand)
        has_no_rows = bool(pieces)  # they are summed already
        if not pieces:
            kind: Any = "statistic" if self._statistics.of(operand) else "sum"
            inner = [x._replace(kind="inner") if x.kind == "mean" else x for x in self._inner.of(operand)]
            is_counted = bool(inner or self.picked.of(operand))
            factors = tuple((total, -1) for total in self._divisors.of(operand))
            pieces = (Piece(kind, factors=factors, is_counted=is_counted, is_columnwise=is_columnwise), *inner)
        pieces = tuple(x._replace(size=x.size * count) if x.value is None else x for x in pieces)
        if name == "mean":  # over a stack of losses, that only scales them
            pieces = tuple(
                self._averaged(x, count, has_no_rows) if x.value is None else x.times(count, -1) for x in pieces
            )
        elif name == "nanmean" and result.numel() == 1:
            self.note_count(numbers := operand.isnan().logical_not().sum())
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
        if args and (name in _KEEPS or name in _REDUCES or name in _NEGATES):
            is_loss = _is_number(args[0]) and self._weight_of(args[0])
            pieces = self.pieces_of(args[0]) if is_loss and not result.ndim else self._find(args[0])
            return [x.times(-1) if name in _NEGATES else x for x in pieces]
        if (name in _MULTIPLIES or name in _DIVIDES) and len(args) == 2 and not kwargs:
            is_swapped = name in _MULTIPLIES and self._weight_of(args[1]) > self._weight_of(args[0])
            scaled, factor = args[::-1] if is_swapped else args
            if _is_number(factor) and self._weight_of(scaled) > 0 and self._weight_of(factor) < 2:
                pieces = self.pieces_of(scaled) if scaled.numel() == 1 else self._find(scaled)
                return [self._scaled(x, factor, 1 if name in _MULTIPLIES else -1) for x in pieces]
        if name == "stack" and all(map(_is_number, operands)):
            return [piece for x in operands for piece in self.pieces_of(x)]
        if name in _ADDS and len(args) == 2 and all(map(_is_number, args)):
            alpha = kwargs.get("alpha", 1)
            signs = (-alpha, 1) if name == "rsub" else (1, -alpha if "sub" in name else alpha)
            return [p.times(sign) for x, sign in zip(args, signs) if self._weight_of(x) for p in self.pieces_of(x)]
        if name in ("pow", "square") and args and len(norms := self._find(args[0])) == 1:
            power = args[1] if len(args) > 1 else kwargs.get("exponent", 2)
            if not isinstance(power, Tensor) and power == norms[0].order and not norms[0].factors:
                return [norms[0]._replace(kind="sum", value=result.clone(), order=None)]
        bent = [piece.bent() for x in operands for piece in self._find(x)] if result.numel() == 1 else []
        return bent or ([Piece("statistic", result)] if name in _SPREADS and not result.ndim else [])

    def _weight_of(self, value: Any) -> int:
        """2 for what holds a reduction, and 1 for anything else with a gradient, such as a learned scale."""
        if not (isinstance(value, Tensor) and value.requires_grad):
            return 0
        return 1 + any(x.kind not in ("opaque", "statistic") for x in self._find(value))

    def _scaled(self, piece: Piece, factor: Any, exponent: int) -> Piece:
        """A sum becomes a mean by a count or its reciprocal, or by a number that the microbatch's shapes may give."""
        is_tensor = isinstance(factor, Tensor)
        if piece.kind == "sum" or (piece.kind == "mean" and exponent < 0):
            if (exponent < 0 or is_tensor) and self._is_count(factor):
                piece = piece._replace(kind="mean", is_counted=True)
            elif exponent < 0 and not is_tensor:
                piece = piece.over_rows(is_guess=True) if self._counts_rows(factor, piece.size) else piece
                piece = piece._replace(kind="mean")
        return piece.times(factor, exponent)

    def _counts_rows(self, divisor: float, size: int) -> bool:
        """Whether the divisor of a sum of `size` things seems to grow with the rows, and to be no constant."""
        if divisor in (size, self._rows):
            return True
        if not divisor or divisor in (self._all_rows, size * self._all_rows / self._rows):
            return False
        return (divisor % self._rows if self._rows > 1 else size % divisor) == 0


def origin_of(value: Any) -> Origin | None:
    return getattr(value, "origin_of_number", None)


def _order_of(name: str, args: Args, kwargs: Kwargs) -> float | None:
    """Of a norm that is a root of a sum over all elements."""
    if name not in _NORMS:
        return None
    order = args[_NORMS[name]] if len(args) > _NORMS[name] else kwargs.get("p", kwargs.get("ord"))
    if order is None or order == "fro":
        return 2
    is_of_matrix = name == "linalg_norm" and args and args[0].ndim == 2
    return order if isinstance(order, int | float) and not is_of_matrix else None


def _address_of(tensor: Tensor) -> int:
    """Of one number. 0 for any other tensor, and on the meta device."""
    return held_by(tensor).data_ptr() if type(tensor) in (Tensor, DTensor) and tensor.numel() == 1 else 0


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def varying(losses: Sequence[Sequence[Piece]]) -> list[tuple[Piece, ...]]:
    """Each piece in all microbatches, unless any weights are right for it, as for a penalty on the parameters."""

    def is_constant(pieces: Sequence[Piece]) -> bool:
        return len({(piece.value, piece.divisor) for piece in pieces}) == 1 and pieces[0].value is not None

    return [pieces for pieces in zip(*losses) if any(x.divisor for x in pieces) and not is_constant(pieces)]
