"""What a microbatch's loss is a mean of, as its calls of PyTorch's loss functions and its reductions show it."""

from __future__ import annotations

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import Args, Kwargs
from shardwise.base.errors import ShardwiseValueError
from shardwise.models.losses.means import Follower
from shardwise.models.losses.orderings import Ordering
from shardwise.models.losses.pieces import Origin, Piece, origin_of
from shardwise.tensor.dtensor import DTensor

TRIAL = -1  # the index of a part that adds no gradient
_ENTROPIES = (F.cross_entropy, F.nll_loss)
_WEIGHTED = (F.mse_loss, F.l1_loss)  # with weights, their mean divides by the sum of those
_BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_FUNCTIONS = frozenset(
    value
    for name, value in vars(F).items()
    if name.endswith("_loss") or name.startswith(("cross_entropy", "binary_cross_entropy", "kl_div"))
)


class Term(NamedTuple):
    """One call. Its numbers are tensors until `Recorder.read`, so that the host waits for a device only once.

    Attributes:
        count: What the reduction "mean" divides by.
        size: The number of targets, with those that are ignored.
        targets: If the recorder keeps them: their values, the one that is ignored, and the classes' weights.
        is_masked: A mask may have changed them, which one microbatch need not show.
    """

    has_labels: bool
    reduction: str
    total: Any
    count: Any
    size: int
    targets: tuple[list[int], int, tuple[float, ...] | None] | None = None
    is_masked: bool = False


class Record(NamedTuple):
    """Of one microbatch.

    Attributes:
        numbers: In a pipeline, by their names, the pieces of the numbers that a stage has computed.
        loss: None on a stage that has not computed it.
        precision: How far rounding may have moved the loss, relative to it.
        coarsest: The same for the coarsest floats that it was computed from. Only a trial notes that.
        spread: The scaled numbers and added sums that went into larger tensors.
    """

    terms: list[Term]
    numbers: dict[Hashable, tuple[Piece, ...]]
    loss: Any = None
    precision: float = 1e-4
    pieces: tuple[Piece, ...] = ()
    orderings: frozenset[Ordering] = frozenset()
    coarsest: float = 0.0
    spread: tuple[Piece, ...] = ()

    @property
    def addends(self) -> list[Piece]:
        """The pieces for which some weights are right."""
        return [piece for piece in self.pieces if piece.kind != "statistic"]

    @staticmethod
    def joined(records: Sequence[Record]) -> Record:
        """From each stage's."""
        last = next((record for record in records if record.loss is not None), records[0])
        numbers = {name: pieces for record in records for name, pieces in record.numbers.items()}
        pieces = tuple(inner for piece in last.pieces for inner in _opened(piece, numbers))
        terms = [term for record in records for term in record.terms]
        orderings = frozenset(x for record in records for x in record.orderings)
        spread = tuple(inner for piece in last.spread for inner in _opened(piece, numbers))
        return last._replace(terms=terms, numbers=numbers, pieces=pieces, orderings=orderings, spread=spread)


def _opened(piece: Piece, numbers: dict[Hashable, tuple[Piece, ...]]) -> Iterator[Piece]:
    """What a number from some stage is made of. All of that has had one weight."""
    found = numbers.get(piece.origin.name) if piece.origin else None
    if not found or piece.kind != "opaque":
        yield piece._replace(value=found[0].value) if found and piece.value is None else piece
        return
    for inner in (x for each in found for x in _opened(each, numbers)):
        kind = "inner" if inner.is_by_rows and not piece.is_by_rows else inner.kind
        marked = inner.rescaled(piece.guess) if inner.is_mean and piece.mean_at is not None else inner
        scale = inner.scale * (piece.scale if inner.is_mean else 1)
        marked = marked._replace(scaled_at=piece.scaled_at or inner.scaled_at, scale=scale)
        marked = marked._replace(is_near_size=piece.is_near_size or inner.is_near_size)
        yield marked._replace(kind=kind, factors=(*inner.factors, *piece.factors))


