"""The functions of PyTorch that handle shards or meshes themselves, and know only its own."""

from shardwise.base.patching import Patch

_STATE = "shardwise.compat.state_dicts"
_ARGUMENTS = "shardwise.compat.arguments"
_COLLECTIVES = "torch.distributed._functional_collectives"

PATCHES = [
    Patch(
        "torch.nn.modules.module:Module._load_from_state_dict",
        f"{_STATE}:assign_in_place",
        "load_state_dict(assign=True) would replace sharded parameters, and lose their layouts and ties.",
    ),
    Patch(
        "torch.optim.optimizer:Optimizer._process_value_according_to_param_policy",
        f"{_STATE}:lay_out_optimizer_state",
        "A whole optimizer state would stay whole beside sharded parameters.",
    ),
    Patch(
        "torch.distributed._state_dict_utils:_iterate_state_dict",
        f"{_STATE}:visit_as_distributed",
        "full_state_dict=True would return shards, and staging would gather them.",
    ),
    Patch(
        "torch.distributed._state_dict_utils:_broadcast_tensors",
        f"{_STATE}:shard_after_broadcast",
        "broadcast_from_rank0=True would leave the whole state on every rank.",
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict:_distribute_state_dict",
        f"{_STATE}:shard_full_state",
        "Setting a full state would move all of it to the device, and mix the values of the ranks.",
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict:_load_model_state_dict",
        f"{_STATE}:follow_first_rank",
        "set_state_dict with broadcast_from_rank0=True would hang if the other ranks pass empty dicts.",
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict:_load_optim_state_dict",
        f"{_STATE}:match_unflattened",
        "Setting a full optimizer state would fail with flatten_optimizer_state_dict=True.",
    ),
    Patch(
        "torch.distributed.checkpoint._state_dict_stager:StateDictStager._offload_tensor",
        f"{_STATE}:stage_shard",
        "async_save would copy a DTensor as raw memory with attributes.",
    ),
    Patch(
        "torch.distributed.checkpoint.hf_storage:HuggingFaceStorageWriter.write_data",
        f"{_STATE}:refuse_several_chunks",
        "It keeps one chunk of a tensor for each rank, and would drop the others.",
    ),
    Patch(
        "torch.distributed.tensor._utils:_compute_local_shape_and_global_offset",
        f"{_ARGUMENTS}:with_our_placements",
        "compute_local_shape_and_global_offset would take our Shard for Replicate.",
    ),
    *(
        Patch(
            f"{_COLLECTIVES}:{name}", f"{_ARGUMENTS}:with_our_mesh", "Functional collectives would refuse our meshes."
        )
        for name in ("_resolve_group", "_resolve_group_name", "_expand_group")
    ),
]
