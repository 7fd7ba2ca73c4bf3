"""Convolution, pooling and resampling."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise import Replicate, Shard
from tests.oracle import check, kinds, place, same
from tests.ranks import on_ranks
from tests.rules.families import check_ruled, cut_into, leaf, traced


def image():
    return leaf(2, 4, 7, 5)


CASES = {
    "convolution": lambda: (partial(F.conv2d, stride=(2, 1), padding=1), image(), leaf(2, 4, 3, 2), leaf(2)),
    "grouped": lambda: (partial(F.conv2d, groups=2, dilation=2, padding=2), image(), leaf(6, 2, 3, 3), leaf(6)),
    "same size": lambda: (partial(F.conv2d, padding="same", groups=4), image(), leaf(4, 1, 3, 3)),
    "one by three": lambda: (partial(F.conv2d, padding=(0, 1)), image(), leaf(2, 4, 1, 3), leaf(2)),
    "same size, even": lambda: (partial(F.conv2d, padding="same"), image(), leaf(2, 4, 2, 3)),
    "unbatched": lambda: (F.conv1d, leaf(4, 7), leaf(2, 4, 3), leaf(2)),
    "transposed": lambda: (
        partial(F.conv_transpose2d, stride=2, padding=1, output_padding=1, groups=2),
        *(image(), leaf(4, 3, 3, 2), leaf(6)),
    ),
    "max": lambda: (lambda x: (F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, 1, True, True)), image()),
    "max with gaps": lambda: (lambda x: F.max_pool1d(x, 2, 1, 1, 2, return_indices=True), leaf(2, 7)),
    "average": lambda: (lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool3d(x, 2, 1, 1)), image()),
    "adaptive": lambda: (
        lambda x: (*(F.adaptive_avg_pool2d(x, size) for size in (1, 2, 3)), F.adaptive_max_pool2d(x, 3, True)),
        leaf(2, 2, 4, 6),
    ),
    "unpool": lambda: (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), leaf(2, 2, 8, 4)),
    "nearest": lambda: (lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (21, 7))), image()),
    "bilinear": lambda: (partial(F.interpolate, scale_factor=1.5, mode="bilinear"), image()),
    "enlarged": lambda: (
        lambda x: (F.interpolate(x, scale_factor=2, mode="bilinear"), F.interpolate(x, (21, 10), mode="bicubic")),
        image(),
    ),
    "grid": lambda: (partial(F.grid_sample, align_corners=False), image(), leaf(2, 4, 2, 2)),
    "patches": lambda: (lambda x: F.fold(F.unfold(x, 2).sin(), (7, 5), 2), image()),
}


@pytest.mark.parametrize("name", CASES)
@on_ranks(3)
def test_on_a_line(mesh, name):
    check_ruled(mesh, *CASES[name](), most=6, atol=1e-4)


@on_ranks(1, 2)
def test_with_an_axis_of_one_rank(mesh):
    for case in CASES.values():
        check_ruled(mesh, *case(), most=0, atol=1e-4)


@pytest.mark.slow
@on_ranks(2, 2)
def test_on_a_grid(mesh):
    for case in CASES.values():
        check_ruled(mesh, *case(), most=1, atol=1e-4)


@on_ranks(3)
def test_windows_of_every_geometry(mesh):
    """Pieces may be shorter than the halo, or empty."""
    for size, width, stride, padding in itertools.product((4, 8), (1, 2, 4), (1, 3), (0, 1, 2)):

        def slide(x, weight, width=width, stride=stride, padding=padding):
            results = [F.conv1d(x, weight, None, stride, padding)]
            if (x.shape[2] - 1) * stride + width > 2 * padding:
                results.append(F.conv_transpose1d(x, weight, None, stride, padding, stride - 1))
            if 2 * padding <= width:
                results.append(F.max_pool1d(x.round(), width, stride, padding, 1, True, True))
                results.append(F.avg_pool1d(x, width, stride, padding, True, stride == 3))
            return results

        check(mesh, slide, leaf(1, 2, size), leaf(2, 2, width), placements=[[Shard(2)], [Replicate()]])


@on_ranks(2)
def test_interleaved_pieces(mesh):
    x, weight = torch.randn(1, 2, 8), torch.randn(2, 2, 3)
    same(F.conv1d(cut_into(x, mesh, 2, [((0, 2), (6, 8)), ((2, 6),)]), weight), F.conv1d(x, weight))


@on_ranks(3)
def test_only_the_halo_travels(mesh):
    x, weight, row = leaf(1, 2, 12, 5), torch.randn(2, 2, 3, 3), 2 * 5 * 4
    halo = row * (2 if mesh.get_local_rank() == 1 else 1)
    for function in (
        lambda x: F.conv2d(x, weight, padding=1),
        lambda x: F.max_pool2d(x, 3, 1, 1),
        lambda x: F.interpolate(x, (24, 5), mode="bilinear"),
    ):
        result, forward = traced(mesh, function, x, 2)
        assert result.placements == (Shard(2),) and result.is_contiguous()
        assert kinds(forward) == ["all_to_all"] and forward.bytes_received == halo
        with shardwise.trace() as backward:
            result.backward(result.detach())
        assert kinds(backward) == ["all_to_all"] and backward.bytes_received == halo


@on_ranks(3)
def test_what_needs_no_communication(mesh):
    x = torch.randn(3, 6, 12, 4)
    for function in (partial(F.avg_pool2d, kernel_size=2), partial(F.interpolate, scale_factor=2)):
        for dim in range(3):
            result, trace = traced(mesh, function, x, dim)
            assert result.placements == (Shard(dim),) and not trace.collectives
    for dim in range(2):
        assert not traced(mesh, partial(F.conv2d, groups=3), x, dim, torch.randn(3, 2, 3, 3))[1].collectives


@on_ranks(2)
def test_channels_last_is_kept(mesh):
    x, weight = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last), torch.randn(4, 4, 3, 3)
    for dim in (0, 2):
        placed = place(x, mesh, Shard(dim)).contiguous(memory_format=torch.channels_last)
        assert F.conv2d(placed, weight).stride() == F.conv2d(x, weight).stride()


@on_ranks(2)
def test_autocast(mesh):
    with torch.autocast("cpu"):
        for x in (leaf(2, 2, 7), leaf(2, 7)):
            cut = [[Shard(x.ndim - 1)], [Replicate()]]
            check(mesh, partial(F.conv1d, padding="same"), x, leaf(2, 2, 3), placements=cut, rtol=0.03, atol=0.05)
