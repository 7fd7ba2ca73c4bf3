"""Autograd's surface on a DTensor. The graph itself is on the local tensors."""
