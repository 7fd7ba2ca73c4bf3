"""A tensor's history: a hash of how it came to be, which all ranks of its mesh have in common.

An operator's result hashes the operator, its numbers, the histories of its DTensors and the values of its plain
operands. A write does the same to its target and to all views of that, and one that replaces all values starts
afresh. Nothing else counts: neither the line, nor the grad mode, nor what a rank does with other tensors in between.
Ranks compare a history when they send its tensor.

    x.sum()           the same on all ranks, so the all-reduce goes ahead
    (100 * x).sum()   on rank 0 alone. Its all-reduce meets that of `x.sum()`, and both raise.

A history that is dropped on all ranks only lets a mistake through. One that differs between ranks stops a correct
program, so nothing that depends on the rank may enter: no local size, device index or state of a cache.
What only some ranks have in common goes into an annex (`comm/collectives/annex.py`), so combine histories with `mix`.

`x.detach()` has the history of `x`, and yet changes gradients. So a tensor with a graph also has *cuts*: a hash of the
DTensors without one that it was computed from. They join the history of the gradients when backward starts there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_64_intdigest

from shardwise.base import memory, torch_private, transforms
from shardwise.base.dispatch_state import without_modes
from shardwise.base.memory import memory_at
from shardwise.base.modes import state
from shardwise.comm.collectives import annex, captures, subject
from shardwise.comm.collectives.annex import mix
from shardwise.comm.collectives.replicas import Ranks, Witness
from shardwise.comm.collectives.subject import Subject
from shardwise.comm.collectives.summary import Summary
from shardwise.comm.job import world
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.mesh import Axes, Mesh

LIKENED = ("_as", "_as_", "is_same_size", "is_set_to")  # operators whose second operand lends a shape or dtype
PRIME = 2**61 - 1  # cuts are kept below it
_SAMPLED = 1024  # elements of a plain parameter that seems unchanged. Reading all would double a decoding step.
_STRIDED = torch.strided
_SPARSE: dict[torch.layout, Sequence[Callable[[Tensor], Tensor]]] = {
    torch.sparse_coo: [Tensor.indices],
    **dict.fromkeys([torch.sparse_csr, torch.sparse_bsr], (Tensor.crow_indices, Tensor.col_indices)),
    **dict.fromkeys([torch.sparse_csc, torch.sparse_bsc], (Tensor.ccol_indices, Tensor.row_indices)),
}

_backward_id, _in_dual_level = torch_private.backward_id, torch_private.in_dual_level
_made: dict[tuple[Any, ...], int] = world.cache()  # a dry run counts apart, since one rank may make it alone
_draws: dict[Ranks, int] = world.cache()
_parameters = WeakIdKeyDictionary()  # of a large plain one: its state when it was last read whole, and what that gave


def of(tensor: Any) -> int:
    """Views share a cell, so a write moves the histories of all of them."""
    cell = tensor._cell
    return tensor._history if cell is None else tensor._history + cell.history


def of_each(tensors: Iterable[Any]) -> list[int]:
    """`of`, without a call for each tensor."""
    return [x._history if x._cell is None else x._history + x._cell.history for x in tensors]


def subject_of(tensor: Any) -> Subject:
    cell, spec = tensor._cell, tensor._spec  # every move pays for this, so it spells out `of`
    return tensor._history + (spec.split if cell is None else spec.split + cell.history), spec.layout.mesh


def give(tensor: Any, history: int) -> Any:
    """For a new wrapper, which it returns."""
    cell = tensor._cell
    tensor._history = history if cell is None else history - cell.history
    return tensor


def rewrite(tensor: Any, history: int) -> None:
    """For a tensor that was written."""
    if tensor._cell is None:
        tensor._history = history
    else:
        tensor._cell.history += history - of(tensor)


def after_filling(tensor: Any, values: int) -> int:
    """The history of a tensor whose elements are all replaced. Its own lives on if it is a part of a larger tensor."""
    spec, base = tensor._spec, tensor._spec if tensor._cell is None else tensor._cell.base
    is_all = base is spec or (base and (base.shape.numel(), base.dtype) == (spec.shape.numel(), spec.dtype))
    return values if is_all else mix(of(tensor), values)


def fill(tensor: Any, source: str) -> None:
    """For a tensor that got its values from elsewhere, such as a file. `source` names it, and them in it."""
    rewrite(tensor, after_filling(tensor, of_text(source)))


def is_known(source: Any, grid: Mesh) -> bool:
    """Whether all ranks of `grid` know the history of a DTensor. Those outside its mesh do not."""
    origin = source._spec.layout.mesh
    return grid is origin or subject.audience_of(grid).shares(origin)


def copied(tensor: Any, source: Any) -> Any:
    """`give`, for the values of `source` in another layout."""
    if not is_known(source, tensor._spec.layout.mesh):
        return give(tensor, 0)
    if (cuts := cuts_of(source)) and torch.is_grad_enabled() and source._local.requires_grad:
        add_cuts(tensor, cuts)  # `give_cuts` would wait for a tensor that is still on its way
    return give(tensor, of(source))


def of_all(tensors: Iterable[Any], grid: Mesh) -> Subject:
    """What the ranks of `grid` have in common of some DTensors."""
    shared = [x for x in tensors if x._spec.layout.mesh is grid or subject.audience_of(grid).shares(x._layout.mesh)]
    return mix(*of_each(shared)), grid


def derived(tensor: Any, inputs: Sequence[Any], position: int) -> Any:
    """`give`, for a result of code that dispatch does not see. `inputs` are its DTensors."""
    inherit_cuts(tensor, inputs)
    return give(tensor, mix(of_all(inputs, tensor._spec.layout.mesh)[0], position))


def claims(tensor: Any) -> dict[int, int]:
    """Its history, as numbers that all ranks with the same key must have alike."""
    history, grid = of(tensor), tensor._spec.layout.mesh
    parts = history.parts.items() if type(history) is annex.Annexed else ()
    return {hash(grid): int(history)} | {hash((grid, ranks)): part for ranks, part in parts}


def enter_witnesses(tensors: Mapping[str, Any], ranks: Sequence[int]) -> None:
    """For a call of all `ranks` that hands on DTensors, as a collective would."""
    audience = subject.Audience(tuple(ranks))
    for name in sorted(tensors, key=str):
        audience.enter_witnesses(of(tensors[name]))


def numbered(tensor: Any) -> Any:
    """`give`, for a tensor that comes from no other. Only for calls that all ranks of the mesh must make."""
    return give(tensor, next_number(tensor, "made"))


def next_number(tensor: Any, kind: str) -> int:
    spec = tensor._spec
    key = ranks_of(spec.layout.mesh), spec.mesh.device_type == "meta", spec.shape, kind
    number = _made[key] = _made.get(key, 0) + 1
    return mix(of_count(number, spec.mesh), of_text(kind), spec.split, *spec.shape)


def of_count(count: int, mesh: DeviceMesh) -> int:
    """Of how often a mesh has done something. The other slices of its root may have done so more often."""
    is_slice = len(mesh.grid.ranks) < len(mesh.root.grid.ranks)
    return annex.confined(hash((count,)), ranks_of(mesh.grid)) if is_slice else count


@functools.lru_cache(1024)
def ranks_of(grid: Mesh) -> Ranks:
    return frozenset(grid.ranks)


def peers(mesh: DeviceMesh, axes: Axes) -> Ranks:
    """The ranks that differ from this one along `axes` alone."""
    return _peers(mesh.grid, mesh.rank, axes)


@functools.lru_cache(1024)
def _peers(grid: Mesh, rank: int, axes: Axes) -> Ranks:
    return frozenset(grid.peers(grid.coordinate(rank) or (), axes))


@functools.lru_cache(1024)
def _lines(grid: Mesh, rank: int, axes: Axes | None) -> tuple[Ranks, ...]:
    """For each of `axes`, by default all, the ranks that differ from `rank` along it alone."""
    along = [axis for axis, size in enumerate(grid.shape) if size > 1 and (axes is None or axis in axes)]
    return tuple([_peers(grid, rank, (axis,)) for axis in along])


def draws(mesh: DeviceMesh) -> int:
    """How often the mesh's random stream has been drawn from. It stands for the values of the last draw."""
    return _draws.get(ranks_of(mesh.grid), 0)


