"""What kernels share that index a sharded dim: each rank serves the indices that it holds."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.rules.form import Label, Site

# Raises what the operator raises for an index outside the dim, and returns the index counted from the front.
Bounds = Callable[[Tensor, int], Tensor]


def wrapping(index: Tensor, size: int) -> Tensor:
    """As in `x[index]`, where negative indices count from the end."""
    _stretched(index, size)[index.reshape(-1)]
    return torch.where(index < 0, index + size, index)


def selecting(index: Tensor, size: int) -> Tensor:
    _stretched(index, size).index_select(0, index.reshape(-1))
    return index


def gathering(index: Tensor, size: int) -> Tensor:
    _stretched(index, size).gather(0, index.reshape(-1))
    return index


def _stretched(index: Tensor, size: int) -> Tensor:
    """A dim of the global size that takes no memory. Indexing it checks bounds without waiting for the device."""
    return index.new_zeros((), dtype=torch.bool).expand(size)


def locate(site: Site, label: Label, index: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """`Site.locate`, after a bounds check that fails on every rank alike and names the global size."""
    return site.locate(label, bounds(index, site.sizes[label]))


def entries_held(here: Tensor) -> tuple[Tensor, ...]:
    """The coordinates at which `here` is set. A meta tensor cannot tell, and any answer gives the same shapes."""
    if here.is_meta:
        return (here.new_empty(0, dtype=torch.int64),) * here.ndim
    return here.nonzero(as_tuple=True)


def as_term(picked: Tensor, here: Tensor, trailing: int = 0) -> Tensor:
    """`picked` as this rank's term of a sum, with `trailing` dims after those of `here`.

    What other ranks hold becomes -0.0, the one number that leaves every bit of a sum as it is.
    """
    elsewhere = ~here.to(picked.device)
    return picked.masked_fill_(elsewhere.reshape((*here.shape, *[1] * trailing)), -0.0)
