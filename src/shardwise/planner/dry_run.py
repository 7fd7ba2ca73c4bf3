"""`dry_run`: what a training step would take on each rank, found by one process that holds no data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn
from torch.optim import Optimizer

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.base.trace import Trace
from shardwise.planner import memory, tables
from shardwise.planner.recorder import Recorder
from shardwise.tensor.dtensor import DTensor


@dataclass(repr=False)
class DryRun:
    """What rank 0 would hold and receive, or in a pipeline the fullest rank. It is filled in when the block ends.

    Attributes:
        memory: The most bytes ever taken by "parameters", "gradients", "optimizer state", "activations",
            "gathered parameters" and "temporaries and buffers".
        memory_at_peak: The same, at the moment when their sum is highest.
        guesses: The lines that read values which depend on the data, and how often.
        stages: In a pipeline, the same for each rank of `pp`.
        pp_rank: Which of those this one describes.
    """

    trace: Trace
    memory: dict[str, int] = field(default_factory=dict)
    memory_at_peak: dict[str, int] = field(default_factory=dict)
    guesses: dict[str, int] = field(default_factory=dict)
    stages: tuple[DryRun, ...] = ()
    pp_rank: int | None = None

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory_at_peak.values())

    def __repr__(self) -> str:
        parts = [
            tables.memory(self.memory, self.memory_at_peak, self.pp_rank),
            tables.traffic((collective, 1) for collective in self.trace.collectives),
            tables.stages((x.memory[memory.PARAMETERS], x.peak_bytes, x.trace.bytes_received) for x in self.stages),
            tables.notes(self.trace, self.guesses),
        ]
        return "\n\n".join(filter(None, parts))


@contextlib.contextmanager
def dry_run(model: nn.Module, optimizer: Optimizer | None = None) -> Iterator[DryRun]:
    """Measures the training step in the block, without memory for its tensors and without other processes.

    Build `model` under `torch.device("meta")`, and lay it out over `init_device_mesh("meta", ...)`, a mesh of any
    size on which this process acts as rank 0, or as one rank of each stage of a pipeline. A real job in the same
    process is left alone.

    Meta tensors have no values. Integer and boolean tensors that depend on neither data nor weights, such as positions
    and masks, are computed all the same: up to 2^23 elements, or that many a row if all rows are equal. Control
    messages come back as if every rank had sent the same, so `from_local` takes all shards to be equal. The optimizer's
    state counts from the start, as in every step but the first.
    """
    _check(model, optimizer)
    step = Recorder(model, optimizer)
    with step.recording():
        yield (run := DryRun(step.timeline.trace))
    run.guesses = step.guesses
    if step.pipeline is None:
        run.memory, run.memory_at_peak = step.ledger.totals(0)
        return
    ranks = range(step.pipeline.stages.ranks)
    stages = tuple(DryRun(step.trace_of(i), *step.ledger.totals(i), run.guesses, pp_rank=i) for i in ranks)
    vars(run).update(vars(max(stages, key=lambda each: each.peak_bytes)), stages=stages)


def _check(model: nn.Module, optimizer: Optimizer | None) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer | None):
        raise ShardwiseTypeError(
            f"dry_run takes a model and, optionally, its optimizer. Got a {type(model).__name__} and a "
            f"{type(optimizer).__name__}."
        )
    for name, parameter in model.named_parameters():
        device = parameter.device_mesh.device if isinstance(parameter, DTensor) else parameter.device
        if not (parameter.is_meta and device.type == "meta"):
            raise ShardwiseValueError(
                f"{name} {'is on a mesh of real ranks' if parameter.is_meta else 'has real data'}. For a dry run, "
                "build the model under torch.device('meta'), and lay it out over init_device_mesh('meta', ...)."
            )
