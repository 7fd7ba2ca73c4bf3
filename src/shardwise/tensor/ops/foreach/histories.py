"""The histories of a list operator's results. Each position has its own, as if the operator had run on it alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, repeat, starmap
from math import pi
from typing import Any

from torch import Tensor

from shardwise.comm.collectives.annex import Annexed, mix
from shardwise.tensor.core import history
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.ops.foreach.call import Column, ListCall, Specs


def run(handler: Callable[[ListCall], Any], call: ListCall) -> Any:
    """`handler(call)`. Which positions it sets apart may differ by rank, so nothing of what it does may count."""
    spec = next(filter(None, call.specs), None)
    if spec is None:
        return handler(call)
    shared = [history.of_text(call.name)]
    is_fused = call.name.startswith("_fused")
    columns: list[Sequence[Any]] = []
    for index, value in enumerate([*call.args, *[call.kwargs[name] for name in sorted(call.kwargs)]]):
        if index in call.lists:
            columns.append(_of_column(call.columns[call.lists.index(index)], call.specs, is_fused))
        elif isinstance(value, (list, tuple)) and len(value) == call.length:
            columns.append([x * pi if x == x else 0 for x in value])  # see `of_numbers`. A NaN hashes by its address.
        elif isinstance(value, Tensor):
            shared.append(history.of(value) if type(value) is DTensor else history.of_plain(value, spec.mesh))
        elif isinstance(value, (int, float)) and value == value:
            shared.append(history.of_numbers([value]))
    rows, has_annex = zip(repeat(mix(*shared)), *columns), Annexed in map(type, chain(shared, *columns))
    made = list(starmap(mix, rows) if has_annex else map(hash, rows))
    lists = [call.args[index] for index in call.lists]
    if call.name in ("_foreach_copy_", "_foreach_zero_"):
        made = list(map(_after_filling, lists[0], lists[-1], columns[-1], repeat(len(lists) == 1)))
    results = handler(call)
    if not call.in_place:
        for position, result in enumerate(results):
            if type(result) is DTensor:
                history.give(result, made[position])
                if call.tracked:
                    history.inherit_cuts(result, [x[position] for x in lists if type(x[position]) is DTensor])
        return results
    rewrite_each(lists[0], made)
    # A fused optimizer has written its state through dispatch at these positions, and not at the others.
    for position in call.apart if is_fused else ():
        for tensors, before in zip(lists[1:], columns[1:]):
            if type(tensors[position]) is DTensor:
                history.rewrite(tensors[position], before[position])
    return results


def rewrite_each(targets: Sequence[Any], histories: Sequence[int]) -> None:
    for target, own in zip(targets, histories):
        if type(target) is DTensor:
            if (cell := target._cell) is None:  # spells out the commonest cases of `rewrite`
                target._history = own
            elif type(own) is type(cell.history) is type(target._history) is int:
                cell.history = own - target._history
            else:
                history.rewrite(target, own)


def _after_filling(target: Any, source: Any, values: int, zeroes: bool) -> int:
    if type(target) is not DTensor:
        return 0
    is_known = type(source) is not DTensor or history.is_known(source, target._layout.mesh)
    return history.after_filling(target, values if is_known and not zeroes else 0)


def _of_column(column: Column, firsts: Specs, is_fused: bool) -> list[int]:
    """A fused optimizer's plain scalars are its step counts. Reading those on an accelerator would slow each step."""
    if all(column.specs):
        return column.histories
    return [
        known if spec or not first or (is_fused and not (x.ndim or x.is_cpu)) else history.of_plain(x, first.mesh)
        for x, spec, known, first in zip(column.locals, column.specs, column.histories, firsts)
    ]
