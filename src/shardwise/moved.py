"""Old names of modules, which users' pickles and programs still hold."""

import importlib
import sys

_NOW = {
    "shardwise.comm.device_mesh": "shardwise.comm.mesh.device_mesh",  # in a pickled mesh
    "shardwise.layout.cut": "shardwise.layout.sharding",  # in a pickled CustomShard
    "shardwise.plan": "shardwise.reshard",  # the manual imported the planner from here
    "shardwise.plan.planner": "shardwise.reshard.planner",
}


def keep_old_names() -> None:
    for old, new in _NOW.items():
        package, _, name = old.rpartition(".")
        module = sys.modules[old] = importlib.import_module(new)
        setattr(sys.modules[package], name, module)
