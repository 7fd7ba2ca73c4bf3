"""What each microbatch's loss counts for in the whole batch's.

A pipeline starts backwards before all forwards are done, so the shares are predicted, by a rule that the first part
shows (`losses/labels.py`). One part cannot show everything, and a later call may have another loss. So all parts are
watched (`losses/records.py`) and checked (`losses/checking.py`), and if the prediction was wrong they run again with
the difference. A mean over all of a part's rows, such as a z-loss, is weighted by rows, whatever the rest of the loss
is. What the parts leave open is for `trials.py`.
"""

from __future__ import annotations

import contextlib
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
from shardwise.models.data.microbatches import Part, named
from shardwise.models.losses import checking, injected, labels, means
from shardwise.models.losses.checking import agree, cannot_tell, shown
from shardwise.models.losses.labels import normalized
from shardwise.models.losses.pieces import varying
from shardwise.models.losses.readings import reading_of
from shardwise.models.losses.records import TRIAL, Record, Recorder
from shardwise.models.pp.remote import Remote
from shardwise.models.pp.stages import Stages
from shardwise.tensor.dtensor import seen_by_modes

_WHOLE_COUNT = "num_items_in_batch"  # Transformers divides the summed loss by it
_rules: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Learned]] = weakref.WeakKeyDictionary()
# The modules of a pipeline that have given a number with a gradient.
_blocks: weakref.WeakKeyDictionary[nn.Module, dict[Any, set[str]]] = weakref.WeakKeyDictionary()


class _Learned(NamedTuple):
    """
    Attributes:
        proven_for: The loss function, if the rule holds for it whatever the batch. Compiled code may then hide it.
        is_hidden: Compiled code has done so.
    """

    rule: labels.Rule
    proven_for: tuple[int, ...] | None
    is_hidden: bool = False


