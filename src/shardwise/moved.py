"""Old names of modules and of what they hold, which users' pickles and programs still use.

`torch.save` of a whole module names each function in its hooks and each class in its attributes, private ones too.
tests/tensor/test_pickling.py opens such files.
"""

import importlib
import sys
from typing import Any

from shardwise.models.entry import Entry

_MODULES = {
    "shardwise.comm.device_mesh": "shardwise.comm.mesh.device_mesh",  # in a pickled mesh
    "shardwise.layout.cut": "shardwise.layout.sharding",  # in a pickled CustomShard
    "shardwise.models.expert_parallel": "shardwise.models.ep.expert_parallel",  # in a pickled model, as is the next
    "shardwise.models.tensor_parallel": "shardwise.models.tp.tensor_parallel",
    "shardwise.plan": "shardwise.reshard",  # the manual imported the planner from here
    "shardwise.plan.planner": "shardwise.reshard.planner",
}

_NAMES = {
    "shardwise.models.context_parallel._cut_hidden_states": "shardwise.models.context_parallel._shard_hidden_states",
    "shardwise.models.context_parallel._cut_input": "shardwise.models.context_parallel._shard_input",
    "shardwise.models.entry._Entry": "shardwise.moved.FirstReleaseEntry",
    "shardwise.models.parallelize._replica_axes": "shardwise.models.apply._replica_axes",
    "shardwise.models.report.ModelPlan": "shardwise.models.report.LayoutReport",
    "shardwise.parallel.styles._with_cut_features": "shardwise.parallel.styles._with_sharded_features",
}


class FirstReleaseEntry:
    """Takes the place of `_Entry`, whose methods are the `forward` and `generate` of a model from `parallelize`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "entry" in state:  # a copy of one that has been opened
            self.entry: Entry = state["entry"]
            return
        self.entry = Entry(state["mesh"], state["batch_axes"], state["batch_dim"], state["input_steps"])
        self.entry.is_permanent = True
        self.entry.hold(1)

    def forward(self, method: Any, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
        """The pickle does not name the module. `Entry` asks only whether that has a `generate`, as this class does."""
        return self.entry.forward(method, self, None, names, *args, **kwargs)

    def generate(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.entry.generate(method, None, *args, **kwargs)


def keep_old_names() -> None:
    for old, new in _MODULES.items():
        sys.modules[old] = importlib.import_module(new)
        _alias(old, sys.modules[old])
    for old, new in _NAMES.items():
        module, _, name = new.rpartition(".")
        _alias(old, getattr(importlib.import_module(module), name))


def _alias(old: str, value: object) -> None:
    module, _, name = old.rpartition(".")
    setattr(sys.modules[module], name, value)
