"""Random numbers that are the same however a tensor is laid out."""

from shardwise.tensor.ops.random import operators  # noqa: F401  it registers them
