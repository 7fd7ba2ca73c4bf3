import copy
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise.models.ep import expert_stacks
from tests.models import zoo
from tests.models.compare import check_generation, check_training, twins
from tests.oracle import kinds, same
from tests.ranks import on_ranks

WIDTH = 6


def mesh_of(**sizes):
    return shardwise.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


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
def test_dp_cuts_within_a_ranks_only_expert(mesh):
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


def test_each_setting_of_a_class_gets_its_own_trial():
    stacks = nn.ModuleList([NoisyStack(3, rate=0.0), NoisyStack(3)])
    assert expert_stacks.find(stacks) == [stacks[0]]


CAPACITY = 300


@pytest.mark.parametrize(
    "kept",
    [
        lambda self, rows, slots: (rows[:64], slots[:64]),
        lambda self, rows, slots: (rows[:CAPACITY], slots[:CAPACITY]),
        lambda self, rows, slots: (rows[: self.limit], slots[: self.limit]),
        lambda self, rows, slots: (rows[: self.config.limit_of_config], slots[: self.config.limit_of_config]),
        lambda self, rows, slots, limit=5000: (rows[:limit], slots[:limit]),
    ],
    ids=["constant", "global", "attribute", "config", "default"],
)
def test_the_trial_exceeds_a_large_capacity(kept):
    limited, unlimited = type("Limited", (Stack,), {"kept": kept})(3), Stack(3)
    for stack in (limited, unlimited):
        stack.limit, stack.config = 1000, types.SimpleNamespace(limit_of_config=2000)
    assert expert_stacks.find(nn.ModuleList([limited, unlimited])) == [unlimited]


def test_the_trial_of_a_stack_leaves_no_trace():
    model, state = Mixture().eval(), torch.get_rng_state()
    assert expert_stacks.find(model) == [model.mixture]
    assert not model.mixture.training and torch.equal(state, torch.get_rng_state())


@on_ranks(2, names=("ep",))
def test_a_choice_of_no_expert_is_refused_on_every_rank(mesh):
    model = shardwise.parallelize(Mixture(shift=-1, shunned=(2, 3)), mesh)
    with pytest.raises(IndexError, match="outside 0 to 3"):
        model(torch.randn(1, 5, WIDTH))


class RecordingStack(Stack):
    def forward(self, tokens, choices, weights):
        self.load = weights.sum()
        return super().forward(tokens, choices, weights)


def test_a_module_that_keeps_more_than_its_parameters_is_no_stack():
    plain, scaled, varied = Stack(4), Stack(4), Stack(4)
    scaled.register_buffer("scale", torch.ones(4))
    varied.activations = nn.ModuleList([nn.ReLU(), nn.Tanh(), nn.Tanh(), nn.ReLU()])
    assert expert_stacks.find(nn.ModuleList([plain, scaled, varied, RecordingStack(4)])) == [plain]
