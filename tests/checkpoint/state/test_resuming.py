import collections
import math
import pathlib
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardwise
from shardwise import DTensor, Shard
from tests.checkpoint.states import OPTIMIZERS, data_files, fresh_run, train
from tests.oracle import place, same
from tests.ranks import on_ranks


def weights(run):
    return dict(run["model"].named_parameters())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@on_ranks(2, 2)
def test_a_run_continues_bit_for_bit(mesh, tmp_path, optimizer):
    run = train(fresh_run(mesh, optimizer=optimizer), 2)
    shardwise.save(run, tmp_path)
    train(run, 5)
    resumed = fresh_run(mesh, seed=1, optimizer=optimizer)
    assert shardwise.load(resumed, tmp_path) == ([], [], [])
    assert resumed["step"] == 2
    same(weights(train(resumed, 5)), weights(run), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@on_ranks(3)
def test_a_fully_sharded_run_continues_bit_for_bit(mesh, tmp_path, device):
    def shard(model, mesh):
        for module in (model[0], model):
            shardwise.fully_shard(module, mesh=mesh)

    run = fresh_run(mesh, shard=shard)
    torch.manual_seed(mesh.rank)  # each rank draws its own batches
    shardwise.save(train(run, 2), tmp_path)
    train(run, 4)
    resumed = fresh_run(mesh, seed=1, shard=shard, device=device)
    if device == "cpu":
        resumed["model"](torch.ones(1, 5))  # which may leave parameters gathered
    shardwise.load(resumed, tmp_path)
    same(weights(train(resumed, 4)), weights(run), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["unsharded", "kept gathered", "wrapper"])
@on_ranks(3)
def test_a_load_reaches_the_shards_and_the_next_forward_of_fsdp(mesh, tmp_path, case):
    want, model, x = nn.Linear(5, 4), nn.Linear(5, 4), torch.randn(2, 5)
    shardwise.save(want, tmp_path)
    if case == "wrapper":
        model = shardwise.FullyShardedDataParallel(model, device_mesh=mesh)
    else:
        shardwise.fully_shard(model, mesh=mesh).set_reshard_after_backward(False)
    model(x).sum().backward()
    if case == "unsharded":
        model.unshard()
    with shardwise.trace() as trace:
        shardwise.load(model, tmp_path)
    assert not trace.collectives
    same(model(x), want(x))
    model.reshard()
    same(list(model.parameters()), list(want.parameters()), rtol=0, atol=0)


@on_ranks(2, 2)
def save_run(mesh, folder):
    shardwise.save(train(fresh_run(mesh), 2), folder)


def check_resumes(mesh, folder, device):
    want, run = train(fresh_run(None), 5), fresh_run(mesh, seed=1, device=device)
    parameter = run["model"][0].weight
    shardwise.load(run, folder)
    assert run["model"][0].weight is parameter
    if mesh is not None:
        assert run["optimizer"].state[parameter]["exp_avg"].placements == parameter.placements
    same(weights(train(run, 5)), weights(want))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_run_on_a_grid_continues_on_three_ranks_and_on_one(tmp_path, device):
    @on_ranks(3)
    def on_three(mesh, folder, device):
        check_resumes(mesh, folder, device)

    save_run(tmp_path)
    on_three(tmp_path, device)
    check_resumes(None, tmp_path, device)


@on_ranks(3)
def test_each_rank_gets_its_random_state_back(tmp_path):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, generator=state["own"]).item()

    torch.manual_seed(dist.get_rank()), random.seed(dist.get_rank()), np.random.seed(dist.get_rank())
    state = {"own": torch.Generator().manual_seed(dist.get_rank())}
    shardwise.save(state, tmp_path)
    first = draw()
    shardwise.load(state, tmp_path)
    assert draw() == first
    shardwise.load(state, tmp_path, random_state=False)
    assert [a == b for a, b in zip(draw(), first)] == [False, False, False, True]


