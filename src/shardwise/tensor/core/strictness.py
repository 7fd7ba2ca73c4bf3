"""Refusing, under `strict()`, a move that an operator makes unasked."""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.text import name_of, show_operand
from shardwise.layout.layout import Layout
from shardwise.layout.placements import from_layout


class _Outermost(threading.local):
    call: tuple[Any, list[Tensor]] | None = None  # the user's operator, while its decomposition runs


outermost = _Outermost()


def refuse_move(tensor: Tensor, target: Layout, call: tuple[Any, list[Tensor]] | None = None) -> None:
    """Under `strict()`, refuses communication that an operator needs. Outside an operator it was asked for."""
    call = call or outermost.call
    if call is None:
        return
    op, given = call
    if not any(tensor is operand for operand in given):  # an intermediate of a decomposition
        tensor = next(x for x in given if hasattr(x, "_layout") and not x._layout.is_replicated)
        target = Layout.replicated(target.mesh, tensor.shape)
    raise ShardwiseRuntimeError(
        f"strict(): {name_of(op)} on {', '.join(map(show_operand, given))} would communicate. To ask for that, "
        f"first call redistribute(mesh, {list(from_layout(target))}) on the operand that is {show_operand(tensor)}."
    )
