"""Each public name and argument of PyTorch's either works here or stands in the migration guide."""

import importlib
import inspect
import pathlib

import pytest

import shardwise

GUIDE = (
    (pathlib.Path(__file__).parents[3] / "docs" / "migrating.md").read_text("utf-8").partition("## What to write")[2]
)
MODULES = ("tensor", "tensor.parallel", "tensor.experimental", "tensor.debug", "device_mesh", "fsdp")


def gaps_in_arguments(name, theirs, ours):
    try:
        wanted, taken = inspect.signature(theirs).parameters, inspect.signature(ours).parameters
    except (TypeError, ValueError):
        return
    order = list(taken)
    for position, (key, parameter) in enumerate(wanted.items()):
        if key.startswith("_") or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        mine = taken.get(key)
        moved = mine and parameter.kind is parameter.POSITIONAL_OR_KEYWORD and order.index(key) != position
        if mine is None or moved or (parameter.default is not parameter.empty and mine.default is parameter.empty):
            yield f"{name}({key})"


def gaps(name, theirs):
    ours = getattr(shardwise, name, None)
    if ours is None:
        yield name
        return
    if name != "DTensor":  # PyTorch's constructor is private in all but name
        yield from gaps_in_arguments(name, theirs, ours)
    for key in vars(theirs) if inspect.isclass(theirs) else ():
        if key.startswith("_") or key in getattr(ours, "__annotations__", {}) or key == "module":  # set on instances
            continue
        if not hasattr(ours, key):
            yield f"{name}.{key}"
        elif inspect.isfunction(getattr(theirs, key)):
            yield from gaps_in_arguments(f"{name}.{key}", getattr(theirs, key), getattr(ours, key))


@pytest.mark.parametrize("module", MODULES)
def test_names_and_arguments(module):
    theirs = importlib.import_module(f"torch.distributed.{module}")
    found = [gap for name in theirs.__all__ for gap in gaps(name, getattr(theirs, name))]
    assert [gap for gap in found if f"`{gap}`" not in GUIDE] == []
