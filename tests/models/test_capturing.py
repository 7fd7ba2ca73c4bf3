"""What a CUDA graph needs of a steady step, and what its replay compares, on the simulated accelerator."""

import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise import DTensor, Replicate, Shard
from shardwise.comm.collectives import ledger
from tests import simulator
from tests.models.compare import twins
from tests.models.pp import programs
from tests.oracle import same, whole
from tests.ranks import on_new_ranks, on_simulator


class Model(programs.Plain):
    """Transformers' own models read their masks on the host."""

    depth = 2

    class block(programs.Block):
        def __init__(self):
            super().__init__()
            self.norm, self.out = nn.LayerNorm(programs.WIDTH), nn.Linear(8, programs.WIDTH)
            self.projections = nn.ModuleList(nn.Linear(programs.WIDTH, 8) for _ in "qkv")

        def forward(self, x):
            normed = self.norm(x)
            heads = [layer(normed).unflatten(2, (2, 4)).transpose(1, 2) for layer in self.projections]
            mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
            return super().forward(x + self.out(mixed))


def stepper(model, batch):
    """A step, and the tensors that outlive it."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step():
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda: [*model.parameters(), *(state["momentum_buffer"] for state in optimizer.state.values())]


@pytest.mark.parametrize("axis", ["tp", "dp"])
@on_simulator(2)
def test_a_steady_step_keeps_to_the_rules_of_a_capture(mesh, axis):
    torch.compiler.reset()
    mesh, batch = shardwise.init_device_mesh(mesh.device, (2,), mesh_dim_names=(axis,)), programs.batch()
    model, reference = twins(Model(), mesh, compile="eager")
    step, kept = stepper(model, {name: x.to(mesh.device) for name, x in batch.items()})
    for _ in range(3):  # in which the ranks compare their inputs on the host
        step()
    gc.collect()
    steps = []
    for _ in range(2):
        with torch.compiler.set_stance("fail_on_recompile"), simulator.capturing(), simulator.counting() as counts:
            step()
        assert not counts.syncs and not counts.copies and not counts.communicators
        assert counts.collectives and not sum(size for _, size in counts.pool)
        collectives = [(each.kind, each.communicator, each.stream, each.bytes) for each in counts.collectives]
        addresses = [(x.to_local() if isinstance(x, DTensor) else x).data_ptr() for x in kept()]
        steps.append((counts.kernels, collectives, counts.pool, addresses))
    assert steps[0] == steps[1]
    step, expected = stepper(reference, batch)
    for _ in range(5):
        step()
    same([whole(x).cpu() for x in kept()], expected())


def settled(mesh):
    ledger.publish()
    mesh.everyone.barrier()
    ledger.check()


@pytest.mark.parametrize("axis", ["tp", "dp"])
@on_simulator(2)
def test_replays_of_a_step_on_new_batches_train_as_one_process_does(mesh, axis):
    mesh, batch = shardwise.init_device_mesh(mesh.device, (2,), mesh_dim_names=(axis,)), programs.batch()
    model, reference = twins(Model(), mesh)
    static = {name: x.to(mesh.device) for name, x in batch.items()}
    (step, kept), (own_step, expected) = stepper(model, static), stepper(reference, batch)
    for _ in range(3):
        step(), own_step()
    with simulator.Graph() as graph:
        step()
    own_step()
    for _ in range(2):
        for name, x in batch.items():
            static[name].copy_(x.copy_(x.roll(1, -1)))
        with simulator.counting() as counts:
            graph.replay()
        assert not counts.syncs and not counts.kernels and len(counts.copies) in (1, 2, 3)
        own_step()
    same([whole(x).cpu() for x in kept()], expected())
    settled(mesh)


@on_simulator(2)
def test_a_sum_that_was_taken_before_a_replay_is_taken_again(mesh):
    x = shardwise.ones(4, device_mesh=mesh, placements=[Shard(0)])
    given = x.sum()
    assert given.item() == 4
    with simulator.Graph() as graph:
        total, summed, squared = x.sum(), x.sum(), given.square()
        summed.square()
    for value in (2, 3):
        x.fill_(value)
        given.copy_(x.sum())
        graph.replay()
        assert total.item() == 4 * value and squared.item() == (4 * value) ** 2
        assert mesh.rank or summed.item() == 4 * value  # the graph has taken that sum, so one rank may read it
    settled(mesh)


@on_simulator(2)
def test_a_view_that_needed_communication_follows_its_base_in_a_replay(mesh):
    base = shardwise.distribute_tensor(torch.arange(12.0), mesh, [Shard(0)])
    view = base.view(3, 4)
    with simulator.Graph() as graph:
        doubled = view * 2
    base.add_(1)
    graph.replay()
    same(whole(doubled).cpu(), torch.arange(1.0, 13).view(3, 4) * 2)


@on_simulator(2)
def test_a_rank_may_do_work_of_its_own_in_and_between_graphs(mesh):
    x, mine = shardwise.ones(4, device_mesh=mesh, placements=[Shard(0)]), torch.zeros(4, device=mesh.device)
    whole_x = shardwise.ones(4, device_mesh=mesh, placements=[Replicate()])
    with simulator.Graph() as shared:
        own, total = (whole_x * mine).to_local(), x.full_tensor()
    if mesh.rank:
        with simulator.Graph() as plain:
            mine += 1
        with simulator.Graph() as local:
            doubled = (x[:] * 2).to_local()
        with simulator.counting() as counts:
            plain.replay()
        local.replay()
        assert vars(plain).keys() == {"_capture", "_steps"} and not counts.copies and doubled.eq(2).all()
    shared.replay()
    assert own.eq(2 * mesh.rank).all() and total.eq(1).all() and x.sum().item() == 4
    assert vars(DTensor)["_history"] == 0
    settled(mesh)


@on_simulator(2)
def test_each_replay_compares_large_operands_and_any_number_of_small_ones(mesh):
    x = shardwise.ones(4, device_mesh=mesh, placements=[Shard(0)])
    table, factor = nn.Parameter(torch.ones(3000, 4, device=mesh.device)), torch.ones(4, device=mesh.device)
    with simulator.Graph() as graph, torch.no_grad():
        y = x * table
        for _ in range(40):
            y = y * factor
        y = y.full_tensor()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for difference in (0, 1e-6):
            table.data[1501, 1] = 2 + difference * mesh.rank
            graph.replay()
            settled(mesh)
            assert y.sum().item() == pytest.approx(12_001) and len(caught) == bool(difference)


class Training:
    """One graph for the gradient, which communicates, and one for the update, which does not."""

    def __init__(self, mesh):
        self.weight = shardwise.ones(4, device_mesh=mesh, placements=[Shard(0)], requires_grad=True)
        self.scale = shardwise.ones(4, device_mesh=mesh, placements=[Shard(0)])
        self.batch, self.rate = torch.ones(4, device=mesh.device), torch.tensor(0.1, device=mesh.device)
        self.weight.sum().item()
        with simulator.Graph() as self.gradient:
            (self.weight * self.batch.sin() * self.scale).sum().square().backward()
        with simulator.Graph() as self.other:
            (self.weight * self.batch).sum().square()
        with simulator.Graph() as self.update, torch.no_grad():
            self.weight.sub_(self.weight.grad * self.rate)

    def step(self, mistake=None):
        self.batch.fill_(1 + (mistake == "a batch"))
        self.rate.fill_(0.1 + 0.001 * (mistake == "a learning rate"))
        self.scale.mul_(1 + (mistake == "a DTensor"))
        (self.other if mistake == "another graph" else self.gradient).replay()
        if mistake != "no update":
            self.update.replay()


MISTAKES = {
    "a batch": "plain operand in a graph's replay",
    "a learning rate": "plain operand in a graph's replay (torch.float32 [])",
    "a DTensor": "different tensors",
    "another graph": "replay (of a graph",
    "no update": "different tensors",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_ranks_whose_replays_differ_raise_before_a_save(mistake, tmp_path):
    def main():
        simulator.install()
        mesh = shardwise.init_device_mesh(simulator.NAME, (2,))
        training = Training(mesh)
        training.step()
        shardwise.save({"weight": training.weight}, tmp_path / "good")
        with ledger._auditors[None]._turn:  # a rank that met the error now would take its wire away
            training.step(mistake if mesh.rank else None)
            training.step()
        with pytest.raises(shardwise.ShardwiseError) as caught:
            shardwise.save({}, tmp_path / "bad")
        return str(caught.value)

    assert all(MISTAKES[mistake] in message and __file__ in message for message in on_new_ranks(main, 2))
    assert [path.name for path in tmp_path.iterdir()] == ["good"]
