"""The outcome of a call as bytes, which hold its tensors' descriptions and not their values.

The stage that made the call reads them back too, so that all ranks go on with objects that are built alike.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base.errors import ShardwiseError, ShardwiseRuntimeError
from shardwise.models.surroundings import Path
from shardwise.tensor.ops.random.stream import state_of_generator

_ATOMS = {int, float, bool, str, bytes, type(None)}
_TENSOR, _OBJECT, _MODULE, _CLASS = range(4)


class _Writer(pickle.Pickler):
    describe: Callable[[Tensor], Any]
    paths: dict[int, Path]
    module_names: dict[nn.Module, str]

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _ATOMS or type(value) is tuple:
            return None
        if isinstance(value, Tensor) and (described := self.describe(value)) is not None:
            return _TENSOR, pickle.dumps(described)
        if id(value) in self.paths and not isinstance(value, type | torch.dtype | torch.device | torch.Size):
            return _OBJECT, pickle.dumps(self.paths[id(value)])
        if isinstance(value, nn.Module) and value in self.module_names:
            return _MODULE, self.module_names[value]
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return _CLASS, (value.__base__, value.__module__, value.__qualname__)
        return None


def dumps(
    value: Any, describe: Callable[[Tensor], Any], paths: dict[int, Path], module_names: dict[nn.Module, str]
) -> bytes:
    """What has a path, unless `describe` knows it, is named and not copied. So are the model's modules."""
    stream = io.BytesIO()
    writer = _Writer(stream)
    writer.describe, writer.paths, writer.module_names = describe, paths, module_names
    writer.dump(value)
    return stream.getvalue()


class _Reader(pickle.Unpickler):
    make: Callable[[Any], Tensor]
    follow: Callable[[Path], Any]
    model: nn.Module

    def persistent_load(self, reference: Any) -> Any:
        kind, detail = reference
        if kind in (_TENSOR, _OBJECT):
            return (self.make if kind == _TENSOR else self.follow)(pickle.loads(detail))
        return self.model.get_submodule(detail) if kind == _MODULE else _local_class(*detail)


def loads(data: bytes, make: Callable[[Any], Tensor], follow: Callable[[Path], Any], model: nn.Module) -> Any:
    reader = _Reader(io.BytesIO(data))
    reader.make, reader.follow, reader.model = make, follow, model
    return reader.load()


def _local_class(base: type, module: str, name: str) -> type:
    """One that a function has defined, which cannot be imported. The newest of that name is the one in use."""
    known: list[type] = type.__subclasses__(base)
    return [cls for cls in known if (cls.__module__, cls.__qualname__) == (module, name)][-1]


def can_send(value: Any) -> bool:
    """Not a closure, a weak reference or an open file, which stay with the stage that made them."""
    try:
        dumps(value, lambda _: (), {}, _EVERY_MODULE)
    except Exception:
        return False
    return True


class _EveryModule(dict[nn.Module, str]):
    def __contains__(self, module: object) -> bool:
        return True

    def __missing__(self, module: nn.Module) -> str:
        return ""


_EVERY_MODULE = _EveryModule()


def dump_error(error: BaseException, stage: int) -> bytes:
    """For the other stages to raise, so that code which catches it does so on all."""
    try:
        twin = pickle.loads(pickle.dumps(error))
    except Exception:
        twin = ShardwiseRuntimeError(str(error) if isinstance(error, ShardwiseError) else repr(error))
    twin.add_note(f"Raised on stage {stage} of the pipeline, whose ranks have the traceback.")
    return pickle.dumps(twin)


def _generators(device: torch.device) -> Iterator[tuple[Callable[[], Tensor], Callable[[Tensor], object]]]:
    for each in dict.fromkeys((torch.device("cpu"), device)):
        if each.type != "meta":
            yield state_of_generator(each, None)


def random_state(device: torch.device) -> list[bytes]:
    """The next stage draws on from where this one stopped, as one device would."""
    return [get_state().numpy().tobytes() for get_state, _ in _generators(device)]


def set_random_state(states: list[bytes], device: torch.device) -> None:
    for (_, set_state), state in zip(_generators(device), states):
        set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
