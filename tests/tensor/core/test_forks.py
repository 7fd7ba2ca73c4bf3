"""Writes to a DTensor or its shard, where the gradient is summed or scaled between the two."""

import weakref

import pytest
import torch

from shardwise import DTensor, Partial, Replicate, ShardwiseError
from tests.oracle import place, same
from tests.ranks import on_ranks


def pairs(mesh):
    """Each makes two aliases from a leaf. A sum over either, as `total` takes it, is that of one process."""

    def summed(leaf, view=lambda x: x):
        x = DTensor.from_local(leaf, mesh, [Replicate()]) * 1
        return x, view(x).to_local(grad_placements=[Partial()]), (1, 1 / 2)

    def averaged(leaf):
        x = DTensor.from_local(leaf * 1, mesh, [Partial("avg")])
        return x, x.to_local(), (2, 1)

    def term(leaf):
        local = leaf * 1
        return local, DTensor.from_local(local, mesh, [Partial("avg")]), (1, 2)

    return [summed, lambda leaf: summed(leaf, lambda x: x[:]), averaged, term]


def doubled(x):
    return x.mul_(2)


def loss_of(make, leaf, program):
    """The aliases are gone by the time of backward, as a forward's are."""
    *aliases, weights = make(leaf)
    terms = program(aliases, lambda index: aliases[index].sum() * weights[index])
    return sum(x.full_tensor() if isinstance(x, DTensor) else x for x in terms)


@pytest.mark.parametrize("written", [0, 1])
@on_ranks(2)
def test_a_write_is_right_unless_the_other_alias_is_used_afterwards(mesh, written):
    def other_before(aliases, total):
        return total(1 - written), doubled(aliases[written]).sum() * 0, total(written)

    def without_graph(aliases, total):
        with torch.no_grad():
            doubled(aliases[written])
        return total(0), total(1)

    def other_after(aliases, total):
        doubled(aliases[written])
        return [total(1 - written)]

    def earlier_view_after(aliases, total):
        view = aliases[1 - written][:]
        doubled(aliases[written][:])
        return [view.sum()]

    for make in pairs(mesh):
        for program, gradient in ((other_before, 3.0), (without_graph, 2.0)):
            leaf = torch.ones(4, requires_grad=True)
            loss_of(make, leaf, program).backward()
            same(leaf.grad, torch.full((4,), gradient))
        for program in (other_after, earlier_view_after):
            with pytest.raises(ShardwiseError, match="used afterwards"):
                loss_of(make, torch.ones(4, requires_grad=True), program).backward()


@on_ranks(2)
def test_each_rank_may_write_its_own_values(mesh):
    def forward(leaf):
        return (leaf * 1).to_local(grad_placements=[Partial()]).mul_(mesh.rank + 1).sum()

    for run in (forward, torch.compile(forward, backend="aot_eager", fullgraph=True)):
        leaf = place(torch.ones(4, requires_grad=True), mesh, Replicate())
        run(leaf).backward()
        same(leaf.grad, torch.full((4,), 3.0))


@on_ranks(2)
def test_the_graph_keeps_neither_alias(mesh):
    for make in pairs(mesh):
        first, second, _ = make(torch.ones(4, requires_grad=True))
        memory = weakref.ref((first.to_local() if isinstance(first, DTensor) else first).untyped_storage())
        loss = doubled(second).sum()
        del first, second
        assert memory() is None and loss.requires_grad
