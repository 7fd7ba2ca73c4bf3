"""Tensor parallelism for any model: a probe finds the layers that pair up."""
