"""Matrix products."""

from shardwise.rules.form import Call, Dim, Misfit, Operand, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools import broadcast, sums_exactly


@rule("linear")
def linear(call: Call) -> Rule | None:
    x, weight, bias = call.input, call.weight, call.bias
    if weight.ndim != 2 or (bias and bias.shape != weight.shape[:1]):
        return None
    batch = x.labels()[:-1]
    dims = {x: [*batch, "in"], weight: ["out", "in"], bias: ["out"]}
    return Rule(dims, [[*batch, "out"]], reduced=["in"], addends=[bias], takes_empty=True)


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def matmul(call: Call) -> Rule:
    return _product(*call.operands)


@rule("addmm", "baddbmm", "addmv")
def product_plus(call: Call) -> Rule:
    addend, a, b = call.operands
    product = _product(a, b)
    result = product.results[0]
    if addend.ndim > len(result):
        raise Misfit
    sizes = {label: size for x in (a, b) for label, size in zip(product.operands[x], x.shape)}
    dims = [dim if sizes[dim] == size else None for dim, size in zip(result[len(result) - addend.ndim :], addend.shape)]
    if any(dim is None and size != 1 for dim, size in zip(dims, addend.shape)):
        raise Misfit
    product.operands = {**product.operands, addend: dims}
    product.addends, product.takes_empty = [addend], False  # with nothing to sum, some kernels skip `beta`
    return product


def _product(a: Operand, b: Operand) -> Rule:
    (batch_a, batch_b), batch = broadcast([a.shape[:-2], b.shape[:-2]])
    rows: list[Dim] = ["rows"] if a.ndim > 1 else []
    columns: list[Dim] = ["columns"] if b.ndim > 1 else []
    dims = {a: [*batch_a, *rows, "inner"], b: [*batch_b, "inner", *columns]}
    reduced = ["inner"] if sums_exactly(a.dtype) else []
    return Rule(dims, [[*batch, *rows, *columns]], reduced=reduced, takes_empty=True, any_floats=True)
