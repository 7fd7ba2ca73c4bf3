"""`adapt`: subclasses of other libraries' trainers that know a model's mesh."""

from __future__ import annotations

import functools
import importlib
from typing import TypeVar

from shardwise.base.errors import ShardwiseTypeError

T = TypeVar("T")

# By the package and name of a base class: the module whose `Adapted` goes in front of it. Those later in the table go
# in front of those before.
_ADAPTERS = {
    ("accelerate", "Accelerator"): "accelerate",
    ("transformers", "Trainer"): "trainer",
    ("trl", "GRPOTrainer"): "trl",
    ("trl", "RLOOTrainer"): "trl",
}


def adapt(cls: type[T]) -> type[T]:
    """A subclass of `transformers.Trainer`, of any subclass of it, or of `accelerate.Accelerator`, for sharded models.

        trainer = shardwise.adapt(transformers.Trainer)(model, args, train_dataset=data)

    It gives the results of one process whose batch is the rows of all data-parallel ranks. With a model that is not
    distributed, it is the stock class.
    """
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in getattr(cls, "__mro__", ())}
    found = [module for base, module in _ADAPTERS.items() if base in bases]
    if not found:
        raise ShardwiseTypeError(
            f"adapt takes the class transformers.Trainer, accelerate.Accelerator, or a subclass, and got {cls!r}. "
            "Lightning and Fabric take a ShardwiseStrategy, from shardwise.integrations.lightning or .fabric."
        )
    return mixed_in(importlib.import_module(f"{__package__}.{found[-1]}").Adapted, cls)


adapt.__module__ = "shardwise"  # checkpoints name it


@functools.cache
def mixed_in(mixin: type, cls: type) -> type:
    """`cls` with `mixin` in front, under its own name, by which libraries know their classes."""
    if issubclass(cls, mixin):
        return cls
    return type(cls.__name__, (mixin, cls), {"__module__": cls.__module__, "__doc__": cls.__doc__})
