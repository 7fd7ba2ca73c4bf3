"""On a torch newer than any that we have tested, verifies at import that the private hooks still do their job."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.mesh.device_mesh import init_device_mesh
from shardwise.layout.placements import Shard
from shardwise.tensor.api.factories import ones
from shardwise.tensor.core.reading import local_of

NEWEST_TESTED = (2, 16)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _leads_to(node: Any, leaf: torch.Tensor) -> bool:
    return node is not None and (
        getattr(node, "variable", None) is leaf or any(_leads_to(earlier, leaf) for earlier, _ in node.next_functions)
    )


def run_if_untested() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED:
        run()


def run() -> None:
    """A gradient must reach a sharded weight through each hook. A mesh on the meta device needs no processes.

    It reads the graph and runs no backward: on a host with a GPU that would start the engine's threads, after which
    no fork of this process, such as a rank, could run one.
    """
    try:
        with torch.inference_mode(False), torch.enable_grad():
            mesh = init_device_mesh("meta", (2,))
            weight = ones(4, 3, device_mesh=mesh, placements=[Shard(0)], requires_grad=True)
            out = _Identity.apply(F.linear(torch.ones(1, 3, device="meta"), weight))
            if out.placements != (Shard(1),):
                raise RuntimeError(f"linear came out as {out.placements}")
            if not _leads_to(local_of(out).grad_fn, local_of(weight)):
                raise RuntimeError("a gradient would be lost")
    except Exception as error:
        raise ShardwiseRuntimeError(
            f"Shardwise does not work on torch {torch.__version__}, in which a private hook that it uses has changed "
            f"({error}). Install torch {'.'.join(map(str, NEWEST_TESTED))} or older, or a newer Shardwise."
        ) from error
