"""`Pipeline`: a model whose modules belong to stages, and the way into its passes."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torch.utils.hooks import RemovableHandle

from shardwise.base import containers, swapping, torch_private, transforms
from shardwise.base.arguments import Args, Kwargs, leaves
from shardwise.base.dispatch_state import in_backward
from shardwise.base.errors import ShardwiseNotImplementedError
from shardwise.base.patching import class_to_swap_in
from shardwise.base.text import name_of
from shardwise.comm.collectives.subject import Subject, sending
from shardwise.models.losses import records
from shardwise.models.pp.gradient_hooks import GradientHooks
from shardwise.models.pp.lockstep import Lockstep
from shardwise.models.pp.passes import Pass, replace_operands
from shardwise.models.pp.placement import Placement
from shardwise.models.pp.remote import Key, Remote
from shardwise.models.pp.weights import CopiedBuffers, Weight
from shardwise.models.surroundings import Change, Surroundings
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import history

_DIFFERENTIATES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad, Tensor.retain_grad)
_OF_THE_PARAMETER = (Tensor.data.__get__, Tensor.data.__set__, Tensor.grad.__get__, Tensor.is_leaf.__get__)  # type: ignore[attr-defined, union-attr]


class _Running(threading.local):
    passes: tuple[Pass, ...] = ()  # of several models, if a loss calls a second one


_running = _Running()


class Pipeline:
    """
    Attributes:
        compiles: `parallelize` has compiled the blocks.
        remotes: All that are alive, by key.
        routes: What `forward_backward` has learned, by the kind of call.
        is_searching: `generate` is running, whose search reorders the KV cache between calls of the model.
    """

    compiles = False

    def __init__(self, placement: Placement, param_dtype: torch.dtype | None, compiles: bool) -> None:
        self.placement, self.param_dtype, self.compiles = placement, param_dtype, compiles
        self.model, self.stages = placement.model, placement.stages
        self.numbers = 0
        self.__setstate__({})
        for module in placement.stages_of:
            _stage(module)
            vars(module)[_PIPELINE] = self

    def __getstate__(self) -> dict[str, Any]:
        names = "placement", "param_dtype", "compiles", "model", "stages", "numbers"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.remotes: weakref.WeakValueDictionary[Key, Remote] = weakref.WeakValueDictionary()
        self.routes: dict[Any, Any] = {}
        self.is_searching = False
        self.gradient_hooks = GradientHooks()
        self._shown: dict[int, Remote] = {}  # during a pass, by the id of a weight

    @property
    def weights(self) -> list[Weight]:
        return self.placement.weights

    @property
    def names(self) -> dict[nn.Module, str]:
        return self.placement.names

    @property
    def current(self) -> Pass | None:
        return next((run for run in _running.passes if run.pipeline is self), None)

    def next_number(self) -> int:
        self.numbers += 1
        return self.numbers

    def remote_of(self, tensor: Tensor) -> Remote | None:
        """For a weight that the model keeps somewhere beside its slot."""
        return self._shown.get(id(tensor))

    def remotes_in(self, module: nn.Module) -> list[swapping.Swap]:
        parts = set(module.modules())
        return [(owner, name, x) for x in self._shown.values() for owner, name in x.weight.slots if owner in parts]

    def subject(self) -> Subject:
        """What all stages must have alike. Weights stay at home, so no collective of theirs would compare it."""
        tensors = [weight.tensor for weight in self.weights if isinstance(weight.tensor, DTensor)]
        made, grid = history.of_all(tensors, self.stages.mesh.grid)
        device = self.stages.mesh.device.type
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return history.mix(made, self.model.training, casts), grid

    def relatives(self, family: Key, run: Pass) -> list[Remote]:
        return [x for x in (run.made if family[0] == run.number else self.remotes).values() if x.family == family]

    def catch_up(self) -> None:
        if self.placement.catch_up(on_change=self._adopt_copies):
            self.routes.clear()
        self.watch_hooks()

    def watch_hooks(self) -> None:
        if torch.is_grad_enabled():
            self.gradient_hooks.watch_all((weight.tensor for weight in self.weights), self.names)

    def _adopt_copies(self) -> None:
        """A deep copy of a module brings a copy of the pipeline. Within this model it joins its original's stage."""
        modules = set(self.model.modules())
        for module in self.model.modules():
            other = vars(module).get(_PIPELINE, self)
            is_copy = other.model not in modules and other.placement.plan == self.placement.plan
            if is_copy and module in other.placement.stages_of:
                self.placement.stages_of[module] = other.placement.stages_of[module]
                vars(module)[_PIPELINE] = self

    # Passes

    @contextlib.contextmanager
    def running(self, run: Pass) -> Iterator[None]:
        if transforms.is_active() or transforms.lent():
            raise transforms.refusal("a pipeline", "Use a mesh without 'pp'.")
        for outer in _running.passes:
            outer.need_all_stages("is called together with another pipelined model")
        shown = [weight.remote(self, index, self.param_dtype) for index, weight in enumerate(self.weights)]
        self._shown = {id(remote.weight.tensor): remote for remote in shown}
        self.remotes.update((remote.key, remote) for remote in shown)
        _running.passes = (*_running.passes, run)
        try:
            # Inference mode keeps no versions, by which a write is noticed.
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(run.tracks),
                swapping.swapped([(owner, name, x) for x in shown for owner, name in x.weight.slots]),
            ):
                yield
        finally:
            _running.passes, self._shown = _running.passes[:-1], {}
            for remote in shown:
                remote.value = None

    @contextlib.contextmanager
    def lockstep(self) -> Iterator[Lockstep]:
        self.catch_up()
        sending(self.subject(), self.stages.line.exchange, b"", "of a pipeline's weights and training mode")
        run, buffers = Lockstep(self, self.next_number()), CopiedBuffers(self.weights)
        self.stages.turn_to(0)
        try:
            with self.running(run):
                yield run
        except BaseException as error:
            run.end(error)
            raise
        finally:
            self.stages.turn_to(None)
        run.end(None)
        buffers.share(self.stages)
        for module in self.names:
            for name, buffer in torch_private.buffers_of(module).items():
                if isinstance(buffer, Remote):  # it was assigned to
                    torch_private.buffers_of(module)[name] = run.publish(buffer).full_tensor()

    @torch_private.breaks_the_graph
    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` in a pass. Its results are DTensors."""
        if self.current is not None or in_backward():
            return function(*args, **kwargs)
        with self.lockstep() as run:
            output = function(*args, **kwargs)
        published: dict[int, DTensor] = {}

        def publish(x: Tensor) -> Tensor:
            if id(x) not in published and isinstance(x, Remote):
                published[id(x)] = run.publish(x)
            elif id(x) not in published and isinstance(x, DTensor) and not self.stages.is_outside(x):
                published[id(x)] = self.stages.on_whole_mesh(x)
            return published.get(id(x), x)

        return containers.replace_tensors(publish, output)

    def admit_within(self, arguments: Any) -> None:
        """The tensors deep inside a model's arguments, as in a cache that the caller has filled or cropped."""
        run = self.current
        for container, key, tensor in list(Surroundings(arguments, {}).places()) if run and not run.inside else ():
            if (admitted := run.admit(tensor)) is not tensor:  # type: ignore[union-attr]
                Change(container, {key: admitted}, ()).apply()

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        self.is_searching = True
        try:
            yield
        finally:
            self.is_searching = False

    # Calls

    def call(self, module: nn.Module, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Of a module that belongs to a stage."""
        run, stages = self.current, self.placement.stages_of[module]
        if run is None and in_backward():
            if not any(self.stages.plays(stage % self.stages.ranks) for stage in stages):
                raise ShardwiseNotImplementedError(
                    f"A checkpoint recomputes {self.names[module]}, which another stage of the pipeline runs. "
                    "Checkpoint each block alone, as activation_checkpointing=True does."
                )
            return self._recompute(function, module, args, kwargs)
        if run is None:
            return self.run(self.call, module, function, args, kwargs)
        if run.inside is not None:
            return function(*args, **kwargs)
        stage = next((stage for stage in stages if stage >= run.active), stages[0])
        if not run.tracks:  # a tied head then takes the activation, which is smaller than its weight
            stage = self.placement.home_of.get(module, stage)
        name = self.names[module]
        with records.inside_a_stage(
            name, name == self.placement.plan.stages[-1][-1], lambda: self._is_compiled(module)
        ):
            return run.call(name, stage, function, module, args, kwargs)

    def _is_compiled(self, module: nn.Module) -> bool:
        return self.compiles or any(map(torch_private.is_compiled, module.modules()))

    def operate(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Of an operator on a Remote."""
        run = self.current
        if run is None:
            return self._operate_outside(function, args, kwargs)
        if run.inside is not None:
            args, kwargs = run.unwrapped(None, args, kwargs)
            return _as_method(function)(*args, **kwargs)
        if function in _DIFFERENTIATES:
            raise ShardwiseNotImplementedError(
                f"The model calls {name_of(function)} between its blocks, which a pipeline cannot follow. Call "
                "backward() on what the model returns."
            )
        remotes = leaves((args, kwargs), Remote)
        if remotes and all(x.weight for x in remotes) and _acts_on_weight(function, args):
            run.need_all_stages("changes a weight or reads its .data between its blocks")
            for remote in remotes:
                remote.value, remote.holders = None, {remote.weight.home}
            args, kwargs = replace_operands(
                lambda x: x.weight.tensor if isinstance(x, Remote) else x, None, args, kwargs
            )
            return _as_method(function)(*args, **kwargs)
        if function is Tensor.register_hook:
            return _register_hook(run, *args, **kwargs)
        return run.call(name_of(function), run.active, _as_method(function), None, args, kwargs)

    def _operate_outside(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if in_backward():
            return self._recompute(function, None, args, kwargs)
        remotes = leaves((args, kwargs), Remote)
        if self.is_searching and remotes and remotes[0].holders:
            with self.running(run := Lockstep(self, self.next_number())):
                return run.call(name_of(function), min(remotes[0].holders), function, None, args, kwargs)
        args, kwargs = replace_operands(self.published, None, args, kwargs)
        if function is Tensor.backward:
            return args[0].backward(*args[1:], **kwargs)
        return _as_method(function)(*args, **kwargs)

    def published(self, x: Tensor) -> Tensor:
        """What a Remote is to the world outside its pass."""
        if not isinstance(x, Remote):
            return x
        if x.weight is not None:
            return x.weight.tensor
        return (x.origin if isinstance(x.origin, Lockstep) else Lockstep(self, 0)).publish(x)

    def _recompute(self, function: Any, module: nn.Module | None, args: Args, kwargs: Kwargs) -> Any:
        """For a checkpoint in the model's own code, which has kept Remotes as its inputs."""

        def value_of(x: Any) -> Tensor:
            if not isinstance(x, Remote):
                return x
            if x.value is None and (x.weight is None or not self.stages.plays(x.weight.home)):
                raise ShardwiseNotImplementedError(
                    "A checkpoint spans two stages of the pipeline, or a gradient hook reads a tensor of another "
                    "stage. Checkpoint each block alone, as activation_checkpointing=True does, and let a hook read "
                    "only tensors of its own stage."
                )
            return x.weight.for_use(self.param_dtype) if x.value is None else x.value

        args, kwargs = replace_operands(value_of, module, args, kwargs)
        return function(*args, **kwargs)

    def apply_function(self, cls: Any, args: Args, kwargs: Kwargs) -> Any:
        """Of an `autograd.Function` on a Remote."""
        run = self.current
        if cls is CheckpointFunction and run is not None and run.inside is None:  # it may call a block
            return checkpoint(args[0], *args[2:], use_reentrant=False, preserve_rng_state=args[1])
        if cls is not CheckpointFunction and cls.__module__ == CheckpointFunction.__module__:
            return NotImplemented  # it only keeps a checkpoint's inputs, in older releases
        return self.operate(
            functools.update_wrapper(functools.partial(cls.apply), cls, ("__name__",), ()), args, kwargs
        )


torch_private.skip_frames(Pipeline.run.__code__, and_callees=True)


def _as_method(function: Any) -> Any:
    """A DTensor has methods of its own in place of some of Tensor's."""
    name = getattr(function, "__name__", "")
    if name == "__set__":  # of a property such as `data`
        return lambda tensor, value: setattr(tensor, function.__self__.__name__, value)
    if getattr(Tensor, name, None) is not function:
        return function
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _register_hook(run: Pass, remote: Remote, hook: Callable[[Tensor], Any]) -> RemovableHandle:
    """The hook runs on the stage that has computed the tensor, where all of its gradient arrives."""
    handles = [RemovableHandle(OrderedDict())]
    hook = run.pipeline.gradient_hooks.watched((remote.key[1], run.count(f"hook of {remote.key[1]}")), hook)

    def register(value: Tensor) -> None:
        if remote.is_copy:
            raise ShardwiseNotImplementedError(
                f"A tensor of shape {tuple(remote.shape)} gets a gradient hook on stage {run.active} of the pipeline, "
                "which has only a copy of it. Register the hook right after the tensor is computed."
            )
        handles.append(value.register_hook(hook))

    run.call("register_hook", run.active, register, None, (remote,), {})
    return handles[-1]


def _acts_on_weight(function: Any, args: Args) -> bool:
    """Whether it must have the parameter itself, and no copy."""
    name = getattr(function, "__name__", "")
    writes = name in ("__setitem__", "__iadd__", "__isub__", "__imul__") or (name.endswith("_") and name[0] != "_")
    return function in _OF_THE_PARAMETER or (writes and bool(args) and isinstance(args[0], Remote))


_PIPELINE = "_shardwise_pipeline"


class StageModule:
    """What a module of some stage gains. It comes before any other class's `__call__`, FSDP's too."""

    @torch_private.breaks_the_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, pipeline = super().__call__, vars(self).get(_PIPELINE)  # type: ignore[misc]
        if pipeline is None or self not in pipeline.placement.stages_of:  # a slice of a Sequential, or a shallow copy
            return call(*args, **kwargs)
        return pipeline.call(self, call, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        make, arguments, *rest = tuple(super().__reduce_ex__(protocol))
        own = type(self).__bases__[1]
        return _blank, (own,) if type(self) in arguments else (make, arguments), *rest


def _blank(make: Any, arguments: Sequence[Any] | None = None) -> Any:
    """Pickles name this function."""
    module = object.__new__(make) if arguments is None else make(*arguments)
    _stage(module)
    return module


@functools.cache
def _staged_class(original: type) -> type:
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return class_to_swap_in(original.__name__, (StageModule, original), names)


def _stage(module: Any) -> None:
    module.__class__ = _staged_class(module.__class__)
