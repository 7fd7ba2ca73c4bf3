"""The objects in a state, such as modules and optimizers: taking them apart, and filling them again."""
