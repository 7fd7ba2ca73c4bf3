"""Ranks that go different ways get the right value or a clear error, on every transport."""

import os
import time

import pytest
import torch
from torch import nn

import shardwise
from shardwise import Shard, ShardwiseError
from shardwise.comm.collectives import ledger
from shardwise.comm.job.faults import DisagreementError
from tests import mistakes, simulator
from tests.ranks import on_accelerator, on_new_ranks, on_ranks

ENVIRONMENTS = {"shm": {}, "gloo": {"SHARDWISE_TRANSPORT": "gloo"}}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("transport", mistakes.TRANSPORTS)
def test_one_rank_skips_repeats_or_alters_an_action(transport, seed):
    mistakes.check(seed + 100 * mistakes.TRANSPORTS.index(transport), transport)


def message_of(call, kind=DisagreementError):
    with pytest.raises(kind) as caught:
        call()
    return str(caught.value)


def mesh_of(name, device="cpu"):
    if device == simulator.NAME:
        simulator.install()
    torch.manual_seed(0)
    return shardwise.init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=(name,))


@pytest.mark.parametrize("length", [4, 100_000])
@pytest.mark.parametrize("transport", ENVIRONMENTS)
def test_a_value_that_one_rank_logs_does_not_pair_up_with_the_next(transport, length):
    def main():
        x = shardwise.distribute_tensor(torch.ones(2, length), mesh_of("tp"), [Shard(0)])
        if x.device_mesh.get_rank() == 0:
            return message_of(lambda: (100 * x).sum(0).tolist())
        return message_of(lambda: x.sum(0).tolist())

    for message in on_new_ranks(main, 2, **ENVIRONMENTS[transport]):
        lines = {line.rpartition(":")[2] for line in message.splitlines() if __file__ in line}
        assert "parts of different tensors" in message and len(lines) == 2


@pytest.mark.parametrize("transport", ENVIRONMENTS)
def test_unrelated_control_messages_do_not_pair_up(transport, tmp_path):
    def main():
        mesh = mesh_of("tp")
        if mesh.get_rank() == 0:
            return message_of(lambda: shardwise.save({"step": 1}, tmp_path / "saved"))
        return message_of(lambda: shardwise.DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))

    for message in on_new_ranks(main, 2, **ENVIRONMENTS[transport]):
        assert "checkpoint" in message and "from_local" in message
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("transport", ENVIRONMENTS)
@pytest.mark.parametrize("is_moved", [False, True])
def test_the_rows_of_one_rank_and_the_columns_of_another_are_not_one_tensor(transport, is_moved):
    def main():
        mesh = mesh_of("tp")
        own = [Shard(mesh.get_rank())]
        x = shardwise.distribute_tensor(torch.eye(4), mesh, None if is_moved else own)
        return message_of(lambda: x.redistribute(mesh, own).tolist())

    assert all("different tensors" in message for message in on_new_ranks(main, 2, **ENVIRONMENTS[transport]))


@pytest.mark.parametrize("device", ["cpu", simulator.NAME])
def test_a_save_after_an_update_that_one_rank_skipped_keeps_the_last_checkpoint(device, tmp_path):
    def main():
        mesh = mesh_of("dp", device)
        model = shardwise.fully_shard(nn.Linear(4, 4), mesh=mesh)
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.weight.full_tensor().cpu()
        shardwise.save({"model": model}, tmp_path)
        model(torch.ones(2, 4, device=mesh.device)).sum().backward()
        if mesh.get_rank() == 1:
            optimizer.step()
        return before, message_of(lambda: shardwise.save({"model": model}, tmp_path), ShardwiseError)

    (before, message), _ = on_new_ranks(main, 2)
    assert "Nothing was saved" in message and "model" in message
    model = nn.Linear(4, 4)
    shardwise.load({"model": model}, tmp_path)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("mistake", ["a batch", "a large batch", "a loss", "a logged value"])
def test_an_accelerator_raises_later_without_a_sync_and_before_a_save(mistake, tmp_path):
    def main():
        mesh = mesh_of("tp", simulator.NAME)
        model = shardwise.parallelize(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), mesh)
        x = torch.ones(70_000 if mistake == "a large batch" else 3, 4, device=mesh.device)

        def step(is_wrong=False):
            y = model(x + (is_wrong and "batch" in mistake))
            y = y.full_tensor() if isinstance(y, shardwise.DTensor) else y
            (y.square().sum() * (1 + (is_wrong and mistake == "a loss"))).backward()
            (model[0].weight * (1 + (is_wrong and mistake == "a logged value"))).full_tensor()
            model[0].weight.grad.full_tensor()

        for _ in range(4):
            step()
        # A slow step may meet the error itself, and the simulator's peers would then lose their wire.
        with simulator.counting() as counts, shardwise.comm.collectives.ledger._auditors[None]._turn:
            step(mesh.get_rank() == 1)
        assert not counts.syncs
        return message_of(lambda: shardwise.save({"step": 5}, tmp_path / "saved"), ShardwiseError)

    expected = {"a loss": "gradient of a result", "a logged value": "different tensors"}.get(mistake, "inputs of a")
    for message in on_new_ranks(main, 3):
        assert expected in message and __file__ in message
    assert not os.listdir(tmp_path)


