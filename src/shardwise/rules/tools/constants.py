"""Small tensors of Python numbers, for kernels. A copy to an accelerator makes the host wait, so each is made once."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.base import torch_private
from shardwise.base.dispatch_state import without_modes
from shardwise.base.lowering import phase


def constant(values: Sequence[float], dtype: torch.dtype, beside: Tensor) -> Tensor:
    """`values` on the device of `beside`, to be read only."""
    if beside.is_cpu or beside.is_meta or phase.lowering or isinstance(beside, torch_private.FakeTensor):
        return torch.tensor(values, dtype=dtype, device=beside.device)
    return without_modes(_kept, tuple(values), dtype, beside.device)


@functools.lru_cache(1024)
def _kept(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # autograd may save it later
        return torch.tensor(values, dtype=dtype, device=device)
