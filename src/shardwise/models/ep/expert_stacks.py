"""Finding the modules that hold a stack of experts, and running some of a stack's experts alone.

A *stack* keeps each kind of weight in one parameter whose first dim counts the experts. It is called with tokens, the
experts that each has chosen and their weights, and returns each token's weighted sum.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType

import torch
from torch import Tensor, nn

_FEWEST_TOKENS = 64
_LARGEST_CAPACITY = 1 << 16
_LARGEST_CHEAP_DIM = 1024
_TRIAL_CHOICES = 2


def find(model: nn.Module) -> list[nn.Module]:
    verdicts: dict[tuple[object, ...], bool] = {}

    def is_stack(module: nn.Module) -> bool:
        if _is_declared_a_stack(module):
            return True
        if _holds_more_for_each_expert(module):
            return False
        kind = type(module), *(p.shape for p in module.parameters()), *_settings(module), _trial_size(module)
        if kind not in verdicts:
            verdicts[kind] = _behaves_like_a_stack(module)
        return verdicts[kind]

    return [module for module in model.modules() if _looks_like_a_stack(module) and is_stack(module)]


def with_experts(module: nn.Module, kind: type[nn.Module], parameters: Mapping[str, Tensor], total: int) -> nn.Module:
    """A shallow copy of `module`, of class `kind`, that has `parameters` in place of its `total` experts."""
    state = {name: value for name, value in vars(module).items() if name != "forward"}
    counts = [name for name, value in state.items() if type(value) is int and value == total]
    counts = [name for name in counts if "expert" in name.lower()] or counts
    copy = object.__new__(kind)
    vars(copy).update(state, **parameters, **dict.fromkeys(counts, len(next(iter(parameters.values())))))
    return copy


def _settings(module: nn.Module) -> list[object]:
    """Modules of one class may differ in a rate of dropout, or in a capacity."""
    values = [value for part in module.modules() for value in (type(part), *vars(part).values())]
    return [value for value in values if isinstance(value, type | int | float | str | None)]


def _trial_size(module: nn.Module) -> int:
    """More tokens than any number that could be a capacity. The large dims of the weights would make the trial slow."""
    large_dims = {size for parameter in module.parameters() for size in parameter.shape if size > _LARGEST_CHEAP_DIM}
    numbers = {value for value in _named_in_code(module) if type(value) is int and value <= _LARGEST_CAPACITY}
    return max(_FEWEST_TOKENS, max(numbers - large_dims, default=0) + 2)


def _named_in_code(module: nn.Module) -> Iterator[object]:
    """The constants in the module's methods, and whatever their names stand for: in it, in its config, or globally."""
    holders = [module, *vars(module).values()]
    for kind in itertools.takewhile(lambda kind: kind is not nn.Module, type(module).__mro__):
        for method in [f for name, f in vars(kind).items() if inspect.isfunction(f) and name != "__init__"]:
            method = inspect.unwrap(method)
            yield from (*(method.__defaults__ or ()), *inspect.getclosurevars(method).nonlocals.values())
            codes = [method.__code__]
            for code in codes:
                codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
                yield from code.co_consts
                yield from map(method.__globals__.get, code.co_names)
                yield from (inspect.getattr_static(holder, name, None) for holder in holders for name in code.co_names)


def _looks_like_a_stack(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    if not any(p.ndim == 3 for p in own) or len(own) < len(list(module.parameters())) or "forward" in vars(module):
        return False
    is_stacked = all(p.ndim > 1 and len(p) == len(own[0]) > 1 for p in own)
    return is_stacked and len(inspect.signature(module.forward).parameters) == 3


def _is_declared_a_stack(module: nn.Module) -> bool:
    """Transformers gives these attributes to the modules whose forward any of its expert kernels may replace."""
    return all(hasattr(module, name) for name in ("num_experts", "has_gate", "is_transposed"))


def _behaves_like_a_stack(module: nn.Module) -> bool:
    """Tries it on random weights. A capacity limit or dropout inside it would change values once tokens travel."""
    widths = dict.fromkeys(size for parameter in module.parameters() for size in parameter.shape[1:])
    with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        parameters = {name: torch.randn(p.shape) / p.shape[-1] ** 0.5 for name, p in module.named_parameters()}
        modes = {part: part.training for part in module.modules()}
        module.train()
        try:
            return any(_sums_its_experts(module, parameters, width) for width in widths)
        finally:
            for part, mode in modes.items():
                part.training = mode


def _holds_more_for_each_expert(module: nn.Module) -> bool:
    """Each rank numbers its experts from 0, so anything but a parameter would be looked up under the wrong number."""
    total, held = len(next(module.parameters())), [*vars(module).values(), *module.children()]
    has_table = any(isinstance(x, list | tuple | nn.ModuleList | nn.ModuleDict) and len(x) == total for x in held)
    return has_table or any(isinstance(x, Tensor) for x in (*held, *module.buffers()))


def _sums_its_experts(module: nn.Module, parameters: Mapping[str, Tensor], width: int) -> bool:
    """Whether the result is what each expert gives alone, for tokens that all crowd the first and the last expert."""
    kind, total = type(module), len(next(iter(parameters.values())))
    count = _trial_size(module)
    tokens, weights = torch.randn(count, width), torch.rand(count, _TRIAL_CHOICES)
    choices = torch.tensor([0, total - 1]).repeat(count, 1)
    expected = torch.zeros_like(tokens)
    try:
        whole = with_experts(module, kind, parameters, total)
        before = dict(vars(whole))
        result = whole.forward(tokens.clone(), choices, weights)
        if any(value is not before.get(name) for name, value in vars(whole).items()):
            return False  # it records something, such as an auxiliary loss, which would be lost with the copy
        for (slot, expert), rows in itertools.product(enumerate([0, total - 1]), (slice(1), slice(1, None))):
            alone = with_experts(module, kind, {name: p[expert : expert + 1] for name, p in parameters.items()}, total)
            first = torch.zeros_like(choices[rows, :1])
            expected[rows] += alone.forward(tokens[rows].clone(), first, first + 1.0) * weights[rows, slot, None]
        return result.shape == tokens.shape and torch.allclose(result, expected, rtol=1e-3, atol=1e-4)
    except Exception:  # the width is wrong, or this is some other kind of module
        return False
