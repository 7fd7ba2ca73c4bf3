"""`torch.func` and forward-mode AD through sharded models."""

import copy
import warnings

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

import shardwise
from shardwise import ColwiseParallel, MixedPrecisionPolicy, RowwiseParallel, ShardwiseError
from tests.fsdp.common import (
    Net,
    check_gradients,
    check_training,
    gradients,
    mlp,
    shard_layers,
    sharded_twins,
    twins,
    weights,
)
from tests.models import zoo
from tests.oracle import kinds, same
from tests.ranks import on_accelerator, on_ranks


def detached(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def energy_of(model):
    return lambda parameters, x: func.functional_call(model, parameters, (x,)).float().square().mean()


def per_sample(model, x, parameters=None):
    return func.vmap(func.grad(energy_of(model)), (None, 0))(parameters or detached(model), x)


def with_a_dual_input(model, x):
    with forward_ad.dual_level():
        value, slope = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))
    return (value * slope).mean()


def after_a_step(model, x):
    """As in meta-learning."""
    before = weights(model)
    slopes = func.grad(energy_of(model))(before, x)
    return energy_of(model)({name: before[name] - 0.5 * slopes[name] for name in before}, x.flip(-1))


LOSSES = {
    "jvp": lambda model, x: torch.mul(*func.jvp(model, (x,), (x.cos(),))).mean(),
    "dual": with_a_dual_input,
    "vmap": lambda model, x: func.vmap(model)(x).square().mean(),
    "forces": lambda model, x: func.vmap(func.grad(lambda row: model(row).sum()))(x).square().mean(),
    "jacobian": lambda model, x: func.jacrev(model)(x[0]).square().mean(),
    "a weight outside its module": lambda model, x: func.vmap(lambda row: model[0].weight @ row)(x).square().mean(),
}


def laid_out(mesh, how):
    """A model, its twin, and the mesh over which batches differ, if any."""
    reference = mlp().to(mesh.device)
    model = copy.deepcopy(reference)
    if how == "parallelize":
        return shardwise.parallelize(model, mesh, activation_checkpointing=True), reference, None
    if how in ("tp", "both"):
        shardwise.parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if how == "tp":
        return model, reference, None
    batches = mesh if how == "hsdp" else mesh["dp"]
    return shard_layers(model, batches), reference, batches


every_layout = pytest.mark.parametrize("how", ["fsdp", "hsdp", "tp", "both", "parallelize"])


@every_layout
@on_ranks(2, 2)
def test_training_on_a_loss_that_has_a_transform(mesh, how):
    model, reference, batches = laid_out(mesh, how)
    for loss in LOSSES.values():
        if batches is not None:
            check_gradients(model, reference, batches, loss)
        else:
            x = torch.randn(3, 5)
            for each in (model, reference):
                loss(each, x).backward()
            same(gradients(model), gradients(reference))
    if batches is not None:
        check_training(model, reference, batches)


@every_layout
@on_ranks(2, 2)
def test_transforms_of_the_parameters(mesh, how):
    model, reference, _ = laid_out(mesh, how)
    x, directions = torch.randn(3, 2, 5), {name: torch.randn(p.shape) for name, p in reference.named_parameters()}

    def results(model):
        own, energy = detached(model), energy_of(model)
        ensemble = {name: torch.stack([p, -p, 2 * p]) for name, p in own.items()}
        after_a_step(model, x[0]).backward()
        return {
            "per sample": per_sample(model, x),
            "hvp": func.jvp(lambda parameters: func.grad(energy)(parameters, x[0]), (own,), (directions,)),
            "ensemble": func.vmap(energy, (0, None))(ensemble, x[0]),
            "second order": gradients(model),
        }

    same(results(model), results(reference))


@pytest.mark.parametrize("how", ["fsdp", "both", "parallelize", "parallelize on tp"])
@on_ranks(2, 2)
def test_plain_tensors_lent_by_functional_call_keep_their_graph(mesh, how):
    model, reference, _ = laid_out(mesh["tp"] if how.endswith("tp") else mesh, how.split()[0])
    x, teacher, results = torch.randn(3, 5), mlp(), []
    for each in (model, reference):
        lent = {name: p * 2 if name.endswith("weight") else p for name, p in weights(teacher).items() if name < "4"}
        slopes = torch.autograd.grad(energy_of(each)(lent, x), [*teacher.parameters()][:4])
        assert not any(isinstance(tensor, shardwise.DTensor) for tensor in lent.values())
        results.append((slopes, each(x)))
    same(*results)


@on_ranks(2)
def test_a_head_that_is_replaced_before_a_transform_is_averaged(mesh):
    model, reference = twins(mlp())
    shardwise.fully_shard(model, mesh=mesh)
    head = nn.Linear(7, 3)
    for each in (model, reference):
        each[4], each[0].bias = copy.deepcopy(head), nn.Parameter(torch.ones(7))
    check_gradients(model, reference, mesh, LOSSES["jvp"])


