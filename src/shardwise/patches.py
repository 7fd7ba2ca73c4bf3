"""Every change that Shardwise makes to PyTorch and to other libraries, each with its reason.

Other libraries look for PyTorch's DTensor, to treat its shards by hand. Ours does not pass for one: to them it is an
ordinary tensor with the global value, which is right wherever they use operators. What is left are the few functions
that reach for memory, or that assume that one rank holds everything. Those are wrapped, and without a sharded tensor
each wrapper only calls the original.
"""

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise.base import patching, torch_private
from shardwise.base.patching import Patch
from shardwise.checkpoint.state import unset  # noqa: F401  Dynamo follows its wrappers, and cannot import them
from shardwise.comm.job import torch_calls, world
from shardwise.fsdp import latecomers, shown  # noqa: F401  likewise
from shardwise.integrations import attention, free_functions  # noqa: F401  likewise
from shardwise.integrations.pytorch import (  # noqa: F401  likewise
    adam,
    arguments,
    encoder,
    l1_loss,
    muon,
    plain_parameters,
    sparse_steps,
    stages,
)
from shardwise.tensor import pickling
from shardwise.tensor.autograd import edges, functions, module_hooks, transformed  # noqa: F401  likewise
from shardwise.tensor.compile import frames
from shardwise.tensor.core import rebinding, replays, saving  # noqa: F401  likewise
from shardwise.tensor.dtensor import DTensor, SparseDTensor

_kernels = torch.library.Library("aten", "IMPL")


def install() -> None:
    # `Function.apply` bypasses `__torch_function__`, and would record its node on the wrapper, not the local tensor.
    for owner in torch_private.function_apply_owners():
        owner.apply = classmethod(functions.apply)

    # `plain.data = dtensor` would leave a tensor without memory. Plain tensors lack this dispatch key.
    check = torch_private.shallow_copy_operator
    refusing = functools.partial(rebinding.refuse_as_plain_data, torch_private.composite_kernel(check))
    _kernels.impl(check, refusing, "PythonTLSSnapshot")

    # Optimizers and clipping choose their list operators only for the types that these lists name.
    torch_private.optimizer_foreach_types.append(DTensor)
    torch_private.utility_foreach_types.extend([DTensor, SparseDTensor])

    # A plain parameter whose gradient differs by rank would leave each rank with a model of its own.
    register_optimizer_step_pre_hook(plain_parameters.before_step)
    register_optimizer_step_post_hook(plain_parameters.after_step)

    # `F.l1_loss(x, y, weight=w)` would ignore `w`.
    l1_loss.keep_weight()

    # `torch.load` refuses any function that is not listed as safe.
    torch.serialization.add_safe_globals([pickling.rebuild])

    # A rank that waits in `dist.barrier()` would look like a slow one, and a deadlock with it would last half an hour.
    torch_calls.install(world.monitor)

    # After a graph break, Dynamo would try to compile our dispatch and planning.
    frames.hide()

    patching.install(TORCH + LIBRARIES + LIGHTNING)


# PyTorch

_OWN_BATCHES = "Each rank gets its own batch, which ranks that share one must not."
_STATE = "shardwise.integrations.pytorch.state_dicts"
_ARGUMENTS = "shardwise.integrations.pytorch.arguments"
_COLLECTIVES = "torch.distributed._functional_collectives"

_DYNAMO = "shardwise.tensor.compile.dynamo"
_TO_DLPACK = "shardwise.tensor.core.raw_memory:to_dlpack", "It takes the wrapper's memory, and there is none."
_INSERT = (
    "shardwise.fsdp.latecomers:insert",
    "Until the next forward, the new module's gradients would not be averaged.",
)
_ONCE_EACH = "shardwise.fsdp.shown:once_each", "A tied weight would count twice, as a shard and as an unsharded copy."
_REPLAYS = "shardwise.tensor.core.replays"
_UNSEEN_REPLAY = "Ranks could replay different graphs, or one graph on different plain tensors, unnoticed."
_STAGES = "shardwise.integrations.pytorch.stages"
_TOTAL_NORM = (
    f"{_STAGES}:total_norm",
    "Norms on meshes of different ranks would never meet, and a tied weight would count twice.",
)
_SPARSE_STEP = (
    "shardwise.integrations.pytorch.sparse_steps:update",
    "It takes a sparse gradient apart and builds others from its indices, which only a rank's own shard can do.",
)

