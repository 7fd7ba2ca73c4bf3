"""Unmodified Hugging Face models whose parameters are only replaced by DTensors."""

import copy

import pytest
import torch
from torch import nn

import shardwise
from shardwise import Replicate, Shard
from tests.oracle import same
from tests.ranks import on_ranks

ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head", "wte", "mlp.c_proj")
COLUMNS = ("o_proj", "down_proj", "c_fc", "c_attn")


def build(name):
    import transformers

    if name == "llama":
        sizes = {"hidden_size": 24, "intermediate_size": 37, "num_attention_heads": 6, "num_key_value_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=53, num_hidden_layers=2, **sizes))
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=53, n_embd=20, n_head=5, n_layer=2))


def sharded(model, mesh):
    def partition(name, module, mesh):
        if name.endswith(ROWS + COLUMNS) and not isinstance(module.weight, shardwise.DTensor):
            placement = Shard(0) if name.endswith(ROWS) else Shard(1)
            module.weight = nn.Parameter(shardwise.distribute_tensor(module.weight, mesh, [placement]))

    return shardwise.distribute_module(copy.deepcopy(model), mesh, partition)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@on_ranks(3)
def test_training_equals_one_process(mesh, name, options):
    reference = build(name)
    batches, histories = torch.randint(53, (3, 2, 7)), []
    for model in (sharded(reference, mesh), reference):
        torch.manual_seed(1)
        optimizer, history = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-5, **options), []
        for ids in batches:
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            history.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
            optimizer.step()
            optimizer.zero_grad()
        histories.append((history, dict(model.named_parameters())))
    same(*histories)


@on_ranks(2)
def test_a_two_layer_llama_makes_no_more_collectives_than_a_handwritten_plan(mesh):
    model, ids = sharded(build("llama"), mesh), torch.randint(53, (2, 7))
    for _ in range(2):
        with shardwise.trace() as trace:
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        assert loss.placements == (Replicate(),)
        assert len(trace.collectives) <= 14
