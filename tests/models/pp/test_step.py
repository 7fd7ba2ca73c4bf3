"""`forward_backward` on a pipeline."""

import contextlib
import copy
import itertools
import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise import ShardwiseError, forward_backward
from tests.models import zoo
from tests.models.compare import twins
from tests.models.pp import programs
from tests.models.pp.programs import gradients
from tests.models.pp.test_lockstep import mesh_of
from tests.models.test_forward_backward import (
    FusedMean,
    check,
    check_composed,
    check_constants,
    check_fused,
    check_losses,
    check_means_by_hand,
    check_orderings,
)
from tests.oracle import same
from tests.ranks import on_accelerator, on_new_ranks, on_ranks


def check_pipelined(model, reference, batches, microbatches, **options):
    """With the optimizer's steps, so that each call needs the last one's weights."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for batch in batches:
        for each, optimizer in zip((model, reference), optimizers) if batch is not batches[0] else ():
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        state = torch.get_rng_state()
        with shardwise.trace() as trace:
            check(model, reference, batch, microbatches, **options)
        assert torch.equal(torch.get_rng_state(), state)
        assert "send" in {each.kind for each in trace.collectives}


@pytest.mark.parametrize(
    ("sizes", "stages_per_rank", "microbatches"), [({"pp": 4}, 1, 5), ({"pp": 2, "dp": 2}, 2, 3)], ids=str
)
@on_ranks(4)
def test_whatever_passes_between_blocks(sizes, stages_per_rank, microbatches):
    mesh = mesh_of(**sizes)
    for program in programs.PIPELINED:
        model, reference = twins(program(), mesh, stages_per_rank=stages_per_rank)
        check_pipelined(model, reference, [programs.batch(7, 4), programs.batch(2, 6)], microbatches)


def three_ways(mesh, name, steps):
    model, reference = twins(zoo.build(name).eval(), mesh)
    check_pipelined(model, reference, [zoo.batch(name, rows) for rows in (7, 4)[:steps]], 3)


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5"])
@on_ranks(2, 2, 2, names=("pp", "dp", "tp"))
def test_three_axes(mesh, name):
    three_ways(mesh, name, steps=2)


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5"])
@on_accelerator(2, 2, 2, names=("pp", "dp", "tp"))
def test_three_axes_on_an_accelerator(mesh, name):
    three_ways(mesh, name, steps=2 if name == "llama" else 1)


@on_ranks(2, 2, names=("pp", "dp"))
def test_router_losses_are_those_of_the_microbatches(mesh):
    model, reference = twins(zoo.build("mixtral", output_router_logits=True), mesh, activation_checkpointing=True)
    batch = zoo.batch("mixtral", 6)
    for _ in range(2):
        same(forward_backward(model, batch, 3), forward_backward(reference, batch, 3))
    same(gradients(model), gradients(reference))


@on_ranks(2, 2, names=("pp", "dp"))
def test_the_last_stage_tells_what_the_loss_is_a_mean_of(mesh):
    check_losses(lambda model: shardwise.parallelize(model, mesh))
    check_means_by_hand(lambda model: shardwise.parallelize(model, mesh))


@on_ranks(4, names=("pp",))
def test_a_stage_holds_as_many_microbatches_as_there_are_stages_from_it_on(mesh):
    held = [0]

    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            held.append(held[-1] + 1)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            held.append(held[-1] - 1)
            return gradient

    class Model(programs.Plain):
        class block(programs.Block):
            def forward(self, x):
                return Counted.apply(super().forward(x))

    model, held = shardwise.parallelize(Model(), mesh), [0]  # planning has run a copy
    forward_backward(model, programs.batch(rows=12), 12)
    assert (max(held), held[-1], len(held)) == (4 - mesh.rank, 0, 25)


@on_ranks(2, 2, names=("pp", "dp"))
def test_a_step_sends_activations_for_each_microbatch_and_weights_once(mesh):
    model, batch = shardwise.parallelize(programs.Tied(), mesh), programs.batch(rows=16)
    traffic = []
    for microbatches in (2, 2, 8):
        with shardwise.trace() as trace:
            forward_backward(model, batch, microbatches, weight_fn=lambda part: 1)
        of_weights = [x for x in trace.collectives if x.kind not in ("send", "recv") and x.cause != "cross_entropy"]
        traffic.append(sorted((x.kind, x.bytes_received) for x in of_weights))
    assert traffic[1] == traffic[2]
    assert [x.bytes_received for x in trace.collectives if x.kind == "recv"] == [4 * programs.WIDTH * 4] * 8


@pytest.mark.parametrize(("program", "cause"), [(programs.Looped, "goes back"), (programs.Counting, "its calls")])
@on_ranks(2, names=("pp",))
def test_a_program_that_cannot_be_staggered_runs_in_lockstep(mesh, program, cause):
    model, reference = twins(program(), mesh)
    with pytest.warns(UserWarning, match=cause):
        check(model, reference, programs.batch(), 3)
    assert getattr(model, "calls", 3) == 3


@on_ranks(2, names=("pp",))
def test_a_change_after_the_blocks_that_the_first_call_did_not_show_raises(mesh):
    class Later(programs.Plain):
        def body(self, x):
            x = super().body(x)
            self.longest = max(x.size(1), self.longest)
            return x

    model = shardwise.parallelize(Later(), mesh)
    model.longest = 4
    forward_backward(model, programs.batch(length=4), 2)
    with pytest.raises(ShardwiseError, match="changes its longest"):
        forward_backward(model, programs.batch(length=5), 2)


@on_ranks(2, 2, names=("pp", "dp"))
def test_parameters_with_hooks_with_a_penalty_or_without_a_gradient(mesh):
    class Spare(programs.Plain):
        depth = 2

        class block(programs.Block):
            def __init__(self):
                super().__init__()
                self.unused = nn.Linear(2, 2)

    model, reference = twins(Spare(), mesh)
    listed = {each: list(each.blocks[0].up.parameters()) for each in (model, reference)}
    for parameters in listed.values():
        parameters[0].register_hook(lambda gradient: gradient * 3)
    check(model, reference, programs.batch(), 3)

    def loss_fn(model, part):
        return model(**part)["loss"] + sum(x.square().sum() for x in listed[model])

    with pytest.warns(UserWarning, match="one after another"):
        check(model, reference, programs.batch(), 2, loss_fn=loss_fn)


@on_ranks(2, names=("pp",))
def test_one_pipelined_model_feeds_another_whose_blocks_are_compiled(mesh):
    pairs = [twins(nn.Sequential(programs.Block(), programs.Block()), mesh) for _ in range(2)]
    for index, block in enumerate(pairs[1][0]):
        pairs[1][0][index] = torch.compile(block, backend="eager")
    found, x = [], torch.randn(4, programs.WIDTH)
    for each in (nn.Sequential(*models) for models in zip(*pairs)):
        with warnings.catch_warnings(action="ignore"):
            loss = forward_backward(each, x, 2, lambda model, part: model(part).square().mean())
        found.append((loss, list(gradients(each).values())))
    same(*found)


@on_ranks(2, names=("pp",))
def test_noise_from_a_stream_of_its_own_is_drawn_once(mesh):
    """With two stages on a rank, the loss's code runs twice for each microbatch."""
    generator, x = torch.Generator(), torch.randn(6, programs.WIDTH)
    for draw in (lambda: torch.rand((), generator=generator), random.random):

        def loss_fn(model, part, draw=draw):
            noise = draw()
            return (model(part + noise) - noise).square().mean()

        found = []
        for each in twins(nn.Sequential(*(programs.Block() for _ in range(4))), mesh, stages_per_rank=2):
            generator.manual_seed(1)
            random.seed(1)
            with warnings.catch_warnings(action="ignore"):
                found.append((forward_backward(each, x, 3, loss_fn), gradients(each)))
        same(*found)