def test_plain_values_keep_their_types(tmp_path):
    plain = {
        "numbers": [1, True, 1.0, 2**80, -0.0, math.inf, 1e-320, 2j, np.float32(0.1)],
        "text": ["naïve \ud800 \n", b"\0\xff", pathlib.Path("a/b"), None],
        "containers": [(1, (2,)), {1, 2}, {3: 4, (5,): 6}, collections.Counter([1]), collections.deque([1], 4), {}],
        "torch": [torch.bfloat16, torch.device("cpu")],
        "tag": {"tensor": "x"},
        "array": np.arange(6).reshape(2, 3).T,
        7: "a key that is a number",
    }
    shardwise.save(plain, tmp_path)
    state = dict.fromkeys(plain) | {"tag": (tag := {"stale": 1})}
    shardwise.load(state, tmp_path)
    assert repr(state) == repr(plain)
    assert state["tag"] is tag


def test_keys_that_join_to_the_same_name_stay_apart(tmp_path):
    def state(a, b, c):
        return {"a.b": torch.tensor(a), "a": {"b": torch.tensor(b)}, "__metadata__": torch.tensor(c)}

    shardwise.save(state(1, 2, 3), tmp_path)
    shardwise.load(loaded := state(0, 0, 0), tmp_path)
    same(loaded, state(1, 2, 3))


