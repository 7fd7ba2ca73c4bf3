"""Random numbers in compiled code."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from shardwise import Replicate, Shard
from tests.oracle import place, same
from tests.ranks import on_ranks


def compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize("placement", [Replicate(), Shard(0)], ids=str)
@on_ranks(3)
def test_each_call_draws_what_one_process_draws(mesh, placement):
    def noisy(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    plain = torch.randn(4, 6)
    x, function = place(plain, mesh, placement), compiled(noisy, "aot_eager")
    torch.manual_seed(0)
    wanted = [noisy(plain), noisy(plain)]
    torch.manual_seed(mesh.get_rank())  # the first rank's stream counts
    for want in wanted:
        same(function(x), want)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("dropped", [0, 1], ids=["dtensor", "plain"])
@on_ranks(3)
def test_recomputation_uses_the_mask_of_the_forward_pass(mesh, backend, dropped):
    def block(*factors):
        return F.dropout(factors[dropped], 0.5) * factors[1 - dropped]

    x, y = place(torch.ones(4, 16), mesh, Shard(0)).requires_grad_(), torch.ones(4, 16, requires_grad=True)
    out = compiled(lambda x, y: checkpoint(block, x, y, use_reentrant=False), backend)(x, y)
    out.sum().backward()
    mask = out.full_tensor().detach()
    assert mask.unique().tolist() == [0, 2]
    same(x.grad, mask)
    torch.testing.assert_close(y.grad, mask)


@on_ranks(3)
def test_a_checkpointed_region_saves_only_its_inputs(mesh):
    def block(x, weight):
        return ((x @ weight).sin() @ weight).sin()

    plain, weight, saved = torch.randn(6, 4, requires_grad=True), torch.randn(4, 4), []
    x = place(plain, mesh, Shard(0))
    function = compiled(lambda x: checkpoint(block, x, weight, use_reentrant=False), "aot_eager")
    function(x).sum().backward()
    block(plain, weight).sum().backward()
    same(x.grad, plain.grad)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function(x)
    assert {tensor.data_ptr() for tensor in saved} == {x.data_ptr(), weight.data_ptr()}
