"""Tensors on borrowed memory, as from `torch.from_numpy`, and whether the program still holds what lent it.

A storage keeps its lender alive, and PyTorch has no call that returns it. Its address stands in the closure that will
release it. Where exactly is learned from tensors whose lenders are known, and other storages are read only if they
have the same code to release them.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shardwise.base import torch_private
from shardwise.base.overlaps import Extent

_CLOSURE = 5  # words: the memory's address, and a `std::function`
_LENDER = 1  # the word in which libstdc++ keeps what that has captured
_UNKNOWN = object()  # lends memory in another way, as through DLPack


class _Layout(NamedTuple):
    deleter: int  # the code that runs such a closure
    deleter_at: int  # positions among a storage's words
    closure_at: int
    codes: set[int]  # the last word of each kind of closure that holds a Python object


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


@functools.cache
def _layout() -> _Layout | None:
    """None if this build of PyTorch keeps them otherwise."""
    lenders = np.zeros(1, np.uint8), bytearray(1)
    storages = [
        x.untyped_storage() for x in (torch.from_numpy(lenders[0]), torch.frombuffer(lenders[1], dtype=torch.int8))
    ]
    first, second = (_words(torch_private.identity_of(storage), 8) for storage in storages)
    if storages[0].data_ptr() not in first[:6]:
        return None
    after = first.index(storages[0].data_ptr()) + 1  # the two pointers of a `unique_ptr`, in either order
    deleter_at, closure_at = (after, after + 1) if first[after] == second[after] else (after + 1, after)
    if first[deleter_at] != second[deleter_at] or first[closure_at] == second[closure_at]:
        return None
    closures = [_words(words[closure_at], _CLOSURE) for words in (first, second)]
    is_known = all(closure[_LENDER] == id(lender) for closure, lender in zip(closures, lenders))
    return _Layout(first[deleter_at], deleter_at, closure_at, {closure[-1] for closure in closures if is_known})


def _lender_of(storage: UntypedStorage) -> Any:
    """None if the memory is PyTorch's own."""
    if storage.resizable():
        return None
    if (layout := _layout()) is None:
        return _UNKNOWN
    words = _words(torch_private.identity_of(storage), 8)
    if words[layout.deleter_at] != layout.deleter:
        return None
    closure = _words(words[layout.closure_at], _CLOSURE)
    return ctypes.cast(closure[_LENDER], ctypes.py_object).value if closure[-1] in layout.codes else _UNKNOWN


def _chain(storage: UntypedStorage) -> list[Any]:
    """The storage, its lender, what that is a view of, and so on. Each holds the next."""
    chain: list[Any] = [storage]
    while True:
        match chain[-1]:
            case UntypedStorage():
                chain.append(_lender_of(chain[-1]))
            case np.ndarray():
                chain.append(chain[-1].base)
            case memoryview():
                chain.append(chain[-1].obj)
            case Tensor():
                chain.append(chain[-1].untyped_storage())
            case last:
                return chain[:-1] if last is None else chain


def origin_of(tensor: Tensor) -> int:
    """Equal for tensors whose memory comes from one object."""
    return id(_chain(tensor.untyped_storage())[-1])


def users_of(storage: UntypedStorage) -> int:
    """How many tensors are on it."""
    return torch_private.storage_use_count(torch_private.identity_of(storage)) - 1  # its Python object is one


def is_held(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    """Whether the program may reach its memory through a lender, and not only through these tensors."""
    chain = _chain(tensor.untyped_storage())
    if len(chain) == 1 or _is_read_only(chain[-1]):
        return False
    if chain[-1] is _UNKNOWN or isinstance(chain[-1], mmap.mmap):  # whose file may be open elsewhere
        return True
    links = {pair for x in (tensor, *others) for pair in _links(x)}
    chain.append(object())  # shows how many references this function itself makes
    *counts, ours = [users_of(x) if isinstance(x, UntypedStorage) else sys.getrefcount(x) for x in chain]
    return any(
        count - (0 if isinstance(x, UntypedStorage) else ours) > sum(held == id(x) for _, held in links)
        for x, count in zip(chain[1:], counts[1:])
    )


def _links(tensor: Tensor) -> list[tuple[int, int]]:
    ids = list(map(id, _chain(tensor.untyped_storage())))
    return list(zip(ids, ids[1:]))  # noqa: RUF007


def _is_read_only(origin: Any) -> bool:
    return isinstance(origin, bytes) or (isinstance(origin, mmap.mmap) and memoryview(origin).readonly)


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors on different storages may have an element in common. Columns of one array have none."""
    if not (first.is_cpu and second.is_cpu) or origin_of(first) != origin_of(second):
        return False
    return Extent.of(first, first.data_ptr()).meets(Extent.of(second, second.data_ptr()))
