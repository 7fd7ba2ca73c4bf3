"""Attention over a sequence that is cut, in memory that falls with the number of ranks.

Each rank gathers the keys and values, and attends with its own queries. Autograd would keep the gathered copies of
every layer until backward. Here it keeps only this rank's pieces, and backward gathers them again.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwise.base import torch_private
from shardwise.base.lowering import phase
from shardwise.comm.job.caller import remember_site
from shardwise.comm.redistribute.moves import Move, between
from shardwise.layout import sharding as shardings
from shardwise.layout.sharding import WHOLE
from shardwise.rules import attention
from shardwise.rules.form import Call, Function, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools.arguments import by_name
from shardwise.tensor.core import reading
from shardwise.tensor.core.aliasing import check_unchanged, version_of
from shardwise.tensor.dtensor import DTensor, wrap


@rule("scaled_dot_product_attention", always=True)
def attention_over_sharded_keys(call: Call) -> Rule | Function:
    """The family's own rule serves every other case, and this one too once the keys are whole."""
    plain = attention.attention(call)
    if isinstance(plain, Rule) or not all(x.is_sharded(-2) for x in (call.query, call.key, call.value)):
        return plain
    lean = by_name(call, functools.partial(_attend, call.op))

    def choose(*args: Any, **kwargs: Any) -> Tensor:
        saves = torch.is_grad_enabled() and torch_private.saved_tensor_hooks_allowed() and not phase.lowering
        return (lean if saves else plain)(*args, **kwargs)

    return choose


def _attend(op: Any, query: DTensor, key: DTensor, value: DTensor, **options: Any) -> Tensor:
    device = key.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and key.dtype != torch.float64:
        # Cast first, or the kernel would save a cast of the gathered copy.
        key, value = (x.to(torch.get_autocast_dtype(device)) for x in (key, value))  # type: ignore[assignment]
    moves = [_gather_of(x) for x in (key, value)]
    # Not through `relayout`, whose memo would keep the copies alive for as long as a KV cache holds the pieces.
    shards = [reading.local_of(x).contiguous() for x in (key, value)]
    copies = [move(shard) for move, shard in zip(moves, shards)]
    key, value = (wrap(copy, x._spec.with_layout(move.target)) for copy, x, move in zip(copies, (key, value), moves))
    saved = _SavedCopies(copies, moves)
    with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
        output = op(query=query, key=key, value=value, **options)
    local = reading.local_of(output)
    if not local.requires_grad:
        return output
    return wrap(_GatherAgain.apply(local, saved, *[shard.detach() for shard in shards]), output._spec)


def _gather_of(x: DTensor) -> Move:
    """Marked at once, so that its backward is one reduce-scatter."""
    spec, layout = x._spec, x._layout
    axes = tuple(sorted(shardings.axes_of(layout.shardings[-2])))
    target = layout.without_pending().with_sharding(x.ndim - 2, WHOLE)._replace(reduced=axes)
    return between(layout, target, spec.mesh.rank, spec.device, spec.device)  # type: ignore[return-value]


class _Place(NamedTuple):
    """Where in a gathered copy a saved tensor lies."""

    copy: int
    geometry: tuple[Any, ...]


class _SavedCopies:
    """Hooks under which autograd saves a `_Place` for a view of a gathered copy. Hooks in force get all the rest."""

    def __init__(self, copies: Sequence[Tensor], moves: Sequence[Move]) -> None:
        self.moves, self.dtype = moves, copies[0].dtype
        self.indices = WeakKeyDictionary({copy.untyped_storage(): index for index, copy in enumerate(copies)})
        outer: Any = torch_private.saved_tensor_hooks(True) or (_keep, _kept)
        self.outer_pack, self.outer_unpack = outer
        self.copies: list[Tensor] = []
        self.places = self.unread = 0

    def pack(self, tensor: Tensor) -> Any:
        has_storage = type(tensor) is Tensor and tensor.layout is torch.strided
        index = self.indices.get(tensor.untyped_storage()) if has_storage else None
        if index is None or tensor.dtype != self.dtype:
            return self.outer_pack(tensor)
        self.places += 1
        return _Place(index, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def gather(self, shards: Sequence[Tensor]) -> None:
        copies = [move.run(shard.contiguous()) for move, shard in zip(self.moves, shards)]
        self.copies, self.unread = copies if self.places else [], self.places

    def unpack(self, packed: Any) -> Tensor:
        if not isinstance(packed, _Place):
            return self.outer_unpack(packed)
        tensor = self.copies[packed.copy].as_strided(*packed.geometry)
        self.unread -= 1
        if not self.unread and not torch.is_grad_enabled():  # a double backward comes here again, by another way
            self.copies = []
        return tensor


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _kept(packed: tuple[Tensor, int]) -> Tensor:
    check_unchanged(*packed)
    return packed[0]


class _GatherAgain(torch.autograd.Function):
    """The identity on attention's result. Ranks run different numbers of kernels, and all pass this node once."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, saved: _SavedCopies, *shards: Tensor) -> Tensor:
        ctx.saved = saved
        remember_site(ctx)
        ctx.save_for_backward(*shards)
        return output.detach()  # autograd forbids writing to a view that a custom function returns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.saved.gather(ctx.saved_tensors)
        return gradient, None, None, None
