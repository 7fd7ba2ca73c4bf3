"""Sliding-window operators on a sharded spatial dim: each rank fetches only the rows that border its own.

Every rank gets a window of the input, all of one length and with the padding filled in. Windows are then
just more samples of the batch, so the operator's ordinary rule does the rest. For 6 rows on 2 ranks,
with a kernel of 3 and a padding of 1:

    input      0 1 2 | 3 4 5
    windows  . 0 1 2 3 | 2 3 4 5 .      one all-to-all, of rows 2 and 3
    result     0 1 2 | 3 4 5
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.sharding import WHOLE, DimSharding, Factor
from shardwise.rules.form import Call, Derived, Function, Operand, Rule, Site
from shardwise.rules.tools.shapes import has_channels_last, image_order, in_order, is_permuted
from shardwise.rules.tools.stages import layout_of, relayout


class Windows(NamedTuple):
    """Window `i` is the `length` rows from `start + i * step` on. Those from `stop` on affect no result."""

    start: int
    step: int
    length: int
    stop: int
    repeats_edge: bool = False  # rows outside the input copy the nearest one, and are not zeros


class _Parcel(NamedTuple):
    """Consecutive rows of the windows, and who provides them."""

    sender: int
    length: int
    row: int | None  # the first of them in the input, or None for zeros
    repeated: bool = False


def sharded_spatial_dim(x: Operand, spatial: int, but: Collection[int] = ()) -> int | None:
    """The first of the last `spatial` dims that is sharded."""
    dims = range(x.ndim - spatial, x.ndim) if x.numel else ()
    return next((dim for dim in dims if x.is_sharded(dim) and dim not in but), None)


def shard_count(x: Operand, dim: int) -> int:
    return x.layout.mesh.size(shardings.axes_of(x.layout.shardings[dim]))


def sliding(x: Operand, dim: int, size: int, extent: int, stride: int, padding: int) -> Windows:
    """The windows from which the ranks compute equal shares of `size` results, each over `extent` rows."""
    share = -(-size // shard_count(x, dim))
    return Windows(-padding, share * stride, (share - 1) * stride + extent, (size - 1) * stride + extent - padding)


def order_of(call: Call) -> list[int] | None:
    """Of the result of a convolution, pooling or resampling. Only some of PyTorch's kernels keep channels last."""
    x, name = call.operands[0], call.op.name()
    if "conv" in name:
        return image_order(*call.operands)
    if re.search("fractional|(avg_|adaptive_max_|max_un)pool3d", name):
        return None
    if re.search("(avg|adaptive_max)_pool1d|max_pool1d_with", name):  # which pool an image of one row
        return [0, 2, 1] if x.ndim == 3 and is_permuted(x) and has_channels_last(x) else None
    return image_order(x)


def over_windows(call: Call, dim: int, windows: Windows, size: int, compute: Function) -> Rule:
    """The rule of an operator whose result has `size` rows along `dim`.

    `compute` takes the operator's arguments, with the windows folded into dim 0 of the first.
    """
    x, *others = call.operands
    count, sharding = shard_count(x, dim), x.layout.shardings[dim]
    first = next(iter(call.arguments))
    order = order_of(call)
    labels = x.labels()
    labels[dim] = Derived(dim, lambda chosen: _by_sender(sharding, windows) if chosen == sharding else None)

    def kernel(site: Site) -> Function:
        held, sender = site.runs(dim), site.mesh.index(site.coordinate, shardings.axes_of(sharding))
        parcels = [parcel for parcel in _parcels(sharding, windows) if parcel.sender == sender]
        return lambda *args, **kwargs: _packed(args[0] if args else kwargs[first], dim, held, parcels)

    def unfolded(result: Tensor) -> Tensor:
        result = result.unflatten(0, (x.shape[0], count)).movedim(1, dim).flatten(dim, dim + 1).narrow(dim, 0, size)
        return in_order(result, order)

    def finish(packed: Tensor, *args: Any, **kwargs: Any) -> Any:
        layout: Any = layout_of(packed)
        by_receiver = (
            shardings.from_sizes([windows.length] * count, shardings.axes_of(sharding)) if count > 1 else WHOLE
        )
        batch = relayout(packed, layout.with_sharding(dim, by_receiver)).unflatten(dim, (count, -1))
        batch = batch.movedim(dim, 1).flatten(0, 1)
        result = compute(batch, *args[1:], **kwargs) if args else compute(**{**kwargs, first: batch})
        return unfolded(result) if isinstance(result, Tensor) else tuple(map(unfolded, result))

    return Rule({x: x.labels()}, [labels], unread=others, kernel=kernel, then=finish, takes_empty=True)


@functools.lru_cache(256)
def _parcels(sharding: DimSharding, windows: Windows) -> list[_Parcel]:
    """All the windows' rows, in order."""
    factor = shardings.as_one_factor(sharding)
    owned = sorted((run, sender) for sender, shard in enumerate(factor.shards) for run in shard)

    def of_window(receiver: int) -> Iterator[_Parcel]:
        start = windows.start + receiver * windows.step
        stop = max(start, min(start + windows.length, windows.stop))

        def outside(count: int, edge: int, sender: int) -> _Parcel:
            return _Parcel(sender, count, edge, True) if windows.repeats_edge else _Parcel(receiver, count, None)

        yield outside(min(stop, 0) - start, 0, owned[0][1])
        for (low, high), sender in owned:
            yield _Parcel(sender, min(high, stop) - max(low, start), max(low, start))
        yield outside(stop - max(start, factor.size), factor.size - 1, owned[-1][1])
        yield _Parcel(receiver, start + windows.length - stop, None)

    return [parcel for receiver in range(len(factor.shards)) for parcel in of_window(receiver) if parcel.length > 0]


@functools.lru_cache(256)
def _by_sender(sharding: DimSharding, windows: Windows) -> DimSharding:
    """The sharding of the windows, laid end to end, in which each rank holds the rows that it provides."""
    factor, parcels = shardings.as_one_factor(sharding), _parcels(sharding, windows)
    shards: list[list[runs.Run]] = [[] for _ in factor.shards]
    bounds = list(itertools.accumulate((parcel.length for parcel in parcels), initial=0))
    for parcel, run in zip(parcels, itertools.pairwise(bounds)):
        shards[parcel.sender].append(run)
    return (Factor(bounds[-1], factor.axes, tuple(map(runs.coalesce, shards))),)


def _packed(shard: Tensor, dim: int, held: runs.Runs, parcels: list[_Parcel]) -> Tensor:
    def rows(parcel: _Parcel) -> Tensor:
        shape = (*shard.shape[:dim], parcel.length, *shard.shape[dim + 1 :])
        if parcel.row is None:
            return shard.new_zeros(shape)
        return shard.narrow(dim, runs.count_below(held, parcel.row), 1 if parcel.repeated else parcel.length).expand(
            shape
        )

    # A rank that provides no rows of its own must still be in the graph.
    unused = [] if any(parcel.row is not None for parcel in parcels) else [shard.narrow(dim, 0, 0)]
    return torch.cat([*unused, *map(rows, parcels)], dim)
