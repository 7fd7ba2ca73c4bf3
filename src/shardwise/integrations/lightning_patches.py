"""What Shardwise changes in Lightning and torchmetrics. The wrappers are in `lightning_stock`."""

from shardwise.base.patching import Patch

_WRAPPERS = "shardwise.integrations.lightning_stock"
_SAVE = "It writes the first rank's shards alone."
_FOLDER = f"{_WRAPPERS}:load_file", "It takes a checkpoint for one file."
_ONE_DEVICE = (
    f"{_WRAPPERS}:move_to_device",
    "Metrics must know that the ranks of a parallelized model see the same rows.",
)
_START = f"{_WRAPPERS}:start", "Metrics must know that an earlier strategy's program is over."

PATCHES = [
    Patch(
        "torchmetrics.metric:Metric._wrap_update",
        f"{_WRAPPERS}:wrap_update",
        "A metric would add up the same global values from all ranks.",
    ),
    *(
        patch
        for trainer, fabric in [("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric")]
        for patch in [
            Patch(
                f"{trainer}.core.module:LightningModule.log",
                f"{_WRAPPERS}:log",
                "The first rank alone reads logged values, and a pending sum needs all ranks.",
            ),
            Patch(f"{trainer}.strategies.strategy:Strategy.save_checkpoint", f"{_WRAPPERS}:save_trainer", _SAVE),
            Patch(f"{fabric}.strategies.strategy:Strategy.save_checkpoint", f"{_WRAPPERS}:save_fabric", _SAVE),
            Patch(
                f"{fabric}.plugins.io.torch_io:_atomic_save",
                f"{_WRAPPERS}:save_file",
                "It would move the file into our folder, which would go on opening as the older state.",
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
