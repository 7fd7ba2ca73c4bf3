"""Whether rounding explains a difference between two ranks' floats. Their GPUs may have chosen different kernels.

The ranks do not have each other's tensors, so they compare *sketches*. A sketch has one complex number for each block
of a tensor's elements, which moves by about the relative difference of that block.
"""

from __future__ import annotations

import base64
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.base.memory import HOST

# A few units in the last place. PyTorch's convolutions compute float32 in TF32, which has the digits of float16.
TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.004, torch.float32: 0.004, torch.float64: 0.0001}

_BLOCKS = 64
_KEPT = 64  # sketches of one value
_HUGE = 1e30  # a mask's values, beside which no others would count


class Sketch(NamedTuple):
    tolerance: float
    blocks: np.ndarray


class Value(NamedTuple):
    """What ranks compare of some plain tensors."""

    digest: int  # of their dtypes and shapes, and of the elements that no kernel rounds
    bits: int  # of the other elements
    sketches: Sequence[Sketch]

    def to_json(self) -> list[Any]:
        return [
            self.digest,
            self.bits,
            [(x.tolerance, base64.b64encode(x.blocks.data).decode()) for x in self.sketches],
        ]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Value:
        sketches = [Sketch(limit, np.frombuffer(base64.b64decode(text), np.complex64)) for limit, text in fields[2]]
        return cls(fields[0], fields[1], sketches)


class Gap(NamedTuple):
    """How two values differ. The larger of two gaps is the one that rounding explains less."""

    excess: float  # above 1, rounding does not explain it
    relative: float = math.inf
    tolerance: float = 0.0


def blocks_of(rows: Tensor) -> np.ndarray:
    """For each block of each row: the logarithm of its norm, and its direction along two random axes."""
    rows = rows.double()
    is_ordinary = rows.abs() < _HUGE
    if not is_ordinary.all():
        largest = rows.where(is_ordinary, 0).abs().amax(1, keepdim=True)
        rows = rows.where(is_ordinary, -2 * largest.where(largest > 0, 1))
    size = -(-rows.shape[1] // _BLOCKS)
    blocks = F.pad(rows, (0, -rows.shape[1] % size)).view(len(rows), -1, size)
    squares = blocks.square().sum(2)
    # A block of small elements may come from large terms that cancel, so it counts as no smaller than the average.
    norms = squares.maximum(squares.mean(1, keepdim=True)).sqrt()
    norms = norms.where(norms > 0, 1)
    return (norms.log() + torch.view_as_complex(blocks @ _axes(size)) / norms).to(torch.complex64).numpy()


@functools.lru_cache(256)
def _axes(length: int) -> Tensor:
    """Every element has the same weight in the two together."""
    drawn = torch.randn(length, 2, dtype=torch.float64, device=HOST, generator=torch.Generator(HOST).manual_seed(0))
    return F.normalize(drawn)


def shortened(sketches: list[Sketch]) -> list[Sketch]:
    """Many are added up into few. Each is turned by its own angle, so that their order counts."""
    if len(sketches) <= _KEPT:
        return sketches
    sums = []
    for terms in [sketches[start :: _KEPT // 2] for start in range(_KEPT // 2)]:
        total: Any = sum(np.resize(x.blocks, _BLOCKS) * 1j ** (i / math.e) for i, x in enumerate(terms))
        sums.append(Sketch(max(x.tolerance for x in terms), (total / math.sqrt(len(terms))).astype(np.complex64)))
    return sums


def widest_gap(own: Sequence[Value], theirs: Sequence[Value]) -> tuple[Gap, int] | None:
    """With its position in `own`. None if the bits are equal.

    The lengths differ if one rank has reused a result that the other has computed again.
    """
    if len(own) == len(theirs):
        gaps = [(_gap(a, b), index) for index, (a, b) in enumerate(zip(own, theirs)) if a[:2] != b[:2]]
    else:
        mine, others = {a[:2] for a in own}, {b[:2] for b in theirs}
        gaps = [(min(_gap(a, b) for b in theirs), index) for index, a in enumerate(own) if a[:2] not in others]
        gaps += [min((_gap(a, b), index) for index, a in enumerate(own)) for b in theirs if b[:2] not in mine]
    return max(gaps, default=None)


def _gap(own: Value, theirs: Value) -> Gap:
    """Rounding moves all blocks a little. So they must not move much on average, and none may stand out."""
    if own.digest != theirs.digest or [len(x.blocks) for x in own.sketches] != [len(x.blocks) for x in theirs.sketches]:
        return Gap(math.inf)
    gaps = [Gap(0.0, 0.0)]
    for a, b in zip(own.sketches, theirs.sketches):
        moved, tolerance = np.abs(a.blocks - b.blocks), min(a.tolerance, b.tolerance)
        average, most = math.sqrt(np.square(moved).mean()), float(moved.max())
        gaps.append(Gap(average / tolerance, average, tolerance))
        if most > 2 * tolerance + 8 * np.median(moved):
            gaps.append(Gap(most / tolerance, most, tolerance))
    return max(gaps)
