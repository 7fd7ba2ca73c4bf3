"""ZeRO stages and selective checkpointing: the same values, for other costs."""

import collections
import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from shardwise import ShardwiseError, parallelize
from tests.fsdp.common import gradients, weights
from tests.models import zoo
from tests.models.compare import check_training, twins
from tests.oracle import kinds, same
from tests.planner.common import batch_of, llama
from tests.ranks import on_accelerator, on_ranks


def blocks():
    return nn.Sequential(*[nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)) for _ in range(3)])


def check_stage(mesh, stage, **options):
    model, reference = twins(blocks().to(mesh.device), mesh, zero_stage=stage, **options)
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.01, eps=1e-3) for each in (model, reference)]
    for _ in range(3):
        microbatches = torch.randn(4, 3, 5).to(mesh.device)
        with shardwise.trace() as trace:
            for each, optimizer in zip((model, reference), optimizers):
                for x in microbatches:
                    each(x).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        counts = collections.Counter(kinds(trace))
        assert (counts["all_gather"], counts["reduce_scatter"]) == {1: (3, 3), 2: (3, 12), 3: (24, 12)}[stage]
    same(weights(model), weights(reference))
    assert all(not state["exp_avg"].placements[0].is_replicate() for state in optimizers[0].state.values())


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("checkpointing", [False, "selective"])
@on_ranks(3, names=("dp",))
def test_what_a_step_of_four_microbatches_sends(mesh, stage, checkpointing):
    check_stage(mesh, stage, activation_checkpointing=checkpointing)


@pytest.mark.parametrize("stage", [1, 2])
@on_accelerator(2, 2, names=("dp", "dp_replicate"))
def test_on_an_accelerator(mesh, stage):
    check_stage(mesh, stage, activation_checkpointing="selective")


@pytest.mark.parametrize(("name", "other", "stage"), [("llama", "tp", 1), ("gpt2", "cp", 2), ("mixtral", "ep", 1)])
@on_ranks(2, 2)
def test_beside_the_other_dims(mesh, name, other, stage):
    mesh = shardwise.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", other))
    reference = zoo.build(name)
    with warnings.catch_warnings(action="error", category=FutureWarning):  # Transformers has renamed its switch
        model, reference = twins(reference, mesh, zero_stage=stage, activation_checkpointing="selective")
    assert f"zero_stage={stage}" in str(model.parallel_plan)
    check_training(model, reference, [zoo.batch(name) for _ in range(2)])


@on_ranks(2, 2)
def test_checkpointing_behind_frozen_embeddings(mesh):
    reference = zoo.build("llama").requires_grad_(False)
    reference.model.layers[1].self_attn.requires_grad_()
    check_training(*twins(reference, mesh, activation_checkpointing=True), [zoo.batch("llama")])


