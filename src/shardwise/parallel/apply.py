"""Applying styles to the modules that a plan names."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import warnings
from collections.abc import Iterator, Mapping
from typing import TypeVar

from torch import nn

from shardwise.base import checks, formats, shardable
from shardwise.base.dispatch_state import mode_of_weights
from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.parallel import buckets, ties
from shardwise.parallel.styles import ParallelStyle, SequenceParallel
from shardwise.tensor.api.placing import check_source
from shardwise.tensor.api.restoring import restore_in_forward
from shardwise.tensor.core.meshes import given_or_current

M = TypeVar("M", bound=nn.Module)

LOCAL_STYLE = "_shardwise_local_style"  # on a module: the name of a style that hands out local tensors there


def parallelize_module(
    module: M,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> M:
    """Applies a style to `module`, or each style of a dict to the submodules that its key names. In place.

        parallelize_module(model, mesh["tp"], {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()})

    Each dotted part of a key is a wildcard pattern for one level. Parameters keep their identity, so ties and
    optimizers keep working. Their values are those of the rank at position `src_data_rank`; with None, each rank
    shards its own. Two parameters that only share memory lose that tie, so an optimizer's step on them raises.
    """
    checks.expect("module", module, nn.Module, "an nn.Module")
    tp_mesh = given_or_current(device_mesh)
    check_source(src_data_rank, tp_mesh)
    if parallelize_plan is None:
        warnings.warn("parallelize_module got no plan, and did nothing. shardwise.parallelize finds one.", stacklevel=2)
        return module
    if tp_mesh.ndim != 1:
        raise ShardwiseValueError(f'parallelize_module takes a 1-D mesh, and got {tp_mesh}. Pass a slice: mesh["tp"].')
    steps = checked_steps(module, tp_mesh, parallelize_plan)
    with mode_of_weights(module.parameters()), ties.watching(module.modules()):
        for target, style in steps:
            style.src_data_rank = src_data_rank
            style._apply(target, tp_mesh)
            if getattr(style, "use_local_output", None) or getattr(style, "use_local_input", None):
                vars(target)[LOCAL_STYLE] = type(style).__name__
        norms = [inner for target, style in steps if isinstance(style, SequenceParallel) for inner in target.modules()]
        buckets.sum_gradients_together(module, buckets.slots_of(norms), tp_mesh)
    restore_in_forward(module)
    return module


def checked_steps(
    module: nn.Module, tp_mesh: DeviceMesh, plan: ParallelStyle | Mapping[str, ParallelStyle]
) -> list[tuple[nn.Module, ParallelStyle]]:
    """Each module that `plan` names, with its style, once all of them are known to fit."""
    steps = []
    for pattern, style in (plan if isinstance(plan, Mapping) else {"": plan}).items():
        if not isinstance(pattern, str) or not isinstance(style, ParallelStyle):
            raise ShardwiseTypeError(
                f"A plan is a style, such as ColwiseParallel(), or a dict from module names to styles. Got {style!r}"
                + (f" under {pattern!r}." if pattern != "" else ".")
            )
        steps += [(target, style) for target in matching(module, pattern)]
    for target, style in steps:
        for name, parameter in target.named_parameters(recurse=False):
            shardable.check_tensor(f"The {name} of a {type(target).__name__}", parameter)
        formats.check_all([(f"the {n} of a {type(target).__name__}", p) for n, p in target.named_parameters()])
        style._check(target, tp_mesh)
    return steps


def matching(root: nn.Module, pattern: str) -> list[nn.Module]:
    """The submodules that `pattern` names, each once. None is an error."""
    named, parts = dict(root.named_modules(remove_duplicate=False)), pattern.split(".")
    found = [
        module
        for name, module in named.items()
        if bool(name) == bool(pattern)
        and name.count(".") == len(parts) - 1
        and all(map(fnmatch.fnmatchcase, name.split("."), parts))
    ]
    if not found:
        names = {".".join("*" if part.isdigit() else part for part in name.split(".")) for name in named if name}
        nearest = difflib.get_close_matches(pattern, sorted(names), n=5, cutoff=0)
        raise ShardwiseValueError(
            f"The pattern {pattern!r} matches no module of this {type(root).__name__}. The nearest names are "
            f"{nearest}. A * stands for one level."
        )
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def loss_parallel() -> Iterator[None]:
    """For code written for PyTorch. It changes nothing: a loss never gathers logits that are sharded by class."""
    yield
