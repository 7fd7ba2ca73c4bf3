"""Seeing what happens: `explain`, and the sites of traced collectives."""

from shardwise.base import trace
from shardwise.base.scope import Role
from shardwise.debug import sites

ROLE = Role(calls_models=True)

trace.find_site = sites.find
