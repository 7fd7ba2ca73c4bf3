"""Every private torch name that we use, loaded on first use. Those that we wrap stand in `shardwise/patches.py`.

    from shardwise.base import torch_private
    torch_private.make_wrapper_subclass(...)

A name that a newer torch has moved raises an error that says so.
"""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardwise.base.errors import ShardwiseRuntimeError

_PATHS = {
    # Dispatch
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "forbid_data_pointer": "torch._C:_set_throw_on_mutable_data_ptr",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "TensorBase": "torch._C:TensorBase",
    "FunctionBase": "torch._C:_FunctionBase",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "EnableTorchFunction": "torch._C:_EnableTorchFunction",
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "disabled_torch_function": "torch._C:_disabled_torch_function_impl",
    "ForceDispatchKeyGuard": "torch._C:_ForceDispatchKeyGuard",
    "below_autograd": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "included_keys": "torch._C:_dispatch_tls_local_include_set",
    "excluded_keys": "torch._C:_dispatch_tls_local_exclude_set",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "pop_dispatch_mode": "torch.utils._python_dispatch:_pop_mode",
    "push_dispatch_mode": "torch.utils._python_dispatch:_push_mode",
    "current_function_mode": "torch.overrides:_get_current_function_mode",
    "without_function_mode": "torch.overrides:_pop_mode_temporarily",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "key_of_device": "torch._C:_dispatch_key_for_device",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "is_alias_of": "torch._C:_is_alias_of",
    "swap_tensor_impl": "torch._C:_swap_tensor_impl",
    "has_compatible_shallow_copy_type": "torch:_has_compatible_shallow_copy_type",
    "shallow_copy_operator": "torch:ops.aten._has_compatible_shallow_copy_type.default",
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    # torch.func and forward-mode AD
    "make_dual": "torch:_make_dual",
    "unpack_dual": "torch:_unpack_dual",
    "are_functorch_transforms_active": "torch._C:_are_functorch_transforms_active",
    "is_transformed": "torch._C._functorch:is_functorch_wrapped_tensor",
    "is_batched": "torch._C._functorch:is_batchedtensor",
    "is_legacy_batched": "torch._C._functorch:is_legacy_batchedtensor",
    "unwrap_transformed": "torch._C._functorch:get_unwrapped",
    "transform_level_of": "torch._C._functorch:maybe_get_level",
    "batch_dim_of": "torch._C._functorch:maybe_get_bdim",
    "add_batch_dim": "torch._C._functorch:_add_batch_dim",
    "transform_levels": "torch._functorch.pyfunctorch:retrieve_all_functorch_interpreters",
    "pop_transform_level": "torch._C._functorch:pop_dynamic_layer_stack",
    "push_transform_level": "torch._C._functorch:push_dynamic_layer_stack",
    "dispatch_mode_of": "torch._C:_get_dispatch_mode",
    "DispatchModeKey": "torch._C:_TorchDispatchModeKey",
    # Kernels
    "flash_attention": "torch:ops.aten._scaled_dot_product_flash_attention.default",
    "efficient_attention": "torch:ops.aten._efficient_attention_forward.default",
    "flex_attention": "torch._higher_order_ops.flex_attention:flex_attention",
    "assert_async": "torch:_assert_async",
    "chunk_cat": "torch:_chunk_cat",
    "copy_each": "torch:_foreach_copy_",
    "norm_each": "torch:_foreach_norm",
    # Optimizers
    "optimizer_foreach_types": "torch.optim.optimizer:_foreach_supported_types",
    "utility_foreach_types": "torch.utils._foreach_utils:_foreach_supported_types",
    "newton_schulz": "torch.optim._muon:_zeropower_via_newtonschulz",
    "muon_learning_rate": "torch.optim._muon:_adjust_lr",
    # The autograd engine
    "preserving_version": "torch.autograd.grad_mode:_unsafe_preserve_version_counter",
    "backward_id": "torch._C:_current_graph_task_id",
    "accumulates_everywhere": "torch.autograd:_is_checkpoint_valid",  # false under `grad` and `inputs=`
    "will_execute": "torch._C:_will_engine_execute_node",
    "current_node": "torch._C:_current_autograd_node",
    "next_node_number": "torch._C._autograd:_get_sequence_nr",
    "run_backward": "torch.autograd.graph:_engine_run_backward",
    "after_backward": "torch.autograd:Variable._execution_engine.queue_callback",
    "saved_tensor_hooks": "torch._C._autograd:_top_saved_tensors_default_hooks",
    "without_saved_tensor_hooks": "torch._dynamo.utils:_disable_saved_tensors_hooks_during_tracing",
    "saved_tensor_hooks_allowed": "torch._C._autograd:_saved_tensors_hooks_is_enabled",
    # Watching a program
    "profiler_range": "torch._C._profiler:_RecordFunctionFast",
    "profiler_is_on": "torch._C._autograd:_profiler_enabled",
    "call_module": "torch.nn:Module._wrapped_call_impl",
    "fused_attention": "torch:_scaled_dot_product_flash_attention_for_cpu",
    "scoped_library": "torch.library:_scoped_library",
    # torch.compile
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "without_python_dispatcher": "torch._C:_DisablePythonDispatcher",
    "EffectType": "torch._library.effects:EffectType",
    "register_effect": "torch.library:_register_effectful_op",
    "VariableTracker": "torch._dynamo.variables.base:VariableTracker",
    "get_data": "torch._C._autograd:_get_data_attr",  # what a graph has for `x.data`
    "current_compilation": "torch._guards:CompileContext.try_get",
    "eval_frame": "torch._C:_dynamo.eval_frame",
    "dynamo_settings": "torch._dynamo.config",
    "shape_settings": "torch.fx.experimental._config",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "GradSource": "torch._dynamo.source:GradSource",
    "GlobalSource": "torch._dynamo.source:GlobalSource",
    "checkpoint_operator": "torch._higher_order_ops.wrap:tag_activation_checkpoint",
    # Process groups
    "without_dispatch_modes": "torch._C:_DisableTorchDispatch",
    "wait_tensor": "torch:ops._c10d_functional.wait_tensor",
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "new_process_group": "torch.distributed.distributed_c10d:_new_process_group_helper",
    "process_group_registry": "torch.distributed.distributed_c10d:_world",
    "rendezvous_handlers": "torch.distributed.rendezvous:_rendezvous_handlers",
    "backend_of_group": "torch.distributed:ProcessGroup._get_backend",
    "timeout_of_options": "torch._C._distributed_c10d:Backend.Options._timeout.fget",
}


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(name)
    try:
        globals()[name] = found = pkgutil.resolve_name(_PATHS[name])
    except (ImportError, AttributeError) as error:
        import torch

        raise ShardwiseRuntimeError(
            f"Shardwise needs {_PATHS[name].replace(':', '.')}, which torch {torch.__version__} does not have. "
            "Install a torch that this release of Shardwise supports, or a newer Shardwise."
        ) from error
    return found


