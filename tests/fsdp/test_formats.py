"""Parameters of a subclass keep their class, attributes and storage format."""

import copy
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import shardwise
from shardwise import ColwiseParallel, DTensor, RowwiseParallel, Shard, ShardwiseError, fully_shard
from tests.fsdp.common import Net, backward, energy, gradients, shard_layers
from tests.fsdp.formats import KINDS, Codes, Gained, HookedCodes, Layer, Master, Wrapper, convert, model_of
from tests.models.ep.test_experts import WIDTH, Stack
from tests.oracle import same, whole
from tests.ranks import on_accelerator, on_ranks

each_kind = pytest.mark.parametrize("kind", KINDS)
PAIR = {"1": ColwiseParallel(), "3": RowwiseParallel()}


def train(model, reference, step):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for _ in range(2):
        step()
        same(gradients(model), gradients(reference))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    x = torch.randn(4, 5)
    with torch.no_grad():
        same(model(x), reference(x))


def train_on_one_batch(model, reference):
    def step():
        x = torch.randn(4, 5)
        for each in (model, reference):
            energy(each, x).backward()

    train(model, reference, step)


@each_kind
@on_ranks(3)
def test_fully_shard(mesh, kind):
    for options in ({}, {"reshard_after_forward": False}, {"shard_placement_fn": lambda p: Shard(p.ndim - 1)}):
        model, reference = shard_layers(model_of(kind), mesh, **options), model_of(kind)
        train(model, reference, lambda: backward(model, reference, mesh))  # noqa: B023
        assert model[1].weight.note == "kept"


@each_kind
@on_ranks(2)
def test_styles(mesh, kind):
    model = shardwise.parallelize_module(model_of(kind), mesh, PAIR)
    train_on_one_batch(model, model_of(kind))
    assert getattr(model[3].weight, "codes", model[3].weight).placements == (Shard(1),)


@each_kind
@on_ranks(2, 2)
def test_parallelize(mesh, kind):
    for on, options in ((mesh["dp"], {}), (mesh, {"overrides": PAIR, "activation_checkpointing": True})):
        train_on_one_batch(shardwise.parallelize(model_of(kind), on, **options), model_of(kind))


@each_kind
@on_ranks(2, 2)
def test_fully_shard_over_styles(mesh, kind):
    model, reference = shardwise.parallelize_module(model_of(kind), mesh["tp"], PAIR), model_of(kind)
    shard_layers(model, mesh["dp"])
    train(model, reference, lambda: backward(model, reference, mesh["dp"]))


@each_kind
@on_ranks(2)
def test_a_layer_that_is_called_outside_its_unit(mesh, kind):
    model, reference = fully_shard(model_of(kind), mesh=mesh), model_of(kind)
    backward(model, reference, mesh, lambda each, x: each[1](each[0](x)).square().mean())
    same(gradients(model), gradients(reference))


@pytest.mark.parametrize("kind", ["Codes", "Master", "Gained", "Doubling"])
@on_ranks(2, names=("dp",))
def test_gradients_through_other_operators_on_either_side(mesh, kind):
    def forward(net, x):
        x, weight = net.first(x), net.second.weight
        return (weight @ x.T).T + x @ weight.t() + (weight * x[0]).sum(1) + torch.mul(x[0], weight.detach()).sum(1)

    model, reference = (Net(forward, first=each[0], second=each[1]) for each in (model_of(kind), model_of(kind)))
    train_on_one_batch(shardwise.parallelize(model, mesh), reference)


@on_ranks(2)
def test_codes_rest_and_travel_as_bytes(mesh):
    model = model_of("Codes", hidden=64)
    weight = model[1].weight
    fully_shard(model[1], mesh=mesh, ignored_params=[model[1].bias])
    assert model[1].weight is weight and type(weight) is Codes
    assert weight.codes.to_local().dtype is torch.int8 and weight.codes.to_local().shape == (32, 5)
    with shardwise.trace() as trace:
        model[1](torch.randn(3, 5))
    assert [each.bytes_received for each in trace.collectives] == [32 * 5 + 32 * 4]


@on_ranks(2)
def test_the_hooks_choose_what_travels_and_what_the_module_sees(mesh):
    layer = model_of("HookedMaster", hidden=64)[1]
    fully_shard(layer, mesh=mesh, ignored_params=[layer.bias])
    with shardwise.trace() as trace:
        layer(torch.randn(3, 5))
    assert [each.bytes_received for each in trace.collectives] == [32 * 5 * 2]
    layer, seen = fully_shard(model_of("HookedCodes")[1], mesh=mesh), []
    layer.register_forward_hook(lambda module, *_: seen.append(module.weight.came_from_hook))
    layer(torch.randn(3, 5))
    assert seen == [True] and type(layer.weight) is HookedCodes


