"""PyTorch's ways to get, set and stage a state, on our models. The same call on a plain model is the oracle."""

import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.utils._pytree import tree_leaves

import shardwise
from shardwise import DeviceMesh, DTensor, Replicate, Shard, ShardwiseError
from tests.checkpoint.states import OPTIMIZERS
from tests.oracle import place, same
from tests.ranks import on_ranks


class Net(nn.Module):
    """A tie, a fused projection, a scalar, a frozen weight, a buffer, and sizes that do not divide."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)
        self.up, self.down = nn.Linear(5, 6), nn.Linear(3, 5)
        self.head.weight, self.scale = self.table.weight, nn.Parameter(torch.rand(()))
        self.down.bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(5))

    def forward(self, input_ids):
        gate, value = self.up(self.table(input_ids) + self.shift).chunk(2, -1)
        return self.head(self.down(gate.tanh() * value) * self.scale)


def fsdp_over_tp(model, mesh):
    plan = {"up": shardwise.ColwiseParallel(), "down": shardwise.RowwiseParallel()}
    shardwise.fully_shard(shardwise.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])


def spread(**sizes):
    def shard(model, _):
        mesh = shardwise.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        shardwise.parallelize(model, mesh, example_inputs=(torch.zeros(4, 3, dtype=torch.long),))

    return shard


WAYS = {
    "fsdp": lambda model, mesh: shardwise.fully_shard(model, mesh=mesh.flatten()),
    "fsdp_over_tp": fsdp_over_tp,
    "dp": spread(dp=4),
    "tp": spread(tp=4),
    "dp_tp": spread(dp=2, tp=2),
}
every_way = pytest.mark.parametrize("way", WAYS)


def run_of(mesh=None, way=None, seed=0, device="cpu", optimizer="adamw"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = Net().double()
    if way:
        WAYS[way](model, mesh)
    return model, OPTIMIZERS[optimizer](model.parameters())


def step(model, optimizer):
    model(torch.arange(12).view(4, 3) % 7).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def layouts_of(model):
    return [(id(p), getattr(p, "placements", None)) for _, p in model.named_parameters(remove_duplicate=False)]


def check_goes_on_as(run, want):
    model, optimizer = run
    for parameter, state in optimizer.state.items():
        for value in tensors(state):
            if value.ndim and value.shape == parameter.shape and isinstance(parameter, DTensor):
                assert value.placements == parameter.placements
                assert value.to_local().untyped_storage().nbytes() == value.to_local().nbytes
    same(step(model, optimizer)[0].state_dict(), step(*copy.deepcopy(want))[0].state_dict())


@every_way
@on_ranks(2, 2)
def test_getting_with_every_option(mesh, way):
    run, want = step(*run_of(mesh, way)), step(*run_of())
    for full, offload, frozen, flat in itertools.product([False, True], repeat=4):
        options = dsd.StateDictOptions(full, offload, frozen, flatten_optimizer_state_dict=flat)
        got, expected = dsd.get_state_dict(*run, options=options), dsd.get_state_dict(*want, options=options)
        assert [part.keys() for part in got] == [part.keys() for part in expected]
        same(tensors(got), tensors(expected))
        assert any(isinstance(x, DTensor) for x in tensors(got)) != full
        assert bool(got[0]) == (mesh.rank == 0 or not (full and offload))
    options = dsd.StateDictOptions(full_state_dict=True, keep_submodule_prefixes=False)
    with pytest.warns(FutureWarning):
        same(dsd.get_model_state_dict(run[0], submodules={run[0].up}, options=options), dict(want[0].up.state_dict()))


@every_way
@on_ranks(2, 2)
def test_setting_a_full_state(mesh, way):
    want = step(*run_of())
    for device, broadcast, offload in itertools.product(["cpu", "meta"], [False, True], [False, True]):
        model, optimizer = run_of(mesh, way, seed=1, device=device)
        before = layouts_of(model)
        options = dsd.StateDictOptions(True, flatten_optimizer_state_dict=offload)
        state = copy.deepcopy(dsd.get_state_dict(*want, options=options))
        weights, moments = ({}, {}) if broadcast and mesh.rank else state
        options.cpu_offload, options.broadcast_from_rank0 = offload and device == "cpu", broadcast
        dsd.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)
        assert layouts_of(model) == before
        check_goes_on_as((model, optimizer), want)


@every_way
@on_ranks(2, 2)
def test_setting_a_sharded_state(mesh, way):
    for flat, offload in [(False, True), (True, False)]:
        options = dsd.StateDictOptions(cpu_offload=offload, flatten_optimizer_state_dict=flat)
        weights, moments = dsd.get_state_dict(*step(*run_of(mesh, way)), options=options)
        run = run_of(mesh, way, seed=1)
        dsd.set_state_dict(*run, model_state_dict=weights, optim_state_dict=moments, options=options)
        check_goes_on_as(run, step(*run_of()))


@on_ranks(2, 2)
def test_a_full_state_is_the_first_ranks_and_may_be_partial(mesh):
    want = run_of()[0]
    for broadcast in (False, True):
        model = run_of(mesh, "fsdp", seed=1)[0]
        expected = {**run_of(seed=1)[0].state_dict(), "up.weight": want.up.weight}
        options = dsd.StateDictOptions(full_state_dict=True, strict=False, broadcast_from_rank0=broadcast)
        dsd.set_model_state_dict(model, {"up.weight": want.up.weight.detach() + mesh.rank}, options=options)
        same(dict(model.state_dict()), expected)
        with pytest.raises(RuntimeError, match=r"size mismatch for up\.weight"):
            dsd.set_model_state_dict(model, {"up.weight": torch.ones(7, 5)}, options=options)


@on_ranks(2, 2)
def test_a_rank_outside_the_mesh_gets_no_empty_tensor_as_the_full_one(mesh):
    model = shardwise.distribute_module(nn.Linear(2, 2), DeviceMesh("cpu", [2, 3]))
    if mesh.rank < 2:
        with pytest.raises(ShardwiseError, match=r"shardwise\.full_state_dict"):
            dsd.get_model_state_dict(model, options=dsd.StateDictOptions(full_state_dict=True))


@pytest.mark.parametrize("way", ["fsdp", "dp_tp"])
@on_ranks(2, 2)
def test_an_optimizer_lays_out_a_whole_state(mesh, way):
    for kind in OPTIMIZERS:
        want, run = step(*run_of(optimizer=kind)), run_of(mesh, way, seed=1, optimizer=kind)
        for ours, theirs in zip(run, want):
            ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
        check_goes_on_as(run, want)


@every_way
@on_ranks(2, 2)
def test_assigning_keeps_ties_layouts_and_the_optimizer(mesh, way):
    for device, source in itertools.product(["cpu", "meta"], [None, way, "fsdp"]):
        model, optimizer = run_of(mesh, way, seed=1, device=device)
        before = layouts_of(model)
        model.load_state_dict(run_of(mesh, source)[0].state_dict(), assign=True)
        assert layouts_of(model) == before
        check_goes_on_as((model, optimizer), run_of())


@pytest.mark.parametrize("way", ["fsdp", "fsdp_over_tp", "dp_tp"])
@on_ranks(2, 2)
def test_assigning_to_an_unsharded_model(mesh, way):
    for source in (None, way):
        model, optimizer = run_of(mesh, way, seed=1)
        before = layouts_of(model)
        model.unshard()
        model.load_state_dict(run_of(mesh, source)[0].state_dict(), assign=True)
        model.reshard()
        assert layouts_of(model) == before
        check_goes_on_as((model, optimizer), run_of())


@on_ranks(2, names=("dp",))
def test_assigning_two_values_to_a_tied_weight_raises(mesh):
    untied = nn.Sequential(nn.Linear(4, 3), nn.Linear(4, 3))
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(4, 3))
    model[1].weight = model[0].weight
    before = copy.deepcopy(model.state_dict())
    shardwise.fully_shard(model, mesh=mesh)
    with pytest.raises(ShardwiseError, match=r"'0\.weight' and '1\.weight' are one"):
        model.load_state_dict(untied.state_dict(), assign=True)
    same(model.state_dict(), before)


def to_stage(mesh, x):
    state = {"sharded": place(x, mesh, Shard(0), Shard(1)), "scalar": place(x[0, 0], mesh, Replicate(), Replicate())}
    state |= {"runs": place(x, mesh, Shard(1), Replicate()).flatten(), "empty": place(x[:1], mesh["tp"], Shard(0))}
    return state | {"view": state["sharded"][1:], "parameter": nn.Parameter(place(x, mesh, Shard(1), Shard(1)))}


def save_in_the_background(mesh, folder, **options):
    x = torch.randn(5, 3)
    state, loaded = to_stage(mesh, x), to_stage(mesh, x * 0)
    for tensor in state.values():
        tensor.is_contiguous()  # which caches a meta tensor in the spec
    with shardwise.trace() as trace:
        done = dcp.async_save(state, checkpoint_id=folder, **options)
    assert not trace.collectives
    for tensor in state.values():
        tensor.detach().zero_()
    done.result()
    dcp.load(loaded, checkpoint_id=folder)
    same(loaded, to_stage(mesh, x), rtol=0, atol=0)


@on_ranks(2, 2)
def test_every_stager_takes_a_snapshot_of_the_shards(mesh, tmp_path):
    shared, other = (DefaultStager(StagingOptions(False, True, False, False)) for _ in range(2))
    again = shared if torch.__version__ >= (2, 13) else other  # older ones close a stager after any save
    for index, stager in enumerate([None, BlockingAsyncStager(), shared, again]):
        save_in_the_background(mesh, tmp_path / str(index), async_stager=stager)


def save_from_another_process(folder):
    mesh = shardwise.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    save_in_the_background(mesh, folder, async_checkpointer_type=AsyncCheckpointerType.PROCESS)


@pytest.mark.slow
def test_saving_from_another_process(tmp_path):
    shardwise.spawn(save_from_another_process, 2, tmp_path)


@on_ranks(2, 2)
def test_the_hugging_face_writer_refuses_what_it_would_drop(mesh, tmp_path):
    runs = place(torch.randn(4, 6), mesh, Shard(1), Replicate()).flatten()
    with pytest.raises(dcp.CheckpointException, match="holds several of"):
        dcp.save({"x": runs}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
