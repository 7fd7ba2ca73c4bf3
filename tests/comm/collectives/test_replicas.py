"""An accelerator's plain tensors are compared in the background, once a result that they went into is sent."""

import json
import math
import time
import warnings

import pytest
import torch
from torch import nn

import shardwise
from shardwise import Replicate, Shard
from shardwise.comm.collectives import ledger, rounding, summary
from shardwise.comm.job.faults import DisagreementError
from tests import simulator
from tests.ranks import on_accelerator, on_new_ranks, on_simulator


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_one_row_changed(x, by):
    x[len(x) // 2] += by
    return x


# Each gives different tensors for 0 and 1.
DIFFERENT = {
    "a sign": lambda n: torch.full((4,), 1.0 - 2 * n),
    "a zero": lambda n: torch.tensor(float(n)),
    "every element by 4%": lambda n: drawn(0, 30, 7) * (1 + 0.04 * n),
    "a draw": lambda n: drawn(n, 3, 4).bfloat16(),
    "the order of rows": lambda n: drawn(0, 6, 4).roll(n, 0),
    "one label": lambda n: with_one_row_changed(torch.arange(1000), n),
    "one of many labels": lambda n: with_one_row_changed(torch.arange(200_000), n),
    "the order of many labels": lambda n: torch.arange(200_000).roll(n),
    "two labels that swap": lambda n: torch.arange(200_000).index_put((torch.tensor([3 + n, 4 - n]),), torch.arange(2)),
    "one strided label": lambda n: torch.full((1, 3), n)[:, 1],
    "a mask": lambda n: torch.full((4, 4), -torch.inf).triu(n),
    "a large mask": lambda n: torch.full((200, 200), -torch.inf).triu(50 * n),
    "a row of a large tensor": lambda n: with_one_row_changed(drawn(0, 101, 99), 5.0 * n),
    "the order of a large tensor": lambda n: drawn(0, 128, 128).half().roll(n, 1),
    "a phase": lambda n: torch.tensor([1j**n], dtype=torch.complex64),
}


# So do these, by less than bfloat16 rounds.
SLIGHTLY = {
    "a learning rate": lambda n: torch.tensor(0.1 + 0.001 * n),
    "a factor of 1": lambda n: torch.tensor(1 + 0.01 * n),
    "a scaled batch": lambda n: drawn(0, 30, 7) * (1 + 0.01 * n),
    "one row of a large batch": lambda n: with_one_row_changed(drawn(0, 20_000, 16), drawn(1, 16) * n),
    "a double": lambda n: drawn(0, 9).double() * (1 + 0.001 * n),
}


def values_of(mesh, *tensors, has_bfloat16=False):
    summary._has_bfloat16 = has_bfloat16
    on_device = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=mesh.device).copy_(x) for x in tensors]
    summaries = [summary.Summary([x]) for x in on_device]
    summary.read_arrivals(True)
    return [each.value for each in summaries]


def excess(mesh, first, second, **options):
    """None for equal bits. Up to 1, rounding explains the difference."""
    a, b = values_of(mesh, first, second, **options)
    found = rounding.widest_gap([a], [rounding.Value.from_json(json.loads(json.dumps(b.to_json())))])
    return found and found[0].excess


@on_accelerator(2)
def test_a_summary_shows_a_difference(mesh):
    for name, make in (DIFFERENT | SLIGHTLY).items():
        assert excess(mesh, make(0), make(1), has_bfloat16=name in DIFFERENT) > 1, name
        assert excess(mesh, make(0), make(0).clone()) is None, name
    rate = SLIGHTLY["a learning rate"]
    assert excess(mesh, rate(0), rate(1), has_bfloat16=True) > 1


@on_accelerator(2)
def test_it_shows_one_bit_of_any_element(mesh):
    for dtype in rounding.TOLERANCES:
        for length, index in [(1, 0), (100, 57), (20_001, 0), (20_001, 9_999), (20_001, 20_000)]:
            x = drawn(0, length + 1).to(dtype)[1:]
            other = x.clone()
            other[index:].view(torch.uint8)[0] ^= 1
            assert 0 <= excess(mesh, x, other) <= 1, (dtype, length, index)
    large = drawn(0, 20_001).to(mesh.device)
    shifted, aligned = summary.Summary([large[1:]]), summary.Summary([large[1:].clone()])
    summary.read_arrivals(True)
    assert shifted.value[:2] == aligned.value[:2]


