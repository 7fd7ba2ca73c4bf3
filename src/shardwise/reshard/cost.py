"""The price of a redistribution, for those who choose among several."""

import functools

from shardwise.layout.layout import Layout
from shardwise.reshard.planner import plan


@functools.lru_cache(4096)
def cost(source: Layout, target: Layout) -> float:
    """The elements that a rank receives, on average. It is 0 if and only if no rank communicates."""
    only_slices = all(not have or have == want for have, want in zip(source.shardings, target.shardings))
    if only_slices and source.partial == target.partial and source.mesh == target.mesh:
        return 0  # the solver's most frequent question, answered without a plan
    return sum([step.mean_received() for step in plan(source, target).steps])
