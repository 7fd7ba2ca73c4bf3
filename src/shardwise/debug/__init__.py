"""Seeing what happens: `explain`, the sites of traced collectives, and the dry run."""

from shardwise.base import trace
from shardwise.debug import sites

trace.find_site = sites.find
