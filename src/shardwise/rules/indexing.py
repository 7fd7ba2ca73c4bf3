"""Reading and writing by index."""

from typing import Any

import torch
import torch.nn.functional as F

from shardwise.layout import runs
from shardwise.rules.form import Call, Dim, Function, Misfit, Rule, Site
from shardwise.rules.registry import rule


@rule("embedding")
def embedding(call: Call) -> Rule:
    """Each rank looks up the rows that it holds and gives zeros for the others, so the result is a partial sum."""
    table, ids, padding = call.weight, call.indices, call.padding_idx
    if call.scale_grad_by_freq or call.sparse or table.ndim != 2:
        raise Misfit

    def kernel(site: Site) -> Function | None:
        if not site.is_cut("rows"):
            return None
        held = site.runs("rows")
        local_padding = runs.count_below(held, padding) if runs.intersect(held, ((padding, padding + 1),)) else None

        def look_up(table: torch.Tensor, ids: torch.Tensor, *args: Any) -> torch.Tensor:
            position, here = site.locate("rows", ids)
            return F.embedding(position, table, local_padding).masked_fill_(~here.unsqueeze(-1), 0)

        return look_up

    dims = {table: ["rows", "width"], ids: ids.labels()}
    return Rule(dims, [[*ids.labels(), "width"]], reduced=["rows"], kernel=kernel)


@rule("gather")
def gather(call: Call) -> Rule:
    x, index, dim = call.self, call.index, call.self.dim(call.dim)
    if x.ndim != index.ndim or call.sparse_grad:
        raise Misfit
    # Along the other dims a shorter index reads the first elements of `x`, wherever they lie.
    shared: list[Dim] = [d if x.shape[d] == index.shape[d] else None for d in range(x.ndim)]
    source, result = shared.copy(), shared.copy()
    source[dim], result[dim] = "from", dim

    def kernel(site: Site) -> Function | None:
        def pick(x: torch.Tensor, _: int, index: torch.Tensor, **kwargs: Any) -> torch.Tensor:
            position, here = site.locate("from", index)
            return x.gather(dim, position).masked_fill(~here, 0)

        return pick if site.is_cut("from") else None

    return Rule({x: source, index: result}, [result], reduced=["from"], kernel=kernel)
