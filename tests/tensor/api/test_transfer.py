"""`transfer`: a whole state dict to other ranks and layouts."""

import math
import random
from pathlib import Path

import pytest
import torch

import shardwise
from shardwise import DeviceMesh, DTensor, Partial, Replicate, Shard, ShardwiseError, trace, transfer
from shardwise.layout.placements import from_layout
from tests.oracle import place, same
from tests.random_layouts import lacked, local_of, random_layout, random_mesh, random_shape, random_terms, reduced
from tests.ranks import on_accelerator, on_ranks
from tests.scripts import run_spawning_script

R, S0, S1 = Replicate(), Shard(0), Shard(1)


def laid_out(terms, layout, rank, dtype):
    mesh = DeviceMesh("cpu", torch.tensor(layout.mesh.ranks).view(layout.mesh.shape))
    local = torch.from_numpy(local_of(terms, layout, rank)).to(dtype)
    return DTensor.from_local(local, mesh, from_layout(layout), shape=layout.shape)


def received(traced):
    return sum(collective.bytes_received for collective in traced.collectives)


@pytest.mark.parametrize(("reductions", "batch_bytes"), [((), 0), ((), 4096), ((), 2**24), (["sum"], 4096)])
@on_ranks(4, transport=("shm", "gloo"))
def test_random_state_dicts(mesh, reductions, batch_bytes):
    rng = random.Random(batch_bytes)
    grids, source, target, expected, lacking = [random_mesh(rng, 4) for _ in range(3)], {}, {}, {}, 0
    for name in map(str, range(80)):
        shape, dtype = random_shape(rng), rng.choice([torch.float64, torch.bfloat16, torch.int16])
        have, want = (
            random_layout(rng, rng.choice(grids), shape, reductions),
            random_layout(rng, rng.choice(grids), shape),
        )
        terms = random_terms(have, int(name))
        if mesh.rank in have.mesh:
            source[name] = laid_out(terms, have, mesh.rank, torch.float64)
        target[name] = laid_out(random_terms(want) + 100, want, mesh.rank, dtype)
        expected[name] = torch.from_numpy(local_of(reduced(terms, have), want, mesh.rank)).to(dtype)
        lacking += lacked(have, want, mesh.rank) * dtype.itemsize
    with trace() as traced:
        transfer(source, dict(reversed(target.items())), batch_bytes=batch_bytes)
    torch.testing.assert_close({name: tensor.to_local() for name, tensor in target.items()}, expected, rtol=0, atol=0)
    assert reductions or received(traced) == lacking


@on_ranks(4)
def test_small_tensors_share_bounded_messages(mesh):
    trainer, server = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])
    own, placement = (trainer, S0) if mesh.rank < 2 else (server, S1)
    state = {
        f"w{i}": shardwise.full((4, 4), float(i * (own is trainer)), device_mesh=own, placements=[placement])
        for i in range(128)
    }
    for batch_bytes, messages in ((2**20, 1), (2048, 4)):
        with trace() as traced:
            transfer(*((state, None) if own is trainer else (None, state)), batch_bytes=batch_bytes)
        assert [collective.kind for collective in traced.collectives] == ["all_to_all"] * messages
        assert received(traced) == (128 * 32 if own is server else 0)
    assert all(state[f"w{i}"].to_local().eq(i).all() for i in range(128))


@on_ranks(2, 2)
def test_roles_sliced_from_one_mesh_with_plain_buffers(mesh):
    trains, whole = mesh.get_local_rank("dp") == 0, torch.arange(15.0).view(5, 3)
    model = torch.nn.BatchNorm1d(3)
    model.weight = torch.nn.Parameter(shardwise.distribute_tensor(whole * trains, mesh["tp"], [S0 if trains else S1]))
    model.num_batches_tracked += 7 * trains
    transfer(*((model.state_dict(), None) if trains else (None, model.state_dict())))
    assert torch.equal(model.weight.full_tensor(), whole) and model.num_batches_tracked == 7


@on_ranks(4)
def test_some_ranks_send_to_differently_sharded_targets(mesh):
    whole, servers = torch.arange(12.0).view(4, 3), DeviceMesh("cpu", [1, 2])
    if mesh.rank == 0:
        transfer({"w": whole}, None, ranks=[2, 0, 1])
    elif mesh.rank < 3:
        target = shardwise.zeros(4, 3, device_mesh=servers, placements=[S1])
        transfer(None, {"w": target}, ranks=[0, 1, 2])
        assert torch.equal(target.full_tensor(), whole)
    target = shardwise.zeros(4, 3, device_mesh=servers, placements=[S0]) if mesh.rank < 3 else torch.zeros(3, 4).t()
    transfer({"w": whole} if mesh.rank == 0 else None, {"w": target})
    assert mesh.rank == 0 or torch.equal(target.full_tensor() if mesh.rank < 3 else target, whole)


