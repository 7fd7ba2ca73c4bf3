"""For programs written against PyTorch's DTensor: converters, and its helpers on top of ours."""

from shardwise.base import patching
from shardwise.compat import arguments  # noqa: F401  Dynamo follows its wrappers, and cannot import them
from shardwise.compat.patches import PATCHES

patching.install(PATCHES)
