"""Operators that return views. A view whose rule moves its operand stays tied to it: see `tensor.aliasing`."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from shardwise.base.errors import ShardwiseNotImplementedError
from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Shape
from shardwise.layout.sharding import DimSharding
from shardwise.rules.form import Call, Derived, Dim, Dims, Function, Label, Operand, Rule, Site
from shardwise.rules.registry import rule


def _view(x: Operand, dims: Dims, result: Dims, **more: Any) -> Rule:
    return Rule({x: dims}, [result], linear=[x], rearranges=True, takes_empty=True, **more)


@rule("alias", "detach", "lift_fresh", "_conj", "resolve_conj", "resolve_neg")
def same_dims(call: Call) -> Rule:
    return _view(call.self, call.self.labels(), call.self.labels())


@rule("_neg_view", "real", "imag", "view_as_real")
def linear_view(call: Call) -> Rule:
    """These distribute over a sum, but not over a product or a maximum."""
    return dataclasses.replace(same_dims(call), rearranges=False)


@rule("view_as_complex", "view.dtype")
def reinterpret(call: Call) -> Rule:
    x = call.self
    dims = x.labels() if call.viewed[0].shape == x.shape else x.labels()[:-1]
    return Rule({x: dims}, [dims], linear=() if "dtype" in call.arguments else [x])


@rule("permute", "transpose", "swapaxes", "swapdims", "t", "numpy_T", "mT", "movedim", "moveaxis")
def permutation(call: Call) -> Rule:
    # Give each dim a size that names it, and see where the operator puts them.
    x = call.self
    probe = torch.empty(list(range(2, x.ndim + 2)), device="meta")
    moved = call.op(probe, *list(call.arguments.values())[1:])
    return _view(x, x.labels(), [size - 2 for size in moved.shape])


@rule(
    "view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"
)
def reshape(call: Call) -> Rule | None:
    if not call.viewed:
        return None
    x, is_view = call.self, call.is_view
    old, new, sizes = regroup(x.shape, tuple(call.viewed[0].shape))

    def kernel(site: Site) -> Function:
        shape: Any = site.shape(new) or [()]  # PyTorch reads sizes quicker one by one than in a tuple
        if is_view:
            return lambda x, *args: x.view(*shape)
        # As in PyTorch, a copy is no view to autograd: a write to one would drop its hooks.
        sizes, unsafe_view = site.shape(new), torch.ops.aten._unsafe_view.default
        return lambda x, *args: unsafe_view(x.clone(memory_format=torch.contiguous_format), sizes)

    return _view(x, old, new, sizes=sizes, unread=call.operands[1:], kernel=kernel)


def regroup(old: Shape, new: Shape) -> tuple[list[tuple[Label, ...]], list[tuple[Label, ...]], dict[Label, int]]:
    """Both shapes as products of labels, shared as far as the sizes allow, and the labels' sizes.

    (20, 12) -> (5, 48)    (a b, c) -> (a, b c)
    (6, 4) -> (4, 6)       (a b, c) -> (a d, e), where only `a` is shared and so may be sharded
    """
    sizes: dict[Label, int] = {}
    labels: list[list[tuple[Label, ...]]] = [[()] * len(old), [()] * len(new)]
    left, at = [list(old), list(new)], [0, 0]  # what remains of each dim, and the current dim of each shape

    def take(size: int, *sides: int) -> None:
        label = len(sizes)
        sizes[label] = size
        for side in sides:
            labels[side][at[side]] += (label,)
            left[side][at[side]] //= size or 1
            at[side] += size == 0 or left[side][at[side]] == 1

    while 0 not in old and at[0] < len(old) and at[1] < len(new):
        a, b = left[0][at[0]], left[1][at[1]]
        if a == 1 and b != 1:
            take(1, 0, 1)  # a dropped dim may be sharded, held by one rank: the next dim inherits that
        elif b == 1 and a != 1:
            at[1] += 1
        elif a == b or math.gcd(a, b) > 1:
            take(math.gcd(a, b), 0, 1)
        else:
            taken = [1, 1]
            while taken[0] == 1 or taken[0] != taken[1]:
                side = int(taken[1] < taken[0])
                taken[side] *= left[side][at[side]]
                take(left[side][at[side]], side)
    while at[0] < len(old):
        take(old[at[0]], 0)
        if new and 0 not in old:
            labels[1][-1] += labels[0][at[0] - 1]
    while at[1] < len(new):
        take(new[at[1]], 1)
    return labels[0], labels[1], sizes


@rule("expand", "expand_as", "broadcast_to")
def expand(call: Call) -> Rule:
    x, shape = call.self, call.viewed[0].shape
    dims: list[Dim] = [dim if shape[dim] == size else None for dim, size in enumerate(x.shape, len(shape) - x.ndim)]
    result = range(len(shape))

    def kernel(site: Site) -> Function:
        local_shape = site.shape(result)
        return lambda x, *args, **kwargs: x.expand(local_shape)

    return _view(x, dims, result, sizes=dict(enumerate(shape)), unread=call.operands[1:], kernel=kernel)


@rule("slice")
def slicing(call: Call) -> Rule:
    """Along a sharded dim each rank keeps what it holds of the range, so the shards become uneven."""
    x, dim = call.self, call.self.dim(call.dim)
    start, stop, step = slice(call.start, call.end, call.step).indices(x.shape[dim])
    result = x.labels()
    result[dim] = Derived(dim, lambda sharding: shardings.sliced(sharding, start, stop, step))

    def kernel(site: Site) -> Function | None:
        if not site.is_sharded(dim):
            return None
        held = site.runs(dim)
        first = max(start, held[0][0]) if held else start
        first += (start - first) % step
        bounds = runs.count_below(held, first), runs.count_below(held, stop)
        return lambda x, *args, **kwargs: torch.ops.aten.slice.Tensor(x, dim, *bounds, step)

    return _view(x, x.labels(), result, kernel=kernel)


@rule("select.int", "unbind.int")
def selection(call: Call) -> Rule | Function:
    x, dim = call.self, call.self.dim(call.dim)
    if not x.is_sharded(dim):
        return _view(x, x.labels(), [label for label in x.labels() if label != dim])
    if "index" not in call.arguments:
        return lambda x, *args: [x.select(dim, index) for index in range(x.shape[dim])]
    index = call.index % x.shape[dim]
    return lambda x, *args: x.narrow(dim, index, 1).squeeze(dim)


@rule("unsafe_split", "unsafe_split_with_sizes")
def unsafe_splits(call: Call) -> Function:
    return torch.split


@rule("tensor_split.tensor_indices_or_sections")
def split_by_tensor(call: Call) -> Function:
    return lambda x, bounds, *args: x.tensor_split(bounds.tolist(), *args)


@rule("narrow.default", "split", "split_with_sizes", "chunk", "tensor_split.sections")
def shards(call: Call) -> Rule | Function:
    x, dim = call.self, call.self.dim(call.dim)
    if not x.is_sharded(dim):
        return _view(x, x.labels([dim]), x.labels([dim]))
    lengths = [view.shape[dim] for view in call.viewed]
    if "start" in call.arguments:
        start = call.start + x.shape[dim] * (call.start < 0)
        return lambda x, *args: _slices(x, dim, start, lengths)[0]
    return lambda x, *args: _slices(x, dim, 0, lengths)


def _slices(x: torch.Tensor, dim: int, start: int, lengths: Sequence[int]) -> list[torch.Tensor]:
    bounds = itertools.accumulate(lengths, initial=start)
    return [torch.ops.aten.slice.Tensor(x, dim, *run) for run in itertools.pairwise(bounds)]


@rule("diagonal")
def diagonal(call: Call) -> Rule:
    """One of the two dims may stay sharded: a rank's rows then hold a stretch of the diagonal."""
    x, first, second, offset = call.self, call.self.dim(call.dim1), call.self.dim(call.dim2), call.offset
    dims = x.labels([first, second])
    batch = [dim for dim in dims if dim is not None]
    if not x.is_sharded(first, second):
        return _view(x, dims, batch)
    if not x.is_sharded(first):
        first, second, offset = second, first, -offset
    dims[first], start = first, max(0, -offset)
    stop = start + call.viewed[0].shape[-1]

    def stretch(sharding: DimSharding) -> DimSharding | None:
        contiguous = all(len(shard) < 2 for shard in shardings.as_one_factor(sharding).shards)
        return shardings.sliced(sharding, start, stop) if contiguous else None

    def kernel(site: Site) -> Function:
        held = site.runs(first)
        return lambda x, *args, **kwargs: x.diagonal(offset + (held[0][0] if held else 0), first, second)

    return _view(x, dims, [*batch, Derived(first, stretch)], kernel=kernel)


