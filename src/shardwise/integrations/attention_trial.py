"""Finding out whether an attention function gives on shards what it gives on the whole.

It may compute from a head's index or the number of heads, as ALiBi does, or mix heads or rows. So it is called on
random tensors, whole and in parts, and the results and gradients must agree. Nor may it keep what it computes, such as
attention maps, since those would be one rank's. Every rank makes the same trial.
"""

from __future__ import annotations

import contextlib
import copy
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.arguments import leaves, substitute
from shardwise.base.dispatch_state import without_modes
from shardwise.integrations.variables import Variables
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import layout_of

_SCORES = 2**24  # a trial with more would take too much memory, and is made as two smaller ones
_SHORT = 16  # tokens in the one of those that has all rows and heads
_NO_DROPOUT = 1e-12  # takes the function's path for dropout, and drops nothing
_PER_BATCH = ("max_length", "max_seqlen", "num_items")  # how the names begin of numbers that describe a batch


class _Passed(NamedTuple):
    """A trial holds for as long as these stay as they were. Either may name a head to leave out."""

    settings: dict[str, Any]
    variables: Variables


_TRIALS = "_shardwise_trials"  # the module holds them, since their variables hold the module
_recording: weakref.WeakSet[Any] = weakref.WeakSet()  # the functions that keep what they compute


class _Trials(dict[Any, _Passed | None]):
    """By the kind of call. None is a failure, and final."""

    def __reduce__(self) -> Any:
        return dict, ()  # a copy of the module has other variables


