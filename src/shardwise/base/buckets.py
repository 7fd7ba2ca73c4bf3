"""Sending many tensors in one message."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def bucketed(keys: Iterable[Hashable]) -> dict[Any, list[int]]:
    """The positions at which each key occurs, in the order of first occurrence."""
    buckets: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        buckets.setdefault(key, []).append(index)
    return buckets


def sum_as_one(terms: Sequence[Tensor], all_reduce: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Each term's sum over the ranks, by one `all_reduce` of a flat tensor. The sums are views of its result."""
    totals = all_reduce(torch.cat([term.reshape(-1) for term in terms]))
    return [total.view(term.shape) for total, term in zip(totals.split([term.numel() for term in terms]), terms)]
