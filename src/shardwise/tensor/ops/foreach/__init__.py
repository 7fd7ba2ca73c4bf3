"""Operators on lists of tensors, which optimizers and gradient clipping use."""

from shardwise.tensor.ops.foreach import operators  # noqa: F401  it registers them
