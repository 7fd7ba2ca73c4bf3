"""Describes what a program can call: the exported names, their arguments and attributes, and the command's flags.

At a release, record it with `python -m tests.released_api > tests/released/COMMIT.json`.
"""

import contextlib
import inspect
import io
import json
import re
import sys

import torch

import shardwise
from shardwise.launch.cli import main

COMMANDS = ("run", "inspect", "plan")


def arguments(function):
    """[name, kind, default] for each. A default that shows its address counts as present only."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))]
        for p in parameters
    ]


def members(cls):
    """The public ones that Shardwise defines, as opposed to those inherited from PyTorch or Python."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("shardwise")]
    names = {name for base in ours for name in (*vars(base), *vars(base).get("__annotations__", ()))}
    return sorted(name for name in names if not name.startswith("_"))


def instances():
    """An object of each class that users get from a function, or whose attributes `__init__` sets."""
    mesh = shardwise.init_device_mesh("meta", (2,))
    model = shardwise.fully_shard(torch.nn.Linear(2, 2, device="meta"), mesh=mesh)
    tensor = shardwise.ones(5, device_mesh=mesh, placements=[shardwise.Shard(0)])
    with shardwise.trace() as trace:
        tensor.full_tensor()
    with shardwise.dry_run(model) as dry_run:
        model(torch.ones(1, 2, device="meta")).sum().backward()
    with contextlib.redirect_stdout(io.StringIO()):
        explanation = shardwise.explain(tensor)
    layouts = {"input_layouts": shardwise.Replicate(), "desired_input_layouts": shardwise.Replicate()}
    results = {"output_layouts": shardwise.Replicate(), "desired_output_layouts": shardwise.Replicate()}
    return {
        "mesh": mesh,
        "custom placement": tensor[2:].placements[0],
        "trace": trace,
        "collective": trace.collectives[0],
        "explanation": explanation,
        "dry run": dry_run,
        "colwise": shardwise.ColwiseParallel(),
        "rowwise": shardwise.RowwiseParallel(),
        "sequence": shardwise.SequenceParallel(),
        "prepare input": shardwise.PrepareModuleInput(**layouts),
        "prepare output": shardwise.PrepareModuleOutput(**results),
        "prepare both": shardwise.PrepareModuleInputOutput(**layouts, **results),
        "counter": shardwise.CommDebugMode(),
    }


def flags(command):
    before, sys.argv = sys.argv, ["shardwise", command, "--help"]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            main()
    finally:
        sys.argv = before
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown.getvalue().partition("\n\n")[0])))


def describe():
    """By name: the arguments of what can be called, and None for the rest."""
    found = {}
    for name in shardwise.__all__:
        value = getattr(shardwise, name)
        found[name] = arguments(value)
        for member in members(value) if inspect.isclass(value) else ():
            method = getattr(value, member, None)
            found[f"{name}.{member}"] = arguments(method) if callable(method) else None
    for name, value in instances().items():
        found |= {f"{name}: {key}": None for key in dir(value) if not key.startswith("_")}
    return found | {f"shardwise {command} {flag}": None for command in COMMANDS for flag in flags(command)}


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in describe().items()) + "\n}")
