"""The styles that shard a layer: by columns, by rows, or along the sequence."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from shardwise.base import checks, formats, torch_private
from shardwise.base.arguments import Args, Kwargs, map_leaves
from shardwise.base.errors import ShardwiseNotImplementedError, ShardwiseTypeError, ShardwiseValueError
from shardwise.comm.collectives import background
from shardwise.comm.job.caller import is_users
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout import sharding as shardings
from shardwise.layout.placements import CustomShard, Placement, Shard, from_pytorch
from shardwise.layout.sharding import DimSharding
from shardwise.parallel import weights, write_back
from shardwise.parallel.activations import (
    REPLICATE,
    arranged,
    distributed,
    for_split_work,
    handed_out,
    with_started_sum,
)
from shardwise.tensor.compile.nodes import one_move
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import layout_of
from shardwise.tensor.ops import products


class ParallelStyle(ABC):
    """How `parallelize_module` lays out one module. A style of your own implements `_apply`."""

    src_data_rank: int | None = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if missing := ", ".join(sorted(cls.__abstractmethods__)):
            raise ShardwiseTypeError(
                f"{cls.__name__} is abstract. Take a style such as ColwiseParallel, or subclass it and write {missing}."
            )
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise ShardwiseTypeError(f"{cls.__name__} takes no arguments.")
        return super().__new__(cls)

    @abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        """Changes `module` in place, and returns it."""

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:  # noqa: B027
        """Raises if `_apply` would. A plan is checked whole before any module changes."""


def checked_placement(name: str, value: Any) -> Placement | None:
    value = from_pytorch(value)
    if not isinstance(value, Placement | None):
        raise ShardwiseTypeError(f"{name} takes a placement, such as Shard(1) or Replicate(), and got {value!r}.")
    return value


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


@dataclass(kw_only=True, eq=False)
class _MatrixStyle(ParallelStyle):
    input_layouts: Placement | None = None
    output_layouts: Placement | None = None
    use_local_output: bool | None = None
    heads: int | None = None
    packed: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        checks.expect_flags(use_local_output=self.use_local_output)
        self.input_layouts = checked_placement("input_layouts", self.input_layouts)
        self.output_layouts = checked_placement("output_layouts", self.output_layouts)
        if self.heads is not None and not _is_count(self.heads):
            raise ShardwiseValueError(f"heads must be a positive integer, and is {self.heads!r}.")
        if not all(map(_is_count, self.packed if isinstance(self.packed, Sequence) else [self.packed])):
            raise ShardwiseValueError(f"packed must be a number of equal parts or their sizes, and is {self.packed!r}.")

    @abstractmethod
    def _dim(self, output_dim: int) -> int:
        """The dim of the weight to shard."""

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        self._sharding(module, device_mesh)
        weights.check_mesh(module, device_mesh)

    def _sharding(self, module: Any, tp_mesh: DeviceMesh) -> tuple[int, DimSharding]:
        output_dim = weights.output_dim(module)
        if output_dim is None or not isinstance(module.weight, nn.Parameter):
            inner = [name for name, child in module.named_modules() if name and weights.output_dim(child) is not None]
            raise ShardwiseNotImplementedError(
                f"{type(self).__name__} shards the weight parameter of a Linear, an Embedding or Hugging Face's "
                f"Conv1D, and got a {type(module).__name__}. "
                + (f"Name the layers inside it, such as {inner[:4]}, or use" if inner else "Leave it out, or use")
                + " shardwise.parallelize."
            )
        shape = tuple(module.weight.shape)
        if formats.holds_codes(module.weight) and getattr(module, "in_features", None) not in (None, shape[-1]):
            raise ShardwiseNotImplementedError(
                f"{type(self).__name__} cannot shard this {type(module).__name__} by features: it has "
                f"{module.in_features} inputs, and its weight is packed into the shape {shape}. Leave it out, or shard "
                "it with fully_shard or the dp of parallelize."
            )
        dim = self._dim(output_dim)
        return dim, weights.feature_sharding(module.weight.shape[dim], tp_mesh, self.heads, self.packed)

    def _shard_parameters(self, module: Any, tp_mesh: DeviceMesh) -> DimSharding:
        dim, sharding = self._sharding(module, tp_mesh)
        weights.lay_out(module.weight, tp_mesh, self.src_data_rank, dim, sharding)
        if getattr(module, "bias", None) is not None and dim == weights.output_dim(module):
            weights.lay_out(module.bias, tp_mesh, self.src_data_rank, 0, sharding)
        for parameter in module.parameters():
            weights.lay_out(parameter, tp_mesh, self.src_data_rank)
        return sharding


class ColwiseParallel(_MatrixStyle):
    """Shards the output features of a `Linear`, an `Embedding` or Hugging Face's `Conv1D`.

    Args:
        input_layouts: What a plain input is this rank's shard of. By default it is the whole input.
        output_layouts: The layout of the output. By default its last dim stays sharded.
        use_local_output: Whether to return the local tensor. By default only a replicated output is returned so.
        heads: Shard only between this many equal heads. With grouped queries, give the number of key heads everywhere.
        packed: The output is several projections side by side, each of which is sharded on its own: their number if
            they are equal, else their sizes. The weight keeps its order.
    """

    def _dim(self, output_dim: int) -> int:
        return output_dim

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._shard_parameters(module, device_mesh)
        gather_input(module, device_mesh, self.input_layouts or REPLICATE)
        if self.output_layouts or self.use_local_output:
            arrange_output(module, device_mesh, self.output_layouts or Shard(-1), self.use_local_output)
        return module


class RowwiseParallel(_MatrixStyle):
    """Shards the input features of a `Linear` or a `Conv1D`, or the rows of an `Embedding`, and sums the output.

    Args:
        input_layouts: What a plain input is this rank's shard of. By default the features are sharded as the
            weight is, and an embedding's indices are whole.
        output_layouts: The layout of the output, by default replicated. `Shard(1)` starts sequence parallelism.
        use_local_output: Whether to return the local tensor. By default only a replicated output is returned so.
        heads, packed: As in the `ColwiseParallel` that feeds this layer.
    """

    def _dim(self, output_dim: int) -> int:
        return 1 - output_dim

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        sharding = self._shard_parameters(module, device_mesh)
        if isinstance(module, nn.Embedding):
            gather_input(module, device_mesh, self.input_layouts or REPLICATE)
        else:
            given = self.input_layouts or Shard(-1)
            _map_input(module, _with_sharded_features, device_mesh, given, sharding)
            if (self.output_layouts or REPLICATE).is_replicate():
                overlap_sum(module, device_mesh)
        arrange_output(module, device_mesh, self.output_layouts or REPLICATE, self.use_local_output)
        return module


@dataclass(kw_only=True, eq=False)
class SequenceParallel(ParallelStyle):
    """Runs a norm or a dropout on an input that is sharded along the sequence. Its parameters are replicated.

    A plain input is this rank's shard of the sequence. The shards may differ in length.
    """

    sequence_dim: int = 1
    use_local_output: bool = False

    def __post_init__(self) -> None:
        checks.expect_flags(use_local_output=self.use_local_output)
        Shard(self.sequence_dim)

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        weights.check_mesh(module, device_mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for parameter in module.parameters():
            weights.lay_out(parameter, device_mesh, self.src_data_rank)
        module.register_forward_pre_hook(functools.partial(_shard_sequence, device_mesh, Shard(self.sequence_dim)))
        write_back.install(module)
        if self.use_local_output:
            module.register_forward_hook(_to_local)
        return module


# Hooks are partials of plain functions, so that a parallelized model can be copied and pickled.


def gather_input(module: nn.Module, tp_mesh: DeviceMesh, given: Placement = REPLICATE) -> None:
    _map_input(module, _gathered, tp_mesh, given)


def arrange_output(module: nn.Module, tp_mesh: DeviceMesh, placement: Placement, use_local: bool | None = None) -> None:
    before_users_hooks(module, functools.partial(_arrange, tp_mesh, placement, False))
    module.register_forward_hook(functools.partial(_arrange, tp_mesh, placement, use_local))


def before_users_hooks(module: nn.Module, move_output: Callable[..., Any]) -> None:
    """A hook from before the style may keep the output. That must be the tensor which later code writes to.

    One rank alone may have such a hook, so the collectives stay the same: a sum that is under way is taken first.
    """
    hooks = torch_private.call_hooks_of(module)[1]
    if not all(map(write_back.is_ours, hooks.values())):
        module.register_forward_hook(move_output, prepend=True)
        for key in [key for key, hook in hooks.items() if getattr(hook, "func", None) is _take_sum]:
            hooks.move_to_end(key, last=False)


def overlap_sum(module: nn.Module, tp_mesh: DeviceMesh) -> None:
    """For a layer whose output a later hook sums along `tp_mesh`. If it is large, the product starts that sum."""
    if isinstance(module, nn.Linear) and tp_mesh.coordinate and background.has_wire(tp_mesh.device):
        module.register_forward_pre_hook(functools.partial(_expect_sum, tp_mesh))
        module.register_forward_hook(functools.partial(_take_sum, tp_mesh), always_call=True)


def _expect_sum(tp_mesh: DeviceMesh, module: nn.Module, args: Args) -> None:
    if not torch.compiler.is_compiling():
        products.expect_sum(tp_mesh, (*args, torch_private.parameters_of(module).get("weight")))


def _take_sum(tp_mesh: DeviceMesh, module: nn.Module, args: Args, out: Any) -> Any:
    started = None if torch.compiler.is_compiling() else products.take_sum()
    return with_started_sum(out, tp_mesh, started) if started and isinstance(out, DTensor) else None


def _map_input(module: nn.Module, function: Callable[..., Tensor], *options: Any) -> None:
    may_write = not _only_reads(type(module).forward)
    if may_write:
        write_back.install(module)
    hook = _on_writable_input if may_write else _on_input
    module.register_forward_pre_hook(functools.partial(hook, function, options), with_kwargs=True)


def _only_reads(forward: Any) -> bool:
    """The file of its code may be a decorator's, and its `__module__` that of a function which it wraps."""
    package = str(getattr(forward, "__module__", "")).partition(".")[0]
    file = getattr(getattr(forward, "__code__", None), "co_filename", "")
    return package in ("torch", "transformers", "shardwise") and not is_users(file)


