"""Chooses the layouts in which an operator runs, given its rule.

A choice gives some labels a cut, with no mesh axis used twice. If the operands' own cuts agree on
one, it is taken, and costs no communication. Otherwise every choice is priced by the redistribution
planner, the result's pending sum included, and the first of the cheapest wins.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardwise.layout import cut as cuts
from shardwise.layout.cut import WHOLE, Cut
from shardwise.layout.layout import Layout, Pending, Shape, summed_over
from shardwise.layout.mesh import Axes
from shardwise.plan.cost import cost
from shardwise.rules.form import Derived, Dim, Dims, Label, Misfit, Operand, Rule

Choice = dict[Label, Cut]


class Solution:
    """A choice, and the layouts that follow from it."""

    def __init__(self, problem: _Problem, choice: Choice, pending: Pending) -> None:
        self.rule, self.mesh, self.sizes, self.choice = problem.rule, problem.mesh, problem.sizes, choice
        self.cut_axes = {axis for cut in choice.values() for axis in cuts.axes_of(cut)}
        self.pending = tuple([entry for entry in pending if entry[0] not in self.cut_axes]) if pending else ()
        self.summed = [axis for label in self.rule.reduced for axis in cuts.axes_of(choice.get(label, WHOLE))]
        self.split_axes = self.cut_axes.union([axis for axis, _ in self.pending])
        # An operator of one operand does the same on every rank, so the sum of its gradient can wait.
        lone = problem.operands[0] if len(problem.operands) == 1 and not self.rule.unread else None
        self.marked = tuple([a for a in lone.layout.marked if a not in self.split_axes]) if lone else ()
        self.targets = [self._target(operand) for operand in problem.operands]

    def result_layout(self, index: int, local_shape: Shape) -> Layout:
        """The layout of a result. `local_shape` supplies the sizes of the dims that are not cut."""
        dim_cuts = self._cuts(self.result_dims(index), len(local_shape))
        shape = tuple([math.prod([f.size for f in cut]) if cut else size for cut, size in zip(dim_cuts, local_shape)])
        partial = tuple(sorted(self.pending + summed_over(self.summed))) if self.summed else self.pending
        return Layout(self.mesh, shape, dim_cuts, partial, self.marked)

    def result_dims(self, index: int) -> Dims:
        return self.rule.results[min(index, len(self.rule.results) - 1)]

    def _target(self, operand: Operand) -> Layout:
        rule = self.rule
        if operand in rule.unread:
            return operand.layout
        dim_cuts = self._cuts(rule.operands.get(operand, ()), operand.ndim)
        partial = self.pending if operand in rule.linear else ()
        if self.summed and operand in rule.addends:
            partial = tuple(sorted(partial + summed_over(self.summed)))
        marked: Axes = ()
        if operand.dtype.is_floating_point or operand.dtype.is_complex:
            # Where the work is split and the operand is not, each rank's gradient is one term of a sum.
            shared = self.split_axes.difference(*map(cuts.axes_of, dim_cuts), [axis for axis, _ in partial])
            marked = tuple(sorted(shared.union(self.marked)))
        return Layout(self.mesh, operand.shape, dim_cuts, partial, marked)

    def _cuts(self, dims: Dims, ndim: int) -> tuple[Cut, ...]:
        if not self.choice:
            return (WHOLE,) * ndim
        return (*map(self._cut, dims[:ndim]), *(WHOLE,) * (ndim - len(dims)))

    def _cut(self, dim: Dim) -> Cut:
        if isinstance(dim, tuple):
            return cuts.join([(self.choice.get(label, WHOLE), self.sizes[label]) for label in dim])
        if isinstance(dim, Derived):
            return (dim.label in self.choice and dim.cut(self.choice[dim.label])) or WHOLE
        return WHOLE if dim is None else self.choice.get(dim, WHOLE)


def solve(rule: Rule, operands: Sequence[Operand], written: Operand | None = None) -> Solution:
    """`written` is the target of an in-place operator: it keeps its layout if the rule allows that."""
    problem = _Problem(rule, operands, may_reduce=written is None)
    if written is not None:
        offers, stuck = problem.offers(written)
        if not stuck:
            return Solution(problem, dict(offers), problem.pending([written] if written in rule.linear else []))
    pending = problem.pending(rule.linear)
    offers, stuck = [], []
    for operand in operands:
        if any(operand.layout.cuts):
            more_offers, more_stuck = problem.offers(operand)
            offers += more_offers
            stuck += more_stuck
    if not stuck and _agree(offers):
        return Solution(problem, dict(offers), pending)
    return min((Solution(problem, choice, pending) for choice in problem.choices(offers, stuck)), key=problem.price)


def _agree(offers: list[tuple[Label, Cut]]) -> bool:
    merged = dict(offers)
    axes = [axis for cut in merged.values() for axis in cuts.axes_of(cut)]
    return len(axes) == len(set(axes)) and all(merged[label] == cut for label, cut in offers)


def labels_of(dims: Dims) -> list[Label]:
    labels: list[Label] = []
    for dim in dims:
        if isinstance(dim, tuple):
            labels += dim
        elif dim is not None:
            labels.append(dim.label if isinstance(dim, Derived) else dim)
    return labels


class _Problem:
    def __init__(self, rule: Rule, operands: Sequence[Operand], may_reduce: bool) -> None:
        self.rule, self.operands, self.mesh = rule, operands, operands[0].layout.mesh
        self.sizes: dict[Label, int] = dict(rule.sizes)
        self.derived = [dim for dims in rule.results for dim in dims if isinstance(dim, Derived)]
        self.cuttable = set(labels_of(rule.results[0]))
        for dims in rule.results[1:]:
            self.cuttable.intersection_update(labels_of(dims))
        if may_reduce:
            self.cuttable.update(rule.reduced)
        for operand, dims in rule.operands.items():
            if operand is not None:
                self._measure(operand, dims)

    def _measure(self, operand: Operand, dims: Dims) -> None:
        if len(dims) > operand.ndim:
            raise Misfit
        for dim, size in zip(dims, operand.shape):
            if isinstance(dim, tuple):
                if math.prod([self.sizes[label] for label in dim]) != size:
                    raise Misfit
            elif isinstance(dim, str | int) and self.sizes.setdefault(dim, size) != size:
                raise Misfit
        labels = labels_of(dims)
        if len(set(labels)) < len(labels):  # a diagonal: one axis cannot cut two dims
            self.cuttable.difference_update([label for label in labels if labels.count(label) > 1])

    def pending(self, operands: Sequence[Operand]) -> Pending:
        """The reductions that all of `operands` owe, and that may stay pending."""
        if not operands or not operands[0].layout.partial:
            return ()
        return tuple(
            entry
            for entry in operands[0].layout.partial
            if (entry[1] == "sum" or self.rule.rearranges) and all(entry in other.layout.partial for other in operands)
        )

    def allows(self, label: Label, cut: Cut) -> bool:
        return label in self.cuttable and all(dim.cut(cut) is not None for dim in self.derived if dim.label == label)

    def offers(self, operand: Operand) -> tuple[list[tuple[Label, Cut]], list[tuple[Label | None, Axes]]]:
        """The cuts that `operand` already gives to labels; and for each cut that cannot stay, where it might go."""
        dims = self.rule.operands.get(operand, ())
        offers: list[tuple[Label, Cut]] = []
        stuck: list[tuple[Label | None, Axes]] = []
        for index, cut in enumerate(operand.layout.cuts):
            if not cut:
                continue
            labels = labels_of(dims[index : index + 1])
            parts = [cut] if len(labels) == 1 else labels and cuts.split(cut, [self.sizes[x] for x in labels])
            usable = [(label, part) for label, part in zip(labels, parts or ()) if part and self.allows(label, part)]
            offers += usable
            kept = [axis for _, part in usable for axis in cuts.axes_of(part)]
            lost = tuple([axis for axis in cuts.axes_of(cut) if axis not in kept])
            if lost and operand not in self.rule.unread:
                # A new home must spread the work: within the same dim, or long enough for every rank.
                homes = [label for label in labels if self.sizes[label] > 1]
                homes += [label for label in labels_of(dims) if self.sizes[label] >= self.mesh.size(lost)]
                stuck += [(home, lost) for home in (*homes, None)]
        return offers, stuck

    def choices(self, offers: list[tuple[Label, Cut]], stuck: list[tuple[Label | None, Axes]]) -> Iterator[Choice]:
        """Each axis goes to a label that it cuts somewhere already, to a new home, or to none."""
        takers: dict[int, dict[Label | None, None]] = defaultdict(dict)  # ordered sets
        for label, axes in [*((label, cuts.axes_of(cut)) for label, cut in offers), *stuck]:
            for axis in axes:
                if label in self.cuttable:
                    takers[axis][label] = None
        axes_in_play = sorted(takers)
        for assignment in itertools.product(*([*takers[axis], None] for axis in axes_in_play)):
            given: dict[Label, Axes] = defaultdict(tuple)
            for axis, taker in zip(axes_in_play, assignment):
                if taker is not None:
                    given[taker] += (axis,)
            for chosen in itertools.product(*(self._cuts_for(label, axes, offers) for label, axes in given.items())):
                yield dict(zip(given, chosen))

    def _cuts_for(self, label: Label, axes: Axes, offers: list[tuple[Label, Cut]]) -> list[Cut]:
        known = [cut for other, cut in offers if other == label and tuple(sorted(cuts.axes_of(cut))) == axes]
        options = dict.fromkeys(known or [cuts.chunked(self.sizes[label], self.mesh, axes)])
        return [cut for cut in options if self.allows(label, cut)]

    def price(self, solution: Solution) -> float:
        """The bytes that a rank receives for the operands, and later for the result's new pending sum."""
        total = sum(cost(x.layout, target) * x.dtype.itemsize for x, target in zip(self.operands, solution.targets))
        if solution.summed:
            shape = tuple(math.prod(self.sizes.get(x, 1) for x in labels_of([dim])) for dim in solution.result_dims(0))
            result = solution.result_layout(0, shape)
            owed = result._replace(partial=summed_over(solution.summed), marked=())
            total += cost(owed, result.settled()) * max(x.dtype.itemsize for x in self.operands)
        return total
