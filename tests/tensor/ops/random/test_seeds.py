"""On an accelerator each rank draws for its own shard: alike on replicas, apart across shards, and with no message."""

import contextlib
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import Partial, Replicate, Shard
from shardwise.checkpoint.state import random_state
from shardwise.comm.collectives.group import Group
from shardwise.tensor.ops.random import seeds
from shardwise.tensor.ops.random.stream import first_rank_stream
from tests import simulator
from tests.oracle import place, same, whole
from tests.ranks import on_accelerator, on_new_ranks, on_ranks, on_simulator
from tests.simulator import counting


def attention(x, **options):
    """With equal scores and one-hot values, the result is the weights after dropout. `x` has 2 * 16 * 16 elements."""
    query = x.unflatten(1, (2, 16, 16)) * 0
    value = query + torch.eye(16, device=x.device)
    return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5, **options).flatten(1)


DRAWS = {
    "dropout": F.dropout,
    "dropout_": lambda x: F.dropout(x * 1, inplace=True),
    "dropout1d": lambda x: F.dropout1d(x[..., None])[..., 0],
    "alpha_dropout": lambda x: F.alpha_dropout(x, training=True),
    "attention": attention,
    "rand_like": torch.rand_like,
    "normal": lambda x: torch.normal(x, x),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "initialiser": lambda x: nn.init.kaiming_uniform_(torch.empty_like(x)),
}


def ones(mesh, *placements, rows=4):
    return place(torch.ones(rows, 512, device=mesh.device), mesh, *placements)


def on_all_ranks(x, mesh):
    """Each rank's own copy of the whole value, on the host."""
    local = x.detach().full_tensor()[None]
    return shardwise.DTensor.from_local(local, mesh, [Shard(0)] * mesh.ndim).full_tensor().cpu()


def agreed(x, mesh):
    copies = on_all_ranks(x, mesh)
    assert (copies == copies[0]).all()
    return copies[0]


def assert_independent(rows):
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.25  # 5.6 standard deviations for 512 elements


@contextlib.contextmanager
def messages():
    sent, exchange = [], Group.exchange
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "exchange", lambda *args, **kwargs: sent.append(args) or exchange(*args, **kwargs))
        yield sent


@contextlib.contextmanager
def mode(name):
    previous = shardwise.set_random_mode(name)
    try:
        yield
    finally:
        shardwise.set_random_mode(previous)


@on_accelerator(2, 2)
def test_replicas_agree_and_shards_and_successive_draws_do_not(mesh):
    torch.manual_seed(mesh.rank)
    for draw in DRAWS.values():
        rows = []
        for placements in ([Shard(0), Replicate()], [Partial(), Shard(0)], [Replicate()] * 2):
            torch.rand(1 + 100 * mesh.rank, device=mesh.device)  # the ranks' own batches
            rows.append(agreed(draw(ones(mesh, *placements)), mesh))
        rows.append(agreed(draw(ones(mesh, Shard(0), Shard(0), rows=2)), mesh))  # with empty shards
        assert_independent(torch.cat(rows))


@on_accelerator(2, 2)
def test_meshes_through_one_rank_draw_apart_and_rows_follow_their_seeds(mesh):
    def draws(*names):
        return [F.dropout(ones(mesh[name], Replicate(), rows=1)).to_local() for name in names]

    assert_independent(torch.cat(draws("tp", "dp", "tp", "dp", "dp", "tp")).cpu())
    for seed, are_equal in ((7, True), (mesh.rank, False)):
        torch.manual_seed(seed)
        rows = shardwise.DTensor.from_local(*draws("tp"), mesh, [Shard(0)] * 2).full_tensor()
        assert rows[0].equal(rows[1]) and rows[2].equal(rows[3]) and rows[0].equal(rows[2]) == are_equal
    for _ in range(2):  # one row draws more than the other
        agreed(F.dropout(ones(mesh, Replicate(), Replicate())), mesh)
        draws(*["tp"] * mesh.get_local_rank("dp"))


@on_simulator(2)
def test_a_steady_draw_costs_its_shard_and_no_message(mesh):
    x = ones(mesh, Shard(0), rows=8).requires_grad_()
    F.dropout(x)
    for name, draw in DRAWS.items():
        with messages() as sent, counting() as counts:
            torch.rand(3, device=mesh.device)
            draw(x)
        assert not (sent or counts.syncs or counts.collectives), name
        assert max(counts.allocations) <= x.to_local().nbytes, name
    with counting() as counts:
        F.dropout(x)
    assert counts.kernels == ["native_dropout"]


