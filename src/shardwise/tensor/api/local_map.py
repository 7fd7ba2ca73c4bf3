"""Running a function of plain tensors on the shards of distributed ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base import checks, torch_private, transforms
from shardwise.base.errors import ShardwiseAssertionError, ShardwiseRuntimeError, ShardwiseValueError
from shardwise.base.trace import trace
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.comm.redistribute.moves import between
from shardwise.layout import runs
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.placements import Placement, Replicate, from_pytorch, normalize, to_layout
from shardwise.tensor.api import closures
from shardwise.tensor.api.local import differentiable_shard
from shardwise.tensor.core import aliasing, history, reading
from shardwise.tensor.core.meshes import given_or_current, layout_on
from shardwise.tensor.core.watch import RawWrites, counting_writes
from shardwise.tensor.dtensor import DTensor, held_by

Placements = Sequence[Placement] | None


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Placements | tuple[Placements, ...] = None,
    in_placements: Sequence[Placements] | None = None,
    in_grad_placements: Sequence[Placements] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable[..., Any]:
    """Makes `func` take DTensors: it gets their local tensors, and its results become DTensors. Also a decorator.

    Placements are given for each leaf of the positional arguments and of the results, with None for one that is no
    tensor. A DTensor among the keyword arguments stays one. With no DTensor argument, `func` is simply called.
    Pass each tensor that needs a gradient as an argument. For a replica that `func` holds itself, backward raises.

    Args:
        out_placements: How the ranks' results form each tensor. Their shards may be uneven.
        in_placements: The layouts that `func` needs. Another is an error, unless `redistribute_inputs` is set.
        in_grad_placements: The layouts of the gradients that `func` gives its local inputs. By default a replicated
            input, plain or not, gets the sum over the mesh dims along which some input or result is not replicated.
        device_mesh: The mesh of the results. By default that of the first DTensor argument.
    """
    if func is None:
        return lambda func: local_map(
            func,
            out_placements,
            in_placements,
            in_grad_placements,
            device_mesh,
            redistribute_inputs=redistribute_inputs,
        )
    checks.expect_flags(redistribute_inputs=redistribute_inputs)
    if not callable(func):
        raise checks.wrong_type("func", "a function of local tensors", func)
    for name, given in (("out", out_placements), ("in", in_placements), ("in_grad", in_grad_placements)):
        if not _is_nesting(given):
            raise checks.wrong_type(f"{name}_placements", "lists of placements, such as ([Shard(0)], None)", given)
    out_placements, in_placements, in_grad_placements = _ours((out_placements, in_placements, in_grad_placements))
    device_mesh = None if device_mesh is None else given_or_current(device_mesh)
    is_one = out_placements is None or any(isinstance(item, Placement) for item in out_placements)
    declared: list[Any] = [out_placements] if is_one else list(out_placements or ())

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        inputs, structure = torch_private.tree_flatten(args)
        needed = _one_each("in_placements", in_placements, inputs)
        gradients = _one_each("in_grad_placements", in_grad_placements, inputs)
        if not any(isinstance(x, DTensor) for x in inputs):
            return func(*args, **kwargs)
        given, inputs = inputs, [_laid_out(x, wanted, redistribute_inputs) for x, wanted in zip(inputs, needed)]
        mesh = device_mesh or next(x.device_mesh for x in inputs if isinstance(x, DTensor))
        copies = _copies(func, given, inputs)
        for copy in copies:
            inputs[copy.position] = copy.tensor
        local = [_shard(x, g) if isinstance(x, DTensor) else x for x, g in zip(inputs, gradients)]
        sums = _Sums(mesh, inputs, declared)
        if in_grad_placements is None and torch.is_grad_enabled():
            local = list(map(sums.reduced, inputs, local, needed))
            kwargs = {name: x if isinstance(x, DTensor) else sums.reduced(x, x, None) for name, x in kwargs.items()}
        sums.note_writable(inputs, local)
        sums.note_arguments([x for x in (*local, *kwargs.values()) if not isinstance(x, DTensor)])
        results, shape = torch_private.tree_flatten(sums.call(func, structure.unflatten(local), kwargs))
        sums.check_writes()
        for copy in copies:
            copy.write_back()
        outputs = [
            _distributed(sums.counted_once(sums.guarded(result), placements), mesh, placements)
            for result, placements in zip(results, _one_each("out_placements", declared, results))
        ]
        return shape.unflatten(_with_histories(outputs, given))

    return mapped


def _shard(x: DTensor, gradient: Placements) -> Tensor:
    """A write to a mirror is passed on once, after the function: see `_copies`."""
    if torch.compiler.is_dynamo_compiling():
        return x.to_local(grad_placements=gradient)
    return differentiable_shard(x, gradient)


def _is_nesting(given: Any) -> bool:
    if not isinstance(given, list | tuple):
        return given is None
    return all(isinstance(from_pytorch(item), Placement) or _is_nesting(item) for item in given)


def _with_histories(outputs: list[Any], inputs: list[Any]) -> list[Any]:
    """Only the DTensors among the inputs count. All else about the function may differ between ranks."""
    if not torch.compiler.is_compiling():
        distributed = [x for x in inputs if isinstance(x, DTensor)]
        for position, output in enumerate(outputs):
            if isinstance(output, DTensor):
                history.derived(output, distributed, position)
    return outputs


def _ours(placements: Any) -> Any:
    nested = isinstance(placements, list | tuple)
    return type(placements)(map(_ours, placements)) if nested else from_pytorch(placements)


def _one_each(name: str, placements: Sequence[Placements] | None, values: list[Any]) -> Sequence[Placements]:
    if placements is None:
        return [None] * len(values)
    if len(placements) != len(values) or any(isinstance(item, Placement) for item in placements):
        raise ShardwiseAssertionError(
            f"local_map has {len(values)} values for {name}={placements}. Give a tuple with a list of placements for "
            "each tensor, and None for each other value: ([Shard(0)], None)."
        )
    return placements


def _laid_out(x: Any, placements: Placements, may_move: bool) -> Any:
    if not isinstance(x, DTensor) or placements is None:
        return x
    if torch.compiler.is_dynamo_compiling() and x.placements == normalize(placements, x.device_mesh.grid, x.shape):
        return x
    return _redistribute_input(x, placements, may_move)


@torch_private.breaks_the_graph  # in a graph, a write to the copy could not be passed on
def _redistribute_input(x: DTensor, placements: Sequence[Placement], may_move: bool) -> DTensor:
    wanted = to_layout(placements, x.device_mesh.grid, x.shape)
    if x._layout.partial == wanted.partial and all(map(_serves_as, x._layout.shardings, wanted.shardings)):
        return x
    if not may_move:
        raise ShardwiseValueError(
            f"local_map expects {list(placements)} for an argument of shape {tuple(x.shape)}, and got "
            f"{list(x.placements)}. Redistribute it first, or pass redistribute_inputs=True."
        )
    return x.redistribute(placements=placements)


def _copies(func: Any, given: list[Any], inputs: list[Any]) -> list[_Copy]:
    """The arguments that the function gets a copy of, since they were moved or are views that needed communication."""
    if torch.compiler.is_dynamo_compiling():
        return []
    pairs = enumerate(zip(given, inputs))
    return [
        _Copy(func, i, x, seen) for i, (x, seen) in pairs if isinstance(x, DTensor) and (x._mirror or seen is not x)
    ]


class _Copy:
    """Passes the function's writes to `tensor` on to the argument."""

    def __init__(self, func: Any, position: int, argument: DTensor, tensor: DTensor) -> None:
        self.position, self._argument, self._is_moved = position, argument, tensor is not argument
        local, mesh = reading.local_of(tensor), tensor.device_mesh
        counting = counting_writes(local)
        self.tensor = tensor if counting is local else aliasing.view_of(tensor, counting, tensor._spec)
        self._version = aliasing.version_of(counting)
        while isinstance(func, functools.partial):
            func = func.func
        code: Any = getattr(func, "__code__", type(func))  # which outlasts a closure
        kind = code, position, mesh.key, self._is_moved, torch.is_grad_enabled(), local.requires_grad
        has_memory = type(local) is Tensor and not (local.is_meta or transforms.is_active() or mesh.coordinate is None)
        self._raw_writes = RawWrites(kind, {position: local} if has_memory else {})

    def write_back(self) -> None:
        argument, copy, position = self._argument, self.tensor, [self.position]
        if aliasing.version_of(copy._local) == self._version:
            refusal = (
                "A local_map function wrote to the memory of its argument {}, of which it had a copy, so the write "
                "would be lost. Use an in-place operator on the argument itself, or write to a clone()."
            )
            if not self._raw_writes.found(copy.device_mesh, position if self._is_moved else (), (), refusal):
                return
            if 0 in argument.stride():  # an expanded tensor cannot take it
                return
            argument, copy = argument.data, copy.data
        aliasing.note_write(copy)
        if self._is_moved:
            argument.copy_(copy)


