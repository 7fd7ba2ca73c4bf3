"""Taking a state apart into a tree of plain values and a table of named tensors."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.checkpoint.format import values
from shardwise.checkpoint.format.values import OptimizerState, Path, Reference, label
from shardwise.checkpoint.state import objects, optimizers
from shardwise.tensor.dtensor import DTensor


class Snapshot:
    """A tensor that appears twice, as tied weights do, is in the table once."""

    def __init__(self, state: Any) -> None:
        if not (isinstance(state, Mapping) or objects.is_stateful(state)):
            raise ShardwiseTypeError(f"The state is a dict, or has a state_dict method. Got a {type(state).__name__}.")
        self.tensors: dict[str, Tensor] = {}
        self._references: dict[int, Reference] = {}
        self._parameter_names = objects.parameter_names(state)
        self.tree = self._walk(state, ())

    def _walk(self, value: Any, path: Path) -> Any:
        if isinstance(value, Tensor):
            return self._references.get(id(value)) or self._add(value, path)
        values.check_depth(path)
        if isinstance(value, torch.optim.Optimizer):
            return self._optimizer(value, path)
        if objects.is_stateful(value):
            return self._walk(objects.state_dict_of(value), path)
        if isinstance(value, Mapping) and not isinstance(value, collections.Counter):
            return {key: self._walk(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple | collections.deque):
            items = [self._walk(item, (*path, index)) for index, item in enumerate(value)]
            if isinstance(value, collections.deque):
                return collections.deque(items, value.maxlen)
            return items if isinstance(value, list) else tuple(items)
        return value

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: Path) -> OptimizerState:
        parameters = optimizers.parameters_of(optimizer)
        node, fields = OptimizerState(), optimizer.state_dict()
        node.kind, node.shapes = type(optimizer).__name__, [list(parameter.shape) for parameter in parameters]
        node.names = [self._parameter_names.get(id(parameter)) for parameter in parameters]
        labels = {index: name for index, name in enumerate(node.names) if name}
        for key, item in fields.items():
            if key == "state":  # named after the parameters, which unlike their numbers differ between pipeline stages
                node[key] = {i: self._walk(own, (*path, key, labels.get(i, i))) for i, own in item.items()}
            else:
                node[key] = self._walk(item, (*path, key))
        return node

    def _add(self, tensor: Tensor, path: Path) -> Reference:
        name = label(path).encode(errors="replace").decode()
        check_plain_data(tensor, name)
        if tensor.is_meta:
            raise ShardwiseValueError(f"Cannot save {name!r}: it is on the meta device, and has no values.")
        name = name.replace("@", "_")  # "w@3" is reserved for rank 3's own version of "w"
        while name in self.tensors or name == "__metadata__":
            name += "'"
        self.tensors[name] = tensor
        reference = self._references[id(tensor)] = Reference(name)
        return reference


def check_plain_data(tensor: Tensor, name: str) -> None:
    """We read and write memory directly, which is right only for dense tensors that own theirs."""
    if type(tensor) is DTensor:
        return
    if nn.parameter.is_lazy(tensor):
        raise ShardwiseValueError(f"{name!r} belongs to a lazy module, and has no shape yet. Run the module once.")
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ShardwiseTypeError(
            f"{name!r} is a sparse, quantized, nested or wrapped tensor ({type(tensor).__module__}."
            f"{type(tensor).__name__}, {tensor.layout}, {tensor.dtype}). Checkpoints hold dense tensors and "
            "Shardwise's DTensors: convert it to one."
        )
