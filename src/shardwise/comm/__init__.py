"""Device meshes, transports, and the differentiable execution of redistributions."""

from shardwise.base.scope import Role

ROLE = Role(communicates=True)
