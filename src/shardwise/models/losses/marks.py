"""Marks on a microbatch's tensors, which say what a mean of them would be divided by."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from shardwise.base.arguments import Args, Kwargs, leaves
from shardwise.models.losses import names
from shardwise.tensor.dtensor import DTensor, held_by


class Notes(dict[int, tuple[Any, Any]]):
    """By tensor. One number is known by its address, since a sharded module returns an alias of it."""

    def of(self, tensor: Any) -> Any:
        if not self or not isinstance(tensor, Tensor):
            return ()
        address = _address_of(tensor)
        holder, note = self.get(address or id(tensor), (None, ()))
        return note if address or (holder is not None and holder() is tensor) else ()

    def put(self, tensor: Tensor, note: Any) -> None:
        address = _address_of(tensor)
        if note:  # a number is held, so that no other gets its address
            self[address or id(tensor)] = tensor if address else weakref.ref(tensor), note
        else:
            self.pop(address or id(tensor), None)


class Marks:
    """Hears of each call in one microbatch of `rows`.

    Attributes:
        picked: Tensors whose first dim's size depends on the batch's values.
        sliced: Those whose first dim is a slice or lies within one row, so that it need not grow with the rows.
        masked: Integer tensors that a mask has changed. They are followed only if `follows_masks`.
        divisors: The totals that a tensor has been divided by, as in `mask / mask.mean()`.
    """

    def __init__(self, rows: int, follows_masks: bool) -> None:
        self._rows, self._follows_masks = rows, follows_masks
        self.picked, self.sliced, self.masked, self.divisors = Notes(), Notes(), Notes(), Notes()
        self._counts = Notes()  # numbers without a gradient that the microbatch's values have given
        self._before_limit = Notes()  # the count that a clamped one was made of
        self._read_counts: set[float] = set()
        self._totals = Notes()  # sums and means without a gradient
        self._all_positions = Notes()  # `arange(rows)`, which picks every row

    def note(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        first = args[0] if args else None
        if self._follows_masks:
            self._follow_masks(first if name == "setitem" else result, leaves((args, kwargs)))
        if name in ("getitem", "select", "unbind"):
            self._follow_single_rows(name, args, kwargs, result)
        if not isinstance(result, Tensor):
            if name in names.READS and self._counts.of(first):
                self.note_count(result)
            return
        if name == "arange":
            self._all_positions.put(result, result.numel() == self._rows)
        if self.picked or name in names.PICKS:
            self._follow_picks(name, args, result)
        if self.sliced or name in ("getitem", "narrow"):
            self._follow_slices(name, args, result)
        if self._totals or name in names.REDUCES:
            self._follow_totals(name, args, result)
        if not result.requires_grad and result.numel() == 1 and any(map(self.is_count, leaves(args))):
            self.note_count(result)
            self._note_limit(name, first, result)

    def _note_limit(self, name: str, first: Any, result: Tensor) -> None:
        if name in names.LIMITS and result is not first:
            self._before_limit.put(result, (first,))
        elif name in names.KEEPS:
            self._before_limit.put(result, self._before_limit.of(first))

    def zero_if_empty(self, count: Any) -> Any:
        """`clamp(min=1)` makes a microbatch in which nothing counts look like one in which one thing does."""
        before = self._before_limit.of(count)
        return count * (before[0] != 0) if before else count

    def note_count(self, count: Any) -> None:
        if isinstance(count, Tensor):
            self._counts.put(count, True)
        else:
            self._read_counts.add(count)

    def is_count(self, x: Any) -> bool:
        if not isinstance(x, Tensor):
            return x in self._read_counts
        may_have_rows = x.ndim and (x.numel() != 1 or self._rows == 1)  # and is no `torch.tensor([total])`
        return bool(may_have_rows or self._counts.of(x))

    def _follow_masks(self, result: Any, operands: list[Tensor]) -> None:
        if isinstance(result, Tensor) and not result.is_floating_point():
            self.masked.put(result, any(x.dtype is torch.bool or self.masked.of(x) for x in operands))

    def _follow_picks(self, name: str, args: Args, result: Tensor) -> None:
        first = args[0] if args else None
        if not (result.ndim and isinstance(first, Tensor) and first.ndim):
            return
        indices = leaves(args[1:]) if name in names.PICKS else ()
        takes_all = indices and self._all_positions.of(indices[0])  # as in `x[arange(len(x)), last]`
        if any(x.dtype is torch.bool or (x.ndim == 1 and not takes_all) for x in indices):
            self.picked.put(result, True)
            if not result.requires_grad:
                self.note_count(result.shape[0])
        elif self.picked.of(first) and (result.ndim == 1 or result.shape[0] == first.shape[0]):
            self.picked.put(result, True)

    def _follow_slices(self, name: str, args: Args, result: Tensor) -> None:
        index = args[1] if name == "getitem" else None
        index = index[0] if isinstance(index, tuple) and index else index
        is_slice = (name == "narrow" and args[1:2] == (0,)) or (
            isinstance(index, slice) and not (index.start is None and index.stop is None)
        )
        if result.requires_grad and result.ndim and (is_slice or (args and self.sliced.of(args[0]))):
            self.sliced.put(result, True)

    def _follow_single_rows(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        """As in a loop over the rows. What is left of one row may have a multiple of their number by chance."""
        place = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        place = place[0] if isinstance(place, tuple) and place else place
        is_single = isinstance(place, int) and (name == "getitem" or place == 0)
        if is_single and args and args[0].requires_grad and args[0].shape[:1] == (self._rows,):
            for row in leaves(result):
                self.sliced.put(row, bool(row.ndim))

    def _follow_totals(self, name: str, args: Args, result: Tensor) -> None:
        """Weights that add up to 1 hide what a mean is divided by. That is followed while it stays a factor."""
        first = args[0] if args else None
        if not result.ndim:
            is_kept = (name in names.KEEPS or name in names.GUARDS or name in names.ADDS) and self._totals.of(first)
            self._totals.put(result, not result.requires_grad and (name in names.REDUCES or is_kept))
            return
        found: tuple[Tensor, ...] = ()
        if name in names.MULTIPLIES:
            found = tuple(total for x in args for total in self.divisors.of(x))
        elif name in names.GUARDS:
            found = max(map(self.divisors.of, args), key=len, default=())
        elif name in names.DIVIDES and len(args) == 2:
            found = (*self.divisors.of(first), *filter(self._totals.of, args[1:]))
        elif name in names.KEEPS or name in names.NEGATES or name in names.REDUCES:
            found = self.divisors.of(first)
        if found or result is first:
            self.divisors.put(result, found)


def _address_of(tensor: Tensor) -> int:
    """Of one number. 0 for any other tensor, and on the meta device."""
    return held_by(tensor).data_ptr() if type(tensor) in (Tensor, DTensor) and tensor.numel() == 1 else 0
