"""`map_whole`: a function that needs whole tensors runs once for each, and the ranks share that work."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import checks, transforms
from shardwise.base.arguments import Args, leaves, map_leaves
from shardwise.base.buckets import bucketed
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.base.modes import strict
from shardwise.base.overlaps import Extent, bytes_of
from shardwise.base.scope import Scope, scoped
from shardwise.comm.collectives.attempts import attempt
from shardwise.comm.collectives.subject import sending
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.comm.redistribute import owners
from shardwise.comm.redistribute.owners import Owned
from shardwise.layout.layout import Layout
from shardwise.tensor.core import aliasing, history, reading
from shardwise.tensor.core.meshes import common_mesh, layout_on
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.ops.random.stream import state_of_generator

ROUND_BYTES = 2**30  # of whole arguments on one rank. Calls that begin beyond it wait for another round.

_Write = tuple[Tensor, DTensor]  # an argument, and its new value


def map_whole(
    function: Callable[..., Any], /, *arguments: Iterable[Any], cost: Callable[..., float] | None = None
) -> list[Any]:
    """`list(map(function, *arguments))`, with each call made on one rank, on whole plain tensors. Call it on all ranks.

    It is for work on a matrix that no sharding divides: orthogonalizing, an inverse root, an eigenbasis. The calls are
    dealt out evenly over the ranks of their mesh, and all of them together take two or three collectives.

    `function` returns a tensor, a tuple of tensors, or None. A result is laid out as the first DTensor argument of its
    shape is, or else replicated. A call without a DTensor runs on every rank. There is no gradient.

    A write to a tensor among the arguments reaches the original. To find those through `.data` or a kernel, each call
    compares its tensors with a copy, which waits for a GPU. A change to a list or dict among them raises.

    Args:
        arguments: One list for each parameter of `function`. Plain tensors in them count as replicated.
        cost: Takes a call's arguments as they are, and gives its relative work from their shapes, alike on all ranks.
            By default that of multiplying each tensor with its transpose.
    """
    checks.expect_function("function", function)
    cost = _products if cost is None else cost
    checks.expect_function("cost", cost)
    return run_calls(function, _calls(arguments), cost, may_hide_writes=True)


def run_calls(
    function: Callable[..., Any], calls: list[Args], cost: Callable[..., float], may_hide_writes: bool
) -> list[Any]:
    """A function `may_hide_writes` if it may use `.data`, NumPy or a kernel. Looking for those waits for a GPU."""
    if transforms.is_active():
        raise transforms.refusal("map_whole", "Call the function on full_tensor().")
    if torch.is_grad_enabled() and any(x.requires_grad for x in leaves(calls)):
        raise ShardwiseRuntimeError(
            "map_whole has no gradient, but an argument requires one. Call it under torch.no_grad(), as an optimizer's "
            "step is. For a gradient, call the function on full_tensor()."
        )
    results: list[Any] = [None] * len(calls)
    writes: list[_Write] = []
    for place, positions in bucketed(map(_place_of, calls)).items():
        chosen = [calls[position] for position in positions]
        if place is None:
            made = [function(*call) for call in chosen]
        else:
            made = _share_out(
                place[0].mesh, place[1], functools.partial(_call, function, may_hide_writes), chosen, cost, writes
            )
        for position, result in zip(positions, made):
            results[position] = result
    _refuse_reads_of(writes, calls)
    with strict(False):
        for target, value in writes:  # last, so that a call that fails leaves all DTensors as they were
            if isinstance(target, DTensor):
                target.copy_(value)
            elif value.device_mesh.coordinate is not None:
                target.copy_(reading.whole(value))
    return results


def _calls(arguments: Sequence[Any]) -> list[Args]:
    for each in arguments:
        if isinstance(each, Tensor):
            raise ShardwiseTypeError("map_whole takes lists of tensors, and got a tensor. Pass [tensor].")
    lists = [checks.expect_each("An argument of map_whole", each, object, "a list") for each in arguments or [None]]
    if len(set(map(len, lists))) > 1:
        raise ShardwiseValueError(f"The lists of map_whole must be equally long, and have {[*map(len, lists)]} items.")
    return list(zip(*lists))


def _products(*call: Any) -> float:
    return sum(x.numel() * min(x.shape[-2:] if x.ndim > 1 else [1]) for x in leaves(call))


def _place_of(call: Args) -> tuple[Any, torch.device] | None:
    """The key of the mesh on which a call runs, and the device on which its tensors travel."""
    specs = [x._spec for x in leaves(call, DTensor)]
    return (common_mesh(specs, "map_whole").key, specs[0].device) if specs else None


def _refuse_reads_of(writes: list[_Write], calls: list[Args]) -> None:
    written = {id(target) for target, _ in writes}
    tensors = [x for x in leaves(calls) if x.numel() and x.layout is torch.strided] if written else []
    for positions in bucketed(map(aliasing.memory_of, tensors)).values():
        sharing = [tensors[position] for position in positions]
        targets = [x for x in sharing if id(x) in written]
        if targets and len(sharing) > 1 and _meet(tuple([(aliasing.extent_of(x), id(x) in written) for x in sharing])):
            raise ShardwiseRuntimeError(
                f"The function of map_whole wrote to a tensor of shape {tuple(targets[0].shape)} whose memory is "
                f"passed {len(sharing)} times. The calls run side by side on copies, so none would see another's "
                "write. Return the value, and combine the results afterwards."
            )


@functools.lru_cache(256)
def _meet(extents: tuple[tuple[Extent, bool], ...]) -> bool:
    """Whether one that is flagged as written meets another."""
    pairs = itertools.combinations(extents, 2)
    return any((is_written or is_too) and a.meets(b) for (a, is_written), (b, is_too) in pairs)


class _Outcome(NamedTuple):
    """What an owner tells the others of a call. Its `values` are its results, and then the arguments that it wrote."""

    is_tuple: bool
    values: list[tuple[Sequence[int], str]]  # their shapes and dtypes
    written: list[int]  # positions among the call's tensors


_Make = Callable[[Args], tuple[_Outcome, list[Tensor]]]  # one call, on whole tensors


@scoped(lambda mesh, *_: Scope(mesh=mesh, method="map_whole"))
def _share_out(
    mesh: DeviceMesh,
    device: torch.device,
    make: _Make,
    calls: list[Args],
    cost: Callable[..., float],
    writes: list[_Write],
) -> list[Any]:
    ranks = owners.deal([float(cost(*call)) for call in calls], mesh.grid.ranks)
    held, rounds = dict.fromkeys(ranks, 0), []
    for call, rank in zip(calls, ranks):
        rounds.append(held[rank] // ROUND_BYTES)
        held[rank] += sum(x.numel() * x.dtype.itemsize for x in leaves(call, DTensor))
    results: dict[int, Any] = {}
    for positions in bucketed(rounds).values():
        one = _Round(mesh, device, make, [calls[i] for i in positions], [ranks[i] for i in positions])
        results |= zip(positions, sending(history.of_all(leaves(one.calls, DTensor), mesh.grid), one.run, writes))
    return [results[position] for position in range(len(calls))]


class _Round(NamedTuple):
    """Calls whose arguments travel together, and the rank that makes each."""

    mesh: DeviceMesh
    device: torch.device
    make: _Make
    calls: list[Args]
    ranks: list[int]

    def run(self, writes: list[_Write]) -> list[Any]:
        outcomes, values = self._make_calls()
        tensors: list[Owned] = []
        wholes = {}
        for number, (call, outcome, owner) in enumerate(zip(self.calls, outcomes, self.ranks)):
            given, returned = leaves(call), len(outcome.values) - len(outcome.written)
            for index, (shape, dtype) in enumerate(outcome.values):
                likes = given if index < returned else [given[outcome.written[index - returned]]]
                if number in values:
                    wholes[len(tensors)] = values[number][index]
                tensors.append(Owned(self._layout_like(likes, tuple(shape)), getattr(torch, dtype), owner))
        if self.mesh.coordinate is None:
            shards = [torch.empty(0, dtype=each.dtype, device=self.device) for each in tensors]
        else:
            shards = owners.hand_out(tensors, wholes, self.mesh.rank, self.device)
        arrived, results = zip(tensors, shards), []
        for call, outcome in zip(self.calls, outcomes):
            made = [self._wrapped(call, index, *next(arrived)) for index in range(len(outcome.values))]
            returned = len(made) - len(outcome.written)
            writes += zip([leaves(call)[index] for index in outcome.written], made[returned:])
            results.append(tuple(made[:returned]) if outcome.is_tuple else made[0] if returned else None)
        return results

    def _make_calls(self) -> tuple[list[_Outcome], dict[int, list[Tensor]]]:
        """The outcome of every call, and the values of this rank's own, by the call's number."""
        mesh = self.mesh
        own = self._arguments() if mesh.coordinate is not None else {}
        if mesh.coordinate is None or self.device.type == "meta":  # no owner will tell
            blank = map_leaves(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), self.calls)
            outcomes, values = zip(*[self.make(call) for call in blank])
            return list(outcomes), {number: values[number] for number in own}

        def make_own() -> dict[int, tuple[_Outcome, list[Tensor]]]:
            with _without_draws(self.device):
                return {number: self.make(own.pop(number)) for number in list(own)}

        made, reports = attempt(
            make_own,
            lambda message: mesh.everyone.exchange(message, "of map_whole's results"),
            mesh.grid.ranks,
            report=lambda made: json.dumps([outcome for outcome, _ in made.values()]).encode() if made else b"",
        )
        told = {rank: iter(json.loads(bytes(report))) for rank, report in zip(mesh.grid.ranks, reports) if report}
        return [_Outcome(*next(told[rank])) for rank in self.ranks], {number: made[number][1] for number in made}

    def _arguments(self) -> dict[int, Args]:
        """Those of this rank's calls, with a whole copy in place of each tensor."""
        rank, sent, shards = self.mesh.rank, [], []
        for call, owner in zip(self.calls, self.ranks):
            for x in leaves(call, DTensor):
                shards.append(reading.local_of(reading.relayout(x, x._layout.without_pending())).detach())
                sent.append(Owned(self._layout_like([x], x.shape), x.dtype, owner))

        def copy(x: Tensor) -> Tensor:
            return next(arrived).to(x.device) if isinstance(x, DTensor) else x.detach().clone()

        with torch.inference_mode(False):  # for the version counters by which a write is noticed
            wholes = owners.collect(sent, shards, rank, self.device)
            arrived = (wholes[position] for position in sorted(wholes))
            return {i: map_leaves(copy, call) for i, call in enumerate(self.calls) if self.ranks[i] == rank}

    def _layout_like(self, tensors: list[Tensor], shape: tuple[int, ...]) -> Layout:
        like = next((x for x in tensors if isinstance(x, DTensor) and x.shape == shape), None)
        layout = None if like is None else layout_on(like._spec, self.mesh)
        return layout.without_pending() if layout else Layout.replicated(self.mesh.grid, shape)

    def _wrapped(self, call: Args, index: int, tensor: Owned, shard: Tensor) -> DTensor:
        given = leaves(call, DTensor)
        batch_axes = max(x._spec.batch_axes for x in given)
        result = wrap(shard, make_spec(self.mesh, tensor.layout, None, tensor.dtype, self.device, batch_axes))
        return history.give(result, history.mix(history.of_all(given, self.mesh.grid)[0], index))