TORCH = [
    Patch(
        "torch.nn.modules.module:is_traceable_wrapper_subclass",
        "shardwise.tensor.core.rebinding:keep_in_conversions",
        "Module.to would swap a sharded parameter for a new one, and lose its hooks and attributes.",
    ),
    Patch(
        "torch.nn.modules.module:Module._maybe_warn_non_full_backward_hook",
        "shardwise.tensor.autograd.module_hooks:after_registering",
        "The deprecated register_backward_hook puts its hook on a node of the local graph, where it would see shards.",
    ),
    Patch(
        "torch.nn.parameter:_ParameterMeta.__instancecheck__",
        "shardwise.base.formats:is_instance",
        "Code that picks parameters by their subclass, as for an optimizer's groups, would miss the sharded ones.",
    ),
    Patch(
        "torch.autograd:_engine_run_backward",
        "shardwise.tensor.autograd.one_thread:run_backward",
        "With a mesh on an accelerator, backward would make its collectives on two threads, in no fixed order.",
    ),
    Patch(
        "torch.autograd:_engine_run_backward",
        "shardwise.tensor.core.forks:run_backward",
        "After a write to a shard whose gradient is summed, a later use of its DTensor would get a wrong gradient.",
    ),
    *(
        Patch(
            f"torch.autograd{target}",
            f"shardwise.tensor.autograd.edges:{wrapper}",
            "autograd.grad would give a DTensor's GradientEdge only this rank's shard of the gradient.",
        )
        for target, wrapper in (
            (".graph:_get_grad_fn_or_grad_acc", "node_of"),
            (":_engine_run_backward", "run_backward"),
        )
    ),
    Patch(
        "torch.autograd:_engine_run_backward",
        "shardwise.tensor.autograd.edges:with_plain_gradients",
        "A DTensor that is passed as the gradient of a plain output would enter the graph of the local tensors.",
    ),
    Patch(
        "torch.autograd:_engine_run_backward",
        "shardwise.fsdp.latecomers:run_backward",
        "autograd.grad would give each rank its own gradient of a parameter that was added after fully_shard.",
    ),
    *(
        Patch(
            f"torch._functorch.{target}",
            f"shardwise.tensor.autograd.transformed:{wrapper}",
            "torch.func would wrap the DTensor, and must wrap its local tensor.",
        )
        for target, wrapper in {
            "vmap:_add_batch_dim": "add_batch_dim",
            "vmap:_remove_batch_dim": "remove_batch_dim",
            "vmap:is_batchedtensor": "is_batched",
            "eager_transforms:_wrap_for_grad": "at_level",
            "eager_transforms:_unwrap_for_grad": "at_level",
            "eager_transforms:_wrap_functional_tensor": "functionalize",
        }.items()
    ),
    *(
        Patch(
            f"torch._functorch.eager_transforms:{name}",
            "shardwise.tensor.core.saving:saving_whole",
            "torch.func.grad refuses the saved-tensor hooks of a sharded module's forward.",
        )
        for name in ("grad_and_value_impl", "_vjp_with_argnums")
    ),
    Patch(
        "torch.nn.utils.stateless:_functional_call",
        "shardwise.base.transforms:call_functionally",
        "A sharded module would take its plain tensors for new parameters: shard them in place, and cut their graph.",
    ),
    *(
        Patch(f"torch.{graph}.{method}", f"{_REPLAYS}:{method}", _UNSEEN_REPLAY)
        for graph in ("cuda.graphs:CUDAGraph", "xpu.graphs:XPUGraph", "accelerator.graphs:Graph")
        for method in ("capture_begin", "capture_end", "replay", "reset")
    ),
    *(
        Patch(f"torch.cuda.graphs:CUDAGraph.{method}", f"{_REPLAYS}:capture_end", _UNSEEN_REPLAY)
        for method in vars(torch.cuda.CUDAGraph).keys() & {"capture_end_pre"}  # where a newer torch stops capturing
    ),
    Patch("torch:to_dlpack", *_TO_DLPACK),
    Patch("torch.utils.dlpack:to_dlpack", *_TO_DLPACK),
    Patch(
        "torch._dynamo.output_graph:OutputGraph.__init__",
        f"{_DYNAMO}:start_graph",
        "Dynamo would follow the calls that name a layout into our planning.",
    ),
    Patch(
        "torch._dynamo.convert_frame:_compile",
        "shardwise.models.compiling:trace_frame",
        "A block that parallelize has compiled would miss a new hook, and be traced again for a new batch size.",
    ),
    Patch(
        "torch._dynamo.symbolic_convert:InliningInstructionTranslator.build_inline_tracer",
        "shardwise.models.compiling:guard_methods",
        "A block that parallelize has compiled would go on with a method that a class no longer has.",
    ),
    Patch(
        "torch._dynamo.guards:GuardBuilder.get_guard_manager_from_source",
        "shardwise.tensor.compile.guards:manager_of",
        "The guards of a compiled optimizer step would read the wrapper's gradient, and it has none.",
    ),
    Patch(
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        "shardwise.tensor.any_size.runner:compile_graph",
        "The backend would get operators on DTensors, and needs them on local tensors.",
    ),
    Patch(
        "torch._dynamo.variables.higher_order_ops:FlexAttentionHigherOrderVariable.create_wrapped_node",
        "shardwise.tensor.compile.captured:trace_mod",
        "A score or mask function would be traced on DTensors, and runs on plain tensors.",
    ),
    Patch(
        "torch._dynamo.variables.tensor:TensorVariable.call_method",
        f"{_DYNAMO}:call_method",
        "redistribute, to_local and full_tensor would break the graph.",
    ),
    Patch(
        "torch._dynamo.variables.tensor:TensorVariable.dynamic_getattr",
        f"{_DYNAMO}:get_attribute",
        "Reading device_mesh or placements would break the graph.",
    ),
    Patch(
        "torch.nn.parallel:DistributedDataParallel.__init__", "shardwise.integrations.stock:wrap_in_ddp", _OWN_BATCHES
    ),
    Patch(
        "torch.nn.modules.module:Module._load_from_state_dict",
        f"{_STATE}:assign_in_place",
        "load_state_dict(assign=True) would replace sharded parameters, and lose their layouts and ties.",
    ),
    Patch(
        "torch.nn.modules.module:Module.load_state_dict",
        f"{_STATE}:refuse_to_untie",
        "Since the ties stay, load_state_dict(assign=True) would lose one of two values for a tied weight.",
    ),
    Patch(
        "torch.nn.modules.module:Module.to_empty",
        "shardwise.checkpoint.state.unset:to_empty",
        "Buffers that no checkpoint holds would stay garbage after a load, unnoticed. This only takes note of them.",
    ),
    Patch(
        "torch.nn.modules.module:Module._apply",
        "shardwise.checkpoint.state.unset:convert",
        "Such a buffer would be forgotten once the module is cast or moved.",
    ),
    Patch(
        "torch.nn.modules.transformer:TransformerEncoder.forward",
        "shardwise.integrations.pytorch.encoder:forward",
        "In evaluation it zeroes padded positions only if all its tensors are plain.",
        is_forward=True,
    ),
    Patch(
        "torch.optim.optimizer:Optimizer.add_param_group",
        "shardwise.fsdp.shown:add_shards",
        "An optimizer that is built on an unsharded module would get copies of its parameters.",
    ),
    Patch("torch.nn.modules.container:Sequential.insert", *_INSERT),
    Patch("torch.nn.modules.container:ModuleList.insert", *_INSERT),
    Patch(
        "torch.optim._muon:_single_tensor_muon",
        "shardwise.integrations.pytorch.muon:update",
        "Each product of the iteration would communicate, and its bfloat16 sums would drift from one device's.",
    ),
    Patch(
        "torch.optim._muon:Muon.step",
        "shardwise.integrations.pytorch.muon:step",
        "Each parameter group would take collectives of its own, and the work would be balanced only within it.",
    ),
    Patch(
        "torch.optim.adam:adam",
        "shardwise.integrations.pytorch.adam:update",
        "Each of its operators would be dispatched for each parameter, though none of them needs a plan.",
    ),
    Patch("torch.nn.utils.clip_grad:_get_total_norm", *_TOTAL_NORM),
    Patch("torch.nn.utils:get_total_norm", *_TOTAL_NORM),
    Patch("torch.nn.utils:clip_grads_with_norm_", *_ONCE_EACH),
    Patch("torch.optim._functional:sparse_adam", *_SPARSE_STEP),
    Patch("torch.optim.adagrad:_single_tensor_adagrad", *_SPARSE_STEP),
    Patch("torch.nn.utils.clip_grad:_clip_grads_with_norm_", *_ONCE_EACH),
    Patch(
        "torch.amp.grad_scaler:GradScaler._unscale_grads_",
        f"{_STAGES}:unscale",
        "Ranks would miss an overflow on a mesh that they are outside, and step alone.",
    ),
    Patch(
        "torch.optim._adafactor:adafactor",
        f"{_STAGES}:adafactor",
        "It reads each parameter's norm, which ranks outside its mesh do not have.",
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
    *[
        Patch(
            f"torch.distributed.checkpoint.{target}",
            f"shardwise.integrations.pytorch.dcp:{wrapper}",
            "It would save the shards of ranks that have gone different ways as one tensor.",
        )
        for target, wrapper in (
            ("state_dict_saver:_stateful_to_state_dict", "note_state"),
            ("state_dict_saver:_save_state_dict", "refuse_diverged"),
            ("_async_thread_executor:_ThreadBasedAsyncCheckpointExecutor.execute_save", "refuse_diverged"),
            ("_async_process_executor:_ProcessBasedAsyncCheckpointExecutor.execute_save", "refuse_diverged"),
        )
    ],
    Patch(
        "torch.distributed.checkpoint.default_planner:create_default_local_load_plan",
        "shardwise.integrations.pytorch.dcp:name_histories",
        "Ranks that mix up two loaded tensors, or two checkpoints, would go unnoticed.",
    ),
    Patch(
        "torch.distributed.checkpoint.default_planner:flatten_state_dict",
        f"{_STATE}:flatten_parts",
        "It would take a quantized weight for a whole tensor, and keep one rank's shards of it.",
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
    *(
        Patch(f"torch.distributed.pipelining.{target}", f"shardwise.integrations.pytorch.pipelining:{wrapper}", reason)
        for target, wrapper, reason in [
            ("_utils:_TensorMeta.from_tensor", "describe", "The next stage would not learn a DTensor's layout."),
            (
                "stage:PipelineStage._prepare_forward_infra",
                "infer_shapes",
                "Ranks would infer shapes from different garbage.",
            ),
            ("stage:_PipelineStageBase.forward_maybe_with_nosync", "forward", "It would send a DTensor as raw memory."),
            (
                "stage:_PipelineStageBase.backward_maybe_with_nosync",
                "backward",
                "Each microbatch would reduce gradients.",
            ),
            ("stage:_PipelineStageBase.perform_reduce_grad", "reduce_gradients", "Weights would stay gathered."),
        ]
    ),
]

# Hugging Face

_SAVE_PRETRAINED = "shardwise.integrations.pretrained:save_pretrained", "One rank writes, and needs the others' shards."
_SAVE_FILE = "shardwise.integrations.pretrained:save_file", "It would hold all the gathered weights at once."
_FLATTEN = "shardwise.integrations.pretrained:refuse_shards", "It reads a whole tensor from the address of a shard."
_SAVE = "shardwise.integrations.stock:refuse_to_save_shards", "It writes the first rank's shards alone."
_PRETRAINED, _FREE = "shardwise.integrations.pretrained", "shardwise.integrations.free_functions"
_CLASS_NAME = "It would save the name of fully_shard's subclass, which no library can find."
_OPERATIONS = "accelerate.utils.operations"
_GENERATION = (
    "shardwise.integrations.stock:note_generation_batch",
    "It derives sizes as if all ranks were data-parallel.",
)

LIBRARIES = [
    Patch(
        "torchao.prototype.safetensors.safetensors_support:flatten_tensor_state_dict",
        "shardwise.integrations.quantized:flatten_deferred",
        "save_pretrained of a quantized model would refuse the weights that are fetched as they are written.",
    ),
    Patch(
        "torchao.float8.fsdp_utils:precompute_float8_dynamic_scale_for_fsdp",
        "shardwise.integrations.quantized:precompute_scales",
        "It would find no sharded weight, and each gather would take an all-reduce for each weight's scale.",
    ),
    Patch("safetensors.torch:_flatten_as_ptr", *_FLATTEN),
    Patch(
        "safetensors.torch:_is_complete",
        "shardwise.integrations.pretrained:is_complete",
        "load_model would refuse tied shards, as smaller than their shape.",
    ),
    Patch("safetensors.torch:save_file", *_SAVE_FILE),
    Patch(
        "transformers.modeling_utils:AttentionInterface.__getitem__",
        "shardwise.integrations.attention:look_up",
        "A fused attention kernel would get all rows and heads on every rank.",
    ),
    Patch("transformers.modeling_utils:safe_save_file", *_SAVE_FILE),
    Patch("transformers.modeling_utils:PreTrainedModel.save_pretrained", *_SAVE_PRETRAINED),
    Patch(
        "peft.tuners.tuners_utils:BaseTuner.inject_adapter",
        "shardwise.integrations.adapters:inject",
        "Ranks that are seeded apart would make different adapters.",
    ),
    Patch(
        "peft.tuners.lora.model:LoraModel.add_weighted_adapter",
        "shardwise.integrations.adapters:combine",
        "It would assign a DTensor to the .data of a plain parameter.",
    ),
    Patch("peft.peft_model:safe_save_file", *_SAVE_FILE),
    Patch("peft.peft_model:PeftModel.save_pretrained", *_SAVE_PRETRAINED),
    Patch("diffusers.models.modeling_utils:ModelMixin.save_pretrained", *_SAVE_PRETRAINED),
    Patch(
        "diffusers.pipelines.pipeline_utils:_fetch_class_library_tuple", f"{_PRETRAINED}:name_component", _CLASS_NAME
    ),
    Patch(
        "diffusers.modular_pipelines.modular_pipeline:_fetch_class_library_tuple",
        f"{_PRETRAINED}:name_component",
        _CLASS_NAME,
    ),
    Patch("diffusers.configuration_utils:ConfigMixin.to_json_string", f"{_PRETRAINED}:name_in_config", _CLASS_NAME),
    Patch("peft.peft_model:PeftModel._get_base_model_class", f"{_PRETRAINED}:base_class", _CLASS_NAME),
    Patch(
        "huggingface_hub.serialization._torch:save_torch_state_dict",
        f"{_PRETRAINED}:refuse_pickled_shards",
        "With safe_serialization=False it would write one rank's shards.",
    ),
    Patch(
        f"{_OPERATIONS}:recursively_apply",
        f"{_FREE}:apply_to_tensors",
        "gather and reduce would count a global value once for each rank.",
    ),
    Patch(f"{_OPERATIONS}:_gpu_gather_object", f"{_FREE}:gather_object", "It would repeat the list for each rank."),
    Patch(
        f"{_OPERATIONS}:PartialState",
        f"{_FREE}:state",
        "broadcast would do nothing where Accelerate is told that it runs in one process.",
    ),
    Patch("trl.trainer.grpo_config:GRPOConfig.__post_init__", *_GENERATION),
    Patch("trl.trainer.rloo_config:RLOOConfig.__post_init__", *_GENERATION),
    Patch("accelerate.accelerator:save", *_SAVE),
    Patch("accelerate.checkpointing:save", *_SAVE),
    Patch(
        "accelerate.accelerator:save_accelerator_state",
        "shardwise.integrations.stock:save_state",
        "It would leave an earlier run's shards in the folder, which would be loaded in place of its state.",
    ),
    Patch("accelerate.utils.other:safe_save_file", *_SAVE_FILE),
    Patch(
        "accelerate.accelerator:Accelerator.prepare_model", "shardwise.integrations.stock:prepare_model", _OWN_BATCHES
    ),
    Patch(
        "transformers.trainer:Trainer._save",
        "shardwise.integrations.stock:save_weights",
        "Only the first rank would call save_pretrained.",
    ),
    Patch(
        "transformers.trainer:Trainer._save_optimizer_and_scheduler",
        "shardwise.integrations.stock:save_optimizer",
        "It writes the first rank's shards alone.",
    ),
    Patch(
        "transformers.trainer:Trainer._load_optimizer_and_scheduler",
        "shardwise.integrations.stock:load_optimizer",
        "It must find the shards again.",
    ),
    Patch(
        "transformers.trainer_jit_checkpoint:JITCheckpointCallback.set_trainer",
        "shardwise.integrations.stock:watch_for_pre_emption",
        "After SIGTERM each rank would save when its own timer ends, and shards must be saved by all at once.",
    ),
]

# Lightning and torchmetrics

_STRATEGIES = "shardwise.integrations.strategies.stock"
_FIRST_SHARDS = "It writes the first rank's shards alone."
_FOLDER = f"{_STRATEGIES}:load_file", "It takes a checkpoint for one file."
_ONE_DEVICE = (
    f"{_STRATEGIES}:move_to_device",
    "Metrics must know that the ranks of a parallelized model see the same rows.",
)
_START = f"{_STRATEGIES}:start", "Metrics must know that an earlier strategy's program is over."

LIGHTNING = [
    Patch(
        "torchmetrics.metric:Metric._wrap_update",
        f"{_STRATEGIES}:wrap_update",
        "A metric would add up the same global values from all ranks.",
    ),
    *(
        patch
        for trainer, fabric in [("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric")]
        for patch in [
            Patch(
                f"{trainer}.core.module:LightningModule.log",
                f"{_STRATEGIES}:log",
                "The first rank alone reads logged values, and a pending sum needs all ranks.",
            ),
            Patch(
                f"{trainer}.strategies.strategy:Strategy.save_checkpoint", f"{_STRATEGIES}:save_trainer", _FIRST_SHARDS
            ),
            Patch(
                f"{fabric}.strategies.strategy:Strategy.save_checkpoint", f"{_STRATEGIES}:save_fabric", _FIRST_SHARDS
            ),
            Patch(
                f"{fabric}.plugins.io.torch_io:_atomic_save",
                f"{_STRATEGIES}:save_file",
                "It would move the file into our folder, which would go on opening as the older state.",
            ),
            Patch(
                f"{trainer}.trainer.connectors.data_connector:_update_dataloader",
                f"{_STRATEGIES}:rebuild_loader",
                "predict rebuilds a loader from its class, and distribute_loader's takes other arguments.",
            ),
            Patch(f"{trainer}.core.saving:pl_load", *_FOLDER),
            Patch(f"{fabric}.plugins.io.torch_io:pl_load", *_FOLDER),
            Patch(f"{trainer}.strategies.single_device:SingleDeviceStrategy.model_to_device", *_ONE_DEVICE),
            Patch(f"{fabric}.strategies.single_device:SingleDeviceStrategy.module_to_device", *_ONE_DEVICE),
            Patch(f"{trainer}.strategies.strategy:Strategy.setup_environment", *_START),
            Patch(f"{fabric}.strategies.strategy:Strategy.setup_environment", *_START),
        ]
    ),
]
