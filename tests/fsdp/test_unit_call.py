"""What real models do inside and around a sharded module."""

import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import DTensor, MixedPrecisionPolicy, ShardwiseError, fully_shard
from tests.fsdp.common import (
    Net,
    backward,
    check_gradients,
    check_training,
    energy,
    gradients,
    mlp,
    shard_layers,
    sharded_twins,
    twins,
    weights,
)
from tests.oracle import kinds, same
from tests.ranks import on_ranks

BOTH = ("shm", "gloo")


@pytest.mark.parametrize("shard", [shard_layers, lambda model, mesh: fully_shard(model, mesh=mesh)])
@on_ranks(3)
def test_tied_weights_and_an_earlier_optimizer(mesh, shard):
    model = Net(lambda n, x: n.head(n.embed(x).tanh()), embed=nn.Embedding(7, 4), head=nn.Linear(4, 7))
    model.head.weight = model.embed.weight
    model, reference = twins(model)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1) for each in (model, reference)]
    shard(model, mesh)
    assert model.head.weight is model.embed.weight
    for _ in range(2):
        backward(model, reference, mesh, batches=torch.randint(7, (3, 6)))
        for optimizer in optimizers:
            optimizer.step()
    same(weights(model), weights(reference))


@on_ranks(3, transport=BOTH)
def test_a_submodule_in_two_units_and_a_unit_called_twice(mesh):
    shared = nn.Linear(5, 5)
    inner = nn.Sequential(shared, nn.Linear(5, 5))
    model, reference = twins(Net(lambda n, x: n.inner(n.shared(n.inner(x))), shared=shared, inner=inner))
    fully_shard(model.inner, mesh=mesh)
    check_training(fully_shard(model, mesh=mesh), reference, mesh)


@on_ranks(2, 2)
def test_frozen_scalar_and_mixed_dtype_parameters(mesh):
    def forward(n, x):
        return n.wide(n.frozen(n.first(x) * n.gain).double()) * n.count

    model = Net(
        forward,
        first=nn.Linear(5, 5),
        frozen=nn.Linear(5, 5).requires_grad_(False),
        wide=nn.Linear(5, 3).double(),
        gain=nn.Parameter(torch.tensor(0.7)),
        count=nn.Parameter(torch.tensor([1, 2, 1]), requires_grad=False),
        unused=nn.Parameter(torch.randn(3)),
        empty=nn.Parameter(torch.randn(0, 2)),
    )
    model, reference = twins(model)
    check_training(fully_shard(model, mesh=mesh), reference, mesh)
    for each in (model, reference):
        each.frozen.requires_grad_(True), each.first.requires_grad_(False)
    check_training(model, reference, mesh)


@on_ranks(2, 2, transport=BOTH)
def test_parameters_that_only_some_ranks_use(mesh):
    def forward(n, x, route):
        for index in route:
            x = n.experts[index](x).tanh()
        return x

    def loss(model, batch):
        return model(*batch).square().mean()

    model, reference = twins(Net(forward, experts=nn.ModuleList(nn.Linear(5, 5) for _ in range(4))))
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    batches = list(zip(torch.randn(4, 3, 5), [[0], [1, 0], [], [2]]))
    check_gradients(model, reference, mesh, loss, batches)
    assert model.experts[3].weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@on_ranks(3, transport=BOTH)
def test_activation_checkpointing(mesh, reentrant, inside):
    def recomputed(n, x):
        return checkpoint(n.body, x, use_reentrant=reentrant)

    blocks = [Net(recomputed, body=nn.Sequential(nn.Linear(5, 5), nn.Tanh())) for _ in range(2)]
    model, reference = twins(nn.Sequential(nn.Linear(5, 5), *blocks))
    for block in blocks:
        fully_shard(block if inside else block.body, mesh=mesh)
    check_training(fully_shard(model, mesh=mesh), reference, mesh)
    with shardwise.trace() as trace:
        energy(model, torch.randn(3, 5)).backward()
    assert kinds(trace).count("all_gather") == 5  # recomputation and backward share one


@dataclasses.dataclass(frozen=True)
class Bundle:
    x: torch.Tensor
    history: list


@on_ranks(3)
def test_containers_keep_their_identity_under_casting(mesh):
    def forward(n, bundle, *, state):
        y = n.layer(bundle.x)
        bundle.history.append(y)
        state["last"].copy_(y.detach())
        return {"out": Bundle(y, [])}

    model, reference = twins(Net(forward, layer=nn.Linear(5, 5)))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=True)

    def loss(m, x):
        bundle, state = Bundle(x, [x]), {"last": torch.zeros(3, 5)}
        y = m(bundle, state=state)["out"].x.float()
        assert bundle.x is x and bundle.history[0] is x and len(bundle.history) == 2
        assert torch.equal(state["last"], y)
        return y.square().mean()

    check_gradients(model, reference, mesh, loss, rtol=3e-2, atol=5e-3)


