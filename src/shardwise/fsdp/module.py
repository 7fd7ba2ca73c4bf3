"""The methods that a sharded module gains."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shardwise.base import checks, torch_private, transforms
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.base.patching import class_to_swap_in
from shardwise.fsdp import casting, transformed, unit_call
from shardwise.fsdp.unit import Unit
from shardwise.fsdp.unsharded import end_before_forward, end_unshard, unshard, unsharded_call


class UnshardHandle:
    """A gather that is under way."""

    def __init__(self, unit: Unit | None = None) -> None:
        if not isinstance(unit, Unit):
            raise ShardwiseTypeError("An UnshardHandle is not made directly. Call a module's unshard(async_op=True).")
        self._unit: Unit | None = unit

    def wait(self) -> None:
        """Gives the module its gathered parameters."""
        unit, self._unit = self._unit, None
        if unit is not None:
            unshard(unit)


class FSDPModule:
    """What `fully_shard` adds to a module's class. All ranks must call these methods alike."""

    _unit: Unit
    _unsharded_class: type
    _name_prefix: str  # of the class's name

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A slice of a `Sequential` is made by calling its class, and is not sharded itself."""
        if not hasattr(self, "_unsharded_class"):
            raise ShardwiseTypeError(f"{type(self).__name__} is not made directly. Call fully_shard on a module.")
        self.__class__ = self._unsharded_class
        type(self).__init__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        unit, call = self._unit, unsharded_call(self._unit)
        if call and (call.shows_casts() or any(slot.sharding.used_as for slot in unit.slots)):
            raise ShardwiseRuntimeError(
                f"A {type(unit.modules[0]).__name__} is unsharded, and shows parameters of another dtype or layout "
                "than its own. Call reshard(), or leave summon_full_params, before copying it."
            )
        return _blank, (self._unsharded_class, self._name_prefix), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if "_unit" in vars(self):
            self._unit.complete_old_pickle()

    def _get_name(self) -> str:
        """Transformers decides by this what kind of model it has."""
        return self._unsharded_class.__name__

    @torch_private.breaks_the_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self, super().__call__, *args, **kwargs)  # type: ignore[misc]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if (call := unsharded_call(self._unit)) and call.shows_old_values():
            raise ShardwiseRuntimeError(
                f"This {type(self).__name__} is unsharded, and its local shards have been written to since. Its state "
                "dict would hold the old weights. Call reshard() first."
            )
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Drops gradients that accumulated without sync first, since reading `.grad` would reduce them."""
        if args[0] if args else kwargs.get("set_to_none", True):
            parts = set(self.modules())  # type: ignore[attr-defined]
            for unit in self._units(recurse=True):
                for slot in unit.slots:  # those of a list's other modules keep theirs
                    parameter = slot.parameter
                    if slot.owner in parts and parameter is not None and unit.reduction.has_deferred(parameter):
                        parameter.grad = None
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gathers this module's own parameters, and shows them until `reshard` or the end of the next forward.

        Until then the parameters are whole copies, which stand for the shards:

        - A write to a copy, on any rank, reaches the shard at `reshard`, or at the next forward of a unit that has the
          parameter.
        - A copy's `.grad` is the sharded parameter's own, a DTensor. Gradient hooks, new optimizers, clipping and
          freezing also act on the sharded parameter.
        - After an optimizer's step, or another write to a shard, the module has that shard again. If the copy was
          written to as well, or the module was cast, `reshard` raises.
        - Under mixed precision the copies have the dtype of the computation. `state_dict()` then holds the sharded
          parameters, and raises if a copy has been written to.
        - Units that share a weight share its copy, until the last is resharded.
        - A copy that you keep after `reshard` is a snapshot, which no module uses.
        """
        checks.expect_flags(async_op=async_op)
        handle = UnshardHandle(self._unit)
        if not async_op:
            return handle.wait()  # type: ignore[func-returns-value]
        self._unit.expire()
        self._unit.request(self._unit.members(with_tables=True)[0])
        return handle

    def reshard(self) -> None:
        """Frees this module's own gathered parameters. What was written to them reaches the shards."""
        end_unshard(self._unit)
        self._unit.release()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """While False, backward accumulates whole gradients on each rank. The next one with True reduces them all."""
        checks.expect_flags(requires_gradient_sync=requires_gradient_sync)
        for unit in self._units(recurse):
            unit.reduction.scatters = unit.reduction.all_reduces = requires_gradient_sync
            unit.reduction.awaits_reading = False

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """While False, backward on a 2-D mesh reduce-scatters, and puts off the sum over the replicas."""
        checks.expect_flags(requires_all_reduce=requires_all_reduce)
        for unit in self._units(recurse):
            unit.reduction.all_reduces = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Changes the option of that name."""
        if not isinstance(reshard_after_forward, bool):
            raise ShardwiseValueError(f"set_reshard_after_forward takes True or False, not {reshard_after_forward!r}.")
        for unit in self._units(recurse):
            unit.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """While False, gathered parameters are kept for the next forward, which uses them if no shard has changed."""
        checks.expect_flags(reshard_after_backward=reshard_after_backward)
        for unit in self._units(recurse):
            unit.reshard_after_backward = reshard_after_backward

    def set_modules_to_forward_prefetch(self, modules: list[FSDPModule]) -> None:
        """Gathers `modules` while this one's forward runs, instead of the one that came next last time."""
        self._unit.forward_prefetch = _units_of(modules)

    def set_modules_to_backward_prefetch(self, modules: list[FSDPModule]) -> None:
        """Gathers `modules` while this one's backward runs, instead of the one that came before it in forward."""
        self._unit.backward_prefetch = _units_of(modules)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides the sum of this module's own gradients by `factor`, instead of by the number of ranks."""
        if not (isinstance(factor, numbers.Real) or (isinstance(factor, torch.Tensor) and factor.numel() == 1)):
            raise checks.wrong_type("The gradient divide factor", "a number", factor)
        if not factor > 0:
            raise ShardwiseValueError(f"The gradient divide factor must be positive, and is {factor}.")
        self._unit.reduction.divisor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """While True, an accelerator's backend only sums this module's own gradients, and a kernel divides them."""
        checks.expect_flags(enable=enable)
        self._unit.reduction.only_sums = enable

    def reset_iter_state(self) -> None:
        """Abandons a step: frees what is gathered, and drops gradients that accumulated without sync."""
        for unit in self._units(recurse=True):
            end_unshard(unit)
            unit.release()
            unit.reduction.forget()

    # PyTorch needs to be told these. Here they always hold, so that they are accepted and change nothing.

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Every backward finishes its own reductions."""

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        """Ranks may always use different parameters of a module."""

    def set_post_optim_event(self, event: Any) -> None:
        """A gather always waits for the stream that the optimizer ran on."""

    def _units(self, recurse: bool) -> list[Unit]:
        checks.expect_flags(recurse=recurse)
        modules = self.modules() if recurse else [self]  # type: ignore[attr-defined]
        return [module._unit for module in modules if isinstance(module, FSDPModule)]


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes a method gather the module's parameters once, as its forward does. Does nothing if it is not sharded.

    Without this the method still works, but each operator gathers the parameters that it needs.
    """
    checks.expect("module", module, nn.Module, "an nn.Module")
    checks.expect("method_name", method_name, str, 'a name, such as "generate"')
    if not isinstance(module, FSDPModule):
        return
    method = getattr(module, method_name, None)
    if not callable(method):
        raise ShardwiseValueError(f"{type(module).__name__} has no method named {method_name!r}.")
    setattr(module, method_name, functools.update_wrapper(functools.partial(_run, module, method), method))


