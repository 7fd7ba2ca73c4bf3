"""Sharding on top of tensor parallelism, and whole models."""

import pytest
import torch
from torch import nn

import shardwise
from shardwise import ColwiseParallel, Replicate, RowwiseParallel, Shard, fully_shard, parallelize_module
from shardwise.fsdp.api import shard_modules
from shardwise.layout.layout import Layout
from shardwise.layout.sharding import Factor, from_sizes
from shardwise.tensor.api.placing import place
from shardwise.tensor.core.rebinding import adopt
from tests.fsdp.common import check_training, energy, gradients, mlp, shard_layers, twins, weights
from tests.oracle import kinds, same, whole
from tests.ranks import on_ranks

PAIR = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def check_llama(dp, tp=None, checkpointing=False):
    """One fused AdamW group and stock clipping, with sizes that do not divide."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 37, "hidden_size": 18, "intermediate_size": 23, "num_attention_heads": 3}
    config = LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False)
    model, reference = twins(LlamaForCausalLM(config))
    if checkpointing:
        model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        if tp is not None:
            plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
            plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
            parallelize_module(
                layer, tp, plan | {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
            )
        fully_shard(layer, mesh=dp)
    fully_shard(model, mesh=dp)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-2, fused=True) for each in (model, reference)]
    for batches in torch.randint(37, (3, dp.size(), 2, 7)):
        me = dp.grid.ranks.index(dp.get_rank())
        loss, losses = model(batches[me], labels=batches[me]).loss, [reference(x, labels=x).loss for x in batches]
        same(loss, losses[me])
        loss.backward()
        torch.stack(losses).mean().backward()
        same(*(nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model, reference


@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks(2, 2)
def test_llama(mesh, checkpointing):
    check_llama(mesh, checkpointing=checkpointing)
    check_llama(mesh["dp"], mesh["tp"], checkpointing)
    model, reference = check_llama(mesh.flatten(), checkpointing=checkpointing)
    prompt = torch.randint(37, (4, 1, 3))[mesh.get_rank()]
    same(*(each.eval().generate(prompt, max_new_tokens=4, use_cache=True) for each in (model, reference)))
    same(*(each(prompt, output_hidden_states=True).hidden_states for each in (model, reference)))


@on_ranks(2, 2, 2, names=("replicate", "shard", "tp"))
def test_three_dims(mesh):
    model, reference = twins(mlp())
    shard_layers(parallelize_module(model, mesh["tp"], PAIR), mesh["replicate", "shard"])
    assert model[2].weight.placements == (Replicate(), Shard(0), Shard(1))
    assert model[4].weight.device_mesh == mesh["replicate", "shard"]
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1, fused=True) for each in (model, reference)]
    for batches in torch.randn(3, 4, 3, 5):
        energy(model, batches[mesh.get_rank() // 2]).backward()
        energy(reference, batches).backward()
        same(*(nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in (model, reference)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    same(weights(model), weights(reference))


@pytest.mark.parametrize("sharding", [from_sizes([6, 0], (0,)), (Factor(2), *from_sizes([1, 2], (0,)))])
@on_ranks(2, 2, transport=("shm", "gloo"))
def test_ragged_and_packed_tensor_parallel_shardings(mesh, sharding):
    model, reference = twins(nn.Sequential(nn.Linear(5, 6, bias=False), nn.Tanh(), nn.Linear(6, 2)))
    tp = mesh["tp"]
    adopt(model[0].weight, place(model[0].weight, tp, Layout.replicated(tp.grid, (6, 5)).with_sharding(0, sharding)))
    check_training(shard_layers(model, mesh["dp"]), reference, mesh["dp"])


@pytest.mark.parametrize(
    ("axes", "reductions"),
    [
        ({"shard_axes": (0,)}, ["reduce_scatter"]),
        ({"shard_axes": (), "replica_axes": (0,)}, ["all_reduce"]),
        ({"shard_axes": (0,), "replica_axes": (1,)}, ["reduce_scatter", "all_reduce"]),
    ],
)
@on_ranks(2, 2)
def test_the_global_program(mesh, axes, reductions):
    model, reference = twins(mlp())
    shard_modules([parallelize_module(model, mesh["tp"], PAIR)], mesh, **axes)
    x = torch.randn(5, 5)
    loss = energy(model, shardwise.distribute_tensor(x, mesh, [Shard(0), Replicate()]))
    same(loss, expected := energy(reference, x))
    expected.backward()
    with shardwise.trace() as trace:
        loss.backward()
    same(gradients(model), gradients(reference))
    assert kinds(trace) == reductions
    assert whole(model[0].weight).shape == (7, 5)
