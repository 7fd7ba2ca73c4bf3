"""Extra forwards on a loss's first step, for what its microbatches leave open.

    errors.sum() / 8            does the divisor follow the rows?       a part of another size shows that
    errors.mean() * 8           does the factor?                        so does that
    penalty * 0.08              or a penalty's?                         so does that
    losses.topk(8)              is the selection across rows?           so does that
    fused(hidden, labels)       is it a mean over the labels?           then two parts' mean is that of their union
    any other loss              has it been read rightly?               likewise, or it has a batch statistic

What a trial has shown is remembered for the loss's code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseValueError
from shardwise.models.data.microbatches import Part
from shardwise.models.entry import entry_of, largest_mesh
from shardwise.models.losses import checking
from shardwise.models.losses.checking import agree, cannot_tell
from shardwise.models.losses.labels import normalized
from shardwise.models.losses.pieces import Piece, varying
from shardwise.models.losses.records import TRIAL, Record
from shardwise.models.pp import outcome
from shardwise.models.rollback import rolled_back
from shardwise.models.shares import Shares
from shardwise.parallel.write_back import has_users_hooks

_CONSTANT = "the loss shows no mean, since it divides a sum by a number that does not follow the rows, at {}"
_SCALED = "the loss is no mean, since it scales one by a number that follows the rows, at {}"
_UNTRIED = "the loss scales, divides or selects at {}, and its state forbids a trial of whether that follows the rows"
_NOT_THE_BATCH = (
    "forward_backward does not give the whole batch's loss: two microbatches add up to {:.6g}, and as one batch they "
    "give {:.6g}. The loss has a statistic of the batch, such as a router's balancing loss, or it depends on the rows "
    "in another way. If a microbatch's statistics are meant, ignore this or pass weight_fn=. Otherwise use "
    "microbatches=1, or write the loss as a mean of each row's own."
)
_FUSED = "the loss or an addend is fused or shows no mean, and {}"


@dataclasses.dataclass
class _Findings:
    """
    Attributes:
        lines: Those whose divisor follows the rows, and whose orderings do not.
        is_joined: Two parts have been compared with their union.
        fused: The loss function whose fused pieces are means, and whether it was tried with ignored labels.
    """

    lines: set[str | None] = dataclasses.field(default_factory=lambda: {None})
    is_joined: bool = False
    fused: tuple[Any, bool] = (None, False)


_findings: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Findings]] = weakref.WeakKeyDictionary()


class Trials:
    """`forward` runs a part as `TRIAL`, and `advanced` names some state that the loss has changed."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        shares: Shares,
        divide: Callable[..., list[Part]],
        forward: Callable[[Part], None],
        advanced: Callable[[], str | None],
    ) -> None:
        self._model, self._loss_fn, self._shares = model, loss_fn, shares
        self._divide, self._forward, self._advanced = divide, forward, advanced
        self._findings = _findings.setdefault(model, {}).setdefault(shares.kind, _Findings())

    def run(self, has_rule: bool) -> None:
        """After all parts have. `has_rule` says that their shares were those of the rule."""
        try:
            if guesses := self.guesses():
                self._check_guesses(guesses)
            if any(piece.kind == "opaque" for piece in self._pieces()) and not self._shares.is_proven():
                self._check_fused()
        except ShardwiseValueError:
            self._shares.forget_rule()
            raise
        if self._shares.seen and not self._findings.is_joined:
            self._findings.is_joined = True
            # Under `fully_shard` alone each rank has its own batch, and may have no two parts.
            if largest_mesh(self._model) is None or any(map(entry_of, self._model.modules())):
                self._compare_with_union(has_rule)

    def on_any_rank(self, *facts: Any) -> list[bool]:
        """A rank may keep a log of its own, or under `fully_shard` have a batch of another size."""
        mesh, own = largest_mesh(self._model), bytes(map(bool, facts))
        heard = [own] if mesh is None or mesh.device_type == "meta" else mesh.everyone.exchange(own, "of a trial")
        return list(map(any, zip(*heard)))

    def _record_of(self, part: Part, runs: int = 1) -> Record:
        """Of the last run. A second one draws other random numbers."""
        mesh, first = largest_mesh(self._model), next(self._model.parameters(), torch.empty(0))
        with _leaving_no_trace(self._model, self._loss_fn, mesh.device if mesh else first.device):
            for _ in range(runs):
                self._shares.forget(TRIAL)
                self._forward(part)
        return self._shares.read([TRIAL])[0]

    def _pieces(self) -> list[Piece]:
        """Without the penalties, if two parts show which those are."""
        losses = [record.addends for _, record in self._shares.seen]
        return [x for pieces in (losses if len(losses) == 1 else varying(losses)) for x in pieces]

    # Divisors and orderings

    def guesses(self, with_constants: bool = True) -> set[str | None]:
        """The lines that need parts of two sizes. A factor looks like a constant if its code reads no size."""
        orders = {line for _, record in self._shares.seen for line, _ in record.orderings}
        guesses = {x.guess for x in self._pieces() if not x.is_counted or x.mean_at is not None}
        # A penalty is the same in parts of one size, even if it is divided by their rows.
        guesses |= {x.guess for _, record in self._shares.seen for x in record.addends if x.may_be_penalty_per_row}
        addends = (x for _, record in self._shares.seen for x in (*record.addends, *record.spread))
        scaled = (x for x in addends if x.divisor or x.is_counted)  # a factor of 0 would hide the others
        guesses |= {x.scaled_at for x in scaled if with_constants or x.is_near_size}
        return (guesses | orders) - self._findings.lines

    def _check_guesses(self, guesses: set[str | None]) -> None:
        """Where the parts differ in size, `checking.py` has had the answer."""
        seen = [(rows, record) for rows, record in self._shares.seen if record.orderings] or self._shares.seen
        has_one_size, (rows, example) = len({rows for rows, _ in seen}) == 1, seen[0]
        untried = cannot_tell(_UNTRIED.format(" and ".join(sorted(map(str, guesses)))), is_late=True)
        is_advanced, is_needed = self.on_any_rank(self._advanced(), has_one_size)
        if is_needed and not is_advanced:
            part = max(self._divide(is_uneven=True), key=lambda part: len(part.rows))
            tried, again = self._record_of(part), self._record_of(part)  # state that only a library holds shows there
            if repr(tried.loss) != repr(again.loss) and not math.isclose(tried.loss, again.loss, rel_tol=1e-4):
                raise untried
            checking.check_orderings([example, tried])
            if len(tried.addends) != len(example.addends):
                raise cannot_tell(checking.UNLIKE, is_late=True)
            for ours, other in varying([example.addends, tried.addends]):
                checking.check_penalty([ours, other])
                is_scaled = not agree([ours.later_divisor], [other.later_divisor])
                follows_rows = agree([ours.divisor * len(part.rows)], [other.divisor * rows])
                if ours.guess in guesses and (is_scaled if ours.is_counted else not follows_rows):
                    raise cannot_tell((_SCALED if is_scaled else _CONSTANT).format(ours.guess), is_late=True)
                # `scale` leaves out a constant that equals one part's count by chance, and `later_divisor` has it.
                may_be_scaled = (is_scaled or ours.mean_at is None) and (ours.is_counted or not follows_rows)
                if may_be_scaled and not agree([ours.scale], [other.scale]):
                    raise cannot_tell(_SCALED.format(ours.scaled_at), is_late=True)
            checking.check_scales([example.addends, tried.addends])
            checking.check_scales([example.spread, tried.spread])
        elif has_one_size and self.guesses(with_constants=False):  # or a log would rule out `0.1 * penalty`
            raise untried
        self._findings.lines |= guesses

    # Any loss

    def _compare_with_union(self, has_rule: bool) -> None:
        """No reading of a loss's operators covers all code. This only warns, since a batch statistic differs too."""
        shares, parts, pairs = self._shares, self._divide(), self._divide(in_pairs=True)
        by_rule = shares.rule.shares(shares.batch, shares.dim, [part.rows for part in parts])
        per_row = [share / len(part.rows) for share, part in zip(by_rule, parts)]
        gaps = {i: abs(a - b) for i, (a, b) in enumerate(itertools.pairwise(per_row)) if a and b}
        rows, example = shares.seen[0]
        is_moot = not (has_rule and gaps) or len(pairs) != len(parts) - 1 or not isinstance(example.loss, float)
        is_moot = is_moot or bool(self._advanced()) or any(map(has_users_hooks, self._model.modules()))  # they may log
        is_moot, is_needed = self.on_any_rank(is_moot, is_moot or not _is_simple(example, rows))
        if is_moot or not is_needed:
            return
        index = max(gaps, key=gaps.__getitem__)  # where weights by labels and by rows differ most
        two, weights = parts[index : index + 2], by_rule[index : index + 2]
        with _without_dropout(self._model):
            try:
                *records, union = map(self._record_of, (*two, pairs[index]))
            except Exception:  # the program need not run in evaluation, nor on more rows
                return
            terms = _terms_of(records, weights, two, shares.rule.is_sum)
            differs = abs(union.loss - sum(terms)) > max(union.precision, union.coarsest) * sum(map(abs, terms))
            if not any(self.on_any_rank(differs)):
                return
            is_random = not math.isclose(self._record_of(two[0], runs=2).loss, records[0].loss, rel_tol=1e-6)
        if differs and not is_random:
            warnings.warn(_NOT_THE_BATCH.format(sum(terms), union.loss), stacklevel=6)

    # Fused losses

    def _check_fused(self) -> None:
        shares, (function, has_ignored) = self._shares, self._findings.fused
        is_alone = not any(piece.is_counted for piece in self._pieces())  # else it may as well count rows
        is_new = function != shares.identity
        ignores = is_alone and (is_new or not has_ignored) and shares.rule.ignores_some(shares.batch)
        is_advanced, is_new, ignores = self.on_any_rank(self._advanced(), is_new, ignores)
        if not (is_new or ignores):
            return
        if is_advanced:
            raise cannot_tell(_FUSED.format("its state forbids a trial of what it is the mean of"), is_late=True)
        parts, pairs = self._divide(), self._divide(in_pairs=True)
        with _without_dropout(self._model):
            records, unions = (list(map(self._record_of, each)) for each in (parts, pairs))
            few = self._with_few_labels(pairs[0]) if ignores else []
            tried = list(map(self._record_of, few))
        all_weights = shares.rule.shares(shares.batch, shares.dim, [part.rows for part in parts])
        for index, union in enumerate(unions):
            if any(weights := all_weights[index : index + 2]):
                weights = weights if shares.rule.is_sum else normalized(weights)
                _check_mean(records[index : index + 2], weights, union, max(union.precision, union.coarsest))
        if tried:
            weights = shares.rule.shares(few[2].batch, shares.dim, [[0], [-1]])
            _check_mean(tried[:2], weights, tried[2], tried[2].precision)
            if _fused_in(tried[0]) == _fused_in(tried[1]):
                raise cannot_tell(_FUSED.format("gave the same for other labels"), is_late=True)
        self._findings.fused = shares.identity, ignores

    def _with_few_labels(self, part: Part) -> list[Part]:
        """Rows of many labels have almost the same mean, so wrong weights would pass as rounding. These do not.

        Only a batch that has ignored labels is tried so, since a kernel need not know them.
        """
        shares = self._shares
        batches = (
            shares.rule.with_few_labels(part.batch, shares.batch, shares.dim, x) for x in ((1, 0), (0, 3), (1, 3))
        )
        return [part._replace(batch=batch) for batch in batches]


