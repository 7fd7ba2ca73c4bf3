"""What each microbatch's loss counts for in the whole batch's.

A pipeline starts backwards before all forwards are done, so the shares are predicted, by a rule that the first part
shows (`data/labels.py`). One part cannot show everything, and a later call may have another loss. So all parts are
watched (`data/losses.py`), and if the prediction was wrong they run again with the difference. A mean that the
loss takes by hand is only checked (`data/means.py`). One over all of a part's rows, such as a z-loss, is weighted by
rows, whatever the rest of the loss is. Parts of one size do not show whether a Python number that a sum is divided by
follows the rows, so that takes a trial with another size.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import operator
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.base.errors import ShardwiseValueError
from shardwise.models import inputs
from shardwise.models.data import labels, means
from shardwise.models.data.losses import Reading, Record, Recorder, reading_of
from shardwise.models.data.microbatches import Part, named
from shardwise.models.pp.remote import Remote
from shardwise.models.pp.stages import Stages
from shardwise.tensor.dtensor import seen_by_modes

_WHOLE_COUNT = "num_items_in_batch"  # Transformers divides the summed loss by it
_rules: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Learned]] = weakref.WeakKeyDictionary()
_findings: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Findings]] = weakref.WeakKeyDictionary()
TRIAL = -1  # the index of a part that adds no gradient

_NOT_IN_BATCH = "the loss takes a cross-entropy of targets that are not in the batch"
_BY_HAND = "the loss reduces its terms in its own way, or is a sum over a single row"
_NO_MEAN = "the loss or a part of it shows no mean, as a sum of your own, a root, or a fused loss without `labels`"
_CONSTANT = "the loss shows no mean, since it divides a sum by a number that does not follow the rows, at {}"
_UNTRIED = "the loss divides a sum by a number at {}, and its state forbids a trial of whether that follows the rows"
_UNSEEN = "an addend of the loss is fused, compiled or no mean, and may count by labels, as {}, or by rows, as {}"
_SKIPPED = "one without labels was left out, and the loss also has a mean over all rows"
_UNLIKE = "their losses show other terms, as when compiled code hides them. Compile only the blocks if you can"


class _Learned(NamedTuple):
    """
    Attributes:
        has_row_means: So a part without labels counts too.
        proven_for: The loss function, if the rule holds for it whatever the batch. Compiled code may then hide it.
        is_hidden: Compiled code has done so.
    """

    rule: labels.Rule
    has_row_means: bool
    proven_for: tuple[int, ...] | None
    is_hidden: bool = False


@dataclasses.dataclass
class _Findings:
    """They hold for a loss's code, whatever its rule.

    Attributes:
        lines: Those that divide by a number which follows the rows.
        blocks: The modules of a pipeline that have given a number with a gradient. None before the first call.
    """

    lines: set[str | None] = dataclasses.field(default_factory=lambda: {None})
    blocks: set[str] | None = None


class Shares:
    """
    Attributes:
        kind: What the rule is remembered by.
        values: None until the first part has shown the rule.
        has_two_sizes: The parts that have shown those guesses differ in size.
        guesses: The lines that divide by a number which is not yet known to follow the rows.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Any,
        parts: list[Part],
        dim: int,
        loss_fn: Any,
        weight_fn: Callable[[Any], Any] | None,
        stages: Stages | None,
    ) -> None:
        self.batch, self._model, self._parts, self._dim, self._stages = batch, model, parts, dim, stages
        names = tuple((name, x.ndim, x.is_floating_point()) for name, x in inputs.tensors_in(named(batch)))
        code, self._identity = _identify(loss_fn)
        self.kind = model.training, names, code
        self._whole_count = batch.get(_WHOLE_COUNT) if isinstance(batch, Mapping) and len(parts) > 1 else None
        self._recorder = Recorder(_value_of, lambda x: stages is not None and (stages.is_outside(x) or _is_weight(x)))
        self._findings = _findings.setdefault(model, {}).setdefault(self.kind, _Findings())
        self._recorder.blocks = self._findings.blocks
        self.guesses: set[str | None] = set()
        self.has_two_sizes = False
        learned = _rules.get(model, {}).get(self.kind)
        self._learned = None if learned and learned.is_hidden and learned.proven_for != self._identity else learned
        self._eager: int | None = None  # the part that showed the rule in this call
        self._row_shares = _normalized([len(part.rows) for part in parts])
        self.values: list[float] | None = None
        if len(parts) == 1:
            self.values = [1.0]
        elif weight_fn is not None:
            self.values = _normalized([_as_weight(weight_fn(part.batch)) for part in parts])
        elif self._whole_count is not None:
            self.values = self._by(labels.rule_by_name(batch, model))
        elif self._learned is not None:
            self.values = self._by(self._learned.rule)
        self._first = self.values
        self._checks = len(parts) > 1 and weight_fn is None

    def _by(self, rule: labels.Rule) -> list[float]:
        if rule.is_sum:
            return [1.0] * len(self._parts)
        counts = rule.counts(self.batch, self._dim)
        return _normalized([sum(counts[row] for row in rows) if counts else len(rows) for _, rows in self._parts])

    def divide(self, parts: list[Part]) -> None:
        """Anew, after the first part has shown the rule."""
        assert self._learned is not None
        self._parts, self._row_shares = parts, _normalized([len(part.rows) for part in parts])
        self.values = self._by(self._learned.rule)

    def counts(self, index: int) -> bool:
        """Whether the part has to run."""
        if self.values is None or self.values[index]:
            return True
        return self._checks and self._learned is not None and self._learned.has_row_means and any(self._row_shares)

    def weigh(self, index: int, loss: Tensor, by_rows: Tensor | None) -> Tensor | None:
        """`by_rows` is the sum of the addends of `loss` that are weighted by rows. A loss without labels may be NaN."""
        assert self.values is not None
        share = self.values[index]
        weighted = loss * share if share else None
        if by_rows is None or not self._weighs_by_rows(index):
            return weighted
        rest = by_rows * (self._row_shares[index] - share)
        return rest if weighted is None else weighted + rest

    def _weighs_by_rows(self, index: int) -> bool:
        """Whether its means by rows may need another weight than the part has."""
        return self.values is None or (self._checks and not _agree([self.values[index]], [self._row_shares[index]]))

    # Watching

    @contextlib.contextmanager
    def watching(self, index: int, given: Part) -> Iterator[Any]:
        """Gives the part. It has its share of the whole batch's count, so that its loss is a mean like any other."""
        (part, rows), recorder = given, self._recorder
        recorder.index, recorder.keeps_targets = index, self.values is None
        all_rows = sum(len(each.rows) for each in self._parts)
        recorder.follower = means.Follower(max(1, len(rows)), all_rows, self._dim, recorder.keeps_targets)
        if self._whole_count is not None and self._first is not None:
            part = {**part, _WHOLE_COUNT: part[_WHOLE_COUNT] * self._first[index]}
            recorder.follower.note_count(part[_WHOLE_COUNT])
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncompiled(self.values is None or index == TRIAL))
            if self._checks:
                stack.enter_context(seen_by_modes())
                stack.enter_context(recorder.recording())
            yield part

    def note_loss(self, loss: Tensor) -> Tensor | None:
        """Returns the sum of its means by rows, if `weigh` may need that."""
        if not self._checks:
            return None
        recorder = self._recorder
        recorder.note_loss(loss)
        pieces, recorder.follower = recorder.follower.pieces_of(loss), means.Follower()
        addends = [x.addend() for x in pieces if x.is_by_rows] if self._weighs_by_rows(recorder.index) else ()
        return functools.reduce(operator.add, addends) if addends else None

    def forget(self, index: int) -> None:
        self._recorder.forget(index)

    def _read(self, indices: Sequence[int]) -> list[Record]:
        records = self._recorder.read(indices)
        if self._stages is None or self._stages.plays_all:
            return records
        lists = self._stages.line.exchange(pickle.dumps(records), "of the microbatches' losses")
        return list(map(Record.joined, zip(*map(pickle.loads, lists))))

    def learn(self, index: int, part: Any) -> None:
        """From the first part, before its backward."""
        (record,) = self._read([index])
        reading = reading_of(record, len(self._parts[index].rows))
        rule: labels.Rule | None
        if reading.divisors is None or reading.is_sum is None:
            raise _cannot_tell(_BY_HAND)
        if self._shows_no_mean(record, reading):
            raise _cannot_tell(_NO_MEAN)
        rules = (x for term in record.terms if term.targets for x in labels.rules_for(part, self._dim, *term.targets))
        if reading.by_labels:
            rule = next(rules, None)
        elif reading.divisors or (record.pieces and all(x.is_by_rows for x in record.pieces)):
            rule = labels.Rule(is_sum=reading.is_sum)
        else:
            rule = labels.rule_by_name(part, self._model)
        if rule is None:
            raise _cannot_tell(_NOT_IN_BATCH)
        has_row_means = any(piece.is_by_rows for piece in record.pieces)
        is_clear = not reading.by_labels or labels.is_named(part, rule) or all(x.tensor == rule.tensor for x in rules)
        proven_for = self._identity if is_clear and _holds_always(record, rule) else None
        self._learned, self._eager = _Learned(rule, has_row_means, proven_for), index
        self._note_guesses({index: record})
        self.values = self._by(rule)

    def _shows_no_mean(self, record: Record, reading: Reading) -> bool:
        if reading.divisors or reading.by_labels or not record.pieces or any(x.is_mean for x in record.pieces):
            return False
        is_empty_sum = not record.loss and any(term.reduction == "sum" for term in record.terms)
        return not (is_empty_sum or (self._knows_opaque() and any(x.kind == "opaque" for x in record.pieces)))

    def _is_proven(self) -> bool:
        return self._learned is not None and self._learned.proven_for == self._identity

    def _knows_opaque(self) -> bool:
        """What a loss that shows nothing is the mean of. For a fused one, the name `labels` says that."""
        return self._is_proven() or labels.rule_by_name(self.batch, self._model).tensor is not None

    # Checking

    def correct(self, may_repeat: Callable[[], bool]) -> bool:
        """After all parts have run. If their shares were wrong, `values` becomes what each still lacks."""
        if not self._checks or self.values is None:
            return False
        _rules.get(self._model, {}).pop(self.kind, None)  # it stays only if it fits
        ran = [index for index, share in enumerate(self.values) if share]
        everyones = dict(zip(ran, self._read(ran)))
        names: list[Any] = [name for record in everyones.values() for name in record.numbers]
        self._findings.blocks = {*(self._findings.blocks or ()), *(name[0] for name in names)}
        records = self._without_eager(everyones)
        self._note_guesses(records if len(records) == len(ran) else {x: everyones[x] for x in ran if x not in records})
        used = [self.values[index] for index in records]
        readings = [reading_of(record, len(self._parts[index].rows)) for index, record in records.items()]
        due = None
        if len(records) == len(ran):
            # Otherwise the model has divided by the count that `watching` gave it.
            terms = records[ran[0]].terms
            if self._whole_count is None or any(x.reduction == "mean" and x.has_labels for x in terms):
                due = _due(readings)
        if not any(reading.is_sum for reading in readings):
            self._check_pieces(records, readings, due or used)
        elif any(x.is_mean for record in records.values() for x in record.pieces) and self._whole_count is None:
            raise _cannot_tell(_BY_HAND, is_late=True)  # it only looked like a sum
        if due is None or _agree(due, used):
            if self._learned is not None:
                _rules.setdefault(self._model, {})[self.kind] = self._learned
            return False
        self._cause = f"they were given the shares {_shown(used)}, and their losses then showed {_shown(due)}"
        if not may_repeat() or len(ran) < len(self.values):
            raise _cannot_tell(self._cause, is_late=True)
        self.values, self._before = [new - old for new, old in zip(due, used)], records
        self._row_shares = [0.0] * len(ran)
        for index in ran:
            self.forget(index)
        return True

    def _without_eager(self, records: dict[int, Record]) -> dict[int, Record]:
        """The part that showed the rule ran uncompiled. If the others hide their loss, that rule has to be enough."""
        others = {index: record for index, record in records.items() if index != self._eager}
        if len({_shape_of(record) for record in records.values()}) == 1:
            return records
        shapes = set(map(_shape_of, others.values()))
        if len(shapes) > 1 or "opaque" not in shapes.pop() or not self._is_proven():
            raise _cannot_tell(_UNLIKE, is_late=True)
        assert self._learned is not None
        self._learned = self._learned._replace(is_hidden=True)
        return others

    def _check_pieces(self, records: dict[int, Record], readings: list[Reading], shares: list[float]) -> None:
        """A mean that is taken by hand is not mended, since its divisor need not be a count."""
        if self._whole_count is None and any(map(self._shows_no_mean, records.values(), readings)):
            raise _cannot_tell(_NO_MEAN, is_late=True)
        losses = [[x for x in record.pieces if x.kind != "statistic"] for record in records.values()]
        columns, rows = means.varying(losses), [self._row_shares[index] for index in records]
        is_opaque = columns and all(pieces[0].kind == "opaque" for pieces in columns)
        if is_opaque and not (self._knows_opaque() or readings[0].divisors or readings[0].by_labels):
            raise _cannot_tell(_NO_MEAN, is_late=True)  # the means are only penalties
        if any(x.is_by_rows for x in losses[0]) and not all(map(self.counts, range(len(self._parts)))):
            raise _cannot_tell(_SKIPPED, is_late=True)
        # An addend that shows nothing, not even a divisor, is a mean over the labels only if no other one is.
        addends = columns if len(losses) > 1 else [(x,) for x in losses[0]]
        by_labels = [pieces for pieces in addends if pieces[0].kind == "opaque" or pieces[0].is_counted]
        is_unseen = any(x[0].kind == "opaque" and len({piece.divisor for piece in x}) == 1 for x in by_labels)
        if is_unseen and len(by_labels) > 1 and not _agree(shares, rows):
            raise _cannot_tell(_UNSEEN.format(_shown(shares), _shown(rows)), is_late=True)
        for pieces in columns:
            first, divisors = pieces[0], [piece.divisor for piece in pieces]
            # An earlier stage's sum may be a penalty, and a sum over the whole batch's count is a mean.
            if first.kind == "opaque" or (not first.is_mean and (first.value is None or self._whole_count is not None)):
                if len(set(divisors)) == 1:
                    continue
            elif not all(piece.is_mean or piece.kind == "inner" for piece in pieces):
                raise _cannot_tell(_NO_MEAN, is_late=True)
            weights = _normalized([row if x.is_by_rows else share for x, row, share in zip(pieces, rows, shares)])
            if not _agree(column := _normalized(divisors), weights):
                cause = f"a mean in the loss asks for the shares {_shown(column)}, and not {_shown(weights)}"
                raise _cannot_tell(cause, is_late=True)

    def _note_guesses(self, records: dict[int, Record]) -> None:
        """Where the parts differ in size, `_check_pieces` has the answer."""
        losses = [[x for x in record.pieces if x.kind != "statistic"] for record in records.values()]
        pieces = [x for column in means.varying(losses) for x in column] if len(losses) > 1 else losses[0]
        self.guesses = {x.guess for x in pieces if not x.is_counted} - self._findings.lines
        self.has_two_sizes = len({len(self._parts[index].rows) for index in records}) > 1
        self._example = len(self._parts[next(iter(records))].rows), losses[0]

    def check_guesses(self, trial: Callable[[], int] | None) -> None:
        """`trial` runs a part of another size, and returns its rows. It is None if that cannot or need not be done."""
        (rows, example), where = self._example, " and ".join(sorted(map(str, self.guesses)))
        records, rules = [], _rules.setdefault(self._model, {})
        learned = rules.pop(self.kind, None)  # it stays only if it fits
        for _ in range(2 if trial else 0):  # state that only a library holds shows in the second
            self.forget(TRIAL)
            size = trial() if trial else 0
            records += self._read([TRIAL])
        if len({repr(x.loss) for x in records}) > 1 and not math.isclose(*(x.loss for x in records), rel_tol=1e-4):
            raise _cannot_tell(_UNTRIED.format(where), is_late=True)
        if records:
            tried = [x for x in records[0].pieces if x.kind != "statistic"]
            if len(tried) != len(example):
                raise _cannot_tell(_UNLIKE, is_late=True)
            for ours, other in means.varying([example, tried]):
                if ours.guess in self.guesses and not _agree([ours.divisor * size], [other.divisor * rows]):
                    raise _cannot_tell(_CONSTANT.format(ours.guess), is_late=True)
        elif not self.has_two_sizes:
            raise _cannot_tell(_UNTRIED.format(where), is_late=True)
        self._findings.lines |= self.guesses
        rules.update({self.kind: learned} if learned else {})

    def check_repeat(self) -> None:
        """The difference mends the gradients only if each part has done the same again, which dropout does not."""
        assert self.values is not None
        ran = [index for index, share in enumerate(self.values) if share]
        for index, record in zip(ran, self._read(ran)):
            if not math.isclose(record.loss, self._before[index].loss, rel_tol=1e-6):
                raise _cannot_tell(self._cause, is_late=True)
        if self._eager is not None or self._learned is None:
            warnings.warn(
                f"forward_backward ran the microbatches twice, since {self._cause}. The gradients are right. To save "
                "the time, pass weight_fn=, which gives the number of labels that count in a microbatch.",
                stacklevel=5,
            )


