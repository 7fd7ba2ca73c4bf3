"""Shardwise beside PyTorch's own distributed tensors. Run `python -m benchmarks`."""
