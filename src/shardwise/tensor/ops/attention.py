"""Attention over a sequence that is sharded, in memory that falls with the number of ranks.

Each rank gathers the keys and values, and attends with its own queries. Autograd would keep the gathered copies of
every layer until backward. Here it keeps only this rank's shards, and backward gathers them again.

Over a wire, long sequences go in groups of heads: the keys of one travel while another attends, and so do their
gradients. Heads are independent, so any kernel serves and no results have to be merged.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import invoke, leaves
from shardwise.base.dispatch_state import without_modes
from shardwise.base.lowering import phase
from shardwise.comm.collectives import background
from shardwise.comm.job.caller import remember_site
from shardwise.comm.mesh.device_mesh import MeshKey
from shardwise.comm.redistribute import graph_ops, transit
from shardwise.comm.redistribute.moves import Move, between
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes
from shardwise.layout.sharding import WHOLE
from shardwise.rules import attention
from shardwise.rules.form import Call, Function, Misfit, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools.arguments import by_name
from shardwise.rules.tools.dtypes import product_dtype
from shardwise.tensor.core import reading
from shardwise.tensor.core.meshes import common_mesh
from shardwise.tensor.core.saving import SavedByPlace
from shardwise.tensor.core.spec import Spec, dense_strides
from shardwise.tensor.dispatch import planning
from shardwise.tensor.dtensor import DTensor, held_by, wrap
from shardwise.tensor.ops.random import compiled
from shardwise.tensor.ops.random.stream import mesh_stream, mode_on

_GROUP_COUNTS = (4, 2)  # the first group's keys have nothing to hide behind
_BACKENDS = {
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}


@rule("scaled_dot_product_attention", always=True)
def attention_with_dropout(call: Call) -> Rule | Function:
    """A fused kernel can draw for its own shard only."""
    fused = _over_sharded_keys(call)
    if not call.dropout_p:
        return fused
    device, spelled_out = call.query.device, by_name(call, attention.spelled_out)
    run = _seeded(call, fused) if isinstance(fused, Rule) else fused  # the latter gathers, and comes back here

    def choose(*args: Any, **kwargs: Any) -> Tensor:
        # Only PyTorch knows whether its kernel takes both kinds of mask.
        fuses = mode_on(device) == "shard" or (call.is_causal and call.attn_mask)
        return (run if fuses else spelled_out)(*args, **kwargs)

    return choose


def _seeded(call: Call, fused: Rule) -> Function:
    """Runs the rule's kernel with a seed for this rank's shard of the result."""

    @functools.cache
    def planned(key: MeshKey) -> tuple[Any, Axes]:
        plan: Any = without_modes(planning.ruled_plan, call, key.mesh, fused)
        chosen = getattr(plan, "plan", plan).solution.choice  # a rank outside the mesh has the first rank's inside
        return plan, tuple(axis for sharding in chosen.values() for axis in shardings.axes_of(sharding))

    def run(*args: Any, **kwargs: Any) -> Tensor:
        operands = leaves((args, kwargs))
        mesh = common_mesh([x._spec for x in operands if isinstance(x, DTensor)], call.op)
        try:
            plan, axes = planned(mesh.key)
        except Misfit:  # of shapes, which the products then report
            return by_name(call, attention.spelled_out)(*args, **kwargs)
        local, kernel = held_by(leaves(operands, DTensor)[0]), plan.function
        if not graph_ops.is_being_traced(local):
            with mesh_stream(mesh, call.query.device, None, axes):
                return plan.run(kernel, invoke, operands, args, kwargs)
        if mesh.size() > 1 and mode_on(local.device) == "shard":  # one rank draws as plain tensors do
            kernel = by_name(call, functools.partial(_in_graph, kernel, compiled.next_seed(mesh, axes, local)))
        return plan.run(kernel, invoke, operands, args, kwargs)

    return run


def _in_graph(kernel: Function, seed: Tensor, **arguments: Any) -> Tensor:
    """The graph will run outside the autocast and the choice of backends that hold now, so it takes them along."""
    tensors = {name: x.to(product_dtype(x)) for name, x in arguments.items() if isinstance(x, Tensor)}
    names, options = list(tensors), {name: x for name, x in arguments.items() if name not in tensors}
    backends = [backend for backend, is_enabled in _BACKENDS.items() if is_enabled()]

    def run(*operands: Tensor) -> Tensor:
        with sdpa_kernel(backends):
            return kernel(**dict(zip(names, operands)), **options)

    shape = _shape_of_result(tensors, options["enable_gqa"])
    return compiled.seeded_call(run, list(tensors.values()), shape, seed)


def _shape_of_result(tensors: dict[str, Tensor], grouped: bool) -> tuple[int, ...]:
    query, value, own = tensors["query"], tensors["value"], 3 if grouped else 2
    return *torch.broadcast_shapes(*(x.shape[:-own] for x in tensors.values())), *query.shape[-own:-1], value.shape[-1]


def _over_sharded_keys(call: Call) -> Rule | Function:
    """The family's own rule serves every other case, and this one too once the keys are whole."""
    plain = attention.attention(call)
    if isinstance(plain, Rule) or not all(x.is_sharded(-2) for x in (call.query, call.key, call.value)):
        return plain
    lean = by_name(call, functools.partial(_attend, call.op, attention.order_of(call)))

    def choose(*args: Any, **kwargs: Any) -> Tensor:
        saves = torch.is_grad_enabled() and torch_private.saved_tensor_hooks_allowed() and not phase.lowering
        return (lean if saves and not transforms.is_active() else plain)(*args, **kwargs)

    return choose


