"""The numbers and plain tensors that the code between a model's blocks hands to its calls.

Each stage runs that code for itself, only up to its own end, and perhaps more than once. That is right only if all
those runs hand over the same. They do not if the code advances state that `reach.py` cannot see, as a library's.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shardwise.base import memory
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.models.pp.remote import Remote
from shardwise.tensor.inner import local_of, stamp_of

_PLAIN = (int, float, np.number, Tensor)
_SAMPLED = 32  # elements of a tensor on an accelerator


class Operands:
    """Of one pass.

    Attributes:
        samples: Of the tensors on an accelerator. They are compared later, so that the host need not wait for it.
    """

    def __init__(self) -> None:
        self.samples: dict[Hashable, Tensor] = {}
        self._known: dict[int, tuple[Tensor, Any, bytes]] = {}  # a mask goes to every block

    def among(self, *values: Any) -> list[Any]:
        found: list[Any] = []
        for value in values:
            if type(value) is Remote or value is None:
                continue
            if isinstance(value, _PLAIN):
                found.append(value)
            elif isinstance(value, (tuple, list)):
                found += self.among(*value)
            elif isinstance(value, dict):  # a device may be given by its number, which differs between ranks
                found += self.among(*[item for name, item in value.items() if name != "device"])
            elif isinstance(value, slice):
                found += self.among(value.start, value.stop, value.step)
        return found

    def hash(self, operands: list[Any], call: Hashable) -> int:
        # What has joined a graph in the call is a Remote now, or soon.
        plain = [(i, x) for i, x in enumerate(operands) if not (isinstance(x, Tensor) and x.requires_grad)]
        each = [self._digest(x, (call, i)) if isinstance(x, Tensor) else repr(x).encode() for i, x in plain]
        return xxh3_64_intdigest(b" ".join(each))

    def _digest(self, tensor: Tensor, place: Hashable) -> bytes:
        known, stamp = self._known.get(id(tensor)), stamp_of(tensor)
        if known is None or known[1] != stamp:
            local, digest = local_of(tensor), b""
            if type(local) is Tensor and local.layout is torch.strided and not (local.is_nested or local.is_meta):
                if local.is_cpu:
                    digest = memory.digest(local)
                elif not local.is_complex():
                    sample = local.reshape(-1)[:: max(1, local.numel() // _SAMPLED) | 1]
                    self.samples[place] = sample.to(torch.float32, copy=True)
            known = self._known[id(tensor)] = tensor, stamp, digest
        return known[2]


def read(samples: Mapping[Any, Tensor]) -> dict[Any, list[float]]:
    """With one wait for the device."""
    values = iter(torch.cat(list(samples.values())).tolist() if samples else ())
    return {place: [next(values) for _ in range(len(sample))] for place, sample in samples.items()}


def first_unequal(ours: Mapping[Any, list[float]], theirs: Mapping[Any, list[float]]) -> Any:
    """Its place, or None. An accelerator's kernels need not round alike twice."""

    def is_close(a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=1e-2, abs_tol=1e-3) or (math.isnan(a) and math.isnan(b))

    return next((place for place, x in ours.items() if not all(map(is_close, x, theirs.get(place, x)))), None)


def differ(label: str) -> ShardwiseRuntimeError:
    return ShardwiseRuntimeError(
        f"Two runs of one microbatch gave {label} different numbers or plain tensors. In a pipeline, each stage runs "
        "loss_fn and the model's own code up to its own end, so they must not advance state, such as a library's "
        "generator or a file, nor depend on the rank. Put such values into the batch, or use model(...) and backward()."
    )
