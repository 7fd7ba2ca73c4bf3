import contextlib
import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from tests.models import zoo
from tests.models.compare import check_generation, check_training, twins
from tests.oracle import kinds, same
from tests.ranks import on_ranks

WIDTH = 6


def mesh_of(**sizes):
    return shardwise.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@shardwise.register_expert_stack
class Stack(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count
        self.up, self.down = nn.Parameter(torch.randn(count, WIDTH, 5)), nn.Parameter(torch.randn(count, 5, WIDTH))
        self.bias = nn.Parameter(torch.randn(count, WIDTH))

    def forward(self, tokens, choices, weights):
        result = torch.zeros_like(tokens)
        for number in range(self.count):
            rows, slots = self.kept(*torch.where(choices == number))
            output = (tokens[rows] @ self.up[number]).tanh() @ self.down[number] + self.bias[number]
            result = result.index_add(0, rows, output * weights[rows, slots, None])
        return result

    def kept(self, rows, slots):
        return rows, slots


class LimitedStack(Stack):
    def kept(self, rows, slots):
        return rows[:4], slots[:4]


class NoisyStack(Stack):
    def __init__(self, count, rate=0.1):
        super().__init__(count)
        self.rate = rate

    def forward(self, tokens, choices, weights):
        return F.dropout(super().forward(tokens, choices, weights), self.rate, self.training)


class Listed(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH)) for _ in range(count)
        )

    def forward(self, tokens, choices, weights):
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(choices == number)
            if rows.numel():
                result.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return result


class Masked(Listed):
    def forward(self, tokens, choices, weights):
        result = torch.zeros_like(tokens)
        for slot in range(2):
            for number, expert in enumerate(self.experts):
                mask = choices[:, slot] == number
                if mask.any():
                    result[mask] += weights[mask, slot].unsqueeze(-1) * expert(tokens[mask])
        return result


class Mixture(nn.Module):
    """Never chooses the experts in `shunned`."""

    def __init__(self, kind=Stack, count=4, shunned=(), shift=0):
        super().__init__()
        self.router, self.mixture, self.shift = nn.Linear(WIDTH, count, bias=False), kind(count), shift
        self.register_buffer("handicap", torch.tensor([-99.0 * (number in shunned) for number in range(count)]))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = (self.router(tokens) + self.handicap).softmax(-1).topk(2)
        mixed = self.mixture(tokens, choices + self.shift, weights).view_as(x)
        return {"loss": (x + mixed).square().mean(), "choices": choices}


def batches(rows=3):
    return [{"x": torch.randn(rows, 5, WIDTH)} for _ in range(2)]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"ep": 4}, {"activation_checkpointing": True}),  # a rank with no expert, and no rows either
        ({"dp": 2, "ep": 2}, {}),
        ({"ep": 2, "tp": 2}, {"sequence_parallel": True}),
        ({"cp": 2, "ep": 2}, {}),
        ({"dp_replicate": 2, "tp": 2}, {}),
    ],
    ids=str,
)
@on_ranks(4)
def test_mixtral_equals_one_process(sizes, options):
    model, reference = twins(zoo.build("mixtral", num_hidden_layers=1), mesh_of(**sizes), **options)
    batch = zoo.batch("mixtral")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no sharding rule")
        check_training(model, reference, [batch, zoo.batch("mixtral")])
    check_generation(model, reference, {"input_ids": batch["input_ids"][:, :4]}, max_new_tokens=2, min_new_tokens=2)


@pytest.mark.parametrize("kernel", ["eager", "batched_mm"])
@on_ranks(2, names=("ep",))
def test_each_kernel_of_transformers_and_the_balancing_loss(mesh, kernel):
    reference = zoo.build("mixtral", num_hidden_layers=1, output_router_logits=True, router_aux_loss_coef=0.5)
    reference.set_experts_implementation(kernel)
    check_training(*twins(reference, mesh), [zoo.batch("mixtral")])


@on_ranks(2, names=("ep",))
def test_lora_on_the_experts(mesh):
    import peft

    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    reference = peft.get_peft_model(zoo.build("mixtral", num_hidden_layers=1), config)
    check_training(*twins(reference, mesh), [zoo.batch("mixtral")])


@pytest.mark.parametrize(("rows", "shunned"), [(3, ()), (3, (2, 3)), (1, (0,))])
@on_ranks(2, names=("ep",))
def test_ranks_may_send_or_receive_no_tokens(mesh, rows, shunned):
    check_training(*twins(Mixture(shunned=shunned), mesh), batches(rows))


