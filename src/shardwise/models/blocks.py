"""What a model's structure says: which modules are its blocks, and which dim of its inputs counts examples."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn


def usual_batch_dim(model: nn.Module) -> int:
    return int(any(getattr(module, "batch_first", None) is False for module in model.modules()))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The entries of the outermost lists of layers: the units of sharding and of recomputation."""
    return list(dict.fromkeys(_blocks(model)))


def _blocks(module: nn.Module, is_listed: bool = False) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    has_forward = type(module).forward is not nn.Module.forward
    if is_listed and has_forward and not _wraps_blocks(module):
        if any(parameter.ndim > 1 for parameter in module.parameters()):
            yield module
    elif not isinstance(module, nn.ModuleDict) or not is_listed:
        for child in module.children():
            yield from _blocks(child, is_list)


def _wraps_blocks(module: nn.Module) -> bool:
    """Whether `module` only wraps a list of like blocks, as a whole transformer inside a `Sequential` does."""
    for child in module.children():
        if isinstance(child, nn.ModuleList) and len(child) > 1 and len(set(map(type, child))) == 1:
            inside = sum(p.numel() for p in child.parameters())
            return any(True for _ in child[0].children()) and inside > 0.9 * sum(p.numel() for p in module.parameters())
    return False
