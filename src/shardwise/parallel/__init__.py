"""Tensor, sequence, context and expert parallel styles."""
