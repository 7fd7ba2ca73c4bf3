"""Expert parallelism: finding stacks of experts, and dealing them out to ranks."""
