"""What the other folders may do with a DTensor, beyond its public methods. They touch no private attribute of it.

| To | Call |
|---|---|
| know how it is laid out | `spec_of`, `layout_of`, `is_whole`, `is_mirrored` |
| read its values | `local_of`, `relayout`, `conform`, `whole` |
| write them | `with writing(x) as local`, or `exposed` if the write comes later |
| notice that another has | `stamp_of`, `writes_to`, `memory_id` for `x.data = y`, or `state_of` for both |
| be told when another does | `on_next_write`, or `before_next_use` for reads too |
| keep a result until then | `remembered`, or `remembered_move` if it takes a collective |
| ask about its memory or its autograd leaf | `held_by`, `is_part`, `share_elements` |
| send it, so that ranks compare its history | `moved`, and `history` |
| make one | `wrap` for new memory, `view_of` for another DTensor's, `wrap_exposed` for a plain tensor's |
| make one whose data comes at its first use | `arriving`, `await_again`, `set_table` |
| change what a parameter is | `adopt`, `take_over`, `set_batch_axes` |
| answer for its `.grad` | `set_grad_keeper`, `grad_keeper_of`, `wrappers_of_grad`, `set_grad` |
| let it stand for a module's input | `set_original`, `original_of`, `follow_graph` |

A DTensor remembers moves that it has made, and a view may be a copy that follows its base: see `core/aliasing.py`.
Both go stale on a write that nobody notes, which is why no function here hands out a local tensor for writing unseen.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes
from shardwise.tensor.autograd.functions import listeners as function_listeners
from shardwise.tensor.autograd.functions import observers as function_observers
from shardwise.tensor.autograd.graph import set_grad
from shardwise.tensor.core import aliasing, history, leaf_hooks, reading
from shardwise.tensor.core.aliasing import (
    check_unchanged,
    moved,
    refuse_crossed_writes,
    remembered,
    remembered_move,
    state_of,
    version_of,
    view_of,
    wrap_exposed,
)
from shardwise.tensor.core.raw_memory import is_whole
from shardwise.tensor.core.reading import conform, follow_graph, native_apply, relayout, whole
from shardwise.tensor.core.rebinding import adopt, as_replicated, take_over
from shardwise.tensor.core.spec import Spec
from shardwise.tensor.dtensor import DTensor, GradKeeper, Original, arriving, held_by, wrap

__all__ = [
    "adopt",
    "arriving",
    "as_replicated",
    "attributes_of",
    "await_again",
    "before_next_use",
    "check_unchanged",
    "conform",
    "exposed",
    "follow_graph",
    "function_listeners",
    "function_observers",
    "grad_keeper_of",
    "has_gradient_hooks",
    "held_by",
    "history",
    "is_mirrored",
    "is_part",
    "is_whole",
    "layout_of",
    "local_of",
    "memory_id",
    "moved",
    "native_apply",
    "on_next_write",
    "original_of",
    "refuse_crossed_writes",
    "relayout",
    "remembered",
    "remembered_move",
    "set_batch_axes",
    "set_grad",
    "set_grad_keeper",
    "set_original",
    "set_table",
    "share_elements",
    "spec_of",
    "stamp_of",
    "state_of",
    "take_over",
    "version_of",
    "view_of",
    "whole",
    "wrap",
    "wrap_exposed",
    "wrappers_of_grad",
    "writes_to",
    "writing",
]


def spec_of(tensor: DTensor) -> Spec:
    return tensor._spec


def layout_of(tensor: DTensor) -> Layout:
    return tensor._spec.layout


def attributes_of(tensor: DTensor) -> dict[str, Any]:
    """What users and `nn.Parameter` have set on the object."""
    return tensor._attributes()


def is_mirrored(tensor: Tensor) -> bool:
    """Whether it is a view that needed communication, so that its local tensor is a copy."""
    return isinstance(tensor, DTensor) and tensor._mirror is not None


def local_of(tensor: Tensor) -> Tensor:
    """This rank's shard, up to date and with its graph, to be read only. A plain tensor is its own."""
    return reading.local_of(tensor) if isinstance(tensor, DTensor) else tensor


@contextlib.contextmanager
def writing(tensor: Tensor) -> Iterator[Tensor]:
    """This rank's shard outside the graph, to be written inside the block. All ranks of the mesh enter it."""
    if not isinstance(tensor, DTensor):
        yield tensor.detach()
        return
    try:
        yield reading.local_of(tensor).detach()
    finally:
        aliasing.note_write(tensor)


def note_no_gradient(leaf: DTensor) -> None:
    """In backward: this pass adds nothing to its `.grad`, so ranks may differ in how many such passes they make."""
    if leaf._grad_history is not None:
        leaf._grad_history.idle_pass = torch_private.backward_id()
    leaf_hooks.skip_without_gradient(leaf._local)


def has_gradient_hooks(leaf: DTensor) -> bool:
    """Whether the user has registered any."""
    return leaf_hooks.any_in(*torch_private.hooks_of(leaf._local))


