"""Matrix products."""

from shardwise.rules.form import Call, Dim, Misfit, Operand, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools.dtypes import sums_exactly
from shardwise.rules.tools.shapes import broadcast


@rule("linear")
def linear(call: Call) -> Rule | None:
    x, weight, bias = call.input, call.weight, call.bias
    if weight.ndim != 2 or (bias and bias.shape != weight.shape[:1]):
        return None
    batch = x.labels()[:-1]
    dims = {x: [*batch, "in"], weight: ["out", "in"], bias: ["out"]}
    return Rule(dims, [[*batch, "out"]], summed=["in"], addends=[bias], takes_empty=True)


@rule("matmul", "linalg_matmul", "_int_mm", "mm", "bmm", "mv", "dot", "vdot")
def matmul(call: Call) -> Rule:
    return _product(*call.operands)


@rule("outer", "ger")
def outer(call: Call) -> Rule:
    a, b = call.operands[-2:]
    return Rule({a: ["rows"], b: ["columns"]}, [["rows", "columns"]], takes_empty=True)


@rule("addmm", "baddbmm", "addmv")
def product_plus(call: Call) -> Rule:
    return _plus(call, _product(*call.operands[1:]))


@rule("addr")
def outer_plus(call: Call) -> Rule:
    return _plus(call, outer(call))


@rule("addbmm")
def batch_sum_plus(call: Call) -> Rule:
    dims = {call.batch1: ["batch", "rows", "inner"], call.batch2: ["batch", "inner", "columns"]}
    return _plus(call, Rule(dims, [["rows", "columns"]], ["batch", "inner"] if sums_exactly(call.self.dtype) else []))


def _plus(call: Call, product: Rule) -> Rule:
    """`product`, with the first operand broadcast and added to it."""
    addend, a, b = call.operands
    result = product.results[0]
    if addend.ndim > len(result):
        raise Misfit
    sizes = {label: size for x in (a, b) for label, size in zip(product.operands[x], x.shape)}
    dims = [
        dim if sizes.get(dim) == size else None for dim, size in zip(result[len(result) - addend.ndim :], addend.shape)
    ]
    if any(dim is None and size != 1 for dim, size in zip(dims, addend.shape)):
        raise Misfit
    product.operands = {**product.operands, addend: dims}
    product.addends, product.takes_empty = [addend], False  # with nothing to sum, some kernels skip `beta`
    return product


@rule("bilinear")
def bilinear(call: Call) -> Rule:
    batch = call.input1.labels()[:-1]
    dims = {call.input1: [*batch, "left"], call.input2: [*batch, "right"], call.weight: ["out", "left", "right"]}
    return Rule({**dims, call.bias: ["out"]}, [[*batch, "out"]], summed=["left", "right"], addends=[call.bias])


def _product(a: Operand, b: Operand) -> Rule:
    (batch_a, batch_b), batch = broadcast([a.shape[:-2], b.shape[:-2]])
    rows: list[Dim] = ["rows"] if a.ndim > 1 else []
    columns: list[Dim] = ["columns"] if b.ndim > 1 else []
    dims = {a: [*batch_a, *rows, "inner"], b: [*batch_b, "inner", *columns]}
    summed = ["inner"] if sums_exactly(a.dtype) else []
    return Rule(dims, [[*batch, *rows, *columns]], summed=summed, takes_empty=True, any_floats=True)