class Noise:
    """Each method advances one kind of state."""

    def __init__(self):
        self.rng, self.own, self.values = np.random.default_rng(0), random.Random(0), itertools.count()
        self.queue, self.calls, self.log = [0.3, 0.1, 0.5], 0, iter(())

    def from_numpy(self):
        return self.rng.normal()

    def from_python(self):
        return self.own.random()

    def from_iterator(self):
        return next(self.values) / 4

    def from_queue(self):
        return self.queue.pop()

    def from_counter(self):
        self.calls += 1
        return self.calls / 4

    def constant(self):
        return self.calls


@pytest.mark.parametrize("stages_per_rank", [1, 2])
@on_ranks(2, names=("pp",))
def test_so_is_any_other_state_advanced_once(mesh, stages_per_rank):
    x, blocks = torch.randn(6, programs.WIDTH), nn.Sequential(*(programs.Block() for _ in range(4)))
    for name in ("from_numpy", "from_python", "from_iterator", "from_queue", "from_counter", "constant"):
        found = []
        for each in twins(copy.deepcopy(blocks), mesh, stages_per_rank=stages_per_rank):
            draw = getattr(Noise(), name)

            def loss_fn(model, part, draw=draw):
                return (model(part) - draw()).square().mean()

            with warnings.catch_warnings(action="error" if name == "constant" else "ignore"):
                loss = forward_backward(each, x, 3, loss_fn)
            found.append((loss, gradients(each), 0 if name == "from_queue" else draw()))
        same(*found)