@on_ranks(3)
def test_autograd_notices_the_write(mesh):
    weight = shardwise.ones(6, device_mesh=mesh, placements=[S0], requires_grad=True)
    loss = weight.square().sum()
    transfer({"w": torch.zeros(6)} if mesh.rank == 0 else None, {"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(3)
def test_every_rank_hears_of_a_misfit_and_nothing_is_written(mesh):
    def sharded(*shape):
        return shardwise.zeros(*shape, device_mesh=mesh, placements=[S0])

    first, ones, last = sharded(4), torch.ones(4), mesh.rank == 2
    for source, target, error, shown in [
        ({"b": ones}, {}, KeyError, r"source: 'b'"),
        ({}, {"b": sharded(4)}, KeyError, r"target: 'b'"),
        ({"b": ones}, {"b": sharded(5)}, ValueError, r"'b' has shape \(4,\).*\(5,\)"),
        ({"b": ones}, {} if last else {"b": sharded(4)}, RuntimeError, r"rank 2 did not pass"),
        ({"b": ones}, {"b": DTensor.from_local(ones, mesh, [Partial()], shape=(4,))}, RuntimeError, "Partial"),
        ({"b": {"step": 1} if last else ones}, {"b": sharded(4)}, TypeError, "rank 2 .*'b' is a dict"),
        ({"b": ones}, {"b": ones.to("meta" if last else "cpu")}, ValueError, "to_empty"),
        ({"b": torch.ones(4 + last)}, {"b": sharded(4)}, ValueError, r"'b' has shape \(5,\)"),
    ]:
        with pytest.raises(error, match=shown) as caught:
            transfer({"a": ones, **source}, {"a": first, **target})
        assert isinstance(caught.value, ShardwiseError) and not first.to_local().any()
    with pytest.raises(TypeError, match=r"Linear.*state_dict"):
        transfer(torch.nn.Linear(1, 1) if last else None, None)
    with pytest.raises(ValueError, match="batch_bytes"):
        transfer(None, None, batch_bytes=math.inf)


def test_the_example_updates_its_server_with_one_collective_a_round(tmp_path, capfd):
    run_spawning_script(Path(__file__).parents[3] / "examples" / "weight_transfer.py", folder=tmp_path)
    rounds = [line.split() for line in capfd.readouterr().out.splitlines()[2:]]
    assert [row[3] for row in rounds] == ["1"] * 3 and float(rounds[-1][2]) < float(rounds[0][2]) / 2


@on_ranks(2)
def test_two_tensors_may_trade_places(mesh):
    a, b = (shardwise.full((4,), value, device_mesh=mesh, placements=[S0]) for value in (1.0, 2.0))
    transfer({"a": a, "b": b}, {"a": b, "b": a})
    assert (a.tolist(), b.tolist()) == ([2.0] * 4, [1.0] * 4)


@on_ranks(2)
def test_targets_that_share_memory_need_values_that_agree(mesh):
    value = torch.arange(12.0).view(4, 3)
    value[0, 0] = torch.nan
    for view in (lambda x: x, lambda x: x.detach(), lambda x: x.t(), lambda x: x[3:], lambda x: x[:, 1]):
        for make in (lambda x: place(x, mesh, Shard(0)), torch.clone):
            tied, other = make(torch.zeros(4, 3)), make(torch.zeros(2))
            target = {"other": other, "a": tied, "b": view(tied)}
            with pytest.raises(shardwise.ShardwiseError, match="share memory"):
                shardwise.transfer({"other": torch.ones(2), "a": value, "b": view(value) + 1}, target)
            same([tied, other], [torch.zeros(4, 3), torch.zeros(2)])
            shardwise.transfer({"other": torch.ones(2), "a": value, "b": view(value).clone()}, target)
            same([tied, other], [value, torch.ones(2)])


@pytest.mark.parametrize("rows", [5, 2**17])
@on_ranks(3)
def test_plain_sources_that_differ_give_the_first_ranks_values(mesh, rows):
    first = torch.arange(rows * 3.0).view(3, rows).t()
    own = first.clone()
    own[-1] += mesh.rank
    target = {
        name: shardwise.empty(rows, 3, device_mesh=mesh, placements=[placement])
        for name, placement in {"sharded": S0, "replicated": R}.items()
    }
    transfer(dict.fromkeys([*target, "plain"], own), target | {"plain": (plain := torch.empty(rows, 3))})
    assert all(torch.equal(x.full_tensor(), first) for x in target.values()) and torch.equal(plain, own)
    with trace() as traced:
        transfer(dict.fromkeys(target, first), target)
    assert received(traced) == 0


@on_accelerator(2)
def test_plain_sources_on_an_accelerator_give_the_first_ranks_values(mesh):
    shapes = {"small": (5, 3), "large": (2**17, 3), "empty": (0, 3)}
    source = {name: torch.full(shape, 1.0 + mesh.rank, device=mesh.device) for name, shape in shapes.items()}
    target = {name: shardwise.empty(shape, device_mesh=mesh, placements=[S0]) for name, shape in shapes.items()}
    transfer(source, target)
    assert all(x.to_local().cpu().eq(1).all() for x in target.values())


@on_ranks(2)
def test_targets_of_two_plain_sources_do_not_pass_for_one_tensor(mesh):
    best, last = ({"w": shardwise.empty(4, 3, device_mesh=mesh, placements=[S0])} for _ in range(2))
    for value, target in enumerate((best, last)):
        transfer({"w": torch.full((4, 3), float(value))} if mesh.rank == 0 else None, target)
    assert best["w"].sum().item() == 0 and last["w"].sum().item() == 12
    if mesh.rank == 0:
        last["w"].copy_(best["w"])
    with pytest.raises(ShardwiseError, match="disagree"):
        last["w"].full_tensor()