def _serves_as(sharding: shardings.DimSharding, wanted: shardings.DimSharding) -> bool:
    """Consecutive shards of any lengths are a `Shard` here, as they are to `from_local`."""
    if sharding == wanted or len(sharding) != 1:
        return sharding == wanted
    return sharding == shardings.from_sizes(list(map(runs.length, sharding[0].shards)), shardings.axes_of(wanted))


def _distributed(result: Any, mesh: DeviceMesh, placements: Placements) -> Any:
    if isinstance(result, Tensor) != (placements is not None):
        raise ShardwiseAssertionError(
            f"local_map's function returned a {type(result).__name__} where out_placements has {placements}. "
            "Give a list of placements for each tensor, and None for each other value."
        )
    return result if placements is None else DTensor.from_local(result, mesh, placements)


class _Sums:
    """The default gradients of one call. Axes are those of the root mesh, so that inputs may be on its sub-meshes."""

    def __init__(self, mesh: DeviceMesh, inputs: list[Any], declared: list[Placements]) -> None:
        self._mesh, self._root, self._declared = mesh, mesh.root, declared
        layouts = [layout_on(x._spec, mesh.root) for x in inputs if isinstance(x, DTensor)]
        self._related = None not in layouts
        self._split = {axis for layout in layouts if layout for axis in layout.sharded_axes + layout.partial_axes}
        self._split.update(*map(self._split_by, declared))
        self._summed: set[int] = set()
        self._origins: list[tuple[Tensor, Tensor, int]] = []  # what `reduced` gave, for what, and for how many ranks
        self._communicated = False

    def _split_by(self, placements: Placements) -> set[int]:
        pairs = zip(placements or (), self._mesh.root_axes)
        return {axis for placement, axes in pairs if placement != Replicate() for axis in axes}

    def reduced(self, x: Any, local: Any, declared: Placements) -> Any:
        """`local`, with its gradient summed along the axes where the work is split and `x` is not."""
        if not (isinstance(local, Tensor) and transforms.tracks(local)):
            return local
        if isinstance(x, DTensor):
            layout = layout_on(x._spec, self._root)
            own = set(layout.sharded_axes + layout.partial_axes) if layout else set()
            replicated = Replicate() in x.placements
        else:
            own, replicated = self._split_by(declared), True
        if not self._related:
            return _refusing(local, "the arguments are on unrelated meshes") if replicated else local
        axes = tuple(sorted(self._split - own))
        if not axes or self._root.coordinate is None:
            return local
        self._summed.update(axes)
        source = Layout.replicated(self._root.grid, local.shape)  # all ranks along `axes` have the same shard
        move: Any = between(source, source._replace(reduced=axes), self._root.rank, local.device, local.device)
        summed = move(local)
        self._origins.append((summed, local, self._root.grid.size(axes)))
        return summed

    def note_arguments(self, local: list[Any]) -> None:
        self._arguments = [x for x in local if isinstance(x, Tensor) and x.requires_grad]
        self._edges = [] if torch.compiler.is_dynamo_compiling() else closures.edges_to(self._arguments)

    def note_writable(self, inputs: list[Any], local: list[Any]) -> None:
        is_watched = torch.is_grad_enabled() and not torch.compiler.is_compiling() and not transforms.is_active()
        pairs = [(x, shard) for x, shard in zip(inputs, local) if isinstance(x, Tensor)] if is_watched else []
        self._writable = [
            (shard, shard.requires_grad, aliasing.version_of(shard)) for x, shard in pairs if isinstance(x, DTensor)
        ]
        # Those whose gradient is summed on its way out have a graph of their own, which a write does not leave.
        self._detours = [
            (shard, shard.grad_fn, torch_private.base_of(held_by(x)))
            for x, shard in pairs
            if shard.requires_grad and torch_private.base_of(shard) is not torch_private.base_of(held_by(x))
        ]

    def check_writes(self) -> None:
        """A write to an argument is one more way out of the function."""
        for shard, had_graph, version in self._writable:
            if shard.requires_grad and aliasing.version_of(shard) != version:
                closures.check_written(shard, had_graph, self._root, self._split_axes(), self._edges)
        for shard, node, base in self._detours:
            if shard.grad_fn is node:
                continue
            origin, ranks = next(((x, ranks) for summed, x, ranks in self._origins if summed is shard), (shard, 0))
            if torch_private.base_of(origin) is base:
                with torch_private.preserving_version(origin):  # the function may have saved what it wrote
                    _Rejoin.apply(origin, shard, ranks)
            elif origin is not shard or base.grad_fn is None:  # or else it is `to_local`'s, which `forks.guard` watches
                raise ShardwiseRuntimeError(
                    f"A local_map function wrote to an argument, of local shape {tuple(shard.shape)}, whose gradient "
                    "is summed over the ranks. Later uses of that tensor would get a wrong gradient. "
                    "Write to a clone(), and return that if it is needed."
                )

    def _split_axes(self) -> tuple[int, ...]:
        return tuple([axis for axis in sorted(self._split) if self._root.shape[axis] > 1])

    def guarded(self, result: Any) -> Any:
        """`result`, of which no gradient goes unsummed to a tensor that the function holds itself."""
        if not isinstance(result, Tensor) or isinstance(result, DTensor) or not result.requires_grad:
            return result
        split = self._split_axes()
        if not split or not torch.is_grad_enabled():
            return result
        if torch.compiler.is_dynamo_compiling():
            return closures.guarded_in_graph(result, self._root, split, *self._arguments)
        return closures.guarded(result, self._root, split, self._edges)

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not any(placements and self._repeated(placements) for placements in self._declared):
            return func(*args, **kwargs)
        with trace() as ours, _collective_spy()() as theirs:
            results = func(*args, **kwargs)
        self._communicated = theirs.saw_one or bool(ours.collectives)
        return results

    def _repeated(self, placements: Placements) -> set[int]:
        return self._summed - self._split_by(placements)

    def counted_once(self, result: Any, placements: Placements) -> Any:
        """Every rank computes all of a replicated result, so each passes on only a share of its gradient to the sum."""
        repeated = self._repeated(placements)
        if not (repeated and isinstance(result, Tensor) and transforms.tracks(result)):
            return result
        if self._communicated:
            return _refusing(result, "the function communicates, and returns a replicated result")
        return _with_shared_gradient(result, self._root.grid.size(repeated)).clone()  # it may be written


