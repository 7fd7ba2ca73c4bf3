"""Distributed tensors and sharded training for PyTorch, with single-device results."""

from shardwise import moved as _moved
from shardwise import patches as _patches
from shardwise.base.errors import ShardwiseError
from shardwise.base.modes import checked, strict
from shardwise.base.trace import trace
from shardwise.checkpoint.gathering import full_state_dict
from shardwise.checkpoint.loading import load
from shardwise.checkpoint.preemption import should_stop
from shardwise.checkpoint.saving import save
from shardwise.comm.mesh.device_mesh import DeviceMesh, init_device_mesh
from shardwise.debug.explain import explain
from shardwise.fsdp.api import fully_shard
from shardwise.fsdp.module import FSDPModule, UnshardHandle, register_fsdp_forward_method
from shardwise.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from shardwise.fsdp.wrapper import FullyShardedDataParallel
from shardwise.integrations.classes import adapt
from shardwise.integrations.pytorch.converters import from_torch_dtensor, to_torch_dtensor
from shardwise.integrations.pytorch.helpers import (
    CommDebugMode,
    compute_local_shape_and_global_offset,
    implicit_replication,
    register_sharding,
)
from shardwise.launch.spawn import spawn
from shardwise.layout.placements import Partial, Placement, Replicate, Shard
from shardwise.models.data.loader import distribute_loader
from shardwise.models.ep.recognition import register_expert_stack
from shardwise.models.forward_backward import forward_backward
from shardwise.parallel.apply import loss_parallel, parallelize_module
from shardwise.parallel.modules import distribute_module
from shardwise.parallel.prepare import PrepareModuleInput, PrepareModuleInputOutput, PrepareModuleOutput
from shardwise.parallel.styles import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel
from shardwise.planner.dry_run import dry_run
from shardwise.planner.parallelize import parallelize
from shardwise.tensor import self_check as _self_check
from shardwise.tensor.api.factories import empty, full, ones, rand, randn, zeros
from shardwise.tensor.api.local_map import local_map
from shardwise.tensor.api.map_whole import map_whole
from shardwise.tensor.api.placing import distribute_tensor
from shardwise.tensor.api.transfer import transfer
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.ops.random.stream import set_random_mode
from shardwise.tensor.ops.user_rules import register_rule

__all__ = [
    "CPUOffloadPolicy",
    "ColwiseParallel",
    "CommDebugMode",
    "DTensor",
    "DeviceMesh",
    "FSDPModule",
    "FullyShardedDataParallel",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "ParallelStyle",
    "Partial",
    "Placement",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "Replicate",
    "RowwiseParallel",
    "SequenceParallel",
    "Shard",
    "ShardwiseError",
    "UnshardHandle",
    "adapt",
    "checked",
    "compute_local_shape_and_global_offset",
    "distribute_loader",
    "distribute_module",
    "distribute_tensor",
    "dry_run",
    "empty",
    "explain",
    "forward_backward",
    "from_torch_dtensor",
    "full",
    "full_state_dict",
    "fully_shard",
    "implicit_replication",
    "init_device_mesh",
    "load",
    "local_map",
    "loss_parallel",
    "map_whole",
    "ones",
    "parallelize",
    "parallelize_module",
    "rand",
    "randn",
    "register_expert_stack",
    "register_fsdp_forward_method",
    "register_rule",
    "register_sharding",
    "save",
    "set_random_mode",
    "should_stop",
    "spawn",
    "strict",
    "to_torch_dtensor",
    "trace",
    "transfer",
    "zeros",
]

_patches.install()
_moved.keep_old_names()
_self_check.run_if_untested()