def _call(function: Callable[..., Any], may_hide_writes: bool, call: Args) -> tuple[_Outcome, list[Tensor]]:
    given = leaves(call)
    versions = list(map(aliasing.version_of, given))
    watched = [may_hide_writes and x.layout is torch.strided and not x.is_meta for x in given]
    before, contents = (
        [bytes_of(x) if is_watched else None for x, is_watched in zip(given, watched)],
        map_leaves(id, call),
    )
    result = function(*call)
    if map_leaves(id, call) != contents:
        raise ShardwiseRuntimeError(
            "The function of map_whole changed a list or dict among its arguments. It gets copies of those, so the "
            "change would be lost. Write to a tensor in place, as with copy_, or return the new value."
        )
    is_tuple = isinstance(result, tuple | list)
    values = list(result) if is_tuple else [] if result is None else [result]
    if not all(isinstance(x, Tensor) and not isinstance(x, DTensor) and x.layout is torch.strided for x in values):
        raise checks.wrong_type("The result of map_whole's function", "plain dense tensors, or None", result)
    written = [
        index
        for index, (x, version, bits) in enumerate(zip(given, versions, before))
        if aliasing.version_of(x) != version or (bits is not None and not torch.equal(bits, bytes_of(x)))
    ]
    values = [x.detach() for x in (*values, *(given[index] for index in written))]
    return _Outcome(is_tuple, [(x.shape, str(x.dtype).removeprefix("torch.")) for x in values], written), values


@contextlib.contextmanager
def _without_draws(device: torch.device) -> Iterator[None]:
    get_state, set_state = state_of_generator(device, None)
    before = get_state()
    yield
    if not torch.equal(before, get_state()):
        set_state(before)
        raise ShardwiseRuntimeError(
            "The function of map_whole drew random numbers on one rank alone, which would put the ranks' generators "
            "out of step. Draw them beforehand and pass them as an argument, or use a torch.Generator of its own."
        )