@on_ranks(2)
def test_a_saved_wrapper_is_freed_until_backward(mesh):
    model, held = shard_layers(model_of("Master"), mesh), []
    model[1].register_forward_hook(lambda m, *_: held.append(weakref.ref(m.weight.master.untyped_storage())))
    loss = energy(model, torch.randn(3, 5))
    gc.collect()
    assert held[0]() is None
    loss.backward()


@pytest.mark.parametrize("kind", ["Codes", "HookedCodes"])
@on_ranks(2)
def test_mixed_precision_casts_through_the_wrapper(mesh, kind):
    policy, x = shardwise.MixedPrecisionPolicy(torch.bfloat16), torch.randn(3, 5)
    model = shard_layers(model_of(kind), mesh, mp_policy=policy)
    reference = model_of(kind)
    reference.bfloat16()
    reference[1].weight.note = reference[3].weight.note = "kept"
    same(model(x), reference(x.bfloat16()))


@each_kind
@on_ranks(2)
def test_a_weight_that_is_converted_late_and_a_summoned_one(mesh, kind):
    model, reference, x = shard_layers(model_of(kind), mesh), model_of(kind), torch.randn(3, 5)
    for each in (model, reference):
        each[1].weight = model_of(kind, seed=1)[1].weight
    same(model(x), reference(x))
    with shardwise.FullyShardedDataParallel.summon_full_params(model):
        assert not isinstance(getattr(model[1].weight, "codes", model[1].weight), DTensor)
        same(model[1].forward(x), reference[1](x))
    same(copy.deepcopy(model)(x), reference(x))


@on_ranks(2)
def test_quantizing_a_sharded_weight(mesh):
    model, reference, x = shard_layers(model_of("Gained"), mesh), model_of("Gained"), torch.randn(3, 5)
    model(x)
    for each in (model, reference):
        convert(each[1], Codes)
    same(model(x), reference(x))


@each_kind
@on_ranks(2)
def test_save_and_load_between_layouts(mesh, kind, tmp_path):
    x = torch.randn(3, 5)
    saved, want = shard_layers(model_of(kind), mesh), model_of(kind)(x)
    shardwise.save(saved, tmp_path / "state")
    for model in (shardwise.parallelize_module(model_of(kind, 1), mesh, PAIR), model_of(kind, 2)):
        shardwise.load(model, tmp_path / "state")
        same(model(x), want)
    state = shardwise.full_state_dict(saved)
    if mesh.get_rank() == 0 and issubclass(KINDS[kind], Codes):
        assert type(state["1.weight"]) is KINDS[kind]
        same(state["1.weight"].codes, model_of(kind)[1].weight.codes)


@on_ranks(2)
def test_a_load_fills_parts_on_the_meta_device_and_refuses_another_format(mesh, tmp_path):
    x = torch.randn(3, 5)
    shardwise.save(shard_layers(model_of("Codes"), mesh), tmp_path / "state")
    with torch.device("meta"):
        model = model_of("Codes")
    shardwise.load(shard_layers(model, mesh), tmp_path / "state")
    same(model(x), model_of("Codes")(x))
    assert model[1].weight.device.type == "cpu"
    other = model_of("Codes")
    other[1].weight.factor = 4.0
    for model in (other, model_of("Gained")):
        with pytest.raises(ShardwiseError, match=r"saved as Codes\(2.0\)"):
            shardwise.load(model, tmp_path / "state")


class Opaque(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return torch.Tensor._make_wrapper_subclass(cls, args[0].shape)


class Logarithms(Wrapper):
    names = ("logs",)

    def value(self):
        return self.logs.exp()


class HalfHooked(Master):
    def fsdp_pre_all_gather(self, mesh):
        return (self.master,), None


@on_ranks(2, names=("tp",))
def test_what_cannot_be_kept_raises_and_changes_nothing(mesh):
    weight = torch.randn(7, 5)
    refused = [
        (torch.Tensor._make_wrapper_subclass(Opaque, (7, 5)), "__tensor_flatten__"),
        (Codes.of(weight), "must be frozen"),
        (Logarithms(weight), "must be frozen"),
    ]
    for value, cause in refused:
        for shard in (
            lambda model: fully_shard(model, mesh=mesh),
            lambda model: shardwise.parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()}),
            lambda model: shardwise.parallelize(model, mesh),
        ):
            model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 7))
            model[1].weight = nn.Parameter(value)
            with pytest.raises(ShardwiseError, match=f"{type(value).__name__}.*{cause}"):
                shard(model)
            assert type(model[0].weight) is nn.Parameter
    model[1].weight = nn.Parameter(HalfHooked(weight))
    with pytest.raises(ShardwiseError, match="needs both"):
        fully_shard(model, mesh=mesh)
    model[1].weight = nn.Parameter(Master(model[0].weight))
    with pytest.raises(ShardwiseError, match="no longer share"):
        fully_shard(model, mesh=mesh)
    sharded = shardwise.distribute_tensor(weight, mesh, [Shard(0)])
    for take in (shardwise.distribute_tensor, DTensor.from_local, lambda value, *_: setattr(sharded, "data", value)):
        with pytest.raises(ShardwiseError, match="would drop the class"):
            take(Codes.of(weight), mesh, [Shard(0)])


