"""The training step that is to be planned: a model, a batch, and the arguments of `parallelize` that are settled."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import formats
from shardwise.base.arguments import Args, Kwargs, leaves
from shardwise.base.errors import ShardwiseError, ShardwiseRuntimeError, ShardwiseValueError
from shardwise.base.module_copies import copy_without_weights
from shardwise.comm.mesh.device_mesh import init_device_mesh
from shardwise.models.abridging import abridge
from shardwise.models.accumulation import units_in
from shardwise.models.apply import apply_plan
from shardwise.models.blocks import blocks_of
from shardwise.models.ep.plan import plan_stacks
from shardwise.models.plan import make_plan, styles_in
from shardwise.models.pp import plan as pipeline_plan
from shardwise.models.pp.order import calls_in_order
from shardwise.models.rollback import rolled_back
from shardwise.models.tp import probe
from shardwise.models.tp.plan import TensorParallelPlan
from shardwise.planner.choice import DATA_AXES, Choice
from shardwise.planner.hardware import Hardware
from shardwise.planner.profile import AFTER, BEFORE, Profile, Profiler
from shardwise.planner.recorder import Recorder

Runs = tuple[tuple[int, int], ...]  # positions among a profile's parts, each with how often it comes in a row


class Workload:
    """
    Attributes:
        batch: The rows of a step, over all ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: int,
        inputs: Callable[[int], tuple[Args, Kwargs]],
        hardware: Hardware,
        **options: Any,
    ) -> None:
        """`inputs(rows)` makes a microbatch on the meta device. `model` is only read, and may have real weights."""
        self.batch, self.hardware, self._inputs, self._options = batch, hardware, inputs, options
        example = options.get("example_inputs")
        self._short = abridge(model, example)
        self._homes, self._loads = self._divide(example)
        self._profiles: dict[tuple[Choice, int], Profile] = {}
        self._tp_plans: dict[tuple[int, bool], TensorParallelPlan | None] = {}
        self._stages: dict[tuple[tuple[str, ...], int], list[Runs]] = {}

    def _divide(self, example: probe.Example | None) -> tuple[dict[str, list[str]], dict[str, tuple[float, int]]]:
        """For each part: its modules, and the work and memory by which a pipeline balances its stages."""
        model = self._short.model
        blocks = set(blocks_of(model))
        homes: dict[str, list[str]] = {BEFORE: []}
        work = {BEFORE: 0.0, AFTER: 0.0}
        calls = calls_in_order(model, blocks, example)
        last = max((i for i, call in enumerate(calls) if model.get_submodule(call.name) in blocks), default=len(calls))
        part = BEFORE
        for index, call in enumerate(calls):
            part = AFTER if index > last else call.name if model.get_submodule(call.name) in blocks else part
            homes.setdefault(part, []).append(call.name)
            work[part] = work.get(part, 0) + call.work
        homes.setdefault(AFTER, [])
        sizes = {
            part: [x.numel() for n in names for x in model.get_submodule(n).parameters()]
            for part, names in homes.items()
        }
        return homes, {part: (work[part], sum(sizes[part])) for part in homes}

    @functools.cached_property
    def experts(self) -> int:
        """The fewest in any stack that `ep` could spread, or 0."""
        return min((stack.experts_per_rank[0] for stack in plan_stacks(self._short.model, 1)[0]), default=0)

    def copies_of(self, part: str) -> int:
        """How many of the whole model's blocks the part stands for, itself included."""
        return self._copies.get(part, 1)

    @functools.cached_property
    def _copies(self) -> dict[str, int]:
        return {name: 1 + len(list(same)) for name, same in itertools.groupby(sorted(self._short.stand_ins.values()))}

    def stages(self, profile: Profile, count: int) -> list[Runs]:
        """The whole model's parts, dealt out as `parallelize` would."""
        names = tuple(part.name for part in profile.parts)
        if (names, count) not in self._stages:
            order = self._in_order(names)
            if count > max(1, len(order) - 2):
                raise ShardwiseValueError(
                    f"A pipeline of {count} stages needs as many blocks, and the step runs {len(order) - 2}."
                )
            work, memory = zip(*(self._loads[names[index]] for index in order))
            starts = pipeline_plan.balanced(work, memory, range(2, len(order) - 1), count)
            self._stages[names, count] = [
                tuple((index, len(list(same))) for index, same in itertools.groupby(order[a:b]))
                for a, b in itertools.pairwise([0, *starts, len(order)])
            ]
        return self._stages[names, count]

    def _in_order(self, names: tuple[str, ...]) -> list[int]:
        """The blocks that were left out go in front of the last one of their list, which has no block to prefetch."""
        order = []
        for stack, indices in itertools.groupby(range(len(names)), lambda index: names[index].rpartition(".")[0]):
            *inner, last = indices
            own = [names[index] for index in inner]
            left_out = [x for x in self._short.stand_ins.values() if x.rpartition(".")[0] == stack and x in own]
            order += [*inner, *(inner[own.index(name)] for name in left_out), last]
        return order

    def profile(self, choice: Choice, rows: int) -> Profile:
        """Of a microbatch of `rows` over all ranks, on one stage's mesh."""
        mesh = tuple((name, size) for name, size in choice.mesh if name != "pp") or (("dp", 1),)
        choice = Choice(mesh, choice.activation_checkpointing, choice.sequence_parallel, choice.zero_stage)
        if (choice, rows) not in self._profiles:
            try:
                # LayerDrop draws on the host, and a rank that had drawn alone would later skip other layers.
                with rolled_back(self._short.model), warnings.catch_warnings(action="ignore"), _training():
                    self._profiles[choice, rows] = self._run(choice, rows)
            except ShardwiseError:
                raise
            except Exception as error:
                raise ShardwiseRuntimeError(f"The model's training step failed: {error!r}") from error
        return self._profiles[choice, rows]

    def _run(self, choice: Choice, rows: int) -> Profile:
        model = copy_without_weights(self._short.model, _on_meta, deep=True).train()
        names, shape = zip(*choice.mesh)
        mesh = init_device_mesh("meta", shape, mesh_dim_names=names)
        key = choice.size("tp"), choice.sequence_parallel  # all that the plan for `tp` depends on, and it is slow
        plan = make_plan(model, mesh, tp=self._tp_plans.get(key), **self._options | choice.options())
        self._tp_plans[key] = plan.tp
        apply_plan(model, mesh, plan, styles_in(self._options.get("overrides")))

        # FSDP learns in a first step which unit to prefetch, and this stands for a later one.
        in_order = [model.get_submodule(name) for names in self._homes.values() for name in names]
        for unit, successor in itertools.pairwise(dict.fromkeys([*units_in([model])[:1], *units_in(in_order)])):
            unit.successor = successor

        optimizer = torch.optim.AdamW(model.parameters())
        hardware = self.hardware
        recorder = Recorder(model, optimizer, hardware.accelerator, has_wire=hardware.overlap_cost < 1)
        with recorder.recording():
            args, kwargs = self._inputs(rows)
            profiler = Profiler(model, mesh, recorder, self._homes)
            loss = _loss_in(model(*args, **kwargs))
            profiler.begin_backward()
            if loss is not None:
                loss.backward()
            del loss
            profiler.begin_update()
            optimizer.step()
            profiler.end()
        return profiler.result(choice, math.ceil(rows / choice.size(*DATA_AXES)), plan.warnings)


@contextlib.contextmanager
def _training() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _on_meta(x: Tensor) -> Tensor:
    if formats.is_wrapper(x):
        raise ShardwiseValueError(f"A dry run knows neither the memory nor the kernels of a {type(x).__name__}.")
    twin = torch.empty(x.shape, dtype=x.dtype, device="meta")
    return nn.Parameter(twin, x.requires_grad) if isinstance(x, nn.Parameter) else twin


def _loss_in(output: Any) -> Tensor | None:
    """The model's own, or else a sum that stands in for the user's. None if nothing is trained."""
    values = dict(output) if isinstance(output, Mapping) else {"": output}
    found = [x for x in leaves(values.get("loss", values)) if x.requires_grad]
    return found[0].sum() if found else None
