"""The sorts and selections that a loss depends on, as in `losses.topk(k).values.mean()`.

Across rows, no weights make the microbatches' results the batch's. Shapes only suggest which dim has the rows, since a
stack of two heads looks like two rows. So the dim's length is noted, to be compared between parts of two sizes.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardwise.base.arguments import Args, Kwargs, leaves
from shardwise.comm.job.caller import model_line
from shardwise.models.losses import names
from shardwise.models.losses.marks import Notes

Ordering = tuple[str, int]  # its line, and how many things it has ordered


class Orderings:
    """Hears of each call in one microbatch, which has `rows` along `dim`."""

    def __init__(self, rows: int, dim: int) -> None:
        self._rows, self._dim = rows, dim
        self._of_tensors = Notes()
        self._of_floats: dict[float, frozenset[Ordering]] = {}  # such as a threshold that was read with `item`

    def of(self, value: Any) -> frozenset[Ordering]:
        """Those that it was computed from."""
        return frozenset(self._of_floats.get(value, ()) if isinstance(value, float) else self._of_tensors.of(value))

    def note(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        length = self._length(name, args, kwargs) if name in names.ORDERS else None
        if length is None and not self._of_tensors:
            return
        own = () if length is None else [(model_line(), length)]
        if found := frozenset(own).union(*map(self.of, (*args, *kwargs.values(), *leaves((args, kwargs))))):
            for tensor in leaves(args[0] if name == "setitem" else result):
                self._of_tensors.put(tensor, found)
            if isinstance(result, float):
                self._of_floats[result] = found

    def _length(self, name: str, args: Args, kwargs: Kwargs) -> int | None:
        """Of the dim that the call orders, if that may have the rows. Routers sort integers, and undo that."""
        x, (position, default) = args[0] if args else kwargs.get("input"), names.ORDERS[name]
        dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis", default))
        if not (isinstance(x, Tensor) and x.ndim and x.is_floating_point()):
            return None
        if dim is None:  # the largest of all is a statistic, or cancels as in `logits - logits.max()`
            return None if name in names.EXTREMES else x.numel()
        listed = dim if isinstance(dim, tuple | list) else [dim]
        for each in (each % x.ndim for each in listed if isinstance(each, int)):
            size = x.shape[each]
            is_elsewhere = size % self._rows == 0 and (size == x.numel() or x.shape[self._dim % x.ndim] % self._rows)
            if each in (0, self._dim) or is_elsewhere:
                return size
        return None
