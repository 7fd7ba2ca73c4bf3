"""Copying and reducing elements, the same way on every transport."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise.base.memory import address_of, fresh_copy, is_dense

REDUCERS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "product": torch.mul,
}

_HALVES = (torch.float16, torch.bfloat16)
# Dtypes that PyTorch stores but has no arithmetic for.
_COMPUTED_AS = {
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e4m3fnuz: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.float8_e5m2fnuz: torch.float32,
}
_SIGN_BIT = -(2**63)

# A plain copy costs a third of `copy_`. A brief one keeps the GIL, which a busy thread would be slow to give back.
BRIEF_BYTES = 64 * 1024
move = ctypes.memmove
move_briefly = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(move, ctypes.c_void_p).value or 0
)


def combine(parts: Sequence[Tensor], op: str, out: Tensor | None = None) -> Tensor:
    """Reduces two or more tensors from left to right. Narrow floats are rounded once, at the end."""
    dtype = parts[0].dtype
    if dtype in _COMPUTED_AS or (len(parts) > 2 and dtype in _HALVES):
        result = _combine_widely(parts, op).to(dtype)
        return result if out is None else out.copy_(result)
    reducer = REDUCERS[op]
    result = reducer(parts[0], parts[1]) if out is None else reducer(parts[0], parts[1], out=out)
    for part in parts[2:]:
        reducer(result, part, out=result)
    return result


def _combine_widely(parts: Sequence[Tensor], op: str) -> Tensor:
    dtype = parts[0].dtype
    wide = [part.to(_COMPUTED_AS.get(dtype, torch.float32)) for part in parts]
    if dtype == torch.uint64 and op in ("max", "min"):  # flipping the top bit keeps the order under a signed type
        return combine([part ^ _SIGN_BIT for part in wide], op) ^ _SIGN_BIT
    return combine(wide, op)


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors with equally many elements are the same memory, read the same way."""
    if a is b:
        return True
    if a.data_ptr() != b.data_ptr() or not a.data_ptr() or (a.is_conj(), a.is_neg()) != (b.is_conj(), b.is_neg()):
        return False
    return (a.is_contiguous() and b.is_contiguous()) or (a.shape == b.shape and a.stride() == b.stride())


def assign(target: Tensor, source: Tensor) -> None:
    """Copies between tensors with equally many elements, in row-major order, unseen by autograd."""
    size, address = target.nbytes, address_of(target)
    if address and size < BRIEF_BYTES and size == source.nbytes and (origin := address_of(source)):
        return move_briefly(address, origin, size)
    if not size or same_elements(target, source):
        return
    target, source = target.data, source.detach() if source.requires_grad else source
    if target.shape == source.shape:
        target.copy_(source)
    elif address or target.is_contiguous():
        target.view_as(source).copy_(source)
    else:
        target.copy_(source.reshape(target.shape))


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements as a row of bytes: a view of a dense tensor, else a copy."""
    dense = tensor.data if is_dense(tensor) else fresh_copy(tensor)
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def assign_bytes(target: Tensor, data: Tensor) -> None:
    """Fills `target` from a row of bytes."""
    if not target.numel():
        return
    if is_dense(target):
        assign(as_bytes(target), data)
    else:
        aligned = data.clone() if data.storage_offset() % target.itemsize else data
        assign(target, aligned.view(target.dtype))


def as_rows(tensors: Sequence[Tensor]) -> Tensor | None:
    """The buffer whose rows are `tensors`, if they are equal, consecutive slices of one."""
    first = tensors[0]
    storage, length = first.untyped_storage().data_ptr(), first.numel()
    for position, tensor in enumerate(tensors):
        placed = tensor.data_ptr() == first.data_ptr() + position * first.nbytes
        alike = tensor.numel() == length and tensor.dtype == first.dtype and is_dense(tensor)
        if not (length and placed and alike and tensor.untyped_storage().data_ptr() == storage):
            return None
    return first.data.as_strided((len(tensors), length), (length, 1))
