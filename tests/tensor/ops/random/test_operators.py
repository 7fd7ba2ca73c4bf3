"""Random operators give the bits of one process, and leave the generator where it would be."""

import contextlib
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import Partial, Replicate, Shard
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.tensor.api import placing
from shardwise.tensor.ops.random import exact
from tests.oracle import place, same, values_and_gradients, whole
from tests.ranks import on_ranks

LAYOUTS = [
    (Replicate(), Replicate()),
    (Shard(0), Shard(0)),  # some pieces are empty
    (Shard(2), Shard(1)),
    (Partial(), Shard(1)),
]
FILLS = {
    "uniform": lambda x: x.uniform_(-2, 3),
    "normal": lambda x: x.normal_(1, 2),
    "random": lambda x: x.random_(3, 50),
    "cauchy": lambda x: x.cauchy_(),
    "log_normal": lambda x: x.log_normal_(0, 0.5),
    "geometric": lambda x: x.geometric_(0.2),
    "exponential": lambda x: x.exponential_(2),
    "bernoulli": lambda x: x.bernoulli_(0.3),
}
DROPOUTS = [F.dropout, F.alpha_dropout, F.feature_alpha_dropout, F.dropout1d]
FUNCTIONS = {
    "rand_like": torch.rand_like,
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.cfloat),
    "randint_like": lambda x: [torch.randint_like(x, 9), torch.randint_like(x, -4, 4, dtype=torch.int8)],
    "bernoulli": lambda x: [torch.bernoulli(x / 8), torch.bernoulli(x.double() / 8), torch.bernoulli(x.detach(), 0.5)],
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(x[0].detach() / 8),
    "normal": lambda x: [torch.normal(x, 2.0), torch.normal(1.0, x), torch.normal(x[0], x), torch.normal(x)],
    "dropout": lambda x: [dropout(x, p, True) for dropout in DROPOUTS for p in (0.25, 1.0)],
    "dropout_": lambda x: [dropout(x * 1, 0.25, True, True) for dropout in DROPOUTS],
    "native_dropout": lambda x: [torch.native_dropout(x, 0.25, train) for train in (True, False)],
    "rrelu": lambda x: [F.rrelu(x - 4, training=t, inplace=i) for t in (True, False) for i in (True, False)],
    "poisson": torch.poisson,
    "multinomial": lambda x: torch.multinomial(x[0], 2),
    "gamma": lambda x: torch.distributions.Gamma(x, 1.0).rsample(),
}


def seeded(function, *args):
    """The result, and the generator's state afterwards."""
    torch.manual_seed(5)
    return whole(function(*args)), torch.get_rng_state()


def identical(got, want):
    same(got, want, rtol=0, atol=0)


@contextlib.contextmanager
def counter_mode():
    previous = shardwise.set_random_mode("counter")
    try:
        yield
    finally:
        shardwise.set_random_mode(previous)


@pytest.mark.parametrize("name", FILLS)
@on_ranks(2, 2)
def test_fills_through_any_view(mesh, name):
    def fill(x, view):
        FILLS[name](view(x))
        return x

    for view in (lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[1:, :, ::2], lambda x: x[2, 1, 3]):
        want = seeded(fill, torch.zeros(3, 5, 7), view)
        for placements in LAYOUTS:
            identical(seeded(fill, place(torch.zeros(3, 5, 7), mesh, *placements), view), want)


@pytest.mark.parametrize("name", FUNCTIONS)
@on_ranks(2, 2)
def test_functions_and_their_gradients(mesh, name):
    x = torch.randint(1, 8, (3, 5, 7)).float().requires_grad_()
    for function in (FUNCTIONS[name], lambda x: FUNCTIONS[name](x.transpose(0, 2))):
        (values, gradients), state = seeded(values_and_gradients, function, [x])
        for placements in LAYOUTS:
            got, got_state = seeded(values_and_gradients, function, [place(x, mesh, *placements)])
            identical([got[0], got_state], [values, state])
            same(got[1], gradients)