@on_ranks(2, names=("pp",))
def test_a_list_that_hooks_fill_for_the_loss_is_no_such_state(mesh):
    def loss_fn(model, part):
        caught.clear()
        return model(part).square().mean() + sum(x.mean() for x in caught)

    models, caught = twins(nn.Sequential(programs.Block(), programs.Block()), mesh), []
    for block in (block for each in models for block in each):
        block.up.register_forward_hook(lambda _, args, y: caught.append(y))
    with warnings.catch_warnings(action="error"):
        check(*models, torch.randn(6, programs.WIDTH), 3, loss_fn=loss_fn)


@on_ranks(2, names=("pp",))
def test_nor_is_a_list_of_the_means_that_hooks_take(mesh):
    def loss_fn(model, part):
        caught.clear()
        return model(part).square().mean() + sum(caught)

    models, caught = twins(nn.Sequential(programs.Block(), programs.Block()), mesh), []
    for block in (block for each in models for block in each):
        block.up.register_forward_hook(lambda _, args, y: caught.append(y.mean()))
    with warnings.catch_warnings(action="error"):
        check(*models, torch.randn(7, programs.WIDTH), 3, loss_fn=loss_fn)


@pytest.mark.parametrize("entry", ["item", "detach", "clone"])
@on_ranks(2, names=("pp",))
def test_a_log_of_the_losses_is_whole_on_every_stage(mesh, entry):
    def loss_fn(model, part):
        loss = model(part).square().mean()
        log.append(getattr(loss, entry)())
        return loss

    (model, reference), log = twins(nn.Sequential(programs.Block(), programs.Block()), mesh), []
    x = torch.randn(6, programs.WIDTH)
    with pytest.warns(UserWarning, match="advances log"):
        forward_backward(model, x, 3, loss_fn)
    with torch.no_grad():
        same(torch.tensor(list(map(float, log))), reference(x).square().view(3, -1).mean(1))


@on_ranks(2, names=("pp",))
def test_each_addend_of_a_loss_has_its_own_weights(mesh):
    check_composed(lambda model: shardwise.parallelize(model, mesh))
    check_constants(lambda model: shardwise.parallelize(model, mesh))
    check_orderings(lambda model: shardwise.parallelize(model, mesh), counts=(3,))
    check_fused(lambda model: shardwise.parallelize(model, mesh))


def with_auxiliary_loss(of_hidden, way):
    class Model(programs.Plain):
        depth = 2

        class block(programs.Block):
            def forward(self, x, total):
                x = super().forward(x)
                self.loss = None if way == "hook" else of_hidden(x)
                return x, total + self.loss if way == "passed on" else total

        def body(self, x):
            def catch(block, args, output):
                caught.append(of_hidden(output[0]))

            total, caught = 0, []
            with contextlib.ExitStack() as hooks:
                for block in self.blocks:
                    if way == "hook":
                        hooks.enter_context(block.register_forward_hook(catch))
                    x, total = block(x, total)
                    caught.extend([block.loss.float()] if way == "attribute" else [])
            for loss in caught:
                total += loss
            return x, 0.3 * total

    return Model()


