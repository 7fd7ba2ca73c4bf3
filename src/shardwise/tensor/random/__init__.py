"""Random numbers that are the same however a tensor is laid out."""

from shardwise.tensor.random import operators  # noqa: F401  # registers them
