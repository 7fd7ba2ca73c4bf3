import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import DTensor, Partial, Replicate, Shard
from shardwise.tensor.core.reading import native_apply
from tests.oracle import check, place, same
from tests.ranks import on_ranks


def twins(mesh, hidden=7):
    """A column-then-row MLP, and the plain one. With 2 hidden units on 3 ranks, a shard is empty."""
    reference = nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 5))
    layouts = {"0": {"weight": Shard(0), "bias": Shard(0)}, "2": {"weight": Shard(1)}}

    def partition(name, module, mesh):
        for key, placement in layouts.get(name, {}).items():
            setattr(module, key, nn.Parameter(shardwise.distribute_tensor(getattr(module, key), mesh, [placement])))

    return shardwise.distribute_module(copy.deepcopy(reference), mesh, partition), reference


def gradients(model):
    return [p.grad for p in model.parameters()]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, factor):
        ctx.save_for_backward(x, scale)
        ctx.factor = factor
        return x**3 * scale * factor

    @staticmethod
    def backward(ctx, g):
        x, scale = ctx.saved_tensors
        assert len(ctx.needs_input_grad) == 3
        return 3 * x**2 * scale * ctx.factor * g, (x**3 * g * ctx.factor).sum(0), None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2), x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, g, _):
        return 2 * g


@on_ranks(3)
def test_custom_functions(mesh):
    x, scale = torch.randn(4, 2, requires_grad=True), torch.randn(2, requires_grad=True)
    check(mesh, lambda x, scale: Cube.apply(x, scale, 0.5), x, scale)
    check(mesh, lambda x: Cube.apply(x, scale.detach(), 2), x)

    def dirty(x):
        y = x.clone()
        before = y.sin().detach()
        return before, DoubleInPlace.apply(y), y.sin()

    check(mesh, dirty, x)


@on_ranks(3)
def test_a_function_that_escapes_the_wrap_raises(mesh):
    x = place(torch.randn(4, 2, requires_grad=True), mesh, Shard(0))
    escaped = native_apply.__get__(None, Cube)(x, torch.ones(2), 1.0)
    with pytest.raises(shardwise.ShardwiseError, match="gradient would be lost"):
        escaped.sum()


@pytest.mark.parametrize("hidden", [7, 2])
@pytest.mark.parametrize("plain_input", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(3)
def test_activation_checkpointing(mesh, reentrant, plain_input, hidden):
    model, reference = twins(mesh, hidden)
    x = torch.randn(2, 5, requires_grad=True)
    mine = x.detach().requires_grad_() if plain_input else place(x, mesh, Shard(0))
    for module, given in ((model, mine), (reference, x)):

        def block(h, module=module):
            h = module(h).unsqueeze(1)
            return F.scaled_dot_product_attention(h, h, h).squeeze(1)

        for _ in range(2):
            h = checkpoint(block, given, use_reentrant=reentrant)
            checkpoint(block, h, use_reentrant=reentrant).square().sum().backward()
    same([mine.grad, gradients(model)], [x.grad, gradients(reference)])


@on_ranks(3)
def test_checkpointing_under_saved_tensor_hooks(mesh):
    def function(x, w):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
            return checkpoint(lambda h: (h @ w).sin(), x.cos(), use_reentrant=False)

    check(mesh, function, torch.randn(4, 2, requires_grad=True), torch.randn(2, 5, requires_grad=True))


@on_ranks(3)
def test_callers_that_bypass_torch_function_keep_the_gradient(mesh):
    def function(x, w):
        with torch._C.DisableTorchFunctionSubclass():
            product = torch.mm(x, w).t()
        return product, torch.as_tensor(x, dtype=torch.float64)

    check(mesh, function, torch.randn(4, 2, requires_grad=True), torch.randn(2, 5, requires_grad=True))


@on_ranks(3)
def test_functional_derivatives_work(mesh):
    x, direction = torch.randn(2, 4, 2)
    results = [
        torch.autograd.functional.jvp(lambda t: (t.t() @ t).sin(), given, direction)
        for given in (place(x, mesh, Shard(0)), x)
    ]
    same(*results)


@on_ranks(3)
def test_requires_grad_as_an_argument(mesh):
    x = place(torch.ones(4, 13), mesh, Shard(0))
    for _ in range(2):
        for made in (torch.ones_like(x, requires_grad=True), x.new_ones((4, 13), requires_grad=True)):
            (made * 2).sum().backward()
            same(made.grad, torch.full((4, 13), 2.0))


@on_ranks(3)
def test_double_backward(mesh):
    def penalty(x, w, v):
        (slope,) = torch.autograd.grad(((x @ w).tanh() @ v).square().sum(), x, create_graph=True)
        return Cube.apply(slope, v[0], 1.0).sum()

    check(mesh, penalty, *(torch.randn(shape, requires_grad=True) for shape in ((2, 4), (4, 5), (5, 4))), atol=1e-3)


@on_ranks(3)
def test_hooks_see_and_replace_global_gradients(mesh):
    seen = []
    for model in twins(mesh):
        log = []
        weight = model[0].weight
        weight.register_hook(lambda g: g / g.abs().sum())
        weight.register_post_accumulate_grad_hook(lambda p, log=log: log.append(p.grad.clone()))
        weight.register_hook(lambda g: g * 100).remove()
        out = model(torch.ones(2, 5))
        out.retain_grad()
        out.register_hook(lambda g: torch.arange(10.0).view(2, 5))
        out.square().sum().backward()
        seen.append([log, out.grad, gradients(model)])
    same(*seen)


@on_ranks(3)
def test_training_after_no_grad_and_unfreezing(mesh):
    results = []
    x = torch.randn(2, 5)
    for model, given in zip(twins(mesh), (place(x, mesh, Replicate()), x)):
        with torch.no_grad():
            model(given)
        model[0].requires_grad_(False)
        model(given).sum().backward()
        model.requires_grad_(True)
        given.requires_grad_()
        for _ in range(2):
            model(given).square().sum().backward()
            given.data = given.data * 2
        results.append([given.grad, gradients(model)])
    same(*results)


@on_ranks(3)
def test_a_gradient_has_its_parameters_layout_and_a_stable_identity(mesh):
    model, _ = twins(mesh)
    model(torch.randn(2, 5)).sum().backward()
    for p in model.parameters():
        assert p.grad is p.grad and p.grad.placements == p.placements
        assert p.is_leaf and p.grad_fn is None and isinstance(p, nn.Parameter)
    weight = model[0].weight
    weight.grad = torch.ones(7, 5)
    assert weight.grad.placements == (Shard(0),)
    same(weight.grad, torch.ones(7, 5))
    with pytest.raises(RuntimeError, match="scalar outputs"):
        model(torch.randn(2, 5)).backward()


@on_ranks(3)
def test_plain_parameters_inside_a_python_function_keep_their_gradient(mesh):
    reference = nn.MultiheadAttention(4, 2)
    model, x = copy.deepcopy(reference), torch.randn(5, 4, 4)
    for module, given in ((model, place(x, mesh, Shard(1))), (reference, x)):
        module(given, given * 2, given * 3)[0].square().sum().backward()
    same(gradients(model), gradients(reference), atol=1e-3)


@on_ranks(3)
def test_a_write_into_a_plain_tensor_keeps_the_gradient(mesh):
    def fill(x):
        plain = torch.zeros(2, 4)
        plain[1] = x * 2
        return plain

    check(mesh, fill, torch.randn(4, requires_grad=True))


@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "product"])
@on_ranks(3)
def test_each_kind_of_partial_has_its_own_gradient(mesh, op):
    terms = torch.randn(3, 4).round().requires_grad_()
    mine = terms[mesh.get_rank()].detach().requires_grad_()
    total = DTensor.from_local(mine, mesh, [Partial(op)])
    want = getattr(terms, {"avg": "mean", "max": "amax", "min": "amin", "product": "prod"}.get(op, op))(0)
    for value in (total, want):
        (value * torch.arange(4.0)).sin().sum().backward()
    same([total, mine.grad], [want, terms.grad[mesh.get_rank()]])


