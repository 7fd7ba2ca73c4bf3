"""Contractions, batched linear algebra and Fourier transforms."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import fft, linalg

import shardwise
from shardwise import Partial, Replicate, Shard
from tests.oracle import check, place
from tests.ranks import on_ranks
from tests.rules.families import check_ruled, leaf, traced


def definite(*batch):
    root = torch.randn(*batch, 3, 3)
    return (root @ root.mT + 3 * torch.eye(3)).requires_grad_()


CASES = {
    "einsum": lambda: (partial(torch.einsum, "bij,bjk->kbi"), leaf(2, 4, 5), leaf(2, 5, 2)),
    "implicit, broadcast": lambda: (partial(torch.einsum, "...jB, ...aj"), leaf(2, 1, 4, 2), leaf(4, 5, 1)),
    "diagonal, three": lambda: (partial(torch.einsum, "iij,jk,l->ik"), leaf(2, 2, 4), leaf(4, 5), leaf(4)),
    "tensordot": lambda: (partial(torch.tensordot, dims=([2, 0], [0, 1])), leaf(2, 5, 4), leaf(4, 2, 4)),
    "inner and outer": lambda: (lambda a, b: (a.inner(b), a[0].outer(b), a.addr(a[:, 0], b)), leaf(2, 4), leaf(4)),
    "addbmm": lambda: (partial(torch.addbmm, beta=2), leaf(4), leaf(2, 5, 4), leaf(2, 4, 4)),
    "bilinear": lambda: (F.bilinear, leaf(4, 2), leaf(4, 5), leaf(2, 2, 5), leaf(2)),
    "distances": lambda: (torch.cdist, leaf(2, 4, 2), leaf(5, 2)),
    "cross": lambda: (linalg.cross, leaf(4, 3), leaf(1, 3)),
    "factors": lambda: (lambda a: (linalg.cholesky(a), linalg.qr(a), linalg.lu(a), linalg.svdvals(a)), definite(2)),
    "unasked results": lambda: (
        lambda a: (linalg.qr(a, "r"), torch.lu_unpack(*linalg.lu_factor(a), unpack_data=False)),
        definite(4).detach(),
    ),
    "inverses": lambda: (lambda a: (linalg.inv(a), linalg.slogdet(a), linalg.det(a), linalg.pinv(a)), definite(4)),
    "no empty batches": lambda: (lambda a, b: (linalg.cond(a), torch.orgqr(a, b)), definite(2), leaf(2, 3)),
    "solve": lambda: (linalg.solve, definite(4, 1), leaf(2, 3, 2)),
    "solve for vectors": lambda: (lambda a, b: (linalg.solve(a, b), linalg.solve(a, b[0])), definite(4), leaf(4, 3)),
    "least squares": lambda: (lambda a, b: linalg.lstsq(a, b)[:2], leaf(2, 6, 2), leaf(2, 6, 2)),
    "transforms": lambda: (lambda a: (fft.rfft(a), fft.irfft2(a), fft.fftn(a, [3]), fft.fftshift(a, 0)), leaf(4, 2, 5)),
    "short-time": lambda: (lambda a: a.stft(4, window=torch.ones(4), return_complex=True), leaf(2, 9)),
}


@pytest.mark.parametrize("name", CASES)
@on_ranks(3)
def test_on_a_line(mesh, name):
    check_ruled(mesh, *CASES[name](), most=6, atol=1e-4)


@pytest.mark.slow
@on_ranks(2, 2)
def test_on_a_grid(mesh):
    for case in CASES.values():
        check_ruled(mesh, *case(), most=2, atol=1e-4)


@on_ranks(3)
def test_a_cut_batch_needs_no_communication(mesh):
    for function in (linalg.inv, linalg.cholesky, linalg.eigvalsh, linalg.matrix_exp, linalg.matrix_rank, fft.fft2):
        result, trace = traced(mesh, function, definite(4) / 10, 0)
        assert result.placements == (Shard(0),) and not trace.collectives


@on_ranks(3)
def test_a_contracted_cut_is_a_pending_sum(mesh):
    a, b = place(leaf(2, 7), mesh, Shard(1)), place(leaf(7, 2), mesh, Shard(0))
    with shardwise.trace() as trace:
        results = torch.einsum("ij,jk->ik", a, b), torch.tensordot(a, b, 1)
    assert all(result.placements == (Partial(),) for result in results) and not trace.collectives


@on_ranks(2)
def test_a_piece_of_the_batch_does_not_turn_a_matrix_into_vectors(mesh):
    check(mesh, linalg.solve, definite(6), leaf(3, 3), placements=[[Shard(0)], [Replicate()]])


@on_ranks(2)
def test_autocast_gives_every_piece_of_a_contraction_one_dtype(mesh):
    a, b = leaf(2, 3), leaf(3, 2)
    with torch.autocast("cpu"):
        for product in (partial(torch.einsum, "ij,jk->ik"), partial(torch.tensordot, dims=1), torch.matmul):
            check(mesh, product, a, b, placements=[[Shard(1)], [Shard(0)]], rtol=0.03, atol=0.03)
