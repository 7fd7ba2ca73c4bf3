"""The objects that a dataset and its transforms hold."""

from __future__ import annotations

import dis
import functools
import itertools
import random
import site
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_DEPTH, WIDTH = 8, 32  # the search must not visit each of a million rows
_SHARED = (*GENERATORS, Iterator, list, dict, set)  # of a library's globals and class attributes, only these count
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())
# Their random draws are from the global generators, if they make any.
_KNOWN = {"torch", "torchvision", "numpy", "PIL", "pandas", "pyarrow", "datasets", "tokenizers", "transformers"}


def of(dataset: Any) -> list[Any]:
    """The dataset, and what can be reached from it in a few steps."""
    level, seen = [dataset], {id(dataset): dataset}
    for _ in range(_DEPTH):
        level = list({id(part): part for value in level for part in _parts(value) if id(part) not in seen}.values())
        seen.update({id(value): value for value in level})
    return list(seen.values())


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return [*cells, *(value.__defaults__ or ()), *_named_by(value)]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, type):
        return _of_own_classes(value)
    if isinstance(value, types.ModuleType | torch.Tensor | int | float | str | bytes):
        return ()
    items = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
    methods = [getattr(type(value), name, None) for name in ("__getitem__", "__getitems__", "__call__")]
    of_class = [x for name, x in vars(type(value)).items() if not name.startswith("__") and isinstance(x, _SHARED)]
    of_class += _of_own_classes(type(value))
    return [*itertools.islice(items, WIDTH), *getattr(value, "__dict__", {}).values(), *methods, *of_class]


def _of_own_classes(kind: type) -> list[Any]:
    """The methods and attributes that the program's own classes give it, apart from the likes of `__init__`."""
    own = [base for base in kind.__mro__ if is_own(base.__module__)]
    return [x for base in own for name, x in vars(base).items() if not name.startswith("__")]


def _named_by(function: types.FunctionType) -> list[Any]:
    """The globals that it reads. For one of the program's own modules, those attributes that it may read."""
    loaded, names = names_in(function.__code__)
    found = [function.__globals__.get(name) for name in loaded]
    if not is_own(function.__globals__.get("__name__")):
        return [x for x in found if isinstance(x, _SHARED)]
    modules = [x for x in found if isinstance(x, types.ModuleType) and is_own(x.__name__)]
    return found + [vars(module).get(name) for module in modules for name in names]


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Those of globals, and all. A lambda or a comprehension in it has code of its own."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return loaded + [x for each, _ in inner for x in each], [*code.co_names, *(x for _, each in inner for x in each)]


def is_of_unknown_library(value: Any) -> bool:
    """Such a module, function or object may keep a generator or other state out of sight, as OpenCV does."""
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    package = module.partition(".")[0] if isinstance(module, str) else "builtins"
    return package not in _KNOWN and package not in sys.stdlib_module_names and not is_own(module)


def is_own(module: Any) -> bool:
    """Whether the module of this name is the program's. A search through a library's code would find too much."""
    if not isinstance(module, str) or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not str(getattr(sys.modules.get(module), "__file__", "")).startswith(_LIBRARIES)
