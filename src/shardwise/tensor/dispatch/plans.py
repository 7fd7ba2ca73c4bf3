"""An operator plan is how one operator runs on operands of given specs. It is made once, and run many times."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base.arguments import Args, Invoke, Kwargs, map_leaves
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.comm.redistribute.moves import between
from shardwise.rules.form import Function, Operand
from shardwise.rules.solver import Solution
from shardwise.tensor.core import aliasing, rebinding
from shardwise.tensor.core.spec import Spec, dense_strides, in_order, make_spec, memory_order
from shardwise.tensor.dtensor import DTensor, wrap

Shortcut = Callable[[list[Any], Args, Kwargs], Any]
_STRIDED = torch.strided


class OperatorPlan:
    """Runs `function` on the distributed tensors themselves: a decomposition into other operators."""

    is_direct = False  # `function` is the operator, so any binding of it can run in its place
    is_fallback = False  # for want of a rule, it gathers sharded operands
    has_own_batch = False  # a `fully_shard` weight meets a tensor that may be this rank's own
    any_floats = False

    def __init__(self, function: Function) -> None:
        self.function = function

    def bind(self, function: Function, invoke: Invoke) -> Shortcut:
        """What the cache holds."""
        return functools.partial(self.run, function, invoke)

    def run(self, function: Function, invoke: Invoke, operands: list[Any], args: Args, kwargs: Kwargs) -> Any:
        return function(*args, **kwargs)


class LocalPlan(OperatorPlan):
    """Moves the operands into the solution's layouts, runs a kernel on the local tensors, and wraps the results."""

    batch_axes: tuple[int, ...] = ()
    has_fixed_shape = False  # no value, of a tensor or of a float, can change the result's shape

    def __init__(self, function: Function, mesh: DeviceMesh, operands: Sequence[Operand], solution: Solution) -> None:
        self.function, self.mesh, self.operands, self.solution = function, mesh, operands, solution
        self.any_floats = solution.rule.any_floats
        self.routes: list[tuple[int, aliasing.Route]] = []
        for index, (operand, target) in enumerate(zip(operands, solution.targets)):
            source = operand.layout
            if source != target and not torch.is_grad_enabled():  # no gradient to sum; the grad mode is in the key
                source, target = source._replace(reduced=()), target._replace(reduced=())
            if source != target:
                self.routes.append((index, aliasing.route(source, target, mesh.rank, operand.device)))
        # Where nothing is sharded the local tensors' strides are the global ones, and later results follow them.
        self.orders = [
            (index, order)
            for index, moves in (() if solution.choice else self.routes)
            if (order := memory_order(operands[index].shape, operands[index].strides))
            and any(move.communicates for move in moves)
        ]
        self._specs: dict[int, Spec] = {}
        self._fixed_spec: Spec | None = None  # of the only result, once its shape has been checked

    def run(self, function: Function, invoke: Invoke, operands: list[Any], args: Args, kwargs: Kwargs) -> Any:
        local = []
        for x in operands:  # a comprehension would cost a call
            local.append(x._local if type(x) is DTensor else x)
        if self.routes:  # an empty loop costs more than this test
            for index, moves in self.routes:
                local[index] = fetch(operands[index], moves)
            for index, order in self.orders:
                local[index] = in_order(local[index], order)
        out = invoke(function, local, args, kwargs)
        if type(out) is Tensor and out is not local[0]:
            spec = self._fixed_spec
            if spec is not None and out.dtype is spec.dtype:  # autocast can change that
                return wrap(out, spec)
            if out.layout is _STRIDED:
                spec = self.result_spec(0, out)
                self._fixed_spec = spec if self.has_fixed_shape else None
                return wrap(out, spec)
        return self.wrap_results(out, operands, local)

    def wrap_results(self, out: Any, operands: list[Any], local: list[Tensor]) -> Any:
        """A result that is one of the local operands, as from an in-place operator, is that operand."""
        originals = {id(shard): operand for shard, operand in zip(local, operands)}
        indices = itertools.count()

        def wrap_result(result: Tensor) -> Tensor:
            index = next(indices)
            if id(result) in originals:
                return originals[id(result)]
            return wrap(result, self.result_spec(index, result)) if result.layout is _STRIDED else result

        return map_leaves(wrap_result, out)

    def result_spec(self, index: int, local: Tensor) -> Spec:
        """Rules give no dtypes, nor the sizes of whole dims: the local result has them."""
        spec = self._specs.get(index)
        if spec is None or local.dtype is not spec.dtype or local.shape != spec.local_shape:
            spec = self._specs[index] = self.describe(index, local, local.device)
            if local.shape != spec.local_shape:
                raise ShardwiseRuntimeError(
                    f"The rule of this operator gives result {index} the local shape {spec.local_shape} on rank "
                    f"{self.mesh.rank}, but its kernel returned {tuple(local.shape)}. Mend the rule."
                )
        return spec

    def describe(self, index: int, local: Tensor, device: torch.device) -> Spec:
        layout = self.solution.result_layout(index, tuple(local.shape))
        return make_spec(
            self.mesh, layout, self.strides(index, layout.shape, local), local.dtype, device, self.batch_axes
        )

    def strides(self, index: int, shape: tuple[int, ...], local: Tensor) -> tuple[int, ...]:
        order = self.solution.rule.order
        if order is None and not self.solution.choice:
            return local.stride()  # the local result has the global shape
        return dense_strides(shape, order if order and len(order) == len(shape) else None)


