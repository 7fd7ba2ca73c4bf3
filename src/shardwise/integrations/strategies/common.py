"""What the strategies for Lightning's Trainer and for Fabric share.

Lightning thinks of ranks that each run a program of their own. Under Shardwise all ranks run the single-device program
on global tensors, so there is nothing left to gather or to add up. What is left is to start the ranks, to read each
one's rows, and to save shards.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import pickle
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.fabric.utilities.seed import pl_worker_init_function, reset_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from shardwise.base import checks, memory
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.base.memory import HOST
from shardwise.base.text import listed, name_ranks, show_type
from shardwise.checkpoint.state import random_state
from shardwise.comm.collectives import agreement
from shardwise.comm.collectives.group import Group, group_of
from shardwise.comm.job import environment, world
from shardwise.comm.mesh.device_mesh import DeviceMesh, init_device_mesh
from shardwise.integrations.strategies import folders
from shardwise.integrations.strategies.stock import begin_one_program, keep_to_itself, plain
from shardwise.models import first_values
from shardwise.models.data.batches import BatchLayout
from shardwise.models.data.loader import DistributedLoader, with_merged_batches
from shardwise.tensor.dtensor import DTensor

_OF_EQUAL_VALUES = {"mean": torch.mean, "avg": torch.mean, "max": torch.amax, "min": torch.amin}  # give that value


def _running() -> tuple[int, int] | None:
    """The rank and the size of the job, if its ranks exist already."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return environment.rank_and_size() if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def _everyone() -> Group:
    return group_of(tuple(range(dist.get_world_size())), HOST)


