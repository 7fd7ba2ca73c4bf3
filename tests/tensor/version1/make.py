"""Wrote the files beside it, with the source of the first release (commit a09a31c) on PYTHONPATH.

Do not run it again with a later source: the files stand for those that users have. See ../test_pickling.py.
"""

import io
import pathlib
import zipfile

import torch
from torch import nn

import shardwise
from shardwise import ColwiseParallel, DTensor, Partial, Replicate, RowwiseParallel, Shard, distribute_tensor

ARCHIVE = pathlib.Path(__file__).with_name("saved.zip")  # holds NAME-RANK.pt


def values(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def network():
    """Of PyTorch's classes only, and with values that no random generator decides."""
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(values(*parameter.shape).sin())
    return model


def tensors(mesh):
    parameter = nn.Parameter(distribute_tensor(values(5, 3), mesh, [Replicate(), Shard(0)]))
    parameter.note = {"decay": 0.5}
    return {
        "two_axes": distribute_tensor(values(5, 3), mesh, [Shard(0), Shard(1)]),
        "one_dim_twice": distribute_tensor(values(7, 2).bfloat16(), mesh, [Shard(0), Shard(0)]),
        "transposed": distribute_tensor(values(5, 3), mesh, [Shard(0), Replicate()]).t(),
        "sub_mesh": distribute_tensor(values(5, 3), mesh["tp"], [Shard(1)]),
        "replicated": distribute_tensor(values(5, 3), mesh, [Replicate(), Replicate()]),
        "partial": DTensor.from_local(values(5, 3) / 2, mesh, [Replicate(), Partial()]),
        "custom": distribute_tensor(values(3, 4), mesh["tp"], [Shard(1)]).view(12),
        "parameter": parameter,
    }


def sharded(mesh):
    model = network()
    shardwise.fully_shard(model[0], mesh=mesh)
    return shardwise.fully_shard(model, mesh=mesh)


def styled(mesh):
    return shardwise.parallelize_module(network(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


MAKERS = {
    "tensors": tensors,
    "fsdp_parameter": lambda mesh: sharded(mesh)[0].weight,
    "fsdp_state_dict": lambda mesh: sharded(mesh).state_dict(),
    "meshes": lambda mesh: [mesh, mesh["tp"]],
    "placements": lambda mesh: [Shard(1), Replicate(), Partial("max"), *tensors(mesh)["custom"].placements],
    "fully_shard": sharded,
    "parallelize_module": styled,
    "both": lambda mesh: shardwise.fully_shard(styled(mesh), mesh=mesh["dp"]),
    "wrapper": lambda mesh: shardwise.FullyShardedDataParallel(network(), device_mesh=mesh["dp"]),
    "parallelize": lambda mesh: shardwise.parallelize(network(), mesh),
}


def save_all():
    mesh, files = shardwise.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), {}
    for name, make in MAKERS.items():
        torch.save(make(mesh), file := io.BytesIO())
        files[f"{name}-{mesh.get_rank()}.pt"] = file.getvalue()
    return files


if __name__ == "__main__":
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for files in shardwise.spawn(save_all, 4):
            for name, data in files.items():
                archive.writestr(name, data)
