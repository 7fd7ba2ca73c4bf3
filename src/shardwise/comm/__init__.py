"""Device meshes, transports, and the differentiable execution of plans."""

from shardwise.base.scope import Role

ROLE = Role(communicates=True)
