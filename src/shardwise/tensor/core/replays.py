"""A device's graph, such as a CUDA graph: its replay counts as one operator on the DTensors that the capture used.

Dispatch does not see a replay. So the capture notes which memory it reads and writes, and each replay then

- is one call in each group that the graph communicates in, about the present histories of what it reads;
- has the plain tensors compared that the capture took for replicas, with their values in this replay;
- gives new histories to what it writes, and outdates what was remembered of that.

A graph without DTensors keeps no record, and is replayed as it is.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.base.dispatch_state import without_modes
from shardwise.comm.collectives import annex, captures, replicas, subject
from shardwise.comm.collectives.annex import Annexed
from shardwise.comm.collectives.group import group_of
from shardwise.layout.mesh import Mesh
from shardwise.tensor.core import aliasing
from shardwise.tensor.core.aliasing import Cell, GradientHistory
from shardwise.tensor.dtensor import DTensor, is_dynamos

_RECORD = "_shardwise_record"  # a graph's attribute


class _Read(NamedTuple):
    """Memory that the capture found, as it was then."""

    grid: Mesh
    history: int  # of its cell
    name: int  # the history of the first tensor on it


class _Written(NamedTuple):
    """Memory that the graph writes, as the capture left it."""

    grid: Mesh
    history: int  # of its cell
    annex: int  # that of its tensors, with the witnesses that had yet to be compared


class _Record(captures.Capture):
    """It holds cells, and no tensors: the graph's pool reuses their memory."""

    def __init__(self) -> None:
        super().__init__()
        self._read: dict[Cell, _Read] = {}
        self._written: weakref.WeakKeyDictionary[Cell, _Written] = weakref.WeakKeyDictionary()
        self._tensors: weakref.WeakValueDictionary[int, DTensor] = weakref.WeakValueDictionary()
        self._made: weakref.WeakSet[Cell] = weakref.WeakSet()
        self._rewritten: set[Cell] = set()
        self._firsts: weakref.WeakValueDictionary[Cell, DTensor] = weakref.WeakValueDictionary()
        self._gradients: dict[GradientHistory, tuple[Mesh, Cell, int]] = {}
        self._memos: list[tuple[weakref.ref[DTensor], dict[Any, Any]]] = []

    def note(self, tensor: DTensor, is_set: bool) -> None:
        """Of a use of its history. A new tensor's is set before it is read."""
        if is_dynamos(tensor) or tensor._spec.mesh.device_type in ("cpu", "meta"):
            return
        cell, grid = aliasing.cell_of(tensor), tensor._spec.layout.mesh
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor
            tensor._memo = None  # the graph must compute that itself, or it would go on using today's
            if (followed := tensor._grad_history) is not None:
                self._gradients.setdefault(followed, (grid, followed.cell, followed.cell.history))
        if cell in self._read:
            if is_set and self._firsts.get(cell) is tensor:
                self._rewritten.add(cell)
        elif cell not in self._made:
            if is_set and not cell.history:  # else it is a new wrapper of a gradient
                self._made.add(cell)
            else:
                self._read[cell] = _Read(grid, cell.history, int(vars(tensor).get("_history", 0) + cell.history))
                self._firsts[cell] = tensor

    def end(self) -> None:
        """While the stream still captures."""
        changed = {cell for cell, read in self._read.items() if cell.history is not read.history} | self._rewritten
        for tensor in list(self._tensors.values()):
            cell = aliasing.cell_of(tensor)
            if cell in changed or cell in self._made:
                self._note_written(cell, tensor._spec.layout.mesh, tensor._history + cell.history)
                stamp = aliasing.stamp_of(tensor) if tensor._memo else None
                if memo := {key: known[1] for key, known in (tensor._memo or {}).items() if known[0] == stamp}:
                    self._memos.append((weakref.ref(tensor), memo))
        for cell in changed:
            self._note_written(cell, self._read[cell].grid, cell.history)
        for followed, (grid, cell, before) in self._gradients.items():
            if followed.cell.history is not (before if followed.cell is cell else 0):
                self._note_written(followed.cell, grid, followed.offset + followed.cell.history)
        self._tensors.clear()  # `swap_tensors` refuses a tensor with weak references
        self._firsts.clear()
        self._open = replicas.close(self)
        without_modes(self.parcel.pack)

    def _note_written(self, cell: Cell, grid: Mesh, history: int) -> None:
        self._written.setdefault(cell, _Written(grid, cell.history, history))

    def is_empty(self) -> bool:
        return not (self.calls or self.entered or self._written)

    def before_replay(self) -> dict[Mesh, int]:
        """Returns, for each mesh, what its ranks have in common of the graph's inputs."""
        grids = dict.fromkeys([x.grid for x in self._read.values()] + [x.grid for x in self._written.values()])
        inputs = {grid: self._inputs_of(grid) for grid in grids}
        subjects = (*subject.current.subjects, *zip(inputs.values(), inputs))
        for (ranks, device), digest in self.calls.items():
            subject.resuming(subjects, group_of(ranks, device).count_replay, digest)
        return inputs

    def _inputs_of(self, grid: Mesh) -> int:
        """Only changes count: the capture has compared the rest, and one rank's may have looked at more tensors."""
        shares = subject.audience_of(grid).shares
        now = [
            (read, cell.history)
            for cell, read in self._read.items()
            if cell.history is not read.history and (read.grid is grid or shares(read.grid))
        ]
        number = sum({hash((read.name, int(history))) for read, history in now if history != read.history})
        return annex.with_annexes(hash((number,)), tuple([history for _, history in now]))

    def after_replay(self, inputs: dict[Mesh, int]) -> None:
        renewed = without_modes(replicas.replay, self, self._open)
        for cell, written in list(self._written.items()):
            made = inputs[written.grid]
            number = int(written.history) + int(made)
            if type(written.annex) is Annexed or type(made) is Annexed:
                # The subtraction makes this annex the later one.
                number = annex.with_annexes(number, (annex.renewed(written.annex, renewed), made)) - 0
            cell.history, cell.writes = number, cell.writes + 1
            cell.tell_listeners()
        for reference, memo in self._memos:  # the graph has computed these again
            if (tensor := reference()) is not None:
                stamp = aliasing.stamp_of(tensor)
                tensor._memo = {key: (stamp, value) for key, value in memo.items()}


