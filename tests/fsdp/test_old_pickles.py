"""Whole models that the first release pickled."""

from pathlib import Path

import torch
from torch import nn

from tests.fsdp.common import check_training, energy, gradients, twins
from tests.fsdp.version1.make import plain_model
from tests.oracle import same
from tests.ranks import on_ranks


def load(mesh):
    return torch.load(Path(__file__).parent / "version1" / f"rank{mesh.get_rank()}.pt", weights_only=False)


@on_ranks(2)
def test_a_sharded_model_trains_and_takes_in_new_parameters(mesh):
    (model, _), reference = load(mesh), plain_model()
    model[3], reference[3] = twins(nn.Linear(3, 2))
    check_training(model, reference, mesh)


@on_ranks(2)
def test_a_model_with_styles_keeps_its_hooks(mesh):
    (_, model), reference, x = load(mesh), plain_model(), torch.randn(2, 4, 5)
    energy(model, x.chunk(2, 1)[mesh.get_rank()]).backward()
    energy(reference, x).backward()
    same(gradients(model), gradients(reference))