def set_draws(mesh: DeviceMesh, count: int) -> None:
    _draws[ranks_of(mesh.grid)] = count


# Cuts


def cuts_of(tensor: Any) -> int:
    cell = tensor._cell
    return tensor._cuts if cell is None else (tensor._cuts + cell.cuts) % PRIME


def cuts_among(operands: Iterable[Any]) -> int:
    """Those of a result. They add up, so neither a copy nor the number of a rank's own terms counts."""
    cuts, weight, has_graph = 0, 1, False
    for x in operands:
        local = getattr(x, "_local", None)
        if local is None:
            has_graph = has_graph or x.requires_grad
        elif local.requires_grad:
            cuts, has_graph = cuts + weight * (x._cuts if x._cell is None else x._cuts + x._cell.cuts), True
        else:
            cuts += weight * of(x)
        weight += 1
    return cuts % PRIME if has_graph else 0


def give_cuts(tensor: Any, cuts: int) -> None:
    if cuts and tensor._local.requires_grad:
        tensor._cuts = cuts if tensor._cell is None else cuts - tensor._cell.cuts


def add_cuts(tensor: Any, cuts: int) -> None:
    """For a tensor that was written."""
    if tensor._cell is None:
        tensor._cuts = (tensor._cuts + cuts) % PRIME
    else:
        tensor._cell.cuts = (tensor._cell.cuts + cuts) % PRIME


