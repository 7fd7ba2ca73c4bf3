"""Between local tensors and distributed ones."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import checks, formats, shardable, transforms
from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.base.lowering import phase
from shardwise.base.scope import Scope, moves_tensor, scoped
from shardwise.comm.job.caller import remember_site
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.comm.redistribute import graph_ops
from shardwise.comm.redistribute.moves import Move, between
from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout, Shape
from shardwise.layout.placements import CustomShard, Placement, Shard, normalize, to_layout
from shardwise.tensor.api import closures, mirror_shard
from shardwise.tensor.compile import loans
from shardwise.tensor.compile.nodes import one_node
from shardwise.tensor.core import aliasing, forks, history, own_batches, reading
from shardwise.tensor.core.meshes import given_or_current
from shardwise.tensor.core.spec import Spec, dense_strides, make_spec, memory_order
from shardwise.tensor.dtensor import DTensor, implements


@implements("_from_local", staticmethod)
@one_node
def from_local(
    local: Tensor,
    mesh: DeviceMesh | None,
    placements: Sequence[Placement] | None,
    run_check: bool,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
    grad_placements: Sequence[Placement] | None,
) -> DTensor:
    if isinstance(local, DTensor) or not isinstance(local, Tensor):
        raise ShardwiseTypeError(
            f"from_local takes this rank's shard as a plain tensor, and got a {type(local).__name__}. "
            "To change the layout of a DTensor, call its redistribute."
        )
    shardable.check_tensor("The argument of from_local", local)
    checks.expect_flags(run_check=run_check)
    formats.refuse_wrapper("from_local", local)
    local, mesh = mirror_shard.plain(local), given_or_current(mesh)
    # A rank outside the mesh is in none of its collectives, and a compiler runs none while it traces.
    can_ask = mesh.coordinate is not None and not phase.lowering
    shards = order = None  # contiguous, unless the ranks compare their strides: all must give the result the same ones
    if stride is not None:
        checks.expect_sizes("stride", stride)
    if shape is not None:
        checks.expect_sizes("shape", shape)
        layout = to_layout(placements, mesh.grid, shape)
        if run_check and can_ask:
            _shards(local, mesh)
    else:
        checked = normalize(placements, mesh.grid, local.shape)
        shards = _shards(local, mesh) if can_ask and (run_check or _tell_something(checked, local.ndim)) else None
        layout = _layout_of_shards(tuple(local.shape), mesh, checked, shards)
        order = _memory_order(shards or [_Shard(tuple(local.shape), local.stride())])
        if graph_ops.is_being_traced(local) and any(layout.shardings):
            check = functools.partial(_check_assumed_layout, mesh, checked, layout)
            graph_ops.record("check_sizes", (mesh.key, layout), check, local.detach(), (0,), local.device)
    if mesh.coordinate is None:
        local = local.flatten()[:0]
    elif local.shape != layout.local_shape(mesh.coordinate):
        raise ShardwiseValueError(
            f"Rank {mesh.rank} passed a shard of shape {tuple(local.shape)}, but {list(placements or ())} gives it "
            f"{layout.local_shape(mesh.coordinate)} of a tensor of shape {layout.shape}. Split the tensor as "
            "torch.chunk does, or leave out shape= and use plain Shard placements to keep ragged shards."
        )
    if stride is not None and len(stride) != len(layout.shape):
        raise ShardwiseValueError(f"stride={tuple(stride)} does not fit a tensor of shape {layout.shape}.")
    if local.device != mesh.device and not local.is_meta:
        local = local.to(mesh.device)
    # An object of its own, so that `requires_grad_` and `.grad` of the result leave the caller's tensor alone.
    local = local.view_as(local) if transforms.tracks(local) else local.detach()
    if run_check:
        local = _first_replica(local, mesh, layout)
    if stride is None and layout.is_replicated and mesh.coordinate is not None:
        stride = local.stride()
    strides = dense_strides(layout.shape, order) if stride is None else tuple(stride)
    spec = make_spec(mesh, layout, strides, local.dtype, local.device)
    given = local
    if transforms.tracks(local):
        if grad_placements is not None:
            local = _regraded(local, _between(spec, layout.dual(), _gradient_layout(spec, grad_placements)))
        if any(op != "sum" for _, op in layout.partial):
            local = _as_term(local, spec)
    tensor = aliasing.wrap_exposed(local, spec)
    if local is not given:
        forks.guard(given, local, tensor)
    return history.numbered(tensor) if shards else tensor


@implements("_to_local")
def to_local(tensor: DTensor, grad_placements: Sequence[Placement] | None) -> Tensor:
    return _handed_over(tensor, differentiable_shard(tensor, grad_placements))


def _handed_over(tensor: DTensor, local: Tensor) -> Tensor:
    """For the user, who may write to it."""
    if tensor._mirror is None:
        return local
    if phase.lowering:
        loans.read_only(tensor)
        return local
    return mirror_shard.following(aliasing.view_of(tensor, tensor._local, tensor._spec), local)


def differentiable_shard(tensor: DTensor, grad_placements: Sequence[Placement] | None) -> Tensor:
    """`to_local`, for a caller that passes a write to a mirror on by itself."""
    if grad_placements is None and own_batches.is_tracked(tensor) and own_batches.is_gathered(tensor):
        return own_batches.read_averaging(tensor, differentiable_shard, tensor.placements)
    spec, local = tensor._spec, reading.local_of(tensor)
    aliasing.lend(tensor)
    if not torch.is_grad_enabled():
        return local
    if not transforms.tracks(local):
        return local.detach()  # an object of its own, as in `from_local`
    averaged = spec.layout.mesh.size(axis for axis, op in spec.layout.partial if op == "avg")
    if averaged > 1:  # undoes `_Term`, so that a round trip keeps the gradient
        local = _regraded(local, lambda gradient: gradient * averaged)
    if grad_placements is not None or spec.layout.reduced:
        local = _regraded(local, _between(spec, _gradient_layout(spec, grad_placements), spec.layout.dual()))
    elif spec.layout.is_replicated:
        return local
    if local is not tensor._local:
        forks.guard(tensor._local, local, tensor)
    return closures.note_shard(local, spec if grad_placements is None else None)


@implements("_full_tensor")
@moves_tensor
def full_tensor(tensor: DTensor, grad_placements: Sequence[Placement] | None) -> Tensor:
    if grad_placements is None and own_batches.is_tracked(tensor):
        return own_batches.read_averaging(tensor, full_tensor, None)
    spec = tensor._spec
    target = Layout.replicated(spec.layout.mesh, spec.shape)
    if grad_placements is not None:
        target = _gradient_layout(spec.with_layout(target), grad_placements).dual()
    move = between(spec.layout, target, spec.mesh.rank, spec.device, spec.device)
    local = reading.local_of(tensor)
    if not transforms.tracks(local):
        local = local.detach()  # or `full_tensor().requires_grad_()` of a replica would change the DTensor
    may_have_graph = local.requires_grad or transforms.has_levels()
    is_gradient_shared = grad_placements is None and may_have_graph and not spec.batch_axes
    if move:
        local = aliasing.moved(tensor, move, local)
    if move and grad_placements is not None:
        closures.note_shard(local, None)
    if is_gradient_shared:
        local = history.leaving(local if move else local.view_as(local), tensor, spec.mesh)
    if move and not move.aliases:
        return local
    aliasing.lend(tensor)
    return _handed_over(tensor, local)


def _gradient_layout(spec: Spec, placements: Sequence[Placement] | None) -> Layout:
    """The layout that the user declares for the gradient of a local tensor, which has that tensor's shape."""
    layout = spec.layout
    if placements is None:
        return layout.without_pending()
    declared = normalize(placements, layout.mesh, layout.shape)
    if [getattr(p, "dim", None) for p in declared] != [getattr(p, "dim", None) for p in spec.placements]:
        raise ShardwiseValueError(
            f"grad_placements={list(declared)} does not fit the local tensor of {list(spec.placements)}: a gradient "
            "has its tensor's shape, so it has the same Shard placements, and Replicate() or Partial() elsewhere."
        )
    return layout.without_pending()._replace(partial=to_layout(declared, layout.mesh, layout.shape).partial)


