"""Small training runs for the checkpoint tests."""

import pathlib

import torch
from torch import nn

import shardwise
from shardwise import Replicate, Shard
from shardwise.checkpoint.format import manifest

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.05, amsgrad=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
    "nadam": lambda parameters: torch.optim.NAdam(parameters, lr=0.05),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.05),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters, lr=0.05),
}


def sharded(model, mesh):
    """Every parameter sharded along each mesh dim that it has a dim for. The sizes leave uneven and empty shards."""

    def partition(name, module, mesh):
        for key, parameter in list(module.named_parameters(recurse=False)):
            placements = [Shard(axis) if axis < parameter.ndim else Replicate() for axis in range(mesh.ndim)]
            setattr(module, key, nn.Parameter(shardwise.distribute_tensor(parameter, mesh, placements)))

    return model if mesh is None else shardwise.distribute_module(model, mesh, partition)


def fresh_run(mesh, seed=0, optimizer="adamw", device="cpu", shard=sharded):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(0.3), nn.Linear(7, 1))
    shard(model, mesh)
    made = OPTIMIZERS[optimizer](model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(made, [1, 3], gamma=0.5)
    return {"model": model, "optimizer": made, "scheduler": scheduler, "step": 0}


def train(run, until):
    while run["step"] < until:
        run["optimizer"].zero_grad()
        run["model"](torch.randn(6, 5)).square().mean().backward()
        run["optimizer"].step()
        run["scheduler"].step()
        run["step"] += 1
    return run


def data_files(folder):
    return sorted(pathlib.Path(folder).glob("*.safetensors"))


def edit_manifest(folder, change):
    """Changes the manifest and gives it a valid checksum, as a faulty writer would."""
    path = folder / manifest.NAME
    fields = manifest.read_json(path)
    del fields["checksum"]
    change(fields)
    path.write_bytes(manifest.dumps(fields))
