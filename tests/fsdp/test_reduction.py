"""Gradients that accumulate without sync count exactly as those in `.grad` do on one device."""

import pytest
import torch

import shardwise
from shardwise import FullyShardedDataParallel, ShardwiseError, fully_shard, parallelize, trace
from shardwise.tensor.inner import history
from tests.fsdp.common import Net, energy, gradients, mlp, shard_layers, sharded_twins, twins, weights
from tests.oracle import kinds, same
from tests.ranks import on_accelerator, on_ranks


def dropped(model, loss, sync):
    loss().backward()
    model.zero_grad()
    sync()
    loss().backward()


def frozen_meanwhile(model, loss, sync):
    loss().backward()
    model[0].weight.requires_grad_(False)
    model[2].requires_grad_(False)
    sync()
    loss().backward()


def for_some_parameters(model, loss, sync):
    loss().backward(inputs=[model[0].weight, model[2].bias])
    sync()
    loss().backward(inputs=[model[2].weight])


def with_gradients_taken_aside(model, loss, sync):
    loss().backward()
    first = torch.autograd.grad(loss(), model[2].weight)
    sync()
    second = torch.autograd.grad(loss(), model[2].weight)
    loss().backward()
    return first, second


def with_a_penalty_on_gradients(model, loss, sync):
    for _ in range(2):
        (gradient,) = torch.autograd.grad(loss(), model[2].weight, create_graph=True)
        (loss() + gradient.square().sum()).backward()
        sync()


@pytest.mark.parametrize(
    "steps", [dropped, frozen_meanwhile, for_some_parameters, with_gradients_taken_aside, with_a_penalty_on_gradients]
)
@on_ranks(2, transport=("shm", "gloo"))
def test_steps_that_begin_without_sync(mesh, steps):
    (model, reference), batches = sharded_twins(mlp(), mesh), torch.randn(2, 3, 5)
    model.set_requires_gradient_sync(False)
    got = steps(model, lambda: energy(model, batches[mesh.rank]), lambda: model.set_requires_gradient_sync(True))
    want = steps(reference, lambda: energy(reference, batches), lambda: None)
    same([got, gradients(model)], [want, gradients(reference)])


def by_hand(action):
    return lambda model, _: [action(p) for p in model.parameters() if p.grad is not None]


USES_OF_GRAD = {
    "optimizer": lambda _, optimizer: optimizer.zero_grad(),
    "optimizer, to zeros": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "to zeros": lambda model, _: model.zero_grad(set_to_none=False),
    "plain root": lambda model, _: torch.nn.Sequential(model).zero_grad(),
    "compiled": lambda model, _: torch.compile(model, backend="eager").zero_grad(),
    "one layer": lambda model, _: model.a.zero_grad(),
    "unread": lambda model, _: setattr(model.a.weight, "grad", None),
    "deleted": lambda model, _: delattr(model.b.bias, "grad"),
    "assigned": lambda model, _: setattr(model.a.bias, "grad", torch.ones(5, device=model.a.bias.device)),
    "zero_": by_hand(lambda p: p.grad.zero_()),
    "halved": by_hand(lambda p: p.grad.data.mul_(0.5)),
    "clipped": lambda model, _: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "stepped": lambda _, optimizer: optimizer.step(),
}


