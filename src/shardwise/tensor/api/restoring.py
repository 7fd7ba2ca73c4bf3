"""Giving a parameter its class back for the module that uses it. See `base/formats.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import formats, swapping, torch_private, transforms
from shardwise.base.arguments import Args, Kwargs, map_leaves
from shardwise.base.formats import Format
from shardwise.base.patching import wrap_method
from shardwise.tensor.core import own_batches, reading
from shardwise.tensor.dispatch.wrappers import standing_for
from shardwise.tensor.dtensor import DTensor

Place = tuple[nn.Module, str]

_GRAPH = "requires_grad", "is_leaf", "grad_fn"  # Dynamo makes up a history for its twin of a wrapper, and checks it


def restored(value: Tensor, form: Format, attributes: dict[str, Any]) -> Tensor:
    """`value`, plain or a DTensor, in the class of `form`. It has the same memory, and passes its gradient on."""
    if form.names:
        wrapper = form.build([value.detach()], value.shape, value.stride())
        vars(wrapper).update(attributes)  # also those that its constructor has just given a default
        return stand_in(value, wrapper, attributes)
    if isinstance(value, DTensor):
        return stand_in(value, _around(form.cls).holding(value), attributes)
    return formats.with_attributes(value.as_subclass(form.cls), attributes | {"_format": None})


def stand_in(value: Tensor, wrapper: Tensor, attributes: dict[str, Any]) -> Tensor:
    """`wrapper`, which is new, with the gradient of `value`."""
    if value.requires_grad and torch.is_grad_enabled():
        local = reading.unwrap(value)
        for part in formats.parts(wrapper):
            # Below autograd, an operator on DTensors may still record a local graph. That one must be whole too.
            if isinstance(part, DTensor) and part.dtype is value.dtype and part.shape == value.shape:
                part._local = part._local if part is value else standing_for(local, local, part._local.detach())
        wrapper = standing_for(local, value, wrapper)
    wrapper._format = None  # type: ignore[attr-defined]
    return formats.with_attributes(wrapper, attributes)


class _AroundDTensor(Tensor):
    """Mixed into a subclass, which cannot be a DTensor too. So it wraps one, and operators get that."""

    _dtensor: DTensor

    @classmethod
    def holding(cls, value: DTensor) -> Tensor:
        made = torch_private.make_wrapper_subclass(
            cls, value.shape, value.stride(), dtype=value.dtype, device=value.device
        )
        torch_private.forbid_data_pointer(made)
        made._dtensor = value
        return made

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_dtensor"], None

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, DTensor], *_: Any) -> Tensor:
        return cls.holding(parts["_dtensor"])

    @property
    def data(self) -> Tensor:
        return self._dtensor.data

    @data.setter
    def data(self, value: Tensor) -> None:
        self._dtensor.data = value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        access = getattr(function, "__name__", None)
        if access in ("__get__", "__set__") and function.__self__.__name__ in _GRAPH and _is_traced(args[0]):
            with torch_private.DisableTorchFunctionSubclass():
                return function(*args)
        if access == "__get__":  # a property, which a DTensor may answer in Python
            return getattr(args[0]._dtensor, function.__self__.__name__)
        args, kwargs = map_leaves(lambda x: x._dtensor, (args, kwargs or {}), _AroundDTensor)
        if access and isinstance(vars(DTensor).get(access), property) and function is getattr(Tensor, access):
            return getattr(args[0], access)(*args[1:], **(kwargs or {}))  # a method that it answers from its spec
        return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_leaves(lambda x: x._dtensor, (args, kwargs or {}), _AroundDTensor)
        result = op(*args, **(kwargs or {}))
        return cls.holding(result) if op is torch.ops.aten.detach.default else result


def _is_traced(wrapper: _AroundDTensor) -> bool:
    return isinstance(wrapper._dtensor._local, torch_private.FakeTensor)


@functools.cache
def _around(cls: type[Tensor]) -> Any:
    """A `__torch_function__` of the class's own goes first."""
    is_disabled = cls.__torch_function__ is torch_private.disabled_torch_function
    ours = {"__torch_function__": vars(_AroundDTensor)["__torch_function__"]}
    return type(cls.__name__, (cls, _AroundDTensor), ours if is_disabled else {})


def restore_in_forward(root: nn.Module) -> None:
    """Each module in `root` that has parameters with a format, itself or below, sees them in their class."""
    below: dict[nn.Module, list[Place]] = {}
    named = dict(root.named_modules())
    for path, owner in named.items():
        for name, parameter in torch_private.parameters_of(owner).items():
            steps = path.split(".") if path else []
            for depth in range(len(steps) + 1) if formats.format_of(parameter) else ():
                below.setdefault(named[".".join(steps[:depth])], []).append((owner, name))
    for module, places in below.items():
        restore_for(module, places)


def restore_for(module: nn.Module, places: list[Place]) -> None:
    if "_restored" not in vars(module) and type(module).forward is not nn.Module.forward:
        wrap_method(module, "forward", _forward, module)
    known = vars(module).setdefault("_restored", [])
    known += [place for place in places if place not in known]


def _forward(forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and transforms.is_active():
        raise transforms.refusal(
            f"a sharded {type(module).__name__} whose parameters are of a tensor subclass",
            "Convert them to ordinary parameters, or use torch.autograd.grad.",
        )
    pending = [(owner, name) for owner, name in module._restored if _lacks_class(owner, name)]  # type: ignore[union-attr]
    swaps = _swaps(module, pending) if pending else []
    try:
        swapping.swap_in(swaps)
        return forward(*args, **kwargs)
    finally:
        swapping.swap_out(swaps)


def _lacks_class(owner: nn.Module, name: str) -> bool:
    shown = torch_private.parameters_of(owner).get(name)
    return type(shown) is DTensor or formats.format_of(shown) is not None


@torch_private.breaks_the_graph
def _swaps(module: nn.Module, places: list[Place]) -> list[swapping.Swap]:
    swaps = {}
    if any(owner is module for owner, _ in places):
        # Called outside its `fully_shard` unit. The class's code may go below autograd, where nothing would average.
        for name, parameter in torch_private.parameters_of(module).items():
            if own_batches.is_shared(parameter):
                swaps[module, name] = own_batches.gathered(parameter, None)
    for owner, name in places:
        own: Any = swapping.own_parameter(owner, name)
        shown, form = swaps.get((owner, name), torch_private.parameters_of(owner)[name]), formats.format_of(own)
        awaits_its_unit = shown is own and hasattr(own, "_sharding") and owner is not module
        if form is not None and not awaits_its_unit:
            swaps[owner, name] = restored(shown, form, own._attributes() if isinstance(own, DTensor) else vars(own))
    return [(*place, substitute) for place, substitute in swaps.items()]
