"""Blocks that read and change state beside their operands, under recomputation and in a pipeline."""

import gc
import itertools
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise import ShardwiseError, parallelize
from tests.models import zoo
from tests.models.compare import check_training, twins
from tests.models.pp.programs import WIDTH, Block, Plain, Skips, batch, gradients
from tests.oracle import same
from tests.ranks import on_ranks


class SharedDict(Plain):
    class block(Block):
        def forward(self, x, state):
            y = super().forward(x * state["last"].sigmoid())
            state["last"] = x
            state["penalty"] += y.square().mean()
            return y

    def body(self, x):
        state = {"last": x, "penalty": x.sum() * 0}
        for block in self.blocks:
            x = block(x, state)
        return x, state["penalty"]


class ChangedBetweenBlocks(Plain):
    class block(Block):
        def forward(self, inputs, settings, bias):
            return super().forward(sum(inputs) * settings.scale + bias[0])

    def body(self, x):
        inputs, settings, bias = [x], types.SimpleNamespace(scale=1.0), torch.zeros(WIDTH)
        for block in self.blocks:
            inputs.append(block(inputs, settings, bias=(bias,)))
            settings.scale *= 0.5
            bias += 0.3
        return inputs[-1]


class Attributes(Plain):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.seen, self.counts = [], torch.zeros(2000)

        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            self.seen.append(None)
            self.counts += 1
            return super().forward(x * self.context.sigmoid() / (self.calls + len(self.seen) + self.counts[0]))

    def body(self, x):
        for block in self.blocks:
            block.context = x
        return super().body(x)


class SetAndArray(Plain):
    class block(Block):
        def forward(self, x, names, counts):
            names.add(len(names))
            counts += 1
            return super().forward(x / (len(names) + float(counts[0])))

    def body(self, x):
        names, counts = set(), np.zeros(2)
        for block in self.blocks:
            x = block(x, names, counts)
        return x


class GlobalDraws(Plain):
    class block(Block):
        def forward(self, x):
            return super().forward(x * random.random() + np.random.rand())


class OwnDraws(Plain):
    class block(Block):
        def forward(self, x):
            first, *others = self.generators
            return super().forward(x * torch.rand(WIDTH, generator=first) + sum(each.random() for each in others))

    def __init__(self):
        super().__init__()
        generators = torch.Generator().manual_seed(3), random.Random(3), np.random.default_rng(3)
        for block in self.blocks:
            block.generators = (*generators, np.random.RandomState(3))


class StatisticsOfTheRoot(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("variance", torch.ones(WIDTH))

    def body(self, x):
        return F.batch_norm(super().body(x).flatten(0, 1), self.mean, self.variance, training=True).view(x.shape)


PROGRAMS = [
    SharedDict,
    ChangedBetweenBlocks,
    Attributes,
    SetAndArray,
    GlobalDraws,
    OwnDraws,
    StatisticsOfTheRoot,
    Skips,
]


def seed_all():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)


@pytest.mark.parametrize(("dim", "checkpointing"), [("dp", True), ("pp", False), ("pp", "selective")])
@on_ranks(2)
def test_two_steps_of_two_forwards(dim, checkpointing):
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(dim,))
    for program in PROGRAMS:
        results = []
        for model in twins(program(), mesh, activation_checkpointing=checkpointing):
            seed_all()
            for _ in range(2):
                (model(**batch())["loss"] + model(**batch())["loss"]).backward()
            results.append({program.__name__: (gradients(model), list(model.buffers()), random.random())})
        same(*results)


@on_ranks(2, names=("pp",))
def test_stages_that_share_a_generator_take_turns(mesh):
    model, reference = twins(OwnDraws(), mesh)
    ids = torch.randint(5, (4, 3))
    with warnings.catch_warnings(record=True, action="always") as caught:
        shardwise.forward_backward(model, {"ids": ids, "labels": ids}, 2)
    assert any("one generator" in str(each.message) for each in caught)
    for part in ids.chunk(2):
        (reference(part, part)["loss"] / 2).backward()
    same(gradients(model), gradients(reference))


@on_ranks(2, names=("pp",))
def test_a_stages_tensor_is_refused_as_data(mesh):
    class Model(StatisticsOfTheRoot):
        def body(self, x):
            self.mean.data = x.detach().mean((0, 1))
            return super().body(x)

    with pytest.raises(ShardwiseError, match="use copy_"):
        parallelize(Model(), mesh)(**batch())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x / (self.calls.add_(1) + 1)


@on_ranks(2, names=("dp",))
def test_a_layer_that_transformers_checkpoints_updates_its_buffers_once(mesh):
    reference = zoo.build("llama").train()
    reference.model.layers[0].mlp.act_fn = Counting()
    check_training(*twins(reference, mesh, activation_checkpointing=True), [zoo.batch("llama")])


@on_ranks(2, names=("dp",))
def test_a_large_argument_that_was_written_to_cannot_be_recomputed(mesh):
    class Model(Plain):
        class block(Block):
            def forward(self, x, bias):
                return super().forward(x + bias[:WIDTH])

        def body(self, x):
            bias = torch.zeros(2000)
            for block in self.blocks:
                x = block(x, bias=bias)
                bias += 1
            return x

    loss = parallelize(Model(), mesh, activation_checkpointing=True)(**batch())["loss"]
    with pytest.raises(ShardwiseError, match="written to in place"):
        loss.backward()


class ThroughData(Plain):
    class block(Block):
        def forward(self, x, scale):
            scale.data.add_(0.2)
            return super().forward(x * scale)

    def body(self, x):
        scale = torch.ones(WIDTH)
        for block in self.blocks:
            x, scale = block(x, scale), scale.clone()
        return x


class AverageInAParameter(Plain):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.mean = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

        def forward(self, x):
            self.mean.data.lerp_(x.detach().mean((0, 1)), 0.1)
            return super().forward(x - self.mean)


COUNT = itertools.count(1)


class GlobalCount(Plain):
    class block(Block):
        def forward(self, x):
            return super().forward(x * (next(COUNT) % 11 + 1))


@pytest.mark.parametrize("program", [ThroughData, AverageInAParameter, GlobalCount])
@on_ranks(2, names=("dp",))
def test_a_recomputation_that_gives_other_values_raises(mesh, program):
    loss = parallelize(program(), mesh, activation_checkpointing=True)(**batch())["loss"]
    with pytest.raises(ShardwiseError, match="recomputed a block with other values"):
        loss.backward()


@on_ranks(2, names=("pp",))
def test_a_write_through_data_reaches_the_other_stages(mesh):
    model, reference = twins(ThroughData(), mesh)
    for inputs in [batch()] * 5:
        same(model(**inputs)["loss"], reference(**inputs)["loss"])


@pytest.mark.parametrize("dim", ["dp", "pp"])
@on_ranks(2)
def test_a_snapshot_does_not_keep_earlier_steps_alive(dim):
    marks = []

    class Model(Plain):
        class block(Block):
            def forward(self, x):
                y = super().forward(x)
                self.unused = y.square().mean()
                if torch.is_grad_enabled() and self.unused.requires_grad:
                    self.unused.register_hook(mark := lambda _: None)
                    marks.append(weakref.ref(mark))
                return y

    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(dim,))
    model, alive = parallelize(Model(), mesh, activation_checkpointing=True), []
    for step in range(4):
        model(**batch())["loss"].backward()
        if step > 1:
            gc.collect()
            alive.append(sum(mark() is not None for mark in marks))
    assert alive[0] == alive[1] > 0