@pytest.mark.parametrize("way", ["attribute", "passed on", "hook"])
@on_ranks(2, names=("pp",))
def test_an_auxiliary_loss_of_a_block_has_its_own_weights(mesh, way):
    def balance(x):
        return x.flatten(0, 1).softmax(1).mean(0).square().sum()

    batches = [programs.batch(6), programs.batch(7)]
    for of_hidden in (lambda x: x.square().mean(), lambda x: x.square().sum() / len(x)):
        check_pipelined(*twins(with_auxiliary_loss(of_hidden, way), mesh), batches, 3)
    model, reference = twins(with_auxiliary_loss(balance, way), mesh)
    for batch in batches:
        same(*((forward_backward(each, batch, 3), gradients(each)) for each in (model, reference)))
    for of_hidden in (FusedMean.apply, lambda x: x.sum() / 2, lambda x: x.sum()):
        with pytest.raises(ShardwiseError, match="weight_fn"):
            forward_backward(shardwise.parallelize(with_auxiliary_loss(of_hidden, way), mesh), batches[0], 3)


@on_ranks(2, names=("pp",))
def test_a_batch_norm_in_the_loss_is_written_to_only_in_training(mesh):
    def loss_fn(model, part):
        return norm(model(part)).square().mean()

    model, reference = twins(nn.Sequential(programs.Block(), programs.Block()), mesh)
    x, norm = torch.randn(6, programs.WIDTH), nn.BatchNorm1d(programs.WIDTH, affine=False).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # that the microbatches ran one after another
        check(model, reference, x, 3, loss_fn=loss_fn)
    found = []
    for each in (model, reference):
        norm = nn.BatchNorm1d(programs.WIDTH, affine=False)
        loss_fn(each, x).backward()
        found.append(dict(norm.state_dict()))
    same(*found)


def hidden_counter():
    """As in a library, whose code is not searched for state."""
    names = {"count": 0}
    code = "def draw():\n    global count\n    count += 1\n    return count / 8"
    exec(compile(code, np.__file__, "exec"), names)
    return names["draw"]


def check_hidden_state(mesh):
    def before(model, part):
        noise = draw()
        return (model(part + noise) - noise).square().mean()

    def only_in_the_loss(model, part):
        noise = torch.full_like(part, draw())
        return (model(part) - noise).square().mean()

    def before_and_after(model, part):
        return (model(part + draw()) - draw()).square().mean()

    x, blocks = torch.randn(6, programs.WIDTH), nn.Sequential(*(programs.Block() for _ in range(4)))
    for loss_fn, stages_per_rank in itertools.product((before, only_in_the_loss, before_and_after), (1, 2)):
        model, reference = twins(copy.deepcopy(blocks), mesh, stages_per_rank=stages_per_rank)
        draw = hidden_counter()
        if stages_per_rank == 2 or loss_fn is before_and_after:
            with pytest.raises(ShardwiseError, match="Two runs of one microbatch"):
                forward_backward(model, x.to(mesh.device), 3, loss_fn)
            continue
        found, draw = forward_backward(model, x.to(mesh.device), 3, loss_fn), hidden_counter()
        same(found.cpu(), forward_backward(reference, x, 3, loss_fn))


@on_ranks(2, names=("pp",))
def test_state_that_only_a_library_holds_is_right_or_raises(mesh):
    check_hidden_state(mesh)


@on_accelerator(2, names=("pp",))
def test_so_it_is_on_an_accelerator_and_a_divisor_is_tried_there(mesh):
    check_hidden_state(mesh)
    model, reference = twins(nn.Sequential(programs.Block(), programs.Block()), mesh)
    check(model, reference, torch.randn(4, programs.WIDTH), 2, loss_fn=lambda f, x: f(x).square().sum() / len(x))


