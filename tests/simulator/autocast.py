"""CUDA's autocast, which casts other operators than the CPU's does. The lists are read from PyTorch's own header."""

import functools
import pathlib
import re

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulator.memory import NAME

_KEY = torch.DispatchKey.AutocastPrivateUse1


def listed(policy):
    header = (pathlib.Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h").read_text("utf-8")
    body = header.partition(f"#define AT_FORALL_{policy}(_)")[2].partition("\n\n")[0]
    entries = re.findall(r"_\((\w+)(?:, (\w+))?\)", body)
    return [
        op for name, overload in entries if (op := getattr(getattr(torch.ops.aten, name), overload or "default", 0))
    ]


def _is_eligible(x):
    return isinstance(x, torch.Tensor) and x.device.type == NAME and x.is_floating_point() and x.dtype != torch.float64


def _cast(dtype, op, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
    return op(*args, **kwargs)


def _lower_precision(op, args, kwargs):
    return _cast(torch.get_autocast_dtype(NAME), op, args, kwargs)


def _promote(op, args, kwargs):
    is_wide = any(_is_eligible(x) and x.dtype is torch.float32 for x in tree_leaves((args, kwargs)))
    return _cast(torch.float32, op, args, kwargs) if is_wide else _lower_precision(op, args, kwargs)


def _set_dtype(op, args, kwargs):
    given = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
    return op(*args, **(kwargs if given or not _is_eligible(args[0]) else kwargs | {"dtype": torch.float32}))


def _append_dtype(op, args, kwargs):
    dtype = torch.float32 if _is_eligible(args[0]) else args[0].dtype
    return torch.ops.aten.norm(args[0], *(args[1:] or [2]), **kwargs, dtype=dtype)


def policies():
    by_list = {
        "LOWER_PRECISION_FP": _lower_precision,
        "FP32": functools.partial(_cast, torch.float32),
        "FP32_SET_OPT_DTYPE": _set_dtype,
        "PROMOTE": _promote,
    }
    norms = dict.fromkeys([torch.ops.aten.norm.Scalar, torch.ops.aten.norm.ScalarOpt_dim], _append_dtype)
    found = {op: policy for name, policy in by_list.items() for op in listed(name)} | norms
    if hasattr(torch.ops.aten, "linalg_matrix_sqrth"):  # in a newer torch, whose header does not list it
        found[torch.ops.aten.linalg_matrix_sqrth.default] = by_list["FP32"]
    return found


def _kernel(policy, op, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_KEY)):
        return policy(op, args, kwargs)


def install():
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, _KEY.name)
    for op, policy in policies().items():
        kernels.impl(op, functools.partial(_kernel, policy, op), _KEY.name)
    return kernels, fallback