@on_ranks(2, names=("tp",))
def test_compiled_and_vectorized(mesh):
    model, reference, _ = laid_out(mesh, "tp")
    x = torch.randn(3, 5)
    same(torch.compile(lambda x: func.jvp(model, (x,), (x,)), backend="eager")(x), func.jvp(reference, (x,), (x,)))
    for strategy in ("reverse-mode", "forward-mode"):
        with pytest.raises(ShardwiseError, match="vectorize=True"):
            torch.autograd.functional.jacobian(model, x, vectorize=True, strategy=strategy)


@on_ranks(3, transport=("shm", "gloo"))
def test_own_batches_are_averaged_and_own_samples_are_not_mixed(mesh):
    model, reference = sharded_twins(mlp(), mesh)
    x = torch.randn(3, 4, 5)
    own = x[mesh.get_local_rank()]
    same(func.grad(energy_of(model))(detached(model), own), func.grad(energy_of(reference))(detached(reference), x))
    with pytest.raises(ShardwiseError, match=r"torch.func.vmap.*other samples"):
        per_sample(model, own)
    whole = {name: p.full_tensor() for name, p in detached(model).items()}
    same(per_sample(model, own, whole), per_sample(reference, own))
    check_training(model, reference, mesh)


@on_ranks(2)
def test_a_unit_is_still_one_gather_and_one_reduction(mesh):
    model = shardwise.fully_shard(mlp(), mesh=mesh)
    with shardwise.trace() as trace:
        LOSSES["jvp"](model, torch.randn(3, 5)).backward()
    assert kinds(trace) == ["all_gather", "reduce_scatter"]


@on_ranks(2)
def test_mixed_precision(mesh):
    model, reference = sharded_twins(mlp(), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    x = torch.randn(3, 2, 5)
    same(per_sample(model, x), per_sample(reference, x), atol=3e-2)
    assert func.jvp(model, (x,), (x,))[1].dtype is torch.bfloat16


@on_accelerator(2, 2)
def test_on_an_accelerator(mesh):
    for how in ("both", "parallelize"):
        model, reference, _ = laid_out(mesh, how)
        x = torch.randn(3, 2, 5).to(mesh.device)
        same(*[(per_sample(each, x), func.jvp(each, (x,), (x,))) for each in (model, reference)])


@on_ranks(2)
def test_a_transform_inside_a_sharded_forward(mesh):
    def forces(self, x):
        return func.vmap(func.grad(lambda row: self.energy(row * self.scale).sum()))(self.first(x))

    model = Net(forces, first=nn.Linear(5, 5), energy=mlp(), scale=nn.Parameter(torch.randn(5)))
    model.energy[-1].bias = None  # which no force depends on
    check_training(*sharded_twins(model, mesh, reshard_after_forward=True), mesh)


@on_ranks(2)
def test_a_write_to_a_gathered_weight_is_refused(mesh):
    model = shardwise.fully_shard(
        Net(lambda self, x: x * self.w.detach().add_(1), w=nn.Parameter(torch.ones(2))), mesh=mesh
    )
    with pytest.raises(ShardwiseError, match=r"torch\.func\.vmap cannot follow a write"):
        func.vmap(model)(torch.ones(3, 2))
    for write in (lambda w: w.data.mul_(2), lambda w: setattr(w, "data", w.data * 2)):
        layer = shardwise.fully_shard(nn.Linear(2, 2), mesh=mesh)
        layer.register_forward_pre_hook(lambda self, _, write=write: (write(self.weight), None)[1])
        with pytest.raises(ShardwiseError, match="a write to a parameter"):
            func.functional_call(layer, {"bias": torch.ones(2)}, (torch.ones(3, 2),))


@pytest.mark.parametrize(
    ("name", "names"), [("llama", ("dp", "tp")), ("gpt2", ("cp", "tp")), ("mixtral", ("dp", "ep"))], ids=str
)
@on_ranks(2, 2)
def test_language_models(mesh, name, names):
    warnings.simplefilter("ignore")
    reference = zoo.build(name, pad_token_id=None, use_cache=False)
    reference.train(name == "llama")  # which has no dropout, and is checkpointed in training only
    mesh = shardwise.init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    model = shardwise.parallelize(
        copy.deepcopy(reference), mesh, sequence_parallel=name == "llama", activation_checkpointing=True
    )
    ids = torch.randint(3, zoo.VOCABULARY, (3, 1, 6))

    def results(model):
        def loss(parameters, ids):
            return func.functional_call(model, parameters, (ids,), {"labels": ids}).loss

        if name == "mixtral":  # whose routing no vmap follows, on one device either
            return func.grad(loss)(detached(model), ids[:, 0])
        return func.vmap(func.grad(loss), (None, 0))(detached(model), ids)

    want = results(reference)
    same(results(model), want)
