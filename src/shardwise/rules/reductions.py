"""Sums, products, norms and truth values. Over a sharded dim each rank reduces its own shard first."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardwise.base import transforms
from shardwise.rules.form import Call, Dim, Function, Misfit, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools.constants import constant
from shardwise.rules.tools.dtypes import result_dtype, sums_exactly, wide
from shardwise.rules.tools.stages import summaries, whole_along


def reduced_dims(call: Call) -> list[int]:
    """The dims that the call reduces. None, or an empty list, means all."""
    x, dims = call.self, call.arguments.get("dim")
    given = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    found = sorted({x.dim(dim) for dim in given}) if x.ndim else []
    if x.ndim and len(found) != len(given):
        raise Misfit
    return found


def keeps_dims(call: Call) -> bool:
    return bool(call.arguments.get("keepdim"))


def remaining(call: Call, dims: Sequence[int]) -> list[Dim]:
    """The result's labels."""
    labels = call.self.labels(dims)
    return labels if keeps_dims(call) else [label for label in labels if label is not None]


def spans_ranks(call: Call) -> bool:
    """Whether elements of several ranks meet in one result."""
    return call.self.is_sharded(*reduced_dims(call)) and call.self.numel > 0


@rule(torch.Tag.reduction, "hash_tensor", "kthvalue", "median.dim", "nanmedian.dim", "mode")
def along_whole_dims(call: Call) -> Rule:
    dims = reduced_dims(call)
    return Rule({call.self: call.self.labels(dims)}, [remaining(call, dims)])


def in_two_stages(call: Call, reduce: Function, again: Function | None = None) -> Rule:
    """Each rank reduces its shard; then the results are gathered and reduced. Both take `(x, dims, keepdim)`."""
    if not spans_ranks(call):
        return along_whole_dims(call)
    x, dims, keepdim = call.self, reduced_dims(call), keeps_dims(call)
    return Rule(
        {x: x.labels()},
        [summaries(x, dims)],
        kernel=lambda site: lambda x, *args, **kwargs: reduce(x, dims, True),
        then=lambda shards, *args, **kwargs: (again or reduce)(whole_along(shards, dims), dims, keepdim),
    )


@rule("nansum", "count_nonzero", "linalg__powsum")
def sum_of_terms(call: Call) -> Rule:
    """Each rank's result is one term of the whole."""
    x, dims = call.self, reduced_dims(call)
    summed = dims if sums_exactly(call.arguments.get("dtype") or torch.int64) else ()
    return Rule({x: x.labels()}, [remaining(call, dims)], summed=summed, takes_empty=True)


@rule("sum")
def total(call: Call) -> Rule:
    x, dtype = call.self, call.dtype
    if dtype is not None and not sums_exactly(dtype):
        return in_two_stages(call, lambda x, dims, keepdim: x.sum(dims, keepdim, dtype=dtype))
    summed = sum_of_terms(call)
    summed.linear = [x] if dtype in (None, x.dtype) and sums_exactly(x.dtype) else ()
    return summed