@on_ranks(2, names=("dp",))
def test_hooks_see_each_backward_in_stage_1(mesh):
    model, reference = twins(blocks(), mesh, zero_stage=1)
    microbatches, results = torch.randn(3, 4, 5), []
    for each in (model, reference):
        seen = []
        each[0][0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        each[1][0].weight.register_post_accumulate_grad_hook(lambda p, seen=seen: seen.append(p.grad.clone()))
        mask = each[2][0].weight.register_hook(torch.zeros_like)
        for x in microbatches:
            each(x).square().sum().backward()
            mask.remove()
        results.append((seen, [p.grad for p in each.parameters()]))
    same(*results)


@on_ranks(2, names=("dp",))
def test_an_optimizer_in_backward_steps_once_for_all_microbatches(mesh):
    model, reference = twins(blocks(), mesh)
    for parameter in (*model.parameters(), *reference.parameters()):
        optimizer = torch.optim.SGD([parameter], lr=0.3)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
    x = torch.randn(8, 5)
    shardwise.forward_backward(model, x, 2, lambda model, x: model(x).square().mean())
    reference(x).square().mean().backward()
    same(weights(model), weights(reference))


class OnRawMemory(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            values, slope = (getattr(x, "to_local", x.detach)().detach().numpy() for x in (p, p.grad))
            values -= 0.1 * slope


@on_ranks(2, names=("dp",))
def test_kept_weights_follow_every_change(mesh):
    model, reference = twins(blocks(), mesh, zero_stage=1)
    x, other, results = torch.randn(4, 5), blocks().state_dict(), []
    for each in (model, reference):
        each(x).sum().backward()
        OnRawMemory(each.parameters(), {}).step()
        stepped = each(x)
        each.load_state_dict(other)
        results.append((stepped, each(x), pickle.loads(pickle.dumps(each))(x)))
    same(*results)


@on_ranks(2, names=("tp",))
def test_refusals(mesh):
    for options, message in [
        ({"zero_stage": 0}, "dp_replicate"),
        ({"zero_stage": 2}, "named 'dp'"),
        ({"activation_checkpointing": "some"}, "selective"),
    ]:
        with pytest.raises(ShardwiseError, match=message):
            parallelize(blocks(), mesh, **options)


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2, 2)
def test_backward_repeats_no_product_and_no_attention(mesh, compiled):
    reference, ids, calls = zoo.build("llama", num_hidden_layers=1), torch.randint(3, 50, (2, 6)), {}
    reference(input_ids=ids, labels=ids).loss.backward()
    for choice in ("selective", True) if compiled else ("selective", True, False):
        model = parallelize(copy.deepcopy(reference), mesh["tp"], activation_checkpointing=choice)
        if compiled:
            torch.compiler.reset()
            layer = model.model.layers[0]
            model.model.layers[0] = torch.compile(layer, backend="aot_eager")
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        with Count() as count:
            loss.backward()
        same(list(gradients(model).values()), list(gradients(reference).values()))
        calls[choice] = [count.calls[x] for x in ("mm", "_scaled_dot_product_flash_attention_for_cpu", "silu")]
    assert calls["selective"] == [16, 0, 1] and calls[True][0] > 16 and calls[True][1:] == [1, 1]
    assert compiled or calls[False] == [16, 0, 0]


class Awkward(nn.Module):
    """Writes to its products, draws in attention and after it, fills a cache, and runs a backward of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.cache = nn.Linear(4, 4, bias=False), nn.Linear(4, 4), {}

    def forward(self, x):
        if not self.cache:
            self.cache["turn"] = torch.ones(4, 4) @ torch.eye(4)
        turn = self.second.weight.detach().new_ones(4, 4).tril() @ self.cache["turn"]
        h = self.first(x).relu_()
        h = F.scaled_dot_product_attention(h[:, None], h[:, None], h[:, None], dropout_p=0.3)[:, 0]
        (slope,) = torch.autograd.grad(self.second(h).sin().sum(), h, create_graph=True)
        return F.dropout(self.second(h + slope) @ turn / 8).tanh()


@pytest.mark.parametrize("ranks", ["dp", "tp"])
@on_ranks(2, 2)
def test_a_block_that_makes_reuse_hard(mesh, ranks):
    model, reference = twins(nn.Sequential(Awkward(), Awkward()), mesh[ranks], activation_checkpointing="selective")
    x = torch.randn(4, 3, 4)
    for each in (model, reference):
        torch.manual_seed(1)
        for block in each:
            block.cache.clear()
        loss = each(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    same(gradients(model), gradients(reference))


@pytest.mark.parametrize("names", [("dp", "tp"), ("pp", "dp")])
@on_ranks(2, 2)
def test_resharding_gathers_and_reduces_for_each_microbatch(names):
    mesh = shardwise.init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    (model, reference), x = twins(blocks(), mesh), torch.randn(8, 5)
    counts = []
    for reshard in False, True:
        with shardwise.trace() as trace:
            shardwise.forward_backward(model, x, 4, lambda model, x: model(x).square().mean(), reshard=reshard)
        reference(x).square().mean().backward()
        same(gradients(model), gradients(reference))
        counts.append(sum(each.kind == "reduce_scatter" and each.cause == "FSDP" for each in trace.collectives))
    assert counts[1] == 4 * counts[0] > 0


def test_blocks_recompute_though_their_forward_was_wrapped_before_their_class_changed():
    peaks = []
    for checkpointing in False, True:
        mesh = shardwise.init_device_mesh("meta", (2, 2), mesh_dim_names=("pp", "tp"))
        model = parallelize(llama(), mesh, sequence_parallel=True, activation_checkpointing=checkpointing)
        with shardwise.dry_run(model) as run:
            model(**batch_of(8)).loss.backward()
        peaks.append(run.memory["activations"])
    assert peaks[1] < peaks[0] / 2
