"""The kinds of PyTorch's functions that a loss is followed through, by their names without underscores around."""

REDUCES = frozenset(("sum", "nansum", "mean", "nanmean"))
CONTRACTS = frozenset(("dot", "vdot", "inner", "matmul", "einsum", "tensordot", "linalg_vecdot"))
NORMS = {"norm": 1, "linalg_norm": 1, "linalg_vector_norm": 1, "dist": 2}  # where each takes its order
EXTREMES = frozenset(("max", "min", "amax", "amin", "logsumexp"))
MULTIPLIES = frozenset(("mul", "rmul", "imul", "multiply"))
DIVIDES = frozenset(("div", "truediv", "itruediv", "divide", "true_divide"))
NEGATES = frozenset(("neg", "negative"))
ADDS = frozenset(("add", "radd", "iadd", "sub", "rsub", "isub", "subtract"))
KEEPS = frozenset(
    "to cpu float double half bfloat16 type type_as clone contiguous view view_as reshape squeeze unsqueeze flatten "  # noqa: SIM905
    "requires_grad".split()
)
GUARDS = frozenset(("clamp", "clamp_min", "clip", "nan_to_num", "masked_fill", "where"))  # against 0 and NaN
PICKS = frozenset(("getitem", "masked_select", "index_select"))
SPREADS = frozenset(("var", "std"))
UPDATES = frozenset(("add_", "sub_", "mul_", "div_", "__iadd__", "__isub__", "__imul__", "__itruediv__"))
READS = frozenset(("item", "int", "float"))
LIMITS = frozenset(("clamp", "clamp_min", "clamp_max", "clip", "nan_to_num"))
# Each of these makes an element depend on its rank or its place along a dim: where it takes the dim, and the default.
ORDERS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("sort", "argsort", "mode"), (1, -1)),
    **dict.fromkeys(("topk", "kthvalue"), (2, -1)),
    **dict.fromkeys(("quantile", "nanquantile"), (2, None)),
    **dict.fromkeys(("median", "nanmedian", "argmax", "argmin", "max", "min", "amax", "amin"), (1, None)),
    **dict.fromkeys(("cummax", "cummin", "cumsum", "cumprod", "logcumsumexp"), (1, None)),
    "msort": (1, 0),
}