def run_part(owner: Any, part: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method of `owner`, or of a part of it, with the parameters of `owner` gathered, if they are not yet."""
    unit = owner._unit
    if unit.users or not unit.slots:
        return method(*args, **kwargs)
    output = _run(owner, method, *args, **kwargs)
    if part is owner or unit.precision.output_dtype or not unit.precision.param_dtype:
        return output
    # The caller goes on with the parameters as they rest, as in `head(backbone(x))`.
    resting = next((p.dtype for p in owner.parameters() if p.is_floating_point()), None)
    return casting.cast(output, resting) if resting else output


def enlist(module: Any, unit: Unit) -> None:
    module.__class__ = _sharded_class(module.__class__, "FSDP" if unit.scheme.own_axes else "")
    module._unit = unit
    if unit.scheme.own_batches:
        # Transformers' `generate` looks for the first, to keep finished ranks in step. Dynamo then wants the second.
        vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


@torch_private.breaks_the_graph
def _run(module: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    transforms.call_outside(end_before_forward, module._unit)
    if transformed.is_needed(module._unit):
        return transformed.run(module._unit, method, args, kwargs)
    return unit_call.run(module._unit, module, method, args, kwargs)


@functools.cache
def _sharded_class(original: type, prefix: str) -> type:
    # Transformers looks classes up by their printed name, which is made of the module and the qualified name.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "_unsharded_class": original}
    return class_to_swap_in(prefix + original.__name__, (FSDPModule, original), names | {"_name_prefix": prefix})


def _blank(original: type, prefix: str = "FSDP") -> Any:
    """Pickles name this function."""
    return object.__new__(_sharded_class(original, prefix))


def _units_of(modules: Iterable[FSDPModule]) -> list[Unit]:
    modules = checks.expect_each("modules", modules, object, "a list of sharded modules")
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ShardwiseTypeError(f"Cannot prefetch a {type(module).__name__}: call fully_shard on it first.")
    return [module._unit for module in modules]
