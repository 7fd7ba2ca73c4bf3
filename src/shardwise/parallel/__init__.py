"""Tensor, sequence, context and expert parallel styles."""

from shardwise.base.scope import Role

ROLE = Role(feature="parallel style", calls_models=True)