def uncompiled(is_needed: bool) -> Any:
    """A context for a part whose loss has to show."""
    is_needed = is_needed and "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_needed else contextlib.nullcontext()


def _identify(loss_fn: Any) -> tuple[Any, tuple[int, ...]]:
    """Its code, and what tells it from other functions with that code."""
    function, given = inspect.unwrap(loss_fn), list[Any]()
    if isinstance(function, functools.partial):
        function, given = inspect.unwrap(function.func), [*function.args, *function.keywords.values()]
    if not hasattr(function, "__code__"):
        return type(function), tuple(map(id, [function, *given]))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            given.append(cell.cell_contents)
    given += [getattr(function, "__self__", None), *(function.__defaults__ or ())]
    return function.__code__, tuple(map(id, given))


def _holds_always(record: Record, rule: labels.Rule) -> bool:
    """Whether no other batch could ask for another rule."""
    entropies = [term for term in record.terms if term.has_labels]
    pieces = [piece for piece in record.pieces if piece.kind != "statistic"]
    if not pieces or any(term.is_masked for term in entropies):
        return False
    if rule.tensor is None and not rule.is_sum:
        return all(piece.is_by_rows and piece.is_mean for piece in pieces)
    is_plain = rule.is_sum or [term.reduction for term in entropies] == ["mean"]
    return is_plain and len(pieces) == 1 and pieces[0].kind in ("sum", "mean")


