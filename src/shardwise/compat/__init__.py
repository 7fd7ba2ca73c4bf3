"""For programs written against PyTorch's DTensor: converters, and its helpers on top of ours."""
