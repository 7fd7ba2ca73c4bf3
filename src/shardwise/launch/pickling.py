"""Pickling of what travels between the caller and its ranks."""

import contextlib
import functools
import importlib.machinery
import io
import marshal
import pkgutil
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from shardwise.base import torch_private

_CACHE: Any = type(functools.cache(len))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle drops the file name of code, which tracebacks need. Both ends run the same Python.
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        if (name := _global_name(obj)) is not None:
            return pkgutil.resolve_name, (name,)
        if type(obj) is _CACHE and obj.__module__ in {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
            return _cached, (obj.__wrapped__, obj.cache_parameters())  # it would go by a name that no rank has
        return super().reducer_override(obj)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _global_name(obj: Any) -> str | None:
    """For what each process has of its own, and no pickle can hold: operators, and modules of special classes."""
    if isinstance(obj, torch_private.OpOverload | torch_private.OpOverloadPacket):
        return f"torch:ops.{obj}"
    if not isinstance(obj, ModuleType) or type(obj) is ModuleType:
        return None
    if obj.__name__.startswith("torch.ops."):
        return obj.__name__.replace(".", ":", 1)
    return next((f"{name}:" for name, module in list(sys.modules.items()) if module is obj), None)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


@contextlib.contextmanager
def by_value_unless_importable(*objects: Any) -> Iterator[None]:
    """cloudpickle sends a function of any loaded module by name, even if the module was loaded from a bare path."""
    names = {str(getattr(getattr(item, "func", item), "__module__", None)) for item in objects}
    names -= cloudpickle.list_registry_pickle_by_value() | {"__main__"}
    modules = [sys.modules[name] for name in names if name in sys.modules and not _is_importable(name)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_importable(name: str) -> bool:
    package, _, rest = name.partition(".")
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    spec = next(filter(None, (finder.find_spec(package, None) for finder in finders)), None)
    if spec is not None and rest and spec.origin is None:  # a namespace package is any folder, so look inside
        return (
            importlib.machinery.PathFinder.find_spec(rest.partition(".")[0], spec.submodule_search_locations)
            is not None
        )
    return spec is not None