def _shape_of(record: Record) -> tuple[str, ...]:
    return tuple(piece.kind for piece in record.pieces if piece.kind != "statistic")


def _due(readings: list[Reading]) -> list[float] | None:
    """The shares that the loss functions ask for. None if they do not show it."""
    if any(reading.divisors is None for reading in readings):
        raise _cannot_tell(_BY_HAND, is_late=True)
    if any(reading.is_sum for reading in readings):
        return [1.0] * len(readings)
    columns = [_normalized(column) for column in zip(*(reading.divisors or () for reading in readings)) if any(column)]
    if not columns or all(reading.is_sum is None for reading in readings):
        return None
    if other := next((column for column in columns if not _agree(column, columns[0])), None):
        shown = f"{_shown(columns[0])} and {_shown(other)}"
        raise _cannot_tell(f"the loss has two cross-entropies, which ask for the shares {shown}", is_late=True)
    return columns[0]


def _value_of(x: Any) -> Any:
    return x.value if isinstance(x, Remote) else x


def _is_weight(x: Any) -> bool:
    return isinstance(x, Remote) and x.weight is not None


def _normalized(weights: Sequence[float]) -> list[float]:
    """Where nothing counts, the loss is what the model makes of that: usually NaN."""
    total = math.fsum(weights)
    return [weight / total if total else 1 / len(weights) for weight in weights]


def _agree(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(first, second))


def _shown(shares: Sequence[float]) -> list[float]:
    return [round(share, 4) for share in shares]


def _cannot_tell(cause: str, is_late: bool = False) -> ShardwiseValueError:
    late = " The microbatches have added to .grad already, so call zero_grad() before you go on." if is_late else ""
    return ShardwiseValueError(
        f"forward_backward cannot tell what each microbatch counts for: {cause}. Let the loss be a mean, and pass "
        f"weight_fn=, which gives the number of things that it is the mean of in a microbatch.{late}"
    )


def _as_weight(weight: Any) -> float:
    is_number = isinstance(weight, numbers.Real) or (isinstance(weight, Tensor) and weight.numel() == 1)
    if not is_number or not 0 <= float(weight) < math.inf:
        raise ShardwiseValueError(f"weight_fn must return a number that is 0 or more, and returned {weight!r}.")
    return float(weight)