def _attend(
    op: Any, order: Sequence[int] | None, query: DTensor, key: DTensor, value: DTensor, **options: Any
) -> Tensor:
    device = key.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and key.dtype != torch.float64:
        # Cast first, or the kernel would save a cast of the gathered copy.
        key, value = (x.to(torch.get_autocast_dtype(device)) for x in (key, value))  # type: ignore[assignment]
    count = _groups_of_heads(query, key, value, options)
    groups = list(zip(*[_by_heads(x, count) for x in (query, key, value)]))
    moves = [_gather_of(x) for x in groups[0][1:]]
    # Not through `relayout`, whose memo would keep the copies alive for as long as a KV cache holds the shards.
    shards = [[reading.local_of(x).contiguous() for x in pair] for _, *pair in groups]
    arrivals = [[_start(move, shard, count > 1) for move, shard in zip(moves, pair)] for pair in shards]
    saved, outputs = [_Copies(moves, count > 1) for _ in groups], []
    for (queries, *pair), waits, kept in zip(groups, arrivals, saved):
        copies = [wait() for wait in waits]
        key, value = (wrap(copy, x._spec.with_layout(move.target)) for copy, x, move in zip(copies, pair, moves))
        with SavedByPlace().including(copies, kept.on_save, chain=True):
            outputs.append(op(query=queries, key=key, value=value, **options))
    output = outputs[0] if count == 1 else _joined_heads(outputs, groups[0][0]._layout, query._spec, order)
    local = reading.local_of(output)
    if not local.requires_grad:
        return output
    again = _GatherAgain.apply(local, saved, *[shard.detach() for pair in shards for shard in pair])
    return wrap(again, output._spec)


def _start(move: Move, shard: Tensor, overlaps: bool) -> Callable[[], Tensor]:
    return transit.start(move.run, move.transpose, shard) if overlaps else functools.partial(move, shard)


