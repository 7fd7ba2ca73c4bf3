"""`autograd.Function`s that work on raw memory, with a rule and without."""

import contextlib
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import Partial, Replicate, Shard, ShardwiseError
from shardwise.tensor.core import history
from shardwise.tensor.core.gathering import GatherWarning
from tests import raw_kernels, simulator
from tests.oracle import check, kinds, place, same
from tests.ranks import on_ranks, on_simulator
from tests.raw_kernels import FlashAttention, LinearCrossEntropy, LossOptions, SiLUMul, fresh, launch


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@on_ranks(2, 2)
def test_a_function_with_a_rule_runs_on_the_shards(mesh):
    warnings.simplefilter("error", GatherWarning)
    kernel = fresh(SiLUMul)
    shardwise.register_rule(kernel, "...,...->...")
    check(mesh, lambda a, b: kernel.apply(a, b, 2.0), leaf(1, 6), leaf(1, 6), most=20)
    a, b = (place(leaf(4, 6), mesh, Shard(0), Shard(1)) for _ in range(2))
    with shardwise.trace() as trace, shardwise.checked(), shardwise.strict():
        out = kernel.apply(a, b)
        out.backward(out.detach())
    assert not trace.collectives and raw_kernels.launches[-2:] == [(2, 3)] * 2
    assert history.of(out) == history.of(kernel.apply(a, b)) != history.of(kernel.apply(a * 2, b))


@on_ranks(2, 2)
def test_parentheses_keep_query_heads_with_their_key_head(mesh):
    warnings.simplefilter("error", GatherWarning)
    kernel = fresh(FlashAttention)
    shardwise.register_rule(kernel, "b_(hg)_,b_h_,b_h_->b_(hg)_")
    tensors = leaf(2, 3, 6, 4), leaf(2, 3, 2, 4), leaf(2, 3, 2, 4)
    check(mesh, lambda *qkv: kernel.apply(*qkv, True), *tensors, most=25)
    with shardwise.trace() as trace:
        kernel.apply(*(place(x, mesh, Shard(0), Shard(2)) for x in tensors), True)
    assert not trace.collectives and raw_kernels.launches[-1] == (1, 3, 3, 4)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@on_ranks(3)
def test_a_fused_loss_is_a_sum_over_the_rows_of_each_rank(mesh, reduction):
    warnings.simplefilter("error", GatherWarning)
    kernel = fresh(LinearCrossEntropy)

    def mean(hidden, weight, options):
        total, _ = kernel.apply(hidden, weight, LossOptions(options.targets, "sum"))
        return total / (options.targets != -100).sum(), None

    formulas = {"sum": "n_,__,n->", "none": "n_,__,n->n", "mean": mean}
    shardwise.register_rule(kernel, lambda hidden, weight, options: formulas[options.reduction], summed="n")
    tensors = leaf(4, 3), leaf(5, 3), torch.tensor([1, -100, 4, 0])  # the last rank has no row
    check(mesh, lambda x, w, targets: kernel.apply(x, w, LossOptions(targets, reduction))[0], *tensors, most=15)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        launch(lambda x: x * 2, [x], [x])
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@pytest.mark.filterwarnings("ignore::shardwise.tensor.core.gathering.GatherWarning")
@pytest.mark.parametrize("rule", ["i_->i_", None])
@on_ranks(3)
def test_a_write_reaches_the_operand_in_any_layout(mesh, rule):
    kernel = fresh(Double)
    shardwise.register_rule(kernel, lambda x: rule)

    def doubled(x):
        x = x * 1
        assert kernel.apply(x) is x
        return x

    check(mesh, doubled, leaf(4, 5))
    with torch.inference_mode():
        check(mesh, doubled, torch.randn(4, 5))


class Clip(torch.autograd.Function):
    """It does not tell autograd of its write. Only the last rows hold a value that it changes."""

    @staticmethod
    def forward(ctx, x, beside, limit):
        launch(lambda x: x.clamp(max=limit), [x], [x])
        return beside + x


@on_ranks(3)
def test_so_does_a_write_to_raw_memory_or_it_raises(mesh):
    def clipped(x, beside):
        x = x * 1
        return kernel.apply(x, beside, 17.0), x

    x, kernel = torch.arange(20.0).view(4, 5), fresh(Clip)
    shardwise.register_rule(kernel, "i_,i_->i_")
    check(mesh, clipped, x, torch.ones(4, 5))

    kernel = fresh(Clip)
    shardwise.register_rule(kernel, "i_,i_->i_")
    columns, whole = place(x.clone(), mesh, Shard(1)), torch.ones(4, 5)
    kernel.apply(columns, whole, 100.0)
    with pytest.raises(ShardwiseError, match="mark_dirty") if mesh.rank < 2 else contextlib.nullcontext():
        kernel.apply(columns, whole, -1.0)  # the last rank has no row


@on_simulator(2)
def test_only_the_first_call_waits_for_the_device_to_look_for_such_writes(mesh):
    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x + y

    shardwise.register_rule(Add, "i_,i_->i_")
    x, y = place(torch.ones(4, 2), mesh, Shard(0)), torch.ones(4, 2, device=mesh.device)
    Add.apply(x, y)
    with simulator.counting() as counts:
        out = Add.apply(x, y)
    assert not counts.syncs and out.sum().item() == 16


