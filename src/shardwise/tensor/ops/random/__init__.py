"""Random numbers for distributed tensors: equal on replicas, and independent across shards."""

from shardwise.tensor.ops.random import operators  # noqa: F401  it registers them