@on_ranks(3)
def test_an_output_of_any_class(mesh):
    def forward(n, x):
        return torch.distributions.Normal(checkpoint(n.body, x, use_reentrant=False), 1.0)

    model, reference = twins(Net(forward, body=mlp()))
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    with shardwise.trace() as trace:
        backward(model, reference, mesh, lambda m, x: -m(x).log_prob(torch.ones(1)).mean())
    same(gradients(model), gradients(reference))
    assert kinds(trace) == ["all_gather", "all_gather", "reduce_scatter"]


@on_ranks(3)
def test_views_of_weights_that_outlive_forward(mesh):
    def forward(n, x):
        n.kept = n.table.t()
        return x @ n.table, n.table[1]

    def loss(m, x):
        y, row = m(x)
        return (y.relu_() * row).sum() + (x @ m.kept).square().sum()

    model, reference = twins(Net(forward, table=nn.Parameter(torch.randn(5, 5) / 9)))
    check_gradients(fully_shard(model, mesh=mesh, reshard_after_forward=True), reference, mesh, loss)


@on_ranks(3)
def test_a_loss_that_bypasses_the_outputs(mesh):
    def loss(m, x):
        caught = []
        with m[0][2].register_forward_hook(lambda _, __, y: caught.append(y)):
            m(x)
        return caught[0].square().mean()

    check_training(*sharded_twins(nn.Sequential(mlp()), mesh), mesh, loss)


@on_ranks(3, transport=BOTH)
def test_gradient_penalties(mesh):
    def on_inputs(m, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(energy(m, x), x, create_graph=True)
        return slope.square().sum()

    model, reference = sharded_twins(mlp(), mesh)
    check_training(model, reference, mesh, on_inputs)
    batches = torch.randn(3, 3, 5)
    losses = energy(model, batches[mesh.get_rank()]), sum(energy(reference, x) for x in batches) / 3
    for each, loss in zip((model, reference), losses):
        slopes = torch.autograd.grad(loss, list(each.parameters()), create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
    same(gradients(model), gradients(reference))


@on_ranks(3)
def test_a_backward_inside_forward(mesh):
    def forces(n, x):
        x = x.clone().requires_grad_()
        return n.head(torch.autograd.grad(n.head(n.body(x)).square().sum(), x, create_graph=True)[0])

    body = nn.Sequential(nn.Linear(5, 5), nn.Tanh())
    model, reference = twins(Net(forces, body=body, head=nn.Linear(5, 2)))
    fully_shard(model.body, mesh=mesh)
    check_training(fully_shard(model, mesh=mesh, reshard_after_forward=True), reference, mesh)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("reshard", [None, False])
@on_ranks(3)
def test_evaluation_and_edits_between_steps(mesh, mode, reshard):
    model, reference = sharded_twins(mlp(), mesh, reshard_after_forward=reshard)
    x = torch.randn(3, 5)
    for _ in range(2):
        with mode():
            same(model(x), reference(x))
        for each in (model, reference):
            each[0].weight.data.mul_(0.5)
            each[2].bias.data = torch.ones(7)
    check_training(model, reference, mesh)


@on_ranks(3)
def test_the_root_sees_edits_to_local_shards(mesh):
    layer, x = fully_shard(nn.Linear(5, 7, bias=False), mesh=mesh), torch.randn(3, 5)
    before = layer(x)
    layer.weight.data.to_local().mul_(2)
    same(layer(x), 2 * before)


@on_ranks(2, 2)
def test_edits_during_forward_reach_the_shards(mesh):
    model, reference = twins(nn.Embedding(9, 4, max_norm=0.5))
    check_gradients(fully_shard(model, mesh=mesh), reference, mesh, batches=torch.tensor([[8], [0], [3], [0]]))
    same(weights(model), weights(reference))

    def clipped(n, x):
        n.layer.weight.data.clamp_(-0.2, 0.2)
        n.layer.bias.data = n.layer.bias.data.abs()
        return n.layer(x)

    model, reference = twins(Net(clipped, layer=nn.Linear(5, 3)))
    check_training(fully_shard(model, mesh=mesh), reference, mesh)


@on_ranks(3)
def test_writes_to_what_backward_needs_raise(mesh):
    model = shard_layers(nn.Sequential(nn.Linear(5, 5), nn.Sequential(nn.Linear(5, 5), nn.Sigmoid())), mesh)
    output = model(torch.randn(3, 5))
    with torch.no_grad():
        model[1][0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.randn(3, 5)).mul_(2).sum().backward()


@on_ranks(3)
def test_training_goes_on_after_an_exception(mesh):
    def fail(*_):
        raise KeyError("on purpose")

    model, reference = sharded_twins(mlp(), mesh)
    for register in (model[2].register_forward_hook, model[2].register_full_backward_pre_hook):
        with register(fail), pytest.raises(KeyError):
            energy(model, torch.randn(3, 5)).backward()
        assert all(isinstance(p, DTensor) for p in model.parameters())
        model.zero_grad()
    check_training(model, reference, mesh)


@on_ranks(3)
def test_gradient_hooks_and_attributes(mesh):
    model, reference = twins(Net(lambda n, x: n.layer(x) * n.layer.weight.factor, layer=nn.Linear(5, 5)))
    for each in (model, reference):
        each.layer.weight.factor = 3
        each.layer.weight.register_hook(lambda gradient: gradient * 2)
    fully_shard(model, mesh=mesh).set_requires_gradient_sync(False)
    backward(model, reference, mesh)
    model.set_requires_gradient_sync(True)
    check_gradients(model, reference, mesh)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(lambda n, x: n.rnn(x)[0], rnn=nn.LSTM(5, 3)),
        lambda: nn.TransformerEncoderLayer(5, 1, 7, dropout=0.0),
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(5, 7))),
    ],
)
@on_ranks(3)
def test_stock_modules(mesh, make):
    check_training(*sharded_twins(make(), mesh), mesh)


