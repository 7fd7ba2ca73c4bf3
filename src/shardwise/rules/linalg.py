"""Batched linear algebra. Each matrix is whole on one rank, and the batch dims pass through.

So a matrix that PyTorch rejects, such as a singular one in `inv`, raises only on the ranks that hold it.
The `_ex` forms return that verdict as a tensor instead.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.rules.form import Call, Function, Misfit, Operand, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools.arguments import by_name, with_arguments
from shardwise.rules.tools.shapes import broadcast

_OF_MATRICES = """
    cholesky cholesky_inverse cholesky_solve geqrf linalg_cholesky linalg_cholesky_ex linalg_det linalg_eig
    linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_matrix_rank linalg_pinv linalg_slogdet linalg_solve_triangular linalg_svdvals
    linalg_cond logdet lu_solve ormqr qr svd triangular_solve _linalg_det _linalg_slogdet
"""
# LAPACK writes these operators' matrices column by column.
_BY_COLUMNS = """
    cholesky cholesky_inverse cholesky_solve geqrf linalg_cholesky linalg_cholesky_ex linalg_eig linalg_eigh
    linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_ldl_solve
    linalg_lu_factor linalg_lu_factor_ex linalg_qr linalg_solve linalg_solve_ex lu_solve qr triangular_solve
"""
# The operands that are no matrices, by name: how many dims each has after its batch dims.
_CORE_DIMS = {"pivots": 1, "LU_pivots": 1, "tau": 1, "atol": 0, "rtol": 0, "tol": 0, "rcond": 0}


@rule(*_OF_MATRICES.split())
def batched(call: Call, run: Function | None = None, **core_dims: int) -> Rule:
    """`run` takes the operator's place, with its arguments by name."""
    core_dims = {**_CORE_DIMS, **({"input2": 1} if "ormqr" in call.op.name() else {}), **core_dims}
    cores = {name: core_dims.get(name, 2) for name, x in call.arguments.items() if isinstance(x, Operand)}
    operands = [call.arguments[name] for name in cores]
    if any(x.ndim < core for x, core in zip(operands, cores.values())):
        raise Misfit
    labels, batch = broadcast([x.shape[: x.ndim - core] for x, core in zip(operands, cores.values())])

    def on_padding(**arguments: Any) -> Any:
        tame = {name: _well_posed(arguments[name], core) for name, core in cores.items()}
        return (run or call.op)(**{**arguments, **tame})

    def kernel(site: Site) -> Function | None:
        return by_name(call, on_padding) if site.padded else run and by_name(call, run)

    ndim, by_columns = len(batch), call.op.overloadpacket.__name__ in _BY_COLUMNS.split()
    order = [*range(ndim), ndim + 1, ndim] if by_columns and call.arguments.get("left", True) else None
    return Rule(dict(zip(operands, labels)), [batch], order=order, kernel=kernel)


def _well_posed(x: Tensor, core: int) -> Tensor:
    """What a rank without matrices computes on: like `x` and in its graph, but with values that no operator rejects."""
    if not core:
        return x
    values = torch.arange(1, x.shape[-1] + 1, device=x.device).to(x.dtype)
    if core == 2:
        values = values * torch.eye(*x.shape[-2:], dtype=x.dtype, device=x.device)
    return x.where(x.new_zeros((), dtype=torch.bool), values)


def _partly_empty(call: Call, unasked: Sequence[int], run: Function, **core_dims: int) -> Rule:
    """For an operator whose results at `unasked` are empty, and so have no batch dims."""
    dtypes: dict[int, torch.dtype] = {}

    def asked(**arguments: Any) -> list[Tensor]:
        results = run(**arguments)
        dtypes.update({index: results[index].dtype for index in unasked})
        return [result for index, result in enumerate(results) if index not in unasked]

    def complete(results: list[Tensor], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        for index in unasked:
            results.insert(index, results[-1].new_empty(0, dtype=dtypes[index]))
        return tuple(results)

    return dataclasses.replace(batched(call, asked, **core_dims), then=complete)


@rule("linalg_svd")
def svd(call: Call) -> Rule:
    """LAPACK's factors are column-major, which makes `Vh.mH` contiguous."""
    factors, ndim = batched(call), call.A.ndim
    if call.A.device.type == "cpu":
        factors.order = [*range(ndim - 2), ndim - 1, ndim - 2]
    return factors


@rule("linalg_qr")
def qr(call: Call) -> Rule:
    return _partly_empty(call, [0], call.op) if call.mode == "r" else batched(call)


@rule("lu_unpack")
def lu_unpack(call: Call) -> Rule | None:
    unasked = [0] * (not call.unpack_pivots) + [1, 2] * (not call.unpack_data)
    return _partly_empty(call, unasked, call.op) if len(unasked) < 3 else None


def _system(call: Call, a: Operand, side: str) -> tuple[Function, dict[str, int]]:
    """How to solve with the right-hand side named `side`, and its core dims.

    PyTorch tells a batch of vectors from a matrix by the shapes, and the shards' shapes could mislead it.
    """
    b = call.arguments[side]
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return call.op, {side: 1}
    leading = (None,) * (a.ndim - b.ndim)
    return lambda **given: call.op(**{**given, side: given[side][leading]}), {side: 2}


@rule("linalg_solve", "linalg_solve_ex")
def solve(call: Call) -> Rule:
    run, core = _system(call, call.A, "B")
    found = batched(call, run, **core)
    if "ex" in call.op.name():  # its second result has the batch dims of A alone
        found.results = [found.results[0], found.operands[call.A]]
    return found


@rule("linalg_lstsq")
def least_squares(call: Call) -> Rule | None:
    """The SVD drivers return residuals only if every matrix has full rank, which no one rank can tell."""
    x = call.self
    driver = call.driver or ("gelsy" if x.device.type == "cpu" else "gels")
    tall = x.shape[x.dim(-2)] > x.shape[-1]
    run, core = _system(call, x, "b")
    if (tall and driver not in ("gelsy", "gels")) or (core["b"] == 2 and call.b.shape[:-2] != x.shape[:-2]):
        return None
    unasked = {"gelsy": [1, 3], "gels": [2, 3] if tall else [1, 2, 3]}.get(driver, [1])
    return _partly_empty(call, unasked, run, **core)


@rule("linalg_cross")
def cross(call: Call) -> Rule:
    labels, result = broadcast([x.shape for x in call.operands])
    if call.self.ndim != call.other.ndim:
        raise Misfit
    for dims in (*labels, result):
        dims[call.self.dim(call.dim)] = None
    return Rule(dict(zip(call.operands, labels)), [result], takes_empty=True)


@rule("cdist")
def distances(call: Call) -> Rule:
    a, b = call.operands
    rows, columns = (x.shape[x.dim(-2)] for x in (a, b))
    (batch_a, batch_b), batch = broadcast([a.shape[:-2], b.shape[:-2]])
    # PyTorch picks its formula by the number of points, which must not be a shard's.
    run = with_arguments(call, compute_mode=call.compute_mode or (1 if max(rows, columns) > 25 else 2))
    dims = {a: [*batch_a, "rows"], b: [*batch_b, "columns"]}
    return Rule(dims, [[*batch, "rows", "columns"]], kernel=lambda site: run)
