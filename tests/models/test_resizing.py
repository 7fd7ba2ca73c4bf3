"""`resize_token_embeddings` on a distributed model."""

import copy

import pytest
import torch

import shardwise
from shardwise import DTensor, fully_shard, parallelize
from tests.models import zoo
from tests.oracle import same
from tests.ranks import on_ranks

CHANGES = [
    {"new_num_tokens": 58, "mean_resizing": False},
    {"new_num_tokens": 61},
    {"pad_to_multiple_of": 16},
    {"new_num_tokens": 55},
]


@pytest.mark.parametrize("name, tied", [("llama", True), ("llama", False), ("bert", True)])
@pytest.mark.parametrize("names", [None, ("dp", "tp"), ("tp",), ("dp_replicate", "dp")])
@on_ranks(4)
def test_resizing(names, name, tied):
    mesh = shardwise.init_device_mesh("cpu", (2, 2) if names and names[1:] else (4,), mesh_dim_names=names)
    reference = zoo.build(name, tie_word_embeddings=tied).eval()
    model = copy.deepcopy(reference)
    model = parallelize(model, mesh) if names else fully_shard(model, mesh=mesh)
    ids = torch.randint(zoo.VOCABULARY, (4, 5))
    for change in CHANGES:
        for each in (model, reference):
            torch.manual_seed(1)
            each.resize_token_embeddings(**change)
            each.zero_grad()
            own = ids.chunk(4)[mesh.get_rank()] if each is model and not names else ids
            each(input_ids=own, labels=own).loss.backward()
        same(*[{key: (p, p.grad) for key, p in each.named_parameters()} for each in (model, reference)])
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        assert (table is head) == tied
        for weight in (table, head):
            ways = 2 if names == ("dp_replicate", "dp") else 4
            assert isinstance(weight, DTensor) and len(weight.to_local()) <= -(-len(weight) // ways)
