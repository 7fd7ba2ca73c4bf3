"""`dry_run`: what a training step would take on each rank, found by one process that holds no data."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.base import scope
from shardwise.base.arguments import leaves
from shardwise.base.dispatch_state import in_backward
from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.base.text import counted, printable, show_bytes, table
from shardwise.base.trace import Trace, trace
from shardwise.planner import memory
from shardwise.planner.meta_mode import MetaMode, accelerator_kernels
from shardwise.tensor.dtensor import DTensor


@dataclass(repr=False)
class DryRun:
    """What rank 0 would hold and receive. It is filled in when the block ends. Print it.

    Attributes:
        memory: The most bytes ever taken by "parameters", "gradients", "optimizer state", "activations",
            "gathered parameters" and "temporaries and buffers".
        memory_at_peak: The same, at the moment when their sum is highest.
        guesses: The lines that read values which depend on the data, and how often.
    """

    trace: Trace
    memory: dict[str, int] = field(default_factory=dict)
    memory_at_peak: dict[str, int] = field(default_factory=dict)
    guesses: dict[str, int] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory_at_peak.values())

    def __repr__(self) -> str:
        uses = [(use, show_bytes(most), show_bytes(self.memory_at_peak[use])) for use, most in self.memory.items()]
        rows = [("memory on rank 0", "at most", "at the peak"), *uses, ("total", "", show_bytes(self.peak_bytes))]
        guesses = [
            f"Guessed: {line} read unknown values {counted(count, 'time')}, and got 1.0, 0 or False."
            for line, count in self.guesses.items()
        ]
        notes = "\n".join(map(printable, [*self.trace.hints(), *guesses]))
        return "\n\n".join(filter(None, [table(rows, numbers=(1, 2)), self._traffic(), notes]))

    def _traffic(self) -> str:
        counts: Counter[tuple[str, str]] = Counter()
        sizes: Counter[tuple[str, str]] = Counter()
        for collective in self.trace.collectives:
            for key in (collective.axis, ""), (collective.axis, collective.kind):
                counts[key] += 1
                sizes[key] += collective.bytes_received
        rows = [
            (f"  {kind}" if kind else axis, f"{counts[axis, kind]:,}", show_bytes(size))
            for (axis, kind), size in sorted(sizes.items())
        ]
        return table([("mesh axis", "collectives", "received"), *rows], numbers=(1, 2)) if rows else "No collectives."


@contextlib.contextmanager
def dry_run(model: nn.Module, optimizer: Optimizer | None = None) -> Iterator[DryRun]:
    """Measures the training step in the block, without memory for its tensors and without other processes.

    Build `model` under `torch.device("meta")`, and lay it out over `init_device_mesh("meta", ...)`, a mesh of any
    size on which this process acts as rank 0. A real job in the same process is left alone.
    """
    _check(model, optimizer)
    step = _Step(model, optimizer)
    meta_mode = MetaMode(step.allocated)
    with contextlib.ExitStack() as stack:
        if optimizer is not None:
            stack.enter_context(optimizer.register_step_pre_hook(step.begin_update))
            stack.enter_context(optimizer.register_step_post_hook(step.end_update))
        with trace() as collectives, accelerator_kernels(), meta_mode:
            yield (run := DryRun(collectives))
    step.take_stock()
    run.memory, run.memory_at_peak = step.ledger.totals()
    run.guesses = dict(meta_mode.guesses)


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


class _Step:
    """Tells the ledger what each piece of memory is for."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self.ledger = memory.Ledger()
        self._parameters, self._optimizer, self._updating = list(model.parameters()), optimizer, False
        self.ledger.assign(model.buffers(), memory.OTHER)
        self.take_stock()

    def take_stock(self) -> None:
        self.ledger.assign(self._parameters, memory.PARAMETERS)
        self.ledger.assign((parameter.grad for parameter in self._parameters), memory.GRADIENTS)
        states = self._optimizer.state.values() if self._optimizer else ()
        self.ledger.assign(itertools.chain.from_iterable(map(leaves, states)), memory.STATE)

    def begin_update(self, *_: object) -> None:
        self._updating = True
        self.take_stock()

    def end_update(self, *_: object) -> None:
        self._updating = False

    def allocated(self, tensor: Tensor, issuer: scope.Role) -> None:
        if tensor.layout is not torch.strided:
            return
        is_forward = not in_backward() or torch.is_grad_enabled()  # the latter is a recomputation
        if any(each.gathers_parameters for each in scope.entered.scopes) and not issuer.communicates:
            self.ledger.add(tensor, memory.GATHERED)
        else:
            self.ledger.add(tensor, memory.ACTIVATIONS if is_forward and not self._updating else memory.OTHER)
