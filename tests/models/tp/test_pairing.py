"""The probe and the choice of shardings, which need no ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwise.models.tp import pairing, probe
from tests.models import zoo


def shardings_of(model, ranks, example=None):
    """For each sharded parameter, the dim and each rank's runs."""
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    chosen = pairing.choose(probe.follow(model, example), shapes, ranks)
    return {name: (dim, *sharding[0].shards) for name, (dim, sharding) in chosen.dims.items()}


class Interleaved(nn.Module):
    """Three heads, each stored as q, k and v side by side, with names that say nothing."""

    def __init__(self):
        super().__init__()
        self.b, self.a = nn.Linear(6, 5), nn.Linear(5, 18)

    def forward(self, x, temperature):
        q, k, v = self.a(x).unflatten(-1, (3, 3, 2)).unbind(-2)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / temperature["value"]
        return self.b(torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2))


def test_heads_are_found_from_the_data_flow_alone():
    shardings = shardings_of(Interleaved(), 2, (torch.ones(2, 4, 5), {"value": 2}))
    heads = (0, ((0, 12),), ((12, 18),))
    assert shardings == {"a.weight": heads, "a.bias": heads, "b.weight": (1, ((0, 4),), ((4, 6),))}


def test_packed_parts_of_unequal_size_are_sharded_between_key_heads():
    shardings = shardings_of(zoo.build("phi3"), 2)
    assert shardings["model.layers.0.self_attn.qkv_proj.weight"][1] == ((0, 16), (24, 32), (36, 44))
    assert shardings["model.layers.0.mlp.gate_up_proj.weight"][1] == ((0, 19), (37, 56))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_with_fewer_key_heads_than_ranks_each_rank_takes_queries_of_every_group(attention):
    shardings = shardings_of(zoo.build("llama", num_key_value_heads=2, attn_implementation=attention), 3)
    assert shardings["model.layers.0.self_attn.q_proj.weight"][1] == ((0, 4), (12, 16))
    assert "model.layers.0.self_attn.k_proj.weight" not in shardings


def test_the_residual_stream_stays_whole():
    class Residual(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x + F.relu(layer(x))
            return x

    assert shardings_of(Residual(*(nn.Linear(8, 8) for _ in range(3))), 2) == {}


def test_parts_that_the_input_does_not_reach_are_probed_on_their_own():
    towers = nn.ModuleDict({name: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)) for name in "ab"})
    assert {name: dim for name, (dim, *_) in shardings_of(towers, 2).items() if "weight" in name} == {
        "a.0.weight": 0,
        "a.2.weight": 1,
        "b.0.weight": 0,
        "b.2.weight": 1,
    }


def test_the_probe_leaves_no_trace_and_needs_no_values():
    model, calls = zoo.build("gpt2"), []
    model.lm_head.register_forward_hook(lambda *args: calls.append(args))
    state = torch.get_rng_state()
    shardings = shardings_of(model, 3)
    assert not calls and model.training and torch.equal(state, torch.get_rng_state())
    with torch.device("meta"):
        assert shardings_of(zoo.build("gpt2"), 3) == shardings
