"""Operators on a sparse gradient. A rank has the entries of its own rows, under their local numbers.

What optimizers and clipping do works on the shards and stays sparse. Any other reader gets a dense copy.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch import Tensor

from shardwise.base.arguments import Args, Kwargs, leaves, map_leaves
from shardwise.base.errors import ShardwiseNotImplementedError, ShardwiseRuntimeError
from shardwise.layout import sharding as shardings
from shardwise.layout.layout import Layout
from shardwise.layout.sharding import WHOLE
from shardwise.rules.form import spelled_out
from shardwise.tensor.core import aliasing, history, reading
from shardwise.tensor.dtensor import DTensor, SparseDTensor, as_sparse, wrap

_ON_SHARDS = """
    add sub mul div truediv rmul radd neg pow square sqrt abs sign nan_to_num zero copy isnan isinf
    clone detach coalesce to_dense sparse_mask zeros_like to float double half bfloat16 cpu cuda
"""
_IN_PLACE = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__idiv__": "div", "__itruediv__": "div"}


def call(func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
    writes = (name.endswith("_") and not name.endswith("__")) or name in (*_IN_PLACE, "__setitem__")
    if name in ("is_complex", "is_floating_point"):
        return func(args[0]._local)
    if writes and name.startswith("_foreach_"):
        return _each(func, name.removeprefix("_foreach_"), args, kwargs)
    is_known = _IN_PLACE.get(name, name.strip("_")) in _ON_SHARDS.split()
    if is_known and "out" not in kwargs and _are_alike(leaves((args, kwargs))):
        return _on_shards(func, name, writes, args, kwargs)
    if any(type(x) is SparseDTensor for x in leaves((args[0] if writes else None, kwargs.get("out")))):
        raise ShardwiseNotImplementedError(
            f"{name} cannot write to a sparse gradient that is sharded. Write to its _values(), or make it dense "
            "first: parameter.grad = parameter.grad.to_dense()."
        )
    args, kwargs = map_leaves(Tensor.to_dense, (args, kwargs), SparseDTensor)
    return func(*args, **kwargs)


def _are_alike(tensors: list[Tensor]) -> bool:
    """Whether all but numbers have one layout."""
    shaped: list[Any] = [x for x in tensors if x.ndim]
    return all(
        isinstance(x, DTensor) and x.device_mesh == shaped[0].device_mesh and x._layout == shaped[0]._layout
        for x in shaped
    )


def _on_shards(func: Any, name: str, writes: bool, args: Args, kwargs: Kwargs) -> Any:
    tensors = leaves((args, kwargs), DTensor)
    first = next(x for x in tensors if x.ndim)
    given = [] if name in ("to", "cuda") else [*args, *kwargs.values()]  # a device's index differs by rank
    numbers = [x for x in given if type(x) in (int, float)]
    plain = [history.of_plain(x, first.device_mesh) for x in given if type(x) is Tensor]
    made = history.mix(history.of_text(name), history.of_numbers(numbers), *history.of_each(tensors), *plain)
    args, kwargs = map_leaves(lambda x: reading.local_of(x) if x.ndim else reading.whole(x), (args, kwargs), DTensor)
    if name.strip("_") in ("add", "sub") and [getattr(x, "is_sparse", None) for x in args[:2]] == [True, False]:
        args = args[0], args[1].to_sparse(1) if args[1].ndim else args[1], *args[2:]  # a momentum that was loaded
    result = func(*args, **kwargs)
    if name == "coalesce":  # whether it is a copy must not depend on the rank
        result = first._local if _is_coalesced(first) else result.clone() if result is first._local else result
    if writes:
        aliasing.note_write(first)
        history.rewrite(first, made)
    if result is first._local:
        return first
    spec = first._spec.with_layout(first._layout).holding(result)
    made_tensor = aliasing.view_of(first, result, spec) if name == "detach" else history.give(wrap(result, spec), made)
    return as_sparse(made_tensor)


def _each(func: Any, method: str, args: Args, kwargs: Kwargs) -> Any:
    """A list operator in place. The positions without a sparse tensor still share a call."""
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    apart = {index for column in lists for index, x in enumerate(column) if type(x) is SparseDTensor}
    for index in sorted(apart):
        target, *rest = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
        options = {"value": rest.pop()} if method.startswith("addc") and len(rest) > 2 else kwargs
        getattr(target, method)(*rest, **options)
    if len(apart) < len(lists[0]):
        others = [
            [x for index, x in enumerate(arg) if index not in apart] if isinstance(arg, list | tuple) else arg
            for arg in args
        ]
        func(*others, **kwargs)
    return args[0]


def _entries(tensor: SparseDTensor) -> Layout:
    """The layout of its values: each rank's, one after the other."""
    layout, mesh = tensor._layout, tensor.device_mesh
    axes = shardings.axes_of(layout.shardings[0])
    mine = json.dumps(tensor._local._nnz()).encode()
    counts = list(map(json.loads, mesh.group(axes).exchange(mine, "of the size of a sparse gradient")))
    rows = shardings.from_sizes(counts, axes) if axes else WHOLE
    return Layout(layout.mesh, (sum(counts), *layout.shape[1:]), (rows, *layout.shardings[1:]))