@on_ranks(2, 2, names=("pp", "dp"))
def test_the_stages_agree_on_noise_and_on_a_tensor_that_is_not_filled_yet(mesh):
    def of_model(model, part):
        noise, copies = torch.randn_like(part) * random.random(), torch.empty(2, *part.shape)
        copies[0] = copies[1] = model(part + noise)
        return (copies - noise).square().mean()

    model, x = shardwise.parallelize(nn.Sequential(programs.Block(), programs.Block()), mesh), torch.randn(6, 6)
    losses = []
    for seed in (0, mesh.get_local_rank("pp")):
        torch.manual_seed(0)
        random.seed(seed)
        losses.append(forward_backward(model, x, 3, of_model))
    same(*losses)


@on_ranks(2, names=("pp",))
def test_a_microbatch_that_leaves_the_route_runs_again(mesh):
    class Sometimes(programs.Plain):
        def body(self, x):
            return super().body(x) + x if x.size(1) > 4 else super().body(x)

    model, reference = twins(Sometimes(), mesh)
    with warnings.catch_warnings(action="error"):
        check_pipelined(model, reference, [programs.batch(5, length) for length in (4, 6, 6, 4)], 3)

    def loss_fn(model, part):
        return noise.from_numpy() * 0 + model(**part)["loss"]

    model, noise = shardwise.parallelize(Sometimes(), mesh), Noise()
    forward_backward(model, programs.batch(5, 4), 3, loss_fn)
    with pytest.raises(ShardwiseError, match=r"advance noise\.rng twice"):
        forward_backward(model, programs.batch(5, 6), 3, loss_fn)

    def with_hidden_state(model, part):
        return draw() * model(**part)["loss"]

    model, draw = shardwise.parallelize(Sometimes(), mesh), hidden_counter()
    forward_backward(model, programs.batch(5, 4), 3, with_hidden_state, len)
    with pytest.raises(ShardwiseError, match="Two runs of one microbatch"):
        forward_backward(model, programs.batch(5, 6), 3, with_hidden_state, len)


@on_ranks(2, names=("pp",))
def test_a_loss_with_a_second_model_and_a_parameter_of_its_own(mesh):
    teachers, batch, found = twins(programs.Plain().requires_grad_(False), mesh), programs.batch(), []
    for each, teacher in zip(twins(programs.Plain(), mesh), teachers):
        scale = torch.tensor(0.3, requires_grad=True)

        def loss_fn(model, part, teacher=teacher, scale=scale):
            return F.mse_loss(model(**part)["loss"] * scale.exp(), teacher(**part)["loss"])

        with warnings.catch_warnings(action="ignore"):
            found.append((forward_backward(each, batch, 3, loss_fn, lambda part: 1), scale.grad, gradients(each)))
    same(*found)


@on_ranks(2, names=("pp",))
def test_dropout_differs_between_microbatches_stages_and_steps(mesh):
    masks = []

    class Model(programs.Plain):
        depth = 2

        class block(programs.Block):
            def forward(self, x):
                masks.append(tuple(F.dropout(torch.ones(64)).tolist()))
                return super().forward(x)

    model, masks = shardwise.parallelize(Model(), mesh), []  # planning has run a copy
    for _ in range(2):
        forward_backward(model, programs.batch(), 4)
    everyones = shardwise.DTensor.from_local(torch.tensor(masks), mesh, [shardwise.Shard(0)]).tolist()
    assert len(set(map(tuple, everyones))) == 16


def resume_with_dropout(mesh, folder, **options):
    """A new model runs its first microbatch alone, and one that has taken a step does not."""

    class Model(programs.Plain):
        depth = 2 * options.get("stages_per_rank", 1)

        class block(programs.Block):
            def forward(self, x):
                return F.dropout(super().forward(x), 0.3)

    unbroken, resumed = (shardwise.parallelize(Model(), mesh, **options) for _ in range(2))
    batch, found = programs.batch(rows=6), []
    forward_backward(unbroken, batch, 3)
    unbroken.zero_grad()
    shardwise.save(unbroken, folder)
    for model in (unbroken, resumed):
        if model is resumed:
            shardwise.load(model, folder)
        found.append(([forward_backward(model, batch, 3) for _ in range(2)], gradients(model)))
    same(*found)
    assert found[0][0][0] != found[0][0][1]


