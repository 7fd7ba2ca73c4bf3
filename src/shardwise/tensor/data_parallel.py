"""A `fully_shard` parameter that meets an activation outside its module.

That activation belongs to this rank's own batch, so it does not count as replicated. The parameter is
gathered instead, and its gradient is averaged over the ranks, as inside the module.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardwise.base import torch_private
from shardwise.layout.placements import Partial
from shardwise.rules.form import Function
from shardwise.tensor.arguments import Args, Kwargs, leaves, map_leaves
from shardwise.tensor.dtensor import DTensor


def per_rank_form(op: Any, args: Args, kwargs: Kwargs) -> Function | None:
    """How to run `op` if it joins such a parameter with an activation; None if it does not."""
    writes_parameter = torch_private.schema(op).is_mutable and isinstance(args[0], DTensor)
    if writes_parameter or not any(not isinstance(x, DTensor) and x.ndim for x in leaves((args, kwargs))):
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(_gathered, (args, kwargs), DTensor)
        return op(*args, **kwargs)

    return run


def _gathered(parameter: DTensor) -> Tensor:
    mesh = parameter.device_mesh
    whole = parameter.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole
