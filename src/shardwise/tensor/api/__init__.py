"""The public functions that make distributed tensors, move them and take them apart."""
