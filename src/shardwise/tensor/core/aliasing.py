"""What follows from tensors sharing memory: memos that a write outdates, and views that needed a copy."""

from __future__ import annotations

import copy as copying
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import torch_private, transforms
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.modes import state
from shardwise.base.overlaps import Extent
from shardwise.base.scope import moves_tensor
from shardwise.comm.collectives import captures, subject
from shardwise.comm.collectives.annex import with_annexes
from shardwise.comm.collectives.subject import sending
from shardwise.comm.redistribute.moves import Move, between
from shardwise.layout.layout import Layout
from shardwise.tensor.core import history
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.core.ties import Tie
from shardwise.tensor.core.watch import Watch
from shardwise.tensor.dtensor import DTensor, wrap

Route = tuple[Move, ...]

_plain_memos = WeakIdKeyDictionary()  # what `_memo` is to a DTensor


class Cell:
    """Shared by a tensor and its views. PyTorch's own version counter misses `.data` and fused optimizers.

    The user may hold a local tensor, and write to it unseen. If all ranks know that from the start, as after
    `from_local`, the cell is `exposed`, and its tensors remember nothing that was communicated. But one rank may call
    `to_local()` alone, and must go on to make the same collectives as the others. So that only marks the cell as
    `lent`, and a memo then lasts until the values change.
    """

    base: Spec | None = None  # of the tensor that has all of the memory, if that is known
    writes = 0
    history = 0  # what those have added to the histories of these tensors
    cuts = 0  # and to their cuts
    exposed = lent = has_views = False
    is_plain = False  # the memory is that of a plain tensor, as after `plain.view_as(dtensor)`
    watches: weakref.WeakSet[Watch] | None = None  # one for each mirror, and each memo that was communicated
    # `.data` has a version counter of its own, and so misses backward's write to a gradient. This is an alias with the
    # original counter, and its version at that time.
    original: tuple[Tensor, int] | None = None
    listeners: dict[Hashable, Callable[[], None]] | None = None  # see `inner.on_next_write`
    tie: Tie | None = None  # to a plain tensor that stands for the same memory
    # By id, all DTensors with this memory. Only for a gradient of FSDP's, and only if they are all known.
    wrappers: weakref.WeakValueDictionary[int, DTensor] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Cell:
        """That of tensors which were copied together, and so are views of each other again."""
        twin = Cell()
        twin.base, twin.exposed, twin.has_views = self.base, True, self.has_views
        return twin

    def tell_listeners(self) -> None:
        """Of a write. Each hears of one only."""
        listeners, self.listeners = self.listeners, None
        for listener in listeners.values() if listeners else ():
            listener()


def cell_of(tensor: DTensor) -> Cell:
    if tensor._cell is None:
        tensor._cell = Cell()
        tensor._cell.base = tensor._spec
    return tensor._cell


def lend(tensor: DTensor) -> None:
    """To be called before the user gets the memory of the local tensor. One rank may do so alone."""
    (tensor._cell or cell_of(tensor)).lent = True
    lend_once(tensor)


def lend_once(tensor: DTensor) -> None:
    """`lend`, to a kernel that keeps nothing. Only the copies that exist now are compared, at their next use."""
    for watch in (tensor._cell and tensor._cell.watches) or ():
        watch.start()


def view_of(base: DTensor, local: Tensor, spec: Spec, mirror: Mirror | None = None, shift: int | None = 0) -> DTensor:
    """Wraps `local`, which shares memory with the local tensor of `base`, or with the copy in `mirror`.

    On one device it would start `shift` bytes after `base`. None says that this is not known.
    """
    view = wrap(local, spec)
    cell = view._cell = base._cell or cell_of(base)
    cell.has_views, view._history = True, base._history
    if base._cuts:
        view._cuts = base._cuts
    if mirror or base._mirror:
        view._mirror = mirror or base._mirror
    if cell.tie is not None:
        cell.tie.hold(view)
    if cell.wrappers is not None:
        cell.wrappers[id(view)] = view
    if getattr(spec, "is_shifted", False):  # Dynamo's specs do not say
        start = offset_of(base)
        view._offset = None if start is None or shift is None else start + shift
    return view


