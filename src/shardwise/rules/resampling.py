"""Interpolation, grid sampling, and the patches of an image."""

import math
from typing import Any

from torch import Tensor

from shardwise.rules.convolution import for_each_dim
from shardwise.rules.form import Call, Dim, Function, Misfit, Rule, Site
from shardwise.rules.pooling import named, plane_by_plane, spatial_dims
from shardwise.rules.registry import rule
from shardwise.rules.tools import halo
from shardwise.rules.tools.arguments import with_arguments
from shardwise.rules.tools.shapes import image_order

rule("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")(plane_by_plane)


def _enlargement(call: Call) -> tuple[list[int], dict[int, int]]:
    """The result's spatial sizes, and the factor of each dim that grows by a whole number."""
    x, spatial = call.operands[0], spatial_dims(call)
    scales = call.arguments.get("scale_factors") or [v for k, v in call.arguments.items() if k.startswith("scales")]
    scales, old = scales or [None] * spatial, x.shape[2:]
    new = list(call.output_size or [int(size * (scale or 0)) for size, scale in zip(old, scales)])
    if not len(old) == len(new) == len(scales) == spatial or not x.numel:
        return new, {}
    return new, {
        dim: after // before
        for dim, (before, after, scale) in enumerate(zip(old, new, scales), 2)
        if after and not after % before and scale in (None, after // before)
    }


@rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
def smooth(call: Call) -> Rule:
    """A sharded dim that grows by a whole number needs only the nearest rows of its neighbours."""
    x, (new, factors) = call.operands[0], _enlargement(call)
    dim = halo.sharded_spatial_dim(x, len(new))
    if dim is None or dim not in factors or call.align_corners:
        return plane_by_plane(call)
    reach, factor = 2 if "cubic" in call.op.name() else 1, factors[dim]
    windows = halo.sliding(x, dim, x.shape[dim], 2 * reach + 1, 1, reach)._replace(repeats_edge=True)
    sizes = [windows.length * factor if at == dim else size for at, size in enumerate(new, 2)]
    enlarge = with_arguments(call, output_size=call.output_size and sizes)

    def compute(*args: Any, **kwargs: Any) -> Tensor:
        return enlarge(*args, **kwargs).narrow(dim, reach * factor, windows.step * factor)

    return halo.over_windows(call, dim, windows, x.shape[dim] * factor, compute)


@rule(*named("upsample_nearest{}d", "_upsample_nearest_exact{}d"))
def nearest(call: Call) -> Rule:
    """Where each row is just repeated, the dim passes through."""
    x, (new, repeats) = call.operands[0], _enlargement(call)
    if not repeats:
        return plane_by_plane(call)
    dims: list[Dim] = [0, 1, *(dim if dim in repeats else None for dim in range(2, x.ndim))]
    result: list[Dim] = [(dim, f"repeat {dim}") if dim in repeats else label for dim, label in enumerate(dims)]

    def kernel(site: Site) -> Function | None:
        local = [site.size(dim) * repeats[dim] if dim in repeats else size for dim, size in enumerate(new, 2)]
        return with_arguments(call, output_size=local) if call.output_size and local != new else None

    sizes = {f"repeat {dim}": count for dim, count in repeats.items()}
    return Rule({x: dims}, [result], sizes=sizes, order=image_order(x), kernel=kernel)


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call) -> Rule:
    points = call.grid.labels()[1:-1]
    return Rule({call.input: ["batch", "channel"], call.grid: ["batch", *points]}, [["batch", "channel", *points]])


@rule("im2col", "col2im")
def patches(call: Call) -> Rule:
    x, area, folds = call.self, math.prod(for_each_dim(call.kernel_size, 2)), "col2im" in call.op.name()
    batched = x.ndim - (2 if folds else 3)
    if batched not in (0, 1) or area < 1:
        raise Misfit
    batch: list[Dim] = ["batch"] * batched
    image, columns = [*batch, "channel"], [*batch, ("channel", "offset")]
    sizes = {"channel": x.shape[batched] // (area if folds else 1), "offset": area}
    return Rule({x: columns if folds else image}, [image if folds else columns], sizes=sizes)