class OneProgram:
    """Comes before one of Lightning's two `ParallelStrategy` classes."""

    accelerator: Any
    checkpoint_io: Any
    cluster_environment: Any
    parallel_devices: Any
    _launcher: Any
    _script_launcher: Any

    distributed_sampler_kwargs = None

    def __init__(self, mesh: DeviceMesh | Mapping[str, int] | None = None) -> None:
        is_sizes = isinstance(mesh, Mapping) and all(isinstance(k, str) and checks.is_integer(mesh[k]) for k in mesh)
        if not (is_sizes or isinstance(mesh, DeviceMesh | None)):
            raise ShardwiseTypeError(f"mesh is a DeviceMesh or a dict such as {{'dp': 2, 'tp': 2}}, and not {mesh!r}.")
        super().__init__()
        self._num_nodes = 1
        self._mesh = mesh
        self._layout: BatchLayout | None = None

    # The ranks

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self._num_nodes = count

    @property
    def global_rank(self) -> int:
        return (_running() or [self.cluster_environment.global_rank()])[0]

    @property
    def world_size(self) -> int:
        return (_running() or [self.cluster_environment.world_size()])[-1]

    @property
    def local_rank(self) -> int:
        return environment.local_rank(self.global_rank) if _running() else self.cluster_environment.local_rank()

    @property
    def root_device(self) -> torch.device:
        if isinstance(self._mesh, DeviceMesh):
            return self._mesh.device
        devices, index = self.parallel_devices, self.local_rank
        if index < len(devices):
            return devices[index]
        return HOST if devices[0].type == "cpu" else torch.device(devices[0].type, index)

    @property
    def launcher(self) -> Any:
        return None if _running() and not getattr(self._launcher, "procs", None) else self._launcher

    def _configure_launcher(self) -> None:
        cluster, count = self.cluster_environment, len(self.parallel_devices)
        if not _running():
            cluster.set_global_rank(cluster.node_rank() * count + cluster.local_rank())
            cluster.set_world_size(self.num_nodes * count)
            if not cluster.creates_processes_externally:
                self._launcher = self._script_launcher(cluster, count, self.num_nodes)
        rank_zero_only.rank = self.global_rank

    def setup_environment(self) -> None:
        super().setup_environment()  # type: ignore[misc]
        cluster, count = self.cluster_environment, len(self.parallel_devices)
        if not _running():
            reset_seed()
            job = {"RANK": self.global_rank, "WORLD_SIZE": self.world_size, "LOCAL_RANK": self.local_rank}
            job |= {"LOCAL_WORLD_SIZE": count, "MASTER_ADDR": cluster.main_address, "MASTER_PORT": cluster.main_port}
            os.environ.update({name: str(value) for name, value in job.items()})
        world.join(self.root_device)
        if self.world_size < count:
            raise ShardwiseValueError(
                f"Lightning was given {count} devices, but the job has started with {self.world_size} already, as it "
                "does when the first mesh is made. Start the script with `shardwise run` or torchrun, or pass the "
                "mesh as a dict and lay the model out in configure_model or parallelize_fn."
            )
        rank_zero_only.rank = self.global_rank
        begin_one_program(self)
        self._draw_alike()

    def _draw_alike(self) -> None:
        """The program splits its data and draws its noise on plain tensors, which must agree on all ranks."""
        random_state.take_first_ranks(_everyone(), self.root_device)

    # The model

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh that was given, or else the model's, or else one with `dp` over all ranks."""
        if not isinstance(self._mesh, DeviceMesh):
            if not dist.is_initialized():
                raise ShardwiseRuntimeError("There is no mesh until the ranks run: after fabric.launch(), or in fit.")
            if self._mesh is None and self._layout is not None:
                return self._layout.mesh
            sizes = self._mesh or {"dp": self.world_size}
            if math.prod(sizes.values()) != self.world_size:
                raise ShardwiseValueError(
                    f"The mesh {dict(sizes)} does not fit a job of {self.world_size}. Its sizes must multiply to the "
                    "number of ranks, which is devices * num_nodes, or what the launcher started."
                )
            self._mesh = init_device_mesh(self.root_device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return self._mesh

    def _adopt(self, model: nn.Module, layout: BatchLayout) -> None:
        if layout.mesh.size() != self.world_size or layout.mesh.device.type != self.parallel_devices[0].type:
            raise ShardwiseValueError(
                f"The model is on {layout.mesh}, and the job has {self.world_size} ranks on "
                f"{self.parallel_devices[0].type}. ShardwiseStrategy needs a mesh of all of them."
            )
        if empty := [name for name, x in itertools.chain(model.named_parameters(), model.named_buffers()) if x.is_meta]:
            raise ShardwiseValueError(
                f"{listed(empty)} are on the meta device. After laying the model out, call "
                "shardwise.load(model, path), or call model.to_empty(device=...) and initialize it."
            )
        self._layout = layout
        if self.root_device != HOST:
            model._apply(lambda x: x if isinstance(x, DTensor) else x.to(self.root_device))  # shards may be offloaded
        first_values.take_first_ranks_values(model, layout.mesh)  # for the parts that were not laid out
        self._draw_alike()
        for module in model.modules():
            if hasattr(module, "distributed_available_fn"):  # a metric, which may be older than our patch
                keep_to_itself(module)

    def _rows_of_this_rank(self, loader: Any) -> Any:
        """Any other iterable gives whole batches, the same on every rank."""
        if not isinstance(loader, DataLoader) or isinstance(loader, DistributedLoader):
            return loader
        if self._layout is None:
            raise ShardwiseRuntimeError("The model decides how batches are sharded. Set it up before using the loader.")
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise ShardwiseValueError("ShardwiseStrategy deals out the rows itself. Remove the DistributedSampler.")
        merged = self._merged(loader, self._layout.parts)
        if merged.worker_init_fn is None and int(os.environ.get("PL_SEED_WORKERS", 0)):
            merged.worker_init_fn = pl_worker_init_function  # Lightning would add it later, with this rank
        return DistributedLoader(merged, self._layout)

    def _merged(self, loader: DataLoader[Any], count: int) -> DataLoader[Any]:
        return with_merged_batches(loader, count)

    # Collectives

    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            _everyone().barrier("of a strategy")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if not dist.is_initialized():
            return obj
        obj, is_source = plain(obj), self.global_rank == src
        messages = _everyone().exchange(pickle.dumps(obj) if is_source else b"", "for a strategy's broadcast")
        return obj if is_source else pickle.loads(messages[src])

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not dist.is_initialized():
            return decision
        votes = _everyone().exchange(b"y" * bool(decision), "of a decision")
        return b"" not in votes if all else b"y" in votes

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self.all_reduce(tensor, group, "gather")

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """The global value. Only what describes a rank, such as its speed or memory, can differ and be reduced."""
        if isinstance(tensor, DTensor) or not isinstance(tensor, Tensor) or not dist.is_initialized():
            return plain(tensor)
        ranks = _everyone() if group is None else group_of(tuple(dist.get_process_group_ranks(group)), HOST)
        if not (differing := agreement.dissenters(memory.digest(tensor), ranks, "of a logged value")):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name not in _OF_EQUAL_VALUES:
            raise ShardwiseValueError(
                f"Under ShardwiseStrategy all ranks hold the same global values, so a {name} over them is that value. "
                f"But this {show_type(tensor)} differs on {name_ranks(differing)}. To combine what each rank has "
                "for itself, call torch.distributed."
            )
        heard = ranks.exchange(pickle.dumps(tensor.detach().cpu()), "of logged values")
        values = torch.stack([pickle.loads(data) for data in heard])
        return _OF_EQUAL_VALUES[name](values.double(), 0).to(tensor)  # type: ignore[operator]

    # Checkpoints

    @property
    def _files(self) -> Any:
        """Without a wrapper that would write later."""
        files = self.checkpoint_io
        return getattr(files, "checkpoint_io", None) or files

    def _write(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        write_file = functools.partial(self._files.save_checkpoint, storage_options=storage_options)
        folders.write(checkpoint, self.broadcast(path), write_file, self.broadcast)

    def _read_outline(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        return folders.read_outline(path, functools.partial(self._files.load_checkpoint, weights_only=weights_only))
