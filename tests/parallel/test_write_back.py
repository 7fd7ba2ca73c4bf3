"""A module that gets a moved copy of its input, or an alias of its weight, and writes to it."""

import copy

import pytest
import torch
from torch import nn

import shardwise
from shardwise import ColwiseParallel, PrepareModuleInput, Replicate, RowwiseParallel, SequenceParallel, Shard
from tests.oracle import same
from tests.ranks import on_ranks


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(6))

    def forward(self, x):
        x += self.scale
        return x


class Reusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(6, 30), nn.ModuleList([Residual(), Residual()])

    def forward(self, x):
        hidden = self.first(x).unflatten(1, (5, 6)).clone()
        for layer in self.layers:
            layer(hidden)
        return hidden.square().sum()


def check_steps(model, reference, x):
    for _ in range(2):
        losses = model(x), reference(x)
        for loss in losses:
            loss.backward()
        same(*losses)
    same(*[[(p, p.grad) for p in each.parameters()] for each in (model, reference)])


@pytest.mark.parametrize("way", ["sequence", "prepare", "cp"])
@on_ranks(2, names=("cp",))
def test_the_caller_sees_a_write_to_a_moved_input(mesh, way):
    model = copy.deepcopy(reference := Reusing())
    if way == "cp":
        shardwise.parallelize(model, mesh)
    else:
        prepare = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(2))
        first = ColwiseParallel(output_layouts=Replicate(), use_local_output=way == "prepare")
        plan = {"first": first, "layers.*": prepare if way == "prepare" else SequenceParallel()}
        shardwise.parallelize_module(model, mesh, plan)
    check_steps(model, reference, torch.randn(2, 6))


@on_ranks(2, names=("cp",))
def test_a_write_to_a_returned_input_reaches_it(mesh):
    class Chained(Reusing):
        def forward(self, x):
            first = hidden = self.first(x).unflatten(1, (5, 6)).clone()
            for layer in self.layers:
                hidden = layer(hidden)
            return (first * hidden).sum()

    reference = Chained()
    check_steps(shardwise.parallelize(copy.deepcopy(reference), mesh), reference, torch.randn(2, 6))


@on_ranks(2)
def test_a_linear_layer_of_the_users_may_write_to_its_input(mesh):
    class Clamping(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu_())

    layer, x = copy.deepcopy(reference := Clamping(6, 4)), torch.randn(4, 6)
    sharded = shardwise.distribute_tensor(x.clone(), mesh, [Shard(0)])
    with torch.no_grad():
        same((shardwise.parallelize_module(layer, mesh, ColwiseParallel())(sharded), sharded), (reference(x), x))


class Constrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 6), nn.LayerNorm(6)
        self.norm.bias.decay = 3

    def forward(self, x):
        self.norm.weight.data = self.norm.weight.data * 2
        if self.norm.bias.grad is not None:
            self.norm.bias.grad = self.norm.bias.grad / 2
        decayed = [p for p in self.parameters() if isinstance(p, nn.Parameter)]
        return (self.norm(self.first(x)) * x).sum() + sum(getattr(p, "decay", 1) * p.sum() for p in decayed)


@on_ranks(2)
def test_the_alias_in_a_bucket_stands_for_its_parameter(mesh):
    reference, model = Constrained(), Constrained()
    model.load_state_dict(reference.state_dict())
    plan = {"first": RowwiseParallel(output_layouts=Shard(1)), "norm": SequenceParallel()}
    check_steps(shardwise.parallelize_module(model, mesh, plan), reference, torch.randn(2, 5, 6))
