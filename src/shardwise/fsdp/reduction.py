"""From the gradients of gathered parameters to those of their shards."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import torch_private
from shardwise.comm.collectives import background
from shardwise.fsdp import buckets, deferred
from shardwise.fsdp.buckets import Gradients, Member
from shardwise.tensor.inner import has_gradient_hooks, held_by, note_deferred_gradient, spec_of

# By id of the parameter. None is an entry too, so that all ranks agree on whether a flush is due.
Accumulated = dict[int, Tensor | None]
_AVERAGED = (torch.float32, torch.bfloat16)  # float16 is divided in two steps: see `_early_divisor`
# Takes a job and the parameters that it is for, and returns the function that waits for it.
Start = Callable[[Callable[[], Any], Sequence[Member]], Callable[[], Any]]


def at_once(job: Callable[[], Any], members: Sequence[Member] = ()) -> Callable[[], Any]:
    result = job()
    return lambda: result


class Reduction:
    """A unit's reduce-scatter, then its all-reduce. While a stage is off, gradients accumulate in front of it."""

    def __init__(self, tag: int) -> None:
        self.tag = tag
        self.scatters = self.all_reduces = True
        self.awaits_reading = False  # ZeRO stage 1: stages that are on still wait until `.grad` is read
        self.divisor: float | None = None  # by default, the number of batches
        self.only_sums = False  # asks the backend for no mean
        self.start: Start = at_once  # its unit sets this
        self._deferred: dict[int, Member] = {}  # those that have accumulated, once the jobs that were made have run
        self._reached: set[int] = set()  # those of them that have had a gradient
        self._unheard: set[int] = set()  # and those that have waited for a reader, when they had no hook
        self._accumulated: tuple[Accumulated, Accumulated] = ({}, {})
        self._divisors: dict[int, float] = {}  # what each accumulated gradient has yet to be divided by

    @property
    def is_on(self) -> bool:
        return self.scatters and self.all_reduces and not self._waits(self._deferred.values())

    def _waits(self, members: Iterable[Member]) -> bool:
        """A hook counts as a reader."""
        return self.awaits_reading and not any(has_gradient_hooks(member.parameter) for member in members)

    def like(self, tag: int) -> Reduction:
        """The same settings, with nothing accumulated."""
        twin = Reduction(tag)
        twin.scatters, twin.all_reduces, twin.divisor = self.scatters, self.all_reduces, self.divisor
        twin.only_sums, twin.awaits_reading = self.only_sums, self.awaits_reading
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the settings: models that were pickled earlier have other names for the rest, which is empty."""
        Reduction.__init__(self, state["tag"])
        self.scatters, self.all_reduces, self.divisor = state["scatters"], state["all_reduces"], state["divisor"]
        self.only_sums, self.awaits_reading = state.get("only_sums", False), state.get("awaits_reading", False)

    def has_deferred(self, parameter: Tensor) -> bool:
        return id(parameter) in self._deferred

    def has_gradient(self, parameter: Tensor) -> bool:
        return self.has_deferred(parameter) and id(parameter) in self._reached

    def forget(self, parameter: Tensor | None = None) -> None:
        """Drops what has accumulated for one parameter, or for all."""
        for key in list(self._deferred) if parameter is None else [id(parameter)]:
            for table in (self._deferred, *self._accumulated):
                table.pop(key, None)
            self._unheard.discard(key)

    def flush(self) -> None:
        """Reduces all that has accumulated, whatever the settings, and adds it to the shards' gradients."""
        early, self._unheard = self._older_than_hooks(), set()
        if members := list(self._deferred.values()):
            with torch.inference_mode(False), torch.no_grad():
                job = self.job(members, [None] * len(members), [True] * len(members), flushes=True)
                for member, gradient in zip(members, self.start(job, members)()):
                    _add_to_grad(held_by(member.parameter), gradient, runs_hooks=id(member.parameter) not in early)
                    note_deferred_gradient(member.parameter)  # autograd would take this for local work

    def _older_than_hooks(self) -> set[int]:
        """The parameters whose accumulated gradients were in `.grad`, on one device, before they got a hook."""
        return {key for key in self._unheard if has_gradient_hooks(self._deferred[key].parameter)}

    def job(
        self, members: Sequence[Member], gradients: Gradients, kept: Sequence[bool], flushes: bool = False
    ) -> Callable[[], Gradients]:
        """The reduction under the present settings, which may run in the background.

        `kept` says which gradients this backward pass adds to `.grad`. Only those accumulate, or flush.
        Any other is wanted for this pass alone, as by `autograd.grad`, and is reduced at once.
        """
        waits = self._waits(members)
        if not waits and self._older_than_hooks():
            self.flush()
        stages_on = flushes or (self.scatters and not waits), flushes or (self.all_reduces and not waits)
        if not all(stages_on) and not all(deferred.is_possible(member.parameter) for member in members):
            stages_on = True, True
        if not all(stages_on):
            for member, gradient in compress(zip(members, gradients), kept):
                if gradient is not None:
                    self._reached.add(id(member.parameter))
                elif not self.has_deferred(member.parameter):
                    self._reached.discard(id(member.parameter))
                self._deferred[id(member.parameter)] = member
                deferred.note(member.parameter, self)
                if not member.sharding.own_batches:  # nothing is sent now, so the gradient's history tells of this pass
                    note_deferred_gradient(member.parameter)
                if waits:
                    self._unheard.add(id(member.parameter))
        elif self._deferred:
            for member in compress(members, kept):
                self._deferred.pop(id(member.parameter), None)
                self._unheard.discard(id(member.parameter))

        def run_for(
            chosen: Sequence[bool], accumulated: Sequence[Accumulated], stages_on: Sequence[bool]
        ) -> Iterator[Any]:
            if any(chosen):
                yield from self._run(
                    [*compress(members, chosen)], [*compress(gradients, chosen)], accumulated, stages_on
                )

        def run() -> Gradients:
            for member in compress(members, kept) if any(self._accumulated) or not all(stages_on) else ():
                self._rescale(member)
            if all(kept):
                return self._run(members, gradients, self._accumulated, stages_on)
            ours = run_for(kept, self._accumulated, stages_on)
            others = run_for([not is_kept for is_kept in kept], ({}, {}), (True, True))
            return [next(ours if is_kept else others) for is_kept in kept]

        return run

    def _run(
        self,
        members: Sequence[Member],
        gradients: Gradients,
        accumulated: Sequence[Accumulated],
        stages_on: Sequence[bool],
    ) -> Gradients:
        def stage(index: int, sum_up: Callable[..., Gradients], gradients: Gradients) -> Gradients:
            totals, is_on = accumulated[index], stages_on[index]
            if totals or not is_on:
                gradients = [_accumulate(totals, member, g) for member, g in zip(members, gradients)]
            if not is_on:
                return [None] * len(members)
            if totals:
                background.hold([totals.pop(id(member.parameter)) for member in members])
            return sum_up(members, gradients, self.tag)

        gradients = [None if g is None else self._prepared(member, g) for member, g in zip(members, gradients)]
        has_replicas = any(member.sharding.replica_group.size > 1 for member in members)
        mean = not (has_replicas or accumulated[1]) and all(stages_on) and self._is_mean_of_scatter(members)
        gradients = stage(0, functools.partial(buckets.scatter_sum, mean=mean), gradients)
        if not stages_on[0]:
            return gradients
        with _replica_lane(has_replicas, gradients):
            if has_replicas or accumulated[1] or not stages_on[1]:
                gradients = stage(1, buckets.replica_sum, gradients)
            return self._finished(members, gradients, mean)

    def _is_mean_of_scatter(self, members: Sequence[Member]) -> bool:
        """Whether the reduce-scatter can do the whole division, which saves a kernel."""
        sharding = members[0].sharding
        group, device = sharding.scatter_group, sharding.mesh.device
        has_mean = group.size > 1 and group.is_accelerated and device.type != "mtia"  # whose backend only sums
        if self.only_sums or self.divisor or not has_mean:
            return False
        return all(
            (each.sharding.scatter_group, each.sharding.batches) == (group, group.size)
            and each.reduce_dtype in _AVERAGED
            for each in members
        )

    def _rescale(self, member: Member) -> None:
        """Microbatches inside `whole_batches` are summed and those outside it averaged, and one step may mix them."""
        key, divisor = id(member.parameter), member.sharding.batches / _early_divisor(member)
        before, self._divisors[key] = self._divisors.get(key, divisor), divisor
        for index, totals in enumerate(self._accumulated) if before != divisor else ():
            if (total := totals.get(key)) is not None:
                with _replica_lane(index == 1 and member.sharding.replica_group.size > 1, None):
                    total.mul_(divisor / before)

    def _prepared(self, member: Member, gradient: Tensor) -> Tensor:
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        early = _early_divisor(member)
        return gradient if early == 1 else gradient.to(member.reduce_dtype) / early

    def _finished(self, members: Sequence[Member], totals: Gradients, is_divided: bool) -> Gradients:
        """Sums that are views of one buffer are finished as one."""
        finished = list(totals)
        buffers: dict[int, list[tuple[int, Tensor, _Finish]]] = {}
        for index, (member, total) in enumerate(zip(members, totals)):
            if total is not None and not (is_divided and _is_at_rest(member, total)):
                base, finish = torch_private.base_of(total), self._finish(member, is_divided)
                if base is total or not finish.owns_total:
                    finished[index] = finish(total)
                else:
                    buffers.setdefault(id(base), []).append((index, total, finish))
        for entries in buffers.values():
            indices, views, finishes = zip(*entries)
            for index, result in zip(indices, _finished_together(views, finishes)):
                finished[index] = result
        return finished

    def _finish(self, member: Member, is_divided: bool) -> _Finish:
        shard, sharding = held_by(member.parameter), member.sharding
        in_whole_batches = sharding.own_axes and not sharding.own_batches  # there the user's divisor does not apply
        divisor = (1 if is_divided or in_whole_batches else self.divisor or sharding.batches) / _early_divisor(member)
        owns_total = sharding.scatter_group.size > 1 or sharding.replica_group.size > 1
        return _Finish(shard.dtype, divisor, shard.device, owns_total, member.pins)


