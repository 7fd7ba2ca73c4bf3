"""The methods by which `torch.distributed.checkpoint` finds a tensor's shards. Its chunks are solid boxes."""

from __future__ import annotations

import inspect
import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.base import formats
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.checkpoint import divergence
from shardwise.checkpoint.coordinator import Coordinator
from shardwise.comm.job import world
from shardwise.layout import runs
from shardwise.tensor.dtensor import DTensor, implements
from shardwise.tensor.inner import held_by, history, is_mirrored, layout_of, local_of, writing

_noted = threading.local()


class _CoordinatorInGroup(Coordinator):
    """It sends as PyTorch's save does, which may run in a thread with a process group of its own."""

    def __init__(self, group: Any) -> None:
        self._group = dist.group.WORLD if group is None else group
        super().__init__(dist.get_process_group_ranks(self._group))

    def _send(self, data: bytes) -> list[bytes]:
        heard: list[Any] = [None] * self.size
        dist.all_gather_object(heard, data, self._group)
        return heard


def note_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For `refuse_diverged`: the executor of an `async_save` may get only a future of the state."""
    _noted.state = original(*args, **kwargs)
    return _noted.state


def refuse_diverged(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Ranks without a DTensor in their state take part too, if the job has made a mesh."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    state = given.get("state_dict", vars(_noted).pop("state", None))
    if world.is_joined() and not given.get("no_dist") and given.get("use_collectives", True):
        divergence.refuse(dict(_tensors_in(state)), _CoordinatorInGroup(given.get("process_group")))
    return original(*args, **kwargs)


def name_histories(original: Callable[..., Any], state_dict: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
    """`_chunks_to_load` does not hear what a tensor is called, nor of which save, and gives all the same history."""
    plan = original(state_dict, metadata, *args, **kwargs)
    _refuse_gaps(state_dict, metadata, plan)
    save = getattr(metadata.storage_meta, "save_id", None)
    writers = _count_writers(metadata)
    for name, target in state_dict.items():
        if isinstance(target, DTensor) and name in metadata.state_dict_metadata:
            # Without collectives each rank's save has an id of its own, and lists only that rank's chunks.
            chunks = getattr(metadata.state_dict_metadata[name], "chunks", ())
            is_joint = len(chunks) > 1 and sum(math.prod(chunk.sizes) for chunk in chunks) == target.numel()
            # Each replica may have made its own save too, as the hosts of an HSDP job do on their own disks.
            grid, axes = layout_of(target).mesh, layout_of(target).sharded_axes
            is_the_only = grid.size(axes) == len(grid.ranks) or writers >= len(grid.ranks)
            history.fill(target, f"{save} {name}" if is_joint and is_the_only else name)
    return plan


def _refuse_gaps(state: Any, metadata: Any, plan: Any) -> None:
    """PyTorch reads what a checkpoint has of a tensor, and leaves the rest as it was."""
    read: Counter[str] = Counter()
    for item in plan.items:
        read[item.dest_index.fqn] += math.prod(item.lengths)
    for name, target in state.items():
        if isinstance(target, DTensor):
            wanted = sum(math.prod(chunk.sizes) for chunk in _chunks(target))
        else:
            wanted = target.numel() if type(target) in (Tensor, torch.nn.Parameter) and world.is_joined() else 0
        if name in metadata.state_dict_metadata and read[name] < wanted:
            raise ShardwiseRuntimeError(
                f"The checkpoint holds only a part of {name!r}, and lacks some that this rank needs. A save with "
                "no_dist=True, or in a smaller process group, writes only its own ranks' shards. Save on all ranks."
            )


def _count_writers(metadata: Any) -> int:
    """The ranks that have files in a checkpoint, which PyTorch calls `__RANK_NUMBER.distcp`. At most 1 if unknown."""
    places = metadata.storage_data.values() if isinstance(metadata.storage_data, Mapping) else ()
    return len({str(getattr(place, "relative_path", "")).rpartition("_")[0] for place in places})


def _tensors_in(value: Any, *path: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        for index, part in enumerate(formats.parts(value)):
            yield ".".join(map(str, (*path, index) if index else path)), part
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, *path, key)


def _chunks(tensor: DTensor) -> list[Any]:
    """One for each combination of runs. An empty shard has none: at its neighbour's offset, it would hide that one."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    coordinate = tensor.device_mesh.coordinate
    if layout_of(tensor).partial:
        raise ShardwiseRuntimeError(
            f"torch.distributed.checkpoint cannot take a tensor that is {tensor.placements}: no rank holds its values. "
            "Redistribute it to Shard or Replicate, or use shardwise.save and shardwise.load."
        )
    if coordinate is None:
        return []
    held = layout_of(tensor).runs(coordinate) if tensor.numel() else [[(0, size)] for size in tensor.shape]
    return [
        ChunkStorageMetadata(torch.Size(start for start, _ in box), torch.Size(stop - start for start, stop in box))
        for box in itertools.product(*held)
    ]


@implements("__create_write_items__")
def _write_items(tensor: DTensor, fqn: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(local_of(tensor))
    return [
        WriteItem(
            MetadataIndex(fqn, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in _chunks(tensor)
    ]


@implements("__create_chunk_list__")
def _chunks_to_load(tensor: DTensor) -> list[Any]:
    if is_mirrored(tensor):
        raise ShardwiseRuntimeError(
            "torch.distributed.checkpoint cannot load into a view that needed communication. Load into its base."
        )
    with writing(tensor):  # PyTorch writes later and calls nothing after it, but nothing reads the tensor until then
        history.fill(tensor, "")
        return _chunks(tensor)


@implements("__get_tensor_shard__")
def _chunk_at(tensor: DTensor, index: Any) -> Tensor:
    local, coordinate = held_by(tensor).detach(), tensor.device_mesh.coordinate
    if not tensor.numel() or coordinate is None:
        return local
    for dim, (held, offset) in enumerate(zip(layout_of(tensor).runs(coordinate), index.offset or ())):
        local = local.narrow(dim, runs.count_below(held, offset), dict(held)[offset] - offset)
    return local
