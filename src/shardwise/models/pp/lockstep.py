"""The pass of the unchanged loop: all stages are at the same line, and one of them works.

Events go to all stages at once, and a tensor straight from a stage that has it to the one that reads it. Each move is a
node of autograd, and a *token* threads those of a rank together. Every result hangs on the last token, so `backward()`
on any of them runs all the moves in reverse, in the same order on all ranks.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base import swapping, torch_private
from shardwise.base.errors import ShardwiseNotImplementedError, ShardwiseRuntimeError
from shardwise.base.scope import Scope, scoped
from shardwise.comm.collectives.group import Group, group_of
from shardwise.comm.job.caller import remember_site
from shardwise.comm.job.faults import CommunicationError
from shardwise.fsdp.schedule import schedule
from shardwise.models.pp import writes
from shardwise.models.pp.passes import FETCH, Event, Pass
from shardwise.models.pp.remote import Description, Remote
from shardwise.models.pp.weights import share_gradients
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, history, local_of, wrap

_ENDED = b"."
_on_the_mesh = scoped(lambda self, *_, **__: Scope(mesh=self.stages.mesh))


class Lockstep(Pass):
    """
    Attributes:
        last_read: By the name of each Remote that was read on this rank: the last stage that did.
        borrowed: For each rank that this process plays, the weights that it read, by their index.
        obstacle: Why staggered stages could not run this program.
        log: The events, if the pass hashes its operands.
    """

    def __init__(self, pipeline: Any, number: Hashable) -> None:
        super().__init__(pipeline, number)
        self.token = torch.empty(0, device=self.stages.mesh.device, requires_grad=True)
        self.last_read: dict[Hashable, int] = {}
        self.borrowed: list[set[Any]] = [set() for _ in range(self.stages.ranks)]
        self.obstacle: str | None = None
        self.log: list[Event] = []
        self._is_over = False
        self._at_work = 0
        self._backward: int | None = None

    @property
    def leads(self) -> bool:
        return self.stages.plays(self.active_rank)

    def hand_over(self, stage: int, operands: Sequence[Remote]) -> None:
        if stage < self.active:
            self.need_all_stages(f"goes back from stage {self.active} to stage {stage}")
        self.active = stage
        self.turn_to(self.active_rank)
        if self.stages.plays_all:
            schedule.end_sequence()
        self.on_hand_over()

    def turn_to(self, rank: int) -> None:
        """Tells a dry run whose part starts here. Backward passes the same place on the token, and turns back."""
        if self.stages.on_turn is not None:
            stages, before, self._at_work = self.stages, self._at_work, rank
            with torch.enable_grad():
                self.token = self.token.clone()
            self.token.register_hook(lambda _: stages.turn_to(before))
            stages.turn_to(rank)

    def need_all_stages(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def new_remote(self, name: Hashable, description: Description, holder: int) -> Remote:
        self.last_read.setdefault(name, self.active)
        return super().new_remote(name, description, holder)

    def values_of(self, remotes: Sequence[Remote]) -> list[Tensor]:
        for remote in remotes:
            if remote.weight is not None:
                self.borrowed[self.active_rank].add(remote.key[1])
            elif remote.key[0] == self.number:
                self.last_read[remote.key[1]] = self.active
        return super().values_of(remotes)

    def is_here(self, remote: Remote) -> bool:
        return remote.value is not None and self.active_rank in remote.holders

    # Events

    def tell(self, event: Event) -> None:
        if self.operands is not None and event.kind != FETCH:
            self.log.append(event)
        if not (self._is_over or self.stages.plays_all):
            self._exchange(pickle.dumps(event))

    def hear(self) -> Event:
        while (event := pickle.loads(self._exchange(b"")[self.active_rank])).kind == FETCH:
            self._move(event.about)
        if self.operands is not None:
            self.log.append(event)
        return event

    def _exchange(self, message: bytes) -> list[bytes]:
        messages = self.stages.line.exchange(message, "between the stages of a pipeline")
        ended = [rank for rank, each in enumerate(messages) if each[:1] == _ENDED]
        leaders = [rank for rank, each in enumerate(messages) if each and rank not in ended]
        if len(ended) == len(messages) or (not ended and leaders == [self.active_rank]):
            return messages
        self._is_over = True
        ranks = self.stages.line.ranks
        causes = "".join(
            f" Rank {ranks[rank]} raised {messages[rank][1:].decode()}." for rank in ended if messages[rank][1:]
        )
        raise ShardwiseRuntimeError(
            f"The stages of the pipeline run different programs: of ranks {ranks}, {[ranks[i] for i in ended]} have "
            f"left the model, and {[ranks[i] for i in leaders]} have run a module or an operator.{causes} Every rank "
            "runs the model's forward. Look for a branch on the rank, or on a global variable that a block changes."
        )

    def end(self, error: BaseException | None) -> None:
        """Checks that all stages are at the end."""
        if error is None:
            self._exchange(_ENDED)
        elif isinstance(error, Exception) and not (self._is_over or isinstance(error, CommunicationError)):
            with contextlib.suppress(ShardwiseRuntimeError):
                self._exchange(_ENDED + repr(error).encode(errors="replace"))

    # Tensors

    def fetch(self, remotes: Sequence[Remote]) -> None:
        wanted = [(remote.key, min(remote.holders - {self.active_rank}, default=None)) for remote in remotes]
        for remote, (key, holder) in zip(remotes, wanted):
            if holder is None or (key[0] is not None and not isinstance(key[0], int)):
                raise _left_behind(remote)
            if key[0] not in (None, self.number):
                self.need_all_stages("reads on one stage what another has kept from an earlier call")
        self.tell(Event(FETCH, wanted))
        self._move(wanted)

    @_on_the_mesh
    def _move(self, wanted: Sequence[tuple[Any, Any]]) -> None:
        for key, holder in wanted:
            remote = self.find(key)
            if remote is not None:
                self.move(remote, holder, self.active_rank)

    def move(self, remote: Remote, source: int, target: int) -> None:
        remote.holders.add(target)
        stages, description, ranks = self.stages, remote.description, self.stages.line.ranks
        for end in filter(stages.plays, (source, target)) if remote.is_meta or not stages.plays_all else ():
            self.turn_to(end)
            pair = group_of((ranks[source], ranks[target]), remote.device, ranks[end])
            with torch.set_grad_enabled(self.tracks and description.requires_grad):
                if end == source:
                    local = local_of(self.held(remote))
                else:
                    local = torch.empty(description.local_shape(stages.own), dtype=remote.dtype, device=remote.device)
                token, local = _Move.apply(self.token, local, pair)
                self.token = token if token.requires_grad else self.token
                if end == target:
                    remote.value, remote.is_copy = description.build(stages.own, local), True

    def held(self, remote: Remote) -> Tensor:
        if remote.value is None and remote.weight is not None:
            self.fill_weight(remote)
        if remote.value is None:
            raise _left_behind(remote)
        return remote.value

    # Ways in and out

    def admit(self, tensor: Tensor) -> Tensor:
        stages = self.stages
        if isinstance(tensor, Remote):
            if tensor.pipeline is self.pipeline:
                return self._resumed(tensor)
            tensor = tensor.pipeline.published(tensor)  # another model's result, as a discriminator gets
        if (weight := self.pipeline.remote_of(tensor)) is not None:
            return weight
        is_global = stages.is_outside(tensor)
        if isinstance(tensor, DTensor) and is_global:
            place = stages.locate(tensor)
            if place is not None and place[0] is not None:
                self.need_all_stages("reads a DTensor that 'pp' shards")
                return self._adopt(tensor, place[0], place[1])
            tensor = self.spread(tensor)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        # Every rank holds it, and so needs its whole gradient. One stage collects that, and then sends it to all.
        self.need_all_stages("reads a tensor from outside that needs a gradient")
        if not is_global:
            self._refuse_leak(tensor)
        remote = self._outsider(Description.of(tensor), self.active_rank)
        self.token, local = _Enter.apply(self.token, local_of(tensor), self.stages.line, self.active_rank)
        remote.value = remote.description.build(stages.own, local.contiguous()) if self.leads else None
        remote.is_copy = True
        return remote

    def _outsider(self, description: Description, holder: int) -> Remote:
        remote = self.new_remote(("input", self.count("input")), description, holder)
        remote.is_anchored, remote.origin = True, self if description.requires_grad else None
        return remote

    def _adopt(self, tensor: DTensor, holder: int, layout: Any) -> Remote:
        """What one stage holds, such as the result of an earlier call, stays there."""
        stages, local = self.stages, local_of(tensor)
        placed = (stages.own.root_axes, stages.own.mesh_dim_names, layout._replace(mesh=None))
        description = Description.of(tensor)._replace(placed=placed if stages.own.size() > 1 else None)
        remote = self._outsider(description, holder)
        if local.requires_grad and torch.is_grad_enabled():
            self.token, local = _Enter.apply(self.token, local, None, holder)
        if stages.plays(holder):
            remote.value = description.build(stages.own, local) if description.placed else local
        return remote

    def _resumed(self, remote: Remote) -> Remote:
        """Backward must go on into the pass that made it, on all ranks."""
        if remote.origin not in (None, self) and torch.is_grad_enabled():
            self.need_all_stages("reads a tensor from an earlier call that needs a gradient")
            if not isinstance(remote.origin, Lockstep):
                raise _left_behind(remote)
            self.token = self.token + _Leave.apply(remote.origin.token, self.token.detach(), remote.origin)
        return remote

    def _refuse_leak(self, tensor: Tensor) -> None:
        """A block may have put it into a global variable, where each stage now has a tensor of its own."""
        ours = {id(held_by(weight.tensor)) for weight in self.pipeline.weights}
        nodes, seen = [held_by(tensor).grad_fn], set[Any]()
        for node in nodes:
            if node is not None and node not in seen and not isinstance(node, torch_private.context_class(_Leave)):
                seen.add(node)
                if id(getattr(node, "variable", None)) in ours and tensor.device.type != "meta":
                    raise ShardwiseRuntimeError(
                        f"A tensor of shape {tuple(tensor.shape)} was computed from a pipelined model's weights behind "
                        "its back, so each stage has another. If a block leaves it in a global variable, return it "
                        "instead, or keep it in an attribute of the block or in one of its arguments."
                    )
                nodes += [child for child, _ in node.next_functions]

    @_on_the_mesh
    def publish(self, remote: Remote) -> DTensor:
        """The DTensor that its stage holds. Only a scalar travels."""
        stages, description = self.stages, remote.description
        if not remote.holders:
            raise writes.outdated(remote)
        holder, (mesh, layout) = min(remote.holders), description.layout(stages.own)
        layout = stages.stored(holder, layout.lifted(stages.mesh.grid, mesh.root_axes))
        if stages.plays(holder):
            local = local_of(self.held(remote))
        else:
            local = torch.empty(layout.local_shape(stages.mesh.coordinate), dtype=remote.dtype, device=remote.device)
        if not layout.shape:
            stages.broadcast(local.data, holder)
        if description.requires_grad:
            with torch.enable_grad():
                local = _Leave.apply(self.token, local, self)
        spec = make_spec(stages.mesh, layout, description.strides, local.dtype, local.device)
        result = history.give(wrap(local, spec), history.of_text(repr((remote.key, description.history))))
        if remote.is_read and description.requires_grad:
            vars(result)["register_hook"] = vars(local)["retain_grad"] = _refuse_hook
        return result

    # Backward

    def begin_backward(self) -> None:
        if self._backward == torch_private.backward_id():
            return
        if torch.is_grad_enabled() or not torch_private.accumulates_everywhere():
            raise ShardwiseNotImplementedError(
                "Through a pipeline, only backward() works, without inputs= and without create_graph=True. Read the "
                "gradients from .grad, or use a mesh without 'pp'."
            )
        self._backward = torch_private.backward_id()
        self.stages.turn_to(self._at_work)
        swapping.swap_in(self.forms)
        torch_private.after_backward(_Ending(self))


class _Ending:
    """Autograd calls this after a backward pass. After one that fails it only drops it."""

    def __init__(self, run: Lockstep) -> None:
        self._run, self._forms = run, run.forms

    def __call__(self) -> None:
        self.__del__()
        self._run.stages.turn_to(None)
        share_gradients(self._run.pipeline.weights, self._run.stages, self._run.pipeline.gradient_hooks)

    def __del__(self) -> None:
        forms, self._forms = self._forms, []
        swapping.swap_out(forms)


def _refuse_hook(*_: Any) -> None:
    raise ShardwiseNotImplementedError(
        "The model has also used this result itself, and that part of its gradient stays on a stage of the pipeline, "
        "where a hook or retain_grad() would miss it. Call register_hook in a forward hook of the module that makes it."
    )


def _left_behind(remote: Remote) -> ShardwiseRuntimeError:
    return ShardwiseRuntimeError(
        f"A tensor of shape {tuple(remote.shape)} is left over from a microbatch of forward_backward, or from a hook "
        "that only some ranks have, so the stages do not all know it. Compute it with model(...) instead."
    )


def _sent_back(gradient: Tensor | None, ctx: Any) -> Tensor | None:
    """The gradient that the member `ctx.source` of `ctx.group` has, if it has one."""
    group: Group = ctx.group
    has_one = gradient is not None or group.device.type == "meta"  # where nobody else would answer
    if not group.exchange(b"+" if has_one else b"", "of a gradient between stages")[ctx.source]:
        return None
    if gradient is None or group.index != ctx.source:
        gradient = torch.empty(ctx.shape, dtype=ctx.dtype, device=group.device)
    group.broadcast(gradient, ctx.source)
    return gradient


def _prepare(ctx: Any, local: Tensor, group: Group | None, source: int) -> None:
    ctx.group, ctx.source, ctx.shape, ctx.dtype = group, source, local.shape, local.dtype
    ctx.set_materialize_grads(False)
    remember_site(ctx)


class _Move(torch.autograd.Function):
    """From the first rank of a pair to the second."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, local: Tensor, pair: Group) -> tuple[Tensor, Tensor]:
        _prepare(ctx, local, pair, 1)
        pair.broadcast(local, 0)
        return token.detach(), local.detach()

    @staticmethod
    def backward(ctx: Any, _: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        gradient = _sent_back(gradient, ctx)
        return None, gradient if ctx.group.index == 0 else None, None


class _Enter(torch.autograd.Function):
    """The identity. All of `line` get the gradient that `holder` has. Without a line, the others hold nothing."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, local: Tensor, line: Group | None, holder: int) -> tuple[Tensor, Tensor]:
        _prepare(ctx, local, line if line is None or local.is_meta else group_of(line.ranks, local.device), holder)
        ctx.device = local.device
        return token.detach(), local.detach()

    @staticmethod
    def backward(ctx: Any, _: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        if ctx.group is not None:
            gradient = _sent_back(gradient, ctx)
        elif gradient is None:
            gradient = torch.zeros(ctx.shape, dtype=ctx.dtype, device=ctx.device)
        return None, gradient, None, None


class _Leave(torch.autograd.Function):
    """The identity, for a result."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, local: Tensor, run: Lockstep) -> Tensor:
        ctx.run = run
        ctx.set_materialize_grads(False)
        return local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        ctx.run.begin_backward()
        return None, gradient if ctx.needs_input_grad[1] else None, None