@rule("as_strided", "as_strided_copy", always=True)
def as_strided(call: Call) -> Rule | Function | None:
    """Its arguments address the single-device memory, and a gathered copy is contiguous. So order the dims alike."""
    x = call.self
    _refuse_offset_into_view(call)
    order = sorted(range(x.ndim), key=lambda dim: -x.strides[dim])
    memory = torch.empty_strided(x.shape, x.strides, device="meta")
    is_dense = memory.permute(order).is_contiguous()
    if is_dense and call.storage_offset is None and (windows := _windows_within_shards(call, order)):
        return windows
    if memory.is_contiguous() or x.layout.is_replicated:
        return None
    if not is_dense:
        raise ShardwiseNotImplementedError(
            f"as_strided addresses memory, and this tensor of shape {x.shape} with strides {x.strides} is a view with "
            "gaps or overlaps, whose memory is spread over ranks. Call as_strided on its base, or on contiguous()."
        )
    return lambda x, *args, **kwargs: x.permute(order).as_strided(*args, **kwargs)


def _windows_within_shards(call: Call, order: list[int]) -> Rule | Function | None:
    """For strides that keep each sharded dim as it is, and move only along the others, as sliding windows do."""
    x, size, stride = call.self, list(call.size), list(call.stride)
    if not any(x.layout.shardings) or not x.numel or len(size) != len(stride) or min(*size, 1, 1) < 1:
        return None
    # Whole dims that are neighbours in memory count as one, since a window may run from one into the next.
    shape: list[int] = []
    sharded: list[int] = []
    for is_sharded, dims in itertools.groupby(order, x.is_sharded):
        sizes = [x.shape[dim] for dim in dims]
        sharded += range(len(shape), len(shape) + len(sizes)) if is_sharded else ()
        shape += sizes if is_sharded else [math.prod(sizes)]
    units = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    steps: dict[int, tuple[int, int]] = {}  # for a dim of the result: along which dim it moves, and how far
    for dim, (length, step) in enumerate(zip(size, stride)):
        if length > 1 and step:
            along = next((d for d, unit in enumerate(units) if unit <= step and shape[d] > 1), None)
            if along is None or step % units[along]:
                return None
            steps[dim] = along, step // units[along]
    for along, length in enumerate(shape):
        moves = [(size[dim], step) for dim, (d, step) in steps.items() if d == along]
        if sum((count - 1) * step for count, step in moves) >= length or (along in sharded and moves != [(length, 1)]):
            return None
    if list(x.shape) != shape or order != sorted(order):
        return lambda x, *args, **kwargs: call.op(x.permute(order).view(shape), *args, **kwargs)
    result: list[Dim] = [steps[d][0] if d in steps and steps[d][0] in sharded else None for d in range(len(size))]

    def local(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        sizes = [
            length if label is None else x.shape[steps[d][0]] for d, (label, length) in enumerate(zip(result, size))
        ]
        return call.op(x, sizes, [steps[d][1] * x.stride(steps[d][0]) if d in steps else 0 for d in range(len(size))])

    return _view(x, [dim if dim in sharded else None for dim in range(x.ndim)], result, kernel=lambda site: local)


@rule("as_strided_scatter", always=True)
def _refuse_offset_into_view(call: Call) -> None:
    if call.self.is_shifted and call.storage_offset is not None:
        raise ShardwiseNotImplementedError(
            f"{call.op} counts storage_offset={call.storage_offset} from the start of the memory, and this tensor of "
            f"shape {call.self.shape} is a view that starts later. Leave the offset out, or call it on the base."
        )


@rule("unfold")
def unfold(call: Call) -> Rule:
    dims = call.self.labels([call.dimension])
    return _view(call.self, dims, dims)
