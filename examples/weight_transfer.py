"""A trainer on 4 ranks sends its weights to a differently sharded server on 3 others, after every few steps.

    python examples/weight_transfer.py

The trainer keeps float32 weights on a 2 x 2 mesh. The server keeps bfloat16 weights, cut three ways for tensor
parallelism. One call moves the whole state dict, and each server rank receives only its own pieces.
"""

import math
import sys

import torch
from torch import nn

import shardwise
from shardwise import DeviceMesh, Replicate, Shard

WIDTH, HIDDEN, BLOCKS = 128, 500, 4
ROUNDS, STEPS = 3, 5
TOLERANCE = 0.02  # of the server's loss, which is computed in bfloat16

# By the end of a parameter's name.
TRAINER_PLACEMENTS = {
    "up.weight": [Shard(1), Shard(0)],
    "up.bias": [Replicate(), Shard(0)],
    "down.weight": [Shard(0), Shard(1)],
    "down.bias": [Replicate(), Replicate()],
}
SERVER_PLACEMENTS = {
    "up.weight": [Shard(0)],
    "up.bias": [Shard(0)],
    "down.weight": [Shard(1)],
    "down.bias": [Replicate()],
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def build(mesh, placements, dtype):
    """The model, with each weight made in its layout."""
    with torch.device("meta"):
        model = nn.Sequential(*[Block() for _ in range(BLOCKS)])
    state = {
        name: shardwise.randn(tensor.shape, dtype=dtype, device_mesh=mesh, placements=placements[name.split(".", 1)[1]])
        / math.sqrt(HIDDEN)
        for name, tensor in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)
    return model


def loss_of(model, dtype):
    x = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(1))
    return (model(x.to(dtype)).float() - x.sin()).square().mean()


def train(mesh):
    model = build(mesh, TRAINER_PLACEMENTS, torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(ROUNDS):
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, torch.float32).backward()
            optimizer.step()
        shardwise.transfer(model.state_dict(), None)
        yield loss_of(model, torch.float32).item()


def serve(mesh):
    model = build(mesh, SERVER_PLACEMENTS, torch.bfloat16).requires_grad_(False)
    for _ in range(ROUNDS):
        with shardwise.trace() as traced:
            shardwise.transfer(None, model.state_dict())
        received = sum(collective.bytes_received for collective in traced.collectives)
        yield loss_of(model, torch.bfloat16).item(), len(traced.collectives), received


def run_rank():
    torch.manual_seed(0)
    trainer, server = DeviceMesh("cpu", [[0, 1], [2, 3]]), DeviceMesh("cpu", [4, 5, 6])
    return list(train(trainer) if server.get_coordinate() is None else serve(server))


def main():
    results = shardwise.spawn(run_rank, 7)
    whole = sum(parameter.numel() for parameter in Block().parameters()) * BLOCKS * torch.bfloat16.itemsize
    print(f"The model has {4 * BLOCKS} tensors, {whole:,} bytes in bfloat16.")
    print("round  trainer's loss  server's loss  collectives  bytes received by rank 4")
    for number, (trained, (served, collectives, received)) in enumerate(zip(results[0], results[4]), 1):
        print(f"{number:5}  {trained:14.4f}  {served:13.4f}  {collectives:11}  {received:24,}")
        if not math.isclose(trained, served, rel_tol=TOLERANCE):
            sys.exit("The server's loss differs from the trainer's.")


if __name__ == "__main__":
    main()