class Call(NamedTuple):
    """
    Attributes:
        tensors: The query, the key and the value, whose dims are rows, heads, tokens and features.
        roles: For each tensor among the options, what its dims are.
    """

    function: Callable[..., Any]
    module: nn.Module
    tensors: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]
    roles: tuple[str | None, ...]
    is_mask_positional: bool

    @property
    def group(self) -> int:
        return self.tensors[0].shape[1] // self.tensors[1].shape[1]

    def on(self, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> tuple[Any, ...]:
        """With these in place of its tensors. The first result's dims are rows, tokens, heads and features."""
        module, options = self.module, substitute(self.options, others)
        # Functions repeat each key head as often as the module says, which is less often if a group is sharded.
        if (group := query.shape[1] // key.shape[1]) != self.group and hasattr(module, "num_key_value_groups"):
            module = copy.copy(module)
            vars(module)["num_key_value_groups"] = group
        mask = [options.pop("attention_mask")] if self.is_mask_positional else []
        output, *rest = self.function(module, query, key, value, *mask, **options)
        return output.unflatten(2, (query.shape[1], -1)) if output.ndim == 3 else output, *rest


class _Sizes(NamedTuple):
    rows: int
    heads: int
    queries: int
    keys: int


@torch_private.breaks_the_graph
def is_right_on_shards(call: Call) -> bool:
    """Each layer has a trial for each kind of call. One serves all lengths between two powers of two."""
    query, key, _ = call.tensors
    sizes = _Sizes(query.shape[0], query.shape[1], query.shape[2], key.shape[2])
    if query.is_meta or not all(sizes):
        return True
    if call.function in _recording:
        return False
    shard = _shard_of(call)
    flags = [
        (name, x.dtype if isinstance(x, Tensor) else x is not None and bool(x)) for name, x in call.options.items()
    ]
    lengths = (sizes.queries - 1).bit_length(), (sizes.keys - 1).bit_length()
    mode = call.module.training, torch.is_grad_enabled() and query.requires_grad, query.dtype
    kind = call.function, *sizes[:2], shard, *lengths, *mode, *flags
    if not isinstance(known := vars(call.module).get(_TRIALS), _Trials):
        known = vars(call.module)[_TRIALS] = _Trials()
    settings = {
        name: copy.copy(x)
        for name, x in call.options.items()
        if not (isinstance(x, Tensor) or name.startswith(_PER_BATCH))
    }
    last = known.get(kind)
    if kind not in known or (last is not None and (last.settings != settings or last.variables.has_changed())):
        variables = without_modes(_try, call, sizes, shard)
        known[kind] = None if variables is None else _Passed(settings, variables)
    return known[kind] is not None


def _shard_of(call: Call) -> tuple[int, int, int]:
    """The rows and heads of the first rank, and the fewest heads that another may have."""
    query = call.tensors[0]
    rows, heads = query.shape[:2]
    layouts = list(map(layout_of, leaves((call.tensors, call.options), DTensor)))
    if isinstance(query, DTensor):
        rows, heads = layout_of(query).local_shape((0,) * query.device_mesh.ndim)[:2]
    if any(x.partial_axes or any(x.shardings[2:]) for x in layouts):  # it moves to the heads or the rows
        return rows, heads, 1
    keeps_heads = not any(any(x.shardings[1:] or x.shardings) for x in layouts)
    return rows, heads, heads if keeps_heads else math.gcd(heads, call.group)


def _try(call: Call, sizes: _Sizes, shard: tuple[int, int, int]) -> Variables | None:
    """The function's variables if it passes. What the trial wrote to them is taken back."""
    if call.options.get("dropout"):
        call = call._replace(options=call.options | {"dropout": _NO_DROPOUT})
    device, variables = call.tensors[0].device, Variables(call.function, call.module)
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        _outside_checkpoints(),
    ):
        passes = _passes(call, sizes, shard)
        if variables.have_gained_data() and _records(call, _affordable(call, sizes, shard[2])[0]):
            _recording.add(call.function)
    variables.restore()
    return variables if passes and call.function not in _recording else None


def _passes(call: Call, sizes: _Sizes, shard: tuple[int, int, int]) -> bool:
    high = [1 << (length - 1).bit_length() for length in sizes[2:]]
    ends = [] if "offsets" in call.roles else [high, [length // 2 + 1 for length in high]]
    for each in dict.fromkeys([sizes, *(_Sizes(*sizes[:2], *lengths) for lengths in ends)]):
        for tried in _affordable(call, each, shard[2]):
            verdict = _compare(call, tried, shard)
            if verdict is False or (verdict is None and each == sizes and tried[2:] == sizes[2:]):
                return False
    return True


def _records(call: Call, sizes: _Sizes) -> bool:
    """Unlike a cache, a record also gains data when a call is repeated."""
    inputs, whole = _Inputs(call, sizes), [torch.arange(count, device="cpu") for count in sizes[:2]]
    try:
        inputs.results(*whole)
        variables = Variables(call.function, call.module)
        inputs.results(*whole)
    except Exception:  # it has failed the trial too
        return False
    return variables.have_gained_data()


def _outside_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """A checkpoint counts the tensors that are saved for backward, and its recomputation has no trial."""
    if not torch.is_grad_enabled():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def _affordable(call: Call, sizes: _Sizes, fewest_heads: int) -> list[_Sizes]:
    """All rows and heads with few tokens, and all tokens with few rows and heads."""
    if math.prod(sizes) <= _SCORES:
        return [sizes]
    heads = min(sizes.heads, 2 * call.group) if fewest_heads < sizes.heads else sizes.heads
    if "offsets" in call.roles:  # they fix the rows and the tokens
        return [sizes._replace(heads=heads)]
    short = sizes._replace(queries=min(sizes.queries, _SHORT), keys=min(sizes.keys, _SHORT))
    return [short, sizes._replace(rows=min(sizes.rows, 2), heads=heads)]


def _compare(call: Call, sizes: _Sizes, shard: tuple[int, int, int]) -> bool | None:
    """None if the function refuses such tensors even whole."""
    inputs, group = _Inputs(call, sizes), call.group
    rows, heads = torch.arange(sizes.rows, device="cpu"), torch.arange(sizes.heads, device="cpu")
    try:
        whole = inputs.results(rows, heads)
    except Exception:  # if the real call has the same fault, that will show on the DTensors
        return None
    # A shift by one gives every row and head another index. The parts show what mixes them, or counts them.
    keeps_rows, keeps_heads = "offsets" in call.roles, shard[2] == call.tensors[0].shape[1]
    shifted_heads = heads.view(-1, group).roll((1, int(shard[2] < group)), (0, 1)).flatten()
    parts = [(rows if keeps_rows else rows.roll(1), heads if keeps_heads else shifted_heads)]
    for row_count, head_count in dict.fromkeys([shard[:2], (1, shard[2])]):
        parts.append((rows if keeps_rows else rows[-row_count:], heads[-head_count:]))
    try:
        return all(inputs.agree(whole, *part) for part in parts)
    except Exception:  # it needs the global shapes
        return False


class _Inputs:
    """Random tensors for a call of other sizes."""

    def __init__(self, call: Call, sizes: _Sizes) -> None:
        self._call, self._sizes, self._generator = call, sizes, torch.Generator().manual_seed(0)
        query, key, value = call.tensors
        self._differentiates = torch.is_grad_enabled() and query.requires_grad
        self._tensors = [self._like(query, (*sizes[:3], query.shape[3]))]
        for x in (key, value):
            heads = max(1, sizes.heads * x.shape[1] // query.shape[1])
            self._tensors.append(self._like(x, (sizes.rows, heads, sizes.keys, x.shape[3])))
        self._gradient = self._like(query, (*sizes[:3], value.shape[3]))
        named = [(name, x) for name, x in call.options.items() if isinstance(x, Tensor)]
        self._others = [self._option(*entry, role) for entry, role in zip(named, call.roles)]

    def _like(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        if not x.is_floating_point():  # a mask that hides nothing
            return torch.ones(shape, dtype=x.dtype, device=x.device)
        return torch.randn(shape, generator=self._generator, device="cpu").to(x.device, x.dtype)

    def _option(self, name: str, x: Tensor, role: str | None) -> Tensor:
        sizes, query = self._sizes, self._call.tensors[0]
        if role == "offsets" or not x.ndim:
            return x.full_tensor().detach() if isinstance(x, DTensor) else x.detach()
        if role == "heads":
            return self._like(x, (sizes.heads,))
        has_keys = x.shape[-1] != query.shape[2] or name == "attention_mask" or role == "scores"
        tokens = sizes.keys if has_keys else sizes.queries
        leading = [size if own > 1 else 1 for size, own in zip(sizes, x.shape[:-1])]
        if "position" in name and not x.is_floating_point():
            return torch.arange(sizes.keys - tokens, sizes.keys, device=x.device).repeat(*leading, 1)
        return self._like(x, (*leading, tokens))

    def results(self, rows: Tensor, heads: Tensor) -> list[Tensor]:
        """For these rows and query heads, which are the first two dims of each. The keys' gradients come last."""
        tensors = [self._part(x, rows, heads).requires_grad_(self._differentiates) for x in self._tensors]
        others = list(self._others)
        for index, (x, role) in enumerate(zip(others, self._call.roles)):
            if role in ("scores", "tokens") and len(x) > 1:
                others[index] = x = x[rows]
            if role == "heads" or (role == "scores" and x.shape[1] > 1):
                others[index] = x[heads] if role == "heads" else x[:, heads]
        output, *rest = self._call.on(*tensors, *others)
        results = [output := output.transpose(1, 2), *leaves(rest)]
        with contextlib.suppress(RuntimeError):  # it has no graph, or its kernel has no backward
            gradient = self._part(self._gradient, rows, heads).to(output.dtype)
            gradients = torch.autograd.grad(output, tensors, gradient, materialize_grads=True)
            results += gradients if len(heads) % self._call.group == 0 else gradients[:1]
        return [x.detach() for x in results]

    def _part(self, x: Tensor, rows: Tensor, heads: Tensor) -> Tensor:
        """A key head comes once for its group of query heads, and else once for each of them."""
        group = self._sizes.heads // x.shape[1]
        return x[rows][:, (heads[::group] if len(heads) % group == 0 else heads) // group]

    def agree(self, whole: list[Tensor], rows: Tensor, heads: Tensor) -> bool:
        """A kernel may round otherwise for other sizes."""
        for found, expected in zip(self.results(rows, heads), whole):
            expected = self._part(expected, rows, heads).float()
            tolerance = max(1e-4, 2 * torch.finfo(found.dtype).eps, 2 * torch.finfo(whole[0].dtype).eps)
            if found.shape != expected.shape or not (found - expected).norm() <= tolerance * (expected.norm() + 1e-2):
                return False
        return True