class _Shard(NamedTuple):
    shape: Shape
    strides: Shape


def _tell_something(placements: tuple[Placement, ...], ndim: int) -> bool:
    """Whether the other ranks' shards bear on the result: by their sizes, or by their memory order."""
    return any(not p.is_replicate() if ndim > 1 else type(p) is Shard for p in placements)


@scoped(lambda local, mesh: Scope(mesh=mesh))
def _shards(local: Tensor, mesh: DeviceMesh) -> list[_Shard]:
    """Every rank's, in the order of the mesh."""
    mine = json.dumps([str(local.dtype), local.shape, local.stride()])
    heard = [json.loads(message) for message in mesh.everyone.exchange(mine.encode(), "of sizes in from_local")]
    dtypes = {rank: dtype for rank, (dtype, _, _) in zip(mesh.grid.ranks, heard)}
    if len(set(dtypes.values())) > 1:
        raise ShardwiseValueError(
            f"The shards do not form one tensor. Their dtypes, by rank, are {dtypes}. Cast them to one dtype first."
        )
    return [_Shard(tuple(shape), tuple(strides)) for _, shape, strides in heard]


def _memory_order(shards: list[_Shard]) -> list[int] | None:
    """That of the first shard which shows the most of it."""
    return memory_order(*max(shards, key=lambda shard: (0 not in shard.shape, sum(n > 1 for n in shard.shape))))


