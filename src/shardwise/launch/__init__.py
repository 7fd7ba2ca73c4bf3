"""Starting ranks: spawn and the command line."""

from shardwise.base.scope import Role

ROLE = Role(calls_models=True)
