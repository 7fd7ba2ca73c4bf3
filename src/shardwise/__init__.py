"""Distributed tensors and sharded training for PyTorch, with single-device results."""