def inherit_cuts(tensor: Any, inputs: Iterable[Any]) -> None:
    """For a result of code that dispatch does not see. `inputs` are its DTensors."""
    if torch.is_grad_enabled() and tensor._local.requires_grad:
        give_cuts(tensor, cuts_among([x for x in inputs if is_known(x, tensor._spec.layout.mesh)]))


def source_of(tensor: Any) -> Subject:
    """What the gradients of a backward pass that starts at `tensor` come from."""
    return mix(of(tensor), cuts_of(tensor)), tensor._spec.layout.mesh


# Values that are no DTensors


def of_text(text: str) -> int:
    """Python's own hash of a string differs between processes."""
    return xxh3_64_intdigest(text.encode(errors="replace")) >> 3


def of_numbers(numbers: Iterable[float]) -> int:
    """Scaled, since Python gives -1 and -2 one hash. Squared, or the bounds of every `uniform_(-a, a)` would cancel."""
    return sum([(own := hash(number * math.pi)) * (own + 1) % PRIME for number in numbers])


def of_plain(tensor: Tensor, mesh: DeviceMesh) -> int:
    """Of a plain tensor that counts as replicated: its values."""
    if _backward_id() != -1 and _is_recomputing():
        return 0
    return _of_values([tensor], mesh, "operand")


def is_always_dense(tensor: Tensor, mesh: DeviceMesh) -> bool:
    """Whether any tensor with its type, shape, strides, dtype and device has its elements in order in host memory."""
    if type(tensor) is not Tensor or tensor.layout is not _STRIDED or mesh.coordinate is None or not state.compares:
        return False
    # A complex tensor may have a pending conjugation, and the imaginary part of one such number a pending negation.
    return tensor.is_cpu and not tensor.is_complex() and tensor.numel() > 1 and tensor.is_contiguous()


def of_dense(tensor: Tensor, mesh: DeviceMesh) -> int:
    """`of_plain` in a third of the time, for a tensor that `is_always_dense`."""
    if _backward_id() == -1 and not _in_dual_level(forward_ad):
        try:
            if address := tensor.data_ptr():
                return xxh3_64_intdigest(memory_at(address, tensor.nbytes)) >> 3
        except RuntimeError:  # it has no memory of its own, as a batched one
            pass
    return of_plain(tensor, mesh)


def of_plains(tensors: Sequence[Tensor], mesh: DeviceMesh) -> int:
    """`of_plain` of many. An accelerator copies their summary at once."""
    if mesh.device_type == "cpu":
        return hash(tuple([(of_dense if is_always_dense(x, mesh) else of_plain)(x, mesh) for x in tensors]))
    return 0 if _backward_id() != -1 and _is_recomputing() else _of_values(tensors, mesh, "operands")


def _is_recomputing() -> bool:
    """In backward. A checkpoint only repeats what its forward has compared, whereas a hook may bring new values."""
    return torch.is_grad_enabled() and torch_private.saved_tensor_hooks(True) is not None


def with_own_shard(tensor: Any) -> Any:
    """`give`, for a tensor to which each rank has brought its shard, and sent nothing. Replicas must be equal."""
    mesh, layout = tensor._spec.mesh, tensor._spec.layout
    axes = tuple(axis for axis in range(mesh.ndim) if axis not in layout.sharded_axes + layout.partial_axes)
    if mesh.coordinate is None or mesh.grid.size(axes) == 1:
        return tensor
    values = _of_values([tensor._local], mesh, "source of a DTensor", axes)
    return give(tensor, values if len(axes) == mesh.ndim else annex.confined(values, peers(mesh, axes)))


def _of_values(tensors: Sequence[Tensor], mesh: DeviceMesh, role: str, axes: Axes | None = None) -> int:
    if not transforms.is_active():
        return _read(tensors, mesh, role, axes)
    carried = [x for tensor in tensors for x in transforms.with_tangents(tensor)]
    return transforms.call_outside(_read, carried, mesh, role, axes)