class Recorder(torch.overrides.TorchFunctionMode):
    """`value_of` gives the tensor that an operand stands for, or None if another stage has it.

    `is_outside` tells a tensor that the stages could read only together, such as one computed from a bare parameter.

    Attributes:
        blocks: The modules of a pipeline that are followed inside, since they give numbers. None for all.
    """

    def __init__(self, value_of: Callable[[Any], Any], is_outside: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._value_of, self._is_outside = value_of, is_outside
        self._records: dict[int, Record] = {}
        self.index, self.keeps_targets = 0, False
        self.follower = self._between_blocks = Follower()
        self.blocks: Container[str] | None = None
        self._coarsest = 0.0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token, self._between_blocks = _recorder.set(self), self.follower
        try:
            with self:
                yield
        finally:
            _recorder.reset(token)
            self._between_blocks = Follower()

    @contextlib.contextmanager
    def following(self, follower: Follower | None) -> Iterator[None]:
        """None for the code that all stages run."""
        before, self.follower = self.follower, follower or self._between_blocks
        try:
            yield
        finally:
            self.follower = before

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if is_dynamo_compiling() or torch_private.has_fake_mode():  # a backend may trace at the first call
            return func(*args, **(kwargs or {}))
        if func in _WEIGHTED and kwargs and kwargs.get("weight") is not None and _reduction_in(kwargs) == "mean":
            with self:
                return _by_hand(func, args, kwargs["weight"])
        if func in _BINARY and kwargs and self.follower.marks.divisors.of(kwargs.get("weight")):
            with self:
                return _with_weights_apart(func, args, kwargs)
        if transforms.is_active() or (self.follower.is_paused and func not in _FUNCTIONS):
            return func(*args, **(kwargs or {}))
        follower, name = self.follower, getattr(func, "__name__", "")
        noted = follower.before(name, args)
        result = func(*args, **(kwargs or {}))
        follower.orderings.note(name.strip("_"), args, kwargs or {}, result)
        if self.index == TRIAL and isinstance(result, Tensor) and result.requires_grad:
            self._coarsest = max(self._coarsest, torch.finfo(result.dtype).eps)
        if func not in _FUNCTIONS:
            follower.note(name.strip("_"), noted, kwargs or {}, result)
            return result
        options, count = kwargs or {}, None
        reduction, has_labels = _reduction_in(options), func in _ENTROPIES and not args[1].is_floating_point()
        if (value := self._value_of(result)) is not None and value.requires_grad and not value.is_meta:
            with torch.no_grad():
                term = self._term(func, args, options, value)
            is_masked = has_labels and (follower.is_in_stage or bool(follower.marks.masked.of(args[1])))
            self._record().terms.append(term._replace(is_masked=is_masked))
            count = term.count
        if follower.is_paused or not result.requires_grad:
            return result
        if reduction == "none":
            follower.marks.picked.put(result, follower.marks.picked.of(args[0]))
        else:  # every stage of a pipeline notes the same, though only one has the values
            count = count if has_labels else _size(func, args[0], reduction)
            follower.note_function(result, args[0], has_labels, reduction != "sum", count)
        return result

    def _term(self, func: Any, args: Args, options: Kwargs, result: Tensor) -> Term:
        """These functions hand on their operands by position, and their options by name."""
        reduction, total = _reduction_in(options), result.sum(dtype=torch.float32)
        if func not in _ENTROPIES or args[1].is_floating_point():
            size = _size(func, args[0], reduction)
            return Term(False, reduction, total, size, size)
        target, weight, ignored = self._value_of(args[1]), self._value_of(options["weight"]), options["ignore_index"]
        counted = target != ignored
        if weight is not None:
            counted = weight[target.where(counted, 0)] * counted
        term = Term(True, reduction, total, counted.sum(dtype=torch.float32), target.numel())
        if not self.keeps_targets:
            return term
        return term._replace(
            targets=(target.flatten().tolist(), ignored, weight if weight is None else (*weight.tolist(),))
        )

    def _record(self) -> Record:
        return self._records.setdefault(self.index, Record([], {}))

    def _update(self, **fields: Any) -> None:
        self._records[self.index] = self._record()._replace(**fields)

    def _note_orderings(self, number: Tensor) -> None:
        if found := self.follower.orderings.of(number):
            self._update(orderings=self._record().orderings | found)

    def note_loss(self, loss: Tensor) -> None:
        value = self._value_of(loss)
        if value is not None and value.is_floating_point() and not value.is_meta:
            precision = max(1e-4, 2 * torch.finfo(value.dtype).eps)
            pieces = tuple(map(self._detached, self.follower.pieces_of(loss)))
            self._update(loss=value.detach().float().sum(), precision=precision, pieces=pieces, coarsest=self._coarsest)
            self._update(spread=tuple(map(self._detached, self.follower.spread)))
            self._note_orderings(loss)

    def note_number(self, name: Hashable, value: Tensor, remotes: Mapping[int, Any]) -> Origin:
        """On the stage that has computed it. `remotes` are the call's operands, by the ids of their values."""
        follower = self.follower if self.follower.is_in_stage else Follower()
        pieces = [
            x._replace(origin=origin_of(remotes.get(id(x.value)))) if x.kind == "opaque" else x
            for x in follower.pieces_of(value)
        ]
        self._record().numbers[name] = tuple(x.mapped(self._as_copy) for x in pieces)
        self._note_orderings(value)
        is_by_rows = [x.is_by_rows for x in pieces if x.kind not in ("sum", "bent")]  # those pass only as penalties
        return Origin(name, any(is_by_rows) and all(is_by_rows))

    def _as_copy(self, value: Any) -> Any:
        return number.clone() if isinstance(number := self._as_number(value), Tensor) else number

    def _detached(self, piece: Piece) -> Piece:
        """What is computed from bare parameters is the same in all microbatches, so any value but 0 will do."""
        is_outside = isinstance(piece.value, Tensor) and self._is_outside(piece.value)
        piece = piece if piece.kind == "opaque" else piece._replace(origin=origin_of(piece.value))
        return (piece._replace(value=1.0) if is_outside else piece).mapped(self._as_number)

    def _as_number(self, value: Any) -> Any:
        value = self._value_of(value)
        if not isinstance(value, Tensor):
            return value
        return None if self._is_outside(value) else value.detach().float().reshape(())

    def forget(self, index: int) -> None:
        self._records.pop(index, None)

    def read(self, indices: Sequence[int]) -> list[Record]:
        """With numbers in place of tensors."""
        records = [self._records.get(index, Record([], {})) for index in indices]
        numbers = [x for each in records for x in (each.loss, *(x for t in each.terms for x in (t.total, t.count)))]
        groups = (pieces for each in records for pieces in (each.pieces, each.spread, *each.numbers.values()))
        for piece in (x for pieces in groups for x in pieces):
            piece.mapped(numbers.append)
        alike: dict[Any, dict[int, Tensor]] = defaultdict(dict)  # a rank's own numbers must not count as replicas
        for x in (x for x in numbers if isinstance(x, Tensor)):
            alike[x.device_mesh.key if isinstance(x, DTensor) else None][id(x)] = x
        values: dict[int, float] = {}
        for tensors in alike.values():
            device = next(iter(tensors.values())).device
            values.update(zip(tensors, torch.stack([x.to(device) for x in tensors.values()]).tolist()))

        def number(x: Any) -> Any:
            return values.get(id(x), x)

        return [
            record._replace(
                terms=[term._replace(total=number(term.total), count=number(term.count)) for term in record.terms],
                numbers={name: tuple(piece.mapped(number) for piece in each) for name, each in record.numbers.items()},
                loss=number(record.loss),
                pieces=tuple(piece.mapped(number) for piece in record.pieces),
                spread=tuple(piece.mapped(number) for piece in record.spread),
            )
            for record in records
        ]


_recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("recorder", default=None)


@contextlib.contextmanager
def inside_a_stage(name: str, may_hold_loss: bool, is_compiled: Callable[[], bool]) -> Iterator[None]:
    """Only one stage runs this module, so it is followed apart. A mode slows each operator, so mostly it is off."""
    mode = torch_private.current_function_mode()
    if not isinstance(mode, Recorder):
        yield
        return
    inner = mode.follower.in_stage()
    inner.is_paused = not (mode.blocks is None or name in mode.blocks) or is_compiled()
    is_needed = may_hold_loss or mode.keeps_targets or not inner.is_paused
    with mode.following(inner), contextlib.nullcontext() if is_needed else torch_private.without_function_mode():
        yield


@contextlib.contextmanager
def in_a_hook() -> Iterator[None]:
    """All stages run a block's hooks, so they are followed as the code between the blocks is."""
    if (recorder := _recorder.get()) is None:
        yield
        return
    is_on = torch_private.current_function_mode() is recorder
    with recorder.following(None), contextlib.nullcontext() if is_on else recorder:
        yield


def note_number(name: Hashable, value: Tensor, remotes: Mapping[int, Any]) -> Origin | None:
    """For each result of a call in a pipeline. One number with a gradient may become an addend of the loss."""
    if value.ndim or not value.requires_grad or value.is_meta or (recorder := _recorder.get()) is None:
        return None
    return recorder.note_number(name, value, remotes)


def _reduction_in(options: Kwargs) -> str:
    """The deprecated `reduce` and `size_average` overrule it."""
    reduces, averages = options.get("reduce"), options.get("size_average")
    if reduces is None and averages is None:
        return str(options.get("reduction", "mean"))
    return "none" if reduces not in (None, True) else "mean" if averages in (None, True) else "sum"


def _by_hand(func: Any, args: Args, weight: Tensor) -> Tensor:
    """A weighted mean, in calls that show its divisor."""
    if weight.shape != args[0].shape:
        raise ShardwiseValueError(
            f"{func.__name__} needs a weight of its input's shape, and got {tuple(weight.shape)}."
        )
    return (func(*args, reduction="none") * weight).sum() / weight.sum()


def _with_weights_apart(func: Any, args: Args, options: Kwargs) -> Tensor:
    """In calls that show what the weights were divided by, as in `weight=mask / mask.mean()`."""
    unreduced = {"weight": None, "size_average": None, "reduce": None, "reduction": "none"}
    errors, reduction = func(*args, **{**options, **unreduced}) * options["weight"], _reduction_in(options)
    return errors if reduction == "none" else errors.sum() if reduction == "sum" else errors.mean()


def _size(func: Any, scores: Tensor, reduction: str) -> int:
    """In proportion to what the mean of a loss without labels divides by."""
    if func is F.ctc_loss:
        return scores.shape[1] if scores.ndim == 3 else 1
    return scores.shape[0] if reduction == "batchmean" and scores.ndim else scores.numel()