@pytest.mark.parametrize("options", [{}, {"stages_per_rank": 2, "activation_checkpointing": True}], ids=str)
@on_ranks(2, 2, names=("pp", "dp"))
def test_a_resumed_run_draws_the_masks_of_an_unbroken_one(mesh, tmp_path, options):
    resume_with_dropout(mesh, tmp_path, **options)


@on_accelerator(2, 2, names=("pp", "dp"))
def test_a_resumed_run_draws_the_same_masks_on_an_accelerator(mesh, tmp_path):
    resume_with_dropout(mesh, tmp_path)


@on_ranks(2, names=("pp",))
def test_batch_norm_and_mixed_precision(mesh):
    model, reference = twins(zoo.build("resnet").train(), mesh)
    batch = zoo.batch("resnet", 8)
    for _ in range(2):
        same(forward_backward(model, batch, 2), forward_backward(reference, batch, 2))
    same(dict(model.state_dict()), dict(reference.state_dict()))

    model, reference = twins(programs.LooseWeights(), mesh, mixed_precision=torch.bfloat16)
    batch, reference = programs.batch(), reference.bfloat16()
    for _ in range(2):
        assert torch.equal(forward_backward(model, batch, 2), forward_backward(reference, batch, 2))
    found, expected = model.embed.weight.grad.full_tensor(), reference.embed.weight.grad
    assert found.dtype is torch.float32
    torch.testing.assert_close(found, expected.float(), atol=expected.abs().max().item() / 32, rtol=0)


@on_ranks(2, names=("pp",))
def test_an_error_in_one_microbatch_is_raised_on_all_stages(mesh):
    model, reference = twins(programs.Plain(), mesh)
    batch = programs.batch()
    for name in ("ids", "labels"):
        bad = copy.deepcopy(batch)
        bad[name][3] = 100
        with pytest.raises(IndexError, match="out of"):
            forward_backward(model, bad, 5, weight_fn=lambda part: 1)
    with pytest.raises(ShardwiseError, match="other plain tensors"):
        forward_backward(model, batch | {"ids": batch["ids"] * mesh.rank}, 5)
    model.zero_grad()
    check_pipelined(model, reference, [batch], 5)


@on_ranks(2, 2, names=("pp", "dp"))
def test_an_error_in_the_rows_of_one_rank_leaves_no_other_waiting(mesh):
    model, batch = shardwise.parallelize(programs.Plain(), mesh), programs.batch(rows=8)
    batch["ids"][-1] = 100
    with pytest.raises(IndexError if mesh.rank == 1 else (IndexError, ShardwiseError)):
        forward_backward(model, batch, 2)


def lose_a_stage(dying):
    mesh, calls = mesh_of(pp=3), []
    torch.manual_seed(0)
    model = shardwise.parallelize(programs.Plain(), mesh)

    def loss_fn(model, part):
        calls.append(None)
        if len(calls) == 4 and mesh.rank == dying:
            os._exit(1)
        return model(**part)["loss"]

    with pytest.raises(ShardwiseError) as caught:
        forward_backward(model, programs.batch(rows=8), 8, loss_fn)
    return str(caught.value)


def test_a_dead_stage_raises_on_the_others():
    for message in on_new_ranks(lose_a_stage, 3, 1, heard=(0, 2)):
        assert "ank 1" in message


@on_ranks(2, names=("pp",))
def test_stages_that_divide_the_batch_differently_raise(mesh):
    model, batch = shardwise.parallelize(programs.Plain(), mesh), programs.batch(rows=6)
    forward_backward(model, batch, 2)
    model.zero_grad()
    weights = iter((1, 1 + mesh.rank))
    for options in ({"microbatches": 2 + mesh.rank}, {"microbatches": 2, "weight_fn": lambda part: next(weights)}):
        with pytest.raises(ShardwiseError, match="microbatches"):
            forward_backward(model, batch, **options)
    assert set(gradients(model).values()) == {None}