def _in_place_of(module: nn.Module, function: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
    moved = function(x, *options)
    if moved.shape != x.shape:  # `x` is a rank's shard
        return moved
    return write_back.in_place_of(module, x, moved, may_keep=True)


def _on_writable_input(function: Callable[..., Tensor], options: Args, module: nn.Module, *given: Any) -> Any:
    return _with_input(functools.partial(_in_place_of, module, function), options, *given)


def _for_hooks(function: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
    return write_back.for_hooks(x, function(x, *options))


def _on_input(function: Callable[..., Tensor], options: Args, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    if write_back.has_users_hooks(module):
        function = functools.partial(_for_hooks, function)
    return _with_input(function, options, args, kwargs)


def _with_input(function: Callable[..., Tensor], options: Args, args: Args, kwargs: Kwargs) -> Any:
    """A layer's one input may be passed by name."""
    if args:
        return (function(args[0], *options), *args[1:]), kwargs
    return args, {name: function(x, *options) if isinstance(x, Tensor) else x for name, x in kwargs.items()}


def _gathered(x: Tensor, tp_mesh: DeviceMesh, given: Placement) -> Tensor:
    return for_split_work(x if given.is_replicate() else distributed(x, tp_mesh, given), tp_mesh)


def _arrange(
    tp_mesh: DeviceMesh, placement: Placement, use_local: bool | None, module: Any, args: Any, out: Any
) -> Any:
    return handed_out(out, tp_mesh, placement, use_local)


@one_move
def _with_sharded_features(x: Tensor, tp_mesh: DeviceMesh, given: Placement, sharding: DimSharding) -> DTensor:
    if not isinstance(x, DTensor):
        is_shard = given.is_shard(-1) or given.is_shard(x.ndim - 1)
        x = _from_features(x, tp_mesh, sharding) if is_shard else distributed(x, tp_mesh, given)
    if layout_of(x).shardings[-1] or layout_of(x).is_replicated:
        return x  # the weight's sharding decides
    return arranged(x, tp_mesh, Shard(-1))


def _from_features(x: Tensor, tp_mesh: DeviceMesh, sharding: DimSharding) -> DTensor:
    """The input of which `x` holds this rank's features. The weight says how many those are, so nothing is sent."""
    size = sharding[0].size
    widths = [shardings.local_size(sharding, size, tp_mesh.grid, (index,)) for index in range(tp_mesh.size())]
    if x.shape[-1] == size and size not in widths:
        return distributed(x, tp_mesh)
    if tp_mesh.coordinate and x.shape[-1] != widths[tp_mesh.coordinate[0]]:
        raise ShardwiseValueError(
            f"A RowwiseParallel layer holds {widths} of its {size} input features on its ranks, but rank "
            f"{tp_mesh.rank} passed a plain tensor of shape {tuple(x.shape)}. Give it the same heads= and packed= as "
            "the layer before it, or pass it a DTensor."
        )
    return DTensor.from_local(x, tp_mesh, [CustomShard(x.ndim - 1, sharding)], shape=(*x.shape[:-1], size))


def _shard_sequence(tp_mesh: DeviceMesh, along: Shard, module: nn.Module, args: tuple[Any, ...]) -> Any:
    if not args or not isinstance(args[0], Tensor):
        raise ShardwiseValueError(
            f"This {type(module).__name__} is SequenceParallel, so its first positional argument must be a tensor."
        )
    x = distributed(args[0], tp_mesh, along)
    return write_back.in_place_of(module, x, arranged(x, tp_mesh, along)), *args[1:]


def _to_local(module: nn.Module, args: Any, output: Any) -> Any:
    return map_leaves(DTensor.to_local, output, DTensor)


_cut_sequence, _with_cut_features = _shard_sequence, _with_sharded_features  # as models pickled earlier name them


def _compare_input(*_: Any) -> None:
    """A hook that models pickled earlier name."""
