"""Running sums and their kin. Over a cut dim each rank scans its piece, and only the pieces' totals travel."""

from typing import Any

import torch
from torch import Tensor

from shardwise.layout import cut as cuts
from shardwise.layout.cut import Cut, Factor
from shardwise.rules.form import Call, Derived, Function, Rule, Site
from shardwise.rules.registry import functional_form, rule
from shardwise.rules.tools.dtypes import result_dtype, wide
from shardwise.rules.tools.stages import whole_along

# For each scan: how a total joins what follows it, and the total of nothing.
_JOINS: dict[str, tuple[Function, int]] = {"cumsum": (torch.add, 0), "cumprod": (torch.mul, 1)}


@rule("cummax", "cummin", "logcumsumexp", "_logcumsumexp")
def along_a_whole_dim(call: Call) -> Rule:
    dims = call.self.labels([call.dim])
    return Rule({call.self: dims}, [dims])


@rule(*_JOINS)
def scan(call: Call) -> Rule | Function:
    x, dim, op = call.self, call.self.dim(call.dim), call.op
    if not x.is_cut(dim) or not x.numel or _one_each_in_order(x.layout.cuts[dim]) is None:
        return along_a_whole_dim(call)
    if functional := functional_form(op):
        return lambda x, *args, **kwargs: x.copy_(functional(x, *args, dtype=kwargs.get("dtype") or x.dtype))
    join, neutral = _JOINS[op.overloadpacket.__name__]
    inexact = x.dtype.is_floating_point or x.dtype.is_complex
    dtype = call.dtype or (x.dtype if inexact else torch.int64)
    working = wide(dtype) if dtype.is_floating_point else dtype

    def kernel(site: Site) -> Function:
        start = site.runs(dim)[0][0]
        pieces = cuts.as_one_factor(site.cuts[dim]).pieces if site.is_cut(dim) else ()
        turn = sum(piece[0][0] < start for piece in pieces if piece)

        def scan_piece(piece: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
            scanned = op(piece.to(dtype), dim, dtype=working)
            turns = torch.full((), turn, device=piece.device).expand(piece.shape)
            return scanned, turns, scanned.narrow(dim, -1, 1).clone()

        return scan_piece

    def carry(parts: tuple[Tensor, Tensor, Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scanned, turns, totals = parts
        totals = whole_along(totals, [dim])
        earlier = [torch.full_like(totals.narrow(dim, 0, 1), neutral), totals.narrow(dim, 0, totals.shape[dim] - 1)]
        carried = op(torch.cat(earlier, dim), dim, dtype=working).gather(dim, turns)
        return join(carried, scanned).to(result_dtype(op, x) if inexact and not call.dtype else dtype)

    totals = x.labels()
    totals[dim] = Derived(dim, _one_each_in_order)
    return Rule({x: x.labels()}, [x.labels(), x.labels(), totals], kernel=kernel, then=carry)


def _one_each_in_order(cut: Cut) -> Cut | None:
    """One element for each piece, in the order of the pieces along the dim. None if they interleave."""
    factor = cuts.as_one_factor(cut)
    if any(len(piece) > 1 for piece in factor.pieces):
        return None
    turns = {piece: turn for turn, piece in enumerate(sorted(filter(None, factor.pieces)))}
    pieces = tuple(((turns[piece], turns[piece] + 1),) if piece else () for piece in factor.pieces)
    return (Factor(len(turns), factor.axes, pieces),)
