"""Fully sharded data parallelism."""

from shardwise.base.scope import Role

ROLE = Role(feature="FSDP", calls_models=True)
