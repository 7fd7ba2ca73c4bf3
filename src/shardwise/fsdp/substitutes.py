"""What a module sees in place of a sharded parameter, and carrying its writes back to the shard."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import formats, torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.modes import FIRST_CALLS
from shardwise.comm.redistribute.moves import between
from shardwise.fsdp import buckets
from shardwise.fsdp.buckets import Member
from shardwise.fsdp.policies import MixedPrecisionPolicy
from shardwise.fsdp.sharding import Sharding
from shardwise.parallel.ties import written_back
from shardwise.tensor.core import own_batches
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import (
    attributes_of,
    conform,
    follow_graph,
    held_by,
    history,
    local_of,
    moved,
    original_of,
    set_original,
    state_of,
    version_of,
    wrap,
    writing,
)

_data: Any = Tensor.data
_grad: Any = Tensor.grad
_OUR_NAMES = frozenset({*DTensor.__annotations__, "_aliases", "_behind", "_format"})  # on a substitute


class _RemembersData(Tensor):
    """Writes through `.data` escape the version counter."""

    _aliases: tuple[Tensor, ...] = ()

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():  # it would take `_data` for this property again
            return self.detach()  # whose writes the version counter sees
        alias = _data.__get__(self)
        self._aliases += (alias,)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        _data.__set__(self, value)


class _Behind:
    """The parameter that a substitute stands for, with the attributes that it had then. The gradient is that one's."""

    def __init__(self, member: Member) -> None:
        self.parameter, self.attributes = member.parameter, attributes_of(member.parameter)
        self.is_in_forward, self._dtype = True, member.dtype
        self._spare: Tensor | None = None  # the copy's memory with its graph while it is frozen, and the reverse

    @property
    def is_lasting(self) -> bool:
        """Whether `autograd.grad` counts the parameter's other uses too. A forward needs the result in its dtype."""
        is_cast = self._dtype != self.parameter.dtype
        return held_by(self.parameter).requires_grad and not (is_cast and self.is_in_forward)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the substitute stands for nothing

    def meant_by(self, copy: Tensor) -> Tensor:
        return self.parameter

    def before_requires_grad(self, copy: Tensor, value: bool) -> None:
        """A trained copy is no leaf, so to freeze it trades places with an alias. For a leaf, see `keep_unfrozen`."""
        local = held_by(copy)
        if value != local.requires_grad and not (local.is_leaf and self._spare is None):
            self.parameter.requires_grad_(value)
            self._spare = local.detach() if self._spare is None else self._spare
            torch_private.swap_tensor_impl(local, self._spare)
            if isinstance(copy, DTensor):
                follow_graph(copy, local)  # the moves that it remembers have the other graph


@formats.ordinary
class GatheredParameter(_RemembersData, nn.Parameter):
    """A plain tensor, except that it remembers its `.data`, and has its parameter's gradient and hooks."""

    _behind: _Behind | None = None

    def _meant(self) -> DTensor | None:
        return None if self._behind is None or torch_private.current_compilation() else self._behind.parameter

    @property
    def grad(self) -> Tensor | None:
        parameter = self._meant()
        return _grad.__get__(self) if parameter is None else parameter.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if (parameter := self._meant()) is None:
            _grad.__set__(self, value)
        else:
            parameter.grad = value

    def register_hook(self, hook: Any) -> Any:
        parameter = self._meant()
        return Tensor.register_hook(self, hook) if parameter is None else parameter.register_hook(hook)

    def requires_grad_(self, requires_grad: bool = True) -> GatheredParameter:
        if self._behind is not None and not torch_private.current_compilation():
            self._behind.before_requires_grad(self, requires_grad)
        Tensor.requires_grad_(self, requires_grad)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":  # not a property, which Dynamo would have to trace at each read
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)


@functools.cache
def gathered_class(cls: type) -> type:
    """`GatheredParameter`, for a parameter of a subclass."""
    return type(cls.__name__, (cls, _RemembersData), {"__module__": cls.__module__})


def make(member: Member, gathered: Tensor) -> Tensor:
    behind = _Behind(member)
    if member.sharding.used_as is None:
        gathered.__class__ = GatheredParameter
        gathered.__dict__["_behind"] = behind
    else:
        gathered = wrap(gathered, make_spec(*member.sharding.used_as, None, gathered.dtype, gathered.device))
        history.give(gathered, history.of(member.parameter))
        set_original(gathered, behind)
    gathered.__dict__.update(behind.attributes)
    return gathered


def keep_attributes(substitute: Any) -> None:
    """Gives the parameter the attributes that forward has set, but no view of the copy, which would go stale."""
    behind: Any = original_of(substitute) if isinstance(substitute, DTensor) else substitute.__dict__.get("_behind")
    if isinstance(behind, _Behind):
        behind.is_in_forward = False
        for name, value in substitute.__dict__.items():
            is_new = name not in _OUR_NAMES and (name not in behind.attributes or behind.attributes[name] is not value)
            if is_new and not (
                isinstance(value, Tensor) and torch_private.is_alias_of(held_by(value), held_by(substitute))
            ):
                vars(behind.parameter)[name] = value