class Shares:
    """
    Attributes:
        kind: What the rule is remembered by.
        identity: What tells the loss function from others with its code.
        values: None until the first part has shown the rule.
        seen: The records that show the loss, each with the rows of its part.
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
        self.batch, self._model, self._parts, self.dim, self._stages = batch, model, parts, dim, stages
        names = tuple((name, x.ndim, x.is_floating_point()) for name, x in inputs.tensors_in(named(batch)))
        code, self.identity = _identify(loss_fn)
        self.kind = model.training, names, code
        self._whole_count = batch.get(_WHOLE_COUNT) if isinstance(batch, Mapping) and len(parts) > 1 else None
        self._recorder = Recorder(_value_of, lambda x: stages is not None and (stages.is_outside(x) or _is_weight(x)))
        self._recorder.blocks = _blocks.setdefault(model, {}).get(self.kind)
        self.seen: list[tuple[int, Record]] = []
        self.rule = labels.Rule()
        learned = _rules.get(model, {}).get(self.kind)
        self._learned = None if learned and learned.is_hidden and learned.proven_for != self.identity else learned
        self._eager: int | None = None  # the part that showed the rule in this call
        self._row_shares = normalized([len(part.rows) for part in parts])
        self.values: list[float] | None = None
        if len(parts) == 1:
            self.values = [1.0]
        elif weight_fn is not None:
            self.values = normalized([_as_weight(weight_fn(part.batch)) for part in parts])
        elif self._whole_count is not None:
            self.values = self._by(labels.rule_by_name(batch, model))
        elif self._learned is not None:
            self.values = self._by(self._learned.rule)
        self._first = self.values
        self._checks = len(parts) > 1 and weight_fn is None

    def _by(self, rule: labels.Rule) -> list[float]:
        self.rule = rule
        return rule.shares(self.batch, self.dim, [part.rows for part in self._parts])

    def divide(self, parts: list[Part]) -> None:
        """Anew, after the first part has shown the rule."""
        assert self._learned is not None
        self._parts, self._row_shares = parts, normalized([len(part.rows) for part in parts])
        self.values = self._by(self._learned.rule)

    def counts(self, index: int) -> bool:
        """Whether the part has to run. One without labels may have other terms, which only its forward shows."""
        return self.values is None or bool(self.values[index]) or (self._checks and any(self._row_shares))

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
        return self.values is None or (self._checks and not agree([self.values[index]], [self._row_shares[index]]))

    # Watching

    @contextlib.contextmanager
    def watching(self, index: int, given: Part) -> Iterator[Any]:
        """Gives the part. It has its share of the whole batch's count, so that its loss is a mean like any other."""
        (part, rows), recorder = given, self._recorder
        recorder.index, recorder.keeps_targets = index, self.values is None
        all_rows = sum(len(each.rows) for each in self._parts)
        recorder.follower = means.Follower(max(1, len(rows)), all_rows, self.dim, recorder.keeps_targets)
        if self._whole_count is not None and self._first is not None:
            share = self._first[index] if index != TRIAL else self._count(part) / (self._count(self.batch) or 1)
            part = {**part, _WHOLE_COUNT: part[_WHOLE_COUNT] * share}
            recorder.follower.marks.note_count(part[_WHOLE_COUNT])
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncompiled(self.values is None or index == TRIAL))
            stack.enter_context(self.noticing_injected_losses())
            if self._checks:
                stack.enter_context(seen_by_modes())
                stack.enter_context(recorder.recording())
            yield part

    def noticing_injected_losses(self) -> Any:
        return injected.noticed(is_refused=self._checks) if len(self._parts) > 1 else contextlib.nullcontext()

    def _count(self, batch: Any) -> float:
        return sum(self.rule.counts(batch, self.dim) or [1])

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

    def read(self, indices: Sequence[int]) -> list[Record]:
        records = self._recorder.read(indices)
        if self._stages is None or self._stages.plays_all:
            return records
        lists = self._stages.line.exchange(pickle.dumps(records), "of the microbatches' losses")
        return list(map(Record.joined, zip(*map(pickle.loads, lists))))

    def learn(self, index: int, part: Any) -> None:
        """From the first part, before its backward."""
        (record,) = self.read([index])
        reading = reading_of(record, len(self._parts[index].rows))
        rule: labels.Rule | None
        if reading.divisors is None or reading.is_sum is None:
            raise cannot_tell(checking.BY_HAND)
        if checking.shows_no_mean(record, reading, self._knows_opaque):
            raise cannot_tell(checking.NO_MEAN)
        rules = (x for term in record.terms if term.targets for x in labels.rules_for(part, self.dim, *term.targets))
        if reading.by_labels:
            rule = next(rules, None)
        elif reading.divisors or (record.pieces and all(x.is_by_rows for x in record.pieces)):
            rule = labels.Rule(is_sum=reading.is_sum)
        else:
            rule = labels.rule_by_name(part, self._model)
        if rule is None:
            raise cannot_tell(checking.NOT_IN_BATCH)
        is_clear = not reading.by_labels or labels.is_named(part, rule) or all(x.tensor == rule.tensor for x in rules)
        proven_for = self.identity if is_clear and _holds_always(record, rule) else None
        self._learned, self._eager = _Learned(rule, proven_for), index
        self.seen = [(len(self._parts[index].rows), record)]
        self.values = self._by(rule)

    def forget_rule(self) -> None:
        _rules.get(self._model, {}).pop(self.kind, None)

    def is_proven(self) -> bool:
        """Whether the rule holds for this loss function whatever the batch."""
        return self._learned is not None and self._learned.proven_for == self.identity

    def _knows_opaque(self) -> bool:
        """What a loss that shows nothing is the mean of. For a fused one, the name `labels` says that."""
        return self.is_proven() or labels.rule_by_name(self.batch, self._model).tensor is not None

    # Checking

    def correct(self, may_repeat: Callable[[], bool]) -> bool:
        """After all parts have run. If their shares were wrong, `values` becomes what each still lacks."""
        if not self._checks or self.values is None:
            return False
        self.forget_rule()  # it stays only if it fits
        ran = [index for index, share in enumerate(self.values) if share]
        everyones = dict(zip(ran, self.read(ran)))
        names: list[Any] = [name for record in everyones.values() for name in record.numbers]
        _blocks[self._model][self.kind] = {*_blocks[self._model].get(self.kind, ()), *(name[0] for name in names)}
        records = self._without_eager(everyones)
        showing = [index for index in ran if index not in records] or ran
        self.seen = [(len(self._parts[index].rows), everyones[index]) for index in showing]
        checking.check_orderings(everyones.values())
        checking.check_scales(record.spread for record in everyones.values())
        checking.check_added_sums(record.spread for record in everyones.values())
        used = [self.values[index] for index in records]
        readings = [reading_of(record, len(self._parts[index].rows)) for index, record in records.items()]
        due = None
        if len(records) == len(ran):
            # Otherwise the model has divided by the count that `watching` gave it.
            terms = records[ran[0]].terms
            if self._whole_count is None or any(x.reduction == "mean" and x.has_labels for x in terms):
                due = checking.due(readings)
        if not any(reading.is_sum for reading in readings):
            rows, has_count = [self._row_shares[index] for index in records], self._whole_count is not None
            checking.check_pieces([*records.values()], readings, due or used, rows, has_count, self._knows_opaque)
            self._check_those_without_labels(records[next(iter(records))])
        elif self._whole_count is None:
            checking.check_sums([*records.values()])
        if due is None or agree(due, used):
            if self._learned is not None:
                _rules.setdefault(self._model, {})[self.kind] = self._learned
            return False
        self._cause = f"they were given the shares {shown(used)}, and their losses then showed {shown(due)}"
        if not may_repeat() or len(ran) < len(self.values):
            raise cannot_tell(self._cause, is_late=True)
        self.values, self._before = [new - old for new, old in zip(due, used)], records
        self._row_shares = [0.0] * len(ran)
        for index in ran:
            self.forget(index)
        return True

    def _without_eager(self, records: dict[int, Record]) -> dict[int, Record]:
        """The part that showed the rule ran uncompiled. If the others hide their loss, that rule has to be enough."""
        others = {index: record for index, record in records.items() if index != self._eager}
        if len({_kinds_in(record) for record in records.values()}) == 1:
            return records
        shapes = set(map(_kinds_in, others.values()))
        if len(shapes) > 1 or "opaque" not in shapes.pop() or not self.is_proven():
            raise cannot_tell(checking.UNLIKE, is_late=True)
        assert self._learned is not None
        self._learned = self._learned._replace(is_hidden=True)
        return others

    def _check_those_without_labels(self, example: Record) -> None:
        """They still count for the means by rows. Any other term of theirs would be lost, unless it is a penalty."""
        assert self.values is not None
        expected = sum(piece.is_by_rows for piece in example.pieces)
        indices = [index for index, share in enumerate(self.values) if not share]
        losses = [record.addends for _, record in self.seen]
        pieces = losses[0] if len(losses) == 1 else [each[0] for each in varying(losses)]
        if indices and any(piece.kind == "inner" and not piece.is_counted for piece in pieces):
            raise cannot_tell(checking.SKIPPED, is_late=True)  # such a mean cannot be weighted apart
        penalties = {piece.value for piece in example.addends}
        for record in self.read(indices) if indices else ():
            if (found := sum(piece.is_by_rows for piece in record.pieces)) < expected:
                raise cannot_tell(checking.NO_MEAN, is_late=True)
            others = (x for x in record.addends if not (x.is_by_rows or x.value in penalties))
            amounts = (x.amount if self._whole_count is None else x.value for x in others)  # its share of that is 0
            if found > expected or any(x and not math.isnan(x) for x in amounts):
                raise cannot_tell(checking.OTHER_TERMS, is_late=True)

    def check_repeat(self) -> None:
        """The difference mends the gradients only if each part has done the same again, which dropout does not."""
        assert self.values is not None
        ran = [index for index, share in enumerate(self.values) if share]
        for index, record in zip(ran, self.read(ran)):
            if not math.isclose(record.loss, self._before[index].loss, rel_tol=1e-6):
                raise cannot_tell(self._cause, is_late=True)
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
    pieces = record.addends
    if not pieces or any(term.is_masked for term in entropies) or any(piece.is_guarded for piece in pieces):
        return False
    if rule.tensor is None and not rule.is_sum:
        return all(piece.is_by_rows and piece.is_mean for piece in pieces)
    is_plain = rule.is_sum or [term.reduction for term in entropies] == ["mean"]
    return is_plain and len(pieces) == 1 and pieces[0].kind in ("sum", "mean")


def _kinds_in(record: Record) -> tuple[str, ...]:
    return tuple(piece.kind for piece in record.addends)


def _value_of(x: Any) -> Any:
    return x.value if isinstance(x, Remote) else x


def _is_weight(x: Any) -> bool:
    return isinstance(x, Remote) and x.weight is not None


def _as_weight(weight: Any) -> float:
    is_number = isinstance(weight, numbers.Real) or (isinstance(weight, Tensor) and weight.numel() == 1)
    if not is_number or not 0 <= float(weight) < math.inf:
        raise ShardwiseValueError(f"weight_fn must return a number that is 0 or more, and returned {weight!r}.")
    return float(weight)
