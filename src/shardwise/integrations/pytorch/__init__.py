"""PyTorch's own DTensor, checkpoints and helpers, with our tensors and meshes."""

from shardwise.integrations.pytorch import dcp  # noqa: F401  it fills in methods of DTensor