@pytest.mark.parametrize("frozen", [False, True])
@on_ranks(3, transport=BOTH)
def test_few_units_are_gathered_at_once(mesh, frozen):
    model = shard_layers(nn.Sequential(*(nn.Linear(5, 5) for _ in range(6))).requires_grad_(not frozen), mesh)
    storages, counts = [], []

    def count(layer):
        storages.append(weakref.ref(layer.weight.untyped_storage()))
        counts.append(sum(storage() is not None for storage in storages))

    for layer in model:
        layer.register_forward_pre_hook(lambda layer, _: count(layer))
        layer.register_full_backward_pre_hook(lambda layer, _: count(layer))
    gc.disable()
    try:
        energy(model, torch.randn(3, 5, requires_grad=True)).backward()
    finally:
        gc.enable()
    assert counts == [1] * 12 and not any(storage() for storage in storages)


@pytest.mark.slow
@on_ranks(2)
def test_memory_is_flat_without_the_garbage_collector(mesh):
    model = shard_layers(mlp(), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters())

    def objects_after(steps):
        for _ in range(steps):
            energy(model, torch.randn(3, 5)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return len(gc.get_objects())

    gc.disable()
    try:
        before = objects_after(5)
        assert objects_after(500) - before < 50
    finally:
        gc.enable()


@on_ranks(2, transport=BOTH)
def test_ranks_in_different_units_all_raise(mesh):
    model = shard_layers(Net(lambda n, x, name: getattr(n, name)(x), a=nn.Linear(5, 5), b=nn.Linear(5, 5)), mesh)
    with shardwise.checked(), pytest.raises(ShardwiseError, match="disagree"):
        model(torch.randn(3, 5), "ab"[mesh.get_rank()])


@on_ranks(2)
def test_a_write_to_an_output_that_is_also_the_input_raises(mesh):
    class PassesOn(nn.Linear):
        def forward(self, x):
            return super().forward(x.sin()), x

    model, x = fully_shard(PassesOn(3, 3), mesh=mesh), torch.randn(2, 3, requires_grad=True).clone()
    _, returned = model(x)
    returned.mul_(2)
    with pytest.raises(ShardwiseError, match="written in place"):
        (returned + x).sum().backward()


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 5)], ids=["base", "view"])
@on_ranks(2)
def test_a_write_to_an_output_that_a_hook_kept_raises(mesh, shape):
    kept, layer = {}, nn.Linear(5, 5)
    layer.register_forward_hook(lambda module, args, output: kept.update(output=output))
    fully_shard(layer, mesh=mesh)
    for written, used in [("returned", "output"), ("output", "returned")]:
        kept["returned"] = layer(torch.randn(shape))
        kept[written].mul_(2)
        with pytest.raises(ShardwiseError, match="another name"):
            kept[used].sum().backward()


@on_ranks(2)
def test_a_write_to_an_output_with_no_other_name_is_sound(mesh):
    def forward(n, x):
        hidden, passed_on = n.b(n.a(x).relu_())
        return hidden.mul_(passed_on.add_(1))

    model = Net(forward, a=nn.Linear(5, 5), b=Net(lambda n, x: (n.c(x * 2), x + 0), c=nn.Linear(5, 5)))
    model.a.register_forward_hook(lambda module, args, output: setattr(module, "seen", output.detach()))
    check_gradients(*sharded_twins(model, mesh), mesh, batches=torch.randn(2, 2, 3, 5))


@pytest.mark.parametrize("shard", [shard_layers, fully_shard, shardwise.parallelize])
@on_ranks(2, names=("dp",))
def test_an_assignment_to_data_between_use_and_backward(mesh, shard):
    """`linear` saves a view, which keeps the old values. A convolution saves the weight, which has the new ones."""

    def triple(net):
        for parameter in net.parameters():
            parameter.data = parameter.data * 3

    def forward(net, x, inside):
        y = net.last(net.convolution(net.first(x)))
        if inside:
            triple(net)
        return y

    for inside in (True, False):
        parts = {"first": nn.Linear(5, 7), "convolution": nn.Conv1d(3, 3, 1), "last": nn.Linear(7, 2)}
        (model, reference), x = twins(Net(forward, **parts)), torch.randn(4, 3, 5)
        for each in (shard(model, mesh=mesh), reference):
            loss = each(x, inside).square().mean()
            if not inside:
                triple(each)
            loss.backward()
        same(gradients(model), gradients(reference))
