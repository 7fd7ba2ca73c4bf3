"""The whole copy of one parameter that modules show while they are unsharded, and how it stands for that parameter."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import formats, memory, swapping, torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.fsdp import substitutes
from shardwise.fsdp.buckets import Member
from shardwise.fsdp.slots import Slot
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import on_next_write, set_grad_keeper, state_of

_shown: dict[int, Shown] = {}  # by id of the parameter
_gradients = WeakIdKeyDictionary()  # by substitute, for as long as anybody holds that
_grad: Any = Tensor.grad
_requires_grad: Any = Tensor.requires_grad
_REGISTERS = ("register_hook", "register_post_accumulate_grad_hook")


def shown_for(parameter: Tensor | None) -> Shown | None:
    return _shown.get(id(parameter))


def _stamp_with_values(copy: Tensor) -> object:
    """On the host the values count too, since no counter sees a write through `.numpy()`."""
    is_on_host = copy.is_cpu and not isinstance(copy, DTensor)
    return substitutes.stamp(copy), memory.digest(copy) if is_on_host else None


class Shown:
    """Units that share the parameter share this too. It is hidden once the shard is written to, as by an optimizer."""

    def __init__(self, member: Member, substitute: Tensor, slots: Iterable[Slot]) -> None:
        self.member, self.substitute = member, substitute
        self.users: list[Any] = []  # the unsharded units that have the parameter
        self.gradient = _gradients[substitute] = _Gradient(member.parameter)
        if isinstance(substitute, DTensor):
            set_grad_keeper(substitute, self.gradient)
            vars(substitute).update({name: getattr(member.parameter, name) for name in _REGISTERS})
        else:
            substitute.__class__ = _ShownParameter
        self._stamp, self._shard_state = _stamp_with_values(substitute), state_of(member.parameter)
        self._swaps = [(slot.owner, slot.name, substitute) for slot in slots]
        swapping.swap_in(self._swaps)
        self.is_cast = member.dtype != member.parameter.dtype
        owners = {owner for owner, _, _ in self._swaps if self.is_cast}
        self._hooks: list[Any] = [owner.register_state_dict_post_hook(_as_stored) for owner in owners]
        for hook in self._hooks:
            hook.hooks_dict_ref().move_to_end(hook.id, last=False)  # another may rename the keys
        _shown[id(member.parameter)] = self
        me = weakref.ref(self)  # the shard may not be written to for a long time
        on_next_write(member.parameter, Shown, lambda: None if (alive := me()) is None else alive.hide())

    @property
    def is_hidden(self) -> bool:
        return shown_for(self.member.parameter) is not self

    def hide(self) -> None:
        """The modules show the shard again."""
        if not self.is_hidden:
            swapping.swap_out(self._swaps)
            for hook in self._hooks:
                hook.remove()
            del _shown[id(self.member.parameter)]

    def is_edited(self) -> bool:
        return _stamp_with_values(self.substitute) != self._stamp

    def is_outdated(self) -> bool:
        return state_of(self.member.parameter) != self._shard_state


def _as_stored(owner: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Gives a state dict the shards in place of rounded copies. It gathers nothing, since one rank may ask alone."""
    for name, copy in torch_private.parameters_of(owner).items():
        shown = shown_for(_parameter_behind(copy))
        if shown is not None and shown.is_cast and prefix + name in state:
            if shown.is_edited():
                raise ShardwiseRuntimeError(
                    f"{type(owner).__name__}.{name} is unsharded as {copy.dtype}, and has been written to. A state "
                    "dict would either miss that write or hold rounded weights. Call reshard() first."
                )
            stored = shown.member.parameter
            state[prefix + name] = stored if state[prefix + name].requires_grad else stored.detach()


