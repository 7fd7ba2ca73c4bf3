"""Running code that is no operator by a rule: an `autograd.Function`, flex attention, a library's attention.

Such a kernel has no schema, and its arguments may be any objects. So its caller lists the tensors and the few facts
that the rule depends on. From there it takes an operator's way: the solver, the plan cache, moves and histories.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import transforms
from shardwise.base.arguments import invoke, leaves, map_leaves
from shardwise.base.dispatch_state import without_modes
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.lowering import phase
from shardwise.base.modes import state
from shardwise.base.scope import scoped
from shardwise.base.text import name_of
from shardwise.rules.form import Operand, Rule, Site
from shardwise.rules.solver import solve
from shardwise.tensor.core import aliasing, history
from shardwise.tensor.core.meshes import common_mesh
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.core.watch import RawWrites, counting_writes
from shardwise.tensor.dispatch import audit, empties, plan_cache, planning
from shardwise.tensor.dispatch.plans import LocalPlan
from shardwise.tensor.dispatch.steps import Step
from shardwise.tensor.dtensor import DTensor, held_by, wrap

Kernel = Callable[..., Any]  # takes this rank's `Site`, and then its shard of each tensor


class _Given(NamedTuple):
    what: Any
    kernel: Kernel
    arguments: Iterable[Any]


@scoped(lambda what, tensors, *_, **__: audit.scope_of(what, tensors))
def run(
    what: Any,
    tensors: Sequence[Tensor],
    kernel: Kernel,
    rule: Callable[..., Rule],
    *facts: Hashable,
    given: Iterable[Any] = (),
) -> Any:
    """Runs `kernel` in the layouts that `rule(operands, *facts)` allows. Messages call it by the name of `what`.

    The rule's `Misfit` is the caller's to catch. `given` are the kernel's arguments, whose floats join the history.
    """
    call = plan_cache.look_up((name_of(what), rule, facts), tuple(tensors), {})
    entry: Any = call.entry
    if entry is None:
        entry = without_modes(_plan, what, call.operands, rule, facts)
        plan_cache.remember(call, entry, any_floats=True)
    _, plan, step = entry
    shortcut = plan.bind(_Given(what, kernel, given), invoke)
    if state.checked or state.strict:
        shortcut = functools.partial(audit.run, what, shortcut, plan)
    if state.compares:
        floats = [x for x in given if type(x) is float and x == x]
        return step.run(shortcut, call.operands, floats, call.args, {})
    return shortcut(call.operands, call.args, {})


def _plan(what: Any, tensors: list[Tensor], rule: Callable[..., Rule], facts: tuple[Hashable, ...]) -> Any:
    mesh = common_mesh([x._spec for x in tensors if isinstance(x, DTensor)], name_of(what))
    if mesh.coordinate is None:
        raise ShardwiseRuntimeError(
            f"Rank {mesh.rank} is outside {mesh} and holds no values, which {name_of(what)} needs. Call it only where "
            "mesh.get_coordinate() is not None."
        )
    operands = [planning.operand_of(x, mesh) for x in tensors]
    solution = solve(rule(operands, *facts), operands)
    plan = _KernelPlan(invoke, mesh, operands, solution)
    plan.batch_axes = max(operand.batch_axes for operand in operands)
    plan.site = Site(mesh.grid, mesh.coordinate, solution.sizes, solution.choice)
    plan.site.padded = empties.empty_labels(plan.site)
    pairs = zip(operands, solution.targets)
    plan.moved = tuple(i for i, (x, to) in enumerate(pairs) if to._replace(reduced=x.layout.reduced) != x.layout)
    return None, plan, Step(history.of_text(name_of(what)), range(len(tensors)), (), mesh)


class _KernelPlan(LocalPlan):
    """Each call brings its own kernel, and only running that shows which operands it writes."""

    site: Site
    moved: tuple[int, ...]  # the operands of which the kernel gets a copy or a part

    def run(self, function: Any, _: Any, operands: list[Any], args: Any, kwargs: Any) -> Any:
        written: list[int] = []
        shards: list[Tensor] = []
        raw_writes: list[RawWrites] = []

        def noting_writes(*local: Tensor) -> Any:
            given = list(map(counting_writes, local)) if isinstance(function.what, type) else local
            versions = list(map(aliasing.version_of, given))
            out = function.kernel(self.site, *given)
            if originals := {id(alias): x for alias, x in zip(given, local) if alias is not x}:
                out = map_leaves(lambda x: originals.get(id(x), x), out)
            # In inference mode `mark_dirty` counts for nothing, but a Function returns the very input that it marks.
            dirty = {id(x) for x in leaves(out)} if any(x.is_inference() for x in local) else ()
            for index, (x, alias) in enumerate(zip(local, given)):
                if aliasing.version_of(alias) != versions[index] or id(x) in dirty:
                    written.append(index)
            return out

        kernel = noting_writes
        if self.site.padded:
            kernel = empties.padded(kernel, self.site, self.solution, self.operands, written)

        def on_shards(_: Any, local: list[Tensor], *unused: Any) -> Any:
            shards.extend(local)
            for index in lent:
                aliasing.lend_once(operands[index])
            if watched:
                raw_writes.append(RawWrites(self._kind_of(function), {i: local[i] for i in watched}))
            return kernel(*local)

        watched, lent = self._exposed(operands) if isinstance(function.what, type) else ([], [])
        result = super().run(kernel, on_shards, operands, args, kwargs)
        for index in written:
            self._pass_on(operands[index], shards[index], self.operands[index], self.solution.targets[index])
        for each in raw_writes:
            refusal = (
                f"{name_of(function.what)} wrote to the memory of its operand {{}}, of which it had a copy, so the "
                "write would be lost. Pass that operand to ctx.mark_dirty, or write to a clone()."
            )
            for index in each.found(self.mesh, self.moved, written, refusal):
                target, shard = operands[index].data, shards[index].detach()
                if 0 not in target.stride():  # an expanded tensor cannot take it
                    self._pass_on(target, shard, self.operands[index], self.solution.targets[index])
        return result

    def _kind_of(self, given: _Given) -> Hashable:
        """A fused loss writes its gradient over an input only if that needs one, or if a flag says so."""
        flags = [x.requires_grad if isinstance(x, Tensor) else x is True for x in given.arguments]
        return given.what, self.mesh.key, self.moved, torch.is_grad_enabled(), *flags

    def _exposed(self, operands: list[Any]) -> tuple[list[int], list[int]]:
        """For writes to raw memory: the operands of which the kernel has a copy, and the DTensors that it has as is."""
        if phase.lowering or transforms.is_active() or any(x.is_meta for x in operands):
            return [], []
        copied = [i for i, x in enumerate(operands) if i in self.moved or getattr(x, "_mirror", None) is not None]
        return copied, [i for i, x in enumerate(operands) if type(x) is DTensor and i not in copied]

    def _pass_on(self, target: Tensor, shard: Tensor, operand: Operand, layout: Any) -> None:
        """Makes a write to `shard` one to `target`."""
        if shard is not held_by(target):
            target.copy_(wrap(shard, make_spec(self.mesh, layout, operand.strides, shard.dtype, shard.device)))
        elif isinstance(target, DTensor):
            aliasing.note_write(target)
            history.rewrite(target, history.mix(history.of(target), 2))
