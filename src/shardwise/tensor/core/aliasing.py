"""What follows from tensors sharing memory: memos that a write outdates, and views that needed a copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.scope import moves_tensor
from shardwise.comm.redistribute.moves import Move, between
from shardwise.layout.layout import Layout
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor, wrap

Route = tuple[Move, ...]

_plain_memos = WeakIdKeyDictionary()  # what `_memo` is to a DTensor


class Cell:
    """Shared by a tensor and its views. PyTorch's own version counter misses `.data` and fused optimizers."""

    __slots__ = ("exposed", "writes")

    def __init__(self) -> None:
        self.writes = 0
        self.exposed = False  # the user holds a local tensor, and may write to it unseen


def cell_of(tensor: DTensor) -> Cell:
    if tensor._cell is None:
        tensor._cell = Cell()
    return tensor._cell


def view_of(base: DTensor, local: Tensor, spec: Spec, mirror: Mirror | None = None) -> DTensor:
    """Wraps `local`, which shares memory with the local tensor of `base`, or with the copy in `mirror`."""
    view = wrap(local, spec)
    view._cell = base._cell or cell_of(base)
    if mirror or base._mirror:
        view._mirror = mirror or base._mirror
    return view


def wrap_exposed(local: Tensor, spec: Spec) -> DTensor:
    """`wrap`, for a shard that other code still holds."""
    tensor = wrap(local, spec)
    cell_of(tensor).exposed = True
    return tensor


def note_write(tensor: DTensor) -> None:
    """To be called after every write to the local tensor."""
    if tensor._cell is not None:
        tensor._cell.writes += 1
        tensor._memo = None
        if tensor._mirror is not None:
            tensor._mirror.write_back(tensor._local.requires_grad and torch.is_grad_enabled())


def refuse_crossed_writes(written: Iterable[Tensor], used: Iterable[Tensor], doer: str) -> None:
    """For code that works on many local tensors at once, and so cannot keep a mirror and its base in step."""
    mirrors = defaultdict(set)
    for tensor in used:
        mirrors[getattr(tensor, "_cell", None)].add(getattr(tensor, "_mirror", None))
    for tensor in written:
        if isinstance(tensor, DTensor) and len(mirrors[tensor._cell]) > 1:
            raise ShardwiseRuntimeError(
                f"{doer} would write to a tensor of shape {tuple(tensor.shape)} while it holds another view of that "
                "data, and one of the two needed communication. Pass the base alone, or a clone() of the view."
            )


def version_of(local: Tensor) -> int:
    return 0 if local.is_inference() else local._version


def check_unchanged(saved: Tensor, version: int, role: str = "tensor") -> None:
    """Under saved-tensor hooks, autograd leaves this check to them."""
    if version_of(saved) != version:
        raise ShardwiseRuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {role} of shape {tuple(saved.shape)} is at version {version_of(saved)}; expected version {version} "
            "instead. Change it after backward, or change a clone."
        )


def stamp_of(tensor: DTensor) -> tuple[int, int]:
    return cell_of(tensor).writes, version_of(tensor._local)


def state_of(tensor: Tensor) -> tuple[Any, ...]:
    """Changes with a write, and also with an assignment to `.data`. It keeps no memory alive."""
    if isinstance(tensor, DTensor):
        cell, local = cell_of(tensor), tensor._local
        return local.data_ptr(), version_of(local), cell, cell.writes
    return tensor.data_ptr(), version_of(tensor)


def remembered(tensor: Tensor, key: Hashable, compute: Callable[..., Any], *args: Any) -> Any:
    """`compute(*args)`, or what it gave for this `key` before, if `tensor` has not changed since."""
    stamp: object
    if isinstance(tensor, DTensor):
        if tensor._memo is None:  # an assignment to `.data` drops it
            tensor._memo = {}
        memo, stamp = tensor._memo, stamp_of(tensor)
    else:
        # Not `state_of`: under a compiler, tensors have no address.
        memo, stamp = _plain_memos.setdefault(tensor, {}), (version_of(tensor), tensor.untyped_storage(), tensor.shape)
    known: Any = memo.get(key)
    if known is None or known[0] != stamp:
        known = memo[key] = stamp, compute(*args)
    return known[1]


def route(source: Layout, target: Layout, rank: int, device: torch.device) -> Route:
    """The moves that bring an operand into `target`. A reduction is a move of its own, for other uses to share."""
    stops = [source, target]
    if source.partial and not target.partial and set(source.partial_axes).isdisjoint(target.sharded_axes):
        stops.insert(1, source._replace(partial=()))
    moves = [between(a, b, rank, device, device) for a, b in zip(stops, stops[1:]) if a != b]  # noqa: RUF007
    return tuple([move for move in moves if move is not None])


@moves_tensor
def fetch(tensor: DTensor, moves: Route) -> Tensor:
    """The local tensor after `moves`, to be read only.

    Activations remember the result, so that a pending sum is taken once, and so that Q, K and V, which read one
    input, share one all-reduce of its gradient.
    Leaves do not: they outlive a step, and the graph of the memo would not.
    """
    local = tensor._local
    tracked = local.requires_grad and torch.is_grad_enabled()
    for move in moves:
        worth_keeping = not tensor._local.is_leaf if tracked else move.source.partial
        if not worth_keeping or (cell_of(tensor).exposed and move.communicates):
            local = move(local)
        else:
            local = remembered(tensor, (move.target, tracked, torch.is_inference_mode_enabled()), move, local)
    return local


class Mirror:
    """A copy of `base` in a layout that some view of it needs. The view is a true view of the copy.

    The copy is read again when the view is next used after a write to the base, and is written back
    after each write to the view. Both happen at the same point of the program on every rank.
    """

    def __init__(self, base: DTensor, source: Layout, target: Layout) -> None:
        self.base = view_of(base, base._local.view_as(base._local), base._spec)  # `base.data = y` leaves this alias
        rank, device = base._spec.mesh.rank, base._spec.device
        self._read, self._write = (between(a, b, rank, device, device) for a, b in ((source, target), (target, source)))
        self._tracked = torch.is_grad_enabled()
        self._seen = stamp_of(base)
        fresh = self._fresh()
        owned = self._read is not None and not self._read.aliases and fresh.is_contiguous()
        self.copy = fresh if owned else fresh.clone(memory_format=torch.contiguous_format)

    def _fresh(self) -> Tensor:
        return self._read(self.base._local) if self._read else self.base._local

    def refresh(self) -> None:
        if self.base._mirror is not None:
            self.base._mirror.refresh()
        if self._seen != stamp_of(self.base):
            self._seen = stamp_of(self.base)
            with torch.inference_mode(self.copy.is_inference()), torch.set_grad_enabled(self._tracked):
                self.copy.copy_(self._fresh())

    def write_back(self, tracked: bool) -> None:
        with torch.set_grad_enabled(tracked and self._tracked):
            self.base._local.copy_(self._write(self.copy) if self._write else self.copy)
            note_write(self.base)
        self._seen = stamp_of(self.base)
