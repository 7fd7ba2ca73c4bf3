"""`FullyShardedDataParallel`: the arguments of PyTorch's older class, on top of `fully_shard`.

Its option objects are read by their attributes, so PyTorch's own work here without being imported.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import checks, formats, shardable, torch_private
from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.comm.mesh.mesh_arguments import parse_device
from shardwise.fsdp.api import default_mesh, fully_shard
from shardwise.fsdp.module import FSDPModule
from shardwise.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from shardwise.fsdp.unsharded import end_unshard, unshard
from shardwise.layout.placements import Replicate
from shardwise.tensor.core.meshes import given_or_current
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import take_over

_RESHARDS = {  # by strategy
    "FULL_SHARD": None,
    "SHARD_GRAD_OP": False,
    "NO_SHARD": False,
    "HYBRID_SHARD": None,
    "_HYBRID_SHARD_ZERO2": False,
}


class FullyShardedDataParallel(nn.Module):
    """Shards `module` in place and wraps it. New code should call `fully_shard`.

    Args:
        process_group, device_mesh: the ranks; by default all. The hybrid strategies need a 2-D `device_mesh`.
        sharding_strategy: a `ShardingStrategy`, or its name.
        cpu_offload: a bool, a `CPUOffload` or a `CPUOffloadPolicy`.
        auto_wrap_policy: which submodules become units of their own. A set of classes, a `ModuleWrapPolicy`, or a
            function of `(module, recurse, nonwrapped_numel)`.
        mixed_precision: a `MixedPrecision` or a `MixedPrecisionPolicy`. The first forward casts the buffers to a
            `buffer_dtype`, and state dicts have their original dtypes. With an `auto_wrap_policy`, a `MixedPrecision`
            makes each batch norm a unit that computes in float32.
        param_init_fn: gives a module on the meta device its values. By default, its `reset_parameters`.
        device_id: this rank's device, or its index. The current device is neither read nor changed.
        sync_module_states: whether all ranks take the parameters and buffers of the first.
        backward_prefetch, forward_prefetch, limit_all_gathers, use_orig_params: accepted, and without effect.
            One unit is always prefetched, and parameters always keep their identity.
    """

    def __init__(
        self,
        module: nn.Module,
        process_group: Any = None,
        sharding_strategy: Any = None,
        cpu_offload: Any = None,
        auto_wrap_policy: Any = None,
        backward_prefetch: Any = None,
        mixed_precision: Any = None,
        ignored_modules: Iterable[nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        device_id: int | str | torch.device | None = None,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        use_orig_params: bool = True,
        ignored_states: Iterable[nn.Module | nn.Parameter] | None = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise ShardwiseTypeError(f"FullyShardedDataParallel wraps a module, and got a {type(module).__name__}.")
        for name, parameter in module.named_parameters():
            shardable.check_tensor(repr(name), parameter)
        checks.expect_flags(sync_module_states=sync_module_states)
        mesh = _mesh(module, process_group, device_id, device_mesh)
        if param_init_fn is not None:
            checks.expect_function("param_init_fn", param_init_fn, "module")
        ignored = _states_in("ignored_modules", ignored_modules) | _states_in("ignored_states", ignored_states)
        options: dict[str, Any] = _strategy(sharding_strategy, mesh) | {
            "mp_policy": _precision(mixed_precision),
            "offload_policy": _offload(cpu_offload),
            "ignored_params": {state for state in ignored if isinstance(state, Tensor)},
        }
        chosen: list[nn.Module] = []
        _choose(module, _as_function(auto_wrap_policy), chosen)
        # What an earlier call has sharded keeps its settings.
        others = ignored | {
            part for unit in module.modules() if isinstance(unit, FSDPModule) for part in unit.modules()
        }
        classes = () if auto_wrap_policy is None else torch_private.full_precision_classes(mixed_precision)
        exempt = [part for part in module.modules() if isinstance(part, classes) and part not in others]
        dtype = options["mp_policy"].param_dtype
        in_float32 = {"mp_policy": MixedPrecisionPolicy(torch.float32 if dtype else None, output_dtype=dtype)}
        # One at a time, so that the device never holds the whole model.
        for unit in dict.fromkeys([*reversed(exempt), *chosen, module]):
            for part in unit.modules():
                _prepare(part, mesh, param_init_fn, sync_module_states, options["ignored_params"])
            fully_shard(unit, mesh=mesh, **(options | in_float32 if unit in exempt else options))
        if buffer_dtype := getattr(mixed_precision, "buffer_dtype", None):
            _cast_buffers_later(module, buffer_dtype, others.union(*[part.modules() for part in exempt]))
        self.module = module
        self.register_state_dict_post_hook(_as_full_state)
        self.register_load_state_dict_pre_hook(_from_full_state)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)  # which drops what `no_sync` has accumulated without sending it

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside accumulate gradients on each rank. The first one after it reduces them."""
        self.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self.set_requires_gradient_sync(True)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the norm of the whole gradient, and returns that norm as a plain tensor."""
        for name, value in (("max_norm", max_norm), ("norm_type", norm_type)):
            try:
                float(value)
            except (TypeError, ValueError, RuntimeError):
                raise checks.wrong_type(name, "a number", value) from None
        return _plain(nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type))

    @staticmethod
    @contextlib.contextmanager
    def summon_full_params(
        module: nn.Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> Iterator[None]:
        """Inside, the module has whole parameters, in the dtype that they are stored in, until its next forward.

        `with_grads` shows whole gradients too. With `writeback`, what is written to either is kept.
        All ranks get the parameters, also with `rank0_only`.
        """
        checks.expect("module", module, nn.Module, "an nn.Module")
        checks.expect_flags(recurse=recurse, writeback=writeback, offload_to_cpu=offload_to_cpu, with_grads=with_grads)
        top = module.module if isinstance(module, FullyShardedDataParallel) else module
        units = [part._unit for part in (top.modules() if recurse else [top]) if isinstance(part, FSDPModule)]
        with contextlib.ExitStack() as stack:
            for unit in dict.fromkeys(units):
                stack.callback(unit.release)
                stack.callback(end_unshard, unit, keep_changes=writeback)
                shown = unshard(unit, on_host=offload_to_cpu, casts=False)
                if with_grads:
                    shown.show_gradients()
            yield


def _mesh(module: nn.Module, group: Any, device_id: Any, mesh: DeviceMesh | None) -> DeviceMesh:
    if isinstance(device_id, int):  # the type of accelerator that torch was built for, not the current device
        accelerator = torch.accelerator.current_accelerator(True)
        device_id = torch.device(accelerator.type, device_id) if accelerator else "cpu"
    checks.expect("device_id", device_id, str | torch.device | None, "a device, or its index")
    device = None if device_id is None else parse_device(device_id)
    if mesh is None:
        everyone = default_mesh([module], device)
        return everyone if group is None else DeviceMesh.from_group(group, everyone.device)
    mesh = given_or_current(mesh)
    if group is not None:
        raise ShardwiseValueError("Pass either process_group or device_mesh, not both.")
    if device is not None and device.type != "cpu" and device not in (mesh.device, torch.device(mesh.device_type)):
        raise ShardwiseValueError(f"device_id is {device}, but device_mesh is on {mesh.device}. Leave one of them out.")
    return mesh


def _strategy(strategy: Any, mesh: DeviceMesh) -> dict[str, Any]:
    name = "FULL_SHARD" if strategy is None else getattr(strategy, "name", strategy)
    if not isinstance(name, str) or name not in _RESHARDS:
        raise ShardwiseValueError(f"Unknown sharding_strategy {strategy!r}. Use one of {', '.join(_RESHARDS)}.")
    if "HYBRID" in name and mesh.ndim != 2:
        raise ShardwiseValueError(f"{name} needs a 2-D device_mesh of (replicate, shard), and the mesh is {mesh}.")
    placement = (lambda _: Replicate()) if name == "NO_SHARD" else None
    return {"reshard_after_forward": _RESHARDS[name], "shard_placement_fn": placement}


def _precision(given: Any) -> MixedPrecisionPolicy:
    if given is None or isinstance(given, MixedPrecisionPolicy):
        return given or MixedPrecisionPolicy()
    if not hasattr(given, "param_dtype"):
        raise ShardwiseTypeError(f"mixed_precision takes a MixedPrecisionPolicy, and got {given!r}.")
    casts = getattr(given, "cast_root_forward_inputs", True) or getattr(given, "cast_forward_inputs", False)
    return MixedPrecisionPolicy(given.param_dtype, given.reduce_dtype, cast_forward_inputs=bool(casts))


def _offload(given: Any) -> OffloadPolicy:
    if isinstance(given, OffloadPolicy):
        return given
    wanted = getattr(given, "offload_params", given)
    checks.expect("cpu_offload", wanted, int | None, "a bool, a CPUOffload or a CPUOffloadPolicy")
    return CPUOffloadPolicy() if wanted else OffloadPolicy()


def _states_in(name: str, given: Any) -> set[nn.Module | Tensor]:
    """Those that are given, and the modules and parameters inside them."""
    states = checks.expect_each(
        name, () if given is None else given, nn.Module | Tensor, "modules or parameters, in a list"
    )
    modules = [state for state in states if isinstance(state, nn.Module)]
    return set(states).union(*[part.modules() for part in modules], *[part.parameters() for part in modules])


def _cast_buffers_later(module: nn.Module, dtype: torch.dtype, others: set[Any]) -> None:
    """Not before the first forward, so that what is loaded or saved until then is exact."""
    parts = [part for part in module.modules() if part not in others and torch_private.buffers_of(part)]
    originals: list[dict[str, torch.dtype]] = [{} for _ in parts]
    module.register_forward_pre_hook(functools.partial(_cast_buffers, list(zip(parts, originals)), dtype))
    for part, dtypes in zip(parts, originals):
        part.register_state_dict_post_hook(functools.partial(_restore_dtypes, dtypes))


@torch_private.breaks_the_graph
def _cast_buffers(waiting: list[tuple[nn.Module, dict[str, torch.dtype]]], dtype: torch.dtype, *_: Any) -> None:
    found = []  # before any cast, since modules may share a buffer
    for part, originals in waiting:
        for name, buffer in torch_private.buffers_of(part).items():
            if buffer is not None and buffer.is_floating_point():
                originals[name] = buffer.dtype
                found.append(buffer)
    waiting.clear()
    for buffer in found:
        with torch.inference_mode(buffer.is_inference()):
            buffer.data = buffer.detach().to(dtype)


def _restore_dtypes(
    originals: dict[str, torch.dtype], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any
) -> None:
    for name, dtype in originals.items():
        if prefix + name in state:
            state[prefix + name] = state[prefix + name].to(dtype)


def _as_function(policy: Any) -> Callable[..., bool]:
    if callable(policy) and not isinstance(policy, type):
        checks.expect_function("auto_wrap_policy", policy, "module", "recurse", "nonwrapped_numel", by_name=True)
        return policy
    classes = (policy,) if isinstance(policy, type) else () if policy is None else policy
    if not isinstance(classes, Iterable) or not all(isinstance(kind, type) for kind in classes):
        raise ShardwiseTypeError(f"auto_wrap_policy takes a function or a set of module classes, and got {policy!r}.")
    return lambda module, recurse, nonwrapped_numel: recurse or isinstance(module, tuple(classes))


def _choose(module: nn.Module, policy: Callable[..., bool], chosen: list[nn.Module]) -> int:
    """Lists what the policy wraps, innermost first. Returns how many of the module's elements that covers."""
    total = sum(parameter.numel() for parameter in module.parameters())
    if isinstance(module, FSDPModule | FullyShardedDataParallel):
        return total
    if not policy(module=module, recurse=True, nonwrapped_numel=total):
        return 0
    covered = sum([_choose(child, policy, chosen) for child in module.children()])
    has_forward = type(module).forward is not nn.Module.forward
    if not (has_forward and policy(module=module, recurse=False, nonwrapped_numel=total - covered)):
        return covered
    chosen.append(module)
    return total


