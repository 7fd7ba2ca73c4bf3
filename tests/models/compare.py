"""A parallelized model beside its single-process twin."""

import copy

import torch
from torch import nn

import shardwise
from tests.oracle import same


def twins(reference, mesh, **options):
    return shardwise.parallelize(copy.deepcopy(reference), mesh, **options), reference


def train(model, batches):
    """The losses and gradient norms of a stock loop, and the weights and buffers that it ends with."""
    torch.manual_seed(1)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, history = torch.optim.AdamW(trained, lr=1e-2, eps=1e-3, fused=True), []
    for batch in batches:
        loss = model(**batch)["loss"]
        loss.backward()
        history.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history, dict(model.state_dict())


def check_training(model, reference, batches):
    same(train(model, batches), train(reference, batches))


def check_generation(model, reference, inputs, **options):
    results = []
    for each in (model, reference):
        torch.manual_seed(2)
        results.append(each.eval().generate(**inputs, **{"max_new_tokens": 4, "min_new_tokens": 4, **options}))
    assert type(results[0]) is torch.Tensor
    assert torch.equal(*results)
