import math
import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwise
from shardwise import DeviceMesh, DTensor, Partial, Replicate, Shard
from shardwise.checkpoint import assignment
from shardwise.checkpoint.format import reading, tensor_file
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.tensor.api import placing
from tests import simulator
from tests.checkpoint.states import data_files, fresh_run, train
from tests.oracle import layouts, place, same
from tests.ranks import on_ranks


def exact(got, want):
    same(got, want, rtol=0, atol=0)


def scattered(tensor, mesh, rng):
    """A layout in which each mesh axis deals out the indices of some dim at random, or replicates."""
    dims = [rng.randrange(tensor.ndim + 1) for _ in range(mesh.ndim)]
    layout = Layout.replicated(mesh.grid, tensor.shape)
    for dim, size in enumerate(tensor.shape):
        if axes := tuple(axis for axis in range(mesh.ndim) if dims[axis] == dim):
            owners = [rng.randrange(mesh.grid.size(axes)) for _ in range(size)]
            shards = [[(i, i + 1) for i in range(size) if owners[i] == owner] for owner in range(mesh.grid.size(axes))]
            layout = layout.with_sharding(
                dim, (shardings.Factor(size, axes, tuple(map(shardings.runs.coalesce, shards))),)
            )
    return placing.place(tensor, mesh, layout, None)


@on_ranks(2, 2)
def test_every_placement_to_every_other(mesh, tmp_path):
    wholes = [torch.randn(shape).round() for shape in [(5, 3), (1, 7), (), (0, 3)]]
    cases = [(x, a, b) for x in wholes for a in layouts(x, mesh) for b in layouts(x, mesh)]
    shardwise.save({str(i): place(x, mesh, *a) for i, (x, a, _) in enumerate(cases)}, tmp_path)
    state = {str(i): place(x + 1, mesh, *b) for i, (x, _, b) in enumerate(cases)}
    shardwise.load(state, tmp_path)
    for tensor, (x, _, b) in zip(state.values(), cases):
        assert tensor.placements == b
        exact(tensor, x)


@pytest.mark.parametrize("slab", [8, 40, 1 << 20])
@on_ranks(2, 2)
def test_scattered_shards_in_slabs_and_blocks_of_any_size(mesh, tmp_path, slab):
    rng, axis_mesh = random.Random(slab), DeviceMesh("cpu", [3, 0, 2])
    wholes = [torch.randn([rng.randrange(1, 7) for _ in range(rng.randrange(1, 4))]) for _ in range(30)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "SLAB_BYTES", slab)
        patch.setattr(tensor_file, "BLOCK", 28)
        patch.setattr(assignment, "SPLIT_BYTES", 16)
        reading._route.cache_clear()
        meshes = [mesh, axis_mesh, mesh["tp"]]
        shardwise.save({"x": [scattered(x, rng.choice(meshes), rng) for x in wholes]}, tmp_path)
        state = {"x": [scattered(x * 0, rng.choice(meshes), rng) for x in wholes]}
        plain = {"x": [torch.zeros(x.shape[::-1]).permute(*reversed(range(x.ndim))) for x in wholes]}
        shardwise.load(state, tmp_path)
        shardwise.load(plain, tmp_path)
        reading._route.cache_clear()
    exact(plain["x"], wholes)
    for tensor, x in zip(state["x"], wholes):
        if tensor.device_mesh.get_coordinate() is not None:
            exact(tensor, x)


@on_ranks(2, 2)
def test_ragged_and_flattened_tensors(mesh, tmp_path):
    x, axis_mesh = torch.randn(6, 4), mesh.flatten()
    ragged = DTensor.from_local(x.split([0, 4, 0, 2])[mesh.rank].clone(), axis_mesh, [Shard(0)])
    shardwise.save({"ragged": ragged, "flat": place(x, mesh, Shard(0), Shard(1)).flatten()}, tmp_path)
    state = {"ragged": place(x * 0, axis_mesh, Shard(1)), "flat": place(x * 0, mesh, Shard(1), Shard(0)).flatten()}
    shardwise.load(state, tmp_path)
    exact(state, {"ragged": x, "flat": x.flatten()})


