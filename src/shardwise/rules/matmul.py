"""Matrix products."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.layout import sharding as shardings
from shardwise.rules.form import Call, Dim, Function, Misfit, Operand, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools.arguments import by_name
from shardwise.rules.tools.dtypes import sums_exactly
from shardwise.rules.tools.shapes import broadcast, memory_order
from shardwise.rules.tools.stages import gathered_for_work

_ALIGNMENT = 16
_ROWWISE = 1  # in `torch.nn.functional.ScalingType`, after TensorWise and before those of blocks


def linear(call: Call) -> Rule | None:
    """Registered by `tensor/ops/products.py`, which overlaps large products with their collectives."""
    x, weight, bias = call.input, call.weight, call.bias
    if weight.ndim != 2 or (bias and bias.shape != weight.shape[:1]):
        return None
    batch = x.labels()[:-1]
    dims = {x: [*batch, "in"], weight: ["out", "in"], bias: ["out"]}
    return Rule(dims, [[*batch, "out"]], summed=["in"], addends=[bias], takes_empty=True)


@rule("matmul", "linalg_matmul", "_int_mm", "mm", "bmm", "mv", "dot", "vdot")
def matmul(call: Call) -> Rule | Function:
    if len(call.arguments) == 2 and _queries_stay(*call.operands):
        return by_name(call, functools.partial(_with_whole_columns, call.op))
    return _product(*call.operands)


def _queries_stay(a: Operand, b: Operand) -> bool:
    """Whether `a @ b` looks like attention's scores over a sharded sequence, with a few more keys than queries.

    The solver would gather the smaller factor. It cannot see that sharded keys then cost an all-reduce of that size,
    after which the sequence is whole on every rank.
    """
    if min(a.ndim, b.ndim) < 3 or not a.numel < b.numel <= 3 * a.numel:
        return False
    rows, columns = (shardings.axes_of(x.layout.shardings[dim]) for x, dim in ((a, -2), (b, -1)))
    return bool(rows) and set(rows) == set(columns)


def _with_whole_columns(op: Any, **factors: Tensor) -> Tensor:
    a, b = factors.values()
    return op(a, gathered_for_work(b, [-1]))


@rule("_scaled_mm", "_scaled_mm_v2")
def scaled_product(call: Call) -> Rule | None:
    """Float8, with one scale for each factor, or one for each row of the first and each column of the second."""
    a, b, is_v2 = call.self, call.mat2, "recipe_a" in call.arguments
    if is_v2 and (call.contraction_dim or len(call.scale_a + call.scale_b) != 2):
        return None
    scale_a, scale_b = call.scale_a + call.scale_b if is_v2 else (call.scale_a, call.scale_b)
    if a.ndim != 2 or b.ndim != 2 or (call.bias and call.bias.shape != b.shape[1:]):
        raise Misfit
    dims: dict[Operand, list[Dim]] = {a: ["rows", "inner"], b: ["inner", "columns"], call.bias: ["columns"]}
    lines: list[Any] = [(scale_a, (a.shape[0], 1), ["rows"]), (scale_b, (1, b.shape[1]), [None, "columns"])]
    for scale, shape, labels in lines:
        if scale.numel > 1:
            if scale.shape != shape:
                return None  # scales of blocks
            dims[scale] = labels
    # One scale for each row is also one for each block, if a block is as long as a row.
    is_by_blocks = is_v2 and max(call.recipe_a + call.recipe_b) > _ROWWISE
    if is_by_blocks or any(scale.dtype is not torch.float32 for scale in (scale_a, scale_b)):
        return None
    is_rounded = (call.out_dtype or a.dtype).itemsize == 1 or call.arguments.get("scale_result")
    kernel = functools.partial(_scaled_product, call.op, list(call.arguments))
    summed = [] if is_rounded else ["inner"]
    return Rule(dims, [["rows", "columns"]], summed, addends=[call.bias] * len(summed), kernel=lambda site: kernel)


def _scaled_product(op: Any, names: list[str], *args: Any, **kwargs: Any) -> Tensor:
    """CUDA wants the second factor by columns, and its sizes in multiples of 16. A shard may be neither."""
    given = dict(zip(names, args)) | kwargs
    a, b = given.pop("self"), given.pop("mat2")
    inner, columns = -b.shape[0] % _ALIGNMENT, -b.shape[1] % _ALIGNMENT

    def padded(factor: Tensor, *amounts: int) -> Tensor:
        return pad(factor.view(torch.uint8), amounts).view(factor.dtype) if any(amounts) else factor

    def widened(line: Any) -> Any:
        if isinstance(line, list | tuple):
            return list(map(widened, line))
        return pad(line, (0, columns), value=1.0) if line is not None and line.shape[-1:] == b.shape[1:] else line

    if columns:
        is_one_scale = "recipe_b" in given and not given["recipe_b"][0]
        is_one_scale |= "recipe_b" not in given and given["scale_a"].numel() == given["scale_b"].numel() == 1
        given["bias"] = widened(given.get("bias"))
        given["scale_b"] = given["scale_b"] if is_one_scale else widened(given["scale_b"])
    result = op(padded(a, 0, inner).contiguous(), padded(b.t(), 0, inner, 0, columns).contiguous().t(), **given)
    return result[:, : b.shape[1]].contiguous()


@rule("outer", "ger")
def outer(call: Call) -> Rule:
    a, b = call.operands[-2:]
    return Rule({a: ["rows"], b: ["columns"]}, [["rows", "columns"]], takes_empty=True)


@rule("addmm", "baddbmm", "addmv")
def product_plus(call: Call) -> Rule:
    return _plus(call, _product(*call.operands[1:]))


@rule("addr")
def outer_plus(call: Call) -> Rule:
    found = _plus(call, outer(call))
    found.order = memory_order([call.self], 2) if call.self.ndim == 2 else None
    return found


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
