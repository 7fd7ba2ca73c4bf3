"""The pass of one microbatch on one stage, while the other stages are at other microbatches.

The stage runs the model's Python from its start. It follows the earlier stages from a log of their events, which came
with their tensors. Then it leads, and its *turn* ends when the program calls for a later stage.
"""

from __future__ import annotations

import collections
import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import swapping
from shardwise.models.pp.operands import Operands
from shardwise.models.pp.passes import Call, Event, Pass
from shardwise.models.pp.remote import Key, Remote
from shardwise.models.surroundings import BufferChange, Change, State
from shardwise.tensor.inner import local_of


class Route(NamedTuple):
    """What a pass in lockstep has shown of a program. A stage cannot see what later ones will read, so it goes by this.

    Attributes:
        last_read: By the name of a Remote, the last stage that read it. One that is not listed is sent if it is alive.
        borrowed: For each rank, the weights that it read, by their index.
    """

    last_read: dict[Hashable, int]
    borrowed: list[set[int]]

    def joined(self, other: Route | None) -> Route:
        """The route that serves the programs of both."""
        if other is None:
            return self
        last_read = other.last_read | {name: max(x, other.last_read.get(name, 0)) for name, x in self.last_read.items()}
        return Route(last_read, [ours | theirs for ours, theirs in zip(self.borrowed, other.borrowed)])


class Message(NamedTuple):
    """From one stage to the next, with a tensor for each key. After a failure it has no log."""

    log: list[Event] | None
    keys: list[Key]


class TurnOver(BaseException):
    """Leaves the model's forward. It is no Exception, which the model might catch."""


class Strayed(BaseException):
    """The microbatch has left its route, and has to run again in lockstep. The argument completes "The model ..."."""


class Gradients(dict[Any, Tensor]):
    """Where the graph of a turn ends: the gradients of tensors that came from outside it."""

    def __init__(self, device: torch.device) -> None:
        self._anchor = torch.empty(0, device=device, requires_grad=True)

    def collecting(self, key: Hashable, local: Tensor) -> Tensor:
        """`local` with a graph that leads here. It is no leaf, so that the model may write to it."""
        with torch.enable_grad():
            return _Collect.apply(self._anchor, [local.detach()], self, key)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, local: list[Tensor], gradients: Gradients, key: Hashable) -> Tensor:
        ctx.gradients, ctx.key = gradients, key
        ctx.set_materialize_grads(False)
        return local[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            total = ctx.gradients.get(ctx.key)
            if total is not None:  # of a weight, over the microbatches
                gradient = total.to(torch.promote_types(total.dtype, torch.float32)) + gradient
            ctx.gradients[ctx.key] = gradient
        return None, None, None, None


class Turn(Pass):
    compares = True

    def __init__(
        self, pipeline: Any, number: Hashable, stage: int, route: Route, log: list[Event], arrived: dict[Key, Tensor]
    ) -> None:
        super().__init__(pipeline, number)
        self.stage, self._route, self._arrived = stage, route, arrived
        self.log, self._unheard = log, collections.deque(log)
        self.operands = None if self.stages.plays_all else Operands()
        self.gradients = Gradients(self.stages.mesh.device)
        self.sent: dict[Key, Tensor] = {}
        self.lent: dict[int, Any] = {}  # by a weight's index: makes the value that all microbatches share
        self.undo: list[Change | State] = []

    @property
    def leads(self) -> bool:
        return self.active == self.stage

    def tell(self, event: Event) -> None:
        self.log.append(event)

    def hear(self) -> Event:
        if not self._unheard:
            raise Strayed(f"runs on where stage {self.active} had handed over")
        return self._unheard.popleft()

    def hand_over(self, stage: int, operands: Sequence[Remote]) -> None:
        if stage < self.active:
            raise Strayed(f"goes back from stage {self.active} to stage {stage}")
        if stage > self.stage:
            self._pack({id(remote) for remote in operands})
            raise TurnOver
        self.active = stage
        self.on_hand_over()

    def _pack(self, operands: set[int]) -> None:
        for key, remote in list(self.made.items()):
            is_wanted = id(remote) in operands or self._route.last_read.get(key[1], self.stage + 1) > self.stage
            if is_wanted and key[0] == self.number and remote.holders:
                if remote.value is None and key in self._arrived:
                    self.fetch([remote])
                if remote.value is not None:
                    self.sent[key] = local_of(remote.value)

    def need_all_stages(self, reason: str) -> None:
        raise Strayed(reason)

    def apply(self, change: Change | BufferChange | State, call: Call) -> None:
        """This rank's earlier stage has gone on to other microbatches, so its modules get their attributes back."""
        if isinstance(change, Change | State) and not self.leads and self.stages.plays(self.active_rank):
            self.undo.append(change.undoing())
        super().apply(change, call)

    def fill_weight(self, remote: Remote) -> None:
        if remote.key[1] in self.lent:
            remote.value, remote.is_copy = self.lent[remote.key[1]](), True
        else:
            super().fill_weight(remote)

    def fetch(self, remotes: Sequence[Remote]) -> None:
        for remote in remotes:
            if remote.weight is not None and remote.key[1] in self.lent:
                self.fill_weight(remote)
                continue
            local = self._arrived.pop(remote.key, None)
            if local is None:
                raise Strayed(f"reads a tensor of shape {tuple(remote.shape)} that it did not read before")
            if remote.requires_grad:
                local = self.gradients.collecting(remote.key, local)
            with torch.enable_grad():
                remote.value, remote.is_copy = remote.description.build(self.stages.own, local), True

    def admit(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Remote):
            if tensor.origin not in (None, self) and torch.is_grad_enabled():
                raise Strayed("reads a tensor from an earlier call that needs a gradient")
            return tensor
        if (weight := self.pipeline.remote_of(tensor)) is not None:
            return weight
        tensor = self.spread(tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Strayed("reads a tensor from outside that needs a gradient")
        return tensor

    def message(self) -> tuple[bytes, list[Tensor]]:
        return pickle.dumps(Message(self.log, list(self.sent))), [local.detach() for local in self.sent.values()]

    def finish(self) -> None:
        """Only what backward needs stays."""
        for change in reversed(self.undo):
            change.apply()
        self.undo, self.log, self._arrived, self.operands = [], [], {}, None
        self.sent = {key: local for key, local in self.sent.items() if local.requires_grad}

    def backward(self, roots: list[Tensor], gradients: list[Any]) -> None:
        if roots:
            with swapping.swapped(self.forms):
                torch.autograd.backward(roots, gradients)
        self.sent, self.forms = {}, []


class Replay(Turn):
    """Follows a whole pass from its log. No block runs, and the model keeps what that pass has left in it."""

    leads = False

    def hand_over(self, stage: int, operands: Sequence[Remote]) -> None:
        self.active = stage

    def need_all_stages(self, reason: str) -> None:
        pass

    def _register(self, remote: Remote) -> Remote:
        self.made[remote.key] = remote
        return remote

    def apply(self, change: Change | BufferChange | State, call: Call) -> None:
        if not isinstance(change, BufferChange):
            self.undo.append(change.undoing())
            change.apply()
