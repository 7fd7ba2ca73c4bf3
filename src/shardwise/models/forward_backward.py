"""`forward_backward`: a batch's gradients from its microbatches, which a pipeline runs side by side."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import checks
from shardwise.base.errors import ShardwiseError, ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.comm.collectives import agreement
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.models import inputs
from shardwise.models.accumulation import Accumulation
from shardwise.models.blocks import usual_batch_dim
from shardwise.models.data import generators
from shardwise.models.data.handouts import Handouts
from shardwise.models.data.microbatches import Part, named, split
from shardwise.models.entry import entered, entry_of
from shardwise.models.losses import labels
from shardwise.models.losses.records import TRIAL
from shardwise.models.pp import step
from shardwise.models.pp.glue import Glue
from shardwise.models.pp.pipeline import Pipeline
from shardwise.models.pp.reach import Reach, first_change
from shardwise.models.pp.streams import Streams
from shardwise.models.pp.turns import Route
from shardwise.models.shares import Shares, uncompiled
from shardwise.models.trials import Trials
from shardwise.tensor.dtensor import DTensor

LossFn = Callable[[Any, Any], Tensor]
WeightFn = Callable[[Any], Any]


def forward_backward(
    model: nn.Module,
    batch: Any,
    microbatches: int = 1,
    loss_fn: LossFn | None = None,
    weight_fn: WeightFn | None = None,
    *,
    reshard: bool = False,
) -> Tensor:
    """Adds the gradients of the whole batch's loss to `.grad`, and returns that loss as a plain tensor on every rank.

    The batch is divided by rows. With a mesh dim `pp` the stages work on different microbatches at once. On any other
    mesh, or none, this is gradient accumulation with one reduction.

    Args:
        batch: A dict of the model's keyword arguments, a tuple of positional ones, or a tensor.
        microbatches: How many parts to divide it into. A batch with fewer rows gives fewer.
        loss_fn: `loss_fn(model, part)` returns the mean loss of one part. By default `model(**part).loss`.
        weight_fn: `weight_fn(part)` returns how many things that is the mean of. By default the labels that count.
        reshard: Under `dp`, gather the weights and reduce the gradients for each microbatch. That sends more, and
            saves the memory of holding both whole for the step.
    """
    checks.expect("model", model, nn.Module, "an nn.Module")
    checks.expect_integer("microbatches", microbatches)
    checks.expect_flags(reshard=reshard)
    if microbatches < 1:
        raise ShardwiseValueError(f"microbatches is 1 or more, not {microbatches}.")
    if loss_fn is not None:
        checks.expect_function("loss_fn", loss_fn, "model", "part")
    if weight_fn is not None:
        checks.expect_function("weight_fn", weight_fn, "part")
    if not torch.is_grad_enabled():
        raise ShardwiseRuntimeError("forward_backward needs gradients. To evaluate, call the model itself.")
    entry = next(filter(None, map(entry_of, model.modules())), None)
    with entered(entry, named(batch)) if entry and entry.holds else contextlib.nullcontext():
        pipeline, dim = (entry.pipeline, entry.batch_dim) if entry else (None, usual_batch_dim(model))
        divide = functools.partial(split, batch, microbatches, dim)
        parts, loss_fn = divide(), loss_fn or _loss_of_model
        shares = Shares(model, batch, parts, dim, loss_fn, weight_fn, pipeline.stages if pipeline else None)
        if entry is not None:
            _compare_division(entry.mesh, len(parts), shares.values if weight_fn else None)
        return _Run(model, pipeline, parts, divide, loss_fn, shares, bool(reshard)).run()


def _compare_division(mesh: DeviceMesh, count: int, shares: list[float] | None) -> None:
    if differing := agreement.dissenters(repr((count, shares)).encode(), mesh.everyone, "of the microbatches"):
        weighted = "" if shares is None else f", which weight_fn gives the shares {shares}"
        raise ShardwiseValueError(
            f"Ranks {differing} have other microbatches than rank {mesh.grid.ranks[0]}. Here there are {count}"
            f"{weighted}. Pass the same arguments on all ranks, and let weight_fn count in the whole microbatch."
        )


class _Run:
    """
    Attributes:
        kind: What a pipeline's route is remembered by.
    """

    def __init__(
        self,
        model: nn.Module,
        pipeline: Pipeline | None,
        parts: list[Part],
        divide: Callable[..., list[Part]],
        loss_fn: LossFn,
        shares: Shares,
        reshard: bool,
    ) -> None:
        self.model, self.pipeline, self.parts, self.loss_fn, self.shares = model, pipeline, parts, loss_fn, shares
        self.kind, self._divide = shares.kind, divide
        self._accumulation = Accumulation(model if len(parts) > 1 and not reshard else None)
        self._handouts = Handouts(shares.batch, len(parts))
        self._strayed: list[int] = []
        self._streams: Streams | None = None
        self._keeps_graph = any(x.grad_fn is not None for _, x in inputs.tensors_in(named(shares.batch)))
        self._obstacles: list[str] = []
        self._note_state()
        self._trials = Trials(model, loss_fn, shares, divide, self._try, self._advanced)
        self.total: Any = 0

    def run(self) -> Tensor:
        if self.pipeline is None or len(self.parts) == 1 or self.pipeline.stages.plays_all:
            return self._run()
        with generators.of_first_rank(self.pipeline.stages.line):  # each stage runs the loss's code for itself
            return self._run()

    def _run(self) -> Tensor:
        if self.pipeline is not None:
            self.pipeline.catch_up()
        self.parts = self._spread(self.parts)
        with self._accumulation:  # a repeat and a trial use the weights that are gathered already
            self._run_parts()
            if is_repeated := self.shares.correct(self._may_repeat):
                self._run_parts()
                self.shares.check_repeat()
            self._streams = None  # a trial draws from the user's generators, and puts them back
            self._trials.run(has_rule=not is_repeated)
        self._handouts.pass_on_writes()
        if len(self._obstacles) > 1:
            warnings.warn(
                f"forward_backward ran the microbatches one after another, since the model {self._obstacles[-1]}. The "
                "gradients are right, but only one stage of the pipeline works at a time.",
                stacklevel=4,
            )
        return self.total

    def _spread(self, parts: list[Part]) -> list[Part]:
        if self.pipeline is None:
            return parts
        spread = functools.partial(inputs.with_tensors, self.pipeline.stages.on_every_stage)
        return [part._replace(batch=spread(part.batch)) for part in parts]

    def _try(self, part: Part) -> None:
        with self.pipeline.lockstep() if self.pipeline else contextlib.nullcontext():
            self._loss(TRIAL, *self._spread([part]))

    def _make_uneven(self, index: int) -> None:
        """A loss that advances some state can have no trial. So its last two parts get different sizes."""
        (is_advanced,), sizes = self._trials.on_any_rank(self._advanced()), {len(part.rows) for part in self.parts}
        is_needed = is_advanced and len(sizes) == 1 and index < len(self.parts) - 2
        if is_needed and len(parts := self._divide(is_uneven=True)) == len(self.parts):
            self.parts[-2:] = self._spread(parts[-2:])
            self.shares.divide(parts)

    def _note_state(self) -> None:
        self._reach = Reach([self.loss_fn, self.model] if len(self.parts) > 1 else [], set(self.model.modules()))
        self._before = self._reach.now()

    def _advanced(self) -> str | None:
        """The name of some state that the loss has changed in this call."""
        return first_change(self._before, self._reach.now())

    def _may_repeat(self) -> bool:
        return not (self._keeps_graph or step.keeps_statistics(self.model) or self._advanced())

    def _run_parts(self) -> None:
        """A lone microbatch draws from the user's generators, as `model(**batch)` does."""
        self._streams = Streams(self.pipeline.stages.mesh.device) if self.pipeline and len(self.parts) > 1 else None
        with self._streams or contextlib.nullcontext():
            self._run_each_part()

    def _run_each_part(self) -> None:
        pipeline, shares, waiting = self.pipeline, self.shares, list(range(len(self.parts)))
        if shares.values is None:  # only a part with labels can show the rule
            first = next((index for index in waiting if labels.has_labels(self.parts[index].batch)), 0)
            waiting.insert(0, waiting.pop(first))
        self._accumulation.before_first_backward()
        may_overlap, is_first = len(waiting) > 1 and not self._keeps_graph, True
        while waiting := list(filter(shares.counts, waiting)):
            shared = [index for index in waiting if shares.values and shares.values[index]]
            if pipeline is not None and self.kind in pipeline.routes and shared == waiting and may_overlap:
                waiting, may_overlap = self._side_by_side(pipeline, waiting), False
            else:  # one without labels goes first, and alone, since it may have no backward
                index = next((index for index in waiting if index not in shared), waiting[0])
                waiting.remove(index)
                self._alone(index, is_last=not waiting)
                if is_first and any(map(shares.counts, waiting)) and self._advanced():
                    self._note_state()  # a cache is made once, and what advances shows again in the next part
            is_first = False

    def _loss(self, index: int, given: Part | None = None) -> tuple[Tensor, Tensor | None]:
        """And what `Shares.weigh` needs of it."""
        if self._streams is not None:
            self._streams.start(index)
        batch, rows = given or self.parts[index]
        with self._handouts.copy_of(batch, index == TRIAL) as own, self.shares.watching(index, Part(own, rows)) as part:
            loss = self.loss_fn(self.model, part)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            shown = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ShardwiseTypeError(
                f"The loss of a microbatch must be one number, and is {shown}. Put labels into the batch, or pass "
                "loss_fn=lambda model, part: ..., which calls the model and returns the part's mean loss."
            )
        by_rows = self.shares.note_loss(loss)
        return loss if not loss.ndim else loss.sum(), by_rows

    def _weighted_loss(self, index: int) -> Any:
        return self.shares.weigh(index, *self._loss(index))

    def _alone(self, index: int, is_last: bool) -> None:
        self.shares.forget(index)
        try:
            losses = self._loss(index) if self.pipeline is None else self._explore(self.pipeline, index, is_last)
        except (ArithmeticError, AssertionError, RuntimeError, ValueError) as error:
            # A loss need not cope with a part without labels: it may divide by their count, or refuse a NaN.
            if isinstance(error, ShardwiseError) or self.shares.values is None or self.shares.values[index]:
                raise
            return self.shares.forget(index)
        if shows_rule := self.shares.values is None:
            self.shares.learn(index, self._handouts.last)
            if self._trials.guesses():
                self._make_uneven(index)
        if is_last:
            self._accumulation.before_last_backward([self.model])
        if (loss := self.shares.weigh(index, *losses)) is not None:
            # A checkpoint's recomputation must save what its forward saved.
            with uncompiled(shows_rule), self.shares.noticing_injected_losses():
                loss.backward(retain_graph=self._keeps_graph and not is_last)
            self.total = self.total + _as_plain(loss)

    def _explore(self, pipeline: Pipeline, index: int, is_last: bool) -> Any:
        glue, loss = Glue(pipeline, self.loss_fn, self._handouts.writes), functools.partial(self._loss, index)
        has_more = not (is_last or self._keeps_graph or self.kind in pipeline.routes)
        losses, route = step.explore(pipeline, glue, loss, index in self._strayed, has_more)
        if isinstance(route, Route):
            pipeline.routes[self.kind] = route.joined(pipeline.routes.get(self.kind))
        else:
            pipeline.routes.pop(self.kind, None)
            self._obstacles.append(route)
        return losses

    def _side_by_side(self, pipeline: Pipeline, indices: list[int]) -> list[int]:
        """Returns those that have to run again."""
        assert self._streams is not None
        losses = [functools.partial(self._weighted_loss, index) for index in indices]
        glue, route = Glue(pipeline, self.loss_fn, self._handouts.writes), pipeline.routes[self.kind]
        before_last = self._accumulation.before_last_backward
        total, strayed = step.Step(pipeline, glue, route, losses, before_last, self._streams).run()
        if strayed and (name := self._advanced()):
            raise ShardwiseRuntimeError(
                f"A microbatch has to run again, since it took another path through the pipeline. That would advance "
                f"{name} twice. Put its values into the batch, or use model(...) and backward()."
            )
        self.total = self.total + total
        self._strayed = [indices[position] for position in strayed]
        return list(self._strayed)


def _loss_of_model(model: nn.Module, part: Any) -> Any:
    if isinstance(part, Mapping):
        output = model(**part)
    else:
        output = model(*part) if isinstance(part, tuple | list) else model(part)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)


def _as_plain(loss: Tensor) -> Tensor:
    loss = loss.detach()
    return loss.full_tensor() if isinstance(loss, DTensor) else loss