@on_ranks(3)
def test_grad_placements_sum_work_that_differs_by_rank(mesh):
    for placement, unwrap in ((Replicate(), DTensor.to_local), (Shard(0), DTensor.full_tensor)):
        w = place(torch.randn(4, requires_grad=True), mesh, placement)
        (unwrap(w, grad_placements=[Partial()]) * (mesh.get_rank() + 1)).sum().backward()
        same(w.grad, torch.full((4,), 6.0))


@on_ranks(3)
def test_autocast_applies_to_the_local_tensors(mesh):
    model, reference = twins(mesh)
    x = torch.randn(2, 5)
    for _ in range(2):
        with torch.autocast("cpu"):
            got, want = model(x), reference(x)
        assert got.dtype == torch.bfloat16 and model(x).dtype == torch.float32
        same(got, want, rtol=5e-2, atol=2e-2)


@on_ranks(3)
def test_module_conversions_and_copies_keep_parameters_working(mesh):
    model, reference = twins(mesh)
    before = list(model.parameters())
    state = copy.deepcopy(model.state_dict())
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    x = torch.randn(2, 5).double()
    model.double()
    assert all(a is b for a, b in zip(before, model.parameters()))
    reference.double()(x).square().sum().backward()
    for variant in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        variant(x).square().sum().backward()
        same(gradients(variant), gradients(reference))


@on_ranks(3)
def test_a_step_leaves_nothing_for_the_garbage_collector(mesh):
    model, _ = twins(mesh, hidden=11)
    gc.disable()
    try:
        for _ in range(2):  # a miss, then a hit
            hidden = model(torch.randn(2, 5))
            alive = weakref.ref(hidden.to_local())
            model(hidden.view(10).view(2, 5)).sum().backward()
            del hidden
            assert alive() is None
    finally:
        gc.enable()


@on_ranks(2)
def test_a_gradient_edge_gets_the_whole_gradient(mesh):
    def gradients(x, total):
        first, second = (x * 2).unbind(1)
        edges = list(map(torch.autograd.graph.get_gradient_edge, (x, second)))
        return torch.autograd.grad(total(first * second.sin()), edges)

    x = torch.randn(5, 2, requires_grad=True)
    for total in (torch.sum, lambda y: y.full_tensor().sum()):
        same(gradients(place(x, mesh, Shard(0)), total), gradients(x, torch.sum))


@on_ranks(2)
def test_a_plain_output_takes_a_dtensor_as_its_gradient(mesh):
    (model, reference), x, gradient = twins(mesh), torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    for placement in (Shard(0), Replicate(), Partial()):
        given = place(gradient, mesh, placement)
        same(torch.autograd.grad(model(x).full_tensor(), x, given), torch.autograd.grad(reference(x), x, gradient))
        model(x).full_tensor().backward(given)
        reference(x).backward(gradient)
        same(*[[p.grad for p in each.parameters()] for each in (model, reference)])
