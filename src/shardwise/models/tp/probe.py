"""Running a copy of a model without its weights on a tiny input, to see how its data flows.

The copy has zeros for weights and lives on the CPU, so the probe takes the same time and memory whether the model is
on the meta device or fills several GPUs. The model, and the state that its code reaches, stay as they are.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.base import torch_private
from shardwise.base.arguments import Args, Kwargs, leaves, map_leaves
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.module_copies import copy_without_weights
from shardwise.models.rollback import rolled_back
from shardwise.models.tp import hollow, kernels
from shardwise.models.tp.channels import Channels, origin_of
from shardwise.models.tp.follower import Follower
from shardwise.models.tp.guesses import guesses
from shardwise.models.tp.uncompiled import uncompiled
from shardwise.parallel.weights import is_float8_linear

Example = Tensor | Sequence[Any] | Mapping[str, Any]


def follow(model: nn.Module, example: Example | None = None) -> Channels:
    """The flow through `model`. Each part that the input did not reach is tried with guessed inputs of its own."""
    channels = Channels()
    with rolled_back(model), torch.device("cpu"), torch.autocast("cpu", enabled=False), _quiet():
        twin = _with_zeros(model, channels)
        if example is not None:
            try:
                _run(twin, channels, *copy_of(as_call(example), _on_cpu))
            except Exception as error:
                if not channels.ended_by:  # which would be no fault of the example
                    raise ShardwiseValueError(
                        f"The model failed on example_inputs, in a copy with zeros for weights: {error!r}. "
                        "Pass a tensor, a tuple of positional arguments or a dict of keyword arguments for its forward."
                    ) from error
        names = {parameter: name for name, parameter in model.named_parameters()}
        for module, its_copy in zip(model.modules(), twin.modules()):
            matrices = {names[parameter] for parameter in module.parameters() if parameter.ndim > 1}
            if len(matrices) > 1 and not matrices <= channels.reached:
                _try_guesses(its_copy, channels)
    return channels


def rehearse(
    model: nn.Module, example: Example | None, watch: Callable[[nn.Module], Callable[[], None]] = lambda _: lambda: None
) -> tuple[Args, Kwargs] | None:
    """Runs the copy on the example or on guesses, and returns the first input on which it ends.

    `watch` adds hooks to the copy, and its result is called before each try.
    """
    with rolled_back(model), torch.device("cpu"), torch.autocast("cpu", enabled=False), _quiet():
        twin = _copy(model, {p: hollow.zeros(p.shape, _cpu_dtype(p)) for p in model.parameters()})
        restart = watch(twin)
        for args, kwargs in guesses(twin) if example is None else [copy_of(as_call(example), _on_cpu)]:
            restart()
            with contextlib.suppress(Exception), torch.inference_mode(), uncompiled(), _Hollow():
                twin(*args, **kwargs)
                return args, kwargs
    return None


class _Hollow(torch_private.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return hollow.run(op, args, kwargs or {})


def _try_guesses(module: nn.Module, channels: Channels) -> None:
    for args, kwargs in guesses(module):
        with contextlib.suppress(Exception):  # what the forward showed before it failed still counts
            return _run(module, channels, args, kwargs)


def _run(module: nn.Module, channels: Channels, args: Args, kwargs: Kwargs) -> None:
    follower, failed = Follower(channels), list[str]()
    try:
        with torch.inference_mode(), uncompiled(), kernels.followed(follower, failed), follower:
            module(*args, **kwargs)
    except Exception:
        if failed:
            names = [channels.side_of(grid).name for p in module.parameters() for grid in origin_of(p).grids]
            channels.ended_by |= dict.fromkeys(names, failed[-1])
        raise


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Models warn of odd inputs, and ours are not the user's."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _with_zeros(model: nn.Module, channels: Channels) -> nn.Module:
    return _copy(model, {p: channels.labelled_zeros(name, p) for name, p in model.named_parameters()})


def _copy(model: nn.Module, zeros: dict[Tensor, Tensor]) -> nn.Module:
    twin = copy_without_weights(model, lambda x: zeros[x] if x in zeros else _on_cpu(x), deep=True).eval()
    for layer in filter(is_float8_linear, twin.modules()):
        layer.__class__ = nn.Linear  # its rounding would hide the product, and cost a pass over the weight
    for module, its_copy in zip(model.modules(), twin.modules()):
        # Transformers' other kinds of attention may have no CPU kernel. All read the same heads.
        config = vars(its_copy).get("config")
        is_fused = getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa")
        if is_fused and config is not vars(module).get("config"):
            config._attn_implementation = "eager"  # type: ignore[union-attr]
    return twin


def _cpu_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _on_cpu(tensor: Tensor) -> Tensor:
    dtype = _cpu_dtype(tensor)
    if tensor.is_meta:
        return torch.zeros((), dtype=dtype).expand(tensor.shape)
    return tensor.detach().to("cpu", dtype, copy=True)


def as_call(example: Example) -> tuple[Args, Kwargs]:
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example,) if isinstance(example, Tensor) else tuple(example), {}


def copy_of(call: tuple[Args, Kwargs], change: Callable[[Tensor], Tensor]) -> tuple[Args, Kwargs]:
    """With `change(x)` for each tensor `x`. A forward may fill a cache or a list that it is given."""
    memo: dict[int, Any] = {id(x): change(x) for x in leaves(call)}

    def copied(value: Any) -> Any:
        if not callable(value):
            with contextlib.suppress(Exception), _Copying(change):  # a lock or an open file is shared instead
                return copy.deepcopy(value, dict(memo))
        return map_leaves(lambda x: memo[id(x)], value)

    return tuple(map(copied, call[0])), {name: copied(value) for name, value in call[1].items()}


class _Copying(TorchFunctionMode):
    """Reaches the tensors within any object, and those that `deepcopy` refuses because they have a graph."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return self._change(args[0]) if function is Tensor.__deepcopy__ else function(*args, **(kwargs or {}))
