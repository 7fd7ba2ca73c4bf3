"""Addresses and storages that tell where a tensor lies, and give no way to its bytes.

Libraries ask for an address for two reasons. They compare it, to find tied weights or to check alignment. Or they hand
it to C, which then reads as many elements as the tensor's shape says. A shard can serve the first, never the second.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from shardwise.base.errors import ShardwiseError, ShardwiseRuntimeError

# What a storage can say, or do, without showing its bytes.
_HARMLESS = {"device", "is_cuda", "is_pinned", "is_shared", "share_memory_", "resizable", "resize_", "_cdata"}


class _NoSuchAttribute(ShardwiseError, AttributeError):
    """So that `hasattr` answers no."""


@functools.total_ordering
class Address:
    """Compares, hashes and adds up like the integer. It is no `int`, so C code cannot take it for a pointer."""

    __slots__ = ("_refusal", "_value")

    def __init__(self, value: int, refusal: str) -> None:
        self._value, self._refusal = value, refusal

    def __eq__(self, other: object) -> bool:
        return self._value == _number(other)

    def __lt__(self, other: Address | int) -> bool:
        return self._value < _number(other)

    def __hash__(self) -> int:
        return hash(self._value)

    def __add__(self, size: int) -> Address:
        return Address(self._value + size, self._refusal)

    __radd__ = __add__

    def __sub__(self, other: Address | int) -> Address | int:
        return self._value - other._value if isinstance(other, Address) else self + -other

    def __mod__(self, alignment: int) -> int:
        return self._value % alignment

    def __and__(self, mask: int) -> int:
        return self._value & mask

    def __index__(self) -> NoReturn:
        raise ShardwiseRuntimeError(self._refusal)

    __int__ = __index__
    _as_parameter_ = property(__index__)  # how ctypes converts an argument

    def __format__(self, format_spec: str) -> str:
        return format(self._value, format_spec)

    def __repr__(self) -> str:
        return f"<address {self._value:#x}. {self._refusal}>"


def _number(value: Any) -> Any:
    return value._value if isinstance(value, Address) else value


class OpaqueStorage:
    """Stands for `storage`, which lies at `address`. Its `size` counts elements of `itemsize` bytes."""

    def __init__(self, storage: Any, address: Address, itemsize: int = 1) -> None:
        self._storage, self._address, self._itemsize = storage, address, itemsize

    def data_ptr(self) -> Address:
        return self._address

    def nbytes(self) -> int:
        return self._storage.nbytes()

    def element_size(self) -> int:
        return self._itemsize

    def size(self) -> int:
        return self.nbytes() // self._itemsize

    __len__ = size

    def __eq__(self, other: object) -> bool:
        return self._storage is getattr(other, "_storage", other)

    def __hash__(self) -> int:
        return hash(self._storage)

    def __getattr__(self, name: str) -> Any:
        if name not in _HARMLESS:
            raise _NoSuchAttribute(f"This storage has no {name}. {self._address._refusal}")
        found = getattr(self._storage, name)
        return functools.partial(self._changed, found) if name.endswith("_") else found

    def _changed(self, method: Any, *args: Any) -> OpaqueStorage:
        method(*args)
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShardwiseRuntimeError(self._address._refusal)

    __getitem__ = __setitem__ = __iter__ = __reduce_ex__ = _refuse


# C code that refuses one of these shows only the name of its type.
Address.__name__ = "address of a shard; take its tensor's full_tensor() or to_local() first"
OpaqueStorage.__name__ = "storage of a shard; take its tensor's full_tensor() or to_local() first"