def test_an_accelerator_raises_by_itself_on_every_rank():
    def main():
        mesh = mesh_of("tp", simulator.NAME)
        x = shardwise.ones(4, device_mesh=mesh, placements=[Shard(0)])
        (x * (1 + (mesh.get_rank() == 2))).full_tensor()
        for _ in range(600):  # local work, after which the next collective raises
            if shardwise.comm.job.world.failure():
                break
            time.sleep(0.1)
        return message_of(x.full_tensor)

    assert all("rank 2" in message and "raised later" in message for message in on_new_ranks(main, 4))


def test_spawn_does_not_return_a_value_that_an_accelerator_has_yet_to_compare():
    def main():
        mesh = mesh_of("tp", simulator.NAME)
        return (shardwise.ones(4, device_mesh=mesh, placements=[Shard(0)]) * mesh.get_rank()).sum().item()

    assert "different tensors" in message_of(lambda: shardwise.spawn(main, 2), ShardwiseError)


@pytest.mark.parametrize("mistake", ["a skipped update", "another model", "the training mode", "microbatches"])
def test_the_stages_of_a_pipeline_compare_weights_that_never_travel(mistake):
    def main():
        mesh = mesh_of("pp")
        model, other = (shardwise.parallelize(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh) for _ in "ab")
        x = torch.ones(4, 4)

        def step():
            return shardwise.forward_backward(model, x, 2, lambda model, part: model(part).mean())

        step(), step()
        if mesh.get_rank() == 0 and mistake == "another model":
            model = other
        elif mesh.get_rank() == 0 and mistake == "the training mode":
            model.eval()
        elif mesh.get_rank() == 0:
            torch.optim.SGD(model.parameters(), 0.1).step()
        return message_of(step if mistake == "microbatches" else lambda: model(x))

    assert all("different tensors" in message for message in on_new_ranks(main, 2))


@pytest.mark.parametrize("transport", ENVIRONMENTS)
def test_each_rank_cannot_divide_gradients_by_its_own_count_of_tokens(transport):
    def main():
        mesh = mesh_of("dp")
        model = shardwise.fully_shard(nn.Linear(4, 4), mesh=mesh)
        model.set_gradient_divide_factor(3 + mesh.get_rank())
        return message_of(model(torch.ones(3 + mesh.get_rank(), 4)).sum().backward)

    assert all("different tensors" in message for message in on_new_ranks(main, 2, **ENVIRONMENTS[transport]))


@on_ranks(2)
def test_an_optimizer_may_list_plain_parameters_in_an_order_of_each_ranks_own(mesh):
    def trained(mesh):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4), nn.LayerNorm(4))
        if mesh:
            plan = {"0": shardwise.ColwiseParallel(), "1": shardwise.RowwiseParallel()}
            shardwise.parallelize_module(model, mesh, plan)
        optimizer = torch.optim.SGD(list(model.parameters())[:: -1 if mesh and mesh.get_rank() else 1], 0.1)
        model(torch.eye(4)).sin().sum().backward()
        optimizer.step()
        return [mistakes.whole(parameter) for parameter in model.parameters()]

    torch.testing.assert_close(trained(mesh), trained(None))


def test_the_comparison_can_be_turned_off():
    def main():
        mesh = mesh_of("tp")
        return (shardwise.ones(2, device_mesh=mesh, placements=[Shard(0)]) * mesh.get_rank()).tolist()

    assert on_new_ranks(main, 2, SHARDWISE_COMPARE="0") == [[0, 1], [0, 1]]


def train_on_own_batches(mesh, variant, folder):
    """Each `tp` group has rows and a loss of its own, and the first rank reads what it likes of its plain tensors."""
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4)).to(mesh.device)
    plan = {"1": shardwise.ColwiseParallel(), "3": shardwise.RowwiseParallel()}
    shardwise.parallelize_module(model, mesh["tp"], plan, src_data_rank=None if variant == "own sources" else 0)
    model[1].requires_grad_(variant != "frozen")
    shardwise.fully_shard(model, mesh=mesh["dp"])
    optimizer, group = torch.optim.AdamW(model.parameters(), foreach=variant == "frozen"), mesh["dp"].get_local_rank()
    for step in range(4):
        model.set_requires_gradient_sync(step % 2 == 1)
        batch = torch.randn(3 + group * step, 4, generator=torch.Generator().manual_seed(group))
        loss = model(batch.to(mesh.device)).square().mean() * (1 + group)
        loss.backward()
        if mesh.get_rank() == 0:
            loss.item()
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    shardwise.save({"model": model, "optimizer": optimizer}, folder / "saved")
    ledger.settle()
    assert os.listdir(folder) == ["saved"]


@pytest.mark.parametrize("variant", ["own sources", "frozen"])
@on_ranks(2, 2)
def test_a_correct_program_with_own_batches_is_not_refused(mesh, variant, tmp_path):
    train_on_own_batches(mesh, variant, tmp_path)


@pytest.mark.parametrize("variant", ["own sources", "frozen"])
@on_accelerator(2, 2)
def test_nor_is_it_on_an_accelerator(mesh, variant, tmp_path):
    train_on_own_batches(mesh, variant, tmp_path)
