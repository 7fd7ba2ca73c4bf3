"""Attention."""

from shardwise.rules.form import Call, Dim, Misfit, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools import broadcast, memory_order


@rule("scaled_dot_product_attention")
def attention(call: Call) -> Rule | None:
    """Batch and heads pass through. With grouped queries, the query heads are cut where their key heads are."""
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    if call.dropout_p:
        return None
    shapes = [x.shape[:-2] for x in call.operands]
    sizes: dict[int | str, int] = {}
    if call.enable_gqa and query.shape[-3] != key.shape[-3]:
        if key.shape[-3] != value.shape[-3] or query.shape[-3] % key.shape[-3]:
            raise Misfit
        sizes = {"heads": key.shape[-3], "group": query.shape[-3] // key.shape[-3]}
        shapes = [shape[:-1] for shape in shapes]
    labels, batch = broadcast(shapes)
    dims: dict[object, list[Dim]] = dict(zip(call.operands, labels))
    if sizes:
        heads: Dim = ("heads", "group")
        for x, label in ((query, heads), (key, "heads"), (value, "heads")):
            dims[x].append(label)
        if mask and mask.ndim > 2:
            dims[mask].append(heads if mask.shape[-3] > 1 else None)
        batch.append(heads)
    if not call.is_causal:  # a causal kernel would number this rank's rows from 0
        dims[query].append("rows")
        batch.append("rows")
        if mask and mask.ndim > 1 and mask.shape[-2] == query.shape[-2]:
            dims[mask].append("rows")
    return Rule(dims, [batch], sizes=sizes, order=memory_order([query], len(query.shape)))
