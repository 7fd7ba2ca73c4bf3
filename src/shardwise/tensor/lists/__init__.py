"""Operators on lists of tensors, which optimizers and gradient clipping use."""

from shardwise.tensor.lists import operators  # noqa: F401  # registers them
