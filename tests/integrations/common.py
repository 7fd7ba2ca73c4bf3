"""Ways to spread a model over four ranks."""

import shardwise
from shardwise.models.blocks import blocks_of

LAYOUTS = ["fully_shard", "dp=4", "tp=4", "dp=2,tp=2"]


def spread(model, layout, **options):
    if layout == "fully_shard":
        for block in blocks_of(model):
            shardwise.fully_shard(block, **options)
        return shardwise.fully_shard(model, **options)
    sizes = {name: int(size) for name, size in (part.split("=") for part in layout.split(","))}
    mesh = shardwise.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return shardwise.parallelize(model, mesh, **options)


def lora(model, **options):
    import peft

    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def prompted(model, kind="p-tuning"):
    import peft

    sizes = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3, "encoder_hidden_size": 6}
    is_prefix = kind == "prefix"
    config = (
        peft.PrefixTuningConfig(prefix_projection=True, **sizes) if is_prefix else peft.PromptEncoderConfig(**sizes)
    )
    return peft.get_peft_model(model, config)
