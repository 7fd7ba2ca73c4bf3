"""Where the single-device program enters a parallelized model: its `forward` and its `generate`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from shardwise.base import memory, torch_private
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.modes import state
from shardwise.base.text import show_type
from shardwise.comm import agreement
from shardwise.comm.device_mesh import DeviceMesh
from shardwise.fsdp.module import FSDPModule, run_part
from shardwise.layout import cut as cuts
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes
from shardwise.layout.placements import Replicate, Shard
from shardwise.models.build import InputStep, blocks_of
from shardwise.parallel.activations import distributed
from shardwise.tensor.arguments import Args, Kwargs, leaves, map_leaves
from shardwise.tensor.compiler.nodes import one_node
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.random.stream import first_rank_stream

COMPARED_CALLS = 3
_ENTRY = "_shardwise_entry"

# These stay plain. Each rank slices what it needs, and the model can branch on their values with nothing sent.
_SIDE_INPUTS = ("mask", "position", "label", "cache", "past")

_inside = contextvars.ContextVar("inside", default=False)
_generating = contextvars.ContextVar("generating", default=False)


def is_generating() -> bool:
    return not is_dynamo_compiling() and _generating.get()


def entry_of(module: nn.Module) -> Entry | None:
    return vars(module).get(_ENTRY)


def _ways_in(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    """The modules that a caller may give a batch to, each with the sharded module that holds its parameters.

    They are the model, the backbones in it, and whatever can generate, since PEFT hands `generate` on to that.
    """
    blocks = set(blocks_of(model))

    def walk(module: nn.Module, owner: nn.Module | None, in_block: bool) -> Iterator[Any]:
        owner, in_block = module if isinstance(module, FSDPModule) else owner, in_block or module in blocks
        is_backbone = not in_block and any(
            part in blocks if blocks else next(part.parameters(recurse=False), None) is not None
            for part in module.modules()
            if part is not module
        )
        has_forward = type(module).forward is not nn.Module.forward
        if _generates(module) or (has_forward and is_backbone) or (module is model and not _is_compiled(module)):
            yield module, owner
        for child in module.children():
            yield from walk(child, owner, in_block)

    return iter(dict(walk(model, None, False)).items())


def _is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def _generates(module: nn.Module) -> bool:
    return callable(getattr(type(module), "generate", None))


class Entry:
    """It is in force while `holds` is positive."""

    def __init__(self, mesh: DeviceMesh, batch_axes: Axes, batch_dim: int, input_steps: Sequence[InputStep]) -> None:
        self.mesh, self.batch_axes, self.batch_dim, self.input_steps = mesh, batch_axes, batch_dim, input_steps
        self.compared = self.holds = 0
        self.is_permanent = False
        self._wrapped: list[tuple[nn.Module, str, Any, Any]] = []  # with the wrapper, and the attribute that it hides

    def install(self, model: nn.Module) -> None:
        for module, owner in _ways_in(model):
            if entry_of(module) is None:
                vars(module)[_ENTRY] = self
                parameters = inspect.signature(module.forward).parameters.values()
                names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
                self._wrap(module, "forward", self.forward, module, owner, names)
                if _generates(module):
                    self._wrap(module, "generate", self.generate, module, owner)

    def _wrap(self, module: nn.Module, name: str, wrapper: Callable[..., Any], *bound: Any) -> None:
        """With a partial, which is copied along with the model and shows the method's signature."""
        method = getattr(module, name)
        wrapped = functools.update_wrapper(functools.partial(wrapper, method, *bound), method, updated=())
        self._wrapped.append((module, name, wrapped, vars(module).get(name)))
        vars(module)[name] = wrapped

    def hold(self, change: int) -> None:
        self.holds += change
        while self._wrapped and not self.holds:
            module, name, wrapper, hidden = self._wrapped.pop()
            vars(module).pop(_ENTRY, None)
            if vars(module).get(name) is wrapper:  # else it has been wrapped in turn, and only passes calls on
                del vars(module)[name]
                vars(module).update({} if hidden is None else {name: hidden})

    def forward(self, method: Any, module: Any, owner: Any, names: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
        if not self.holds:
            return method(*args, **kwargs)
        if is_dynamo_compiling():
            return self._call(method, names, args, kwargs)
        is_model = _generates(module) or module is self._wrapped[0][0]
        if owner is not None:
            method = functools.partial(run_part, owner, module, method)
        if _inside.get():
            output = self._call(method, names, args, kwargs)
        else:
            with _Entered(self, (args, kwargs)):
                output = self._call(method, names, args, kwargs)
        return _with_whole_logits(output) if is_generating() and is_model else output

    def _call(self, method: Any, names: Sequence[str], args: Args, kwargs: Kwargs) -> Any:
        if self.batch_axes or self.input_steps:
            args, kwargs = self._laid_out(names, args, kwargs)
        return method(*args, **kwargs)

    def generate(self, method: Any, module: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Only the model runs distributed. The search around it runs on plain tensors, alike on every rank."""
        if not self.holds:
            return method(*args, **kwargs)
        if owner is not None:
            method = functools.partial(run_part, owner, owner, method)
        if _generating.get():
            return method(*args, **kwargs)
        args, kwargs = _whole((args, kwargs))
        with _Entered(self, (args, kwargs)), _set(_generating):
            return _whole(method(*args, **kwargs))

    def compare(self, inputs: Any) -> None:
        if self.compared >= COMPARED_CALLS and not state.checked:
            return
        mesh, plain = self.mesh, [x for x in leaves(inputs) if not isinstance(x, DTensor)]
        differing = agreement.dissenters(b"".join(sorted(map(_digest, plain))), mesh.everyone)
        if not differing:
            self.compared += 1
            return
        placements = [Shard(self.batch_dim) if axis in self.batch_axes else Replicate() for axis in range(mesh.ndim)]
        own_part = (
            " To pass each rank's own part instead, wrap every tensor of it, labels and masks too:\n"
            f"    shardwise.DTensor.from_local(part, mesh, {placements})"
        )
        raise ShardwiseValueError(
            f"Ranks {differing} passed other plain tensors to the model than rank {mesh.grid.ranks[0]} did. Here their "
            f"shapes are {[tuple(x.shape) for x in plain]}. A parallelized model runs the single-device program, so "
            "every rank passes the whole batch: seed the ranks alike, and use no DistributedSampler. Under Trainer or "
            "Accelerate, use shardwise.adapt(Trainer) or shardwise.adapt(Accelerator). For a DataLoader, use "
            "shardwise.distribute_loader(loader, model)." + (own_part if self.batch_axes else "")
        )

    def _laid_out(self, names: Sequence[str], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        named = [*zip([*names, *[""] * len(args)], args), *kwargs.items()]
        main = [x for name, value in named if not _is_side_input(name) for x in leaves(value)]
        rows = next((x.shape[self._dim(x)] for x in main if x.ndim), None)
        done: dict[int, Tensor] = {}  # attention tells self-attention by `query is key`

        def lay_out(name: str, x: Tensor) -> Tensor:
            if id(x) not in done:
                is_batch = self.batch_axes and x.ndim and x.shape[self._dim(x)] == rows and not _is_side_input(name)
                is_whole = is_batch and not isinstance(x, DTensor)
                new = _cut_batch(x, self.mesh, self._dim(x), self.batch_axes) if is_whole else x
                for step in self.input_steps:
                    new = step(name, new)
                done[id(x)] = new
            return done[id(x)]

        values = [map_leaves(functools.partial(lay_out, name), x) for name, x in named]
        values = [old if _is_container_kept(old, new) else new for (_, old), new in zip(named, values)]
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :]))

    def _dim(self, x: Tensor) -> int:
        return min(self.batch_dim, x.ndim - 1)


class _Entered:
    """The outermost call of a model."""

    def __init__(self, entry: Entry, inputs: Any) -> None:
        self.entry, self.inputs = entry, inputs

    def __enter__(self) -> None:
        mesh, self.stack = self.entry.mesh, contextlib.ExitStack()
        self.entry.compare(self.inputs)
        # Dropout, noise and sampling on plain tensors must agree too, however the ranks were seeded.
        self.stack.enter_context(first_rank_stream(mesh, mesh.device, None))
        self.stack.enter_context(_set(_inside))

    def __exit__(self, *exception: object) -> None:
        self.stack.close()


# Under torch.compile these run outside the graph, and so must all that they call.
torch_private.skip_frames(_Entered.__enter__.__code__, and_callees=True)
torch_private.skip_frames(_Entered.__exit__.__code__, and_callees=True)


@one_node
def _cut_batch(x: Tensor, mesh: DeviceMesh, dim: int, axes: Axes) -> DTensor:
    layout = Layout.replicated(mesh.grid, x.shape).with_cut(dim, cuts.chunked(x.shape[dim], mesh.grid, axes))
    return distributed(x.to(mesh.device), mesh)._relayout(layout)


def _is_side_input(name: str) -> bool:
    return any(word in name for word in _SIDE_INPUTS)


def _is_container_kept(old: Any, new: Any) -> bool:
    """The caller's own list or dict goes in if nothing in it changed, since the model may fill it."""
    return all(a is b for a, b in zip(leaves(old), leaves(new)))


@contextlib.contextmanager
def _set(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def _digest(x: Tensor) -> bytes:
    has_values = x.layout is torch.strided and not (x.is_meta or x.is_nested)
    return show_type(x).encode() + (memory.digest(x) if has_values else b"")


def _whole(value: Any) -> Any:
    if isinstance(value, MutableMapping) and type(value) is not dict:  # a ModelOutput
        for key in list(value):
            value[key] = _whole(value[key])
        return value
    return map_leaves(DTensor.full_tensor, value, DTensor) if leaves(value, DTensor) else value


def _with_whole_logits(output: Any) -> Any:
    """The cache, which comes after them, stays cut by heads."""
    if isinstance(output, MutableMapping) and "logits" in output:
        output["logits"] = _whole(output["logits"])
    elif type(output) is tuple and output:
        return _whole(output[0]), *output[1:]
    return output.full_tensor() if isinstance(output, DTensor) else output
