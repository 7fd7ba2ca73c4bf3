"""Where the single-device program enters a parallelized model: its `forward` and its `generate`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import Args, Kwargs, leaves, map_leaves
from shardwise.base.dispatch_state import in_backward
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.modes import FIRST_CALLS, state
from shardwise.base.patching import wrap_method
from shardwise.base.scope import Scope, scoped
from shardwise.comm.collectives import agreement, replicas
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.fsdp.module import FSDPModule, run_part
from shardwise.layout.mesh import Axes
from shardwise.layout.placements import Placement, Replicate, Shard
from shardwise.models import inputs
from shardwise.models.blocks import blocks_of
from shardwise.models.first_values import Additions
from shardwise.models.pp.pipeline import Pipeline
from shardwise.models.pp.remote import Remote
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.ops.random.stream import first_rank_stream

InputStep = Callable[[str, Tensor], Tensor]  # from the name and value of a tensor argument to its replacement

_ENTRY = "_shardwise_entry"

_inside = contextvars.ContextVar("inside", default=False)
_rows: contextvars.ContextVar[int | None] = contextvars.ContextVar(
    "rows", default=None
)  # the outermost call's batch size
_generating = contextvars.ContextVar("generating", default=False)


def is_generating() -> bool:
    return not is_dynamo_compiling() and _generating.get()


def entry_of(module: nn.Module) -> Entry | None:
    return vars(module).get(_ENTRY)


def largest_mesh(model: nn.Module) -> DeviceMesh | None:
    """Of those that it is laid out on, if this rank is in that."""
    meshes = [entry.mesh for entry in map(entry_of, model.modules()) if entry is not None]
    meshes += [parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)]
    mesh = max(dict.fromkeys(meshes), key=lambda mesh: mesh.size(), default=None)
    return None if mesh is None or mesh.coordinate is None else mesh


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
    """Wraps a model's `forward` and `generate`, to compare the ranks' inputs and shard them by rows over `data_axes`.

    `parallelize` holds it for good, and `whole_batches` for a block. When `holds` falls to 0, the wrappers go.
    """

    additions: Additions | None = None
    pipeline: Pipeline | None = None
    _buffers: Sequence[dict[str, Any]] = ()  # of each module that has any

    def __init__(self, mesh: DeviceMesh, data_axes: Axes, batch_dim: int, input_steps: Sequence[InputStep]) -> None:
        self.mesh, self.data_axes, self.batch_dim, self.input_steps = mesh, data_axes, batch_dim, input_steps
        self.compared = self.holds = 0
        self.is_permanent = self._has_warned = False
        self._hooks: list[Any] = []
        self._wrapped: list[tuple[nn.Module, str, Any, Any]] = []  # with the wrapper, and the attribute that it hides

    @property
    def _is_on_accelerator(self) -> bool:
        return self.mesh.device_type not in ("cpu", "meta")

    def install(self, model: nn.Module) -> None:
        is_first = not any(map(entry_of, model.modules()))
        self._buffers = list(filter(None, map(torch_private.buffers_of, model.modules())))
        for module, owner in _ways_in(model):
            if entry_of(module) is None:
                vars(module)[_ENTRY] = self
                parameters = inspect.signature(module.forward).parameters.values()
                names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
                self._wrap(module, "forward", self.forward, module, owner, names)
                if _generates(module):
                    self._wrap(module, "generate", self.generate, owner)
        if is_first and self.data_axes:
            self._hooks = [b.register_forward_pre_hook(self._check_split, with_kwargs=True) for b in blocks_of(model)]

    def _wrap(self, module: nn.Module, name: str, wrapper: Callable[..., Any], *bound: Any) -> None:
        hidden = vars(module).get(name)
        self._wrapped.append((module, name, wrap_method(module, name, wrapper, *bound), hidden))

    def hold(self, change: int) -> None:
        self.holds += change
        while self._hooks and not self.holds:
            self._hooks.pop().remove()
        while self._wrapped and not self.holds:
            module, name, wrapper, hidden = self._wrapped.pop()
            vars(module).pop(_ENTRY, None)
            if vars(module).get(name) is wrapper:  # else it has been wrapped in turn, and only passes calls on
                del vars(module)[name]
                vars(module).update({} if hidden is None else {name: hidden})

    def forward(self, method: Any, module: Any, owner: Any, names: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
        if not self.holds:
            return method(*args, **kwargs)
        if self.pipeline is not None:
            return self._pipelined(method, module, names, args, kwargs)
        if is_dynamo_compiling():
            return self._call(method, names, args, kwargs)
        if owner is not None:
            method = functools.partial(run_part, owner, module, method)
        if _inside.get():
            output = self._call(method, names, args, kwargs)
        else:
            with _Entered(self, _named(names, args, kwargs)):
                output = self._call(method, names, args, kwargs)
        return self._for_search(module, output)

    def _for_search(self, module: nn.Module, output: Any) -> Any:
        gives_logits = is_generating() and (_generates(module) or module is self._wrapped[0][0])
        return _with_whole_logits(output) if gives_logits else output

    @torch_private.breaks_the_graph
    def _pipelined(self, method: Any, module: nn.Module, names: Sequence[str], args: Args, kwargs: Kwargs) -> Any:
        assert self.pipeline is not None
        if self.pipeline.current is not None or in_backward():
            return self._call(method, names, args, kwargs)
        with entered(self, _named(names, args, kwargs)):
            return self._for_search(module, self.pipeline.run(self._call, method, names, args, kwargs))

    def _call(self, method: Any, names: Sequence[str], args: Args, kwargs: Kwargs) -> Any:
        """This depends on the arguments alone, so a checkpoint's recomputation does as its forward did."""
        if not (self.data_axes or self.input_steps or self._is_on_accelerator or self.pipeline):
            return method(*args, **kwargs)
        named = _named(names, args, kwargs)
        lead = inputs.leading(inputs.tensors_in(named))
        substitution = inputs.Substitution(
            functools.partial(self._laid_out if not self.pipeline else self._staged, lead)
        )
        values = substitution.of(named)
        if self.pipeline is not None:
            self.pipeline.admit_within(values)
        keywords = {name: x for (name, _), x in zip(named[len(args) :], values[len(args) :])}
        return substitution.call(method, values[: len(args)], {name: keywords[name] for name in kwargs})

    def generate(self, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Only the model runs distributed. The search around it runs on plain tensors, alike on every rank."""
        if not self.holds:
            return method(*args, **kwargs)
        if owner is not None:
            method = functools.partial(run_part, owner, owner, method)
        if _generating.get():
            return method(*args, **kwargs)
        args, kwargs = _whole((args, kwargs))
        if self._is_on_accelerator:
            named = _named((), args, kwargs)
            lead = inputs.leading(inputs.tensors_in(named))
            values = inputs.Substitution(lambda _, x: self._on_device(lead, x)).of(named)
            args, kwargs = tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :]))
        searching = self.pipeline.searching() if self.pipeline else contextlib.nullcontext()
        with _Entered(self, _named((), args, kwargs)), _set(_generating, True), searching:
            result = _whole(method(*args, **kwargs))
        self._compare_tokens(result)
        return result

    @scoped(lambda self, _: Scope(mesh=self.mesh))
    def _compare_tokens(self, result: Any) -> None:
        """A pipeline's first stage alone reads each token, so a rank with other options could go its own way."""
        if self.pipeline is None or not state.compares:
            return
        found = (x for _, x in inputs.tensors_in([("", result)]) if type(x) is Tensor)
        tokens = [x for x in found if not (x.is_floating_point() or x.is_meta)]
        if differing := agreement.dissenters(inputs.digest(tokens), self.mesh.everyone, "of generated tokens"):
            raise ShardwiseValueError(
                f"generate chose other tokens on ranks {differing} than on rank {self.mesh.grid.ranks[0]}. Pass the "
                "same options, such as the temperature, on every rank."
            )

    @scoped(lambda self, _: Scope(mesh=self.mesh))
    def compare(self, tensors: Sequence[Tensor]) -> None:
        mesh, plain = self.mesh, [x for x in tensors if not isinstance(x, DTensor | Remote)]
        if self.compared >= FIRST_CALLS and not state.checked:
            if not state.compares:
                return
            if mesh.everyone.is_accelerated:  # reading the batch now would make the host wait
                return replicas.compare_later(plain, mesh.grid.ranks, "inputs of a model")
        differing = agreement.dissenters(inputs.digest(plain), mesh.everyone, "of a model's inputs")
        if not differing:
            self.compared += 1
            return
        own_part = (
            " To pass each rank's own part instead, wrap every tensor of it, labels and masks too:\n"
            f"    shardwise.DTensor.from_local(part, mesh, {self._placements()})"
        )
        raise ShardwiseValueError(
            f"Ranks {differing} passed other plain tensors to the model than rank {mesh.grid.ranks[0]} did. Here their "
            f"shapes are {[tuple(x.shape) for x in plain]}. A parallelized model runs the single-device program, so "
            "every rank passes the whole batch: seed the ranks alike, and use no DistributedSampler. Under Trainer or "
            "Accelerate, use shardwise.adapt(Trainer) or shardwise.adapt(Accelerator). For a DataLoader, use "
            "shardwise.distribute_loader(loader, model)." + (own_part if self.data_axes else "")
        )

    def _dim(self, x: Tensor) -> int:
        return min(self.batch_dim, x.ndim - 1)

    def rows(self, tensors: Sequence[tuple[str, Tensor]]) -> int | None:
        lead = inputs.leading(tensors)
        return None if lead is None else lead.shape[self._dim(lead)]

    @property
    def _own_mesh(self) -> DeviceMesh:
        """The one that this rank's modules compute on."""
        return self.mesh if self.pipeline is None else self.pipeline.stages.own

    def _staged(self, lead: Tensor | None, name: str, x: Tensor) -> Tensor:
        """Every stage gets the whole input, and lays it out for itself."""
        assert self.pipeline is not None
        run, stages = self.pipeline.current, self.pipeline.stages
        if isinstance(x, Remote) or run is None or run.inside is not None:
            return x
        own = run.spread(x)
        lead = own if x is lead else None if isinstance(lead, Remote) else lead
        if isinstance(lead, DTensor) and stages.is_outside(lead):
            lead = run.spread(lead)
        return run.admit(self._laid_out(lead, name, own))

    def _laid_out(self, lead: Tensor | None, name: str, x: Tensor) -> Tensor:
        """Whatever has as many rows as the batch is sharded with it. A wrong guess costs speed, never a value."""
        if self._is_buffer(x):  # the model has two names for it, which must stay one tensor
            return x
        if self.data_axes and lead is not None and x.ndim:
            rows = lead.shape[self._dim(lead)]
            if x is lead or (rows > 1 and x.shape[self._dim(x)] == rows):
                x = inputs.shard_rows(x, lead, self._own_mesh, self.batch_dim, self.data_axes)
        x = self._on_device(lead, x)
        for step in self.input_steps:
            x = step(name, x)
        return x

    def _is_buffer(self, x: Tensor) -> bool:
        if is_dynamo_compiling() or isinstance(x, DTensor):
            return False
        return any(x is buffer for buffers in self._buffers for buffer in buffers.values())

    def _on_device(self, lead: Tensor | None, x: Tensor) -> Tensor:
        """A caller who has moved the main input has placed the others too: `lengths` may have to stay on the host."""
        stays = not self._is_on_accelerator or isinstance(x, DTensor) or x.is_meta
        if stays or (lead is not None and lead.device == self.mesh.device):
            return x
        if is_dynamo_compiling() or not torch.is_inference_mode_enabled():
            return x.to(self.mesh.device)
        with torch.inference_mode(False), torch.no_grad():  # for the version counter by which a write is carried back
            return x.to(self.mesh.device)

    def _check_split(self, block: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if is_dynamo_compiling() or self._has_warned:
            return
        x = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if x is None or x.ndim < 2 or inputs.is_split(x, self._own_mesh, self.data_axes) or is_generating():
            return
        rows = x.shape[self._dim(x)]
        if rows > 1 and _rows.get() in (None, rows) and not in_backward():  # else it is not the batch
            self._has_warned = True
            warnings.warn(
                f"A {type(block).__name__} got an input of shape {tuple(x.shape)} that is not sharded by rows, so all "
                f"{self.mesh.grid.size(self.data_axes)} data-parallel ranks repeat its work. The result is right. To "
                "split the work, call the model or its backbone with the batch in tensors, lists, mappings or "
                f"dataclasses, or shard the input with shardwise.distribute_tensor(x, mesh, {self._placements()}).",
                stacklevel=2,
            )

    def _placements(self) -> list[Placement]:
        return [Shard(self.batch_dim) if axis in self.data_axes else Replicate() for axis in range(self.mesh.ndim)]


def entered(entry: Entry, named: inputs.Named) -> contextlib.AbstractContextManager[None]:
    """Compares the ranks' inputs and joins their random streams, unless an outer call has."""
    return contextlib.nullcontext() if _inside.get() else _Entered(entry, named)


class _Entered:
    """The outermost call of a model."""

    def __init__(self, entry: Entry, named: inputs.Named) -> None:
        self.entry, self.named = entry, named

    def __enter__(self) -> None:
        mesh = self.entry.mesh
        if self.entry.additions is not None and not transforms.lent():
            transforms.call_outside(self.entry.additions.catch_up)
        tensors = inputs.tensors_in(self.named)
        self.entry.compare([x for _, x in tensors])
        # Dropout, noise and sampling on plain tensors must agree too, however the ranks were seeded.
        with contextlib.ExitStack() as stack:  # which undoes the first steps if a later one raises
            stack.enter_context(transforms.entered_outside(first_rank_stream(mesh, mesh.device, None)))
            stack.enter_context(_set(_inside, True))
            stack.enter_context(_set(_rows, self.entry.rows(tensors)))
            self.stack = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self.stack.close()


# Under torch.compile these run outside the graph, and so must all that they call.
torch_private.skip_frames(_Entered.__enter__.__code__, and_callees=True)
torch_private.skip_frames(_Entered.__exit__.__code__, and_callees=True)
torch_private.skip_frames(Entry._pipelined.__code__, and_callees=True)


def _named(names: Sequence[str], args: Args, kwargs: Kwargs) -> list[tuple[str, Any]]:
    """In the order of the signature, which starts with the main input."""
    keywords = [name for name in names if name in kwargs] + [name for name in kwargs if name not in names]
    return [*zip([*names, *[""] * len(args)], args), *((name, kwargs[name]) for name in keywords)]


@contextlib.contextmanager
def _set(flag: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def _whole(value: Any) -> Any:
    if isinstance(value, MutableMapping) and type(value) is not dict:  # a ModelOutput
        for key in list(value):
            value[key] = _whole(value[key])
        return value
    return map_leaves(DTensor.full_tensor, value, DTensor) if leaves(value, DTensor) else value


def _with_whole_logits(output: Any) -> Any:
    """The cache, which comes after them, stays sharded by heads."""
    if isinstance(output, MutableMapping) and "logits" in output:
        output["logits"] = _whole(output["logits"])
    elif type(output) is tuple and output:
        return _whole(output[0]), *output[1:]
    return output.full_tensor() if isinstance(output, DTensor) else output
