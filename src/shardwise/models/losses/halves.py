"""Noticing a loss that takes the two halves of its rows apart, as in `chosen, rejected = scores.chunk(2)`.

The batch then holds pairs, half a batch apart, and the halves of a microbatch are other rows.
"""

from __future__ import annotations

import warnings

from torch import Tensor, nn

from shardwise.base.arguments import Args, Kwargs
from shardwise.comm.job.caller import model_line

NAMES = frozenset({"chunk", "tensor_split", "split", "getitem"})


def warn_if_halved(name: str, args: Args, kwargs: Kwargs, result: object, rows: int, dim: int) -> None:
    """Of a call with one of the `NAMES`. It cannot raise, since code may also halve its rows to save memory."""
    x = args[0] if args else None
    if rows % 2 or not isinstance(x, Tensor) or isinstance(x, nn.Parameter) or x.shape[dim : dim + 1] != (rows,):
        return
    if rows == 2 and x.shape.count(2) > 1:  # it may be a stack of two
        return
    if name == "getitem":
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        is_halved = not dim and isinstance(index, slice) and repr(index) == repr(slice(rows // 2, None))
    else:
        is_halved = isinstance(result, tuple) and [each.shape[dim] for each in result] == [rows // 2] * 2
    if is_halved:
        warnings.warn(
            f"The loss splits the rows of a microbatch into two halves, at {model_line()}. If the batch holds pairs, "
            "such as all chosen rows and then all rejected ones, a microbatch pairs the wrong rows, and weight_fn= "
            "does not help. Give each half its own key in the batch, and concatenate them in loss_fn.",
            stacklevel=1,
        )
