"""What one operator adds to the histories of its results. The plan cache keeps that beside the plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from math import pi
from typing import Any

import torch
from torch import Tensor

from shardwise.base.arguments import Args, Kwargs, written_by
from shardwise.base.modes import state
from shardwise.base.schema import schema_of
from shardwise.comm.collectives.annex import mix, with_annexes
from shardwise.comm.collectives.subject import sending
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.tensor.core import history
from shardwise.tensor.core.history import PRIME
from shardwise.tensor.dispatch.plans import LocalPlan, OperatorPlan, Shortcut
from shardwise.tensor.dtensor import DTensor

# Their result has the values of their first operand. With a dtype, the last two do not.
_COPIES = {"alias", "clone", "contiguous", "detach", "lift_fresh", "pin_memory", "_pin_memory", "to", "_to_copy"}
# Their first operand is often a `torch.empty`, whose values differ between ranks and are never read.
_FILLING = ("copy", "scatter", "put", "fill")  # the ends of their names
_REPLACING = {"copy_", "fill_", "zero_", "normal_", "uniform_"}  # all values of their first operand
_OF_THE_RANK = {"device", "generator", "non_blocking", "pin_memory"}  # arguments


@dataclasses.dataclass(slots=True)
class Step:
    """
    Attributes:
        digest: Of the operator and its arguments, less the floats that a call passes. None for a copy.
        read, written: Positions among the call's tensors.
        is_compound: Its plan may send tensors that it makes on the way, or draw random numbers.
        of_plain: Gives the history of a plain operand.
        has_cuts: Gradients are enabled, which the cache's key holds too.
    """

    digest: int | None
    read: Sequence[int]
    written: Sequence[int]
    mesh: DeviceMesh
    is_compound: bool = False
    of_plain: Callable[[Tensor, DeviceMesh], int] = history.of_plain
    has_cuts: bool = dataclasses.field(default_factory=torch.is_grad_enabled)

    def run(self, shortcut: Shortcut, operands: list[Any], floats: list[float], args: Args, kwargs: Kwargs) -> Any:
        """Every operator pays for these lines, so they spell out the functions of `history`."""
        made, cuts = self.digest, 0
        if made is None:
            x = operands[self.read[0]]
            made, cuts = history.of(x), self.has_cuts and x._local.requires_grad and history.cuts_of(x)
        else:
            if floats:
                for number in floats:
                    made += (own := hash(number * pi)) * (own + 1) % PRIME
            for index in self.read:
                x = operands[index]
                if type(x) is not DTensor:
                    part = self.of_plain(x, self.mesh)
                elif (cell := x._cell) is None:
                    part = x._history
                    if self.has_cuts:
                        cuts += cuts + (x._cuts if x._local.requires_grad else part)
                else:
                    part = x._history + cell.history
                    if self.has_cuts:
                        cuts += cuts + (x._cuts + cell.cuts if x._local.requires_grad else part)
                made = hash((made, part)) if type(part) is type(made) is int else mix(made, part)
        if self.is_compound:
            before, result = history.draws(self.mesh), sending((made, self.mesh.grid), shortcut, operands, args, kwargs)
            if history.draws(self.mesh) != before:  # the numbers are dealt out in the order of memory
                orders = [dim for x in operands if type(x) is DTensor for dim in x._spec.order or ()]
                made = mix(made, history.of_count(before, self.mesh), *orders)
        else:
            result = shortcut(operands, args, kwargs)
        if type(result) is DTensor:
            if result is not operands[0] and result is not operands[-1]:
                cell = result._cell
                result._history = made if cell is None else made - cell.history
                if cuts and result._local.requires_grad:
                    result._cuts = cuts % PRIME if cell is None else cuts % PRIME - cell.cuts
        else:
            _give_each(result, operands, made, cuts)
        if not self.written:
            return result
        for index in self.written:
            history.rewrite(operands[index], made)
            if cuts and operands[index]._local.requires_grad:
                history.add_cuts(operands[index], cuts)
        return result

    def for_function(
        self, order: Sequence[int], operands: int, floats: list[float], operator_floats: list[float]
    ) -> Step:
        """The same step, for a function that passes its tensors on in `order`. A rank may have either in its cache."""
        shift = history.of_numbers(operator_floats) - history.of_numbers(floats)
        read, written = ([order[index] for index in positions] for positions in (self.read, self.written))
        digest = None if self.digest is None else self.digest + shift
        return dataclasses.replace(self, digest=digest, read=read, written=written).quickest(operands, floats)

    def quickest(self, operands: int, floats: list[float]) -> Step:
        """The same step as a `Step` or an `Inference`, for a call with so many tensors."""
        if type(self) not in (Step, Inference):
            return self
        is_special = self.digest is None or self.has_cuts or self.written or self.is_compound or floats
        kind = Step if is_special or list(self.read) != list(range(operands)) else Inference
        return kind(*[getattr(self, field.name) for field in dataclasses.fields(self)])


class Inference(Step):
    """`Step`, for nearly all operators of a decoded token: no graph, write or float, and all operands in order."""

    __slots__ = ()

    def run(self, shortcut: Shortcut, operands: list[Any], floats: list[float], args: Args, kwargs: Kwargs) -> Any:
        made: Any = self.digest
        for x in operands:
            if type(x) is not DTensor:
                part = self.of_plain(x, self.mesh)
            elif (cell := x._cell) is None:
                part = x._history
            else:
                part = x._history + cell.history
            made = hash((made, part)) if type(part) is type(made) is int else mix(made, part)
        result = shortcut(operands, args, kwargs)
        if type(result) is not DTensor:
            return _give_each(result, operands, made, 0)
        if result is not x and result is not operands[0]:
            result._history = made if (cell := result._cell) is None else made - cell.history
        return result


class Filling(Step):
    """Replaces all values of a tensor, so how the old ones came to be no longer counts."""

    def run(self, shortcut: Shortcut, operands: list[Any], floats: list[float], args: Args, kwargs: Kwargs) -> Any:
        target = operands[self.written[0]]
        rest = history.after_filling(target, 0)
        result = super().run(shortcut, operands, floats, args, kwargs)
        if rest:
            history.rewrite(target, mix(rest, history.of(target)))
        return result


class Accumulation(Step):
    """Adds pending sums, and their histories. A rank may add any number of its own terms, which have none."""

    def run(self, shortcut: Shortcut, operands: list[Any], floats: list[float], args: Args, kwargs: Kwargs) -> Any:
        terms, cuts = history.of_each(operands), self.has_cuts and history.cuts_among(operands)
        total, result = with_annexes(sum(map(int, terms)), tuple(terms)), shortcut(operands, args, kwargs)
        (history.rewrite if self.written else history.give)(result, total)
        history.give_cuts(result, cuts)
        return result


def step_of(
    op: Any, plan: OperatorPlan, args: Args, kwargs: Kwargs, operands: list[Any], floats: list[float]
) -> Step | None:
    """None if its arguments may differ between ranks: `torch.distributed`'s, or an activation of a rank's own batch."""
    if not state.compares or "c10d" in op.namespace:
        return None
    name, schema = op.overloadpacket.__name__, schema_of(op)
    first = next(x for x in operands if type(x) is DTensor)
    given = schema.by_name(args, kwargs)
    mesh = plan.mesh if isinstance(plan, LocalPlan) else first.device_mesh
    if name in _COPIES and operands[0] is first and _keeps_dtype(first, given):
        return Step(None, [0], (), mesh)
    targets, ids = written_by(op, args, kwargs) if schema.written else (), list(map(id, operands))
    written = [ids.index(id(x)) for x in targets if type(x) is DTensor]  # `x.add_(x)` shares a step with `x.add_(y)`
    if plan.has_own_batch and not any(operands[index]._spec.batch_axes for index in written):
        return None
    unread = _unread(name, given, operands)
    read = [index for index, x in enumerate(operands) if type(x) is DTensor or index not in unread]
    if name in ("add", "add_") and _are_terms(operands) and given.get("alpha", 1) == 1:
        return Accumulation(0, read, written, mesh)
    kind = Filling if name in _REPLACING and written == [0] else Step
    if kind is Filling:
        read = [i for i in read[1:] if type(operands[i]) is not DTensor or history.is_known(operands[i], mesh.grid)]
        if name == "copy_" and read and _is_like(operands[1], first):
            return Filling(None, read, written, mesh)
    all_floats: list[float] = []
    text = _spelled([value for key, value in given.items() if key not in _OF_THE_RANK], all_floats)
    digest = history.of_text(f"{name} {text}") + history.of_numbers(all_floats) - history.of_numbers(floats)
    is_compound = type(plan) is OperatorPlan and not plan.has_own_batch
    are_dense = all(history.is_always_dense(x, mesh) for x in operands if type(x) is not DTensor)
    step = kind(digest, read, written, mesh, is_compound, history.of_dense if are_dense else history.of_plain)
    return step.quickest(len(operands), floats)


def _give_each(result: Any, operands: list[Any], made: int, cuts: int) -> Any:
    """For a result that may hold several tensors. Returns it."""
    if isinstance(result, (tuple, list)):
        given = set(map(id, operands))
        for position, x in enumerate(result):
            if type(x) is DTensor and id(x) not in given:
                history.give_cuts(history.give(x, mix(made, position)), cuts)
    return result


def _keeps_dtype(tensor: DTensor, given: dict[str, Any]) -> bool:
    return (given.get("dtype") or getattr(given.get("other"), "dtype", tensor.dtype)) is tensor.dtype


def _is_like(source: Tensor, target: DTensor) -> bool:
    return type(source) is DTensor and source.shape == target.shape and source.dtype is target.dtype


def _are_terms(operands: list[Any]) -> bool:
    layouts = [x._layout if type(x) is DTensor else None for x in operands]
    return len(layouts) == 2 and layouts[0] == layouts[1] and {op for _, op in layouts[0].partial} == {"sum"}  # type: ignore[union-attr]


def _unread(name: str, given: dict[str, Any], operands: list[Tensor]) -> range:
    """Where the values of a plain operand may differ between the ranks of a correct program."""
    beta = given.get("beta")
    if _may_replace_all(name, given, operands) or (isinstance(beta, (int, float)) and beta == 0):
        return range(1)
    return range(1, len(operands)) if name.endswith(history.LIKENED) or name == "to" else range(0)


def _may_replace_all(name: str, given: dict[str, Any], operands: list[Tensor]) -> bool:
    """Whether no value of the first operand need remain. Calls in place may fill a tensor part by part."""
    if not name.strip("_").endswith(_FILLING) or given.get("accumulate") or given.get("reduce"):
        return False
    if name.endswith("_") or name in ("copy", "fill"):
        return True
    if name.endswith("fill") or "mask" in given:  # no shape tells how many elements these write
        return False
    written = given["index"] if name == "scatter" else operands[-1]  # its source may be larger than what it takes
    return written.numel() >= operands[0].numel() > 0


def _spelled(value: Any, floats: list[float]) -> str:
    """The same in every process. Floats are collected instead, since one plan serves calls with any."""
    kind = type(value)
    if kind is float and value == value:
        floats.append(value)
        return "float"
    if isinstance(value, (list, tuple)):
        return f"[{' '.join([_spelled(item, floats) for item in value])}]"
    return repr(value) if kind in (int, bool, float, complex, str, torch.dtype) else "?"
