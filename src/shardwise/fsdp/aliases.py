"""Ties by memory that are made after `fully_shard`. `parallel/ties.py` has those from before, and guards both kinds.

A later tie may share the shards' memory. If it does not, the optimizer's step raises, except that a weight which a
forward has tied to another gets that one's values after each step.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise.base import overlaps
from shardwise.fsdp.slots import Slot
from shardwise.parallel import ties
from shardwise.parallel.ties import View
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import local_of, share_elements


def tied_to(parameter: Tensor, slots: Iterable[Slot]) -> list[Slot]:
    """Those that hold another parameter with some of its memory."""
    others = [(slot, x) for slot in slots if isinstance(x := slot.parameter, DTensor) and x is not parameter]
    return [slot for slot, other in others if share_elements(other, parameter)]


def view_between(source: Tensor, target: Tensor) -> View | None:
    """What makes `target` of `source`, for two gathered weights that share memory, if that can be told."""
    whole, part = local_of(source), local_of(target)
    offset = int(part.storage_offset() - whole.storage_offset())
    if whole.dtype != part.dtype:
        return None
    for dims in itertools.permutations(range(whole.ndim)) if offset == 0 else ():
        turned = whole.permute(dims)
        is_same = (turned.shape, turned.stride()) == (part.shape, part.stride())
        if is_same and tuple([source.shape[dim] for dim in dims]) == target.shape:
            return operator.methodcaller("permute", dims)
    is_inside = offset >= 0 and overlaps.span_of(part)[1] <= overlaps.span_of(whole)[1]
    if is_inside and whole.is_contiguous() and (whole.shape, part.shape) == (source.shape, target.shape):
        return functools.partial(_strided, (part.shape, part.stride(), offset))
    return None


def _strided(geometry: tuple[Any, ...], source: Any) -> Tensor:
    return source.full_tensor().clone(memory_format=torch.contiguous_format).as_strided(*geometry)


def note_tie(source: Slot, target: Slot, view: View | None = None) -> None:
    """Once both are sharded. With a `view`, `source` may be trained, and `target` follows it."""
    ties.note((source.owner, source.name, source.parameter), (target.owner, target.name, target.parameter), view)
