"""Pickling a DTensor as its local tensor and built-in values, so that `torch.load(weights_only=True)` takes it.

Files on users' disks name `rebuild` and pass it these fields: keep both working.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.base import overlaps
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.text import dtype_name
from shardwise.comm.job import environment
from shardwise.comm.mesh import rank_device
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.layout import Layout
from shardwise.layout.sharding import Factor
from shardwise.tensor.core import aliasing, history, reading, rebinding
from shardwise.tensor.core.spec import make_spec
from shardwise.tensor.dtensor import DTensor, as_sparse, implements


class _Opened(NamedTuple):
    """A tensor that `rebuild` has made."""

    span: tuple[int, int]  # in the storage of the shard that it is, or is a copy of
    copy: int | None  # the address of its own storage, if it is a copy
    cell: weakref.ref[aliasing.Cell]


_opened: weakref.WeakKeyDictionary[Any, list[_Opened]] = weakref.WeakKeyDictionary()  # by that storage


@implements("__reduce_ex__")
def reduce(tensor: DTensor, protocol: int) -> tuple[Any, ...]:
    spec, local = tensor._spec, reading.local_of(tensor)
    mesh, layout = spec.mesh, spec.layout
    fields = {
        "rank": mesh.rank,
        "root": (mesh.device_type, mesh.root.shape, mesh.root.grid.ranks, mesh.root.mesh_dim_names),
        "mesh": (mesh.root_axes, mesh.mesh_dim_names),
        "shape": tuple(layout.shape),
        "cuts": tuple(tuple(map(tuple, sharding)) for sharding in layout.shardings),
        "partial": layout.partial,
        "marked": layout.reduced,
        "strides": tuple(spec.strides),
        "batch_axes": spec.batch_axes,
        "history": int(history.of(tensor)),  # or ranks could open the shards of different steps as one tensor
    }
    if tensor._mirror is not None:  # `torch.save` keeps which tensors share memory, so this leads to the base again
        fields["origin"] = aliasing.origin_of(tensor)._local.detach()
    return rebuild, (local.detach().requires_grad_(local.requires_grad), fields, _portable(tensor._attributes()))


@implements("__copy__")
def shallow_copy(tensor: DTensor) -> DTensor:
    """`copy.copy` gives a new leaf on the same memory. By way of `reduce`, it would not hear of writes."""
    twin = as_sparse(tensor.data).requires_grad_(tensor.requires_grad)
    vars(twin).update(_portable(tensor._attributes()))
    return twin


def rebuild(local: Tensor, fields: dict[str, Any], attributes: dict[str, Any]) -> Tensor:
    device_type, shape, ranks, names = fields["root"]
    if device_type != "meta" and max(ranks) >= (size := _job_size()):
        return _without_its_job(local, fields, len(ranks), size)
    origin = fields.get("origin", local)
    is_with_mesh = local.device.type == device_type  # and not offloaded
    device = rank_device.resolve_saved(local.device if is_with_mesh else torch.device(device_type))
    if is_with_mesh and local.device != device:  # pickled by a rank on another device
        local = local.detach().to(device).requires_grad_(local.requires_grad)
    root = DeviceMesh(device, torch.tensor(ranks, device="cpu").view(shape), mesh_dim_names=names)
    mesh = root._derive(*fields["mesh"])
    shardings = tuple(tuple(Factor(*factor) for factor in sharding) for sharding in fields["cuts"])
    layout = Layout(mesh.grid, fields["shape"], shardings, fields["partial"], fields["marked"])
    spec = make_spec(mesh, layout, fields["strides"], local.dtype, local.device, fields["batch_axes"])
    if (fields["rank"] != mesh.rank and not layout.is_replicated) or local.shape != spec.local_shape:
        raise ShardwiseRuntimeError(
            f"This DTensor was pickled on rank {fields['rank']} and holds that rank's shard, so rank {mesh.rank} "
            "cannot use it. Pickle its full_tensor(), or save it with shardwise.save."
        )
    tensor = as_sparse(aliasing.wrap_exposed(local, spec))  # views that were pickled with it do not share its cell
    history.give(tensor, fields.get("history", 0))
    if origin.layout is torch.strided and origin.numel() and not origin.is_meta:
        _refuse_lost_writes(tensor, origin, local.untyped_storage().data_ptr() if "origin" in fields else None)
    vars(tensor).update(_portable(attributes))
    return tensor


def _refuse_lost_writes(tensor: DTensor, origin: Tensor, copy: int | None) -> None:
    """A view that needed communication comes back as a copy, which nothing keeps equal to its base."""
    cell, (start, stop) = aliasing.cell_of(tensor), overlaps.span_of(origin)
    earlier = _opened.setdefault(origin.untyped_storage(), [])
    for other in earlier:
        if other.copy != copy and start < other.span[1] and other.span[0] < stop and (twin := other.cell()):
            message = (
                f"A tensor of shape {tuple(tensor.shape)} was loaded with one that shared its memory, and one of the "
                "two is a view that needed communication. A write to either would not reach the other. Save the "
                "base alone and take the view again, or write to a clone()."
            )
            rebinding.refuse_writes(cell, twin, message)
            rebinding.refuse_writes(twin, cell, message)
    earlier.append(_Opened((start, stop), copy, weakref.ref(cell)))


def _job_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else environment.rank_and_size()[1]


def _without_its_job(local: Tensor, fields: dict[str, Any], ranks: int, size: int) -> Tensor:
    """One process can use what was whole on its rank, as a plain tensor."""
    is_whole = tuple(local.shape) == tuple(fields["shape"]) and not fields["partial"]
    if is_whole and size == 1:
        return local
    shape = f"{dtype_name(local.dtype)}{list(fields['shape'])}"
    part = "one term of its sum" if fields["partial"] else f"a shard of shape {list(local.shape)}"
    lack = f" It holds only {part}: torch.save never saved the other shards in this file." * (not is_whole)
    raise ShardwiseRuntimeError(
        f"This DTensor, {shape}, was pickled on rank {fields['rank']} of a mesh of {ranks} ranks, and this job has "
        f"{size}.{lack} If every rank wrote a file, open each on its rank, in a job like that one. Next time call "
        "shardwise.save(state, path) on every rank, or torch.save what shardwise.full_state_dict(model) gives rank 0."
    )


def _portable(attributes: dict[str, Any]) -> dict[str, Any]:
    """FSDP's note on a parameter is of one release, and its unit writes it again."""
    return {name: value for name, value in attributes.items() if name not in (*DTensor.__annotations__, "_sharding")}
