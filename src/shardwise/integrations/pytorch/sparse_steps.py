"""`SparseAdam` and `Adagrad` with sparse gradients. Each row's update is its own, so a rank steps its own shard."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from shardwise.tensor.dtensor import DTensor, SparseDTensor
from shardwise.tensor.inner import conform, history, local_of, spec_of, wrap, writing


def update(
    original: Callable[..., None], params: list[Tensor], grads: list[Tensor], *rest: Any, **options: Any
) -> None:
    """Wraps a function that takes lists with an entry for each parameter."""
    apart = [index for index, gradient in enumerate(grads) if type(gradient) is SparseDTensor]
    if not apart:
        return original(params, grads, *rest, **options)
    columns = params, grads, *rest
    for index in apart:
        gradient: Any = grads[index]
        given = [*(each[index] if isinstance(each, list) else each for each in rest), *options.values()]
        source = history.mix(history.of(gradient), *(_of_setting(x, gradient) for x in given))
        with contextlib.ExitStack() as stack:
            shards = [
                [stack.enter_context(_shard(each[index], gradient, source))] if isinstance(each, list) else each
                for each in columns
            ]
            original(*shards, **options)
    others = [[x for i, x in enumerate(each) if i not in apart] if isinstance(each, list) else each for each in columns]
    return original(*others, **options)


def _of_setting(value: Any, gradient: DTensor) -> int:
    """Of an option or a count of steps."""
    if type(value) is Tensor and not value.ndim:
        return history.of_plain(value, gradient.device_mesh)
    return history.of_numbers([value]) if isinstance(value, int | float) else 0


@contextlib.contextmanager
def _shard(value: Any, gradient: DTensor, source: int) -> Iterator[Any]:
    """The part of a parameter or of its state that lies beside this rank's part of the gradient, to be written."""
    spec = spec_of(gradient)
    if value is gradient:
        yield local_of(gradient)
    elif not (isinstance(value, Tensor) and value.ndim):  # a count of steps
        yield value
    elif isinstance(value, DTensor) and (value.device_mesh, spec_of(value).layout) == (spec.mesh, spec.layout):
        with writing(value) as local:
            yield local
        history.rewrite(value, history.mix(history.of(value), source))
    else:  # as the sums of an Adagrad that was made before the model was sharded
        yield (local := conform(value, spec).clone())
        changed = history.give(wrap(local, spec.holding(local)), source)
        value.copy_(changed if isinstance(value, DTensor) else changed.full_tensor())