@on_accelerator(2)
def test_seeding_repeats_the_draws_and_a_saved_state_continues_them(mesh):
    x, module = ones(mesh, Replicate()), torch.get_device_module(mesh.device)

    def draws(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return agreed(torch.cat([F.dropout(x), attention(x)]), mesh)

    first, other = draws(0), draws(1 - mesh.rank)
    assert_independent(torch.cat([first, other]))
    assert draws(mesh.rank).equal(first)
    state, later = module.get_rng_state(mesh.device), draws()
    for is_new_process in (False, True):
        if is_new_process:
            seeds.forget()
        module.set_rng_state(state, mesh.device)
        assert draws().equal(later)
    generator = torch.Generator(mesh.device if mesh.device.type == "cuda" else "cpu")
    made = [agreed(x.clone().normal_(generator=generator.manual_seed(s + mesh.rank)), mesh) for s in (3, 3, 4)]
    assert made[0].equal(made[1]) and not made[0].equal(made[2])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("entered", [False, True])
@on_accelerator(2)
def test_checkpointing_draws_the_same_masks_again(mesh, reentrant, entered):
    torch.manual_seed(mesh.rank)
    for step, placement in enumerate([Shard(0), Replicate(), Shard(0), Replicate()]):
        x = ones(mesh, placement).requires_grad_()
        if step == 3:
            torch.manual_seed(1 - mesh.rank)
        with messages() as sent:
            with first_rank_stream(mesh, mesh.device, None) if entered else contextlib.nullcontext():
                y = checkpoint(lambda x: F.dropout(x) * attention(x.detach()), x, use_reentrant=reentrant)
            y = checkpoint(F.dropout, y, use_reentrant=reentrant)
            y.sum().backward()
        assert step in (0, 3) or len(sent) == entered
        same(agreed(x.grad, mesh), agreed(y, mesh))  # it is linear in x, which is 1


@on_accelerator(2)
def test_a_parallelized_step_sends_one_message_and_resumes(mesh):
    mesh = shardwise.init_device_mesh(mesh.device, (2,), mesh_dim_names=("tp",))
    model = nn.Sequential(nn.Dropout(), nn.Linear(8, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 8), nn.Dropout())
    model, x = shardwise.parallelize(model.to(mesh.device), mesh), torch.ones(4, 8, device=mesh.device)
    module, states, outputs = torch.get_device_module(mesh.device), [], []
    torch.manual_seed(mesh.rank)

    for _ in range(5):
        states.append(module.get_rng_state(mesh.device))
        with messages() as sent:
            outputs.append(whole(model(x)))
        agreed(shardwise.DTensor.from_local(outputs[-1], mesh, [Replicate()]), mesh)
    assert len(sent) <= 1 and not outputs[3].equal(outputs[4])
    seeds.forget()
    module.set_rng_state(states[3], mesh.device)
    same([model(x), model(x)], outputs[3:], rtol=0, atol=0)


@pytest.mark.parametrize("are_seeded_apart", [False, True])
@on_accelerator(2, 2)
def test_draws_on_crossing_meshes_resume_from_a_checkpoint(mesh, are_seeded_apart, tmp_path):
    operands = [ones(mesh, Shard(0), Replicate()), ones(mesh["tp"], Shard(0)), ones(mesh["dp"], Replicate())]

    def steps():
        return [F.dropout(x).to_local().cpu() for _ in range(2) for x in operands]

    torch.manual_seed(mesh.rank * are_seeded_apart)
    steps()
    shardwise.save({"x": operands[0]}, tmp_path)
    later = steps()
    shardwise.load({"x": operands[0]}, tmp_path)
    same(steps(), later, rtol=0, atol=0)


@pytest.mark.parametrize("entered", [False, True])
@on_accelerator(2, 2)
def test_going_back_to_a_state_repeats_the_draws_on_crossing_meshes(mesh, entered):
    operands = [ones(mesh["tp"], Shard(0)), ones(mesh, Shard(0), Replicate()), ones(mesh["dp"], Replicate())]
    module = torch.get_device_module(mesh.device)

    def steps():
        with first_rank_stream(mesh, mesh.device, None) if entered else contextlib.nullcontext():
            results = [F.dropout(operands[0])]
        for x in operands * 2:
            x = x.detach().requires_grad_()
            results.append(checkpoint(F.dropout, x, use_reentrant=False))
            same(torch.autograd.grad(results[-1].sum(), x)[0], results[-1])
        return [agreed(x, x.device_mesh) for x in results]

    torch.manual_seed(mesh.rank)
    _, state, later = steps(), module.get_rng_state(mesh.device), steps()
    for _ in range(2):
        module.set_rng_state(state, mesh.device)
        same(steps(), later, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["shard", "counter", "exact"])
@on_accelerator(2, 2)
def test_a_generators_state_alone_resumes_them_or_starts_a_new_stream(mesh, mode):
    operands, device = (
        [ones(mesh, Shard(0), Replicate()), ones(mesh["tp"], Shard(0))],
        torch.get_device_module(mesh.device),
    )

    def steps():
        return [agreed(F.dropout(x), x.device_mesh) for _ in range(2) for x in operands]

    previous = shardwise.set_random_mode(mode)
    try:
        torch.manual_seed(0)
        earlier, state, later = steps(), device.get_rng_state(mesh.device), steps()
        seeds.forget()  # as in a new process
        device.set_rng_state(state, mesh.device)
        resumed = steps()
    finally:
        shardwise.set_random_mode(previous)
    assert_independent(torch.cat([x[:1] for x in earlier + resumed]))
    assert mode == "shard" or all(map(torch.equal, resumed, later))


@on_accelerator(2)
def test_replicas_whose_memory_differs_draw_one_mask(mesh):
    local = torch.ones(16, 16, device=mesh.device)
    x = shardwise.DTensor.from_local(local, mesh, [Replicate()])
    x._local = local.t() if mesh.rank else local
    agreed(F.dropout(x), mesh)
    assert F.dropout(x.t()).stride() == (1, 16)


@on_accelerator(2)
def test_attention_over_a_sharded_sequence_drops_what_its_gradient_drops(mesh):
    query = place(torch.zeros(1, 2, 32, 32, device=mesh.device), mesh, Shard(2))
    value = place(torch.eye(32, device=mesh.device).repeat(1, 2, 1, 1).requires_grad_(), mesh, Shard(2))
    weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5, is_causal=True)
    weights.sum().backward()
    same(value.grad[..., 0], weights.sum(2))
    kept = whole(weights).cpu() * torch.arange(1, 33)[:, None] / 2
    same(kept, kept.round().clamp(0, 1).tril())
    assert 0.4 < kept.sum() / (32 * 33) < 0.6