def _read(tensors: Sequence[Tensor], mesh: DeviceMesh, role: str, axes: Axes | None) -> int:
    """On an accelerator, reading them now would make a host wait that otherwise would not."""
    hashes: list[int] = []
    summarized: list[Tensor] = []
    summaries: list[Summary] = []
    for tensor in [part for whole in tensors for part in _dense_parts(_bare(whole))]:
        if not (state.compares and _has_values(tensor, mesh)):
            continue
        is_large = type(tensor) is nn.Parameter and tensor.numel() > _SAMPLED and tensor.is_contiguous()
        part = without_modes(_sample, tensor) if is_large else tensor
        if tensor.is_cpu or not mesh.everyone.is_accelerated:
            hashes.append(_hash_of(part))
            if is_large:
                hashes.append(_read_if_changed(tensor, hashes[-1], _hash_of))
        elif _lines(mesh.grid, mesh.rank, axes) and not captures.is_unknown(tensor.device):
            summarized.append(part)
            if is_large and captures.current(tensor.device):  # it may change between replays
                summaries.append(Summary([tensor]))
            elif is_large:
                summaries.append(_read_if_changed(tensor, 0, lambda x: Summary([x])))
    values = hashes[0] if len(hashes) == 1 else hash(tuple(hashes)) if hashes else 0
    if not summarized:
        return values
    witness = Witness(Summary(summarized, others=summaries), _lines(mesh.grid, mesh.rank, axes), role)
    return mix(values, annex.witnessed(witness))


def _bare(tensor: Tensor) -> Tensor:
    """Without the wrappers of `torch.func`, or a class that only labels it, as those of torchvision's images do."""
    tensor = transforms.innermost(tensor)
    kind = type(tensor)
    if kind is Tensor or issubclass(kind, nn.Parameter) or kind.__module__.partition(".")[0] == "shardwise":
        return tensor
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # it may have no memory of its own
        return tensor
    with torch_private.DisableTorchFunctionSubclass():
        return without_modes(Tensor.detach, tensor)


def _dense_parts(tensor: Tensor) -> Sequence[Tensor]:
    """The indices and values of a sparse tensor, or else the tensor itself."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout not in _SPARSE or not state.compares:
        return (tensor,)
    if tensor.is_meta or captures.under_way:  # coalescing waits for the device
        return ()
    return without_modes(_indices_and_values, tensor)


def _indices_and_values(sparse: Tensor) -> list[Tensor]:
    """Coalesced, since the order of the entries may differ between the ranks of a correct program."""
    sparse = sparse.detach().coalesce() if sparse.is_sparse else sparse.detach()
    return [*[indices(sparse) for indices in _SPARSE[sparse.layout]], sparse.values()]


def _sample(parameter: Tensor) -> Tensor:
    return parameter.detach().view(-1)[:: parameter.numel() // _SAMPLED]


def _read_if_changed(parameter: Tensor, sample: int, read: Any) -> Any:
    """`read(parameter)`. In training it may change unseen, by a fused optimizer or through `.data`."""
    if parameter.is_inference():
        stamp = parameter.data_ptr(), 0, sample
    elif parameter.requires_grad and torch.is_grad_enabled():
        _parameters.pop(parameter, None)
        return read(parameter)
    else:
        stamp = parameter.data_ptr(), parameter._version, sample
    known = _parameters.get(parameter)
    if known is None or known[0] != stamp:
        known = _parameters[parameter] = stamp, read(parameter)
    return known[1]


def _hash_of(tensor: Tensor) -> int:
    dense = tensor if memory.address_of(tensor) else without_modes(memory.dense_on_host, tensor)
    return xxh3_64_intdigest(memory.memory_of(dense)) >> 3


def _has_values(tensor: Tensor, mesh: DeviceMesh) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not _STRIDED or tensor.is_nested:
        return False
    return not (mesh.coordinate is None or tensor.is_meta or transforms.is_legacy_batched(tensor))


def leaving(whole: Tensor, source: Any, mesh: DeviceMesh) -> Tensor:
    """For a new plain tensor with the values of `source`. It counts as replicated, as does its gradient. Returns it."""
    for layer in transforms.layers(whole) if transforms.has_levels() else (whole,):  # a batched one hides its graph
        if layer.grad_fn is not None and state.compares and _has_values(layer, mesh):
            known = source_of(source)[0] if is_known(source, mesh.grid) else 0
            layer.register_hook(functools.partial(_note_plain_gradient, known, mesh))
    return whole


def _note_plain_gradient(source: int, mesh: DeviceMesh, gradient: Tensor | None) -> None:
    if gradient is not None:
        subject.add_source((mix(source, _of_values([gradient], mesh, "gradient of a result")), mesh.grid))