def keep_unfrozen(member: Member, substitute: Tensor) -> None:
    """For a parameter that was frozen when it was gathered, so that no graph leads from its copy to its shard."""
    if (local := held_by(substitute)).requires_grad and local.is_leaf:
        member.parameter.requires_grad_()
        local.register_post_accumulate_grad_hook(_refuse_gradient)


def _refuse_gradient(local: Tensor) -> None:
    raise ShardwiseRuntimeError(
        "A sharded module's forward unfroze one of its own parameters, so the gradient of that call cannot reach the "
        "shards. Call requires_grad_() before you call the module."
    )


def by_move(parameter: DTensor, sharding: Sharding, precision: MixedPrecisionPolicy, divisor: float | None) -> Tensor:
    """For one parameter, apart from its unit. The backward of this move is the unit's reduction."""
    mesh, dtype = sharding.mesh, precision.param_dtype if parameter.is_floating_point() else None
    local = conform(parameter, make_spec(mesh, sharding.layout, None, parameter.dtype, parameter.device))
    if sharding.own_batches:
        local = own_batches.averaging(local, divisor or sharding.batches)
    move = between(sharding.layout, sharding.gathered, mesh.rank, local.device, mesh.device)
    local = moved(parameter, move, local, dtype, precision.reduce_dtype or dtype) if move else local.to(dtype)
    if sharding.used_as is None:
        return local
    return history.copied(wrap(local, make_spec(*sharding.used_as, None, local.dtype, local.device)), parameter)


def part_of(member: Member, whole: Tensor) -> Tensor:
    """What a gather for `member` would give this rank of a whole tensor. Under tensor parallelism that is a part."""
    sharding = member.sharding
    return conform(whole, make_spec(sharding.mesh, sharding.gathered, None, whole.dtype, whole.device))


def stamp(substitute: Tensor) -> tuple[object, ...]:
    """`state_of`, which also changes with a write through the `.data` of a `GatheredParameter`."""
    aliases = getattr(substitute, "_aliases", None)
    return state_of(substitute), sum(map(version_of, aliases)) if aliases else 0


@torch.no_grad()
def write_back(members: Sequence[Member], edited: Sequence[Tensor], tag: int) -> list[Tensor]:
    """Gives each element of the shards the mean of the values that ranks changed it to. Returns the old wholes.

    Ranks need not change the same elements: `Embedding(max_norm=...)` rescales the rows of each rank's own batch.
    """
    before = buckets.gather(members, [local_of(member.parameter) for member in members], tag)
    after = [local_of(tensor).to(old.device) for tensor, old in zip(edited, before)]
    changed = [new != old for new, old in zip(after, before)]
    # In double precision the mean of equal values is exact.
    exact = [member._replace(reduce_dtype=torch.promote_types(member.dtype, torch.float64)) for member in members]
    values = [new.where(mask, 0).to(member.reduce_dtype) for member, new, mask in zip(exact, after, changed)]
    terms: buckets.Gradients = [*values, *(value.abs().square() for value in values), *changed]
    totals: list[Any] = buckets.replica_sum(exact * 3, buckets.scatter_sum(exact * 3, terms, tag), tag)
    for member, total, squares, count in zip(members, totals, totals[len(members) :], totals[2 * len(members) :]):
        _warn_of_mean(member, total, squares, count)
        with writing(member.parameter) as shard:
            # Through `.data`: a new version would make backward refuse the weights that this very forward saved.
            shard.data.copy_((total / count).to(shard).where((count != 0).to(shard.device), shard))
    return before


def _warn_of_mean(member: Member, total: Tensor, squares: Tensor, count: Tensor) -> None:
    """If the values that make an element of `total` differ by more than rounding."""
    writes = written_back[member.parameter] = written_back.get(member.parameter, 0) + 1
    if total.is_meta or (writes > FIRST_CALLS and not total.is_cpu):
        return
    rounding = max(torch.finfo(member.dtype).eps if member.dtype.is_floating_point else 0, 1e-6)
    if (squares.abs() * count.abs() > total.abs().square() * (1 + rounding**2)).any():
        warnings.warn(
            f"Ranks wrote different values to one element of a parameter of shape {tuple(member.parameter.shape)}, "
            "as from their own batches. Like a gradient, it gets their mean. For a maximum or any other statistic of "
            "the whole batch, reduce the value over the ranks before you write it.",
            stacklevel=1,
        )


@torch.no_grad()
def catch_up(member: Member, substitute: Tensor, before: Tensor, tag: int) -> None:
    """Shows what was written through another substitute of a tied parameter, where this one is unchanged."""
    (now,), shown = buckets.gather([member], [local_of(member.parameter)], tag), local_of(substitute).detach()
    shown.copy_(now.to(shown).where(shown == before.to(shown), shown))