def _part(name: str, tensor: SparseDTensor) -> Tensor:
    if not (name.startswith("_") or _is_coalesced(tensor)):
        raise ShardwiseRuntimeError(f"Cannot get {name} on an uncoalesced tensor. Call coalesce() first.")
    return getattr(tensor._local, name)()


def _values(name: str, tensor: SparseDTensor) -> DTensor:
    local = _part(name, tensor)
    return aliasing.view_of(tensor, local, tensor._spec.with_layout(_entries(tensor)))


def _indices(name: str, tensor: SparseDTensor) -> DTensor:
    local, entries, mesh = _part(name, tensor), _entries(tensor), tensor.device_mesh
    held = spelled_out(tensor._layout.runs(mesh.coordinate)[0], local.device)  # type: ignore[arg-type]
    layout = Layout(mesh.grid, (1, entries.shape[0]), (WHOLE, entries.shardings[0]))
    return history.copied(wrap(held[local], tensor._spec.with_layout(layout).holding(local)), tensor)


def _full_tensor(tensor: SparseDTensor, **options: Any) -> Tensor:
    indices, values = tensor._indices().full_tensor(), tensor._values().full_tensor(**options)  # type: ignore[attr-defined]
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)


def _is_coalesced(tensor: SparseDTensor) -> bool:
    """A shard of one entry or none always is, so the ranks must be asked."""
    mine = bytes([tensor._local.is_coalesced()])
    return all(x[0] for x in tensor.device_mesh.everyone.exchange(mine, "of the order of a sparse gradient"))


def _set_data(tensor: SparseDTensor, value: Tensor) -> None:
    if not (type(value) is SparseDTensor and _are_alike([tensor, value])):
        raise ShardwiseNotImplementedError(
            "The .data of a sparse gradient takes only a sparse tensor of the same layout. Assign to .grad instead."
        )
    tensor._local.data = value._local
    tensor._spec = value._spec
    history.rewrite(tensor, history.of(value))


def _direct(function: Any) -> Any:
    return lambda *args, **kwargs: call(function, (), args, kwargs)


def _of_dense(name: str) -> Any:
    return lambda tensor, *args, **kwargs: getattr(tensor.to_dense(), name)(*args, **kwargs)


_METHODS: dict[str, Any] = {
    **{name: _direct(getattr(Tensor, name)) for name in SparseDTensor.DIRECT},
    **{name: _of_dense(name) for name in ("redistribute", "tolist", "item", "numpy", "__array__")},
    **{name: functools.partialmethod(lambda x, name: _values(name, x), name) for name in ("values", "_values")},
    **{name: functools.partialmethod(lambda x, name: _indices(name, x), name) for name in ("indices", "_indices")},
    "__torch_function__": staticmethod(call),
    "__deepcopy__": lambda tensor, memo: tensor.clone(),
    "_nnz": lambda tensor: _entries(tensor).shape[0],
    "data": property(Tensor.detach, _set_data),
    "dense_dim": lambda tensor: tensor._local.dense_dim(),
    "sparse_dim": lambda tensor: tensor._local.sparse_dim(),
    "full_tensor": _full_tensor,
    "is_coalesced": _is_coalesced,
}
for _name, _method in _METHODS.items():
    setattr(SparseDTensor, _name, _method)
