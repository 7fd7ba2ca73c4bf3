"""A probe or a trial runs the program's code, and must leave no trace in its state."""

import collections
import copy
import dataclasses
import functools
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise.models.rollback import rolled_back
from shardwise.models.tp import pairing, probe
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


@dataclasses.dataclass(slots=True)
class Counter:
    count: int = 0

    def __enter__(self):
        AUXILIARY.append(None)

    def __exit__(self, *_):
        pass


def test_slots_context_managers_and_other_modules_are_put_back():
    counter, layers, notes = Counter(), [{} for _ in range(40)], collections.UserDict()
    teacher, average = nn.Linear(2, 2), torch.zeros(2)
    weight = teacher.weight
    AUXILIARY.clear()

    def function():
        with counter:
            counter.count += 1
        layers[-1]["seen"] = notes["seen"] = True
        average.data = average.data + 1
        teacher.to("meta").register_forward_hook(lambda *_: torch.zeros(2))

    with rolled_back(nn.Identity(), function):
        function()
    assert (counter.count, layers[-1], dict(notes), AUXILIARY) == (0, {}, {}, [])
    assert teacher.weight is weight and not average.any()
    same(teacher(average), teacher.bias)


def test_a_model_may_hold_an_open_file_and_results_with_a_graph(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)), torch.ones(2, 4)
    with open(tmp_path / "log", "w") as file:
        model.logger, model.last = types.SimpleNamespace(file=file), {"losses": [model(x).mean()]}
        shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        assert set(pairing.choose(probe.follow(model, x), shapes, 2).dims) == {"0.weight", "0.bias", "1.weight"}