def data_of(tensor: DTensor) -> DTensor:
    """`tensor.data`."""
    view = view_of(tensor, tensor._local.data, tensor._spec)
    if cell_of(view).original is None and tensor._mirror is None:
        cell_of(view).original = tensor._local.detach(), version_of(tensor._local)
    return view


def offset_of(tensor: DTensor) -> int | None:
    """The byte at which it would start in its memory on one device, if that is known."""
    return tensor._offset if tensor._spec.is_shifted else 0


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for a strided tensor of either kind and its views."""
    return (tensor._cell or id(tensor)) if isinstance(tensor, DTensor) else tensor.untyped_storage()


def extent_of(tensor: Tensor) -> Extent:
    """What it would have of that memory on one device."""
    start = offset_of(tensor) if isinstance(tensor, DTensor) else int(tensor.storage_offset()) * tensor.itemsize
    return Extent.of(tensor, start or 0)


def origin_of(tensor: DTensor) -> DTensor:
    """The tensor itself; for a view that needed communication, the one that it is a copy of."""
    return tensor if tensor._mirror is None else origin_of(tensor._mirror.base)


def is_outdated(tensor: DTensor) -> bool:
    """Whether its local tensor is a copy that has to be read again."""
    mirror = tensor._mirror
    return isinstance(mirror, Mirror) and (mirror.is_behind() or is_outdated(mirror.base))


def wrap_exposed(local: Tensor, spec: Spec) -> DTensor:
    """`wrap`, for a shard that other code still holds."""
    tensor = wrap(local, spec)
    cell_of(tensor).exposed = True
    return tensor


def wrap_view_of_plain(local: Tensor, spec: Spec) -> DTensor:
    tensor = wrap(local, spec)
    cell_of(tensor).is_plain = True
    return tensor


def note_write(tensor: DTensor) -> None:
    """To be called after every write to the local tensor."""
    if tensor._cell is not None:
        tensor._cell.writes += 1
        tensor._memo = None
        if tensor._cell.listeners:
            tensor._cell.tell_listeners()
        if tensor._mirror is not None:
            tensor._mirror.write_back(tensor._local.requires_grad and torch.is_grad_enabled())


class GradientHistory:
    """That of a leaf's `.grad`. Autograd writes to it without dispatch, so this is a hook of the local tensor."""

    idle_pass: int | None = None  # a backward pass that adds nothing. Autograd calls the hook all the same.
    is_by_hand = False  # see `inner.follow_gradient_by_hand`

    def __init__(self, leaf: DTensor) -> None:
        self._audience, self._start = subject.audience_of(leaf._spec.layout.mesh), history.mix(history.of(leaf), 1)
        self._spec, self._is_replicated = leaf._spec, leaf._spec.layout.is_replicated
        self._likeness = self._audience, self._audience.digest(self._start)  # which two leaves of zeros share
        self.handle = leaf._local.register_post_accumulate_grad_hook(self)
        self.restart()

    def restart(self) -> None:
        self.cell, self.offset = Cell(), self._start
        self.cell.base = self._spec

    def is_idle(self) -> bool:
        return self.idle_pass is not None and self.idle_pass == torch_private.backward_id()

    def __call__(self, local: Tensor) -> None:
        is_own = not self._is_replicated and subject.is_local_pass()  # a rank may make any number of those
        if not (is_own or self.is_idle()):
            self.add(subject.occurrence(self._likeness))

    def add(self, twin: int = 0) -> None:
        """Notes the gradient of this backward pass. `twin` counts the leaves with the same history that came before."""
        before, added = self.offset + self.cell.history, history.mix(self._audience.history(), self._start, twin)
        has_annex = type(before) is not int or type(added) is not int
        self.cell.history += with_annexes(int(before) + int(added), (before, added)) - before if has_annex else added


