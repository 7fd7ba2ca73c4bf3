"""What a training step would cost, found by one process that holds no data."""

from shardwise.base.scope import Role

ROLE = Role(calls_models=True)
