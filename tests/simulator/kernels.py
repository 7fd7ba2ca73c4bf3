"""The device's operators: the CPU's kernels, on the memory behind its tensors."""

import contextlib
import functools
from typing import NamedTuple

import torch

from tests.simulator import counters, memory, streams
from tests.simulator.memory import NAME, on_host

aten = torch.ops.aten
generator = torch.Generator()

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_READ_BY_THE_HOST = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_INDEXING = ("index", "index_put_", "_index_put_impl_")  # their indices may be on the host, and are then copied


def _without_data(op, *args):
    return op.redispatch(_CPU, *args)


def _set(tensor, storage, size, stride):
    return _without_data(aten.set_.source_Storage_storage_offset, tensor, storage, 0, size, stride)


def _empty_strided(size, stride, dtype=None, **_):
    dtype = dtype or torch.get_default_dtype()
    return _set(torch._C._acc.create_empty_tensor((0,), dtype), memory.allocate(size, stride, dtype), size, stride)


def _empty(size, dtype=None, memory_format=None, **_):
    return _empty_strided(size, _strides_in(tuple(size), memory_format), dtype)


@functools.lru_cache(4096)
def _strides_in(size, memory_format):
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


@functools.lru_cache(4096)
def _dense_strides_like(size, stride):
    return torch.empty_like(torch.empty_strided(size, stride, device="meta")).stride()


def _resize(tensor, size, memory_format=None):
    like = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    if tensor.storage_offset() * tensor.itemsize + like.nbytes <= tensor.untyped_storage().nbytes():
        return _without_data(aten.resize_.default, tensor, size)
    return _set(tensor, memory.allocate(size, like.stride(), tensor.dtype), size, like.stride())


def _repeatable(op, *args, **kwargs):
    """Calls an operator of the host. A graph's replay calls it again, and puts its results into the same memory."""
    result = op(*args, **kwargs)

    def again():
        for old, new in zip(_tensors(result), _tensors(op(*args, **kwargs))):
            old.copy_(new)

    streams.keep_for_replay(again)
    return result


def _bus(direction, tensor, blocking):
    counters.note("copies", counters.Copy(direction, tensor.nbytes, blocking))
    if blocking:
        streams.host_waits(streams.current().clock, f"a blocking copy {direction}")


def _copy(target, source, non_blocking=False):
    """Only a copy to or from pinned memory can leave the host free."""
    if not target.numel():
        return target
    memory.launch("copy_", [source], [target])
    if target.device.type == source.device.type:
        counters.note("kernels", "copy_")
    else:
        overlaps = non_blocking and (memory.is_pinned(target) or memory.is_pinned(source))
        _bus("in" if target.device.type == NAME else "out", target, not overlaps)
        if overlaps:
            memory.copy_without_blocking(target, source)
            return target
    _repeatable(torch.Tensor.copy_, on_host(target), on_host(source))
    return target


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _tensors(values):
    """An operator takes and returns only lists and tuples, for which `pytree` is several times too slow."""
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def _with_tensors(function, values):
    if isinstance(values, (list, tuple)):
        return type(values)([_with_tensors(function, value) for value in values])
    return function(values) if isinstance(values, torch.Tensor) else values


class _Schema(NamedTuple):
    name: str
    arguments: list[str]
    written: list[str]
    takes_tensor: list[bool]
    draws: bool
    is_read_by_the_host: bool


@functools.cache
def _schema(op):
    declared = op._schema.arguments
    return _Schema(
        op.overloadpacket.__name__,
        [argument.name for argument in declared],
        [argument.name for argument in declared if argument.is_write],
        [str(argument.type) == "Tensor" for argument in declared],
        torch.Tag.nondeterministic_seeded in op.tags,
        any(tag in op.tags for tag in _READ_BY_THE_HOST),
    )


def _exact(value):
    return {float: torch.float64, complex: torch.complex128}.get(type(value))


def _waits_for_values(schema, args, kwargs):
    if kwargs.get("output_size") is not None:
        return False
    if schema.name in _INDEXING:
        return any(index.dtype is torch.bool for index in _tensors(args[1]))
    return schema.is_read_by_the_host


def _compute(op, *args, **kwargs):
    schema, tensors = _schema(op), _tensors([*args, *kwargs.values()])
    name = schema.name
    for tensor in [x for x in tensors if x.device.type != NAME and x.ndim]:
        if not (name in _INDEXING and any(tensor is index for index in args[1])):
            raise RuntimeError(f"{op} got operands on {[str(x.device) for x in tensors]}")
        if name != "index":  # for which PyTorch has made that copy already
            _bus("in", tensor, blocking=True)
    originals, made = {}, []

    def unwrap(tensor):
        host = on_host(tensor)
        originals[id(host)] = tensor
        return host

    def wrap(host):
        result = originals.get(id(host))
        if result is not None and result.shape == host.shape:
            return result
        if result is None:
            result = _empty_strided(host.shape, _dense_strides_like(host.shape, host.stride()), host.dtype)
        else:  # an `out=` that the kernel resized
            _resize(result, host.shape)
        _repeatable(torch.Tensor.copy_, on_host(result), host)
        made.append(result)
        return result

    given = dict(zip(schema.arguments, args)) | kwargs
    written = _tensors([given.get(argument) for argument in schema.written])
    host_args, host_kwargs = _with_tensors(unwrap, args), {key: _with_tensors(unwrap, x) for key, x in kwargs.items()}
    if "out" in kwargs:  # a Python number that stands for a tensor arrives as the number
        pairs = zip(host_args, schema.takes_tensor)
        host_args = [torch.as_tensor(x, dtype=_exact(x)) if wanted else x for x, wanted in pairs]
    host_kwargs |= {"device": "cpu"} if "device" in kwargs else {}
    with _own_generator() if schema.draws else contextlib.nullcontext():
        result = _with_tensors(wrap, _repeatable(op, *host_args, **host_kwargs))
    memory.launch(name, tensors, written + made)
    if name != "_local_scalar_dense":
        counters.note("kernels", name)
    if _waits_for_values(schema, args, kwargs):
        streams.host_waits(streams.current().clock, name)
    return result


def install():
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    own = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "resize_": _resize, "copy_": _copy}
    own |= {name: functools.partial(_without_data, getattr(aten, name).default) for name in _VIEWS}
    own["trace"] = lambda x: x.diagonal().sum()  # as CUDA's does, so autocast applies to the sum
    own["histc"] = lambda x, *args: _compute(aten.histc.default, x.double(), *args).to(x.dtype)  # of integers too
    # A GPU has one kernel for each of these. Here PyTorch would loop over the list, or decompose them.
    fused = [name for name in vars(torch) if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd"))]
    for name in [*fused, "_chunk_cat", "split_with_sizes_copy"]:
        for op in [getattr(getattr(aten, name), overload) for overload in getattr(aten, name).overloads()]:
            own[op] = functools.partial(_each if name == "_foreach_copy_" else _compute, op)
    for op, kernel in own.items():
        kernels.impl(op, kernel, "PrivateUse1")
    fallback.fallback(_compute, "PrivateUse1")
    return kernels, fallback


def _each(op, targets, sources, non_blocking=False):
    """`_foreach_copy_` is one kernel within the device, and a loop across the bus."""
    if all(tensor.device.type == NAME for tensor in (*targets, *sources)):
        return _compute(op, targets, sources, non_blocking)
    for target, source in zip(targets, sources):
        target.copy_(source, non_blocking)