@on_ranks(3)
def test_factories_and_initialisers(mesh):
    for ours, theirs in ((shardwise.rand, torch.rand), (shardwise.randn, torch.randn)):
        for placement in (Shard(1), Partial()):
            identical(
                seeded(lambda f=ours, p=placement: f(4, 7, device_mesh=mesh, placements=[p])), seeded(theirs, 4, 7)
            )
    names = ["uniform_", "normal_", "trunc_normal_", "xavier_normal_", "kaiming_uniform_", "orthogonal_"]
    for initialise in [*(getattr(nn.init, name) for name in names), lambda x: nn.init.sparse_(x, 0.5)]:
        weights = (nn.Parameter(place(torch.zeros(7, 5), mesh, Shard(0))), nn.Parameter(torch.zeros(7, 5)))
        identical(*(seeded(initialise, weight) for weight in weights))


@pytest.mark.parametrize("shape", [(262_147,), (300_001, 1), (523, 517), (2, 3, 50_021)], ids=str)
@on_ranks(3)
def test_large_tensors_are_drawn_in_batches(mesh, shape):
    cases = [(name, torch.float32) for name in FILLS]
    cases += [("normal", torch.bfloat16), ("normal", torch.float64), ("normal", torch.cfloat), ("uniform", torch.half)]
    for index, (name, dtype) in enumerate(cases):
        x = shardwise.empty(shape, dtype=dtype, device_mesh=mesh, placements=[Shard(index % len(shape))])
        (got, state), (want, want_state) = seeded(FILLS[name], x), seeded(FILLS[name], torch.empty(shape, dtype=dtype))
        assert torch.equal(got, want) and torch.equal(state, want_state), (name, dtype)


