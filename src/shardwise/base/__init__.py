"""Errors, the trace, debugging modes, and the private torch names that we use."""
