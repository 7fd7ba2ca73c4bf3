"""Unmodified models of many families train and generate as in one process."""

import warnings
from collections import Counter

import pytest

import shardwise
from shardwise.tensor.dispatch.planning import GatherWarning
from tests.models import zoo
from tests.models.compare import check_generation, check_training, twins
from tests.oracle import kinds
from tests.ranks import on_ranks

TRANSFORMERS = [name for name in [*zoo.FAMILIES, "nn.Transformer"] if name != "resnet"]


def prompts(name):
    """Padded on the left."""
    return {key: value.flip(-1) for key, value in zoo.batch(name).items() if key != "labels"}


@pytest.mark.parametrize("name", TRANSFORMERS)
@on_ranks(2, 2)
def test_training_and_generation_under_dp_and_tp(mesh, name):
    model, reference = twins(zoo.build(name), mesh)
    whole = sum(parameter.nbytes for parameter in reference.parameters())
    held = sum(parameter.to_local().nbytes for parameter in model.parameters())
    assert held == model.parallel_plan.bytes_per_rank[mesh.rank] < 0.34 * whole
    warnings.simplefilter("error", GatherWarning)
    check_training(model, reference, [zoo.batch(name) for _ in range(2)])
    if hasattr(reference, "generate"):
        check_generation(model, reference, prompts(name), max_new_tokens=2, min_new_tokens=2)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
@on_ranks(3, names=("tp",))
def test_every_kind_of_search_under_tp(mesh, name):
    model, reference = twins(zoo.build(name), mesh)
    for options in ({}, {"do_sample": True, "top_k": 10}, {"num_beams": 2}):
        check_generation(model, reference, prompts(name), **options)


@on_ranks(2, 2)
def test_beams_and_sampling_with_a_sharded_batch(mesh):
    check_generation(*twins(zoo.build("llama"), mesh), prompts("llama"), num_beams=2, do_sample=True)


@pytest.mark.parametrize("name", ["qwen3", "gemma", "bert", "nn.Transformer"])
@on_ranks(3, names=("tp",))
def test_sequence_parallelism_with_recomputation(mesh, name):
    model, reference = twins(zoo.build(name), mesh, sequence_parallel=True, activation_checkpointing=True)
    check_training(model, reference, [zoo.batch(name) for _ in range(2)])


@on_ranks(3, names=("tp",))
def test_fewer_key_heads_than_ranks(mesh):
    model, reference = twins(zoo.build("llama", num_key_value_heads=2), mesh)
    assert len(model.model.layers[0].self_attn.q_proj.weight.to_local()) == 8
    check_training(model, reference, [zoo.batch("llama")])
    check_generation(model, reference, prompts("llama"))


@pytest.mark.parametrize("recompute", [False, True])
@on_ranks(3, names=("dp",))
def test_batch_norm_sees_the_whole_batch_though_a_rank_has_no_rows(mesh, recompute):
    model, reference = twins(zoo.build("resnet"), mesh, activation_checkpointing=recompute)
    check_training(model, reference, [zoo.batch("resnet", rows=2) for _ in range(2)])


@pytest.mark.parametrize("names", [("dp_replicate", "dp"), ("tp", "dp_replicate"), ("tp", "dp")], ids="-".join)
@on_ranks(4)
def test_dims_combine_in_any_order(names):
    mesh = shardwise.init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    model, reference = twins(zoo.build("qwen3"), mesh, sequence_parallel="tp" in names)
    check_training(model, reference, [zoo.batch("qwen3") for _ in range(2)])


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3"])
@on_ranks(3, names=("tp",))
def test_the_collectives_of_one_decoder_layer(mesh, name, sequence_parallel):
    def count(layers):
        model = zoo.build(name, num_hidden_layers=layers)
        shardwise.parallelize(model, mesh, sequence_parallel=sequence_parallel)
        with shardwise.trace() as forward:
            loss = model(**zoo.batch(name)).loss
        with shardwise.trace() as backward:
            loss.backward()
        return Counter(kinds(forward)), Counter(kinds(backward))

    each_way = {"all_gather": 2, "reduce_scatter": 2} if sequence_parallel else {"all_reduce": 2}
    assert [two - one for one, two in zip(count(1), count(2))] == [each_way, each_way]


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@on_ranks(3, names=("tp",))
def test_logits_stay_sharded_by_vocabulary(mesh, tied, sequence_parallel):
    model = zoo.build("llama", tie_word_embeddings=tied)
    shardwise.parallelize(model, mesh, sequence_parallel=sequence_parallel)
    assert model(**zoo.batch("llama")).logits.placements == (shardwise.Shard(2),)
