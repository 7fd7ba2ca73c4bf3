"""Running some of a stack's experts alone.

A *stack* keeps each kind of weight in one parameter whose first dim counts the experts. It is called with tokens, the
experts that each has chosen and their weights, and returns each token's weighted sum.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn


def with_experts(module: nn.Module, kind: type[nn.Module], parameters: Mapping[str, Tensor], total: int) -> nn.Module:
    """A shallow copy of `module`, of class `kind`, that has `parameters` in place of its `total` experts.

    `base/swapping.py` would not do, as a swap ends with the call. A forward that checkpoints `self.expert(0, rows)`
    runs that again in backward, where expert 0 must still be this rank's first. And PEFT's LoRA gives the module a
    class whose properties hide the parameters.
    """
    state = {name: value for name, value in vars(module).items() if name != "forward"}
    counts = [name for name, value in state.items() if type(value) is int and value == total]
    counts = [name for name in counts if "expert" in name.lower()] or counts
    copy = object.__new__(kind)
    vars(copy).update(state, **parameters, **dict.fromkeys(counts, len(next(iter(parameters.values())))))
    return copy
