"""Each run of a loss function gets its own copy of a microbatch.

It may pop the labels, or mask them in place, and a trial or a pipeline runs it more than once on the same rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise.base.errors import ShardwiseValueError
from shardwise.models import inputs
from shardwise.models.data.microbatches import named
from shardwise.tensor.inner import writes_to


class Handouts:
    """
    Attributes:
        last: The copy of the last run as that left it, with the entries that it has popped.
    """

    def __init__(self, batch: Any, parts: int) -> None:
        self._batch, self.last = batch, batch
        self._whole = {id(x): (name, x, writes_to(x)) for name, x in inputs.tensors_in(named(batch)) if parts > 1}
        self._copies: list[tuple[Tensor, Tensor, int]] = []  # of the last run, with their writes when they were made
        self._written: dict[int, tuple[Tensor, Tensor]] = {}

    @contextlib.contextmanager
    def copy_of(self, part: Any, is_trial: bool) -> Iterator[Any]:
        copies = self._copies = []

        def clone(x: Tensor) -> Tensor:
            if id(x) in self._whole or x.requires_grad or x.is_meta:
                return x
            copy = x.clone()
            copies.append((x, copy.detach(), writes_to(copy)))  # an alias keeps the shape after a `squeeze_`
            return copy

        given = part if part is self._batch else inputs.with_tensors(clone, part)
        entries = dict(given) if isinstance(given, Mapping) else None
        try:
            yield given
        finally:  # a pipeline's stage leaves the loss function with an exception
            self.last = given if entries is None else {key: given.get(key, x) for key, x in entries.items()}
            if not is_trial:
                self._written |= {id(x): (x, copy) for x, copy, before in copies if writes_to(copy) != before}

    def writes(self) -> int:
        """Of the present or last run."""
        return sum(writes_to(copy) - before for _, copy, before in self._copies)

    def pass_on_writes(self) -> None:
        """Once, after the last run. A part is mostly a view of the caller's batch."""
        if written := [name for name, x, before in self._whole.values() if writes_to(x) != before]:
            raise ShardwiseValueError(
                f"The loss wrote in place to {written[0]!r} of the whole batch, and so once for each microbatch. Write "
                "out of place. The microbatches have added to .grad already, so call zero_grad() before you go on."
            )
        with torch.no_grad():
            for original, copy in self._written.values():
                original.copy_(copy)