@rule("mean")
def mean(call: Call) -> Rule:
    x, dims, keepdim, dtype = call.self, reduced_dims(call), keeps_dims(call), call.dtype or call.self.dtype
    count = math.prod([x.shape[dim] for dim in dims])
    if not (dtype.is_floating_point or dtype.is_complex) or not count:
        return along_whole_dims(call)

    def share(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # A half-precision sum overflows where the mean does not.
        return (x.sum(dims, keepdim, dtype=wide(dtype)) / count).to(dtype)

    mean_rule = total(call)
    mean_rule.kernel = lambda site: share if any(map(site.is_sharded, dims)) else None
    return mean_rule


@rule("prod")
def product(call: Call) -> Rule:
    dtype = call.dtype

    def multiply(x: torch.Tensor, dims: list[int], keepdim: bool) -> torch.Tensor:
        for dim in reversed(dims):
            x = x.prod(dim, keepdim, dtype=dtype)
        return x

    return in_two_stages(call, multiply)


@rule("any", "all")
def truth(call: Call) -> Rule:
    x, dims = call.self, call.arguments.get("dim")
    if isinstance(dims, Sequence) and not dims:  # here an empty list means none
        return Rule({x: x.labels()}, [x.labels()])
    return in_two_stages(call, torch.any if "any" in call.op.name() else torch.all)


@rule("linalg_vector_norm", "norm")
def norm(call: Call) -> Rule | Function:
    """The norm of the shards' norms."""
    x, op, given = call.self, call.op, call.arguments.get("dtype")
    dtype = given or x.dtype
    if not spans_ranks(call) or not (x.dtype.is_floating_point or x.dtype.is_complex):
        return along_whole_dims(call)
    if torch.promote_types(x.dtype, dtype) != dtype or dtype.is_complex != x.dtype.is_complex:
        raise Misfit
    order = next((call.arguments[name] for name in ("ord", "p") if call.arguments.get(name) is not None), 2)
    dims, keepdim = reduced_dims(call), keeps_dims(call)

    def result_of(x: torch.Tensor) -> torch.dtype:
        return given or result_dtype(op, x)

    if math.isinf(order):  # ties on different ranks share the gradient
        extremum = torch.amax if order > 0 else torch.amin
        return lambda x, *args, **kwargs: extremum(x.to(result_of(x)).abs(), dims, keepdim)

    def by_powers(x: torch.Tensor) -> bool:
        """The norm of a shard of zeros has no second derivative, though the whole's has."""
        return order > 1 and transforms.tracks(x)

    def of_shard(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not by_powers(x):
            return torch.linalg.vector_norm(x, order, dims, True, dtype=wide(dtype))
        x = x.to(wide(dtype))
        return ((x * x.conj()).real if order == 2 else x.abs() ** order).sum(dims, True)

    def of_norms(norms: torch.Tensor, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        norms = whole_along(norms, dims)
        if by_powers(x):
            total = norms.sum(dims, keepdim)
            is_zero = total == 0  # where PyTorch takes the gradient to be 0
            whole = (total.masked_fill(is_zero, 1) ** (1 / order)).masked_fill(is_zero, 0)
        else:
            whole = torch.linalg.vector_norm(norms, order, dims, keepdim) if order else norms.sum(dims, keepdim)
        return whole.to(result_of(x).to_real())

    return Rule({x: x.labels()}, [summaries(x, dims)], kernel=lambda site: of_shard, then=of_norms)


@rule("dist")
def distance(call: Call) -> Function:
    order, op = call.p, call.op
    return lambda a, b, *args, **kwargs: torch.linalg.vector_norm(a.to(result_dtype(op, a)) - b, order)


def finite_or_zero(peak: torch.Tensor) -> torch.Tensor:
    """A shift that keeps exponentials in range, and makes no NaN of infinities."""
    return peak.masked_fill(peak.isinf(), 0)


@rule("logsumexp", "special_logsumexp")
def logsumexp(call: Call) -> Rule | Function:
    if not spans_ranks(call) or call.self.dtype.is_complex or not call.dim:
        return along_whole_dims(call)
    dims, keepdim, op = reduced_dims(call), keeps_dims(call), call.op

    def across_ranks(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        dtype = result_dtype(op, x) if x.is_floating_point() else torch.get_default_dtype()
        x = x.to(wide(dtype))
        shift = finite_or_zero(x.detach().amax(dims, True))
        logarithm = (x - shift).exp().sum(dims, keepdim).log()
        return (logarithm + shift.reshape(logarithm.shape)).to(dtype)

    return across_ranks


@rule("trace")
def trace(call: Call) -> Rule:
    x = call.self
    if x.ndim != 2:
        raise Misfit

    def kernel(site: Site) -> Function:
        host = torch.device("cpu")
        columns, here = site.locate(1, site.indices(0, host))
        rows, columns = here.nonzero()[:, 0], columns[here]
        lists = rows.tolist(), columns.tolist()

        def run(x: torch.Tensor) -> torch.Tensor:
            index = (rows, columns) if x.is_cpu else tuple([constant(each, torch.int64, x) for each in lists])
            return x[index].to(result_dtype(call.op, x)).sum()

        return run

    return Rule({x: [0, 1]}, [()], summed=[0, 1], kernel=kernel, takes_empty=True)


@rule("histc")
def histogram(call: Call) -> Rule | None:
    """Counts add up, once the bins do not depend on the values."""
    x = call.self
    if call.min == call.max or not sums_exactly(x.dtype):
        return None
    return Rule({x: x.labels()}, [()], summed=range(x.ndim))
