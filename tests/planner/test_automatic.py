"""`parallelize` without a mesh."""

import copy
import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise import parallelize
from shardwise.models.data import generators
from shardwise.planner import automatic, measuring
from tests.oracle import same
from tests.planner.common import H100, batch_of, llama
from tests.ranks import on_accelerator, on_ranks


def given(**changes):
    """So that the choice does not depend on how busy this machine is."""
    machine = dataclasses.replace(H100, kernel_us=0, operator_us=0, host_latency_us=0, **changes)
    return mock.patch.object(automatic, "measure", lambda _: machine)


def check_step(model, reference, **batch):
    losses = [each(**batch).loss for each in (model, reference)]
    same(*losses)
    for loss in losses:
        loss.backward()
    same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


@on_ranks(2, transport=("shm", "gloo"))
def test_it_measures_chooses_and_says_why():
    reference = llama(2, "cpu", max_position_embeddings=32)
    state, model = torch.get_rng_state(), parallelize(copy.deepcopy(reference))
    assert torch.equal(state, torch.get_rng_state())
    plan, reasons = model.parallel_plan, [None, None]
    dist.all_gather_object(reasons, plan.reason)
    assert reasons[0] == reasons[1] and plan.mesh.size() == 2
    assert f"Chose {plan.mesh.mesh_dim_names[0]}=2 for 2 cpu ranks" in str(plan) and "2 x 32 (a guess" in plan.reason
    check_step(model, reference, **batch_of(3, device="cpu"))


@pytest.mark.parametrize(("rows", "length", "axes"), [(1, 4, {"tp"}), (64, 24, {"dp", "dp_replicate"})])
@on_ranks(2)
def test_the_example_decides(rows, length, axes):
    """On a slow link, few tokens are cheaper to send than the weights, and many are dearer."""
    example = batch_of(rows, length, "cpu")
    with given(host_gb_per_s=0.01):
        plan = parallelize(llama(2, "cpu"), example_inputs=example).parallel_plan
    assert set(plan.mesh.mesh_dim_names) <= axes and f"a batch of {rows} x {length}." in plan.reason


@on_ranks(2)
def test_options_get_the_dims_that_they_need_and_too_little_memory_warns():
    reference = llama(1, "cpu", max_position_embeddings=8)
    with given(memory_gib=1e-6), pytest.warns(UserWarning, match="needs least memory.*does not fit"):
        model = parallelize(copy.deepcopy(reference), sequence_parallel=True, zero_stage=2)
    assert {"dp", "tp"} <= set(model.parallel_plan.mesh.mesh_dim_names)
    check_step(model, reference, **batch_of(3, 5, "cpu"))


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x)[x[:, 0] > 0]


@on_ranks(2)
def test_a_model_that_has_no_dry_run_gets_dp():
    with given():
        plan = parallelize(Picky()).parallel_plan
    assert plan.mesh.mesh_dim_names == ("dp",) and "no dry run could compare" in plan.reason


class Drawing(Picky):
    """As LayerDrop and SpecAugment do."""

    def forward(self, x):
        return self.layer(x) * (random.random() + np.random.rand() + torch.rand([]).item())


@on_ranks(2)
def test_choosing_draws_no_numbers():
    model = Drawing()
    before = generators.capture()
    with given():
        assert "fastest mesh" in parallelize(model).parallel_plan.reason
    assert generators.capture() == before


@on_ranks(2)
def test_a_wrapped_forward_runs_on_the_copy():
    model, calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    model.forward = torch.enable_grad()(model.forward)
    with given():
        assert "fastest mesh" in parallelize(model, example_inputs=torch.ones(6, 4)).parallel_plan.reason
    assert not calls and model[1].num_batches_tracked == 0


@on_ranks(2)
def test_a_cache_in_the_example_is_not_filled():
    reference, batch = llama(1, "cpu"), batch_of(2, 4, "cpu")
    model, example = copy.deepcopy(reference), {"input_ids": batch["input_ids"]}
    caches = [reference(**example, use_cache=True).past_key_values for _ in range(2)]  # with a graph
    with given():
        plan = parallelize(model, example_inputs=example | {"past_key_values": caches[0]}).parallel_plan
    assert "fastest mesh" in plan.reason
    same(*[[layer.keys for layer in cache.layers] for cache in caches])


class Stepwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.steps = {"all": [lambda x: self.layer(x), lambda x: self.norm(x)]}

    def forward(self, x, outputs):
        for step in self.steps["all"]:
            outputs.append(x := step(x))
        return x


@on_ranks(2)
def test_closures_in_containers_run_on_the_copy_and_a_list_in_the_example_stays_empty():
    model, outputs = Stepwise(), []
    with given():
        plan = parallelize(model, example_inputs=(torch.ones(6, 4), outputs)).parallel_plan
    assert model.norm.num_batches_tracked == 0 and not outputs and "fastest mesh" in plan.reason


@on_ranks(2)
def test_it_compares_meshes_in_inference_mode():
    model = nn.Linear(4, 4)
    with given(), torch.inference_mode():
        assert "(optimizer " in parallelize(model).parallel_plan.reason  # so the dry run had gradients
        assert parallelize(nn.Linear(4, 4))(torch.ones(2, 4)).shape == (2, 4)
    model(torch.ones(2, 4)).sum().backward()
    same(model.bias.grad, torch.full((4,), 2.0))


@on_ranks(2)
def test_the_example_may_be_made_of_each_ranks_rows(mesh):
    reference, x = nn.Linear(4, 4), torch.randn(6, 4)
    example = shardwise.distribute_tensor(x, mesh, [shardwise.Shard(0)])
    with given():
        model = parallelize(copy.deepcopy(reference), example_inputs=example)
    assert "a batch of 6 x 4." in model.parallel_plan.reason
    same(model(x), reference(x))


@on_ranks(2)
def test_a_toy_input_is_no_reason_for_tp():
    with given(host_gb_per_s=0.01):
        assert "tp" not in parallelize(nn.Linear(64, 64)).parallel_plan.mesh.mesh_dim_names


@on_ranks(2)
def test_quantized_weights_get_dp():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    reference, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    quantize_(reference, Int8WeightOnlyConfig())
    with given():
        model = parallelize(copy.deepcopy(reference))
    assert model.parallel_plan.mesh.mesh_dim_names == ("dp",) and "nor the kernels" in model.parallel_plan.reason
    same(model(x), reference(x))


@on_ranks(2)
def test_wrong_options_are_refused_on_every_rank_and_an_enclosing_mesh_counts(mesh):
    with pytest.raises(ValueError, match="need a mesh with a dim named 'pp'"):
        parallelize(Picky(), stages_per_rank=2)
    with pytest.raises(TypeError, match="mixed_precision"):
        parallelize(Picky(), mixed_precision="bf16")
    with shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=("cp",)) as entered:
        plan = parallelize(Picky()).parallel_plan
    assert plan.mesh is entered and not plan.reason


@on_accelerator(2)
def test_it_follows_the_model_to_its_accelerator(mesh):
    reference = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(mesh.device)
    x = torch.randn(6, 4).to(mesh.device)
    with mock.patch.multiple(measuring, _LONG_ENOUGH=0, _ROUNDS=1, _ELEMENTS_ON_ACCELERATORS=64):
        model = parallelize(copy.deepcopy(reference), example_inputs=x)
    assert model.parallel_plan.mesh.device == mesh.device and "fastest mesh" in model.parallel_plan.reason
    same(model(x), reference(x))