@on_ranks(4)
def test_a_meta_start_and_checkpoints_between_any_meshes(tmp_path):
    reference, batch = zoo.build("llama", num_hidden_layers=4), zoo.batch("llama", 4)
    optimizer = torch.optim.AdamW(reference.parameters(), eps=1e-3)
    shardwise.save({"model": reference}, tmp_path / "0")
    for step, sizes in enumerate(({"pp": 2, "dp": 2}, {"tp": 4}, {"pp": 4}, {"tp": 2, "pp": 2})):
        with torch.device("meta"):
            model = zoo.build("llama", num_hidden_layers=4)
        shardwise.parallelize(model, mesh_of(**sizes)).to_empty(device="cpu")
        ours = torch.optim.AdamW(model.parameters(), eps=1e-3)
        shardwise.load({"model": model} | ({"optimizer": ours} if step else {}), tmp_path / str(step))
        check(model, reference, batch, 3)
        for each in (ours, optimizer):
            each.step()
            each.zero_grad()
        shardwise.save({"model": model, "optimizer": ours}, tmp_path / str(step + 1))
    model.save_pretrained(tmp_path / "whole")
    same(dict(type(reference).from_pretrained(tmp_path / "whole").state_dict()), dict(reference.state_dict()))


@on_ranks(2, names=("pp",))
def test_stages_that_freeze_different_parameters_raise(mesh):
    model = shardwise.parallelize(programs.Plain(), mesh)
    list(model.parameters())[3].requires_grad_(mesh.rank == 0)
    with pytest.raises(ShardwiseError, match="Freeze the same parameters"):
        forward_backward(model, programs.batch(), 2)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.rows, self.load = 0, torch.zeros(4)

    def forward(self, x):
        if self.counts == "number":
            self.rows += len(x)
        elif self.counts == "tensor":
            self.load += (x > 0).sum(0)
        return super().forward(x)


@pytest.mark.parametrize("stages_per_rank", [1, 2])
@pytest.mark.parametrize("effect", ["number", "tensor", "hook", "batch"])
@on_ranks(2, names=("pp",))
def test_what_a_later_stage_leaves_behind_reaches_every_rank(mesh, effect, stages_per_rank):
    def loss_fn(model, part):
        errors = model(part["x"]).square().mean(1)
        if effect == "batch":
            part["errors"].copy_(errors.detach())
        return errors.mean()

    def effects(model):
        batch, log = {"x": x, "errors": torch.zeros(8)}, []
        for block in model:
            block.counts = effect
            if effect == "hook":
                block.register_forward_hook(lambda _, args, y: log.append(y.detach().sum().item()))
        for _ in range(2):
            shardwise.forward_backward(model, batch, 4, loss_fn, weight_fn=lambda part: 1)
        return [(block.rows, block.load) for block in model], log, batch["errors"]

    reference, x = nn.Sequential(*(Counting() for _ in range(4))), torch.randn(8, 4)
    reference.apply(lambda module: setattr(module, "counts", None))
    model = shardwise.parallelize(copy.deepcopy(reference), mesh, stages_per_rank=stages_per_rank)
    with pytest.warns(UserWarning, match="one after another"):
        found = effects(model)
    same(found, effects(reference))


@on_ranks(2, names=("pp",))
def test_a_metric_in_the_loss_hears_of_every_microbatch_on_every_rank(mesh):
    import torchmetrics

    def loss_fn(model, part):
        scores = model(part["x"])
        loss = nn.functional.cross_entropy(scores, part["labels"])
        mean.update(loss.detach())
        accuracy.update(scores.detach(), part["labels"])
        return loss

    reference = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model, batch = shardwise.parallelize(copy.deepcopy(reference), mesh), {"x": torch.randn(8, 4)}
    batch["labels"] = torch.randint(4, (8,))
    mean, accuracy = torchmetrics.MeanMetric(), torchmetrics.Accuracy("multiclass", num_classes=4)
    with pytest.warns(UserWarning, match="one after another"):
        losses = [shardwise.forward_backward(model, batch, 4, loss_fn) for _ in range(2)]
    right = (reference(batch["x"]).argmax(1) == batch["labels"]).float().mean()
    same([mean.compute(), accuracy.compute(), mean.update_count], [losses[0], right, 8])
