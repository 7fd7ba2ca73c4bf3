"""`torch.func` and forward-mode AD on DTensors give what they give on one device."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad

import shardwise
from shardwise import DTensor, Partial, Replicate, Shard, ShardwiseError
from tests.oracle import kinds, layouts, place, same, values_and_gradients
from tests.ranks import on_accelerator, on_ranks

LABELS = torch.tensor([0, 3, 1, 2, 3])


def written(x, w):
    y = x.clone(memory_format=torch.contiguous_format)
    y.view(-1)[3:9].mul_(2)
    y[1] = w[0]
    return y


def attention(x, w):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True) @ w


FUNCTIONS = {
    "linear": lambda x, w: F.gelu(F.linear(x, w, w[0])),
    "norm": lambda x, w: F.layer_norm(x, (4,), w[0], w[1]) + F.rms_norm(x, (4,)) + x.var(0) + x.norm(),
    "softmax": lambda x, w: (x @ w).softmax(0) + x.logsumexp(1, True),
    "extrema": lambda x, w: x.amax(0) * w.min() + x.max(0)[0] + x.topk(2, 0)[0] + x.sort(0)[0][:2],
    "loss": lambda x, w: F.cross_entropy(x @ w, LABELS.to(x.device), label_smoothing=0.1),
    "lookup": lambda x, w: F.embedding(LABELS.to(x.device), w) * x + x[[4, 0, 0, 1, 2]],
    "views": lambda x, w: torch.cat([x.reshape(4, 5).T, w]).flip(0).cumsum(0),
    "writes": written,
    "attention": attention,
    "convolution": lambda x, w: F.conv1d(x.T[None], w[:, :, None].expand(4, 4, 3), padding=1),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w[0], w[1], training=True),
}


def scalar(f):
    return lambda x, w: f(x, w).sin().sum()


def dual(f, x, w, v):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, v), w)))


def samples(x, v):
    return torch.stack([x, x * v, x + v], 1)


TRANSFORMS = {
    "grad": lambda f, x, w, v: func.grad(scalar(f), (0, 1))(x, w),
    "jvp": lambda f, x, w, v: func.jvp(f, (x, w), (v, v[:4])),
    "dual": dual,
    "vmap": lambda f, x, w, v: func.vmap(lambda one: f(one, w), 1, -1)(samples(x, v)),
    "per sample": lambda f, x, w, v: func.vmap(func.grad(scalar(f), 1), (1, None))(samples(x, v), w),
    "hvp": lambda f, x, w, v: func.jvp(func.grad(lambda x: scalar(f)(x, w)), (x,), (v,)),
    "jacobians": lambda f, x, w, v: (func.jacrev(f)(x, w), func.jacfwd(f)(x, w)),
}


# On one device, backward through these transformed functions raises, or fails `gradcheck`.
WITHOUT_BACKWARD = ("norm", "softmax", "loss", "attention", "batch norm")


def check(mesh, transform, function, most, backward=True):
    """The transform's results, and ordinary autograd's gradients of those."""
    x, w, v = (torch.randn(n, 4, dtype=torch.float64).to(mesh.device) for n in (5, 4, 5))
    operands = x.requires_grad_(backward), w.requires_grad_(backward)

    def run(x, w):
        return TRANSFORMS[transform](function, x, w, v)

    want = values_and_gradients(run, operands)
    cases = list(itertools.product(layouts(x, mesh), repeat=2))
    for case in (cases[index] for index in torch.randperm(len(cases))[:most]):
        try:
            same(values_and_gradients(run, [place(t, mesh, *p) for t, p in zip(operands, case)]), want)
        except Exception as error:
            error.add_note(f"under {transform}, with placements {case}")
            raise


@pytest.mark.parametrize("name", FUNCTIONS)
@on_ranks(2, 2)
def test_transforms_of_operators(mesh, name):
    warnings.simplefilter("ignore")  # of PyTorch's own slow batching rules
    for transform in TRANSFORMS:
        check(mesh, transform, FUNCTIONS[name], most=2, backward=name not in WITHOUT_BACKWARD)


@on_ranks(2)
def test_while_replicas_are_checked(mesh):
    with shardwise.checked():
        check(mesh, "per sample", FUNCTIONS["linear"], most=4)


@on_accelerator(2)
def test_on_an_accelerator(mesh):
    for transform in ("per sample", "jvp"):
        check(mesh, transform, FUNCTIONS["linear"], most=4)


@on_ranks(2)
def test_a_batch_and_a_tangent_travel_as_one_collective_each(mesh):
    x = place(torch.randn(7, 4, 3), mesh, Shard(1))
    with shardwise.trace() as trace:
        func.vmap(DTensor.full_tensor)(x)
    assert kinds(trace) == ["all_gather"]
    with shardwise.trace() as trace:
        func.jvp(DTensor.full_tensor, (x,), (x * 2,))
    assert kinds(trace) == ["all_gather"] * 2


@on_ranks(3)
def test_vmap_over_a_sharded_dim_writes_through(mesh):
    x = torch.randn(4, 2, 3)
    placed = place(x.clone(), mesh, Shard(0))
    same(*[func.vmap(func.vmap(lambda row: row.mul_(2).sum(), 1))(each) for each in (placed, x)])
    same(placed, x)


@pytest.mark.parametrize("transform", TRANSFORMS)
@on_ranks(2)
def test_local_code(mesh, transform):
    def by_hand(x, w):
        if not isinstance(x, DTensor):
            return (x @ w).tanh() + 2 * x @ w + x
        rows, whole = x.redistribute(mesh, [Shard(0)], async_op=True), w.redistribute(mesh, [Replicate()])
        local = rows.to_local() @ whole.to_local(grad_placements=[Partial()])
        doubled = shardwise.local_map(lambda a, b: 2 * a @ b, [Shard(0)])(rows, whole)
        mean = DTensor.from_local(x.full_tensor(grad_placements=[Partial()]), mesh, [Partial("avg")], shape=x.shape)
        return DTensor.from_local(local.tanh(), mesh, [Shard(0)], shape=x.shape) + doubled + mean

    check(mesh, transform, by_hand, most=2)


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient

    jvp = backward


@on_ranks(2)
def test_a_function_of_the_users(mesh):
    warnings.simplefilter("ignore")
    for transform in ("dual", "jvp", "per sample"):
        check(mesh, transform, lambda x, w: Cube.apply(x @ w), most=3)


@on_ranks(2)
def test_randomness_under_vmap(mesh):
    x = torch.ones(3, 4, 50)
    for randomness in ("same", "different"):
        results = []
        for each in (place(x, mesh, Shard(1)), x):
            torch.manual_seed(1)
            results.append(func.vmap(func.grad(lambda one: F.dropout(one).sum()), randomness=randomness)(each))
        same(*results)
    with pytest.raises(ShardwiseError, match="randomness"):
        func.vmap(F.dropout)(place(x, mesh, Shard(1)))


@on_ranks(2)
def test_what_cannot_be_followed_names_the_transform(mesh):
    x = place(torch.randn(4, 4), mesh, Shard(1))
    for name, call in [
        ("vmap", lambda: func.vmap(lambda row: row.nonzero())(x)),
        ("vmap", lambda: func.vmap(lambda row: shardwise.distribute_tensor(row, mesh))(torch.ones(2, 2))),
        ("jvp", lambda: func.jvp(lambda t: DTensor.from_local(t.to_local(), mesh, [Partial("max")]), (x,), (x,))),
        ("functionalize", lambda: func.functionalize(torch.sin)(x)),
        ("linearize", lambda: func.linearize(torch.sin, x)),
        ("linearize", lambda: func.linearize(lambda t: (x @ t).full_tensor(), torch.ones(4))),
    ]:
        with pytest.raises(ShardwiseError, match=f"torch.func.{name}"):
            call()
    same(x.sum(), x.full_tensor().sum())


def test_transforms_of_plain_tensors_still_compile():
    per_sample, x = func.vmap(func.grad(lambda row: row.sin().sum())), torch.randn(3, 2)
    layer = torch.nn.Linear(2, 2, bias=False)
    lending = torch.compile(lambda w: func.functional_call(layer, {"weight": w}, (x,)), backend="eager", fullgraph=True)
    same(lending(torch.eye(2)), x)
    same(torch.compile(per_sample, backend="eager", fullgraph=True)(x), x.cos())


def normalized_twice(x):
    running = torch.zeros(4), torch.ones(4)
    with forward_ad.dual_level():
        F.batch_norm(forward_ad.make_dual(x, x + 1), *running, training=True)
        return tuple(forward_ad.unpack_dual(F.batch_norm(forward_ad.make_dual(x, x + 1), *running)))


@on_ranks(2)
def test_derivatives_that_requires_grad_does_not_show(mesh):
    x = F.pad(torch.randn(2, 4), (0, 0, 0, 2))  # one shard is all zeros, where a norm has no second derivative
    for function in (
        func.jacfwd(func.jacfwd(torch.norm)),
        func.hessian(lambda x: func.vmap(torch.norm, 1)(x).sum()),
        lambda x: func.jvp(lambda x: torch.normal(x, x.exp()) * x, (x,), (x + 1,)),
        lambda x: func.jvp(lambda x: x.std(0), (x * 0,), (x,)),
        normalized_twice,
    ):
        sharded = place(x, mesh, Shard(0))
        torch.manual_seed(0)
        want = function(x)
        torch.manual_seed(0)
        same(function(sharded), want)


@on_ranks(2)
def test_draws_under_vmap_follow_the_memory_of_the_whole_batch(mesh):
    draws = {
        "like": torch.randn_like,
        "like, transposed": lambda one: torch.rand_like(one.T),
        "normal": lambda one: one.normal_(),
        "coins": lambda one: (one * 2).bernoulli_(0.5),
        "dropout": F.dropout,
        "alpha": lambda one: F.alpha_dropout(one, training=True),
        "dropout, transposed": lambda one: F.dropout(one.T),
    }
    for name, randomness, dim, sharded in itertools.product(draws, ("same", "different"), range(3), range(3)):
        results = []
        for x in (place(torch.ones(3, 5, 6), mesh, Shard(sharded)), torch.ones(3, 5, 6)):
            torch.manual_seed(1)
            results.append({f"{name} {randomness} {dim} {sharded}": func.vmap(draws[name], dim, 0, randomness)(x)})
        same(*results)