class _Finish(NamedTuple):
    """From a sum to a shard's gradient."""

    dtype: torch.dtype
    divisor: float
    device: torch.device
    owns_total: bool  # else it is autograd's own gradient, which others may share
    pins: bool

    def __call__(self, total: Tensor) -> Tensor:
        total = total.to(self.dtype)
        if self.divisor != 1:
            total = total.div_(self.divisor) if self.owns_total else total / self.divisor
        if self.device.type == "cpu" and not total.is_cpu:
            return background.to_host(total, self.pins)
        return total.to(self.device)


def _is_at_rest(member: Member, total: Tensor) -> bool:
    """Whether it has the dtype and the device of the shard."""
    spec = spec_of(member.parameter)
    return total.dtype is spec.dtype and spec.device == member.sharding.mesh.device


def _finished_together(views: Sequence[Tensor], finishes: Sequence[_Finish]) -> Sequence[Tensor]:
    if len(set(finishes)) > 1:
        return [finish(view) for finish, view in zip(finishes, views)]
    base = torch_private.base_of(views[0])
    flat, start = finishes[0](base), base.storage_offset()
    return views if flat is base else [flat.as_strided(x.shape, x.stride(), x.storage_offset() - start) for x in views]


def _replica_lane(has_replicas: bool, inputs: object) -> contextlib.AbstractContextManager[None]:
    """Replicas are often on other hosts. The next unit's reduce-scatter need not wait for that slower sum."""
    return background.branch("replicas", inputs) if has_replicas else contextlib.nullcontext()


def _early_divisor(member: Member) -> int:
    """A float16 sum overflows easily, and its terms underflow. So about half of the averaging comes before it."""
    return 1 << (member.sharding.batches.bit_length() // 2) if member.reduce_dtype is torch.float16 else 1


def _add_to_grad(shard: Tensor, gradient: Tensor | None, runs_hooks: bool) -> None:
    if gradient is not None and runs_hooks and shard.requires_grad:  # it may have been frozen since
        shard.backward(gradient)
    elif gradient is not None:
        shard.grad = gradient if shard.grad is None else shard.grad.add_(gradient)


def _accumulate(totals: Accumulated, member: Member, gradient: Tensor | None) -> Tensor | None:
    total = totals.get(id(member.parameter))
    if gradient is not None:
        # The first one is copied, since autograd may share a gradient among several tensors.
        total = gradient.to(member.reduce_dtype, copy=True) if total is None else total.add_(gradient)
    totals[id(member.parameter)] = total
    return total