def _prepare(module: nn.Module, mesh: DeviceMesh, initialize: Any, synchronize: bool, ignored: set[Any]) -> None:
    """Gives the module's own tensors their first values, unless an inner unit has done so."""

    def own() -> list[Tensor]:
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        parts = (part for tensor in tensors if tensor not in ignored for part in formats.parts(tensor))
        return [part for part in parts if not isinstance(part, DTensor)]

    if any(tensor.is_meta for tensor in own()):
        if initialize is None and not hasattr(module, "reset_parameters"):
            raise ShardwiseValueError(
                f"A {type(module).__name__} is on the meta device and has no reset_parameters. Pass param_init_fn."
            )
        with torch.no_grad():
            if initialize is None:
                for meta in [tensor for tensor in own() if tensor.is_meta]:  # `to_empty` would break ties
                    take_over(meta, torch.empty_like(meta, device=mesh.device))
                module.reset_parameters()  # type: ignore[operator]
            else:
                initialize(module)
    for tensor in own() if synchronize else ():
        moved = tensor.detach().to(mesh.device)
        mesh.everyone.broadcast(moved, 0)
        tensor.detach().copy_(moved)


def _plain(value: Any) -> Any:
    if formats.is_wrapper(value):
        return formats.mapped(_plain, value)
    return value.full_tensor() if isinstance(value, DTensor) else value


def _as_full_state(wrapper: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """As in the older class: whole tensors, under the names that the bare module gives them."""
    for key in [key for key in state if key.startswith(f"{prefix}module.")]:
        state[prefix + key.removeprefix(f"{prefix}module.")] = _plain(state.pop(key))


def _from_full_state(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    ours = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({f"{prefix}module.{key.removeprefix(prefix)}": value for key, value in ours.items()})
