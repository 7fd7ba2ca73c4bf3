"""The last resort for code without a rule: every rank runs it on the whole operands."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base import transforms
from shardwise.base.arguments import Args, Kwargs, map_leaves
from shardwise.base.containers import map_arguments, tensors_among
from shardwise.base.scope import Scope, scoped
from shardwise.base.text import name_of
from shardwise.layout.layout import Layout
from shardwise.reshard.cost import cost
from shardwise.tensor.core import aliasing, own_batches, reading, rebinding
from shardwise.tensor.core.watch import Watch, counting_writes
from shardwise.tensor.dtensor import DTensor

warned: set[Any] = set()


class GatherWarning(UserWarning):
    """An operator has no rule, so its operands were gathered on every rank."""


def warn(op: Any, operands: Sequence[Any]) -> None:
    """Once for each operator, function or `autograd.Function`. The operands are specs, or what a rule sees."""
    sharding = [x for x in operands if any(x.layout.shardings)]
    if sharding and op not in warned:
        warned.add(op)
        size = sum(cost(x.layout, Layout.replicated(x.layout.mesh, x.shape)) * x.dtype.itemsize for x in sharding)
        warnings.warn(
            f"{name_of(op) if isinstance(op, type) else op} has no sharding rule for these operands, so each rank "
            f"gathers them, {size:,.0f} bytes, and computes the whole result. shardwise.register_rule can give it a "
            "rule.",
            GatherWarning,
            stacklevel=1,
        )


def copy_of(tensor: DTensor) -> Tensor:
    """The whole tensor, with the strides that it has on one device, in memory that may be written."""
    if transforms.has_levels():  # `vmap` cannot copy a batch into one tensor
        return reading.whole(tensor).clone(memory_format=torch.contiguous_format)
    return torch.empty_like(tensor._spec.meta, device=tensor.device).copy_(reading.whole(tensor))


@scoped(lambda *_, **__: Scope(fallback=True))
def run_whole(function: Callable[..., Any], args: Args, kwargs: Kwargs, *, kernel: type | None = None) -> Any:
    """Runs any function on the gathered operands. Its results are replicated, and its writes are copied back.

    `kernel` is the `autograd.Function` that `function` applies. It may write to memory without telling autograd.
    """
    given = tensors_among((*args, kwargs))
    if own_batches.has_activation(given):
        return own_batches.call_on_gathered(function, name_of(function), args, kwargs)
    tensors = [x for x in given if isinstance(x, DTensor)]
    warn(kernel or function, [x._spec for x in tensors])
    copies = [counting_writes(copy_of(x)) for x in tensors]
    versions, watches = list(map(aliasing.version_of, copies)), list(map(Watch, copies))
    for watch in watches if kernel else ():
        watch.start()
    remaining = iter(copies)
    *positional, keywords = map_arguments(lambda x: next(remaining) if isinstance(x, DTensor) else x, (*args, kwargs))
    result = function(*positional, **keywords)
    originals = {id(copy): tensor for copy, tensor in zip(copies, tensors)}
    for tensor, copy, version, watch in zip(tensors, copies, versions, watches):
        if aliasing.version_of(copy) != version:
            tensor.copy_(copy)
        elif watch.saw_write() and 0 not in tensor.stride():  # a kernel has to copy an expanded tensor first
            tensor.data.copy_(copy.detach())

    def distributed(x: Tensor) -> Tensor:
        if id(x) in originals or isinstance(x, DTensor):
            return originals.get(id(x), x)
        return rebinding.as_replicated(x, tensors[0]._spec)

    return map_leaves(distributed, result)