class Counted(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_modules_keep_ties_and_extra_state_and_lose_the_compile_prefix(tmp_path):
    def build():
        model = nn.Sequential(Counted(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
        model[2].weight = model[0].weight
        return model

    model, loaded = build(), build()
    model[0].count = 3
    model(torch.randn(4, 64))
    shardwise.save(torch.compile(model, backend="eager"), tmp_path)
    shardwise.load(loaded, tmp_path)
    same(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert data_files(tmp_path)[0].stat().st_size < 1.5 * model[0].weight.nbytes


def test_optimizer_state_follows_the_parameters_names_and_keeps_its_dtype(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.randn(2, 2)
    shardwise.save({"model": model, "optimizer": optimizer}, tmp_path)
    backwards = torch.optim.SGD([*model.parameters()][::-1], momentum=0.5)
    shardwise.load({"model": model, "optimizer": backwards}, tmp_path)
    same([backwards.state[p] for p in model.parameters()], [optimizer.state[p] for p in model.parameters()], 0, 0)
    assert backwards.param_groups[0]["momentum"] == 0.9


class Holder:
    def __init__(self, **held):
        self.held = held

    def state_dict(self):
        return dict(self.held)

    def load_state_dict(self, state):
        self.held = state


@on_ranks(3)
def test_an_object_gets_what_was_saved_though_its_own_state_dict_is_smaller(mesh, tmp_path):
    x = torch.randn(4)
    shardwise.save(Holder(average=place(x, mesh, Shard(0)), seen=[x, x + 1], count=2), tmp_path)
    holder = Holder(average=place(x * 0, mesh, Shard(0)), seen=[])
    shardwise.load(holder, tmp_path)
    same(holder.held, {"average": x, "seen": [x, x + 1], "count": 2})
    assert isinstance(holder.held["average"], DTensor)
    with pytest.raises(shardwise.ShardwiseError, match="'average' was saved in shards"):
        shardwise.load(Holder(), tmp_path)


def test_a_meta_buffer_that_no_checkpoint_holds_is_recomputed_or_refused(tmp_path):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.arange(3.0), persistent=False)

    class ResettingTable(Table):
        def reset_parameters(self):
            self.table.copy_(torch.arange(3.0))

    shardwise.save(Table(), tmp_path)
    with torch.device("meta"):
        without, resetting = Table(), ResettingTable()
    with pytest.raises(shardwise.ShardwiseError, match="'table' is a buffer on the meta device"):
        shardwise.load(without, tmp_path)
    shardwise.load(resetting, tmp_path)
    same(resetting.table, torch.arange(3.0))


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(3.0) + 0.125, persistent=False)

    def forward(self, x):
        return x + self.table


@pytest.mark.parametrize("setter", ["nobody", "reset_parameters", "copy", "data", "assignment", "compiled"])
def test_a_buffer_that_to_empty_left_is_set_or_raises_at_the_forward(tmp_path, setter):
    want, x = nn.Sequential(nn.Linear(3, 3), Shift()), torch.ones(3)
    shardwise.save(want, tmp_path)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 3), Shift())
    model.to_empty(device="cpu")
    values = want[1].table.add_(torch.rand(3))  # which freed memory does not hold
    if setter == "reset_parameters":
        model[1].__class__ = type("Resetting", (Shift,), {"reset_parameters": lambda own: own.table.copy_(values)})
    shardwise.load(model, tmp_path)
    if setter == "nobody":
        for module in (model, model[1]):
            with pytest.raises(shardwise.ShardwiseError, match=r"table' of \w+ holds garbage"):
                module(x)
    if setter == "assignment":
        model[1].table = values
    elif setter != "reset_parameters":
        (model[1].table.data if setter == "data" else model[1].table).copy_(values)
    same((torch.compile(model, backend="eager", fullgraph=True) if setter == "compiled" else model)(x), want(x))


@pytest.mark.parametrize("is_cast_first", [True, False])
def test_such_a_buffer_is_still_known_after_a_cast(tmp_path, is_cast_first):
    shardwise.save({}, tmp_path)
    with torch.device("meta"):
        model = nn.Sequential(Shift())
    model.to_empty(device="cpu")
    steps = [model.double, lambda: shardwise.load(model, tmp_path)]
    for step in steps if is_cast_first else reversed(steps):
        step()
    with pytest.raises(shardwise.ShardwiseError, match="holds garbage"):
        model(torch.ones(3))
    model[0].table.zero_()
    same(model.float()(torch.ones(3)), torch.ones(3))


@on_ranks(2, names=("dp",))
def test_such_a_buffer_is_still_known_after_it_took_the_first_ranks_garbage(mesh, tmp_path):
    want, x = nn.Sequential(nn.Linear(3, 3), Shift()), torch.ones(2, 3)
    shardwise.save(want, tmp_path)
    model = nn.Sequential(nn.Linear(3, 3), Shift())
    model[1].__class__ = type("Resetting", (Shift,), {"reset_parameters": lambda own: own.table.copy_(want[1].table)})
    with mock.patch.object(torch, "empty_like", lambda like, device: torch.full_like(like, mesh.rank)):
        model.to_empty(device="cpu")
    shardwise.load(shardwise.parallelize(model, mesh), tmp_path)
    same(model(x), want(x))


def test_a_run_may_resume_without_its_checkpoint_wrappers(tmp_path):
    def wrap(model, mesh):
        model[0] = checkpoint_wrapper(model[0])

    run = train(fresh_run(None, shard=wrap), 2)
    shardwise.save(run, tmp_path)
    train(run, 4)
    for resumed in (fresh_run(None, seed=1), fresh_run(None, seed=1, shard=wrap)):
        shardwise.load(resumed, tmp_path)
        same(list(weights(train(resumed, 4)).values()), list(weights(run).values()), rtol=0, atol=0)


@on_ranks(2)
def test_rounded_copies_are_never_saved_in_place_of_the_weights(mesh, tmp_path):
    model, loaded = nn.Linear(5, 3), nn.Linear(5, 3)
    weight = model.weight.detach().clone()
    shardwise.fully_shard(model, mesh=mesh, mp_policy=shardwise.MixedPrecisionPolicy(torch.bfloat16))
    model.unshard()
    shardwise.save(model, tmp_path)
    shardwise.load(loaded, tmp_path)
    same(loaded.weight, weight, rtol=0, atol=0)


def test_empty_numpy_strings_come_back(tmp_path):
    state = {"text": np.str_(""), "bytes": np.bytes_(b"")}
    shardwise.save(state, tmp_path)
    loaded = dict.fromkeys(state)
    shardwise.load(loaded, tmp_path)
    assert loaded == state


def test_schedulers_in_sequence_resume_with_a_tensor_for_a_rate(tmp_path):
    def fresh():
        optimizer, kinds = torch.optim.SGD([torch.ones(1)], lr=torch.tensor(0.1)), torch.optim.lr_scheduler
        phases = [kinds.LinearLR(optimizer, 0.1, 1, 3), kinds.CosineAnnealingLR(optimizer, 10)]
        return {"optimizer": optimizer, "scheduler": kinds.SequentialLR(optimizer, phases, [3])}

    def next_rate(state):
        state["optimizer"].step()
        state["scheduler"].step()
        return state["optimizer"].param_groups[0]["lr"].item()

    unbroken, resumed = fresh(), fresh()
    for _ in range(5):
        next_rate(unbroken)
    shardwise.save(unbroken, tmp_path / "checkpoint")
    shardwise.load(resumed, tmp_path / "checkpoint")
    assert [next_rate(resumed) for _ in range(3)] == [next_rate(unbroken) for _ in range(3)]