def follow_gradient_by_hand(leaf: DTensor) -> None:
    """For a leaf that backward reaches on some ranks only. All call `note_gradient` after each pass instead."""
    if leaf._grad_history is not None:
        leaf._grad_history.handle.remove()
        leaf._grad_history.is_by_hand = True


def note_gradient(leaf: DTensor) -> None:
    if leaf._grad_history is not None:
        leaf._grad_history.add()


def note_deferred_gradient(leaf: DTensor) -> None:
    """For one that reaches `.grad` outside its backward pass. A leaf that is followed by hand has heard of it."""
    if leaf._grad_history is not None and not leaf._grad_history.is_by_hand:
        leaf._grad_history.add()


def exposed(tensor: DTensor) -> Tensor:
    """`local_of`, for code that keeps the shard and may write to it at any time."""
    local = reading.local_of(tensor)
    aliasing.lend(tensor)
    return local


def stamp_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for as long as this rank has not written to the tensor or to a view of it."""
    return aliasing.stamp_of(tensor) if isinstance(tensor, DTensor) else (version_of(tensor),)


def writes_to(tensor: Tensor) -> int:
    """Counts the operators that have written to it. All ranks agree on this, so it may decide on a collective."""
    return aliasing.cell_of(tensor).writes if isinstance(tensor, DTensor) else version_of(tensor)


def memory_id(tensor: DTensor) -> object:
    """Equal for it and its views, until an assignment to `.data`, which is not a write. It fetches no data."""
    return aliasing.cell_of(tensor)


def is_part(tensor: Tensor) -> bool:
    """Whether it may be a view that leaves out some of its base."""
    if not isinstance(tensor, DTensor):
        return _has_extent(tensor) and tensor.numel() * tensor.itemsize < tensor.untyped_storage().nbytes()
    base = aliasing.cell_of(tensor).base
    return base is None or tensor.numel() < math.prod(base.shape)


def share_elements(first: Tensor, second: Tensor) -> bool:
    """Of tensors of either kind, as on one device. Views of one buffer often do not, as its halves."""
    if not (_has_extent(first) and _has_extent(second)):
        return first is second
    is_related = aliasing.memory_of(first) == aliasing.memory_of(second)
    return is_related and aliasing.extent_of(first).meets(aliasing.extent_of(second))


def _has_extent(tensor: Tensor) -> bool:
    is_known = isinstance(tensor, DTensor) or (type(tensor) is Tensor and not transforms.is_active())
    return is_known and tensor.layout is torch.strided and not tensor.is_nested


def original_of(copy: DTensor) -> Original | None:
    return copy._original


def set_original(copy: DTensor, original: Original | None) -> None:
    """Its hooks, `.grad` and `requires_grad_` go to the tensor that `original` names."""
    copy._original = original


def on_next_write(tensor: DTensor, key: Hashable, listener: Callable[[], None]) -> None:
    """Calls `listener` at the next write to the tensor, a view of it or its `.data`. A key has one listener."""
    cell = aliasing.cell_of(tensor)
    cell.listeners = (cell.listeners or {}) | {key: listener}


def grad_keeper_of(tensor: DTensor) -> GradKeeper | None:
    return tensor._grad_keeper


def set_grad_keeper(tensor: DTensor, keeper: GradKeeper | None) -> None:
    """Reads and assignments of `.grad` go to `keeper` from now on. `set_grad` bypasses it."""
    tensor._grad_keeper = keeper


def wrappers_of_grad(leaf: DTensor) -> list[DTensor] | None:
    """What `.grad` of an FSDP parameter has returned, and the views of that. It uses none of them.

    None if the gradient was assigned, and shares its memory with tensors that cannot be found.
    """
    known, followed = leaf._grad_wrapper, leaf._grad_history
    cell = aliasing.cell_of(known) if known is not None else None if followed is None else followed.cell
    if leaf._local.grad is None or cell is None:
        return []
    if cell.wrappers is None:
        return None if known is not None or cell.has_views or cell.tie else []
    return list(cell.wrappers.values())


def before_next_use(tensor: DTensor, listener: Callable[[], None]) -> None:
    """Calls `listener` when this object's local tensor is next asked for, unless another listener waits already."""
    if (local := vars(tensor).pop("_local", None)) is not None:

        def fetch() -> tuple[Tensor, bool]:
            listener()
            return local, True

        tensor._fetch = fetch


def set_batch_axes(tensor: DTensor, axes: Axes) -> None:
    """See `Spec`."""
    tensor._spec, tensor._grad_wrapper = tensor._spec.replace(batch_axes=axes), None


def await_again(tensor: DTensor, wait: Callable[[], Tensor]) -> None:
    """Drops the data of an `arriving` tensor, so that its next use gets them anew."""
    vars(tensor).pop("_local", None)
    vars(tensor).update(_fetch=lambda: (wait(), True), _memo=None)


def set_table(tensor: DTensor, table: Callable[[DTensor, bool], Any]) -> None:
    """Lookups in it go to `table(tensor, writes_rows)`: see `ops/tables/lookups.py`."""
    tensor._table = table