def follow_gradient(leaf: DTensor) -> None:
    local = leaf._local
    if leaf._grad_history is None and state.compares and type(local) is Tensor and local.requires_grad:
        leaf._grad_history = GradientHistory(leaf) if local.is_leaf else None


def refuse_crossed_writes(written: Iterable[Tensor], used: Iterable[Tensor], doer: str) -> None:
    """For code that works on many local tensors at once, and so cannot keep a mirror and its base in step."""
    sharing: dict[Cell | None, list[DTensor]] = defaultdict(list)
    plain = []
    for tensor in used:
        if isinstance(tensor, DTensor) and tensor._cell is not None:
            sharing[tensor._cell].append(tensor)
        elif type(tensor) in (Tensor, torch.nn.Parameter):
            plain.append(tensor)
    for tensor in (x for x in written if isinstance(x, DTensor) and x._cell is not None):
        if (tie := cell_of(tensor).tie) is not None and any(map(tie.meets, plain)):
            raise ShardwiseRuntimeError(
                f"{doer} would write to a tensor of shape {tuple(tensor.shape)} while it holds the plain tensor that "
                "was assigned to its .data or .grad. Pass only one of them, or assign a clone()."
            )
        if any(other._mirror is not tensor._mirror and may_meet(tensor, other) for other in sharing[tensor._cell]):
            raise ShardwiseRuntimeError(
                f"{doer} would write to a tensor of shape {tuple(tensor.shape)} while it holds another view of that "
                "data, and one of the two needed communication. Pass the base alone, or a clone() of the view."
            )


def may_meet(first: DTensor, second: DTensor) -> bool:
    """Whether two tensors of one cell, with all that their mirrors copy, may have an element in common."""
    spans = []
    for tensor in (origin_of(first), origin_of(second)):
        start, spec = offset_of(tensor), tensor._spec
        if start is None:
            return True
        last = sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides))
        spans.append((start, start + (last + 1) * spec.dtype.itemsize))
    return max(start for start, _ in spans) < min(stop for _, stop in spans)


def version_of(local: Tensor) -> int:
    local = transforms.innermost(local) if transforms.is_wrapped(local) else local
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
    cell, version = tensor._cell or cell_of(tensor), version_of(tensor._local)
    return cell.writes, version + version_of(cell.original[0]) - cell.original[1] if cell.original else version


def state_of(tensor: Tensor) -> tuple[Any, ...]:
    """Changes with a write, and also with an assignment to `.data`. It keeps no memory alive."""
    cell, local = (tensor._cell or cell_of(tensor), tensor._local) if isinstance(tensor, DTensor) else (None, tensor)
    if transforms.is_wrapped(local):
        local = transforms.innermost(local)
    version = 0 if local.is_inference() else local._version  # not `version_of`: FSDP asks for each parameter
    return (local.data_ptr(), version) if cell is None else (local.data_ptr(), version, cell, cell.writes)


def remembered(tensor: Tensor, key: Hashable, compute: Callable[..., Any], *args: Any) -> Any:
    """`compute(*args)`, or what it gave for this `key` before, if `tensor` has not changed since."""
    if transforms.is_active():  # its results do not serve outside it, nor the other way round
        return compute(*args)
    stamp: object
    if isinstance(tensor, DTensor):
        if tensor._memo is None:  # an assignment to `.data` drops it
            tensor._memo = {}
        memo, stamp = tensor._memo, stamp_of(tensor)
    else:
        # Not `state_of`: under a compiler, tensors have no address.
        memo = _plain_memos.setdefault(tensor, {})
        stamp = version_of(tensor), tensor.untyped_storage(), tensor.shape, captures.number()
    known: Any = memo.get(key)
    if known is None or known[0] != stamp:
        known = memo[key] = stamp, compute(*args)
    return known[1]


def remembered_move(tensor: DTensor, key: Hashable, communicate: Callable[..., Any], *args: Any) -> Any:
    """`remembered`, for a copy of the values that takes a collective. See `Cell`."""
    cell = cell_of(tensor)
    if cell.exposed or transforms.is_active():
        return communicate(*args)
    result, watch = remembered(tensor, key, _watched, tensor, communicate, args)
    if watch.saw_write():
        tensor._memo = None
        result, _ = remembered(tensor, key, _watched, tensor, communicate, args)
    return result