class _NotedHistory:
    """`DTensor._history` while a capture is under way. Every operator uses it, and pays nothing at other times."""

    def __get__(self, tensor: DTensor | None, owner: type) -> int:
        if tensor is None:
            return 0
        if record := captures.under_way.get(threading.get_ident()):
            record.note(tensor, is_set=False)
        return vars(tensor).get("_history", 0)

    def __set__(self, tensor: DTensor, history: int) -> None:
        if record := captures.under_way.get(threading.get_ident()):
            record.note(tensor, is_set=True)
        vars(tensor)["_history"] = history


def capture_begin(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> None:
    original(graph, *args, **kwargs)
    vars(graph).pop(_RECORD, None)
    captures.under_way[threading.get_ident()] = _Record()
    DTensor._history = _NotedHistory()  # type: ignore[assignment]


def capture_end(original: Callable[..., Any], graph: Any) -> None:
    record = captures.under_way.pop(threading.get_ident(), None)
    if not captures.under_way:
        DTensor._history = 0
    try:
        if record is not None:
            record.end()
    finally:
        original(graph)
    if record is not None and not record.is_empty():
        vars(graph)[_RECORD] = record


def replay(original: Callable[..., Any], graph: Any) -> None:
    record = vars(graph).get(_RECORD)
    if record is None:
        return original(graph)
    inputs = record.before_replay()
    original(graph)
    record.after_replay(inputs)


def reset(original: Callable[..., Any], graph: Any) -> None:
    vars(graph).pop(_RECORD, None)
    original(graph)