@on_accelerator(2)
def test_the_exact_mode_gives_the_draws_of_one_process(mesh):
    with mode("exact"):
        for draw in (F.dropout, torch.rand_like, DRAWS["dropout_"]):
            x, results = ones(mesh, Shard(1)), []
            for operand in (x, x.full_tensor()):
                torch.manual_seed(3)
                results.append(draw(operand))
            same(*results, rtol=0, atol=0)


@on_ranks(3)
def test_a_rank_outside_the_mesh_keeps_its_plain_draws_in_step(mesh):
    pair = shardwise.DeviceMesh("cpu", [2, 1])
    with mode("shard"):
        for draw in (*DRAWS.values(), lambda x: torch.native_dropout(x, 0.5, True)[0]):
            x = draw(shardwise.ones(4, 512, device_mesh=pair, placements=[Shard(0)], requires_grad=True))
            assert_independent(agreed(x.redistribute(mesh, [Replicate()]), mesh))
            agreed(shardwise.DTensor.from_local(torch.rand(3), mesh, [Replicate()]), mesh)


@on_ranks(2)
def test_compiled_code_draws_for_its_shard_at_each_call(mesh):
    def dropped(x):
        return torch.native_dropout(F.dropout(x), 0.5, True)[0]

    compiled = torch.compile(lambda x: (dropped(x), attention(x)), backend="aot_eager", fullgraph=True)
    with mode("shard"):
        for placement in (Shard(0), Replicate()):
            x = ones(mesh, placement).requires_grad_()
            torch.manual_seed(mesh.rank)
            results = [*compiled(x), *compiled(x)]
            assert_independent(agreed(torch.cat(results), mesh))
            torch.manual_seed(mesh.rank)
            same(results[0], dropped(x))
            same(torch.autograd.grad(results[0].sum(), x)[0], results[0])


@pytest.mark.parametrize("dim", range(3))
@on_ranks(3)
def test_compiled_attention_runs_the_kernel_that_eager_code_runs(mesh, dim):
    """Sharded by batch, which leaves a rank none; by grouped heads; and by position."""

    def block(query, key, value, bias):
        causal = F.scaled_dot_product_attention(query, key, value, dropout_p=0.5, is_causal=True, enable_gqa=True)
        return causal, F.scaled_dot_product_attention(query, query, query[..., :4], bias, 0.5)

    def attend(*operands):
        with torch.autocast("cpu", enabled=dim == 0):
            return *block(*operands), *checkpoint(block, *operands, use_reentrant=False)

    plain = [torch.randn(2, 7, heads, 8).transpose(1, 2) for heads in (6, 2, 2)]
    operands = [*(place(x, mesh, Shard(dim)).requires_grad_() for x in plain), torch.randn(7, 7, requires_grad=True)]
    torch.compiler.reset()
    runs = []
    with mode("shard"):
        for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
            torch.manual_seed(mesh.rank)
            results = [*function(*operands), *function(*operands)]
            runs.append([results, torch.autograd.grad(sum(x.float().sin().sum() for x in results), operands)])
        same(runs[1][0], whole(runs[0][0]), rtol=0, atol=0)
        same(runs[1][1], whole(runs[0][1]), **({"rtol": 2**-6, "atol": 2**-4} if dim == 0 else {}))  # in bfloat16
    with pytest.raises(shardwise.ShardwiseError, match="compiled in the random mode"):
        function(*operands)


