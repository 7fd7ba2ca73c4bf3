"""On a torch newer than any that we have tested, verifies at import that the private hooks still do their job."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.mesh.device_mesh import init_device_mesh
from shardwise.layout.placements import Shard
from shardwise.tensor.api.factories import ones

NEWEST_TESTED = (2, 16)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def run_if_untested() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED:
        run()


def run() -> None:
    """A gradient must reach a sharded weight through each hook. A mesh on the meta device needs no processes."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            mesh = init_device_mesh("meta", (2,))
            weight = ones(4, 3, device_mesh=mesh, placements=[Shard(0)], requires_grad=True)
            out = _Identity.apply(F.linear(torch.ones(1, 3, device="meta"), weight))
            if out.placements != (Shard(1),):
                raise RuntimeError(f"linear came out as {out.placements}")
            torch.autograd.backward(out, torch.ones(1, 4, device="meta"))
            if weight.grad is None:
                raise RuntimeError("a gradient was lost")
    except Exception as error:
        raise ShardwiseRuntimeError(
            f"Shardwise does not work on torch {torch.__version__}, in which a private hook that it uses has changed "
            f"({error}). Install torch {'.'.join(map(str, NEWEST_TESTED))} or older, or a newer Shardwise."
        ) from error