@on_ranks(2)
def test_pieces_of_several_runs_in_bounded_memory(mesh):
    shape = (2048, 1024)
    interleaved = tuple(
        shardings.join([((), 4), (shardings.chunked(size // 4, mesh.grid, (0,)), size // 4)]) for size in shape
    )
    for dim in (0, 1):
        x = placing.place(
            torch.empty(shape), mesh, Layout.replicated(mesh.grid, shape).with_sharding(dim, interleaved[dim])
        )
        assert torch.equal(*(seeded(torch.Tensor.normal_, y)[0] for y in (x, torch.empty(shape))))
    sizes = []
    exact.shard(x._spec, lambda batch: sizes.append(batch.numel()) or batch, True)
    assert sum(sizes) == math.prod(shape) and max(sizes) <= 2**18


@pytest.mark.parametrize("explicit", [False, True])
@on_ranks(3, transport=("shm", "gloo"))
def test_ranks_with_their_own_seeds_use_the_first_and_keep_their_own(mesh, explicit):
    def draws(x, seed):
        generator = torch.Generator().manual_seed(seed) if explicit else torch.manual_seed(seed)
        options = {"generator": generator} if explicit else {}
        made = [x.uniform_(**options).clone(), torch.bernoulli(x, **options), torch.poisson(x, **options)]
        return made, generator.get_state()

    for placement in (Replicate(), Shard(0)):
        got, state = draws(place(torch.zeros(7, 4), mesh, placement), mesh.rank)
        want, first_state = draws(torch.zeros(7, 4), 0)
        identical(got, want)
        assert torch.equal(state, torch.manual_seed(mesh.rank).get_state() if mesh.rank else first_state)


@on_ranks(3)
def test_a_rank_outside_the_mesh_stays_in_step(mesh):
    pair = shardwise.DeviceMesh("cpu", [2, 1])

    def ours():
        return F.dropout(shardwise.randn(5, 7, device_mesh=pair, placements=[Shard(0)])).redistribute(mesh, [Shard(1)])

    identical(seeded(ours), seeded(lambda: F.dropout(torch.randn(5, 7))))


@on_ranks(2)
def test_dropout_does_not_communicate_and_returns_its_input_when_off(mesh):
    pending, cut = place(torch.ones(2, 3, 4), mesh, Partial()), place(torch.ones(2, 3, 4), mesh, Shard(2))
    state = torch.get_rng_state()
    with shardwise.trace() as trace:
        for dropout in DROPOUTS * 2:
            assert dropout(pending, 0.0, True) is pending and dropout(pending, 0.5, False) is pending
        assert torch.equal(state, torch.get_rng_state())
        assert all(dropout(cut, 0.5, True).placements == (Shard(2),) for dropout in DROPOUTS)
    assert not trace.collectives


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3)
def test_checkpointing_draws_the_same_mask_again(mesh, reentrant):
    start, results = torch.randn(2, 9, requires_grad=True), []
    for x, seed in ((place(start, mesh, Shard(0)), mesh.rank), (start, 0)):
        torch.manual_seed(seed)
        y = checkpoint(lambda x: F.dropout(F.dropout(x).sin()), x, use_reentrant=reentrant)
        F.dropout(y).square().sum().backward()
        results.append([y, x.grad])
    same(*results)


@on_ranks(2)
def test_meta_tensors_draw_nothing(mesh):
    x = shardwise.distribute_tensor(torch.empty(10**6, 10**5, device="meta"), mesh, [Shard(0)])
    state = torch.get_rng_state()
    for result in (nn.init.kaiming_uniform_(x), F.dropout(x), torch.randn_like(x), torch.bernoulli(x)):
        assert (result.is_meta, result.shape, result.placements) == (True, x.shape, (Shard(0),))
    assert torch.equal(state, torch.get_rng_state())


@on_ranks(2, 2)
def test_counter_mode_is_the_same_on_any_mesh(mesh):
    x = torch.randint(1, 8, (3, 5, 7)).float()
    with counter_mode():
        for function in (*FILLS.values(), *FUNCTIONS.values()):
            want = seeded(function, place(x, mesh["tp"], Shard(1)))
            for placements in LAYOUTS[:3]:
                identical(seeded(function, place(x, mesh, *placements)), want)


@on_ranks(2)
def test_counter_mode_has_pytorchs_distributions(mesh):
    x = shardwise.empty(2, 40_000, device_mesh=mesh, placements=[Shard(0)])
    for name, fill in FILLS.items():
        with counter_mode():
            first, second = whole(fill(x)), whole(fill(x))
        ours, theirs = first.flatten().sort().values, fill(torch.empty(80_000)).sort().values
        gap = torch.searchsorted(ours, theirs) - torch.searchsorted(theirs, theirs)
        assert gap.abs().max() / 80_000 < 0.01, name  # Kolmogorov-Smirnov, at a level of 0.001
        ranks = torch.searchsorted(ours, torch.stack([first[0], first[1], second[0], first[0].roll(1)])).float()
        assert (ranks.corrcoef() - torch.eye(4)).abs().max() < 0.02, name


@on_ranks(2)
def test_bad_arguments_and_modes_are_refused(mesh):
    x = place(torch.full((4,), 2.0), mesh, Shard(0))
    for bad in (lambda: x.uniform_(1, 0), lambda: torch.bernoulli(x), lambda: torch.normal(x, -x)):
        with pytest.raises(RuntimeError):
            bad()
        with counter_mode(), pytest.raises(RuntimeError):
            bad()
    with pytest.raises(ValueError, match="'exact' or 'counter'"):
        shardwise.set_random_mode("fast")
    with counter_mode(), pytest.raises(shardwise.ShardwiseError, match=r"only ranks \[1\]"):
        shardwise.set_random_mode(["exact", "counter"][mesh.rank])
        x.normal_()
    identical(x, torch.full((4,), 2.0))


@on_ranks(2)
def test_the_counter_mode_is_suggested_once(mesh):
    x = shardwise.empty(1000, device_mesh=mesh, placements=[Shard(0)])
    exact._discarded = exact._HINT_AFTER - 600
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            x.uniform_()
    assert ["set_random_mode" in str(warning.message) for warning in caught] == ([] if mesh.rank else [True])


@on_ranks(2)
def test_dropout_after_a_copy_of_an_image_with_channels_last(mesh):
    copies = [
        lambda x: torch.cat([x, x], 1),
        lambda x: torch.cat([x, x.contiguous()]),
        lambda x: torch.cat([x.mT, x.mT]),
        *(lambda x, mode=mode: F.pad(x, (1, 1, 1, 0), mode) for mode in ("constant", "reflect", "circular")),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.pixel_unshuffle(x, 2),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: x.roll(1, 3),
        lambda x: x.roll(0, 3),
        lambda x: torch.cat([x, x[:0]]),
        lambda x: F.glu(x, 1),
    ]

    def dropped(x):
        return [F.dropout(copy(x.contiguous(memory_format=torch.channels_last))) for copy in copies]

    x = torch.randn(2, 8, 4, 6)
    for dim in (0, 1, 3):
        same(seeded(dropped, place(x, mesh, Shard(dim))), seeded(dropped, x))
