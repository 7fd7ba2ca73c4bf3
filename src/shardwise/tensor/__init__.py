"""DTensor: dispatch, autograd and PyTorch's other protocols."""

from shardwise.tensor import dtensor  # noqa: F401  first, since it opens the one circle of imports

# isort: split
# These fill in the methods that DTensor declares, and register the rules.
from shardwise.tensor import ops, pickling  # noqa: F401
from shardwise.tensor.api import local, redistribute  # noqa: F401
from shardwise.tensor.dispatch import call  # noqa: F401