@on_ranks(3)
def test_a_kernel_without_a_rule_gets_whole_operands_and_warns_once(mesh):
    kernel, targets = fresh(LinearCrossEntropy), torch.tensor([1, -100, 4, 0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(mesh, lambda x, w, t: kernel.apply(x, w, LossOptions(t))[0], leaf(4, 3), leaf(5, 3), targets, most=15)
    (message,) = [str(x.message) for x in caught if x.category is GatherWarning]
    assert "LinearCrossEntropy has no sharding rule" in message and "register_rule" in message


@pytest.mark.parametrize("way", ["address", "array", "dlpack", "extension"])
@on_ranks(2)
def test_every_way_to_memory_leads_to_whole_operands_and_unmarked_writes_come_back(mesh, way):
    opened = {
        "address": raw_kernels.memory,
        "array": lambda x: torch.from_numpy(x.numpy()),
        "dlpack": torch.from_dlpack,
        "extension": lambda x: torch.from_dlpack(torch._C._to_dlpack(x)),
    }[way]

    class Noise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            noise = torch.rand(())
            opened(x).add_(noise)

    want = torch.randn(4, 3)
    x = place(want.clone(), mesh, Shard(0))
    with torch.random.fork_rng(), pytest.warns(GatherWarning):
        Noise.apply(x)
    Noise.apply(want)
    same(x, want)


@on_ranks(2)
def test_a_backward_alone_may_need_memory_also_under_a_checkpoint(mesh):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert x.data_ptr() % 4 == 0  # looking at an address does not gather
            ctx.save_for_backward(x)
            ctx.twos = torch.full_like(x, 2)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            out = torch.empty_like(gradient)
            launch(lambda a, b, c: a * b * c, [gradient, *ctx.saved_tensors, ctx.twos], [out])
            return out

    with shardwise.trace() as trace:
        Square.apply(place(leaf(4, 2), mesh, Shard(0)))
    assert kinds(trace) == []
    with pytest.warns(GatherWarning, match="Square"):
        check(mesh, lambda x: checkpoint(Square.apply, x, use_reentrant=False), leaf(4, 2))


@on_ranks(2)
def test_a_kernel_that_has_written_is_not_started_again(mesh):
    class Late(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return raw_kernels.memory(x.add_(1)).clone()

    with pytest.raises(ShardwiseError, match=r"Late.forward wrote .* register_rule\(Late"):
        Late.apply(place(torch.zeros(4), mesh, Shard(0)))


@on_ranks(2)
def test_an_error_of_the_function_itself_gathers_nothing(mesh):
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            raise ValueError("its own")

    for placement in (Shard(0), Partial(), Replicate()):
        x = place(torch.zeros(4), mesh, placement)
        with shardwise.trace() as trace, pytest.raises(ValueError, match="its own"):
            Broken.apply(x)
        assert not trace.collectives


@on_ranks(2)
def test_parentheses_need_a_size(mesh):
    kernel = fresh(SiLUMul)
    shardwise.register_rule(kernel, "(ab),(ab)->(ab)")
    with pytest.raises(ValueError, match="does not tell the size of a"):
        kernel.apply(place(leaf(4), mesh, Shard(0)), leaf(4))


@on_ranks(2, 2)
def test_a_function_that_draws_must_say_so_and_follows_the_random_mode(mesh):
    class Noise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return x + scale * torch.rand_like(x) if scale else x.clone()

    x = shardwise.zeros(2, 8, device_mesh=mesh, placements=[Shard(0), Replicate()])
    shardwise.register_rule(Noise, "...->...")
    Noise.apply(x, 0.0)
    with pytest.raises(shardwise.ShardwiseError, match="draws=True"):
        Noise.apply(x, 1.0)
    shardwise.register_rule(Noise, "...->...", draws=True)
    want = torch.rand(2, 8, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(mesh.rank)
    with pytest.warns(UserWarning, match="gathers"):
        same(Noise.apply(x, 1.0), want)
    previous = shardwise.set_random_mode("shard")
    try:
        torch.manual_seed(0)
        rows = mesh.everyone.exchange(Noise.apply(x, 1.0).to_local().numpy().tobytes(), "of rows")
    finally:
        shardwise.set_random_mode(previous)
    assert rows[0] == rows[1] != rows[2] == rows[3]


class AddsUnmarked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.add_(1) * 2


@on_ranks(2)
def test_an_unmarked_write_in_inference_mode_reaches_a_view_that_needed_communication(mesh):
    shardwise.register_rule(AddsUnmarked, "i->i")
    with torch.inference_mode():
        x = place(torch.zeros(12), mesh, Shard(0))
        view = x.view(3, 4)
        AddsUnmarked.apply(x)
        same(view, torch.ones(3, 4))


class AddsUnseen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.data.add_(1) * 2


@on_ranks(2)
def test_a_write_to_a_shards_raw_memory_outdates_views_and_gathers(mesh):
    def reads_twice(x, weight):
        x = x * 1
        before = (x @ weight).detach()
        AddsUnseen.apply(x)
        return before + x @ weight

    shardwise.register_rule(AddsUnseen, "...->...")
    x = place(torch.zeros(12), mesh, Shard(0))
    view = x.view(3, 4)
    for count in (1.0, 2.0):
        AddsUnseen.apply(x)
        same(view, torch.full((3, 4), count))
    check(mesh, reads_twice, leaf(4, 6), torch.randn(6, 40))
