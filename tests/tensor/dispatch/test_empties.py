"""Ranks outside the mesh follow along, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from shardwise import DeviceMesh, DTensor, Replicate, Shard
from tests.oracle import check, place, same
from tests.ranks import on_ranks
from tests.rules import test_indexing, test_rearranging

CASES = test_indexing.CASES | test_rearranging.CASES
NAMES = [
    *("index_select", "adjacent indices", "short gather", "take", "bag sum", "index_add", "scatter", "assignment"),
    *("view scatters", "cat", "constant pad", "repeat", "roll", "triangles", "diagonals", "glu", "copies"),
]


@pytest.mark.parametrize("name", NAMES)
@on_ranks(3)
def test_an_operator_on_part_of_the_job(mesh, name):
    part, (function, *tensors) = DeviceMesh("cpu", [2, 0]), CASES[name]()

    def on_part(*operands):
        moved = tree_map_only(DTensor, lambda x: x.redistribute(part, [Shard(0) if x.ndim else Replicate()]), operands)
        return tree_map_only(DTensor, lambda x: x.redistribute(mesh, [Replicate()]), function(*moved))

    check(mesh, on_part, *tensors, placements=[(Replicate(),)] * len(tensors))


@on_ranks(3)
def test_a_shape_that_depends_on_values_is_refused_outside_the_mesh(mesh):
    part = DeviceMesh("cpu", [0, 1])
    x = DTensor.from_local(torch.ones(2), part, [Shard(0)], shape=(4,))
    if part.get_coordinate() is None:
        with pytest.raises(RuntimeError, match="outside"):
            x.nonzero()
    else:
        assert x.nonzero().shape == (4, 1)


@on_ranks(3, transport=("shm", "gloo"))
def test_a_rank_outside_the_mesh_follows_autocast(mesh):
    part = DeviceMesh("cpu", [2, 0])

    def program(x, w):
        if isinstance(x, DTensor):
            x, w = x.redistribute(part, [Shard(0)]), w.redistribute(part, [Replicate()])
        with torch.autocast("cpu", torch.bfloat16):
            h = F.linear(x, w, w[0])
            results = [h, h @ w, h.t().relu(), F.mse_loss(h, x), torch.cat([h, x]), h.float().mul_(2).sum(1)]
            results.append(F.scaled_dot_product_attention(x[None], w[None], w[None]))
        return tree_map_only(DTensor, lambda y: y.redistribute(mesh, [Replicate()]), results)

    x, w = (torch.randint(-2, 3, shape).float().requires_grad_() for shape in ((5, 4), (4, 4)))
    check(mesh, program, x, w, placements=[(Replicate(),)] * 2, rtol=0.02, atol=0.1)


WRITES = {
    "a slice": lambda buffer, y: buffer[:2].copy_(y[:2]),
    "the base of an earlier view": lambda buffer, y: (view := buffer[1:], buffer.add_(y), buffer[:1].add_(view.sum())),
    "a real part": lambda buffer, y: buffer.real.copy_(y),
}


@pytest.mark.parametrize("name", WRITES)
@on_ranks(3)
def test_a_write_through_a_view_joins_the_graph_outside_the_mesh(mesh, name):
    def program(y):
        y = y.redistribute(DeviceMesh("cpu", [2, 0]), [Shard(0)]) if isinstance(y, DTensor) else y
        buffer = torch.zeros_like(y, dtype=torch.complex64 if "real" in name else None)
        WRITES[name](buffer, y)
        return buffer.redistribute(mesh, [Replicate()]) if isinstance(y, DTensor) else buffer

    check(mesh, program, torch.randn(4, requires_grad=True), placements=[(Replicate(),)])


RETURNING_VIEWS = {
    "einsum": lambda x: torch.einsum("abc,cd->abd", x, torch.ones(4, 3)),
    "a summed dim": lambda x: torch.tensordot(x, torch.ones(2, 3), ([0], [0])),
    "instance_norm": F.instance_norm,
    "max_pool1d": lambda x: F.max_pool1d(x, 2),
}


@pytest.mark.parametrize("name", RETURNING_VIEWS)
@on_ranks(3)
def test_a_write_drops_the_hooks_of_a_view_on_an_empty_shard_too(mesh, name):
    def gradient(x):
        y = RETURNING_VIEWS[name](x * 2)
        y.register_hook(lambda gradient: gradient * 3)
        y.mul_(2).sin().sum().backward()
        return x.grad

    x = torch.randn(2, 3, 4, requires_grad=True)
    same(gradient(place(x, mesh, Shard(0))), gradient(x), atol=1e-4)
