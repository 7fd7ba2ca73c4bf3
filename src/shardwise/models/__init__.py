"""`parallelize`: a plan for a whole model, and the steps that apply it."""

from shardwise.base.scope import Role

ROLE = Role(feature="parallelize", calls_models=True)
