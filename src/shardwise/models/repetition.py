"""Checking that a block's recomputation repeats its forward.

A snapshot cannot hold all that a block may read: a global variable, a library's state, or a parameter that it updates
itself. Backward takes nothing from a recomputation but the tensors that it saves, so both runs measure those. Reading
them whole would cost several percent of a step. So each run takes the norms of samples, in a few kernels for all.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import devices, torch_private
from shardwise.base.dispatch_state import without_modes
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.modes import FIRST_CALLS, state

_SAMPLED = 256  # elements
# The relative change of a norm that is put down to rounding. Some kernels add their terms in no fixed order.
_ROUNDING = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_ADVICE = (  # a device's assertion takes 255 characters
    "It reads something that has changed since its forward, such as a global variable or a parameter. Keep that in a "
    "buffer or an attribute."
)

_calls: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

Saved = list[tuple[int, Tensor, int]]  # each with its position among all that were saved, and its version then
Norms = dict[torch.device, dict[Any, Tensor]]  # by position and strides, which decide what is sampled


class Repetition:
    """Of one call of a block. Both contexts go inside the checkpoint's own."""

    def __init__(self, block: nn.Module | None) -> None:
        self._name, self._call = type(block).__name__, 0
        if block is not None:
            self._call = _calls[block] = _calls.get(block, 0) + 1
        self._norms: Norms = {}
        self._count, self._rounding = 0, 0.0

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """It holds the block's activations until its end, as the recomputation will."""
        if self._call > FIRST_CALLS and not state.compares:
            yield
            return
        saved: Saved = []
        is_ragged = False

        def note(tensor: Tensor) -> None:
            nonlocal is_ragged
            self._count += 1
            # Offsets, as a grouped product takes. It leaves the rows beyond the last one unset.
            is_ragged = is_ragged or (type(tensor) is Tensor and tensor.dtype is torch.int32 and tensor.ndim == 1)
            if _is_measured(tensor) and not (is_ragged and tensor.ndim == 2):
                saved.append((self._count, tensor, tensor._version))

        try:
            with _seeing_saved(note):
                yield
            self._rounding = max([_ROUNDING[tensor.dtype] for _, tensor, _ in saved], default=0)
            self._norms = without_modes(_measure, saved, self._call)
        finally:
            saved.clear()  # the graph keeps the hook

    @contextlib.contextmanager
    def recomputation(self) -> Iterator[None]:
        saved: Saved = []
        count = 0

        def note(tensor: Tensor) -> None:
            nonlocal count
            count += 1
            if _is_measured(tensor):
                saved.append((count, tensor, tensor._version))
            if count == self._count:  # the checkpoint stops here
                without_modes(self._compare, saved)

        try:
            with _seeing_saved(note) if self._norms else contextlib.nullcontext():
                yield
        finally:
            saved.clear()

    def _compare(self, saved: Saved) -> None:
        for device, second in _measure(saved, self._call).items():
            first = self._norms.get(device, {})
            if not (keys := [key for key in second if key in first]):
                continue
            before, now = (torch.stack([norms[key] for key in keys]) for norms in (first, second))
            differs = (before - now).abs() > torch.maximum(before, now) * self._rounding  # false unless both are finite
            problem = f"Activation checkpointing recomputed a {self._name:.50} with other values"
            if device.type != "cpu" and self._call > FIRST_CALLS:  # no wait, but the program cannot recover
                torch_private.assert_async(~differs.any(), f"{problem}. {_ADVICE}")
            elif differs.any():
                raise ShardwiseRuntimeError(
                    f"{problem}: a sample of norm {before[differs][0]:.6g} now has {now[differs][0]:.6g}. {_ADVICE} "
                    "A library's state, or a write through .data, has the same effect. Or pass "
                    "activation_checkpointing=False."
                )


def _is_measured(saved: Tensor) -> bool:
    """Activations, weights and scales. Anything else may be a kernel's own scratch, and partly unset."""
    if type(saved) is not Tensor or saved.dtype not in _ROUNDING or saved.is_meta:
        return False
    return saved.layout is torch.strided and not saved.is_nested and (saved.requires_grad or saved.numel() == 1)


def _measure(saved: Saved, call: int) -> Norms:
    """Each `call` of a block samples other elements."""
    samples: dict[tuple[torch.device, torch.dtype], dict[Any, Tensor]] = defaultdict(dict)
    norms: Norms = {}
    with torch.no_grad():
        for position, x, version in saved:
            shape, strides = x.shape, x.stride()
            length, step, starts = _sample_of(shape, strides)
            if length and x._version == version:
                start = x.storage_offset() + call * 7919 % starts
                samples[x.device, x.dtype][position, shape, strides] = x.as_strided((length,), (step,), start)
        for (device, _), found in samples.items():
            if device.type == "cpu" or not devices.is_capturing(device):  # a graph's replay runs no Python
                parts = torch.cat(list(found.values())).float().split_with_sizes([x.numel() for x in found.values()])
                norms.setdefault(device, {}).update(zip(found, torch_private.norm_each(parts)))
    return norms


@functools.lru_cache(1024)
def _sample_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int, int]:
    """The length and the stride of a view of some of the elements, and at how many offsets it may start."""
    dims = sorted((stride, size) for size, stride in zip(shape, strides) if size != 1 and (stride or not size))
    sizes = [size for _, size in dims]
    if 0 not in sizes and any(stride != math.prod(sizes[:dim]) for dim, (stride, _) in enumerate(dims)):
        length = min(max(sizes), _SAMPLED)  # its memory has gaps, which a diagonal avoids
        return length, sum((size - 1) // (length - 1) * stride for stride, size in dims), 1
    count = math.prod(sizes)
    length, step = min(count, _SAMPLED), max(count // _SAMPLED, 1)
    while math.gcd(step, count) > 1:  # or it would stay in a few columns
        step -= 1
    return length, step, count - (length - 1) * step


@contextlib.contextmanager
def _seeing_saved(see: Callable[[Tensor], None]) -> Iterator[None]:
    """Shows it each tensor before the checkpoint's hook gets that."""
    hooks = torch_private.saved_tensor_hooks(True)
    if hooks is None:
        yield
        return

    def pack(saved: Tensor) -> Any:
        see(saved)
        return hooks[0](saved)

    with torch.autograd.graph.saved_tensors_hooks(pack, hooks[1]):
        yield
