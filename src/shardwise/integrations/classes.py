"""`adapt`: subclasses of other libraries' trainers that know a model's mesh."""

from __future__ import annotations

import pkgutil
from typing import Any, TypeVar

from shardwise.base.errors import ShardwiseTypeError

T = TypeVar("T")

# By the package and name of a base class, what goes in front of it. The last that fits counts.
_ADAPTERS = {
    ("accelerate", "Accelerator"): "accelerate:Adapted",
    ("transformers", "Trainer"): "trainer:Adapted",
    ("trl", "DPOTrainer"): "trl:WithReference",
    ("trl", "KTOTrainer"): "trl:WithReference",
    ("trl", "GRPOTrainer"): "trl:Generating",
    ("trl", "RLOOTrainer"): "trl:Generating",
}
_mixed: dict[tuple[type, type], Any] = {}


def adapt(cls: type[T]) -> type[T]:
    """A subclass of `transformers.Trainer`, of any subclass of it, or of `accelerate.Accelerator`, for sharded models.

        trainer = shardwise.adapt(transformers.Trainer)(model, args, train_dataset=data)

    It gives the results of one process whose batch is the rows of all data-parallel ranks. With a model that is not
    distributed, it is the stock class.
    """
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in getattr(cls, "__mro__", ())}
    found = [adapter for base, adapter in _ADAPTERS.items() if base in bases]
    if not found:
        raise ShardwiseTypeError(
            f"adapt takes the class transformers.Trainer, accelerate.Accelerator, or a subclass, and got {cls!r}. "
            "Lightning and Fabric take a ShardwiseStrategy, from shardwise.integrations.lightning or .fabric."
        )
    return mixed_in(pkgutil.resolve_name(f"{__package__}.{found[-1]}"), cls)


adapt.__module__ = "shardwise"  # checkpoints name it


def mixed_in(mixin: type, cls: type[T]) -> type[T]:
    """`cls` with `mixin` in front, under its own name, by which libraries know their classes."""
    if not issubclass(cls, mixin) and (mixin, cls) not in _mixed:
        _mixed[mixin, cls] = type(cls.__name__, (mixin, cls), {"__module__": cls.__module__, "__doc__": cls.__doc__})
    return _mixed.get((mixin, cls), cls)
