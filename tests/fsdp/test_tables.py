"""Embedding tables that stay where they are under `fully_shard`, where each rank has a batch of its own."""

import copy

import pytest
import torch
from torch import nn

import shardwise
from tests.models.test_tables import ROWS, TABLE_BYTES, WAYS, WIDTH, Model, Tied, gradients, ids_of, routing
from tests.oracle import same
from tests.ranks import on_ranks


class Summing(Model):
    """Its loss is defined for an empty batch too."""

    def forward(self, ids, *bags):
        return self.out(self.table(ids, *bags)).tanh().square().sum()


def sharded(reference, mesh, alone=True, **options):
    model = copy.deepcopy(reference)
    if alone:
        shardwise.fully_shard(model.table, mesh=mesh, **options)
    return shardwise.fully_shard(model, mesh=mesh, **options)


def check_step(model, reference, batches, rank):
    """Two microbatches, the first without sync. Returns the trace of the second."""
    for syncs in (False, True):
        model.set_requires_gradient_sync(syncs)
        with shardwise.trace() as trace:
            (loss := model(*batches[rank])).backward()
        losses = [reference(*batch) for batch in batches]
        (sum(losses) / len(losses)).backward()
        same(loss, losses[rank])
    same(gradients(model), gradients(reference))
    same(model.state_dict(), reference.state_dict())
    return trace


@WAYS
@on_ranks(2, 2, names=("replicate", "shard"))
def test_batches_of_any_size_meet_a_table_that_stays(mesh, routes):
    grids = [(ids_of(rows, 3),) for rows in (2, 0, 13, 1)]
    bags = [(ids_of(count), torch.tensor([0, count // 2]), torch.randn(count)) for count in (5, 40, 0, 1)]
    for each in (mesh, mesh.flatten("all")):
        for table, batches, alone in [
            (nn.Embedding(ROWS, WIDTH, padding_idx=7, max_norm=2.0), grids, True),
            (nn.Embedding(ROWS, WIDTH, sparse=True), grids, False),
            (nn.EmbeddingBag(ROWS, WIDTH, mode="max", padding_idx=7), grids, True),
            (nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True), bags, True),
        ]:
            reference = Summing(table)
            with routing(routes):
                trace = check_step(sharded(reference, each, alone), reference, batches, mesh.get_rank())
            assert trace.bytes_received < TABLE_BYTES / 5, (table, trace)


@on_ranks(2)
def test_a_dense_table_is_gathered_where_ranks_may_differ_or_that_is_cheaper(mesh):
    small, large = ([(ids_of(count),), (ids_of(2),)] for count in (3, 3000))
    for batches, options in [(small, {"alone": False}), (small, {"reshard_after_forward": False}), (large, {})]:
        reference = Summing(nn.Embedding(ROWS, WIDTH))
        trace = check_step(sharded(reference, mesh, **options), reference, batches, mesh.get_rank())
        assert TABLE_BYTES / 2 < trace.bytes_received < 1.1 * TABLE_BYTES


@on_ranks(2)
def test_nested_bags_other_uses_and_whole_parameters(mesh):
    nested = [(torch.nested.as_nested_tensor([ids_of(2), ids_of(n)], layout=torch.jagged),) for n in (1, 3)]
    reference = Summing(nn.EmbeddingBag(ROWS, WIDTH))
    check_step(model := sharded(reference, mesh), reference, nested, mesh.get_rank())
    model.table.unshard()
    assert not isinstance(model.table.weight, shardwise.DTensor)
    same(model.table.weight, reference.table.weight)
    model.table.reshard()

    reference, ids = Tied(True, sparse=True), ids_of(2, 3)
    model = sharded(reference, mesh, alone=False)
    for each in (model, reference):
        each(ids).backward()
    same((gradients(model), model.state_dict()), (gradients(reference), reference.state_dict()))


@on_ranks(2, 2)
def test_sparse_adam_beside_the_styles_with_a_divide_factor(mesh):
    batches = ids_of(2, 3, 2)
    for style in (shardwise.RowwiseParallel(), shardwise.ColwiseParallel(output_layouts=shardwise.Replicate())):
        reference = Summing(nn.Embedding(ROWS, WIDTH, sparse=True))
        model = shardwise.parallelize_module(copy.deepcopy(reference), mesh["tp"], {"table": style})
        shardwise.fully_shard(model, mesh=mesh["dp"]).set_gradient_divide_factor(5)
        model(batches[mesh.get_local_rank("dp")]).backward()
        (sum(map(reference, batches)) / 5).backward()
        same(gradients(model), gradients(reference))
        same(*(each.table.weight.grad.coalesce().values() for each in (model, reference)))
        for each in (model, reference):
            torch.optim.SparseAdam(each.table.parameters(), eps=1e-4).step()
        same(model.state_dict(), reference.state_dict())


def normalize(table, args):
    table.weight.data = nn.functional.normalize(table.weight.data)


@on_ranks(2)
def test_an_assignment_to_the_data_of_a_table_reaches_the_shard(mesh):
    reference = Summing(nn.Embedding(ROWS, WIDTH))
    reference.table.register_forward_pre_hook(normalize)
    check_step(sharded(reference, mesh), reference, [(ids_of(3),), (ids_of(2),)], mesh.get_rank())


@on_ranks(2)
def test_an_option_of_a_lookup_that_differs_by_rank_raises(mesh):
    table = shardwise.fully_shard(nn.Embedding(8, 2, sparse=True, max_norm=1.0 + mesh.rank), mesh=mesh)
    with pytest.raises(shardwise.ShardwiseError, match="ranks disagree"):
        table(torch.tensor([1, 6]))
