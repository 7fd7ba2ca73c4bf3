"""What a checkpoint is on disk. docs/checkpoints.md specifies it."""
