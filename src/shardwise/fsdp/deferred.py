"""The `.grad` of a parameter for which gradients have accumulated without sync.

On one device they would be in `.grad`. So reading it reduces them first, and assigning to it drops them. That serves
optimizers, clipping and every way to zero a gradient, none of which knows about units. A gradient that was read
earlier would have grown too, so using it, or a view of it, reduces them as well.
"""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import before_next_use, grad_keeper_of, held_by, set_grad, set_grad_keeper, wrappers_of_grad


class Accumulator(Protocol):
    """A `Reduction`."""

    def has_deferred(self, parameter: Tensor) -> bool: ...

    def has_gradient(self, parameter: Tensor) -> bool: ...

    def flush(self) -> None: ...

    def forget(self, parameter: Tensor) -> None: ...


def note(parameter: DTensor, accumulator: Accumulator) -> None:
    """`accumulator` is about to hold a part of the parameter's gradient."""
    keeper = grad_keeper_of(parameter)
    if not isinstance(keeper, _Deferred):
        set_grad_keeper(parameter, keeper := _Deferred(parameter))
    keeper.accumulators[accumulator] = None
    for wrapper in wrappers_of_grad(parameter) or ():
        before_next_use(wrapper, keeper.flush)


def is_possible(parameter: DTensor) -> bool:
    """Not if its gradient can be read unnoticed, as through a flat buffer whose slice was assigned to `.grad`."""
    return wrappers_of_grad(parameter) is not None


def has_gradient(parameter: DTensor) -> bool:
    """Whether something has accumulated for it. Unlike reading `.grad`, this reduces nothing."""
    keeper = grad_keeper_of(parameter)
    return isinstance(keeper, _Deferred) and any(each.has_gradient(parameter) for each in keeper.accumulators)


class _Deferred:
    """Stays until `.grad` is next read or assigned, though a backward with sync may have left it nothing to do."""

    def __init__(self, parameter: DTensor) -> None:
        self._parameter = parameter
        self.accumulators: dict[Accumulator, None] = {}  # a tied parameter has several
        self._is_dropped = False  # what had accumulated, by an assignment

    def _holding(self) -> list[Accumulator]:
        return [each for each in self.accumulators if each.has_deferred(self._parameter)]

    def flush(self) -> None:
        if self._is_dropped:
            raise ShardwiseRuntimeError(
                f"A gradient of shape {tuple(self._parameter.shape)} was kept across a backward without sync, and what "
                "that accumulated was dropped before it had been added, by zero_grad() or an assignment to .grad. Read "
                "parameter.grad before you zero it, or keep a clone()."
            )
        for accumulator in self._holding():
            accumulator.flush()

    def _end(self, wrappers: list[DTensor] | None) -> None:
        self.accumulators = {}
        set_grad_keeper(self._parameter, None)
        for wrapper in () if self._is_dropped else wrappers or ():
            held_by(wrapper)  # a use, so that the next keeper can listen

    def get(self) -> Tensor | None:
        self.flush()
        self._end(wrappers_of_grad(self._parameter))
        return self._parameter.grad

    def set(self, value: Tensor | None) -> None:
        wrappers = wrappers_of_grad(self._parameter)
        set_grad(self._parameter, value)
        self._is_dropped = bool(self._holding())
        for accumulator in self.accumulators:
            accumulator.forget(self._parameter)
        self._end(wrappers)

    def before_requires_grad(self, local: Tensor, value: bool) -> None:
        """What has accumulated stays, as `.grad` does."""
