"""Elementwise operators, casts, copies, and tensors made in the likeness of another."""

import cmath
from collections.abc import Sequence
from typing import Any

import torch

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.schema import schema_of
from shardwise.rules.form import Call, Function, Misfit, Operand, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools.dtypes import sums_exactly
from shardwise.rules.tools.shapes import broadcast, memory_order

# Elementwise, though PyTorch does not tag them so.
_UNTAGGED = """
    __and__ __or__ __xor__ __lshift__ __rshift__ absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh clip
    complex fix floor_divide greater greater_equal hardswish isclose isreal less less_equal log_sigmoid
    not_equal polar where.self where.Scalar where.ScalarSelf where.ScalarOther gelu _conj_physical
    _prelu_kernel
"""


@rule(torch.Tag.pointwise, *_UNTAGGED.split())
def pointwise(call: Call, linear: Sequence[Operand] = (), operands: Sequence[Operand] = ()) -> Rule:
    operands = operands or call.operands
    labels, result = broadcast([x.shape for x in operands])
    if labels[0] != result and schema_of(call.op).written:
        shape = torch.broadcast_shapes(*(x.shape for x in operands))
        raise ShardwiseRuntimeError(
            f"output with shape {list(operands[0].shape)} doesn't match the broadcast shape {list(shape)}: an in-place "
            f"operator never broadcasts its target. Use the form of {call.op} that returns a new tensor."
        )
    order = memory_order(operands, len(result), call.arguments.get("memory_format"))
    return Rule(dict(zip(operands, labels)), [result], linear=linear, order=order, takes_empty=True, any_floats=True)


@rule("masked_fill", "mvlgamma")
def contiguous_result(call: Call) -> Rule:
    """Unlike the others, these do not follow their operands' order in memory."""
    elementwise = pointwise(call)
    elementwise.order = None
    return elementwise


@rule("equal")
def equal(call: Call) -> Function:
    """Tagged as pointwise, but its one answer covers every rank's elements."""
    return lambda a, b: a.shape == b.shape and not int((a != b).sum())


@rule("allclose")
def allclose(call: Call) -> Function:
    if call.self.dtype != call.other.dtype:
        raise Misfit
    return lambda *args, **kwargs: not int((~torch.isclose(*args, **kwargs)).sum())


@rule("fill")
def fill(call: Call) -> Rule | Function:
    """The old values do not count, so a pending sum is not reduced first: one of its terms takes the value."""
    x, value = call.self, call.value
    if isinstance(value, Operand) and value.ndim:
        raise Misfit
    if not (x.layout.partial and schema_of(call.op).written):
        return pointwise(call)
    if isinstance(value, Operand):
        return lambda x, value: x.copy_(value.to(x.dtype))
    return lambda x, value: x.copy_(torch.full((), value, dtype=x.dtype, device=x.device))


@rule("add", "sub", "subtract", "rsub")
def addition(call: Call) -> Rule:
    """A sum of pending sums may stay pending. A scalar would be counted once for each rank."""
    terms = call.operands
    adds_up = len(terms) == 2 and all(sums_exactly(x.dtype) for x in terms)
    return pointwise(call, terms if adds_up and _is_finite(call.arguments.get("alpha", 1)) else ())


@rule("mul", "multiply", "div", "divide", "true_divide", "neg", "negative")
def scaling(call: Call) -> Rule:
    x = call.self
    by_scalar = call.operands == [x] and not call.arguments.get("rounding_mode") and sums_exactly(x.dtype)
    scalar, divides = call.arguments.get("other", 1), "div" in call.op.name()
    return pointwise(call, [x] if by_scalar and _is_finite(scalar) and (scalar or not divides) else ())


def _is_finite(factor: Any) -> bool:
    """An infinite factor does not distribute over a sum: terms of zero, or of both signs, would make it NaN."""
    return isinstance(factor, int | float | complex) and cmath.isfinite(factor)


@rule("clone", "copy_", "copy", "zero_")
def copying(call: Call) -> Rule:
    first = call.operands[0]
    # Neither a cast nor a Python number distributes over a sum. Zeros are the terms of zero in any reduction.
    source = call.arguments.get("src", first)
    copied = pointwise(call, call.operands if isinstance(source, Operand) and source.dtype == first.dtype else ())
    copied.rearranges = True
    return copied


def unchanged(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return x


@rule("to", "_to_copy", "type_as", always=True)
def conversion(call: Call) -> Rule | Function:
    x, other = call.self, call.arguments.get("other")
    dtype = other.dtype if other else call.arguments.get("dtype") or x.dtype
    device = other.device if other else call.arguments.get("device") or x.device
    same_device = device.type == x.device.type and device.index in (None, x.device.index)
    memory_format = call.arguments.get("memory_format")
    if dtype == x.dtype and same_device and not call.arguments.get("copy", "_to_copy" in call.op.name()):
        if memory_format in (None, torch.preserve_format):
            return unchanged
        # Not `contiguous`: `to` goes by the format that the strides resemble, and so leaves a transpose as it is.
        probe = torch.empty_strided(x.shape, x.strides, device="meta")
        if probe.to(memory_format=memory_format) is probe:
            return unchanged
    converted = pointwise(call, [x] if dtype == x.dtype else (), [x])
    converted.rearranges, converted.unread = True, [other] if other else ()
    return converted


@rule("empty_like", "zeros_like", "ones_like", "full_like")
def likeness(call: Call) -> Rule:
    made = pointwise(call)
    made.unread = [call.self]
    return made


@rule("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")
def new_tensor(call: Call) -> Rule:
    """Sharded like `self` along the dims that have its size, if it has as many dims."""
    x, op, size = call.self, call.op, tuple(call.size)
    if len(size) != x.ndim or "stride" in call.arguments:
        return Rule({}, [()], unread=[x])
    dims = x.labels([dim for dim in range(x.ndim) if size[dim] != x.shape[dim]])

    def local(x: torch.Tensor, _: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        return op(x, [want if dim is None else have for dim, have, want in zip(dims, x.shape, size)], *args, **kwargs)

    return Rule({x: dims}, [dims], unread=[x], kernel=lambda site: local, takes_empty=True)