@pytest.mark.parametrize("op", ["sum", "avg", "max", "product"])
@on_ranks(3)
def test_a_partial_target_reduces_to_the_saved_value(mesh, tmp_path, op):
    x = torch.tensor([3.0, -6.0])
    shardwise.save({"x": x}, tmp_path)
    state = {"x": DTensor.from_local(torch.full((2,), 5.0), mesh, [Partial(op)])}
    state["x"] + 1  # leaves a memo of the reduction
    shardwise.load(state, tmp_path)
    same(state["x"] + 1, x + 1)


@on_ranks(2, 2)
def test_replicas_are_written_once_and_spread(mesh, tmp_path):
    large = torch.randn(2100, 1024)
    small = {f"s{i}": place(torch.randn(64, 64), mesh, Replicate(), Shard(0)) for i in range(16)}
    shardwise.save({"large": large, **small}, tmp_path)
    sizes = [sum(shard.nbytes for shard in load_file(file).values()) for file in data_files(tmp_path)]
    assert sizes == [(large.nbytes + 16 * 64 * 64 * 4) // 4] * 4


@on_ranks(3)
def test_a_rank_reads_its_share_and_sends_no_tensor(mesh, tmp_path):
    x = torch.randn(3072, 1024)
    state, counted = {"x": place(x * 0, mesh, Shard(0))}, []
    shardwise.save({"x": place(x, DeviceMesh("cpu", [0, 1]), Shard(0))}, tmp_path)
    with pytest.MonkeyPatch.context() as patch, shardwise.trace() as trace:
        fill = tensor_file.TensorFile._fill
        patch.setattr(tensor_file.TensorFile, "_fill", lambda *args: counted.append(len(args[-1])) or fill(*args))
        shardwise.load(state, tmp_path)
    assert not trace.collectives
    assert sum(counted) == 2 * x.nbytes // 3  # once to check, once to fill
    exact(state["x"], x)


@on_ranks(3)
def test_values_that_differ_by_rank_return_to_their_ranks(mesh, tmp_path):
    def state(shift):
        own = mesh.rank + shift
        return {
            "position": own,
            "statistics": torch.full((mesh.rank + 1,), own),
            f"stage{mesh.rank}": torch.ones(1) * own,
        }

    shardwise.save(state(1), tmp_path)
    loaded = state(10)
    shardwise.load(loaded, tmp_path)
    exact(loaded, state(1))


def test_values_that_differ_by_rank_are_refused_in_another_job(tmp_path):
    @on_ranks(3)
    def save(tmp_path):
        shardwise.save({"position": dist.get_rank() + 1, "mean": torch.ones(2) * (dist.get_rank() + 1)}, tmp_path)

    save(tmp_path)
    state = {"position": 0, "mean": torch.zeros(2)}
    with pytest.raises(shardwise.ShardwiseError, match=r"differed among the 3 ranks.*'position', 'mean'.*strict=False"):
        shardwise.load(state, tmp_path)
    exact(state, {"position": 0, "mean": torch.zeros(2)})
    with pytest.warns(UserWarning, match="differed among the 3 ranks.*'position', 'mean'"):
        shardwise.load(state, tmp_path, strict=False)
    exact(state, {"position": 1, "mean": torch.ones(2)})


def test_statistics_of_own_batches_are_the_first_ranks_in_another_job(tmp_path):
    @on_ranks(3)
    def save(tmp_path):
        norm = torch.nn.BatchNorm1d(2, momentum=1.0)
        norm(torch.full((2, 2), dist.get_rank() + 1.0))
        shardwise.save({"norm": norm}, tmp_path)

    save(tmp_path)
    with pytest.warns(UserWarning, match="'norm.running_mean'"):
        shardwise.load({"norm": (norm := torch.nn.BatchNorm1d(2))}, tmp_path)
    exact(norm.running_mean, torch.ones(2))


def test_so_are_those_in_any_other_buffer(tmp_path):
    def make(value):
        model = torch.nn.Module()
        model.register_buffer("average", torch.full((2,), value))
        return model

    @on_ranks(2)
    def save(tmp_path):
        shardwise.save({"model": make(dist.get_rank() + 1.0)}, tmp_path)

    save(tmp_path)
    with pytest.warns(UserWarning, match=r"first rank's: 'model\.average'"):
        shardwise.load({"model": (model := make(0.0))}, tmp_path)
    exact(model.average, torch.ones(2))


def test_weights_that_differ_by_rank_are_not_taken_for_one_model(tmp_path):
    @on_ranks(2, 2)
    def save(mesh, tmp_path):
        own = shardwise.full((4,), float(mesh.rank // 2), device_mesh=mesh["tp"], placements=[Shard(0)])
        shardwise.save({"weight": own}, tmp_path)
        for placement in (Shard(0), Replicate()):
            wide = shardwise.ones(4, device_mesh=mesh, placements=[placement] * 2)
            with pytest.raises(shardwise.ShardwiseError, match="saved different values as 'weight'"):
                shardwise.load({"weight": wide}, tmp_path)
            exact(wide, torch.ones(4))

    save(tmp_path)
    state = {"weight": torch.nn.Parameter(torch.ones(4))}
    with pytest.raises(shardwise.ShardwiseError, match="parameter 'weight' differed among the 4 ranks"):
        shardwise.load(state, tmp_path)
    with pytest.warns(UserWarning, match="first rank's"):
        shardwise.load(state, tmp_path, strict=False)
    assert not state["weight"].any()


@on_ranks(3)
def test_ranks_that_disagree_all_raise(mesh, tmp_path):
    x = shardwise.zeros(6, device_mesh=mesh, placements=[Shard(0)])
    with pytest.raises(shardwise.ShardwiseError, match="shards of 'x' and left it out"):
        shardwise.save({"x": x} if mesh.rank else {}, tmp_path)
    with pytest.raises(shardwise.ShardwiseError, match="disagree about 'x'"):
        shardwise.save({"x": x if mesh.rank else x.double()}, tmp_path)
    with pytest.raises(shardwise.ShardwiseError, match="same path"):
        shardwise.save({"x": x}, tmp_path / str(mesh.rank))
    with pytest.raises(shardwise.ShardwiseError, match=r"same options.*background=True.* on rank 2"):
        shardwise.save({"x": x}, tmp_path, background=mesh.rank == 2)
    with pytest.raises(TypeError, match="Cannot save 'x', of type object"):
        shardwise.save({"x": object() if mesh.rank == 1 else 0}, tmp_path)
    assert not list(tmp_path.iterdir())


@on_ranks(3)
def test_a_load_is_strict_on_all_ranks_if_it_is_on_one(mesh, tmp_path):
    shardwise.save({"step": 1, "epoch": 2}, tmp_path)
    with pytest.raises(shardwise.ShardwiseError, match="Only in the checkpoint: 'epoch'"):
        shardwise.load({"step": 0}, tmp_path, strict=mesh.rank == 1)
    shardwise.load(state := {"step": 0, "epoch": 0}, tmp_path, strict=mesh.rank == 1)
    assert state == {"step": 1, "epoch": 2}


def round_trip_on_the_simulator(folder):
    simulator.install()
    mesh, x = DeviceMesh(simulator.NAME, [0, 1]), torch.arange(15.0).view(5, 3)
    state = {"x": place(x, mesh, Shard(0)), "plain": x.to(mesh.device)}
    shardwise.save(state | {"meta": state["x"] + 0}, folder, background=True).result()
    state = {"x": place(x * 0, mesh, Shard(1)), "plain": x.to("meta"), "meta": place(x.to("meta"), mesh, Shard(1))}
    shardwise.load(state, folder)
    assert {tensor.device.type for tensor in state.values()} == {simulator.NAME}
    exact([state["x"].full_tensor().cpu(), state["meta"].full_tensor().cpu(), state["plain"].cpu()], [x] * 3)


def test_tensors_on_another_device(tmp_path):
    shardwise.spawn(round_trip_on_the_simulator, 2, tmp_path)


def test_every_dtype_keeps_its_bits(tmp_path):
    dtypes = [*tensor_file.CODE_OF, torch.complex128, torch.float8_e4m3fnuz]
    bits = {dtype: torch.randint(2 if dtype is torch.bool else 256, (3, 16), dtype=torch.uint8) for dtype in dtypes}
    shardwise.save({str(dtype): x.view(dtype) for dtype, x in bits.items()}, tmp_path)
    state = {str(dtype): torch.zeros_like(x).view(dtype) for dtype, x in bits.items()}
    shardwise.load(state, tmp_path)
    exact([x.view(torch.uint8) for x in state.values()], list(bits.values()))
    assert len(load_file(*data_files(tmp_path))) == len(dtypes)


def test_lazy_views_are_saved_by_value(tmp_path):
    z = torch.randn(4, dtype=torch.complex64)
    views = {"conj": z.conj(), "neg": z.conj().imag, "wide": torch.tensor(math.pi).expand(3, 2)}
    shardwise.save(views, tmp_path)
    state = {"conj": torch.zeros_like(z).conj(), "neg": torch.zeros(4), "wide": torch.zeros(3, 2)}
    shardwise.load(state, tmp_path)
    exact(state, views)


@pytest.mark.parametrize("sliced", [True, False])
@on_ranks(2, 2)
def test_sub_meshes_with_other_values_under_one_key_each_get_their_own_back(mesh, tmp_path, sliced):
    stage = mesh.rank // 2
    own = mesh["tp"] if sliced else [DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])][stage]
    x = torch.randn(5, 3)
    last_row = torch.cat([x[:4], x[4:] + stage])  # the stages' first shards are equal
    wholes = {"all": x + stage, "last row": last_row, "equal": x}
    shardwise.save({key: place(whole, own, Shard(0)) for key, whole in wholes.items()}, tmp_path)
    state = {key: place(x * 0, own, Shard(1)) for key in wholes}
    shardwise.load(state, tmp_path)
    exact(state, wholes)
    assert sum(shard.nbytes for file in data_files(tmp_path) for shard in load_file(file).values()) == 5 * x.nbytes


def load_offloaded(folder):
    simulator.install()
    mesh, saved = DeviceMesh(simulator.NAME, [0]), train(fresh_run(None), 1)
    shardwise.save(saved, folder)
    policy = shardwise.CPUOffloadPolicy(pin_memory=False)
    run = fresh_run(mesh, device="meta", shard=lambda m, on: shardwise.fully_shard(m, mesh=on, offload_policy=policy))
    shardwise.load(run, folder)
    for parameter, want in zip(run["model"].parameters(), saved["model"].parameters(), strict=True):
        moment = run["optimizer"].state[parameter]["exp_avg"]
        assert parameter.to_local().is_cpu and moment.to_local().is_cpu
        exact([parameter.to_local(), moment.to_local()], [want, saved["optimizer"].state[want]["exp_avg"]])


def test_offloaded_meta_parameters_get_their_memory_on_the_host(tmp_path):
    shardwise.spawn(load_offloaded, 1, tmp_path)


@on_ranks(2)
def test_the_ranks_dicts_may_differ_in_order(mesh, tmp_path):
    want = {"loss": torch.randn(2), "accuracy": torch.randn(2)}
    state = {name: place(want[name], mesh, Partial()) for name in sorted(want, reverse=bool(mesh.rank))}
    same(shardwise.full_state_dict(state), {} if mesh.rank else want)
    shardwise.save(state, tmp_path)
    loaded = {name: torch.zeros(2) for name in want}
    shardwise.load(loaded, tmp_path)
    same(loaded, want)
    with pytest.raises(ValueError, match="rank 0 did not"):
        shardwise.full_state_dict({f"stage {mesh.rank}": state["loss"]})


@on_ranks(2)
def test_views_that_would_overwrite_each_other_are_refused(mesh, tmp_path):
    x, rows = place(torch.ones(3, 4), mesh, Shard(1)), {"a": torch.zeros(6), "b": torch.zeros(6)}
    views = {"a": x.view(2, 6)[0], "b": x.view(2, 6)[1]}
    shardwise.save(rows, tmp_path)
    for write in (lambda: shardwise.load(views, tmp_path), lambda: shardwise.transfer(rows, views)):
        with pytest.raises(RuntimeError, match="another view"):
            write()
    same(x, torch.ones(3, 4))