@on_accelerator(2)
def test_the_entry_of_a_model_mends_seeding_on_one_rank(mesh):
    x = ones(mesh, Replicate())
    for rank in (0, 1):
        F.dropout(x)
        if mesh.rank == rank:
            torch.manual_seed(9)
        with first_rank_stream(mesh, mesh.device, None):
            inside = F.dropout(x)
        assert_independent(agreed(torch.cat([inside, F.dropout(x)]), mesh))


@on_accelerator(2)
def test_loading_the_generator_of_only_some_ranks(mesh):
    """As in a job that has grown."""
    x, saved = ones(mesh, Replicate()), random_state.capture([mesh.device])
    F.dropout(x)
    random_state.restore({} if mesh.rank else saved, [mesh.device])
    agreed(F.dropout(x), mesh)


def _seed_at_other_draws(x, rank, restore):
    for step in range(2):
        if step == rank:
            torch.manual_seed(5)
        F.dropout(x)


def _seed_before_an_entry(x, rank, restore):
    if rank:
        torch.manual_seed(5)
    F.dropout(x)


def _draw_alone(x, rank, restore):
    if not rank:
        F.dropout(x)


def _restore_a_state_that_was_given_up(x, rank, restore):
    torch.manual_seed(5)
    F.dropout(x)
    if rank:
        restore()
    F.dropout(x)


def _restore_a_state_from_before_an_entry(x, rank, restore):
    with first_rank_stream(x.device_mesh, x.device, None):
        F.dropout(x)
    if rank:
        restore()
    F.dropout(x)


@pytest.mark.parametrize(
    "mistake",
    [
        _seed_at_other_draws,
        _seed_before_an_entry,
        _draw_alone,
        _restore_a_state_that_was_given_up,
        _restore_a_state_from_before_an_entry,
    ],
)
@on_accelerator(2)
def test_ranks_whose_draws_would_differ_raise(mesh, mistake):
    x, module = ones(mesh, Replicate()), torch.get_device_module(mesh.device)
    torch.manual_seed(mesh.rank)
    F.dropout(x)
    state = module.get_rng_state(mesh.device)
    with pytest.raises(shardwise.ShardwiseError, match="not at the same random draw"):
        mistake(x, mesh.rank, lambda: module.set_rng_state(state, mesh.device))
        with first_rank_stream(mesh, mesh.device, None):
            pass
    agreed(F.dropout(x), mesh)


@on_accelerator(2)
def test_all_ranks_may_go_back_to_any_state(mesh):
    x, module, states = ones(mesh, Replicate()), torch.get_device_module(mesh.device), []
    torch.manual_seed(mesh.rank)
    for step in range(4):
        F.dropout(x)
        states.append(module.get_rng_state(mesh.device))
        with first_rank_stream(mesh, mesh.device, None):
            F.dropout(x)
        if step == 1:
            torch.manual_seed(7 + mesh.rank)
    for state in states:
        module.set_rng_state(state, mesh.device)
        agreed(F.dropout(x), mesh)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_a_recomputation_in_another_mode_raises(mesh, reentrant):
    y = checkpoint(F.dropout, ones(mesh, Shard(0)).requires_grad_(), use_reentrant=reentrant)
    with mode("counter"), pytest.raises(shardwise.ShardwiseError, match="after backward"):
        y.sum().backward()


def draw_on_two_models_of_gpu():
    simulator.install()
    mesh = shardwise.init_device_mesh(simulator.NAME, (2,))
    properties = types.SimpleNamespace(multi_processor_count=108 + 24 * mesh.rank)
    torch.get_device_module(mesh.device).get_device_properties = lambda device: properties
    F.dropout(ones(mesh, Shard(0)))
    for name, placement in (("shard", Replicate()), ("exact", Shard(0))):
        with mode(name), pytest.raises(shardwise.ShardwiseError, match="different models of GPU"):
            F.dropout(ones(mesh, placement))
    with mode("counter"):
        agreed(F.dropout(ones(mesh, Replicate())), mesh)


def test_replicas_on_different_models_of_gpu_need_the_counter_mode():
    on_new_ranks(draw_on_two_models_of_gpu, 2)