def _layout_of_shards(
    mine: Shape, mesh: DeviceMesh, placements: tuple[Placement, ...], shards: list[_Shard] | None
) -> Layout:
    """Without `shards`, they count as equal."""
    grid = mesh.grid
    axes = [tuple(axis for axis, p in enumerate(placements) if p.is_shard(dim)) for dim in range(len(mine))]
    custom = {p.dim: shardings.as_one_factor(p.cut).size for p in placements if isinstance(p, CustomShard)}
    if shards is None:
        shape = [custom.get(dim, size * grid.size(axes[dim])) for dim, size in enumerate(mine)]
        return to_layout(placements, grid, shape)
    shapes = {rank: shard.shape for rank, shard in zip(grid.ranks, shards)}
    sizes: list[dict[int, int]] = [{} for _ in mine]  # of each dim's shards, by position
    for rank, shard in shapes.items():
        positions = [grid.index(grid.coordinate(rank) or (), sharded_by) for sharded_by in axes]
        if shard != tuple(known.setdefault(*at) for known, *at in zip(sizes, positions, shard)) or len(shard) != len(
            mine
        ):
            raise ShardwiseValueError(
                f"The shards do not form one tensor under {list(placements)}. Their shapes, by rank, are {shapes}. "
                "Shards may differ only in the length of a sharded dim, and replicas must be equal in shape."
            )
    lengths = [[known[position] for position in sorted(known)] for known in sizes]
    layout = to_layout(placements, grid, [sum(along) for along in lengths])
    for dim, sharded_by in enumerate(axes):
        if sharded_by and dim not in custom:
            layout = layout.with_sharding(dim, shardings.from_sizes(lengths[dim], sharded_by))
    return layout


def _check_assumed_layout(
    mesh: DeviceMesh, placements: tuple[Placement, ...], assumed: Layout, local: Tensor
) -> Tensor:
    asks = mesh.coordinate is not None and any(type(p) is Shard for p in placements)
    found = _layout_of_shards(tuple(local.shape), mesh, placements, _shards(local, mesh) if asks else None)
    if any(len(set(map(runs.length, factor.shards))) > 1 for sharding in found.shardings for factor in sharding):
        raise ShardwiseValueError(
            f"Under torch.compile, from_local takes the shards to be equal, making a tensor of shape {assumed.shape}, "
            f"but they make one of shape {found.shape}. Pass shape=, or call from_local outside the compiled code."
        )
    return local.new_empty(0)


