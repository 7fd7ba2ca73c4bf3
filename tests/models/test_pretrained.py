"""Real weights from the Hugging Face hub."""

import functools

import pytest
import torch

import shardwise
from tests.oracle import same
from tests.ranks import on_ranks

TEXT = "The lighthouse stood on a rock at the mouth of the harbour, and"


def text_and_losses(model, ids):
    tokens = model.generate(ids, max_new_tokens=6, do_sample=False, pad_token_id=0).tolist()
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=1e-3), []
    for _ in range(2):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return tokens, losses


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@functools.cache
def in_one_process(name):
    import huggingface_hub
    import transformers

    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} is not cached, and cannot be downloaded: {error}")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    return folder, ids, text_and_losses(load(folder), ids)


@pytest.fixture(params=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def pretrained(request):
    return in_one_process(request.param)


def check(mesh, folder, ids, want):
    model = shardwise.parallelize(load(folder), mesh)
    assert all("wpe" in name for name in model.parallel_plan.unrecognized)
    tokens, losses = text_and_losses(model, ids)
    assert tokens == want[0]
    same(losses, want[1])


@pytest.mark.slow
@on_ranks(2, names=("tp",), timeout=600)
def test_the_same_text_and_losses_on_two_ranks(mesh, pretrained):
    check(mesh, *pretrained)


@pytest.mark.slow
@on_ranks(3, names=("tp",), timeout=600)
def test_the_same_text_and_losses_on_three_ranks(mesh, pretrained):
    check(mesh, *pretrained)
