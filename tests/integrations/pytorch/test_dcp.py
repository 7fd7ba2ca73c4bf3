import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwise
from shardwise import DeviceMesh, DTensor, Partial, Replicate, Shard, ShardwiseError
from tests.checkpoint.states import fresh_run, sharded, train
from tests.oracle import layouts, place, same
from tests.ranks import on_ranks


@on_ranks(2, 2)
def test_distributed_checkpoint_saves_and_loads_any_of_our_layouts(mesh, tmp_path):
    wholes = [torch.randn(shape) for shape in [(5, 3), (1, 2), (), (0, 3)]]
    cases = [(x, a, b) for x in wholes for a in layouts(x, mesh, False) for b in layouts(x, mesh, False)]
    saved = {str(i): place(x, mesh, *a) for i, (x, a, _) in enumerate(cases)}
    state = {str(i): place(x * 0, mesh, *b) for i, (x, _, b) in enumerate(cases)}
    x, pair = torch.randn(4, 6), DeviceMesh("cpu", [1, 2])
    saved |= {"runs": place(x, mesh, Shard(0), Shard(1)).flatten(), "apart": place(x, pair, Shard(0))}
    state |= {"runs": place(x * 0, mesh, Shard(1), Replicate()).flatten(), "apart": place(x * 0, mesh["tp"], Shard(1))}
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    same(list(state.values()), [*(x for x, _, _ in cases), x.flatten(), x], rtol=0, atol=0)
    with pytest.raises(ShardwiseError, match=r"torch\.distributed\.checkpoint wrote"):
        shardwise.load(state, tmp_path)


@on_ranks(2, 2)
def test_distributed_checkpoint_saves_in_the_background(mesh, tmp_path):
    x = torch.randn(5, 3)
    dcp.async_save({"x": place(x, mesh, Shard(0), Shard(1))}, checkpoint_id=tmp_path).result()
    dcp.load(state := {"x": place(x * 0, mesh, Shard(1), Shard(0))}, checkpoint_id=tmp_path)
    same(state["x"], x)


@on_ranks(3)
def test_distributed_checkpoint_refuses_a_pending_sum(mesh, tmp_path):
    with pytest.raises(dcp.CheckpointException, match="no rank holds its values"):
        dcp.save({"x": place(torch.ones(2), mesh, Partial())}, checkpoint_id=tmp_path)


@on_ranks(3)
def test_a_run_of_pytorchs_fsdp_continues_in_ours_and_ours_loads_into_it(mesh, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def move(source, target, folder):
        dcp.save(dict(enumerate(get_state_dict(source["model"], source["optimizer"]))), checkpoint_id=folder)
        model, optimizer = get_state_dict(target["model"], target["optimizer"])
        dcp.load({0: model, 1: optimizer}, checkpoint_id=folder)
        set_state_dict(target["model"], target["optimizer"], model_state_dict=model, optim_state_dict=optimizer)

    def contents(run):
        tensors = [(p, run["optimizer"].state[p]["exp_avg"]) for p in run["model"].parameters()]
        return [tensor.full_tensor() for pair in tensors for tensor in pair]

    theirs = train(fresh_run(init_device_mesh("cpu", (3,)), shard=lambda m, mesh: fully_shard(m, mesh=mesh)), 2)
    ours = fresh_run(mesh, seed=1, shard=lambda model, mesh: shardwise.fully_shard(model, mesh=mesh))
    move(theirs, ours, tmp_path / "theirs")
    same(contents(ours), contents(theirs), rtol=0, atol=0)
    with pytest.raises(TypeError, match="wrapped tensor"):
        shardwise.save(theirs, tmp_path / "refused")
    move(train(ours, 1), theirs, tmp_path / "ours")
    same(contents(theirs), contents(ours), rtol=0, atol=0)


@on_ranks(2, 2)
def test_load_state_dict_takes_a_plain_one(mesh):
    want, model = nn.Linear(5, 3), sharded(nn.Linear(5, 3), mesh)
    model.load_state_dict(want.state_dict())
    assert model.weight.placements == (Shard(0), Shard(1))
    same(model.state_dict(), want.state_dict(), rtol=0, atol=0)


@on_ranks(2, 2)
def test_torch_save_loads_with_weights_only(mesh):
    x = torch.randn(5, 3)
    state = {
        "parameter": nn.Parameter(place(x, mesh["tp"], Shard(1))),
        "pending": place(x, mesh, Partial(), Shard(0)),
        "runs": place(x, mesh, Shard(1), Replicate()).flatten(),
    }
    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    same(loaded, state)
    assert isinstance(loaded["parameter"], nn.Parameter) and loaded["parameter"].requires_grad
    assert all(
        loaded[k].device_mesh is v.device_mesh and loaded[k].placements == v.placements for k, v in state.items()
    )
    files = [None] * 4
    dist.all_gather_object(files, file.getvalue())
    with pytest.raises(ShardwiseError, match="pickled on rank"):
        torch.load(io.BytesIO(files[mesh.rank ^ 1]), weights_only=True)


@on_ranks(2, 2)
def test_the_full_state_dict_is_plain_and_on_the_first_rank(mesh):
    want, x = train(fresh_run(None), 1), torch.randn(3)
    extras = {"pending": place(x, mesh["dp"], Partial()), "apart": place(x, DeviceMesh("cpu", [2, 3]), Shard(0))}
    run = train(fresh_run(mesh), 1)
    full = shardwise.full_state_dict(run | extras | {"tied": run["model"][0].bias})
    if mesh.rank:
        assert full == {}
        return
    assert full["tied"] is full["model"]["0.bias"] and not any(isinstance(w, DTensor) for w in full["model"].values())
    same(full["model"], dict(want["model"].state_dict()))
    same(full["optimizer"]["state"], want["optimizer"].state_dict()["state"])
    same([full["pending"], full["apart"]], [x, x])


@on_ranks(2)
def test_a_checkpoint_that_one_rank_saved_alone_does_not_fill_the_others(mesh, tmp_path):
    x = torch.randn(5, 3)
    saved, state = {"x": place(x, mesh, Shard(0))}, {"x": place(x * 0, mesh, Shard(0))}
    dcp.save(saved, checkpoint_id=tmp_path / str(mesh.rank), no_dist=True)
    dist.barrier()
    for target in (state, {"x": x * 0}):
        with pytest.raises(dcp.CheckpointException, match="only a part of 'x'"):
            dcp.load(target, checkpoint_id=tmp_path / "0")
    dcp.load(state, checkpoint_id=tmp_path / str(mesh.rank), no_dist=True)
    same(state["x"], x)
