"""Whole models on an accelerator: the single-device result, and what a steady step costs the host."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise
from shardwise.comm.collectives.group import Group
from tests import simulator
from tests.oracle import kinds, same, whole
from tests.ranks import on_accelerator, on_simulator

pytest.importorskip("transformers")

from tests.models import zoo

CASES = [("llama", "tp"), ("llama", "dp"), ("llama", "cp"), ("mixtral", "ep")]


def along(mesh, *names):
    return shardwise.init_device_mesh(mesh.device, mesh.shape, mesh_dim_names=names)


def step(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss


def gradients(model):
    return [whole(parameter.grad).cpu() for parameter in model.parameters()]


@pytest.mark.parametrize(("family", "axis"), CASES)
@on_accelerator(2)
def test_a_program_for_the_host_runs_on_the_mesh(mesh, family, axis):
    """Neither the model nor its inputs are moved by hand."""
    reference, batch = zoo.build(family), zoo.batch(family)
    model = shardwise.parallelize(copy.deepcopy(reference), along(mesh, axis))
    with shardwise.trace() as trace:
        loss = step(model, batch)
    assert loss.device == mesh.device and (axis != "ep" or "all_to_all" in kinds(trace))
    same([whole(loss).cpu(), gradients(model)], [step(reference, batch), gradients(reference)], atol=1e-4)
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    texts = [each.eval().generate(batch["input_ids"], **options).tolist() for each in (model, reference)]
    assert texts[0] == texts[1]


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, x, lengths):
        self.seen = lengths.device
        return self.layer(x.mul_(2))


@on_accelerator(2)
def test_inputs_move_only_with_the_main_one_and_writes_come_back(mesh):
    model = shardwise.parallelize(Writer(), along(mesh, "tp"), overrides={"layer": shardwise.ColwiseParallel()})
    x, lengths = torch.ones(2, 3), torch.tensor([3, 1])
    model(x, lengths)
    assert model.seen == mesh.device and x.tolist() == [[2] * 3] * 2
    with torch.inference_mode():
        model(x, lengths)
    assert x.tolist() == [[4] * 3] * 2
    model(x.to(mesh.device), lengths)
    assert model.seen == lengths.device
    assert model.layer(x).device == mesh.device  # a style moves its own input


@on_accelerator(2, 2)
def test_a_checkpoint_resumes_on_another_mesh(mesh, tmp_path):
    reference, batch = zoo.build("llama"), zoo.batch("llama")
    other = shardwise.init_device_mesh(mesh.device, (4,), mesh_dim_names=("dp",))
    models = [shardwise.parallelize(copy.deepcopy(reference), on) for on in (mesh, other)] + [reference]
    first, second, plain = ({"model": x, "optimizer": torch.optim.SGD(x.parameters(), 0.1, 0.9)} for x in models)

    def train(run):
        step(run["model"], batch), run["optimizer"].step(), run["optimizer"].zero_grad()

    train(first), train(plain)
    shardwise.save(first, tmp_path)
    shardwise.load(second, tmp_path)
    train(second), train(plain)
    same([whole(x).cpu() for x in second["model"].parameters()], list(reference.parameters()), atol=1e-4)


def steady_cost(model, batch):
    """The host syncs and the host messages of a fifth step."""
    for _ in range(4):
        step(model, batch)
    with mock.patch.object(Group, "_exchange", autospec=True, side_effect=Group._exchange) as exchange:
        with simulator.counting() as counts:
            step(model, batch)
        return counts.syncs, exchange.call_count


@pytest.mark.parametrize(("family", "axis"), [*CASES, ("gpt2", "tp"), ("gpt2", "dp")])
@on_simulator(2)
def test_a_steady_step_adds_no_sync_and_at_most_one_message(mesh, family, axis):
    """Transformers has syncs of its own. Experts add one, and one message, for each layer."""
    reference, ids = zoo.build(family).train(), zoo.batch(family)["input_ids"].to(mesh.device)
    model = shardwise.parallelize(copy.deepcopy(reference), along(mesh, axis))
    batch, layers = {"input_ids": ids, "labels": ids}, reference.config.num_hidden_layers * (axis == "ep")
    (syncs, messages), (plain, _) = steady_cost(model, batch), steady_cost(reference.to(mesh.device), batch)
    assert len(syncs) <= len(plain) + layers, (syncs, plain)
    assert messages <= 1 + layers
