"""Backward on the calling thread, so that all ranks make its collectives in one order.

The engine gives each accelerator a thread, beside the caller's for nodes on the host. In a graph with both, timing
decides which thread communicates first, and also in which order each one's own nodes become ready. On one thread the
graph alone decides. A rank has one accelerator, whose kernels run behind the host in any case, so little is lost.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.comm.mesh import rank_device


def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not rank_device.uses_accelerator():
        return original(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)
