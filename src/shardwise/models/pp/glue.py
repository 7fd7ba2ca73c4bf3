"""What the code between a model's blocks changes. A turn runs that code only up to its own end, and with several
stages on a rank more than once. That is right only if it changes nothing after the first stage, or nothing at all.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from shardwise.base import torch_private
from shardwise.base.arguments import Args, Kwargs
from shardwise.models.changes import entries_of, global_streams
from shardwise.models.pp import hooks
from shardwise.models.pp.passes import Pass
from shardwise.models.pp.pipeline import Pipeline
from shardwise.models.pp.reach import Snapshot, WideReach, first_change


class Glue(torch.overrides.TorchFunctionMode):
    """Watches the modules that belong to no stage, what their code and the loss can reach, and the random streams."""

    def __init__(self, pipeline: Pipeline, loss_fn: Any, writes_to_part: Callable[[], int]) -> None:
        super().__init__()
        placed = {part for module in pipeline.placement.stages_of for part in module.modules()}
        self._modules = {name: module for module, name in pipeline.names.items() if module not in placed}
        self._placed = {name: module for module, name in pipeline.names.items() if module in placed}
        relayed = [hook for module in self._placed.values() for hook in hooks.of(module)]
        self._reach = WideReach([loss_fn, *self._modules.values(), *relayed], placed)
        self._writes_to_part = writes_to_part
        self.interleaves = len(pipeline.placement.plan.stages) > pipeline.stages.ranks

    def watch(self, run: Pass) -> None:
        self._run, self._before = weakref.proxy(run), self._now() if self.interleaves else None
        self._handed_over: Snapshot | None = None
        run.on_hand_over = self._note_hand_over

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        has_own_stream = not is_dynamo_compiling() and kwargs and kwargs.get("generator") is not None
        if has_own_stream and self._before is not None and self._run.inside is None:
            self._run.need_all_stages("or its loss draws from a Generator of its own")
        return func(*args, **(kwargs or {}))

    def _now(self) -> Snapshot:
        """By what the model does if the entry changes."""
        stamp_of = self._reach.stamp_of
        found: Snapshot = {
            (f"changes its {f'{path}.{name}'.lstrip('.')} between or after its blocks", 0): (value, stamp_of(value))
            for path, module in self._modules.items()
            for name, value in (entries_of(module) | torch_private.buffers_of(module)).items()
        }
        found |= {(f"or its loss advances {name}", holder): x for (name, holder), x in self._reach.now().items()}
        return found | {("or its loss draws from Python's or NumPy's random numbers", 0): (None, global_streams())}

    def _of_stages(self) -> Snapshot:
        """What may change on the first stage, also twice. An earlier stage would not hear of a later one's change."""
        found: Snapshot = {
            (f"advances its {path}.{name}", 0): (value, self._reach.stamp_of(value))
            for path, module in self._placed.items()
            for name, value in entries_of(module).items()
            if type(value) in (int, float, Tensor)
        }
        return found | {("or its loss writes to the batch after the first stage", 0): (self._writes_to_part(), None)}

    def _note_hand_over(self) -> None:
        self._before, self._handed_over = self._before or self._now(), self._handed_over or self._of_stages()

    def change(self) -> str | None:
        """At the end of the pass. It completes "The model ..."."""
        between = None if self._before is None else first_change(self._before, self._now())
        return between or (first_change(self._handed_over, self._of_stages()) if self._handed_over else None)
