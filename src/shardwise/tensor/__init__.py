"""DTensor: dispatch, autograd and PyTorch's other protocols."""

from shardwise.tensor import dtensor  # noqa: F401  # first: it imports the modules that implement it

# isort: split
from shardwise.tensor import (
    c10d,  # noqa: F401
    dispatch,
    functions,
    lists,  # noqa: F401
    ragged,  # noqa: F401
    random,  # noqa: F401
    rebinding,
)

dispatch.install()
functions.install()
rebinding.keep_parameters_in_conversions()
rebinding.refuse_as_plain_data()
