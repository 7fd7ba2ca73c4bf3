"""Small models, and training them beside their unsharded twins."""

import copy

import torch
from torch import nn

from shardwise import fully_shard
from tests.oracle import same


def mlp():
    """No size divides by 2 or 3, and the last layer has fewer rows than there are ranks."""
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1))


class Net(nn.Module):
    """A module from a function of itself and its inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def twins(model):
    return model, copy.deepcopy(model)


def shard_layers(model, mesh, **options):
    for child in model.children():
        if list(child.parameters()):
            fully_shard(child, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def sharded_twins(model, mesh, **options):
    model, reference = twins(model)
    return shard_layers(model, mesh, **options), reference


def weights(model):
    return dict(model.named_parameters())


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def energy(model, batch):
    return model(batch).float().square().mean()


def backward(model, reference, mesh, loss=energy, batches=None):
    """Each rank of `mesh` feeds its own batch to `model`, and `reference` averages over all of them."""
    batches = torch.randn(mesh.size(), 3, 5) if batches is None else batches
    loss(model, batches[mesh.grid.ranks.index(mesh.get_rank())]).backward()
    (sum(loss(reference, batch) for batch in batches) / len(batches)).backward()


def check_gradients(model, reference, mesh, loss=energy, batches=None, **tolerance):
    backward(model, reference, mesh, loss, batches)
    same(gradients(model), gradients(reference), **tolerance)


def check_training(model, reference, mesh, loss=energy, batches=None):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.3, momentum=0.5) for each in (model, reference)]
    for _ in range(3):
        check_gradients(model, reference, mesh, loss, batches)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    same(weights(model), weights(reference))
