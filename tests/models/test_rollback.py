"""A probe or a trial runs the program's code, and must leave no trace in its state."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise.models.rollback import rolled_back
from shardwise.models.tp import probe
from tests.oracle import same, whole
from tests.ranks import on_ranks

AUXILIARY = []


@functools.cache
def causal_mask(length):
    return torch.ones(length, length).tril()


class Stateful(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        Stateful.calls += 1
        hidden = self.up(causal_mask(x.shape[1]) @ x).relu()
        AUXILIARY.append(hidden.square().mean())
        return self.down(hidden)


def test_a_probe_leaves_globals_classes_and_caches_as_they_were():
    AUXILIARY.clear()
    causal_mask.cache_clear()
    before = Stateful.calls
    probe.follow(Stateful(), torch.ones(2, 3, 4))
    assert (AUXILIARY, Stateful.calls, causal_mask.cache_info().currsize) == ([], before, 0)


@pytest.mark.parametrize("options", [{"tp": 2}, {}], ids=["tp", "chosen"])
@on_ranks(2)
def test_a_model_with_a_cached_mask_and_a_global_list_of_losses(options):
    AUXILIARY.clear()
    causal_mask.cache_clear()
    reference, x, found = Stateful(), torch.randn(2, 3, 4), []
    mesh = [shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))] if options else []
    for model in (shardwise.parallelize(copy.deepcopy(reference), *mesh, example_inputs=x), reference):
        (model(x).square().mean() + sum(AUXILIARY)).backward()
        found.append((len(AUXILIARY), whole(model.up.weight.grad)))
        AUXILIARY.clear()
        causal_mask.cache_clear()
    same(*found)


def test_closures_generators_and_writes_through_data_are_undone():
    model, seen, generator, centre = nn.Linear(2, 2), {"steps": 0}, random.Random(0), torch.zeros(3)
    model.bias.requires_grad_(False)
    before = generator.getstate(), model.bias.clone()

    def function():
        seen["steps"] += 1
        seen["last"] = generator.random()
        centre.data.add_(1)
        model.bias.data.zero_()

    with pytest.raises(KeyError), rolled_back(model, function):
        function()
        raise KeyError
    assert (seen, generator.getstate()) == ({"steps": 0}, before[0])
    same((centre, model.bias.detach()), (torch.zeros(3), before[1]))


def test_a_metric_counts_only_the_real_microbatches():
    torchmetrics = pytest.importorskip("torchmetrics")
    metric, model, x = torchmetrics.MeanSquaredError(), nn.Linear(3, 3), torch.randn(8, 3)

    def loss_fn(model, part):
        metric.update((found := model(part)).detach(), part)
        return F.mse_loss(found, part)

    loss = shardwise.forward_backward(model, x, 4, loss_fn)
    assert metric.total == x.numel()
    same(metric.compute(), loss)