def layers(x, rounded, is_reversed):
    """Two kernels, which add the same terms in other orders and round their partial sums."""
    for seed in range(4):
        terms = list(zip(x.chunk(4, 1), (drawn(seed, 64, 64) / 8).to(x.dtype).chunk(4)))
        total = 0
        for a, b in terms[:: -1 if is_reversed else 1]:
            total = rounded(total + a @ b)
        x = rounded(x + total.tanh())
    return x


@pytest.mark.parametrize("rows", [1, 9, 500])
@on_accelerator(2)
def test_rounding_explains_what_other_kernels_make(mesh, rows):
    def both(dtype, rounded):
        return [layers(drawn(9, rows, 64).to(dtype), rounded, is_reversed) for is_reversed in (False, True)]

    for dtype in rounding.TOLERANCES:
        assert excess(mesh, *both(dtype, lambda x: x)) <= 1, dtype
    assert excess(mesh, *both(torch.float32, lambda x: x.half().float())) <= 1  # as in TF32
    upcast = both(torch.float32, lambda x: x.bfloat16().float())
    assert excess(mesh, *upcast) <= 1
    with torch.autocast(mesh.device_type, torch.bfloat16):
        assert excess(mesh, *[x * math.pi for x in upcast]) <= 1


@pytest.mark.parametrize("length", [1, 50, 500])
@on_accelerator(2)
def test_a_difference_shows_among_any_number_of_entries_that_differ_by_rounding(mesh, length):
    exact, rounded, wrong = values_of(mesh, *[torch.tensor(0.1 + x) for x in (0, 1e-6, 1e-3)])
    own, theirs = ledger.Ledger(0, [0, 1]), ledger.Ledger(1, [0, 1])

    def differences(values):
        for index, value in enumerate(values):
            own.add(1, str, [ledger.Use(exact, str, index)])
            theirs.add(1, str, [ledger.Use(value, str, index)])
        assert own.agrees_with(theirs.head) and theirs.agrees_with(own.head)
        page = ledger.Page(*json.loads(json.dumps(theirs.page(own.page(ledger.Page())))))
        found = [(use.place, gap.excess > 1) for gap, use in own.compare(page.values)]
        assert len(found) <= len(page.values) and (found or not page.values) and not own.is_asking
        return found

    assert differences([exact] * length) == []
    assert differences([wrong] + [rounded] * length) == [(index, not index) for index in range(length + 1)]
    assert differences([exact] * length) == []


@on_accelerator(2)
def test_a_value_may_be_reused_and_not_replaced_by_an_earlier_one(mesh):
    a, b, c, rounded = values_of(mesh, *map(torch.tensor, (1.1, 2.2, 3.3, 1.100001)))
    assert rounding.widest_gap([a, b], [a, a, b]) is None
    assert rounding.widest_gap([a, b], [a, rounded, b])[0].excess <= 1
    assert all(rounding.widest_gap([a, a, b], other)[0].excess > 1 for other in ([a, b, b], [a, c], [a, b, c, c]))


def weight_on(mesh, placements):
    return shardwise.distribute_tensor(torch.ones(4, 4), mesh, placements).requires_grad_()


def own(mesh, number=None):
    return torch.full((4,), 1.0 + (mesh.get_rank() if number is None else number), device=mesh.device)


def settled(mesh):
    ledger.publish()
    mesh.everyone.barrier()
    ledger.check()


@on_simulator(2)
def test_work_of_one_rank_alone_is_not_compared_and_nothing_waits(mesh):
    sharded, whole, same = weight_on(mesh, [Shard(0)]), weight_on(mesh, [Replicate()]), own(mesh, 2)
    mine = own(mesh)
    with simulator.counting() as counts:
        if mesh.get_rank():
            (sharded * mine).to_local()
            (whole.full_tensor() * mine).sum().backward()
            whole.grad = None
        scratch = sharded.detach() * mine
        scratch.t().copy_(sharded.detach())
        reused = sharded * same
        total = (reused + (reused if mesh.get_rank() else sharded * same) + scratch).sum().full_tensor()
        (total + whole.full_tensor().sum()).backward()
        gradient = sharded.grad.full_tensor()
    assert not counts.syncs and total.item() == 16 * 7 and gradient.eq(6).all()
    settled(mesh)


@on_simulator(2, 2)
def test_one_group_may_send_alone_and_a_sum_that_is_never_sent_stays_small(mesh):
    x, same = weight_on(mesh, [Replicate(), Shard(0)]).detach(), own(mesh, 2)
    y = x * same
    if mesh["dp"].get_local_rank():
        y.full_tensor()
    for _ in range(40):
        y = y + x * same
    assert len(y._history.witnesses) <= 32
    assert (y * weight_on(mesh, [Shard(1), Shard(0)])).sum().item() == 16 * 3 * 41
    settled(mesh)