def _is_simple(record: Record, rows: int) -> bool:
    """Whether the loss is one cross-entropy of tokens from the batch, or a fused one, which has had its trial.

    With one or two labels for each row it may be contrastive, and its classes the other rows.
    """
    if all(x.kind == "opaque" for x in record.pieces):
        return True
    is_entropy = [x.has_labels and x.reduction != "none" and x.size > 2 * rows for x in record.terms] == [True]
    return is_entropy and len(record.pieces) == 1 and agree([record.pieces[0].amount], [record.loss])


def _terms_of(records: Sequence[Record], shares: Sequence[float], parts: Sequence[Part], is_sum: bool) -> list[float]:
    """The parts' losses as `Shares.weigh` would weigh them, if they were the batch."""
    terms = []
    rows = normalized([len(part.rows) for part in parts])
    for record, share, row_share in zip(records, shares if is_sum else normalized(shares), rows):
        by_rows = [x.amount * row_share for x in record.pieces if x.is_by_rows and not is_sum]
        terms += [*by_rows, (record.loss - sum(by_rows) / row_share) * share]
    return terms


def _fused_in(record: Record) -> list[float]:
    """The whole loss if it was only compiled, which a trial is not."""
    pieces = [piece for piece in record.addends if piece.kind == "opaque"]
    values = [math.nan if x.value is None else x.value / x.divisor if x.divisor else 0.0 for x in pieces]
    return values or [record.loss]


