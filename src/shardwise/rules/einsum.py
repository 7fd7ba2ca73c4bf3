"""Contractions over any dims. An einsum's equation is its rule."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise.rules.form import Call, Dim, Label, Misfit, Operand, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools.dtypes import product_dtype, sums_exactly
from shardwise.rules.tools.shapes import probed_order


@rule("einsum")
def einsum(call: Call) -> Rule | None:
    if len(call.tensors) == 1:
        return None  # a sum or a view
    inputs, arrow, output = call.equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(call.tensors):
        raise Misfit
    labels = [_parse(term, x.ndim - len(term.replace("...", ""))) for term, x in zip(terms, call.tensors)]
    counts = Counter(label for term in labels for label in term)
    if not arrow:
        output = "..." + "".join(sorted(x for x, count in counts.items() if isinstance(x, str) and count == 1))
    found = _contraction(call.tensors, labels, _parse(output, sum(isinstance(label, int) for label in counts)))
    found.order = probed_order(call.tensors, lambda *xs: call.op(call.equation, xs, path=call.path))
    contracted = [x for x in found.summed if sum(x in dims for dims in found.operands.values()) > 1]

    def as_a_product(equation: str, tensors: list[Tensor], **options: Any) -> Tensor:
        # Over a shard of one element PyTorch just multiplies, and autocast would give this rank another dtype.
        return call.op(equation, [x.to(product_dtype(x)) for x in tensors], **options)

    found.kernel = lambda site: (
        as_a_product if any(site.is_sharded(x) and site.sizes[x] > 1 for x in contracted) else None
    )
    return found


def _parse(term: str, hidden: int) -> list[Label]:
    """One label for each dim. The `hidden` dims of an ellipsis are numbered from its end, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]


@rule("tensordot")
def tensordot(call: Call) -> Rule:
    a, b = call.operands
    return _paired(a, b, list(map(a.dim, call.dims_self)), list(map(b.dim, call.dims_other)))


@rule("inner")
def inner(call: Call) -> Rule | None:
    a, b = call.operands
    if not (a.ndim and b.ndim):
        return None
    if a.shape[-1] != b.shape[-1]:
        raise Misfit
    return _paired(a, b, [a.ndim - 1], [b.ndim - 1])


def _paired(a: Operand, b: Operand, of_a: list[int], of_b: list[int]) -> Rule:
    if len(of_a) != len(of_b):
        raise Misfit
    partners = dict(zip(of_b, of_a))
    left, right = list(range(a.ndim)), [partners.get(dim, a.ndim + dim) for dim in range(b.ndim)]
    return _contraction([a, b], [left, right], [label for label in left + right if label not in of_a])


def _contraction(operands: Sequence[Operand], labels: Sequence[Sequence[Label]], result: Sequence[Label]) -> Rule:
    sizes: dict[Label, int] = {}
    for x, term in zip(operands, labels):
        if len(term) != x.ndim:
            raise Misfit
        sizes.update({label: size for label, size in zip(term, x.shape) if sizes.get(label, 1) == 1})
    dims: dict[Operand, list[Dim]] = {
        x: [None if size == 1 != sizes[label] else label for label, size in zip(term, x.shape)]
        for x, term in zip(operands, labels)
    }
    exact = all(sums_exactly(x.dtype) for x in operands)
    return Rule(dims, [result], summed=[label for label in sizes if exact and label not in result])