@on_ranks(2, names=("ep",))
def test_exactly_the_tokens_of_other_ranks_experts_travel(mesh):
    model, reference = twins(Mixture(), mesh)
    x, me = torch.randn(4, 5, WIDTH), mesh.get_rank()
    owners = reference(x)["choices"].chunk(2)
    with shardwise.trace() as trace:
        model(x)
    arriving, returning = (owners[1 - me] // 2 == me).sum(), (owners[me] // 2 != me).sum()
    assert "all_gather" not in kinds(trace)
    received = [collective.bytes_received for collective in trace.collectives if collective.kind == "all_to_all"]
    assert received == [arriving * WIDTH * 4, returning * WIDTH * 4]
    assert model.mixture.up.to_local().shape == (2, WIDTH, 5)


@on_ranks(2, 2, names=("dp", "ep"))
def test_dp_shards_within_a_ranks_only_expert(mesh):
    model, reference = twins(Mixture(count=2), mesh)
    assert model.mixture.up.to_local().shape == (1, WIDTH // 2, 5)
    check_training(model, reference, batches())


@on_ranks(2, names=("ep",))
def test_double_backward_and_a_copy_of_the_model(mesh):
    model, reference = twins(Mixture(), mesh)
    x, results = torch.randn(3, 5, WIDTH), []
    for each in (copy.deepcopy(model), reference):
        (gradient,) = torch.autograd.grad(each(x)["loss"], each.router.weight, create_graph=True)
        gradient.square().sum().backward()
        results.append([parameter.grad for parameter in each.parameters()])
    same(*results)


@pytest.mark.parametrize("kind", ["Listed", "Masked", "LimitedStack", "NoisyStack"])
@on_ranks(2, names=("ep",))
def test_other_experts_are_sharded_in_place(mesh, kind):
    with pytest.warns(UserWarning, match="no stack of experts"):
        model, reference = twins(Mixture(globals()[kind], shunned=(1,)), mesh)
    assert max(model.parallel_plan.bytes_per_rank) == sum(p.nbytes for p in reference.parameters()) // 2
    check_training(model, reference, batches())


class Unregistered(nn.Module):
    """The same stack, with no promise. `treat` gets all the outputs of one expert."""

    treat = staticmethod(lambda output: output)

    def __init__(self, count):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(count, WIDTH, 5)), nn.Parameter(torch.randn(count, 5, WIDTH))

    def forward(self, tokens, choices, weights):
        result = torch.zeros_like(tokens)
        for number in range(len(self.up)):
            rows, slots = torch.where(choices == number)
            output = self.treat((tokens[rows] @ self.up[number]).tanh() @ self.down[number])
            kept = slice(len(output))
            result = result.index_add(0, rows[kept], output * weights[rows[kept], slots[kept], None])
        return result


HALF = 48
TREATMENTS = {
    "row-wise": lambda output: output,
    "a capacity that is a product": lambda output: output[: 2 * HALF],
    "a capacity that is parsed": lambda output: output[: int("96")],
    "a capacity that is a share": lambda output: output[: len(output) * 3 // 4],
    "centred": lambda output: output - output.mean(0),
    "centred if crowded": lambda output: output - output.mean(0) if len(output) > 2 * HALF else output,
    "a running sum": lambda output: output.cumsum(0) / 100,
}


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
@pytest.mark.parametrize("dim", ["ep", "dp", "cp"])
@on_ranks(2)
def test_a_stack_that_is_not_known_to_be_row_wise_gives_the_right_values(dim):
    mesh = mesh_of(**{dim: 2})
    for name, treat in TREATMENTS.items():
        reference = Mixture(Unregistered, count=2)
        reference.mixture.treat = treat
        with pytest.warns(UserWarning, match="register_expert_stack") if dim == "ep" else contextlib.nullcontext():
            model, _ = twins(reference, mesh)
        x, results = torch.randn(4, 60, WIDTH), []  # each rank alone has more tokens than the capacity
        for each in (model, reference):
            (loss := each(x)["loss"]).backward()
            results.append({name: [loss, *(parameter.grad for parameter in each.parameters())]})
        same(*results)


@shardwise.register_expert_stack
class Recomputing(Stack):
    def forward(self, tokens, choices, weights):
        return checkpoint(super().forward, tokens, choices, weights, use_reentrant=False)


@on_ranks(2, names=("ep",))
def test_a_stack_that_recomputes_sees_the_ranks_own_experts_in_backward(mesh):
    model, reference = twins(Mixture(Recomputing), mesh)
    assert len(model.mixture.up.to_local()) == 2
    check_training(model, reference, batches())


@shardwise.register_expert_stack
class Scheduled(Stack):
    rate = 0.0

    def forward(self, tokens, choices, weights):
        return F.dropout(super().forward(tokens, choices, weights), self.rate)


@pytest.mark.parametrize("mode", ["exact", "shard", "counter"])
@pytest.mark.parametrize("sizes", [{"dp": 4}, {"ep": 2, "tp": 2}], ids=str)
@on_ranks(4)
def test_dropout_that_is_turned_on_later_raises(sizes, mode):
    (model, reference), x = twins(Mixture(Scheduled), mesh_of(**sizes)), torch.randn(4, 5, WIDTH)
    previous = shardwise.set_random_mode(mode)
    try:
        same(model(x), reference(x))
        model.eval().mixture.rate = 0.1
        with pytest.raises(shardwise.ShardwiseError, match=r"Scheduled .* now draws random numbers"):
            model(x)
    finally:
        shardwise.set_random_mode(previous)


@shardwise.register_expert_stack
class Disturbed(Stack):
    has_company = False

    def forward(self, tokens, choices, weights):
        if self.has_company:
            (thread := threading.Thread(target=torch.rand, args=[1])).start()
            thread.join()
        return super().forward(tokens, choices, weights)


@on_ranks(2, 2, names=("ep", "tp"))
def test_another_thread_may_draw_while_the_experts_run(mesh):
    model, reference = twins(Mixture(Disturbed), mesh)
    model.mixture.has_company = mesh.rank == 1
    check_training(model, reference, batches())


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.known, self.limited = Mixture(), Mixture(LimitedStack)

    def forward(self, x):
        return {"loss": self.known(x)["loss"] + self.limited(x)["loss"]}


@on_ranks(2, names=("ep",))
def test_known_and_other_stacks_in_one_model(mesh):
    with pytest.warns(UserWarning, match="limited.mixture is left out, because its kept is not that of Stack"):
        model, reference = twins(Both(), mesh)
    assert [len(each.mixture.up.to_local()) for each in (model.known, model.limited)] == [2, 4]
    check_training(model, reference, batches())


@on_ranks(2, names=("ep",))
def test_a_kernel_of_the_users_that_is_chosen_afterwards_sees_all_tokens(mesh):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    def centred(self, tokens, choices, weights):
        return type(self).forward.__wrapped__(self, tokens - tokens.mean(0), choices, weights)

    model, reference = twins(zoo.build("mixtral", num_hidden_layers=1), mesh)
    ALL_EXPERTS_FUNCTIONS["centred"] = centred
    try:
        model.config._experts_implementation = reference.config._experts_implementation = "centred"
        check_training(model, reference, [zoo.batch("mixtral")])
    finally:
        del ALL_EXPERTS_FUNCTIONS["centred"]


@pytest.mark.parametrize("axis", ["dp", "ep"])
@on_ranks(2)
def test_a_hook_inside_stock_experts_sees_all_tokens(axis):
    batch, totals = zoo.batch("mixtral"), []
    for model in twins(zoo.build("mixtral", num_hidden_layers=1), mesh_of(**{axis: 2})):
        seen = []
        hook = lambda _, args, y, seen=seen: seen.append(float(y.detach().abs().sum()))  # noqa: E731
        model.model.layers[0].mlp.experts.act_fn.register_forward_hook(hook)
        model(**batch)
        totals.append(torch.tensor(sum(seen)))
    same(*totals)


@on_ranks(2, names=("ep",))
def test_a_choice_of_no_expert_is_refused_on_every_rank(mesh):
    model = shardwise.parallelize(Mixture(shift=-1, shunned=(2, 3)), mesh)
    with pytest.raises(IndexError, match="outside 0 to 3"):
        model(torch.randn(1, 5, WIDTH))


class SpareStack(Stack):
    def __init__(self, count):
        super().__init__(count)
        self.spare = nn.Parameter(torch.ones(count, 2))


@on_ranks(4)
def test_an_unused_parameter_has_no_gradient_on_a_rank_without_experts():
    model, reference = twins(Mixture(SpareStack, count=3), mesh_of(ep=4))
    x = torch.randn(3, 5, WIDTH)
    for each in (model, reference):
        each(x)["loss"].backward()
    assert model.mixture.spare.grad is None
    same(*[[p.grad for p in each.parameters()] for each in (model, reference)])


@on_ranks(4, names=("dp",))
def test_more_ranks_than_experts_each_hold_an_equal_share(mesh):
    model, reference = twins(zoo.build("mixtral", num_hidden_layers=1, num_local_experts=2), mesh)
    stack = model.model.layers[0].mlp.experts.gate_up_proj
    assert stack.to_local().numel() * 4 == stack.numel()
    check_training(model, reference, [zoo.batch("mixtral")])
