"""Batched linear algebra. Each matrix is whole on one rank, and the batch dims pass through.

So a matrix that PyTorch rejects, such as a singular one in `inv`, raises only on the ranks that hold it.
The `_ex` forms return that verdict as a tensor instead.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise.rules.form import Call, Function, Misfit, Rule
from shardwise.rules.registry import rule
from shardwise.rules.stages import by_name, with_arguments
from shardwise.rules.tools import broadcast

_OF_MATRICES = """
    cholesky cholesky_inverse cholesky_solve geqrf linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig
    linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_matrix_rank linalg_pinv linalg_slogdet linalg_solve_triangular linalg_svd linalg_svdvals
    logdet lu_solve ormqr qr svd triangular_solve _linalg_det _linalg_slogdet
"""
# The operands that are no matrices, by name: how many dims each has after its batch dims.
_CORE_DIMS = {"pivots": 1, "LU_pivots": 1, "tau": 1, "atol": 0, "rtol": 0, "tol": 0, "rcond": 0}


@rule(*_OF_MATRICES.split())
def batched(call: Call, **core_dims: int) -> Rule:
    core_dims = {**_CORE_DIMS, **({"input2": 1} if "ormqr" in call.op.name() else {}), **core_dims}
    cores = {x: core_dims.get(name, 2) for name, x in call.arguments.items() if x in call.operands}
    if any(x.ndim < core for x, core in cores.items()):
        raise Misfit
    labels, batch = broadcast([x.shape[: x.ndim - core] for x, core in cores.items()])
    # Padding an empty piece would make a singular matrix.
    return Rule(dict(zip(cores, labels)), [batch], takes_empty=True)


def _without(found: Rule, run: Function, unasked: Sequence[int]) -> Rule:
    """`found` for an operator whose results at `unasked` are empty, and so have no batch dims."""
    dtypes: dict[int, Any] = {}

    def kernel(*args: Any, **kwargs: Any) -> list[Tensor]:
        results = run(*args, **kwargs)
        dtypes.update({index: results[index].dtype for index in unasked})
        return [result for index, result in enumerate(results) if index not in unasked]

    def complete(results: list[Tensor], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        for index in unasked:
            results.insert(index, results[-1].new_empty(0, dtype=dtypes[index]))
        return tuple(results)

    found.kernel = lambda site: kernel if unasked else run
    found.then = complete if unasked else None
    return found


@rule("linalg_qr")
def qr(call: Call) -> Rule:
    return _without(batched(call), call.op, [0] if call.mode == "r" else [])


@rule("lu_unpack")
def lu_unpack(call: Call) -> Rule | None:
    unasked = [0] * (not call.unpack_pivots) + [1, 2] * (not call.unpack_data)
    return _without(batched(call), call.op, unasked) if len(unasked) < 3 else None


def _system(call: Call, matrix: str, side: str) -> tuple[Rule, Function]:
    """PyTorch tells a batch of vectors from a matrix by the shapes, and the pieces' shapes could mislead it."""
    a, b, run = call.arguments[matrix], call.arguments[side], with_arguments(call)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return batched(call, **{side: 1}), run
    leading = (None,) * (a.ndim - b.ndim)
    return batched(call), by_name(call, lambda **given: run(**{**given, side: given[side][leading]}))


@rule("linalg_solve", "linalg_solve_ex")
def solve(call: Call) -> Rule:
    found, run = _system(call, "A", "B")
    if "ex" in call.op.name():  # its second result has the batch dims of A alone
        found.results = [found.results[0], found.operands[call.A]]
        if len(found.results[0]) != len(found.results[1]) or None in found.results[1]:
            raise Misfit
    return _without(found, run, [])


@rule("linalg_lstsq")
def least_squares(call: Call) -> Rule | None:
    """Other drivers return residuals only if every matrix has full rank, which no one rank can tell."""
    x = call.self
    driver = call.driver or ("gelsy" if x.device.type == "cpu" else "gels")
    tall = x.shape[x.dim(-2)] > x.shape[-1]
    if tall and driver not in ("gelsy", "gels"):
        return None
    found, run = _system(call, "self", "b")
    if None in found.operands[x]:
        raise Misfit
    unasked = {"gelsy": [1, 3], "gels": [2, 3] if tall else [1, 2, 3]}.get(driver, [1])
    return _without(found, run, unasked)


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
    # PyTorch picks its formula by the number of points, which must not be a piece's.
    run = with_arguments(call, compute_mode=call.compute_mode or (1 if max(rows, columns) > 25 else 2))
    dims = {a: [*batch_a, "rows"], b: [*batch_b, "columns"]}
    return Rule(dims, [[*batch, "rows", "columns"]], kernel=lambda site: run)