@scoped(lambda local, mesh, layout: Scope(mesh=mesh))
def _first_replica(local: Tensor, mesh: DeviceMesh, layout: Layout) -> Tensor:
    axes = tuple(axis for axis in range(mesh.ndim) if axis not in layout.sharded_axes + layout.partial_axes)
    if not axes or mesh.coordinate is None:
        return local
    if transforms.follows(local):
        raise transforms.refusal("the broadcast of from_local(run_check=True)", "Leave out run_check.")
    local = local.clone()
    mesh.group(axes).broadcast(local.detach(), 0)
    return local


def _between(spec: Spec, arriving: Layout, leaving: Layout) -> Move | None:
    return between(arriving, leaving, spec.mesh.rank, spec.device, spec.device)


def _regraded(local: Tensor, change: Callable[[Tensor], Tensor] | None) -> Tensor:
    """An alias whose gradient passes through `change`. Its writes need `forks.guard`."""
    if change is None:
        return local.view_as(local)
    if transforms.is_active():
        return transforms.changing_gradient(local, change)
    return _Regrade.apply(local, change)


def _as_term(local: Tensor, spec: Spec) -> Tensor:
    if not transforms.is_active():
        return _Term.apply(local, spec)
    partial = spec.layout.partial
    if (others := {op for _, op in partial} - {"sum", "avg"}) and local.is_floating_point():
        raise transforms.refusal(f"Partial({min(others)!r})", "Shard the terms along a new dim, and reduce that dim.")
    count = spec.mesh.grid.size(axis for axis, op in partial if op == "avg")
    return transforms.changing_gradient(local, lambda gradient: gradient / count)


class _Regrade(torch.autograd.Function):
    """The identity, with a gradient that is changed, as from one layout to another."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.change = change
        remember_site(ctx)
        return local.detach()  # autograd forbids writing to a view that a custom function returns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.change(gradient), None


class _Term(torch.autograd.Function):
    """Makes a local tensor one term of an avg, max, min or product.

    Inside, every Partial has the gradient of its total, as a sum does. Here that becomes the term's.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec) -> Tensor:
        ctx.spec = spec
        if any(op not in ("sum", "avg") for _, op in spec.layout.partial):
            ctx.save_for_backward(local)
        return local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        mesh, layout = ctx.spec.mesh, ctx.spec.layout
        if not ctx.saved_tensors or mesh.coordinate is None:
            return gradient / mesh.grid.size(axis for axis, op in layout.partial if op == "avg"), None
        (local,), axes = ctx.saved_tensors, layout.partial_axes
        # Stack the terms along new dims, one for each axis, and let PyTorch differentiate their reduction.
        stacked = Layout(
            mesh.grid,
            (*(mesh.grid.shape[axis] for axis in axes), *layout.shape),
            (*(shardings.chunked(mesh.grid.shape[axis], mesh.grid, (axis,)) for axis in axes), *layout.shardings),
        )
        gathered = stacked._replace(shardings=(shardings.WHOLE,) * len(axes) + layout.shardings, reduced=axes)
        gather: Any = between(stacked, gathered, mesh.rank, local.device, local.device)
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            total = terms = gather(local[(None,) * len(axes)])
            for _, op in layout.partial:
                total = getattr(torch, _REDUCERS[op])(total, 0)
            (gradients,) = torch.autograd.grad(total, terms, gradient, create_graph=differentiable)
        return gradients[tuple(mesh.coordinate[axis] for axis in axes)], None


_REDUCERS = {"sum": "sum", "avg": "mean", "max": "amax", "min": "amin", "product": "prod"}
