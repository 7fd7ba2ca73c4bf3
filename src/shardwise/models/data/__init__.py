"""How a distributed model takes its batches, and loaders that make them."""
