"""Which stacks of experts are known to be *row-wise*: what an expert gives for a token depends on no other token.

Only such a stack may run on some of the tokens, in another order. No trial can show that it is one: a capacity of 96
passes any trial with fewer tokens. So a stack counts only if its code is Transformers' own, or its author says so.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.base import formats
from shardwise.base.errors import ShardwiseTypeError
from shardwise.models.changes import GENERATORS
from shardwise.models.ep import trial

T = TypeVar("T", bound=type[nn.Module])

_REGISTERED = "_shardwise_expert_stack"  # on the class, so that it goes along when `spawn` pickles one
_INTERFACE = ("num_experts", "has_gate", "is_transposed")  # of those whose forward Transformers' kernels may replace
_ACTIVATIONS = (
    *(nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish),
    *(nn.Sigmoid, nn.Tanh, nn.Softplus, F.relu, F.gelu, F.silu),
)


def register_expert_stack(cls: T) -> T:
    """Declares a class to be a row-wise stack of experts, so that `parallelize` may send tokens to them. Returns it.

    This promises that `forward(tokens, choices, weights)` gives each token the weighted sum of its experts' outputs,
    and that these depend on no other token: there is no capacity, no dropout and no statistic over tokens. The promise
    does not cover a subclass or an instance that replaces one of the class's methods.

    `parallelize` tries the class on the CPU, in training and in evaluation: with tokens for every expert, and with up
    to 16,384 for a single one, on narrower weights if need be. If that shows a draw or another broken promise, it
    leaves the class out. A later draw from PyTorch's default generators raises. If you give Transformers' experts your
    own activation or experts implementation, register their class too.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        got = f"the class {cls.__name__}" if isinstance(cls, type) else f"a {type(cls).__name__} object"
        raise ShardwiseTypeError(f"register_expert_stack takes a subclass of nn.Module, and got {got}.")
    setattr(cls, _REGISTERED, True)
    return cls


def candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each module that is registered or has the form of a stack, by name, with any reason not to send it tokens."""
    trials: dict[tuple[object, ...], str | None] = {}
    for name, module in model.named_modules():
        registered = next((cls for cls in type(module).__mro__ if _REGISTERED in vars(cls)), None)
        if not _has_the_form(module):
            if registered:
                yield name, module, _WRONG_FORM
        elif odd := [type(p).__name__ for p in module.parameters() if formats.is_subclass(p)]:
            yield name, module, f"it has a parameter of the class {odd[0]}, which its experts would lose"
        elif registered:
            doubt = _replaced_method(module, registered) or _more_than_parameters(module)
            key = _settings(module)
            if not doubt and key not in trials:
                trials[key] = trial.contradiction(module)
            yield name, module, doubt or trials[key]
        else:
            yield name, module, _doubt_unless_stock(module)


def has_foreign_kernel(module: nn.Module) -> bool:
    """Whether Transformers runs it with a function that a user has added, and nobody has vouched for that."""
    kernels = getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", {})
    kernel = kernels.get(getattr(vars(module).get("config"), "_experts_implementation", None))
    return kernel is not None and not _is_stock(kernel) and not is_registered(module)


def is_registered(module: nn.Module) -> bool:
    return hasattr(type(module), _REGISTERED)


_WRONG_FORM = (
    "a stack needs a forward(tokens, choices, weights), a 3-D parameter, one row for each expert in every parameter, "
    "and no parameters in submodules"
)


def _has_the_form(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    if not any(p.ndim == 3 for p in own) or len(own) < len(list(module.parameters())):
        return False
    is_stacked = all(p.ndim > 1 and len(p) == len(own[0]) > 1 for p in own)
    return is_stacked and len(inspect.signature(type(module).forward).parameters) == 4


def _doubt_unless_stock(module: nn.Module) -> str | None:
    stock = next((cls for cls in type(module).__mro__ if _is_stock(cls)), None)
    if stock is None or not all(hasattr(module, name) for name in _INTERFACE):
        return (
            f"{type(module).__name__} is not known to treat each token on its own. If it does, say so with "
            "shardwise.register_expert_stack"
        )
    if doubt := _replaced_method(module, stock):
        return doubt
    for name in _methods(stock):
        if not _is_stock(inspect.getattr_static(stock, name)):
            return f"{stock.__name__}.{name} has been patched"
    # Such as an `act_fn` that has been given dropout.
    functions = [value for name, value in vars(module).items() if callable(value) and _may_compute(name)]
    for part in (*list(module.modules())[1:], *functions):
        code = type(part) if isinstance(part, nn.Module) else part
        if not (_is_stock(code) or code in _ACTIVATIONS) or "forward" in getattr(part, "__dict__", ()):
            return f"it holds a {getattr(code, '__name__', type(code).__name__)} that is not Transformers' own"
    return "its experts implementation is not one of Transformers' own" if has_foreign_kernel(module) else None


def _is_stock(code: Any) -> bool:
    """Whether a class or a function is Transformers'. `functools.wraps` copies `__module__`, but not the globals."""
    code = code.fget if isinstance(code, property) else getattr(code, "__func__", code)
    home = code.__module__ if isinstance(code, type) else getattr(code, "__globals__", {}).get("__name__", "")
    return home.startswith("transformers.")


def _may_compute(name: str) -> bool:
    """`nn.Module` is asked each time, since a device's backend adds methods such as `npu` to it."""
    return name == "forward" or not (hasattr(nn.Module, name) or name == "reset_parameters")


def _methods(cls: type) -> list[str]:
    found = {name: inspect.getattr_static(cls, name) for name in dir(cls) if _may_compute(name)}
    return [name for name, value in found.items() if callable(value) or isinstance(value, property | classmethod)]


def _replaced_method(module: nn.Module, known: type) -> str | None:
    for name in _methods(known):
        if inspect.getattr_static(module, name) is not inspect.getattr_static(known, name):
            return f"its {name} is not that of {known.__name__}"
    return None


def _more_than_parameters(module: nn.Module) -> str | None:
    """Each rank numbers its experts from 0, so a buffer of scales, say, would be read under the wrong number."""
    total, held = len(next(module.parameters())), [*vars(module).values(), *module.children()]
    if any(isinstance(x, list | tuple | nn.ModuleList | nn.ModuleDict) and len(x) == total for x in held):
        return "it holds a list with an entry for each expert, and only parameters can be dealt out"
    if any(isinstance(x, Tensor) for x in (*held, *module.buffers())):
        return "it holds a buffer or another tensor, and only parameters can be dealt out"
    if any(isinstance(x, GENERATORS) for part in module.modules() for x in vars(part).values()):
        return "it holds a random generator, and each rank would draw for other tokens"
    return None


def _settings(module: nn.Module) -> tuple[object, ...]:
    """Layers that are alike share a trial. Those of one class may differ, as in a rate of dropout."""
    values = [value for part in module.modules() for value in (type(part), *vars(part).values())]
    simple = [value for value in values if isinstance(value, type | int | float | str | None)]
    return *simple, *(p.shape for p in module.parameters())
