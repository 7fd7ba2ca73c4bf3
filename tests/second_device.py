"""A real second device type, written in Python, so that moves between devices can be tested without a GPU.

Its tensors keep their bytes on the host, out of sight. Like a GPU it refuses operands on mixed devices.
Installing it changes the process for good, so only ranks spawned for the purpose do that.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from shardwise.comm.collectives.transport.staged import StagedTransport

NAME = "second"
aten = torch.ops.aten

copies = []  # ("in" or "out", bytes) for each copy over the bus
allocations = []  # bytes


def on_host(tensor):
    """The CPU tensor that shares its memory with a tensor on the device."""
    if tensor.device.type != NAME:
        return tensor
    memory = tensor.untyped_storage().memory
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _view(op, *args):
    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)  # these kernels touch no data


def _empty_strided(size, stride, dtype=None, **_):
    host = torch.empty_strided(size, stride, dtype=dtype)
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    allocations.append(memory.nbytes())
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _view(aten.set_.source_Storage_storage_offset, tensor, storage, 0, size, stride)


def _empty(size, dtype=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def _adopt(host):
    """A result that was computed on the device's behalf."""
    result = _empty(host.shape, host.dtype)
    on_host(result).copy_(host)
    return result


def _copy(target, source, non_blocking=False):
    if target.device.type != source.device.type and target.numel():
        copies.append(("in" if target.device.type == NAME else "out", target.nbytes))
    on_host(target).copy_(on_host(source))
    return target


def _compute(op, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if any(tensor.device.type != NAME and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{op} got operands on {[str(tensor.device) for tensor in tensors]}")
    originals = {}

    def unwrap(tensor):
        host = on_host(tensor)
        originals[id(host)] = tensor
        return host

    def wrap(host):
        if id(host) not in originals:
            return _adopt(host)
        original = originals[id(host)]
        if original.shape != host.shape:  # an `out=` that the kernel resized
            original.data = _adopt(host)
        return original

    args, kwargs = tree_map_only(torch.Tensor, unwrap, (args, kwargs))
    return tree_map_only(torch.Tensor, wrap, op(*args, **kwargs))


def _link(method):
    """A collective from device to device, as NCCL makes it: nothing crosses the bus."""

    def linked(transport, *args):
        if any(leaf.device.type != NAME for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)):
            raise RuntimeError(f"{method} on {NAME} got a tensor of another device")
        result = getattr(transport.host, method)(*tree_map_only(torch.Tensor, on_host, args))
        return tree_map_only(torch.Tensor, _adopt, result)

    return linked


@functools.cache
def install():
    """Makes `torch.device(NAME)` work. Returns the registrations, which the cache keeps alive."""
    _setup_privateuseone_for_python_backend(NAME)
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels.impl("empty.memory_format", _empty, "PrivateUse1")
    kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
    kernels.impl("copy_", _copy, "PrivateUse1")
    for op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default):
        kernels.impl(op, functools.partial(_view, op), "PrivateUse1")
    fallback.fallback(_compute, "PrivateUse1")
    for method in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"):
        setattr(StagedTransport, method, _link(method))
    return kernels, fallback