# Private attributes of public objects

CHECKPOINT_CONTEXTS = "_checkpoint_context_fn"  # in the `meta` of a checkpoint's graph
STATE_DICT_METADATA = "_metadata"  # of a state dict: the versions of its modules


def in_dual_level(forward_ad: Any) -> bool:
    return forward_ad._current_level >= 0


def is_making_fx() -> bool:
    return _has_mode("PROXY")


def has_fake_mode() -> bool:
    return _has_mode("FAKE")


def _has_mode(key: str) -> bool:
    own = sys.modules[__name__]  # its attributes are looked up only once
    return own.dispatch_mode_of(getattr(own.DispatchModeKey, key)) is not None


def schema(op: Any) -> Any:
    return op._schema


def overload_of(custom_op: Any) -> Any:
    """The operator behind a `torch.library.custom_op`."""
    return custom_op._opoverload


def boxed(op: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return op._op


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """PyTorch's own definition of the operator in terms of others, if it has one."""
    key = __getattr__("DispatchKey").CompositeImplicitAutograd
    return functools.partial(op._op_dk, key) if __getattr__("has_kernel")(op.name(), key) else None


def autocast_kernel(op: Any, device_type: str) -> Callable[..., Any] | None:
    """What casts the operator's operands under autocast and then calls it, if anything."""
    key = getattr(__getattr__("DispatchKey"), "Autocast" + __getattr__("key_of_device")(device_type), None)
    return functools.partial(op._op_dk, key) if key and __getattr__("has_kernel")(op.name(), key) else None


def sequence_number(backend: Any) -> int:
    """How many calls the backend of a process group has begun."""
    return backend._get_sequence_number_for_group()


def root_of_mesh(mesh: Any) -> Any:
    """Of one of PyTorch's meshes, the mesh that it was sliced from."""
    return mesh._get_root_mesh()


def flattened_dims(root: Any) -> dict[str, tuple[str, ...]]:
    """Of one of PyTorch's root meshes: each name that flattening has added, and the names of the dims that it joins."""

    def joined(flat: Any) -> tuple[str, ...]:
        ranks = set(flat.mesh.tolist())
        return tuple(name for name in root.mesh_dim_names if set(root[name].mesh.tolist()) <= ranks)

    return {name: joined(flat) for name, flat in root._flatten_mapping.items()}


def base_of(tensor: Any) -> Any:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def identity_of(storage: Any) -> int:
    """The address of a storage's own record, which no other storage, and no data, shares."""
    return storage._cdata


def script_class_of(box: Any) -> str:
    return box._type().name()


def hooks_of(tensor: Any) -> tuple[Any, Any]:
    """The dicts of a tensor's gradient hooks and post-accumulation hooks."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def table_of(module: Any, name: str) -> dict[str, Any]:
    """Its buffers if `name` is one, and else its parameters."""
    return module._parameters if name in module._parameters or name not in module._buffers else module._buffers


def buffers_of(module: Any) -> dict[str, Any]:
    return module._buffers


def parameters_of(module: Any) -> dict[str, Any]:
    """The dict in which a module keeps its own parameters."""
    return module._parameters


def submodules_of(module: Any) -> dict[str, Any]:
    return module._modules


def is_compiled(module: Any) -> bool:
    """By `torch.compile(module)` or `module.compile()`."""
    return type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None


def number_of(node: Any) -> int:
    """An autograd node's place in the order of backward, which runs the highest first."""
    return node._sequence_nr()


def renumber(node: Any, number: int) -> int:
    """Gives an autograd node another place in the order of backward, and returns the one that it had."""
    before = node._sequence_nr()
    node._set_sequence_nr(number)
    return before


def call_hooks_of(module: Any) -> tuple[Any, ...]:
    """The dicts of the hooks that calling a module runs."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def forward_hooks_of(module: Any) -> tuple[Any, ...]:
    """The module's own pre-hooks, and all hooks that run after its forward."""
    for_all = sys.modules["torch.nn.modules.module"]._global_forward_hooks
    return *module._forward_pre_hooks.values(), *module._forward_hooks.values(), *for_all.values()


@functools.cache
def global_call_hooks() -> tuple[Any, ...]:
    """The dicts of the hooks that calling any module runs."""
    from torch.nn.modules import module

    forward = module._global_forward_pre_hooks, module._global_forward_hooks
    return *forward, module._global_backward_pre_hooks, module._global_backward_hooks


def function_of(node: Any) -> type:
    """The `autograd.Function` that has made a node, or else the node's own class."""
    return getattr(node, "_forward_cls", type(node))


def wrap_module_hooks(node: Any, module: Any, wrap: Callable[[Any], Any]) -> None:
    """Replaces each hook that `module` has put on an autograd node with what `wrap` makes of it."""
    from torch.nn.modules.module import _WrappedHook

    with node.register_hook(print) as handle:  # only a handle leads to the others
        hooks = handle.hooks_dict_ref()
    hooks.update({key: wrap(x) for key, x in hooks.items() if type(x) is _WrappedHook and x.module() is module})


def will_accumulate(node: Any) -> bool:
    """Whether the running backward pass adds what reaches `node` to a leaf's `.grad`."""
    try:
        return hasattr(node, "variable") and (globals().get("will_execute") or __getattr__("will_execute"))(node)
    except RuntimeError:  # which is its answer for an input of `autograd.grad`
        return False


def gets_gradient(node: Any) -> bool:
    """Whether the running backward pass needs what reaches `node`."""
    try:
        return __getattr__("will_execute")(node)
    except RuntimeError:  # which is its answer for a leaf that is an input of `autograd.grad`
        return True


def wrap_call(module: Any, wrapper: Callable[..., Any]) -> None:
    """Makes `module(...)` call `wrapper(call, ...)`, where `call` runs the module with its hooks."""
    module._call_impl = functools.partial(wrapper, module._call_impl)


def runs_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def breaks_the_graph(function: Any) -> Any:
    """Dynamo does not inline `function`. Unlike `torch.compiler.disable`, this lets it compile what that calls."""
    function._torchdynamo_disable, function._torchdynamo_disable_msg = True, "Shardwise runs this outside the graph"
    return function


@runs_while_tracing
def allows_no_graph_break() -> bool:
    """Dynamo calls this while it traces, and takes the answer for a constant."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


def call_on_variables(function: Any, *args: Any) -> Any:
    """In traced code: Dynamo calls `function` with a `Tracing`, and its variables for `args`. It gives one, or None."""
    from torch._dynamo.comptime import comptime

    result = None
    comptime(_call_on_variables)
    return result


def _call_on_variables(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables = tracer.symbolic_locals
    notes = vars(tracer.output).setdefault("shardwise_notes", {})
    tracing = Tracing(notes, tracer.output.root_tx.one_graph, context.graph_break, tracer.output.add_graph_finalizer)
    result = variables["function"].get_function()(tracing, *variables["args"].items)
    if result is not None:
        variables["result"] = result


class Tracing(NamedTuple):
    """One frame, while Dynamo traces it."""

    notes: dict[Any, Any]  # ours, which go with the trace
    is_one_graph: bool  # `fullgraph=True`
    break_graph: Callable[[str], None]
    at_end: Callable[[Callable[[Any], None]], None]  # takes a function of the finished graph's module


def compile_frames(code: Any) -> None:
    """Undoes `skip_frames`."""
    frames = globals().get("eval_frame") or __getattr__("eval_frame")
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*[frames._FrameAction.DEFAULT] * 2))


def skip_frames(code: Any, and_callees: bool) -> None:
    frames = globals().get("eval_frame") or __getattr__("eval_frame")
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if and_callees else default))


def is_float_input(placeholder: Any) -> bool:
    """Whether an input of Dynamo's graph is a Python float, which it passes as a tensor."""
    given = argument_of(placeholder)
    return given is not None and given.pass_arg_as_tensor and not given.is_tensor


def argument_of(placeholder: Any) -> Any:
    """Dynamo's record of an input of its graph: its `source`, which says where a call finds it, and its `example`."""
    return placeholder.meta.get("grapharg")


def replace_subclass_guards(output: Any, sources: list[Any], part: str, attributes: list[str]) -> None:
    """For the wrapper subclasses at `sources`: guards on constant `attributes`, in place of those on what is inside."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import AttrSource, SubclassAttrListSource

    guards = output.guards
    # If the frame also holds a part by another name, the guard on the part stands for both.
    shared = {getattr(guard.create_fn, "keywords", {}).get("source_b") for guard in guards}
    dropped = set()
    for source in sources:
        dropped |= {(source, "TENSOR_SUBCLASS_METADATA_MATCH"), (SubclassAttrListSource(source), "EQUALS_MATCH")}
        if AttrSource(source, part) not in shared:
            dropped.add((AttrSource(source, part), "TENSOR_MATCH"))
        for path in attributes:
            guards.add(functools.reduce(AttrSource, path.split("."), source).make_guard(GuardBuilder.CONSTANT_MATCH))
    for guard in list(guards):
        if (guard.originating_source, guard.create_fn_name()) in dropped:
            guards.inner.discard(guard)


def class_behind(variable: Any) -> type | None:
    """The class of the object that a variable of Dynamo's stands for, or that object if it is a class."""
    from torch._dynamo.variables import UserDefinedClassVariable, UserDefinedObjectVariable

    variable = variable.unwrap()
    if type(variable).__name__.startswith("Lazy"):  # nothing has read it, and asking would guard on it
        return None
    if isinstance(variable, UserDefinedClassVariable):
        return variable.value
    return type(variable.value) if isinstance(variable, UserDefinedObjectVariable) else None


def guard_method(tracer: Any, kind: type, name: str) -> None:
    """While Dynamo traces: the class must keep this very method. The guard runs in C++, once for all its objects."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource

    source = AttrSource(GlobalSource(tracer.output.install_global_by_id("___class", kind)), name)
    if hasattr(getattr(kind, name), "__func__"):  # a class method is bound anew each time
        source = AttrSource(source, "__func__")
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def read_size_from_shape(argument: Any, tensors: list[Any]) -> None:
    """If an input is a size of one of `tensors`, calls then read `x.shape[dim]`, and not through five functions."""
    from torch._dynamo.source import AttrSource, GetItemSource, TensorProperty, TensorPropertySource

    source = argument.source
    if type(source) is TensorPropertySource and source.prop is TensorProperty.SIZE and source.base in tensors:
        argument.source = GetItemSource(AttrSource(source.base, "shape"), source.idx)


def tensor_check(tensors: list[Any], varying: list[bool]) -> Callable[..., bool]:
    """Tells in one call whether others have the same classes, dispatch keys, dtypes, devices and `requires_grad`.

    Unless `varying`, they must have the same sizes and strides too. It refuses a tensor that comes twice.
    """
    from torch._C._dynamo.guards import TensorGuards

    sizes = [[None] * x.ndim if varies else list(x.shape) for x, varies in zip(tensors, varying)]
    strides = [[None] * x.ndim if varies else list(x.stride()) for x, varies in zip(tensors, varying)]
    guards: Any = TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def context_class(function: Any) -> Any:
    """The class of an `autograd.Function`'s `ctx`."""
    return function._backward_cls


def function_apply_owners() -> list[Any]:
    """The classes on which replacing `apply` catches the most calls.

    Those of the base class include the functions that `torch.func` makes for each level. Where `Function.apply` is in
    Python, it ends up there too, even if it was bound earlier.
    """
    import torch

    function = torch.autograd.Function
    return [function.__base__, *([function] if vars(function).get("apply") is native_apply() else [])]


def native_apply() -> Any:
    """`Function.apply` as it is below our wrapper, unbound."""
    import torch

    return vars(torch._C._FunctionBase)["apply"]


@contextlib.contextmanager
def foreach_by_default_on(device_type: str) -> Iterator[None]:
    """Within the block, optimizers and gradient clipping use list operators on that device too."""
    name = "_get_foreach_kernels_supported_devices"
    modules = list(map(pkgutil.resolve_name, ("torch.utils._foreach_utils", "torch.optim.optimizer")))
    original = getattr(modules[0], name)
    for module in modules:
        setattr(module, name, lambda: [*original(), device_type])
    try:
        yield
    finally:
        for module in modules:
            setattr(module, name, original)


def transient_buffer_names(module: Any) -> set[str]:
    """The module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def customizes_loading(module: Any) -> bool:
    """Whether `load_state_dict` does more for this module than copy tensors."""
    import torch

    overrides = type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
    return overrides or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def stage_descriptions(stage: Any, side: str) -> tuple[Any, ...]:
    """The shapes and strides that a `PipelineStage` has for its "inputs" or "outputs". None in torch 2.11."""
    return getattr(getattr(stage, "_stage_meta", None), side, None) or ()


def symbolic_sizes(sizes: list[int]) -> tuple[Any, list[Any], Any]:
    """A fake mode, a symbol for each size, and a function to call after compiling with those.

    Its result tells whether other sizes meet all that the compiler has assumed by then, and whether the settings that
    Dynamo guards are still the same, such as the grad mode and the default dtype.
    """
    from torch._C._dynamo.guards import GlobalStateGuard
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

    settings = GlobalStateGuard()
    shapes, sources = ShapeEnv(), [ConstantSource(f"size_{index}") for index in range(len(sizes))]
    mode = __getattr__("FakeTensorMode")(shape_env=shapes, allow_non_fake_inputs=True)
    symbols: list[Any] = [
        size
        if size < 2
        else shapes.create_symintnode(shapes.create_symbol(size, at, DimDynamic.DYNAMIC), hint=size, source=at)
        for size, at in zip(sizes, sources)
    ]

    def guards() -> Any:
        text = shapes.produce_guards_expression(symbols, ignore_static=False) or "True"
        code, names = compile(text, "<guards>", "eval"), [f"t{index}" for index in range(len(sizes))]
        return lambda other: settings.check() and eval(code, SYMPY_INTERP, {"L": dict(zip(names, other))})

    return mode, symbols, guards


def full_precision_classes(mixed_precision: Any) -> tuple[type, ...]:
    """The modules that a `MixedPrecision` of the older FSDP leaves alone: by default, batch norms."""
    return tuple(getattr(mixed_precision, "_module_classes_to_ignore", ()))
