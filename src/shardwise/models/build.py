"""What the steps of `parallelize` share. Each dim of the mesh has one step, which adds to this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.mesh import Axes
from shardwise.models.tp.channels import Channels

InputStep = Callable[[str, Tensor], Tensor]


@dataclass
class Build:
    """
    Attributes:
        batch_dim: The dim of the model's inputs that counts examples.
        channels: How data flows through the model as it was before any step. Empty without `tp`.
        claimed: Parameters that an override or an earlier step has laid out. `tp` leaves them alone.
        batch_axes: The axes that cut the batch.
        shard_axes: Parameters rest cut over these, and are gathered for each block's forward and backward.
        replica_axes: Along these the ranks do different work with the same parameters, so gradients are summed.
        summed: Further such axes, for single parameters.
        input_steps: Each gets the name and value of every tensor argument of the model, once the batch is cut, and
            returns its replacement. They must survive `copy.deepcopy`.
    """

    model: nn.Module
    mesh: DeviceMesh
    batch_dim: int
    sequence_parallel: bool
    channels: Channels
    claimed: set[Tensor] = field(default_factory=set)
    batch_axes: Axes = ()
    shard_axes: Axes = ()
    replica_axes: Axes = ()
    summed: dict[Tensor, Axes] = field(default_factory=lambda: defaultdict(tuple))
    input_steps: list[InputStep] = field(default_factory=list)


def usual_batch_dim(model: nn.Module) -> int:
    return int(any(getattr(module, "batch_first", None) is False for module in model.modules()))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The entries of the outermost lists of layers: the units of sharding and of recomputation."""
    return list(dict.fromkeys(_blocks(model)))


def _blocks(module: nn.Module, is_listed: bool = False) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    has_forward = type(module).forward is not nn.Module.forward
    if is_listed and has_forward and not _is_stack(module):
        if any(parameter.ndim > 1 for parameter in module.parameters()):
            yield module
    elif not isinstance(module, nn.ModuleDict) or not is_listed:
        for child in module.children():
            yield from _blocks(child, is_list)


def _is_stack(module: nn.Module) -> bool:
    """Whether `module` only wraps a list of like blocks, as a whole transformer inside a `Sequential` does."""
    for child in module.children():
        if isinstance(child, nn.ModuleList) and len(child) > 1 and len(set(map(type, child))) == 1:
            inside = sum(p.numel() for p in child.parameters())
            return any(True for _ in child[0].children()) and inside > 0.9 * sum(p.numel() for p in module.parameters())
    return False
