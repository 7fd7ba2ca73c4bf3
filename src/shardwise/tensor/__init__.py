"""DTensor: dispatch, autograd and PyTorch's other protocols."""