class _Gradient:
    """A substitute's `.grad`: the parameter's own, or a whole copy of that."""

    def __init__(self, parameter: DTensor) -> None:
        self.parameter = parameter
        self.copy: Tensor | None = None
        self._spare: Tensor | None = None  # the substitute's memory with a graph if it has none now, and the reverse

    def show_whole(self, like: Tensor) -> None:
        if (gradient := self.parameter.grad) is not None:
            self.copy = gradient.detach().full_tensor().to(like.device, like.dtype, copy=True)
            self.copy.__class__ = substitutes.GatheredParameter  # for its `.data`
            self._stamp, self._source = substitutes.stamp(self.copy), (weakref.ref(gradient), state_of(gradient))

    def is_edited(self) -> bool:
        return self.copy is not None and substitutes.stamp(self.copy) != self._stamp

    def is_outdated(self) -> bool:
        gradient, (source, state) = self.parameter.grad, self._source
        return gradient is None or state_of(gradient) != state or gradient is not source()

    def get(self) -> Tensor | None:
        return self.parameter.grad if self.copy is None or self.is_outdated() else self.copy

    def set(self, value: Tensor | None) -> None:
        if value is None or value is not self.copy:  # `p.grad *= 2` assigns the copy again
            own = self.parameter
            own.grad, self.copy = None if value is None else value.to(own.device, own.dtype), None

    def before_requires_grad(self, local: Tensor, value: bool) -> None:
        """The parameter is meant. The substitute is no leaf, so it trades places with an alias that has that flag."""
        self.parameter.requires_grad_(value)
        if value != local.requires_grad:
            if self._spare is None:
                self._spare = local.detach().requires_grad_(value)
                if value:
                    self._spare.register_hook(_refuse_gradient)
            torch_private.swap_tensor_impl(local, self._spare)


def _refuse_gradient(gradient: Tensor) -> None:
    raise ShardwiseRuntimeError(
        f"A parameter of shape {tuple(gradient.shape)} was frozen when its module was unsharded, so a gradient of its "
        "whole copy cannot reach the shards. Call reshard() after requires_grad_(), and compute the loss again."
    )


def _on_parameter(name: str) -> Callable[..., Any]:
    def register(self: Tensor, hook: Any) -> Any:
        behind = _parameter_behind(self)
        return getattr(Tensor if behind is self else DTensor, name)(behind, hook)

    return register


@formats.ordinary
class _ShownParameter(substitutes.GatheredParameter):
    vars().update({name: _on_parameter(name) for name in _REGISTERS})

    @property
    def grad(self) -> Tensor | None:
        keeper = None if torch_private.current_compilation() else _gradients.get(self)  # a deep copy has none
        return _grad.__get__(self) if keeper is None else keeper.get()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        keeper = _gradients.get(self)
        return _grad.__set__(self, value) if keeper is None else keeper.set(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> _ShownParameter:
        if (keeper := _gradients.get(self)) is not None:
            keeper.before_requires_grad(self, requires_grad)
        Tensor.requires_grad_(self, requires_grad)
        return self

    requires_grad: Any = property(_requires_grad.__get__, requires_grad_)  # type: ignore[arg-type]


@torch_private.breaks_the_graph
def _parameter_behind(value: Any) -> Any:
    return _gradients[value].parameter if isinstance(value, Tensor) and value in _gradients else value


@torch_private.breaks_the_graph
def add_shards(original: Callable[..., Any], optimizer: Any, param_group: Any) -> Any:
    """Wraps `Optimizer.add_param_group`. Its `params` is a tensor, or yields tensors, or pairs of name and tensor."""
    if _gradients and isinstance(param_group, dict) and not isinstance(param_group.get("params", set()), set):
        given = param_group["params"]
        param_group["params"] = [
            (each[0], _parameter_behind(each[1])) if isinstance(each, tuple) else _parameter_behind(each)
            for each in ([given] if isinstance(given, Tensor) else given)
        ]
    return original(optimizer, param_group)


def once_each(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the halves of `clip_grad_norm_`. A module outside all units shows the shard of a weight tied to one."""
    if not isinstance(parameters, Tensor):
        parameters = list(parameters)
        is_ours = any(isinstance(each, (DTensor, substitutes.GatheredParameter)) for each in parameters)
        if is_ours and _shown:  # in this order, so that a compiled plain model does not depend on the others
            parameters = list({id(_parameter_behind(each)): each for each in parameters}.values())
    return original(parameters, *args, **kwargs)
