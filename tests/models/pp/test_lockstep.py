"""The unchanged loop on a pipeline."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise import ShardwiseError
from tests.models import zoo
from tests.models.compare import check_generation, check_training, twins
from tests.models.pp import programs
from tests.models.pp.programs import gradients
from tests.oracle import same
from tests.ranks import on_accelerator, on_ranks


def mesh_of(**sizes):
    return shardwise.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@pytest.mark.parametrize("sizes", [{"pp": 4}, {"dp": 2, "pp": 2}], ids=str)
@on_ranks(4)
def test_whatever_passes_between_blocks(sizes):
    mesh = mesh_of(**sizes)
    for program in (*programs.PIPELINED, programs.Looped):
        model, reference = twins(program(), mesh)
        batch = programs.batch()
        for each in (model, reference):
            (each(**batch)["loss"] + each(**batch)["loss"].square()).backward()
        same({program.__name__: gradients(model)}, {program.__name__: gradients(reference)})


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "t5", "bert", "resnet", "whisper", "nn.Transformer"])
@on_ranks(2, names=("pp",))
def test_families_train_with_dropout_and_batch_norm(mesh, name):
    model, reference = twins(zoo.build(name).train(), mesh)
    check_training(model, reference, [zoo.batch(name) for _ in range(2)])


@pytest.mark.parametrize("name", ["llama", "t5"])
@on_ranks(2, 2, names=("pp", "tp"))
def test_generation_keeps_the_cache_by_stage(mesh, name):
    model, reference = twins(zoo.build(name), mesh)
    prompt = {"input_ids": torch.randint(3, 53, (2, 4))}
    check_generation(model, reference, prompt, do_sample=True)
    with shardwise.trace() as trace, torch.inference_mode():
        check_generation(model, reference, prompt, num_beams=2)
    if name == "llama":  # a row for each beam goes to the second stage and back to the tied head, and nothing else
        moved = sum(each.bytes_received for each in trace.collectives if each.kind == "broadcast")
        assert 0 < moved <= 4 * (4 + 3) * 24 * 4


@on_ranks(2, names=("pp",))
def test_a_cache_and_hidden_states_serve_outside_the_model(mesh):
    results, ids = [], torch.randint(3, 53, (2, 5))
    for each in twins(zoo.build("llama"), mesh):
        first = each(ids[:, :4], output_hidden_states=True)
        first.past_key_values.crop(-1)
        second = each(ids[:, 3:], past_key_values=first.past_key_values)
        if hasattr(each, "parallel_plan"):
            with pytest.raises(ShardwiseError, match="used this result"):
                first.hidden_states[1].retain_grad()
        (second.logits.sum() + each.lm_head(first.hidden_states[1]).square().sum()).backward()
        results.append((first.hidden_states, second.logits, gradients(each)))
    same(*results)


@on_ranks(3, names=("pp",))
def test_a_rank_holds_its_stage_and_lists_all(mesh):
    model, reference = twins(programs.Tied(), mesh, split_points=["blocks.1", "blocks.3"])
    model(**programs.batch())["loss"].backward()
    own = [("embed", "blocks.0"), ("blocks.1", "blocks.2"), ("blocks.3", "head")][mesh.rank]
    assert model.parallel_plan.stages[mesh.rank] == own
    assert "Stage 2, on pp=2: blocks.3, head." in repr(model.parallel_plan)
    for (name, parameter), plain in zip(model.named_parameters(), reference.parameters(), strict=True):
        held = plain.numel() if name.startswith(own) else 0
        assert parameter.to_local().numel() == parameter.grad.to_local().numel() == held
        assert torch.equal(parameter.full_tensor(), plain)


@on_ranks(2, 2, names=("pp", "dp"))
def test_only_what_another_stage_reads_travels(mesh):
    model, batch = shardwise.parallelize(programs.Plain(), mesh), programs.batch(rows=4)
    with shardwise.trace() as trace:
        model(**batch)["loss"].backward()
    between = [each.bytes_received for each in trace.collectives if each.axis == "pp"]
    assert len(between) == 3  # the activation, the loss and the gradient
    assert sum(between) == 2 * 4 * programs.WIDTH * 4 + (4 if mesh.get_local_rank("pp") == 0 else 0)


@on_ranks(2, 2, names=("pp", "dp"))
def test_inputs_and_modules_outside_get_their_gradients(mesh):
    results, x = [], torch.randn(3, programs.WIDTH)
    before = nn.Linear(programs.WIDTH, programs.WIDTH)
    for each in twins(nn.Sequential(*(programs.Block() for _ in range(3))), mesh):
        outside, leaf = copy.deepcopy(before), x.clone().requires_grad_()
        F.mse_loss(each(outside(leaf)), x).backward()
        results.append((leaf.grad, gradients(outside), gradients(each)))
    same(*results)


@pytest.mark.parametrize("other", ["tp", "dp"])
@on_ranks(4)
def test_lora_before_and_after_and_a_larger_vocabulary(other):
    import peft

    def adapted(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    mesh, base = mesh_of(**{"pp": 2, other: 2}), zoo.build("llama")
    for model, reference in (twins(adapted(copy.deepcopy(base)), mesh), map(adapted, twins(copy.deepcopy(base), mesh))):
        check_training(model, reference, [zoo.batch("llama") for _ in range(2)])
        same(dict(model.merge_and_unload().state_dict()), dict(reference.merge_and_unload().state_dict()))
    model, reference = twins(base, mesh)
    for each in (model, reference):
        torch.manual_seed(4)
        each.resize_token_embeddings(60, mean_resizing=False)
    check_training(model, reference, [zoo.batch("llama")])


@pytest.mark.parametrize(
    ("other", "options"),
    [
        ("cp", {}),
        ("ep", {"activation_checkpointing": True}),
        ("tp", {"sequence_parallel": True, "activation_checkpointing": True}),
        ("dp", {"zero_stage": 1}),
        ("dp_replicate", {}),
    ],
)
@on_ranks(4)
def test_with_every_other_axis(other, options):
    model, reference = twins(zoo.build("mixtral"), mesh_of(**{"pp": 2, other: 2}), **options)
    batches = [zoo.batch("mixtral") | {"output_router_logits": True} for _ in range(2)]
    check_training(model, reference, batches)


@on_ranks(2, names=("pp",))
def test_a_parameter_keeps_its_hook(mesh):
    models, batch = (model := programs.Plain(), copy.deepcopy(model)), programs.batch()
    for each in models:
        each.head.weight.register_hook(lambda gradient: gradient * 3)
    for each in (shardwise.parallelize(model, mesh), models[1]):
        each(**batch)["loss"].backward()
    same(*map(gradients, models))


@pytest.mark.parametrize("persistent", [True, False])
@on_ranks(2, names=("pp",))
def test_a_block_registers_a_buffer_in_its_first_forward(mesh, persistent):
    class Lazy(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "table"):
                self.register_buffer("table", torch.arange(4.0).cos(), persistent=persistent)
            return super().forward(x) * self.table

    model, reference = twins(nn.Sequential(Lazy(4, 4), Lazy(4, 4)), mesh)
    for x in torch.randn(2, 6, 4):
        shardwise.forward_backward(model, x, 3, lambda model, part: model(part).square().mean())
        reference(x).square().mean().backward()
    same((gradients(model), dict(model.state_dict())), (gradients(reference), dict(reference.state_dict())))


@on_ranks(2, names=("pp",))
def test_buffers_follow_their_stage(mesh):
    class Stateful(programs.Plain):
        class block(programs.Block):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.zeros(programs.WIDTH))
                self.register_buffer("count", torch.zeros(2), persistent=False)

            def forward(self, x):
                self.mean = 0.5 * self.mean + x.detach().mean((0, 1))
                self.count += 1
                return super().forward(x - self.mean)

    model, reference = twins(Stateful(), mesh)
    check_training(model, reference, [programs.batch() for _ in range(2)])
    same(dict(model.named_buffers()), dict(reference.named_buffers()))


@on_ranks(2, 2, names=("pp", "dp"))
def test_a_copy_is_a_pipeline_of_its_own(mesh):
    model, reference = twins(programs.Tied(), mesh)
    model(**programs.batch())
    twin, batches = copy.deepcopy(model), [programs.batch()]
    check_training(twin, copy.deepcopy(reference), batches)
    same(dict(model.state_dict()), dict(reference.state_dict()))


@on_accelerator(2, names=("pp",))
def test_on_an_accelerator(mesh):
    model, reference = twins(zoo.build("llama"), mesh)
    batch = zoo.batch("llama")
    for each in (model, reference):
        each(**batch).loss.backward()
    same({name: x.full_tensor().cpu() for name, x in gradients(model).items()}, gradients(reference))


@on_ranks(2, names=("pp",))
def test_an_error_on_one_stage_is_raised_on_all(mesh):
    model, reference = twins(programs.Plain(), mesh)
    batch = programs.batch()
    with pytest.raises(IndexError, match="out of range"):
        model(batch["ids"] + 100, batch["labels"])
    check_training(model, reference, [batch])


@on_ranks(2, names=("pp",))
def test_what_a_pipeline_cannot_follow_is_refused(mesh):
    leaked = []

    class Leaking(programs.Plain):
        class block(programs.Block):
            def forward(self, x):
                leaked.append(self.up.weight.sum())
                return super().forward(x)

        def body(self, x):
            return super().body(x), leaked[-1]

    class Aliased(programs.Plain):
        def body(self, x):
            view = x[:, :1]
            hidden = super().body(x)
            return hidden + x.mul_(2) + view

    class Diverging(programs.Plain):
        def body(self, x):
            return super().body(x.abs() if mesh.rank else x)

    batch = programs.batch()
    for program, cause in (
        (Leaking, "global variable"),
        (Aliased, "missed the write"),
        (Diverging, "different programs"),
    ):
        with pytest.raises(ShardwiseError, match=cause):
            shardwise.parallelize(program(), mesh)(**batch)
    model = shardwise.parallelize(programs.Plain(), mesh, mixed_precision=torch.bfloat16)
    with pytest.raises(ShardwiseError, match="only backward"):
        model(**batch)["loss"].backward(create_graph=True)
    with pytest.raises(ShardwiseError, match="cannot be unsharded"):
        model.blocks[0].unshard()


@on_ranks(2, names=("pp",))
def test_generating_with_another_option_on_one_rank_raises(mesh):
    model, ids = shardwise.parallelize(zoo.build("llama").eval(), mesh), torch.tensor([[5, 7, 9]])
    banned = [token for token in range(zoo.VOCABULARY) if token % 2 == mesh.rank]
    with pytest.raises(ShardwiseError, match="chose other tokens"):
        model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False, suppress_tokens=banned)


class Renormed(nn.Sequential):
    def forward(self, ids):
        self[-1].weight.data = self[-1].weight.data.renorm(2, 0, 0.2)
        return super().forward(ids)


@pytest.mark.parametrize("kind", ["SGD", "Adagrad"])
@on_ranks(2, names=("pp",))
def test_a_sparse_table_and_a_weight_that_forward_replaces(mesh, kind):
    reference = Renormed(nn.Embedding(20, 4, sparse=True), *(nn.Linear(4, 4) for _ in range(4)))
    model, ids = shardwise.parallelize(copy.deepcopy(reference), mesh), torch.randint(20, (4, 3))
    for each in (model, reference):
        optimizer = getattr(torch.optim, kind)(each.parameters(), 0.1)
        for _ in range(3):
            each(ids).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    same(dict(model.state_dict()), dict(reference.state_dict()))