class ViewPlan(LocalPlan):
    """The results share memory with the first operand, or else with a mirror of it."""

    viewed: Sequence[Tensor] = ()  # on the meta device; empty if that cannot tell

    def run(self, function: Function, invoke: Invoke, operands: list[Any], args: Args, kwargs: Kwargs) -> Any:
        base, mirror, local = operands[0], None, []
        for x in operands:
            local.append(x._local if type(x) is DTensor else x)
        for index, moves in self.routes:
            if index == 0 and type(base) is DTensor:
                mirror = aliasing.Mirror(base, self.operands[0].layout, self.solution.targets[0])
                local[0] = mirror.copy
            else:
                local[index] = fetch(operands[index], moves)
        try:
            out = invoke(function, local, args, kwargs)
        except RuntimeError:
            if not self.viewed or type(base) is not DTensor or local[0].is_contiguous():
                raise
            # The global strides allow this view, and the local ones do not.
            mirror = aliasing.Mirror(base, base._layout, base._layout)
            out = invoke(function, [mirror.copy, *local[1:]], args, kwargs)
        if type(out) is Tensor and type(base) is DTensor:
            spec = self._fixed_spec or self.result_spec(0, out)
            if len(operands) == 1:  # unlike in `x[index]`, no value can change the shape
                self._fixed_spec = spec
            return aliasing.view_of(base, out, spec, mirror, self.shifts.get(0))
        indices = itertools.count()
        if type(base) is not DTensor:
            return map_leaves(lambda x: aliasing.wrap_view_of_plain(x, self.result_spec(next(indices), x)), out)

        def wrap_view(view: Tensor) -> Tensor:
            index = next(indices)
            return aliasing.view_of(base, view, self.result_spec(index, view), mirror, self.shifts.get(index))

        return map_leaves(wrap_view, out)

    @functools.cached_property
    def shifts(self) -> dict[int, int]:
        """By how many bytes each result starts after the first operand, on one device."""
        return {index: int(view.storage_offset()) * view.itemsize for index, view in enumerate(self.viewed)}

    def describe(self, index: int, local: Tensor, device: torch.device) -> Spec:
        spec = super().describe(index, local, device)
        is_shifted = self.operands[0].is_shifted or not self.viewed or self.viewed[index].storage_offset()
        return spec.replace(is_shifted=True) if is_shifted else spec

    def strides(self, index: int, shape: tuple[int, ...], local: Tensor) -> tuple[int, ...]:
        return self.viewed[index].stride() if self.viewed else local.stride()


class WritePlan(LocalPlan):
    """Some operands are written. One that had to move is computed in the new layout, and copied back."""

    written: Sequence[int] = ()

    def run(self, function: Function, invoke: Invoke, operands: list[Any], args: Args, kwargs: Kwargs) -> Any:
        own = [x._local if type(x) is DTensor else x for x in operands]
        local = own.copy()
        for index, moves in self.routes:
            if index in self.written:
                local[index] = functools.reduce(lambda shard, move: move(shard), moves, own[index]).clone()
            else:
                local[index] = fetch(operands[index], moves)
        out = invoke(function, local, args, kwargs)
        for index in self.written:
            target = operands[index]
            if local[index] is not own[index]:
                self._copy_back(index, local[index], own[index])
            if type(target) is DTensor:
                if own[index].shape != target._spec.local_shape:
                    self._resized(target)
                aliasing.note_write(target)
        return operands[0] if out is local[0] else self.wrap_results(out, operands, local)

    def _copy_back(self, index: int, result: Tensor, own: Tensor) -> None:
        operand = self.operands[index]
        back: Any = between(
            self.solution.targets[index], operand.layout, self.mesh.rank, operand.device, operand.device
        )
        own.copy_(back(result))

    def _resized(self, target: DTensor) -> None:
        spec, local = target._spec, target._local
        layout = spec.layout.replicated(spec.layout.mesh, local.shape)
        rebinding.rebind(target, local, make_spec(spec.mesh, layout, local.stride(), local.dtype, local.device))


def fetch(operand: Tensor, moves: aliasing.Route) -> Tensor:
    if type(operand) is DTensor:
        return aliasing.fetch(operand, moves)
    for move in moves:
        operand = move(operand)
    return operand
