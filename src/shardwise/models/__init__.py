"""Plans for whole models."""

from shardwise.base.scope import Role

ROLE = Role(feature="parallelize", calls_models=True)