def _with_shared_gradient(tensor: Tensor, count: float) -> Tensor:
    """An alias whose gradient is divided by `count`. A second backward passes through that division undivided."""

    def share(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        part = gradient / count
        return _with_shared_gradient(part, 1 / count) if transforms.tracks(part) else part

    return transforms.changing_gradient(tensor, share)


class _Rejoin(torch.autograd.Function):
    """Puts a write to `shard` into the graph of `origin`, which has the same memory. All `ranks` have made it."""

    @staticmethod
    def forward(ctx: Any, origin: Tensor, shard: Tensor, ranks: int) -> Tensor:
        ctx.mark_dirty(origin)
        ctx.ranks = ranks
        return origin

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return torch.zeros_like(gradient), gradient / ctx.ranks, None


def _refusing(tensor: Tensor, reason: str) -> Tensor:
    """`tensor`, with a backward that raises."""

    def refuse(gradient: Tensor) -> None:
        raise ShardwiseRuntimeError(
            f"local_map cannot tell whether the gradient of a replicated input is complete on each rank: {reason}. "
            "Pass in_grad_placements, with Partial() where each rank has one term, and Replicate() where it has all."
        )

    return transforms.changing_gradient(tensor, refuse).clone()


@functools.cache
def _collective_spy() -> Any:
    class Spy(torch_private.TorchDispatchMode):
        """Notices the collectives of `torch.distributed`."""

        saw_one = False

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.saw_one |= "c10d" in op.namespace
            return op(*args, **(kwargs or {}))

    return Spy
