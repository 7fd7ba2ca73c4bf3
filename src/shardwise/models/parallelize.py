"""Laying a whole model out over a given mesh. `shardwise.parallelize` calls this, once it has one."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from torch import nn

from shardwise.base.dispatch_state import mode_of_weights
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.models.apply import apply_plan
from shardwise.models.plan import make_plan, styles_in

M = TypeVar("M", bound=nn.Module)


def lay_out(model: M, mesh: DeviceMesh, **options: Any) -> M:
    plan = make_plan(model, mesh, **options)
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=3)
    with mode_of_weights(model.parameters()):
        apply_plan(model, mesh, plan, styles_in(options.get("overrides")))
    return model
