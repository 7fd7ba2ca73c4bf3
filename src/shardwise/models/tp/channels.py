"""Which channels of a model's parameters belong together, found by following them through one forward.

Every index along every dim of every parameter is a *channel*, with a number of its own; 0 stands for none. Each tensor
in the forward carries a *grid*: integers that broadcast to its shape, and say which channel each element comes from.
Views rearrange the grid as they do the tensor. Channels that meet are *joined*: they are best kept on one rank.

Take a gated MLP of width 2 with 3 hidden features, whose gate and up projection are packed into one layer. Each dim of
a parameter is a `Side`, and gets the next free numbers:

    Side("packed.weight", 0)    1 2 3 4 5 6     its outputs
    Side("packed.weight", 1)    7 8             its inputs
    Side("down.weight", 0)      9 10            its outputs
    Side("down.weight", 1)      11 12 13        its inputs

    operation                   shape       grid              joins
    h = packed(x)               (b, s, 6)   [1 2 3 4 5 6]
    gate, up = h.chunk(2, -1)   (b, s, 3)   [1 2 3], [4 5 6]
    h = silu(gate) * up         (b, s, 3)   [1 2 3]           1-4, 2-5, 3-6
    y = down(h)                 (b, s, 2)   [9 10]            1-11, 2-12, 3-13

That leaves the groups {1, 4, 11}, {2, 5, 12} and {3, 6, 13}. `pairing` gives two of them to the first of two ranks,
which so holds rows 0, 1, 3 and 4 of `packed.weight` and columns 0 and 1 of `down.weight`.

A grid has size 1 wherever its labels do not change, so it does not grow with the batch. Queries of 2 heads, viewed as
(b, 2, s, 3), have the grid [[[1 2 3]], [[4 5 6]]] of shape (2, 1, 3). Attention needs each head whole: it joins 1-2-3
and 4-5-6, and each of them with the key and value head that it reads.

So packed, interleaved and grouped projections need no description. A wrong guess here costs speed, never a value.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import torch_private
from shardwise.base.arguments import Args, Kwargs, leaves
from shardwise.models.tp import grids

_ATTRIBUTE = "shardwise_origin"
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm"}
_RESHAPES = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten"}
_COPIES = {"to", "type_as", "contiguous", "dropout"}
_NO_FLOW = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"}
_LARGEST_RESHAPE = 1 << 24  # elements; a grid is spelled out to be reshaped


class Side(NamedTuple):
    """One dim of one parameter."""

    name: str
    dim: int


class Use(NamedTuple):
    """A parameter's use as the matrix of a linear layer."""

    reads: Side
    writes: Side


class Origin(NamedTuple):
    grids: list[Tensor]  # one for an activation; one for each dim of the parameter that a weight is made from
    is_weight: bool = False


class Channels:
    """The record of one or more forwards."""

    def __init__(self) -> None:
        self.count = 1  # 0 stands for no channel
        self.spans: dict[Side, range] = {}
        self.joins: list[tuple[Tensor, Tensor]] = []
        self.loose_joins: list[tuple[Tensor, Tensor]] = []  # of a head with a key head that it shares with others
        self.uses: dict[Use, None] = {}  # in order of first use
        self.tables: dict[str, None] = {}  # looked up as embeddings
        self.broadcasts: set[tuple[str, Side]] = set()  # a parameter that is applied alike to all heads of a side
        self.pinned: set[Side] = set()  # to stay whole
        self.reached: set[str] = set()
        self._sides: list[Side] = []
        self._starts: list[int] = []

    def labelled_zeros(self, name: str, parameter: Tensor) -> Tensor:
        """Zeros in the parameter's shape that take no memory, with new channels."""
        found = []
        for dim, size in enumerate(parameter.shape):
            span = self.spans[Side(name, dim)] = range(self.count, self.count + size)
            self._sides.append(Side(name, dim))
            self._starts.append(span.start)
            self.count = span.stop
            shape = [size if other == dim else 1 for other in range(parameter.ndim)]
            found.append(torch.arange(span.start, span.stop).view(shape))
        zero = torch.zeros((), dtype=torch.float32 if parameter.is_floating_point() else parameter.dtype)
        return _tag(zero.expand(parameter.shape), Origin(found if parameter.numel() else [], is_weight=True))

    def side_of(self, grid: Tensor) -> Side:
        return self._sides[bisect.bisect_right(self._starts, int(grid.max())) - 1]

    def join(self, a: Tensor, b: Tensor, loose: bool = False) -> None:
        a, b = (grid.flatten() for grid in torch.broadcast_tensors(a, b))
        real = (a != b) & (a > 0) & (b > 0)
        (self.loose_joins if loose else self.joins).append((a[real], b[real]))

    def collapse(self, grid: Tensor, dims: Sequence[int]) -> Tensor:
        """Joins the channels along `dims`, and returns one of each."""
        if not dims:
            return grid
        chosen = grid.amax(tuple(dims), keepdim=True)
        self.join(grid, chosen)
        return chosen

    def meet(self, found: Sequence[Tensor]) -> list[Tensor]:
        """Joins grids that meet element by element, and returns that of the result. Broadcasting joins nothing."""
        if len(found) < 2:
            return list(found)
        counts = [len(grid.unique()) for grid in found]
        most, leader = max(zip(counts, found), key=lambda pair: (len(grids.varying(pair[1])), pair[0]))
        for count, grid in zip(counts, found):
            if grids.varying(grid) != grids.varying(leader):
                self.broadcasts.add((self.side_of(grid).name, self.side_of(leader)))
            elif grid is not leader:
                self.join(leader, grid, loose=2 * count <= most)
        return [leader]


