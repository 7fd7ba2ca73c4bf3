"""One training step of a pipeline: each rank works through its schedule, and passes turns on to its neighbours."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.arguments import map_leaves
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.scope import Scope, scoped
from shardwise.comm.collectives.link import Link, link_between
from shardwise.comm.collectives.subject import sending
from shardwise.comm.job.faults import CommunicationError
from shardwise.models.pp import operands, outcome, schedule
from shardwise.models.pp.glue import Glue
from shardwise.models.pp.lockstep import Lockstep
from shardwise.models.pp.pipeline import Pipeline
from shardwise.models.pp.remote import Remote
from shardwise.models.pp.schedule import Action
from shardwise.models.pp.streams import Streams
from shardwise.models.pp.turns import Gradients, Message, Replay, Route, Strayed, Turn, TurnOver
from shardwise.models.pp.weights import CopiedBuffers, share_gradients
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import local_of

Loss = Callable[[], Tensor]  # runs the model on one microbatch, and weighs its loss


def explore(
    pipeline: Pipeline, glue: Glue, loss: Callable[[], Any], has_run: bool, has_more: bool
) -> tuple[Any, Route | str]:
    """Runs a microbatch's forward in lockstep. Returns its losses, and its route or else why it has none.

    If it `has_run` in part, or the step `has_more` and a rank runs the loss's code twice for each, that is checked.
    """
    may_repeat = (has_run or (has_more and glue.interleaves)) and not pipeline.stages.plays_all
    with pipeline.lockstep() as run:
        run.operands = operands.Operands() if may_repeat else None
        glue.watch(run)
        with contextlib.nullcontext() if any(map(torch_private.is_compiled, pipeline.names)) else glue:
            result = loss()
        if reason := glue.change():
            run.need_all_stages(reason)
    found = pickle.dumps((run.last_read, run.borrowed, run.obstacle))
    last_reads, borrowed, obstacles = zip(*map(pickle.loads, run.stages.line.exchange(found, "of a pipeline's route")))
    last_read: dict[Any, int] = {}
    for name, stage in (entry for table in last_reads for entry in table.items()):
        last_read[name] = max(stage, last_read.get(name, 0))
    route = next(filter(None, obstacles), None) or Route(
        last_read, [lists[rank] for rank, lists in enumerate(borrowed)]
    )
    losses = map_leaves(run.publish, result, Remote)
    if may_repeat and (has_run or isinstance(route, Route)):
        _replay(pipeline, run, loss)
    run.operands, run.log = None, []
    return losses, route


def _replay(pipeline: Pipeline, run: Lockstep, loss: Callable[[], Any]) -> None:
    """A turn ends early, so it does not show what it has advanced for later calls. Only a whole second run does."""
    replay, error = Replay(pipeline, run.number, 0, Route({}, []), run.log, {}), b""
    assert run.operands is not None and replay.operands is not None
    try:
        with pipeline.running(replay), contextlib.suppress(Strayed):
            loss()
        if place := operands.first_unequal(*(operands.read(x.samples) for x in (run.operands, replay.operands))):
            raise operands.differ(place[0][0])
    except ShardwiseRuntimeError as found:
        error = pickle.dumps(found)
    finally:
        replay.finish()
    for each in filter(None, pipeline.stages.mesh.everyone.exchange(error, "of a microbatch's second run")):
        raise pickle.loads(each)


class Step:
    """`before_last_backward` gets a stage's modules before the last microbatch goes back through them."""

    def __init__(
        self,
        pipeline: Pipeline,
        glue: Glue,
        route: Route,
        losses: Sequence[Loss],
        before_last_backward: Callable[[list[nn.Module]], None],
        streams: Streams,
    ) -> None:
        self.pipeline, self.stages, self.route = pipeline, pipeline.stages, route
        self._losses, self._before_last = losses, before_last_backward
        self._number, self._streams = pipeline.next_number(), streams
        self._last = len(pipeline.placement.plan.stages) - 1
        self._turns: dict[tuple[int, int], tuple[Turn, Tensor | None]] = {}
        self._glue = glue
        self._total: Any = 0
        self._strayed: dict[int, str] = {}
        self._samples: list[dict[Any, Tensor]] = [{} for _ in range(self._last + 1)]  # by stage
        self._error: tuple[Exception, int] | None = None
        self._lent: list[dict[int, Callable[[], Tensor]]] = [{} for _ in range(self.stages.ranks)]
        self._links: dict[tuple[int, bool], Link] = {}  # between a rank and the next, forwards and backwards

    @scoped(lambda self: Scope(mesh=self.stages.mesh))
    def run(self) -> tuple[Any, list[int]]:
        """The sum of the losses, and the microbatches that left their route and so added nothing."""
        try:
            return self._run()
        except CommunicationError as consequence:  # of an error that only some ranks of a stage have had
            if self._error is None:
                raise
            raise self._error[0] from consequence

    def _run(self) -> tuple[Any, list[int]]:
        stages, actions, subject = self.stages, self._actions(), self.pipeline.subject()
        self._connect()
        self.pipeline.watch_hooks()
        for link, count in Counter(filter(None, map(self._inlet, actions))).items():
            link.expect(count)
        buffers, give_back = CopiedBuffers(self.pipeline.weights), self._lend_weights()
        for action in actions:
            stages.turn_to(action.stage % stages.ranks)
            inlet, outlet = self._inlet(action), self._outlet(action)
            work = self._forward if action.is_forward else self._backward
            message = work(action.stage, action.microbatch, inlet)
            if outlet is not None:
                outlet.send(*message)
            del message
        for link in self._links.values():
            link.drain()
        give_back()
        stages.turn_to(None)
        buffers.share(stages)
        sending(subject, share_gradients, self.pipeline.weights, stages, self.pipeline.gradient_hooks)
        self._compare_samples()
        return self._agree()

    def _compare_samples(self) -> None:
        """Of the plain operands on an accelerator. The others were compared in their turns."""
        if self.stages.mesh.device_type not in ("cpu", "meta"):
            own = pickle.dumps([operands.read(samples) for samples in self._samples if samples])
            tables = [x for each in self.stages.line.exchange(own, "of plain operands") for x in pickle.loads(each)]
            whole: dict[Any, list[float]] = max(tables, key=len, default={})
            if place := next(filter(None, (operands.first_unequal(table, whole) for table in tables)), None):
                self._error = self._error or (operands.differ(place[0][0][0]), self._last)

    def _actions(self) -> list[Action]:
        """This rank's. A process that plays all ranks takes theirs in the order in which they would start."""
        ranks, played = self.stages.ranks, filter(self.stages.plays, range(self.stages.ranks))
        rows = [schedule.actions(rank, ranks, (self._last + 1) // ranks, len(self._losses)) for rank in played]
        if len(rows) == 1:
            return rows[0]
        ticks = schedule.timeline(rows)
        return sorted(ticks, key=lambda action: ticks[action].start)

    def _connect(self) -> None:
        """In one order for all ranks, since connecting waits."""
        stages, device = self.stages, self.stages.mesh.device
        for before in range(min(self._last, stages.ranks)):
            after = (before + 1) % stages.ranks
            if stages.plays(before) or stages.plays(after):
                ends = stages.line.ranks[before], stages.line.ranks[after]
                self._links[before, True] = link_between(ends[0], ends[1], device, "forward")
                self._links[before, False] = link_between(ends[1], ends[0], device, "backward")
        for link in self._links.values():
            link.connect()

    def _link_after(self, stage: int, is_forward: bool) -> Link | None:
        return self._links[stage % self.stages.ranks, is_forward] if 0 <= stage < self._last else None

    def _inlet(self, action: Action) -> Link | None:
        return self._link_after(action.stage - action.is_forward, action.is_forward)

    def _outlet(self, action: Action) -> Link | None:
        return self._link_after(action.stage - (not action.is_forward), action.is_forward)

    def _lend_weights(self) -> Callable[[], None]:
        """A weight that has to be gathered or fetched is so once. Returns what sends the summed gradients back."""
        pipeline, stages = self.pipeline, self.stages
        run, gradients, lent = Lockstep(pipeline, pipeline.next_number()), Gradients(stages.mesh.device), {}
        with pipeline.running(run):
            for reader, indices in enumerate(self.route.borrowed):
                for index in sorted(indices):
                    remote = run.find((None, index))
                    assert remote is not None
                    if remote.weight.home != reader:
                        run.move(remote, remote.weight.home, reader)
                    elif not remote.weight.is_gathered(pipeline.param_dtype):
                        continue
                    if stages.plays(reader):
                        run.turn_to(reader)
                        lent[reader, index] = local = local_of(run.held(remote))
                        alias = functools.partial(_alias, remote.description, stages, gradients, (reader, index), local)
                        self._lent[reader][index] = alias

        def give_back() -> None:
            run.turn_to(0)
            sums = [gradient.to(lent[key].dtype) for key, gradient in gradients.items()]
            torch.autograd.backward(
                [*map(lent.__getitem__, gradients), run.token], [*sums, torch.zeros_like(run.token)]
            )

        return give_back

    def _forward(self, stage: int, microbatch: int, inlet: Link | None) -> tuple[bytes, list[Tensor]]:
        header, tensors = inlet.receive() if inlet else (pickle.dumps(Message([], [])), [])
        message: Message = pickle.loads(header)
        sent: tuple[bytes, list[Tensor]] = pickle.dumps(Message(None, [])), []
        if message.log is not None and self._error is None:
            arrived = dict(zip(message.keys, tensors))
            turn = Turn(self.pipeline, (self._number, microbatch), stage, self.route, message.log, arrived)
            turn.lent = self._lent[stage % self.stages.ranks]
            del tensors, arrived
            try:
                self._turns[stage, microbatch] = turn, self._take_turn(turn, microbatch)
                sent = turn.message() if stage < self._last else sent
            except Strayed as strayed:
                self._strayed[microbatch] = str(strayed)
            except Exception as error:
                self._fail(error, stage)
            for place, sample in turn.operands.samples.items() if turn.operands else ():
                self._samples[stage][place, microbatch] = sample
            turn.finish()
        return sent

    def _take_turn(self, turn: Turn, microbatch: int) -> Tensor | None:
        try:
            with self.pipeline.running(turn):
                if turn.stage == self._last:
                    self._glue.watch(turn)
                loss = self._losses[microbatch]()
                if turn.active != self._last:  # the last stage's modules were not called
                    turn.hand_over(self._last, [loss] if isinstance(loss, Remote) else [])
                if reason := self._glue.change():
                    raise ShardwiseRuntimeError(
                        f"The model {reason}, which it did not in its first microbatch. The stages work on different "
                        "microbatches, so they have not all done that. Do it inside a block or outside the model, or "
                        "use model(...) and backward()."
                    )
                return turn.values_of([loss])[0] if isinstance(loss, Remote) else loss
        except TurnOver:
            return None

    def _backward(self, stage: int, microbatch: int, inlet: Link | None) -> tuple[bytes, list[Tensor]]:
        turn, loss = self._turns.pop((stage, microbatch), (None, None))
        header, tensors = inlet.receive() if inlet else (pickle.dumps([]), [])
        if microbatch == len(self._losses) - 1:
            self._before_last(list(map(self.pipeline.model.get_submodule, self.pipeline.placement.plan.stages[stage])))
        gradients: dict[Any, Tensor] = {}
        if turn is not None and self._error is None:
            try:
                if loss is not None:
                    self._total = self._total + loss.detach()
                    turn.backward([loss], [None])
                else:
                    turn.backward([turn.sent[key] for key in pickle.loads(header)], tensors)
                gradients = turn.gradients
            except Exception as error:
                self._fail(error, stage)
        sent = pickle.dumps(list(gradients)), list(gradients.values())
        gradients.clear()
        return sent

    def _fail(self, error: Exception, stage: int) -> None:
        """The schedule goes on without work, so that no rank is left waiting."""
        if isinstance(error, CommunicationError):
            raise error
        self._error = error, stage

    def _agree(self) -> tuple[Any, list[int]]:
        total, line = self._total, self.stages.line
        total = total.full_tensor() if isinstance(total, DTensor) else total
        error = self._error and outcome.dump_error(*self._error)
        own = error, self._strayed, self._streams.were_used(), total.dtype if isinstance(total, Tensor) else None
        told = self.stages.mesh.everyone.exchange(pickle.dumps(own), "at the end of a step")
        errors, lists, draws, dtypes = zip(*map(pickle.loads, told))
        self._streams.were_used(elsewhere=any(draws))
        if self._error is not None:
            raise self._error[0]
        for error in filter(None, errors):
            raise pickle.loads(error)
        strayed = {index: why for table in lists for index, why in table.items()}
        if strayed and keeps_statistics(self.pipeline.model):
            raise ShardwiseRuntimeError(
                f"A microbatch has to run again, since the model {next(iter(strayed.values()))}. That would update its "
                "running statistics twice. Take the same path in all microbatches, or use model(...) and backward()."
            )
        if dtype := next(filter(None, dtypes), None):
            device = self.stages.mesh.device
            total = total.to(device) if isinstance(total, Tensor) else torch.empty((), dtype=dtype, device=device)
            self.stages.broadcast(total, line.size - 1)
        return total, sorted(strayed)


def keeps_statistics(model: nn.Module) -> bool:
    """Whether a microbatch that ran twice might count twice in a buffer."""
    return any(
        module.training and torch_private.buffers_of(module).keys() - torch_private.transient_buffer_names(module)
        for module in model.modules()
    )


def _alias(description: Any, stages: Any, gradients: Gradients, key: Hashable, local: Tensor) -> Tensor:
    return description.build(stages.own, gradients.collecting(key, local) if local.requires_grad else local)
