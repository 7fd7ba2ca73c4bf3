"""Saving and loading, on any mesh."""

from shardwise.checkpoint import dcp

dcp.install()