class Follower(torch_private.TorchDispatchMode):
    """Records into `channels`. Under `inference_mode` it sees operators whole. It skips products with weights."""

    def __init__(self, channels: Channels) -> None:
        super().__init__()
        self.channels = channels

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        traced = [x for x in leaves((args, kwargs)) if _origin(x).grids]
        if not traced or name in _NO_FLOW:
            return op(*args, **kwargs)
        weights = [grid for x in traced if _origin(x).is_weight for grid in _origin(x).grids]
        self.channels.reached.update(self.channels.side_of(grid).name for grid in weights)
        if product := _product_with_weight(name, args):
            return self._linear(*product)
        if name == "embedding" and _origin(args[0]).is_weight:
            return self._embedding(*args[:2])
        if name == "scaled_dot_product_attention":
            return self._by_head(traced, args[0].new_zeros(*args[0].shape[:-1], args[2].shape[-1]))
        if name in ("einsum", "repeat_interleave") and (kernel := torch_private.composite_kernel(op)):
            with self:
                return kernel(*args, **kwargs)
        result = op(*args, **kwargs)
        if name in _PRODUCTS:
            return self._by_head(traced, result)
        if name.startswith("conv"):
            self._convolution(args[0], args[1], result)
        elif (op.is_view or name in _RESHAPES) and name not in _COPIES:
            _follow_view(op, args, kwargs, result)
        elif name in ("cat", "concat", "concatenate", "stack"):
            self._concatenation(name == "stack", args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0), result)
        else:
            operands = args[:1] if name in _COPIES else leaves((args, kwargs))
            for output in leaves(result):
                self._elementwise(operands, output)
        return result

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`weight` has its output features in the last dim, and its input features in the one before."""
        if x.shape[-1] != weight.shape[-2]:
            raise ValueError(f"an input of shape {tuple(x.shape)} does not fit a layer of {weight.shape[-2]} features")
        channels, result = self.channels, x.new_zeros(*x.shape[:-1], weight.shape[-1])
        by_dim = {grids.varying(grid): grid.flatten() for grid in _origin(weight).grids}
        inputs, outputs = by_dim.get((-2,)), by_dim.get((-1,))
        arriving = _origin(x).grids[:1]
        if inputs is None or outputs is None:
            return result
        if arriving and set(grids.varying(arriving[0])) - {-1}:  # the same layer for each head
            channels.broadcasts.add((channels.side_of(inputs).name, channels.side_of(arriving[0])))
            return _tag(result, Origin([channels.collapse(arriving[0], [-1])]))
        channels.uses[Use(channels.side_of(inputs), channels.side_of(outputs))] = None
        for grid in arriving:
            channels.join(grid, inputs)
        return _tag(result, Origin(channels.meet([outputs, *_origin(bias).grids])))

    def _embedding(self, table: Tensor, indices: Tensor) -> Tensor:
        origin = _origin(table)
        self.channels.tables[self.channels.side_of(origin.grids[0]).name] = None
        columns = [grid.flatten() for grid in origin.grids if grids.varying(grid) == (-1,)]
        return _tag(table.new_zeros(*indices.shape, table.shape[-1]), Origin(columns))

    def _convolution(self, x: Tensor, kernel: Tensor, result: Tensor) -> None:
        """Convolutions are not sharded, and so neither are the channels around them."""
        outputs = [grid.reshape(-1, *[1] * (kernel.ndim - 2)) for grid in _origin(kernel).grids[:1]]
        self.channels.pinned.update(map(self.channels.side_of, _origin(x).grids + outputs))
        _tag(result, Origin([grid for grid in outputs if grids.fits(grid, result.shape)]))

    def _by_head(self, operands: list[Tensor], result: Tensor) -> Tensor:
        """A product of activations needs the last two dims of each whole."""
        found = []
        for grid in (grid for x in operands for grid in _origin(x).grids):
            grid = self.channels.collapse(grid, [dim for dim in grids.varying(grid) if dim >= -2])
            if -3 in grids.varying(grid) and result.ndim > 2:
                grid = grid.repeat_interleave(result.shape[-3] // grid.shape[-3], -3)  # grouped queries
            found += [grid] if grids.fits(grid, result.shape) else []
        return _tag(result, Origin(self.channels.meet(found)))

    def _concatenation(self, stacks: bool, parts: Sequence[Tensor], dim: int, result: Tensor) -> None:
        dim = dim % result.ndim - result.ndim
        parts = [x for x in parts if x.numel()]
        found = [next(iter(_origin(x).grids), torch.zeros((), dtype=torch.long)) for x in parts]
        if stacks:
            found = [grids.aligned(grid, result.ndim - 1).unsqueeze(dim) for grid in found]
        elif any(_origin(x).is_weight for x in parts) or not any(dim in grids.varying(grid) for grid in found):
            return self._elementwise(parts, result)
        sizes = [1 if stacks else x.shape[dim] for x in parts]
        if sizes:
            _tag(result, Origin([grids.concatenated(found, sizes, dim, result.ndim)]))

    def _elementwise(self, operands: Sequence[Tensor], result: Tensor) -> None:
        """Also the guess for every other operator: channels stay where their dims keep their sizes."""
        if not (result.is_floating_point() or result.is_complex()) or not result.numel():
            return
        found = [grid for x in operands for grid in _origin(x).grids if grids.fits(grid, result.shape)]
        values = [x for x in operands if x.is_floating_point() and x.ndim]
        if len(values) == 1 and _origin(values[0]).is_weight:
            _tag(result, Origin(found, is_weight=True))
        else:
            _tag(result, Origin(self.channels.meet(found)))


def _product_with_weight(name: str, args: Args) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The input, the weight as the right factor, and the bias."""
    if name == "linear" and args[1].ndim == 2 and _origin(args[1]).is_weight:
        transposed = [grids.aligned(grid, 2).mT for grid in _origin(args[1]).grids]
        return args[0], _tag(args[1].mT, Origin(transposed, is_weight=True)), args[2] if len(args) > 2 else None
    if name in _PRODUCTS or "grouped_mm" in name:
        bias, (x, weight) = (args[0], args[1:3]) if "add" in name else (None, args[:2])
        if _origin(weight).is_weight and 2 <= weight.ndim <= x.ndim + ("grouped_mm" in name):
            return x, weight, bias
    return None


def _follow_view(op: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
    x, views, name = args[0], leaves(result), op.overloadpacket.__name__
    origin = _origin(x)
    if name in ("view_as_complex", "view_as_real"):  # rotary embeddings: a pair counts as its first channel
        moved = [[grid[..., 0] if name == "view_as_complex" else grid[..., None]] for grid in origin.grids]
    elif name in _RESHAPES:
        if x.numel() > _LARGEST_RESHAPE or x.numel() != result.numel():
            return
        moved = [[grid.expand(x.shape).reshape(result.shape)] for grid in origin.grids]
    else:
        moved = [leaves(op(grid.expand(x.shape), *args[1:], **kwargs)) for grid in origin.grids]
    for index, view in enumerate(views):
        if view.numel():
            _tag(view, Origin([grids.compact(each[index]) for each in moved], origin.is_weight))


def _origin(x: Tensor | None) -> Origin:
    return getattr(x, _ATTRIBUTE, None) or Origin([])


def _tag(x: Tensor, origin: Origin) -> Tensor:
    setattr(x, _ATTRIBUTE, origin)
    return x
