"""Attention. Batch, heads and query rows pass through; each rank needs all the keys and values of its heads."""

import contextlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.rules.form import Call, Dim, Function, Misfit, Operand, Rule, Site
from shardwise.rules.tools import causal
from shardwise.rules.tools.arguments import by_name
from shardwise.rules.tools.constants import constant
from shardwise.rules.tools.dtypes import is_autocast, product_dtype, wide
from shardwise.rules.tools.shapes import broadcast, memory_order
from shardwise.rules.tools.stages import gathered_for_work, layout_of


def attention(call: Call) -> Rule | Function:
    """Registered by `tensor/ops/attention.py`, which adds dropout, and a leaner way for keys sharded by position."""
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    grouped = call.enable_gqa and any(x.shape[x.dim(-3)] != query.shape[query.dim(-3)] for x in (key, value))
    if grouped and any(not x.shape[-3] or query.shape[-3] % x.shape[-3] for x in (key, value)):
        raise Misfit
    shares_heads = grouped and not _groups_stay_together(query.layout, key.shape[-3], value.shape[-3])
    # The queries stay where they are: moving them may be cheaper here, but the next operator would move them back.
    gathered = [dim for dim in ([-3, -2] if shares_heads else [-2]) if query.is_sharded(dim)]
    if key.is_sharded(*gathered) or value.is_sharded(*gathered):
        return by_name(call, lambda **arguments: _after_gathering(call.op, gathered, **arguments))

    labels, result = broadcast([x.shape[: -3 if grouped else -2] for x in call.operands])
    dims: dict[Operand, list[Dim]] = dict(zip(call.operands, labels))
    sizes = {}
    if grouped:
        heads: Dim = "heads" if shares_heads else ("heads", "group")
        if not shares_heads:
            sizes = {"heads": key.shape[-3], "group": query.shape[-3] // key.shape[-3]}
            dims[key].append("heads")
            dims[value].append("heads")
        if mask and mask.ndim > 2:
            dims[mask].append(heads if mask.shape[-3] > 1 else None)
        dims[query].append(heads)
        result.append(heads)
    if not (call.is_causal and mask):
        dims[query].append("rows")
        result.append("rows")
        if mask and mask.ndim > 1 and mask.shape[-2] == query.shape[-2]:
            dims[mask].append("rows")
    return Rule(
        dims, [result], sizes=sizes, order=order_of(call), kernel=lambda site: _kernel(call, site, shares_heads)
    )


def order_of(call: Call) -> list[int] | None:
    """A fused kernel's result follows the query. Operands that none takes give a product, which is contiguous."""
    query, operands = call.query, (call.query, call.key, call.value)
    is_fused = all(x.ndim == 4 and (x.strides[-1] == 1 or x.shape[-1] == 1) for x in operands)
    if query.device.type == "cpu":
        is_fused = is_fused and all((x.shape[0], x.shape[-1]) == (query.shape[0], query.shape[-1]) for x in operands)
    return memory_order([query], query.ndim) if is_fused else None


def _groups_stay_together(query: Layout, keys: int, values: int) -> bool:
    """Whether each key head has all its query heads on one rank."""
    parts = shardings.split(query.shardings[-3], [keys, query.shape[-3] // keys])
    return keys == values and parts is not None and not parts[1]


def _after_gathering(op: Any, dims: list[int], key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
    return op(key=gathered_for_work(key, dims), value=gathered_for_work(value, dims), **arguments)


def _kernel(call: Call, site: Site, shares_heads: bool) -> Function | None:
    picks_heads = shares_heads and site.is_sharded("heads")
    offsets_rows = call.is_causal and site.is_sharded("rows")
    if not (picks_heads or offsets_rows):
        return None
    heads = [head for run in site.runs("heads") for head in range(*run)] if picks_heads else []
    rows = causal.Rows(site.runs("rows")) if offsets_rows else None
    count, op = site.sizes.get("heads", 0), call.op

    def attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if picks_heads:
            key, value = (_heads_for(x, [head * x.shape[-3] // count for head in heads]) for x in (key, value))
        return (rows.attend if rows and rows.held else op)(query, key, value, **options)

    return by_name(call, attend)


def _heads_for(x: Tensor, wanted: list[int]) -> Tensor:
    """The key or value heads that serve this rank's query heads: a view, if each serves equally many."""
    first, count = wanted[0], wanted[-1] + 1 - wanted[0]
    if wanted == [first + index for index in range(count) for _ in range(len(wanted) // count)]:
        return x.narrow(-3, first, count)
    return x.index_select(-3, constant(wanted, torch.int64, x))


def spelled_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """As products and a dropout of the distributed weights, which can draw the mask that one process draws."""
    dtype = product_dtype(query)
    with torch.autocast(query.device.type, enabled=False) if is_autocast(query) else contextlib.nullcontext():
        query, key, value = (x.to(dtype).to(wide(dtype)) for x in (query, key, value))
        if enable_gqa:
            key, value = (causal.repeated(x, query.shape[-3] // x.shape[-3]) for x in (key, value))
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
        if attn_mask is not None:
            is_bool = attn_mask.dtype == torch.bool
            scores = scores.masked_fill(~attn_mask, -math.inf) if is_bool else scores + attn_mask
        weights = F.dropout(torch.ops.aten._safe_softmax.default(scores, -1).contiguous(), dropout_p)
        return (weights @ value).to(dtype)


# For other attention kernels, whose operands are batch, heads, rows and features.


def with_keys_for(query: Tensor, key: Tensor, value: Tensor, rows_stay: bool = True) -> list[Tensor]:
    """The keys and values, gathered as far as it takes for the queries to stay where they are."""
    layout = layout_of(query)
    if layout is None:
        return [key, value]
    shares_heads = not _groups_stay_together(layout, key.shape[-3], value.shape[-3])
    dims = [dim for dim, needed in ((-3, shares_heads), (-2, rows_stay)) if needed and layout.shardings[dim]]
    return [gathered_for_work(key, dims), gathered_for_work(value, dims)]


def head_labels(query: Operand, key: Operand, value: Operand) -> tuple[Dim, Dim, dict[str, int]]:
    """The dim of the query heads, that of the key heads, and the sizes of their labels.

    Where the shards of the queries cut through groups, the key heads are whole, and `keys_at` picks a rank's.
    """
    count = key.shape[-3]
    if not _groups_stay_together(query.layout, count, value.shape[-3]):
        return "heads", None, {}
    return ("heads", "group"), "heads", {"heads": count, "group": query.shape[-3] // count}


def heads_at(site: Site) -> list[int]:
    """The global indices of a rank's query heads, under `head_labels`."""
    heads = [head for run in site.runs("heads") for head in range(*run)]
    if "group" not in site.sizes:
        return heads
    return [h * site.sizes["group"] + member for h in heads for run in site.runs("group") for member in range(*run)]


def keys_at(site: Site, key: Tensor, value: Tensor) -> list[Tensor]:
    """The key and value heads for a rank's query heads, under `head_labels`."""
    if "group" in site.sizes or not site.is_sharded("heads"):
        return [key, value]
    return [_heads_for(x, [h * x.shape[-3] // site.sizes["heads"] for h in heads_at(site)]) for x in (key, value)]