def _check_mean(parts: Sequence[Record], weights: Sequence[float], union: Record, tolerance: float) -> None:
    """A part that does not count may give NaN."""
    counted = [(weight, _fused_in(part)) for weight, part in zip(weights, parts) if weight]
    for index, found in enumerate(_fused_in(union)):
        terms = [weight * values[index] if index < len(values) else math.nan for weight, values in counted]
        if not abs(found - sum(terms)) <= tolerance * sum(map(abs, terms)):
            cause = f"is no mean over the labels that count: a trial gave {found:.6g}, and its parts {sum(terms):.6g}"
            raise cannot_tell(_FUSED.format(cause), is_late=True)


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """A module that takes the labels stays as it is, since it may fuse its loss only in training."""
    modules = [
        x for x in model.modules() if x.training and "labels" not in inspect.signature(type(x).forward).parameters
    ]
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module, loss_fn: Any, device: torch.device) -> Iterator[None]:
    """For a forward without a backward. Random numbers and running statistics stay as they are."""
    tables = [torch_private.buffers_of(module) for module in model.modules()]  # an observer writes in evaluation too
    buffers = [(table, name, x, x.detach().clone()) for table in tables for name, x in table.items() if x is not None]
    states = outcome.random_state(device)
    # It has more rows than a microbatch, so on an accelerator its activations are not kept.
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: (x.shape, x.new_zeros(())), lambda x: x[1].expand(x[0]))
    try:
        with rolled_back(model, loss_fn), contextlib.nullcontext() if device.type == "cpu" else hooks:
            yield
    finally:
        outcome.set_random_state(states, device)
        with torch.no_grad():
            for table, name, buffer, before in buffers:
                table[name] = buffer if 0 in buffer.stride() or buffer.is_inference() else buffer.copy_(before)