def rounded_apart(mesh):
    """On the last rank only, so that one rank of three finds no difference."""
    factor = torch.full((4,), 0.1 + 1e-6 * (mesh.get_rank() == mesh.size() - 1), device=mesh.device)
    return (weight_on(mesh, [Shard(0)]) * factor).full_tensor()


@on_simulator(3)
def test_other_bits_that_rounding_explains_warn_once_with_their_line(mesh):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            rounded_apart(mesh)
            settled(mesh)
    assert len(caught) == bool(mesh.get_rank())
    assert all(x.category is ledger.RoundingWarning and __file__ in str(x.message) for x in caught)


@pytest.mark.parametrize("mistake", ["a learning rate", "rounding"])
def test_the_thread_asks_for_the_values_and_raises_by_itself(mistake):
    def main():
        simulator.install()
        mesh = shardwise.init_device_mesh(simulator.NAME, (3,))
        x = weight_on(mesh, [Shard(0)])
        if mistake == "rounding":
            warnings.filterwarnings("error", ".*have different bits")
            rounded_apart(mesh)
        else:
            (x * SLIGHTLY[mistake](mesh.get_rank() == 2).to(mesh.device)).full_tensor()
        for _ in range(1200):
            if shardwise.comm.job.world.failure():
                break
            time.sleep(0.05)
        with pytest.raises(DisagreementError) as caught:
            x.full_tensor()
        return str(caught.value)

    expected = "different bits" if mistake == "rounding" else "by about 1.0%"
    assert all(expected in message and __file__ in message for message in on_new_ranks(main, 3))


def in_a_compiled_function(mesh, x):
    return torch.compile(lambda y: x * y.sin(), backend="aot_eager")(own(mesh)).full_tensor()


def in_an_update(mesh, x):
    with torch.no_grad():
        torch._foreach_add_([x], [own(mesh).expand(4, 4)])


def along_the_other_axis(mesh, x):
    rows = shardwise.distribute_tensor(torch.ones(4, 4), mesh, [Shard(0), Shard(1)])
    y = (rows * own(mesh, mesh["dp"].get_local_rank())).sum(1).sqrt()
    return y.sum().full_tensor()


def in_an_adapter(mesh, x):
    weight = nn.Parameter(own(mesh).repeat(500, 1))
    return nn.functional.linear(x, weight).full_tensor()


MISTAKES = {
    "an operand": lambda mesh, x: ((x * own(mesh)).t().sin() + x).full_tensor(),
    "a plain parameter": in_an_adapter,
    "a compiled operand": in_a_compiled_function,
    "an update": in_an_update,
    "an earlier operand again": lambda mesh, x: (x * own(mesh, 0) + x * own(mesh) + x * own(mesh, 1)).full_tensor(),
    "another axis": along_the_other_axis,
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_plain_tensor_that_differs_raises_with_its_line_before_a_save(name, tmp_path):
    shape = (2, 2) if name == "another axis" else (2,)

    def main():
        simulator.install()
        mesh = shardwise.init_device_mesh(simulator.NAME, shape, mesh_dim_names=("dp", "tp")[: len(shape)])
        x = weight_on(mesh, [Shard(0)] * len(shape))
        with pytest.raises(shardwise.ShardwiseError) as caught:
            MISTAKES[name](mesh, x)
            shardwise.save({"x": x}, tmp_path / "saved")
        return str(caught.value)

    for message in on_new_ranks(main, 2 * len(shape)):
        assert "disagree about a plain tensor" in message and __file__ in message
    assert not list(tmp_path.iterdir())


def test_one_rank_does_not_save_a_pretrained_model_after_a_mismatch(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config, make = transformers.LlamaConfig(vocab_size=8, **sizes), transformers.LlamaForCausalLM

    def main():
        simulator.install()
        mesh = shardwise.init_device_mesh(simulator.NAME, (2,), mesh_dim_names=("cp",))
        model = shardwise.parallelize(make(config), mesh)
        (next(model.parameters()).sum() * weight_on(mesh, [Shard(0)]) * mesh.get_rank()).full_tensor()
        with pytest.raises(DisagreementError):
            ledger.settle() if mesh.get_rank() else model.save_pretrained(tmp_path)

    on_new_ranks(main, 2)
    assert not list(tmp_path.iterdir())
