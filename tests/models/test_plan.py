"""The plan of `parallelize`, as data. This needs no ranks."""

import dataclasses
import pickle

import pytest
import torch
from torch import nn

import shardwise
from shardwise.layout import runs
from shardwise.models.apply import apply_plan
from shardwise.models.plan import make_plan
from tests.models import zoo
from tests.ranks import on_ranks


def meta_mesh(**sizes):
    return shardwise.init_device_mesh("meta", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def atoms(value):
    if dataclasses.is_dataclass(value):
        assert value.__dataclass_params__.frozen
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return [atom for part in value for atom in atoms(part)] if isinstance(value, tuple) else [value]


def state_of(model):
    """Changes with any attribute, hook, class or value."""
    modules = [
        (type(part), {name: dict(x) if isinstance(x, dict) else x for name, x in vars(part).items()})
        for part in model.modules()
    ]
    tensors = [(type(x), list(vars(x)), x.tolist()) for x in (*model.parameters(), *model.buffers())]
    return modules, tensors, torch.get_rng_state().tolist()


def test_a_plan_for_1024_ranks_is_plain_data():
    mesh = meta_mesh(dp=64, ep=2, cp=4, tp=2)
    options = {"mixed_precision": torch.bfloat16, "overrides": {"lm_head": shardwise.ColwiseParallel()}}
    with torch.device("meta"):
        models = [zoo.build("mixtral", num_hidden_layers=2, num_local_experts=3) for _ in range(2)]
    plan, again = (make_plan(model, mesh, **options) for model in models)

    assert all(isinstance(atom, str | int | torch.dtype | None) for atom in atoms(plan))
    assert plan == again == pickle.loads(pickle.dumps(plan)) and hash(plan) == hash(again)
    assert repr(plan) == repr(again) and "model.layers.1.mlp.experts" in repr(plan)
    assert plan != make_plan(models[0], mesh, sequence_parallel=True, **options)

    assert (plan.data_axes, plan.shard_axes, plan.replica_axes) == ((0, 1), (0, 1), (2,))
    assert plan.blocks == ("model.layers.0", "model.layers.1")
    assert [stack.experts_per_rank for stack in plan.stacks] == [(2, 1), (2, 1)]
    assert "model.layers.0.self_attn.o_proj" in [layer.module for layer in plan.tp.summed_outputs]

    apply_plan(models[1], mesh, plan, options["overrides"])  # which was made from the other model
    assert models[1].parallel_plan.layouts["model.layers.0.self_attn.o_proj.weight"].endswith("dim 1 over tp (16|8)")


@pytest.mark.parametrize(
    ("family", "sizes", "expected"),
    [
        ("mixtral", {"ep": 2}, ((0,), (), (0,))),
        ("llama", {"ep": 2}, ((0,), (0,), ())),
        ("mixtral", {"ep": 2, "dp_replicate": 2, "dp": 2}, ((0, 1, 2), (2, 0), (1,))),
        ("mixtral", {"dp": 1, "cp": 2}, ((), (), (1,))),
    ],
)
def test_what_each_axis_does_to_dense_layers(family, sizes, expected):
    plan = make_plan(zoo.build(family, num_hidden_layers=1), meta_mesh(**sizes))
    assert (plan.data_axes, plan.shard_axes, plan.replica_axes) == expected
    assert len(plan.warnings) == (family == "llama")


def test_the_plan_says_what_tp_shards_and_what_an_override_keeps_whole():
    model = nn.Sequential(nn.Linear(4, 7), nn.ReLU(), nn.Linear(7, 4))
    plan = make_plan(model, meta_mesh(tp=2)).tp
    sizes = {each.name: (each.dim, *map(runs.length, each.sharding[0].shards)) for each in plan.sharded}
    assert sizes == {"0.weight": (0, 4, 3), "0.bias": (0, 4, 3), "2.weight": (1, 4, 3)}
    plan = make_plan(model, meta_mesh(tp=2), overrides={"2": None}).tp
    assert [each.name for each in plan.sharded] == ["0.weight", "0.bias"] and not plan.summed_outputs


@on_ranks(2, 2, names=("ep", "tp"))
def test_planning_changes_nothing_and_sends_nothing(mesh):
    model = zoo.build("mixtral", num_hidden_layers=1)
    nn.utils.parametrizations.spectral_norm(model.lm_head)  # whose buffers change when its weight is read
    before = state_of(model)
    options = {"activation_checkpointing": True, "overrides": {"model.norm": shardwise.SequenceParallel()}}
    with shardwise.trace() as trace:
        if mesh.get_rank() == 3:  # a collective would wait for the others
            make_plan(model, mesh, sequence_parallel=True, **options)
    assert not trace.collectives and state_of(model) == before


@pytest.mark.parametrize(
    "options",
    [
        {"overrides": {"0": shardwise.ColwiseParallel(), "2": shardwise.RowwiseParallel(heads=3)}},
        {"overrides": {"0": shardwise.ColwiseParallel(), "3": None}},
        {"example_inputs": torch.ones(2, 5)},
        {"mixed_precision": torch.int8},
        {},  # the warning about experts, as an error
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_refusal_leaves_the_model_as_it_was(options):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    before = state_of(model)
    with pytest.raises((shardwise.ShardwiseError, UserWarning)):
        shardwise.parallelize(model, meta_mesh(ep=2, tp=2), **options)
    assert state_of(model) == before


@on_ranks(2, names=("dp",))
def test_a_trace_names_the_axis_along_which_the_first_values_are_sent(mesh):
    model = nn.Linear(2, 2, bias=False)
    nn.init.constant_(model.weight, mesh.get_rank())
    with shardwise.trace() as trace:
        shardwise.parallelize(model, mesh)
    assert {collective.axis for collective in trace.collectives} == {"dp"}