def _groups_of_heads(query: DTensor, key: DTensor, value: DTensor, options: dict[str, Any]) -> int:
    """Into how many equal groups each rank splits its heads. It goes by global sizes, so all ranks choose alike."""
    layout, mask = key._layout, options["attn_mask"]
    mean_bytes = key.numel() * key.itemsize // layout.mesh.size(layout.sharded_axes)
    if not background.is_worth_hiding(mean_bytes // 2, key.device) or key._spec.mesh.coordinate is None:
        return 1
    if options["dropout_p"] or (mask is not None and (mask.requires_grad or math.prod(mask.shape[-3:-2]) > 1)):
        return 1
    axes = shardings.axes_of(layout.shardings[1])
    for x in (query, key, value):
        own = x._layout
        if x.ndim != 4 or x._spec.mesh is not key._spec.mesh or own.partial or own.reduced or own.shardings[3]:
            return 1
        is_even = own.shardings[1] == shardings.chunked(x.shape[1], own.mesh, axes)
        if not is_even or (x.shape[0], own.shardings[0]) != (key.shape[0], layout.shardings[0]):
            return 1
    heads = key.shape[1]
    if value.shape[1] != heads or (query.shape[1] % heads if options["enable_gqa"] else query.shape[1] != heads):
        return 1
    fitting = [count for count in _GROUP_COUNTS if heads % (count * layout.mesh.size(axes)) == 0]
    return next((count for count in fitting if background.is_worth_hiding(mean_bytes // count, key.device)), 1)


def _with_heads(layout: Layout, heads: int) -> Layout:
    sharding = shardings.chunked(heads, layout.mesh, shardings.axes_of(layout.shardings[1]))
    return layout._replace(shape=(layout.shape[0], heads, *layout.shape[2:])).with_sharding(1, sharding)


def _by_heads(x: DTensor, count: int) -> list[DTensor]:
    """Group n has the nth part of each rank's heads. Query, key and value are all renumbered so, and still match."""
    if count == 1:
        return [x]
    spec = x._spec.with_layout(_with_heads(x._layout, x.shape[1] // count))
    return [wrap(part, spec) for part in reading.local_of(x).chunk(count, 1)]


def _joined_heads(outputs: list[DTensor], of_group: Layout, query: Spec, order: Sequence[int] | None) -> DTensor:
    """The inverse of `_by_heads`, laid out as the query is, and with its dims in `order` in memory."""
    order, width = order or range(4), outputs[0].shape[3]
    part, layout = (each._replace(shape=(*each.shape[:3], width)) for each in (of_group, query.layout))
    parts = [reading.local_of(reading.relayout(output, part)).permute(*order) for output in outputs]
    local = torch.cat(parts, order.index(1)).permute(*map(order.index, range(4)))
    return wrap(local, outputs[0]._spec.replace(layout=layout, strides=dense_strides(layout.shape, order)))


def _gather_of(x: DTensor) -> Move:
    """Straight to the reduced state, so that its backward is one reduce-scatter."""
    spec, layout = x._spec, x._layout
    axes = tuple(sorted(shardings.axes_of(layout.shardings[-2])))
    target = layout.without_pending().with_sharding(x.ndim - 2, WHOLE)._replace(reduced=axes)
    return between(layout, target, spec.mesh.rank, spec.device, spec.device)  # type: ignore[return-value]


class _Copies:
    """The gathered keys and values during backward: from `gather` until the last saved view of them has been read."""

    def __init__(self, moves: Sequence[Move], overlaps: bool) -> None:
        self._moves, self._overlaps = moves, overlaps
        self._copies: list[background.Handle[Tensor]] = []
        self._saved = self._unread = 0

    def on_save(self, index: int, saved: Tensor) -> Callable[[], Tensor]:
        self._saved += 1
        return functools.partial(self._read, index)

    def gather(self, shards: Sequence[Tensor]) -> None:
        jobs = [functools.partial(move.run, shard.contiguous()) for move, shard in zip(self._moves, shards)]
        in_background = self._overlaps and not transforms.is_active()
        copies = [
            background.start(job, shards[0].device) if in_background else background.Finished(job()) for job in jobs
        ]
        self._copies, self._unread = copies if self._saved else [], self._saved

    def _read(self, index: int) -> Tensor:
        copy = self._copies[index].wait()
        self._unread -= 1
        # Under `create_graph` the second backward reads them too, and does not pass `_GatherAgain` first.
        if not self._unread and not torch.is_grad_enabled():
            self._copies = []
        return copy


class _GatherAgain(torch.autograd.Function):
    """The identity on attention's result. Ranks run different numbers of kernels, and all pass this node once."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, saved: list[_Copies], *shards: Tensor) -> Tensor:
        ctx.saved = saved
        remember_site(ctx)
        ctx.save_for_backward(*shards)
        return output.detach()  # autograd forbids writing to a view that a custom function returns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        shards = ctx.saved_tensors
        for index in reversed(range(len(ctx.saved))):  # the order in which backward reads them
            ctx.saved[index].gather(shards[2 * index : 2 * index + 2])
        return gradient, None, *[None] * len(shards)
