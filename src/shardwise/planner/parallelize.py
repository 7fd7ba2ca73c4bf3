"""`parallelize`: one line that lays a whole model out over a mesh."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from shardwise.comm.mesh.device_mesh import DeviceMesh, current_mesh
from shardwise.fsdp.policies import MixedPrecisionPolicy
from shardwise.models.inputs import with_tensors
from shardwise.models.parallelize import lay_out
from shardwise.models.plan import Overrides
from shardwise.models.tp import probe
from shardwise.planner.automatic import choose_mesh
from shardwise.tensor.core.meshes import given_or_current
from shardwise.tensor.dtensor import DTensor

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M,
    mesh: DeviceMesh | None = None,
    *,
    sequence_parallel: bool = False,
    mixed_precision: torch.dtype | MixedPrecisionPolicy | None = None,
    activation_checkpointing: bool | Literal["selective"] = False,
    zero_stage: int = 3,
    overrides: Overrides | None = None,
    example_inputs: probe.Example | None = None,
    batch_dim: int | None = None,
    split_points: Sequence[str] | None = None,
    stages_per_rank: int = 1,
    compile: bool | str = False,
) -> M:
    """Lays `model` out over `mesh`, in place, and returns it. `print(model.parallel_plan)` shows what was chosen.

    The names of the mesh's dims say what to do: `dp` is fully sharded data parallelism, `dp_replicate` is data
    parallelism with whole copies, `tp` is tensor parallelism, `ep` spreads experts, `cp` shards the sequence, and `pp`
    deals the blocks out to the stages of a pipeline.

    The program stays the single-device one: every rank passes the whole batch, or a DTensor made of its own part, and
    gets the global loss. The weights are those of the mesh's first rank.

    What `tp` does beyond attention and MLPs:

    - State-space and linear-attention layers are sharded by heads or channels, with the depthwise convolution and the
      scan. Mamba adds one small all-reduce in forward and one in backward, and Zamba's backward one for each position.
    - With fewer Mamba-2 groups than ranks, each rank takes some heads of every group. B and C are gathered, and the
      gated norm sums its statistics over the ranks.
    - Two convolutions in a row, as in a U-Net's residual block, are paired by channels. The groups of a norm or a
      convolution are not split. Convolutions on the residual path are replicated.
    - A matrix for each head goes to the rank that has that head.
    - A part that the input does not reach, such as a vision tower, is tried with inputs of its own. If that fails, it
      follows its Hugging Face `tp_plan`, or else is replicated.

    The pairs of layers are found by running a copy on the CPU. That uses Transformers' eager attention in place of a
    GPU kernel, and a custom operator's fake implementation. An `autograd.Function` that cannot run there is taken to
    return the shape of its first activation. Any other such kernel leaves its layer unsharded.

    Args:
        mesh: By default that of the enclosing `with mesh:`. Outside one, dry runs choose a mesh for all of the job's
            ranks, on the host's accelerator if it has one. `model.parallel_plan` then has the mesh and the reason.
        sequence_parallel: Between the layers that `tp` shards, shard activations along the sequence.
        mixed_precision: The dtype to compute in, or a whole policy. The optimizer sees the parameters' own dtype.
        activation_checkpointing: Recompute each block in backward. With "selective", the results of matrix products
            and attention are kept, and only the rest is recomputed.
        zero_stage: What `dp` shards. With 3, weights, gradients and optimizer state. With 2, each rank keeps whole
            weights, which it gathers once after each step. With 1, whole gradients too, until they are read.
        overrides: For `tp`: patterns of module names, as in `parallelize_module`, each with a style, or with None to
            keep the module replicated.
        example_inputs: An input for the model's forward: a tensor, a tuple of arguments, or a dict of keyword
            arguments. Without a mesh, pass a whole batch, since the choice depends on its size. `tp` and `pp` need one
            only if the guessed inputs do not fit the model.
        batch_dim: The dim of the inputs that counts examples. By default 0, or 1 for layers with `batch_first=False`.
        split_points: For `pp`: the name of the module that starts each stage but the first. By default the stages
            are balanced.
        stages_per_rank: For `pp`: above 1, the stages go round the ranks, and `forward_backward` interleaves them.
        compile: Compile each block with `torch.compile`, once for all blocks of a kind. A string names the backend:
            "eager" replays a block's operators on the local tensors, and generates no code.
    """
    options = {
        "sequence_parallel": sequence_parallel,
        "mixed_precision": mixed_precision,
        "activation_checkpointing": activation_checkpointing,
        "zero_stage": zero_stage,
        "overrides": overrides,
        "example_inputs": example_inputs,
        "batch_dim": batch_dim,
        "split_points": split_points,
        "stages_per_rank": stages_per_rank,
        "compile": compile,
    }
    if mesh is not None or current_mesh() is not None:
        return lay_out(model, given_or_current(mesh), **options)
    # Only the first rank makes dry runs, so they must not touch a DTensor.
    options["example_inputs"] = with_tensors(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, example_inputs)
    mesh, reason, fits = choose_mesh(model, options)
    if not fits:
        advice = "Try activation_checkpointing=True, or let `shardwise plan` find microbatches or more devices."
        warnings.warn(f"{reason}\n{advice}", stacklevel=2)
    laid_out: Any = lay_out(model, mesh, **options)
    laid_out.parallel_plan = dataclasses.replace(laid_out.parallel_plan, reason=reason)
    return model