@on_ranks(2)
def test_unfreezing_codes_and_writing_to_a_gathered_wrapper_raise(mesh):
    model = shard_layers(model_of("Codes"), mesh)
    model[1].weight.requires_grad_()
    with pytest.raises(ShardwiseError, match="must be frozen"):
        model(torch.randn(3, 5))
    layer = Layer(5, 5)
    convert(layer, Master)
    fully_shard(layer, mesh=mesh).register_forward_pre_hook(lambda module, _: (module.weight.mul_(2), None)[1])
    with pytest.raises(ShardwiseError, match="cannot reach the shards"), torch.no_grad():
        layer(torch.randn(3, 5))


@pytest.mark.parametrize("kind", ["Codes", "HookedCodes", "HookedMaster"])
@on_accelerator(2)
def test_on_an_accelerator(mesh, kind):
    for options in ({}, {"offload_policy": shardwise.CPUOffloadPolicy()}):
        model, reference = shard_layers(model_of(kind), mesh, **options), model_of(kind)
        backward(model, reference, mesh)
        same(whole(model[0].weight.grad).cpu(), reference[0].weight.grad)


@on_ranks(2, names=("ep",))
def test_experts_of_a_subclass_stay_a_dense_layer(mesh):
    def forward(net, x):
        return net.stack(x, torch.arange(8).view(4, 2) % 3, torch.ones(4, 2))

    reference, x = Net(forward, stack=Stack(3)), torch.randn(4, WIDTH)
    reference.stack.up = Gained.of(reference.stack.up)
    with pytest.warns(UserWarning, match="of the class Gained"):
        model = shardwise.parallelize(copy.deepcopy(reference), mesh)
    same(model(x), reference(x))


@on_ranks(2)
def test_mixed_precision_leaves_float8_codes_as_they_are(mesh):
    layer = Net(lambda net, x: net.codes.dtype, codes=Gained(torch.ones(4, dtype=torch.float8_e4m3fn), False))
    fully_shard(layer, mesh=mesh, mp_policy=shardwise.MixedPrecisionPolicy(torch.bfloat16))
    assert layer(torch.ones(1)) is torch.float8_e4m3fn


class Packing(nn.Linear):
    """As bitsandbytes' 4-bit layer: a column of floats whose bytes are the codes, and a record with the scales."""

    def __init__(self):
        super().__init__(4, 6)
        self.weight = Gained(torch.randint(-128, 128, (12, 2), dtype=torch.int8).view(torch.float16), False)
        self.weight.state = types.SimpleNamespace(scales=torch.rand(6, 1))

    def forward(self, x):
        return x.float() @ (self.weight.view(torch.int8).view(6, 4) * self.weight.state.scales).T


@on_ranks(2, names=("dp",))
def test_floats_that_pack_codes_are_neither_cast_nor_sharded_by_features(mesh):
    policy, x = shardwise.MixedPrecisionPolicy(torch.bfloat16), torch.randn(3, 4).bfloat16()
    for shard in (
        lambda layer: fully_shard(layer, mesh=mesh, mp_policy=policy),
        lambda layer: shardwise.parallelize(layer, mesh, mixed_precision=policy),
    ):
        expected = (layer := Packing())(x)
        same(shard(layer)(x), expected)
    for style in PAIR.values():
        with pytest.raises(ShardwiseError, match=r"4 inputs, and its weight is packed into the shape \(12, 1\)"):
            shardwise.parallelize_module(Packing(), mesh, style)
    values = Net(lambda net, x: net.frozen.dtype, frozen=Gained(torch.ones(4), False))
    assert fully_shard(values, mesh=mesh, mp_policy=policy)(x) is torch.bfloat16


@on_ranks(2, names=("tp",))
def test_a_sharded_parameter_is_still_found_by_its_class(mesh):
    for model in (fully_shard(model_of("Gained"), mesh=mesh), shardwise.parallelize(model_of("Gained"), mesh)):
        assert [name for name, p in model.named_parameters() if isinstance(p, Gained)] == ["1.weight", "3.weight"]
        assert not isinstance(model[1].weight, KINDS["Scaled"]) and not isinstance(model[1].weight * 2, Gained)


@pytest.mark.parametrize("kind", ["Gained", "Doubling"])
@on_ranks(2, names=("dp",))
def test_a_subclass_with_memory_in_compiled_blocks(mesh, kind):
    train_on_one_batch(shardwise.parallelize(model_of(kind), mesh, compile="aot_eager"), model_of(kind))