def check_use_of_grad(mesh, use, defer):
    """`a` and `b` share a weight, only the first rank uses `rare`, and none uses `unused`."""

    def forward(net, x):
        y = net.b(net.a(x).tanh())
        return y + net.rare if x[0, 0] < 0 else y

    own = {name: torch.nn.Parameter(torch.ones(5)) for name in ("rare", "unused")}
    model = Net(forward, a=torch.nn.Linear(5, 5), b=torch.nn.Linear(5, 5), **own)
    model.b.weight = model.a.weight
    model, reference = twins(model)
    shard_layers(model, mesh)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, weight_decay=0.5) for each in (model, reference)]
    for syncs in (False, True, False, False, True):
        batches = torch.randn(mesh.size(), 3, 5)
        batches[:, 0, 0] = torch.arange(mesh.size()) - 0.5
        getattr(model, defer)(syncs)
        energy(model, batches[mesh.rank].to(mesh.device)).backward()
        (sum(energy(reference, batch) for batch in batches) / len(batches)).backward()
        for each, optimizer in () if syncs else zip((model, reference), optimizers):
            USES_OF_GRAD[use](each, optimizer)
    for view in (gradients, weights):
        got = {name: x if x is None else x.full_tensor().cpu() for name, x in view(model).items()}
        same(got, view(reference), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("use", USES_OF_GRAD)
@on_ranks(2, transport=("shm", "gloo"))
def test_grad_includes_what_has_accumulated_without_sync(mesh, use):
    check_use_of_grad(mesh, use, "set_requires_gradient_sync")


@pytest.mark.parametrize("use", ["optimizer", "unread", "stepped"])
@on_accelerator(2, 2)
def test_grad_includes_what_awaits_the_sum_over_replicas(mesh, use):
    check_use_of_grad(mesh, use, "set_requires_all_reduce")


@on_ranks(2)
def test_zeroing_one_module_of_a_list_spares_the_others(mesh):
    model, reference = twins(mlp())
    fully_shard([model[0], model[2]], mesh=mesh)
    fully_shard(model, mesh=mesh).set_requires_gradient_sync(False)
    for each in (model, reference):
        energy(each, torch.ones(3, 5)).backward()
        each[0].zero_grad()
    same(gradients(model), gradients(reference))


@on_ranks(2)
def test_hooks_after_accumulation_run_only_for_a_gradient(mesh):
    model = Net(lambda self, x: self.used(x), used=torch.nn.Linear(5, 2), outside=torch.nn.Linear(5, 2))
    fully_shard(model, mesh=mesh)
    seen = []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    model.set_requires_gradient_sync(False)
    energy(model, torch.ones(3, 5)).backward()
    assert not seen
    model.set_requires_gradient_sync(True)
    (energy(model, torch.ones(3, 5)) + model.outside.bias.sum()).backward()
    assert sorted(seen) == ["outside.bias", "used.bias", "used.weight"]


@on_ranks(2)
def test_dropping_unread_gradients_sends_nothing(mesh):
    model = shard_layers(mlp(), mesh)
    model.set_requires_gradient_sync(False)
    energy(model, torch.ones(3, 5)).backward()
    with trace() as seen:
        model[0].weight.grad = None
        model.zero_grad()
        assert all(p.grad is None for p in model.parameters())
    assert not seen.collectives


def assigned(parameter, value):
    parameter.grad = value
    return value


def flat_buffer(parameter):
    flat = torch.cat([parameter.grad.flatten()] * 2)
    parameter.grad = flat[:35].view(7, 5)
    return flat


REFERENCES = {
    "itself": lambda p: p.grad,
    "data": lambda p: p.grad.data,
    "a view of a view": lambda p: p.grad.detach().t()[1:],
    "across shards": lambda p: p.grad.view(5, 7),
    "assigned": lambda p: assigned(p, torch.zeros_like(p)),
    "plain": lambda p: assigned(p, torch.ones(7, 5)),
    "flat buffer": flat_buffer,
}


@pytest.mark.filterwarnings("ignore:A plain tensor that was assigned")
@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("is_stage_1", [False, True])
@on_ranks(2, names=("dp",))
def test_a_reference_to_a_gradient_follows_later_backward_passes(mesh, reference, is_stage_1):
    (model, plain), x, results = twins(mlp()), torch.randn(4, 5), []
    if is_stage_1:
        parallelize(model, mesh, zero_stage=1)
    else:
        shard_layers(model, mesh).set_requires_gradient_sync(False)
    for each in (model, plain):
        energy(each, x).backward()
        kept, seen = REFERENCES[reference](each[0].weight), []
        for step in range(4):
            energy(each, x).backward()
            energy(each, 2 * x).backward()
            if step == 2:
                torch._foreach_mul_([kept], 2)
            seen.append((each[0].weight.grad if step == 1 else kept).clone())
        results.append((seen, gradients(each)))
    same(*results)


@on_ranks(2)
def test_an_unused_reference_to_a_gradient_sends_nothing_and_raises_once_it_cannot_follow(mesh):
    layer = fully_shard(torch.nn.Linear(5, 5), mesh=mesh)
    for zero in (layer.zero_grad, lambda: setattr(layer.weight, "grad", None)):
        layer.set_requires_gradient_sync(False)
        energy(layer, torch.ones(3, 5)).backward()
        kept = layer.weight.grad
        with trace() as seen:
            energy(layer, torch.ones(3, 5)).backward()
            zero()
        assert "reduce_scatter" not in kinds(seen) and layer.weight.grad is None
        with pytest.raises(ShardwiseError, match="kept across a backward without sync"):
            kept.sum()


@on_ranks(2)
def test_a_weight_that_is_computed_from_a_parameter(mesh):
    (model, reference), x = sharded_twins(mlp(), mesh), torch.randn(3, 5)
    for each in (model, reference):
        torch.func.functional_call(each, {"0.weight": each[0].weight * 2}, (x,)).sum().backward()
    same(gradients(model), gradients(reference))


@on_ranks(2)
def test_zero_grad_reaches_accumulated_gradients_and_the_models_own_method(mesh):
    class Counting(torch.nn.Linear):
        def zero_grad(self, set_to_none=True):
            calls.append(set_to_none)

    calls, wrapper = [], FullyShardedDataParallel(Counting(2, 2))
    with wrapper.no_sync():
        wrapper(torch.ones(2)).sum().backward()
    wrapper.zero_grad()
    wrapper(torch.ones(2)).sum().backward()
    same([wrapper.module.bias.grad, calls], [torch.ones(2), [True]])


def frozen_before_backward(model, loss):
    result = loss()
    model[2].requires_grad_(False)
    result.backward()


def with_a_penalty_on_grad(model, loss):
    result = loss()
    result.backward(create_graph=True)
    (result + sum(parameter.grad.square().sum() for parameter in model.parameters())).backward()


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("steps", [frozen_before_backward, with_a_penalty_on_grad])
@on_ranks(2, names=("dp",))
def test_what_cannot_wait_in_zero_stage_1(mesh, steps):
    (model, reference), x = twins(mlp()), torch.randn(4, 5)
    parallelize(model, mesh, zero_stage=1)
    steps(model, lambda: energy(model, x))
    steps(reference, lambda: energy(reference, x))
    same(gradients(model), gradients(reference))


@pytest.mark.parametrize("later", [0, 2])
@on_ranks(2, names=("dp",))
def test_a_hook_misses_earlier_microbatches_in_zero_stage_1(mesh, later):
    (model, reference), batches = twins(mlp()), torch.randn(3, 4, 5)
    parallelize(model, mesh, zero_stage=1)
    for each in (model, reference):
        energy(each, batches[0]).backward()
        each[2].weight.register_hook(lambda gradient: gradient * 3)
        for batch in batches[1 : 1 + later]:
            energy(each, batch).backward()
    same(gradients(model), gradients(reference))


@pytest.mark.parametrize("mistake", ["zero_grad", "backward", "scale"])
@pytest.mark.parametrize(("axis", "stage"), [("dp", 1), ("dp", 2), ("dp_replicate", 3)])
@on_ranks(2)
def test_passes_that_send_nothing_count_in_the_weights_history(axis, stage, mistake):
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    model = shardwise.parallelize(torch.nn.Linear(4, 4), mesh, **({"zero_stage": stage} if axis == "dp" else {}))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 4)
    for errs in (False, bool(mesh.rank)):
        assert len(set(mesh.everyone.exchange(str(history.of(model.weight)).encode()))) == 1
        if not (errs and mistake == "zero_grad"):
            optimizer.zero_grad()
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)
            loss = model(x).square().mean() / (2 if errs and mistake == "scale" and not is_last else 1)
            if is_last or not (errs and mistake == "backward"):
                loss.backward()
        optimizer.step()
    assert len(set(mesh.everyone.exchange(str(history.of(model.weight)).encode()))) == 2