def _watched(tensor: DTensor, communicate: Callable[..., Any], args: Any) -> tuple[Any, Watch]:
    watch = _watch(tensor)
    return communicate(*args), watch


def _watch(tensor: DTensor) -> Watch:
    """It starts once the user may write to the memory without a trace."""
    cell, watch = cell_of(tensor), Watch(tensor._local)
    if cell.watches is None:
        cell.watches = weakref.WeakSet()
    cell.watches.add(watch)
    if cell.lent or (cell.exposed and tensor._local.is_inference()):
        watch.start()
    return watch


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
    local, about = tensor._local, history.subject_of(tensor)
    tracked = local.requires_grad and torch.is_grad_enabled()
    for move in moves:
        worth_keeping = not tensor._local.is_leaf if tracked else move.source.partial
        if worth_keeping:
            remember = remembered_move if move.communicates else remembered
            key = move.target, tracked, torch.is_inference_mode_enabled()
            local = remember(tensor, key, sending, about, move, local)
        else:
            local = sending(about, move, local)
    return local


def moved(tensor: DTensor, move: Move, local: Tensor, *dtypes: torch.dtype | None) -> Tensor:
    """`move` of `local`, the local tensor of `tensor`."""
    return sending(history.subject_of(tensor), move, local, *dtypes)


class Mirror:
    """A copy of `base` in a layout that some view of it needs. The view is a true view of the copy.

    The copy is read again when the view is next used after a write to the base, and is written back
    after each write to the view. Both happen at the same point of the program on every rank.
    Pass `copy` if it exists already.
    """

    def __init__(self, base: DTensor, source: Layout, target: Layout, copy: Tensor | None = None) -> None:
        self.base = view_of(base, base._local.view_as(base._local), base._spec)  # `base.data = y` leaves this alias
        rank, device = base._spec.mesh.rank, base._spec.device
        self._read, self._write = (between(a, b, rank, device, device) for a, b in ((source, target), (target, source)))
        self._tracked = torch.is_grad_enabled()
        self._catch_up()
        self.copy = self._first_copy() if copy is None else copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Mirror:
        """For one that is up to date. The copy of the view shares its memory, since `memo` holds the storages."""
        twin = copying.copy(self)
        twin.base = copying.deepcopy(view_of(self.base, self.base._local.detach(), self.base._spec), memo)
        twin.copy = copying.deepcopy(self.copy.detach(), memo)
        twin._catch_up()
        return twin

    def _first_copy(self) -> Tensor:
        fresh = self._fresh()
        owned = self._read is not None and not self._read.aliases and fresh.is_contiguous()
        return fresh if owned else fresh.clone(memory_format=torch.contiguous_format)

    def _catch_up(self) -> None:
        """Notes the state of the base that the copy stands for."""
        self._seen, self._capture = stamp_of(self.base), captures.number()
        self._watch = None if transforms.is_active() else _watch(self.base)

    def is_behind(self) -> bool:
        is_old = self._seen != stamp_of(self.base) or captures.number() not in (0, self._capture)
        return is_old or (self._watch is not None and self._watch.saw_write())

    def _fresh(self) -> Tensor:
        return moved(self.base, self._read, self.base._local) if self._read else self.base._local

    def refresh(self) -> None:
        if self.base._mirror is not None:
            self.base._mirror.refresh()
        if self.is_behind():
            self._catch_up()
            with torch.inference_mode(self.copy.is_inference()), torch.set_grad_enabled(self._tracked):
                self.copy.copy_(self._fresh())

    def write_back(self, tracked: bool) -> None:
        with torch.set_grad_enabled(tracked and self._tracked):
            self.base._local.copy_(moved(self.base, self._write, self.copy) if self._write else self.copy)
            note_write(self.base)
        self._catch_up()
