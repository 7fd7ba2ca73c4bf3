"""Every change that Shardwise makes to another library.

Other libraries look for PyTorch's DTensor, to treat its shards by hand. Ours does not pass for one: to them it is an
ordinary tensor with the global value, which is right wherever they use operators. What is left are the few functions
that reach for memory, or that assume that one rank holds everything. Those are wrapped, and without a sharded tensor
each wrapper only calls the original.
"""

from shardwise.base.patching import Patch

_SAVE_PRETRAINED = "shardwise.integrations.pretrained:save_pretrained", "One rank writes, and needs the others' shards."
_SAVE_FILE = "shardwise.integrations.pretrained:save_file", "It would hold all the gathered weights at once."
_FLATTEN = "shardwise.integrations.pretrained:refuse_shards", "It reads a whole tensor from the address of a shard."
_TO_DLPACK = "shardwise.tensor.raw_memory:to_dlpack", "It takes the wrapper's memory, and there is none."
_SAVE = "shardwise.integrations.stock:refuse_to_save_shards", "It writes the first rank's shards alone."
_GENERATION = (
    "shardwise.integrations.stock:note_generation_batch",
    "It derives sizes as if all ranks were data-parallel.",
)
_OWN_BATCHES = "Each rank gets its own batch, which ranks that share one must not."

PATCHES = [
    Patch("torch:to_dlpack", *_TO_DLPACK),
    Patch("torch.utils.dlpack:to_dlpack", *_TO_DLPACK),
    Patch("safetensors.torch:_flatten_as_ptr", *_FLATTEN),
    Patch(
        "safetensors.torch:_is_complete",
        "shardwise.integrations.pretrained:is_complete",
        "load_model would refuse tied shards, as smaller than their shape.",
    ),
    Patch("safetensors.torch:save_file", *_SAVE_FILE),
    Patch("transformers.modeling_utils:safe_save_file", *_SAVE_FILE),
    Patch("transformers.modeling_utils:PreTrainedModel.save_pretrained", *_SAVE_PRETRAINED),
    Patch("peft.peft_model:safe_save_file", *_SAVE_FILE),
    Patch("peft.peft_model:PeftModel.save_pretrained", *_SAVE_PRETRAINED),
    Patch("diffusers.models.modeling_utils:ModelMixin.save_pretrained", *_SAVE_PRETRAINED),
    Patch("trl.trainer.grpo_config:GRPOConfig.__post_init__", *_GENERATION),
    Patch("trl.trainer.rloo_config:RLOOConfig.__post_init__", *_GENERATION),
    Patch("accelerate.accelerator:save", *_SAVE),
    Patch("accelerate.checkpointing:save", *_SAVE),
    Patch("accelerate.utils.other:safe_save_file", *_SAVE_FILE),
    Patch(
        "accelerate.accelerator:Accelerator.prepare_model", "shardwise.integrations.stock:prepare_model", _OWN_BATCHES
    ),
    Patch(
        "torch.nn.parallel:DistributedDataParallel.__init__", "shardwise.integrations.stock:wrap_in_ddp", _OWN_BATCHES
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
]
