"""Running the steps of a redistribution on local tensors, differentiably."""
