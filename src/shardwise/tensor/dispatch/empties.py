"""Ranks that hold nothing: of one dim, or because they are outside the mesh.

They must build the same graph as every other rank, or their backward would skip a collective.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import Args, Invoke, Kwargs, invoke, leaves, map_leaves
from shardwise.base.dispatch_state import without_modes
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.rules.form import Dims, Function, Label, Operand, Site
from shardwise.rules.solver import Solution, labels_of
from shardwise.rules.tools.dtypes import is_autocast
from shardwise.tensor.autograd.transformed import refusal_outside_mesh
from shardwise.tensor.core import aliasing
from shardwise.tensor.dispatch.plans import LocalPlan, OperatorPlan, ViewPlan
from shardwise.tensor.dtensor import DTensor, wrap

_META = torch.device("meta")


def empty_labels(site: Site) -> list[Label]:
    return [label for label in site.shardings if site.sizes[label] and not site.size(label)]


def padded(
    function: Function, site: Site, solution: Solution, operands: Sequence[Operand], written: Sequence[int]
) -> Function:
    """`function`, run as if each label in `site.padded` had one element, which is dropped from the results."""
    rule, labels = solution.rule, site.padded
    # A product of zeros adds nothing to a sum, and leaves the addend. Elsewhere ones are the safer input.
    has_addend = any(rule.addends)
    contributes = has_addend or not any(label in rule.summed for label in labels)

    def emptied(dims: Dims) -> list[int]:
        return [index for index, dim in enumerate(dims) if any(label in labels for label in labels_of([dim]))]

    def pad(operand: Operand, local: Tensor) -> Tensor:
        dims, widths = rule.operands.get(operand, ()), [0] * (2 * local.ndim)
        for index in emptied(dims):
            widths[2 * (local.ndim - index) - 1] = site.shape([dims[index]])[0]
        if any(widths):
            return F.pad(local, widths, value=int(local.is_floating_point() and not has_addend))
        if operand in rule.addends or not transforms.tracks(local):
            return local
        # This rank's term of the gradient is zero, also where the kernel makes a NaN of the padding.
        return torch.where(local.new_zeros((), dtype=torch.bool), local, local.detach())

    def trim(result: Tensor, dims: Dims) -> Tensor:
        for index in emptied(dims[: result.ndim]):
            result = result.narrow(index, 0, 0).clone()
        return result

    def run(*args: Any, **kwargs: Any) -> Any:
        local = leaves((args, kwargs))
        grown = list(map(pad, operands, local))
        out = invoke(function, grown, args, kwargs)
        for index in written:
            if grown[index] is not local[index]:
                local[index].copy_(trim(grown[index], rule.operands[operands[index]]))
        originals, indices = {id(grown[index]): local[index] for index in written}, itertools.count()

        def finish(result: Tensor) -> Tensor:
            dims = solution.result_dims(next(indices))
            if id(result) in originals:
                return originals[id(result)]
            is_view = torch_private.base_of(result) is not result
            if not contributes:  # -0.0 is the one number that leaves every bit of a sum as it is
                result = result.masked_fill(result.new_ones((), dtype=torch.bool), -0.0)
            result = trim(result, dims)
            # A write to a view drops its hooks, and must do so here as on the ranks that hold something.
            return result.view_as(result) if is_view and result.requires_grad else result

        return map_leaves(finish, out)

    return run


class AbsentPlan(OperatorPlan):
    """On a rank outside the mesh: runs the first coordinate's plan on the meta device, for the results' metadata."""

    def __init__(self, plan: LocalPlan, written: Sequence[int]) -> None:
        self.plan, self.function, self.written = plan, plan.function, written

    def run(self, function: Function, _: Invoke, operands: list[Any], args: Args, kwargs: Kwargs) -> Any:
        plan, first = self.plan, operands[0]
        if transforms.is_active():
            raise refusal_outside_mesh(leaves(operands, DTensor)[0])
        for target in [operands[index] for index in self.written]:
            if type(target) is not DTensor and target.numel() and not target.is_meta:
                raise ShardwiseRuntimeError(
                    f"Rank {plan.mesh.rank} is outside {plan.mesh}, so it lacks the values to write into this plain "
                    f"tensor of shape {tuple(target.shape)}. Redistribute the other operands to a mesh that holds this "
                    "rank, or call it only where mesh.get_coordinate() is not None."
                )
        local = [x._local if type(x) is DTensor else x.flatten()[:0] for x in operands]
        metas, out = without_modes(self._without_values, local, args, kwargs)
        read = [
            x
            for x, operand in zip(local, plan.operands)
            if x.requires_grad and operand not in plan.solution.rule.unread
        ]
        for index in self.written:
            if type(operands[index]) is DTensor:
                local[index].copy_(_linked(read, metas[index], local[index].device))
                aliasing.note_write(operands[index])
        device = next(iter(leaves((args, kwargs), torch.device)), local[0].device)
        originals, indices = {id(meta): x for meta, x in zip(metas, operands)}, itertools.count()

        def finish(meta: Tensor) -> Tensor:
            index = next(indices)
            if id(meta) in originals:
                return originals[id(meta)]
            spec = plan.describe(index, meta, device)
            if isinstance(plan, ViewPlan) and type(first) is DTensor and meta.dtype.to_real() == first.dtype.to_real():
                return aliasing.view_of(first, _empty_view(local[0], meta), spec, shift=plan.shifts.get(index))
            return wrap(_linked(read, meta, device), spec)

        return map_leaves(finish, out)

    def _without_values(self, local: list[Tensor], args: Args, kwargs: Kwargs) -> tuple[list[Tensor], Any]:
        """The first coordinate's operands and results. Autocast skips meta tensors, so it gets the slower fake ones."""
        args, kwargs = map_leaves(lambda _: _META, (args, kwargs), torch.device)
        casts = any(map(is_autocast, local))
        try:
            with torch_private.FakeTensorMode() if casts else nullcontext():
                targets = self.plan.solution.targets
                metas = [_blank(x, layout, x.device if casts else _META) for x, layout in zip(local, targets)]
                return metas, invoke(self.function, metas, args, kwargs)
        except RuntimeError as error:
            mesh = self.plan.mesh
            raise ShardwiseRuntimeError(
                f"Rank {mesh.rank} is outside {mesh} and holds no values, and without them this operator fails: "
                f"{error} Call it only where mesh.get_coordinate() is not None."
            ) from error


def _blank(local: Tensor, layout: Any, device: torch.device) -> Tensor:
    shape = layout.local_shape((0,) * layout.mesh.ndim)
    return torch.empty(shape, dtype=local.dtype, device=device, requires_grad=local.requires_grad).clone()


def _empty_view(base: Tensor, like: Tensor) -> Tensor:
    """Autograd must know it for a view even while it has no gradient: a later write may give both one."""
    if base.requires_grad and not like.requires_grad:
        base = base.detach()
    if base.dtype == like.dtype:
        return base.view(0)
    return base.real if base.is_complex() else torch.view_as_complex(base.as_strided((0, 2), (2, 1), 0))


def _linked(sources: list[Tensor], like: Tensor, device: torch.device) -> Tensor:
    """An empty tensor that depends on `sources` if `like` has a gradient."""
    if not (like.requires_grad and sources):
        return torch.empty(0, dtype=like.dtype, device=device)
    return torch.cat([source.real.to(device, like.dtype) for source in sources])
