"""One run of a pipelined model's Python, which every rank makes.

A *call* is a module that belongs to a stage, or an operator on a `Remote`. The *active* stage, that of the last such
module, *leads*: it makes the call, and tells the outcome as an event. The other ranks *follow*: they skip the call and
read the event. So a block may return anything, and the code between blocks may branch on values.

    the model's forward              stage 0                        stage 1
    h = self.embed(ids)              runs it, tells "a tensor"      gets a Remote
    h = self.blocks[0](h * 2)        runs both, tells each          gets two Remotes
    h = self.blocks[1](h)            sends h, gets a Remote         fetches h, runs it, tells "a tensor"

A tensor moves only when another stage reads it. How events and tensors travel is left to the two kinds of pass:
`lockstep.py` and `turns.py`.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.base import swapping, torch_private
from shardwise.base.arguments import Args, Kwargs, leaves, map_leaves
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.comm.job.faults import CommunicationError
from shardwise.models.changes import GENERATORS
from shardwise.models.losses import records
from shardwise.models.pp import hooks, outcome, writes
from shardwise.models.pp.operands import Operands, differ
from shardwise.models.pp.remote import Description, Key, Remote
from shardwise.models.pp.weights import slots_in
from shardwise.models.surroundings import BufferChange, Change, State, Surroundings, follow
from shardwise.tensor.dtensor import DTensor

RETURN, ERROR, HOOK, HOOK_END, FETCH = "return", "error", "hook", "end of hook", "fetch"
_NAME_A_DEVICE = ("to", "cuda")


class Event(NamedTuple):
    kind: str
    about: Any  # the call's label, the hook's place, or the keys to fetch with their holders
    data: bytes = b""
    operands: int | None = None  # a hash of the call's plain ones


class Told(NamedTuple):
    """A tensor in an outcome."""

    key: Key
    description: Description
    family: Key
    is_anchored: bool
    origin_of_number: Any


class Call:
    """One call, on the stage that leads it or on one that follows."""

    def __init__(self, label: str, number: int, module: nn.Module | None, args: Args, kwargs: Kwargs) -> None:
        self.label, self.number, self.module, self.arguments = label, number, module, (args, kwargs)
        self.modules: dict[str, nn.Module] = {}
        self.paths: dict[int, Any] = {}
        self.known: dict[int, Remote] = {}  # by the id of the value: those that it has read or made
        self.watch = writes.Watch(label, module)
        self.plain: list[Any] = []  # its numbers, and the tensors that every rank has
        self.heard: int | None = None  # the leader's hash of those


class Pass(abc.ABC):
    """
    Attributes:
        inside: The call that this rank is in. There a Remote simply stands for its value.
        forms: What its modules saw in place of their weights. A recomputation in backward must see the same.
        operands: If the pass hashes those that each rank has made for itself.
    """

    compares = False  # the operands of the calls that it follows, with the leader's

    def __init__(self, pipeline: Any, number: Hashable) -> None:
        self.pipeline, self.stages, self.number = pipeline, pipeline.stages, number
        self.active = 0
        self.tracks = torch.is_grad_enabled()
        self.inside: Call | None = None
        self.forms: list[swapping.Swap] = []
        self.made: weakref.WeakValueDictionary[Key, Remote] = weakref.WeakValueDictionary()
        self.on_hand_over: Callable[[], None] = lambda: None
        self.operands: Operands | None = None
        self._counts: Counter[str] = Counter()
        self._in_hook = 0
        self._drawn_on: dict[Any, int] = {}  # for a generator of the model's own, the first stage that drew from it

    @property
    @abc.abstractmethod
    def leads(self) -> bool: ...

    @abc.abstractmethod
    def hand_over(self, stage: int, operands: Sequence[Remote]) -> None:
        """Makes `stage` the active one."""

    @abc.abstractmethod
    def tell(self, event: Event) -> None: ...

    @abc.abstractmethod
    def hear(self) -> Event:
        """The leader's next event."""

    @abc.abstractmethod
    def fetch(self, remotes: Sequence[Remote]) -> None:
        """Gives these their values on the leader."""

    @abc.abstractmethod
    def need_all_stages(self, reason: str) -> None:
        """The program is about to do something that staggered stages cannot. `reason` completes "The model ..."."""

    @abc.abstractmethod
    def admit(self, tensor: Tensor) -> Tensor:
        """A tensor that every rank has in hand, as a Remote or as a tensor of this stage."""

    def spread(self, tensor: Tensor) -> Tensor:
        """Such a tensor on this stage's mesh, with its values on every stage."""
        if isinstance(tensor, DTensor) and self.stages.is_outside(tensor) and not self.stages.is_on_all(tensor):
            self.need_all_stages("reads a DTensor that 'pp' shards")
        return self.stages.on_every_stage(tensor)

    @property
    def active_rank(self) -> int:
        return self.active % self.stages.ranks

    def find(self, key: Key) -> Remote | None:
        return (self.made if key[0] == self.number else self.pipeline.remotes).get(key)

    def new_remote(self, name: Hashable, description: Description, holder: int) -> Remote:
        return self._register(Remote.make(self.pipeline, (self.number, name), description, holder))

    def _register(self, remote: Remote) -> Remote:
        self.made[remote.key] = self.pipeline.remotes[remote.key] = remote
        remote.is_from_hook = self._in_hook > 0
        return remote

    def count(self, label: str) -> int:
        self._counts[label] += 1
        return self._counts[label]

    # Calls

    def call(self, label: str, stage: int, function: Any, module: nn.Module | None, args: Args, kwargs: Kwargs) -> Any:
        """`module` is None for an operator."""
        args, kwargs = replace_operands(self.admit, module, args, kwargs)
        for operand in leaves((args, kwargs), Remote):
            operand.is_read = True
        if stage != self.active:
            if self._in_hook:
                raise ShardwiseRuntimeError(f"A hook on stage {self.active} calls {label}, which is on stage {stage}.")
            self.hand_over(stage, leaves((args, kwargs), Remote))
        call = Call(label, self.count(label), module, args, kwargs)
        if self.operands is not None and (module is not None or label not in _NAME_A_DEVICE):
            call.plain = self.operands.among(args, kwargs)
        result, changes, written, states = self._lead(call, function) if self.leads else self._follow(call)
        for change in changes:
            self.apply(change, call)
        for write in written:
            write.apply(self)
        if call.heard is not None and self.compares and self._hash(call) != call.heard:
            raise differ(label)
        if states and not self.leads:
            outcome.set_random_state(states, self.stages.mesh.device)
        return result

    def _hash(self, call: Call) -> int | None:
        """After the call, since a tensor that it fills may have come from `torch.empty`."""
        return None if self.operands is None else self.operands.hash(call.plain, (call.label, call.number))

    def apply(self, change: Change | BufferChange | State, call: Call) -> None:
        if isinstance(change, BufferChange):
            self.need_all_stages(f"assigns to the buffer {change.name!r} in {call.label}")
        is_draw = isinstance(change, State) and isinstance(change.owner, GENERATORS)
        if is_draw and self._drawn_on.setdefault(change[0], self.active) != self.active:
            self.need_all_stages("draws from one generator on several stages")
        change.apply()

    def values_of(self, remotes: Sequence[Remote]) -> list[Tensor]:
        """On the leader."""
        for remote in remotes:
            if not remote.holders:
                raise writes.outdated(remote)
            if remote.value is None and remote.weight is not None and remote.weight.home == self.active_rank:
                self.fill_weight(remote)
        if missing := [remote for remote in remotes if not self.is_here(remote)]:
            self.fetch(list({id(remote): remote for remote in missing}.values()))
        for remote in remotes if self.inside else ():
            self.inside.known[id(remote.value)] = remote  # type: ignore[union-attr]
            self.inside.watch.add(remote.value, remote)  # type: ignore[union-attr]
        return [remote.value for remote in remotes]  # type: ignore[misc]

    def is_here(self, remote: Remote) -> bool:
        return remote.value is not None

    def fill_weight(self, remote: Remote) -> None:
        with torch.set_grad_enabled(self.tracks):
            remote.value = remote.weight.for_use(self.pipeline.param_dtype)
        remote.is_copy = not writes.shares_memory(remote.value, remote.weight.tensor)

    def unwrapped(self, module: nn.Module | None, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        found: list[Tensor] = []
        replace_operands(lambda x: found.append(x) or x, module, args, kwargs)  # type: ignore[func-returns-value]
        self.values_of([x for x in found if isinstance(x, Remote)])
        return replace_operands(lambda x: x.value if isinstance(x, Remote) else x, module, args, kwargs)

    def _lead(self, call: Call, function: Any) -> Any:
        device, outer = self.stages.mesh.device, self.inside
        states, self.inside = outcome.random_state(device), call
        try:
            call.modules = dict(call.module.named_modules()) if call.module else {}
            before = Surroundings(call.arguments, call.modules)
            call.paths = before.paths
            for tensor in before.tensors:
                if not (isinstance(tensor, Remote) or self.stages.is_outside(tensor)):
                    call.watch.add(tensor, None)
            args, kwargs = self.unwrapped(call.module, *call.arguments)
            with self._with_weights(call) as assigned, hooks.relayed(call.modules, self._relay):
                result = function(*args, **kwargs)
            advanced = [state for state in before.new_states() if outcome.can_send(state.value)]
            changes = [*map(_sendable, before.changes()), *assigned, *advanced]
            writes.refuse_foreign_gradients(before, call)
            written, after = call.watch.writes(self, call), outcome.random_state(device)
            data = self._dumps((result, changes, written, after if after != states else None), call)
            operands = self._hash(call)
        except Exception as error:
            if not isinstance(error, CommunicationError):
                self.tell(Event(ERROR, call.label, outcome.dump_error(error, self.active)))
            raise
        finally:
            self.inside = outer
        self.tell(Event(RETURN, call.label, data, operands))
        return self._loads(data, call)

    def _follow(self, call: Call) -> Any:
        while (event := self.hear()).kind == HOOK:
            self._follow_hook(event, call)
        if event.about != call.label:
            raise self._divergence(f"calls {call.label}", event)
        if event.kind == ERROR:
            raise pickle.loads(event.data)
        call.heard = event.operands
        return self._loads(event.data, call)

    def _divergence(self, doing: str, event: Event) -> ShardwiseRuntimeError:
        theirs = "has ended a hook" if event.kind == HOOK_END else f"calls {event.about}"
        return ShardwiseRuntimeError(
            f"The stages of the pipeline run different programs: rank {self.stages.mesh.rank} {doing}, where stage "
            f"{self.active} {theirs}. All ranks run the model's forward and its hooks. Look for a branch on the rank, "
            "or on a global variable that a block changes."
        )

    @contextlib.contextmanager
    def _with_weights(self, call: Call) -> Iterator[list[BufferChange]]:
        slots = [entry for module in call.modules.values() for entry in slots_in(module, with_buffers=True)]
        slots = [(slot, x) for slot, x in slots if isinstance(x, Remote) and not (x.weight and x.weight.in_unit)]
        values = self.values_of([x for _, x in slots])  # type: ignore[misc]
        forms = [(*slot, value) for (slot, _), value in zip(slots, values)]
        self.forms += forms if self.tracks else ()
        assigned: list[BufferChange] = []
        with swapping.swapped(forms):
            tables = [(owner, torch_private.buffers_of(owner)) for owner in call.modules.values()]
            before = [(owner, table, dict(table)) for owner, table in tables]
            yield assigned
            for owner, table, old in before:
                assigned += [BufferChange.of(owner, name) for name, x in table.items() if x is not old.get(name)]
                table.update(old)

    # Hooks

    def _relay(self, place: hooks.Place, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        call = self.inside
        assert call is not None
        data = self._dumps(given, call)
        self.tell(Event(HOOK, place, data))
        self.inside = None
        try:
            with swapping.swapped(self.pipeline.remotes_in(module)):
                result = self._run_hook(hook, module, self._loads(data, call))
        finally:
            self.inside = call
            self.tell(Event(HOOK_END, None))
        self.values_of(leaves(result, Remote))
        return map_leaves(lambda x: x.value, result, Remote) if leaves(result, Remote) else result

    def _run_hook(self, hook: Callable[..., Any], module: nn.Module, given: Args) -> Any:
        self._in_hook += 1
        try:
            with records.in_a_hook():
                return hook(module, *given)
        finally:
            self._in_hook -= 1

    def _follow_hook(self, event: Event, call: Call) -> None:
        assert call.module is not None
        given, hook = self._loads(event.data, call), hooks.find(call.module, event.about)
        if hook is not None:
            self._run_hook(hook, call.module.get_submodule(event.about.module), given)
        while (last := self.hear()).kind != HOOK_END:
            if hook is not None:
                raise self._divergence("has ended a hook", last)

    # Outcomes

    def _dumps(self, value: Any, call: Call) -> bytes:
        def describe(tensor: Tensor) -> Told | None:
            remote = tensor if isinstance(tensor, Remote) else call.known.get(id(tensor))
            if remote is None:
                if id(tensor) in call.paths:
                    return None
                remote = self._remote_for(tensor, call)
            description = remote.description if remote.value is None else Description.of(remote.value)
            return Told(remote.key, description, remote.family, remote.is_anchored, remote.origin_of_number)

        try:
            return outcome.dumps(value, describe, call.paths, self.pipeline.names)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ShardwiseRuntimeError(
                f"The other stages of the pipeline cannot be told what {call.label} returned or passed to a hook: "
                f"{error}. Use tensors, numbers, containers and objects that can be pickled."
            ) from error

    def _remote_for(self, tensor: Tensor, call: Call) -> Remote:
        if self.stages.is_outside(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            raise ShardwiseRuntimeError(
                f"{call.label} gives a {tensor.layout} tensor on {getattr(tensor, 'device_mesh', tensor.device)}. A "
                "stage of a pipeline can pass on only dense tensors that it has computed itself."
            )
        position = self.count(f"{call.label} {call.number}")
        remote = self.new_remote((call.label, call.number, position), Description.of(tensor), self.active_rank)
        remote.origin_of_number = records.note_number(remote.key[1], tensor, call.known)
        remote.value, call.known[id(tensor)] = tensor, remote
        call.watch.find_family(remote)
        return remote

    def _loads(self, data: bytes, call: Call) -> Any:
        def make(told: Told) -> Remote:
            remote = self.find(told.key)
            if remote is None:
                remote = self._register(Remote.make(self.pipeline, told.key, told.description, self.active_rank))
                remote.family, remote.is_anchored = told.family, told.is_anchored
                remote.origin_of_number = told.origin_of_number
            remote.redescribe(told.description)
            if remote.requires_grad and remote.weight is None:
                remote.origin = self
            return remote

        return outcome.loads(data, make, lambda path: follow(path, call.arguments, call.module), self.pipeline.model)


def replace_operands(change: Callable[[Any], Any], module: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A module gets the caller's own lists and dicts, which it may change. The Remotes in those stay as they are."""
    replaced = functools.partial(_replaced, change, module is None)
    return tuple(map(replaced, args)), {name: replaced(value) for name, value in kwargs.items()}


def _replaced(change: Callable[[Any], Any], is_operator: bool, value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, slice) and leaves([value.start, value.stop, value.step]):
        return slice(*(_replaced(change, is_operator, x) for x in (value.start, value.stop, value.step)))
    if type(value) is tuple or (type(value) is list and is_operator):
        return type(value)([_replaced(change, is_operator, x) for x in value])
    return map_leaves(change, value) if is_operator else value


def _sendable(change: Change) -> Change:
    return change._replace(new={key: value for key, value in change.new.items() if outcome.can_send(value)})
