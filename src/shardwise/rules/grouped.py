"""Grouped matrix products, in which each stretch of rows meets its own matrix: the layers of a mixture of experts."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from shardwise.rules.form import Call, Function, Misfit, Rule, Site
from shardwise.rules.registry import rule

_ALIGNMENT = 16  # bytes; the kernel demands it of every row, in backward too


@rule("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_product(call: Call) -> Rule:
    """The rows stay whole, since the offsets count them from the first."""
    rows, matrices = call.operands[:2]
    if (rows.ndim, matrices.ndim) != (2, 3) or call.arguments.get("bias"):
        raise Misfit
    op, multiple = call.op, _ALIGNMENT // rows.dtype.itemsize

    def aligned(rows: Tensor, matrices: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inner, columns = (-size % multiple for size in matrices.shape[1:])
        product = op(F.pad(rows, (0, inner)), F.pad(matrices, (0, columns, 0, inner)), *args, **kwargs)
        return product[:, : matrices.shape[2]].contiguous()

    def kernel(site: Site) -> Function | None:
        return aligned if site.size("inner") % multiple or site.size("columns") % multiple else None

    dims = {rows: [None, "inner"], matrices: [None, "inner", "columns"]}
    return Rule(dims, [[None, "columns"]], summed=["inner"], kernel=kernel)
