"""Groups of ranks, and their collectives on plain tensors."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseValueError
from shardwise.base.memory import HOST, fresh_copy
from shardwise.base.text import name_ranks
from shardwise.base.trace import Collective
from shardwise.comm.collectives import background, ledger
from shardwise.comm.collectives.background import worker
from shardwise.comm.collectives.signature import Bundle, Signature
from shardwise.comm.collectives.subject import Audience
from shardwise.comm.collectives.transport.choice import transport_for
from shardwise.comm.collectives.transport.elements import REDUCERS, assign
from shardwise.comm.collectives.transport.interface import Transport
from shardwise.comm.collectives.transport.shared_memory import SharedMemoryTransport
from shardwise.comm.job import world
from shardwise.comm.job.caller import caller, current_site
from shardwise.comm.job.faults import CommunicationError

T = TypeVar("T")

_is_profiling = torch_private.profiler_is_on

_groups: dict[tuple[tuple[int, ...], torch.device], Group] = world.cache()


def group_of(ranks: tuple[int, ...], device: torch.device, rank: int | None = None) -> Group:
    """The group of `ranks`, in that order. Only its members ask for it, and asking does not communicate.

    `rank` says who asks. That matters on the meta device, where a process may act as a rank that it is not.
    """
    group = _groups.get((ranks, device))
    if group is None:
        here = world.join(device)
        if device.type == "meta":
            return _meta_group(here, ranks, rank)
        if len(set(ranks)) != len(ranks) or here.rank not in ranks or not all(0 <= rank < here.size for rank in ranks):
            raise ShardwiseValueError(
                f"A group needs distinct ranks below {here.size}, among them this rank, {here.rank}. Got {ranks}."
            )
        group = _groups[ranks, device] = Group(here, ranks, device)
    return group


@functools.lru_cache(1024)
def _meta_group(here: world.World, ranks: tuple[int, ...], rank: int | None) -> Group:
    return Group(here, ranks, torch.device("meta"), rank)


def refusal(here: world.World) -> CommunicationError:
    """The error for any call once this rank's communication has failed."""
    cause = here.peers.failure
    return ledger.finding() or CommunicationError(f"Rank {here.rank} cannot communicate any more. The cause:\n{cause}")


class Group:
    """Collectives among some ranks. None is differentiable, and none changes its inputs.

    Lists hold one tensor per member, in the order of `ranks`. Tensors may have any dtype, strides and size, and are
    matched up by their elements in row-major order. `tag` names the caller's purpose: all members must pass the same.
    Tensors on the meta device are traced and not moved. A group on that device has no other processes: its control
    messages come back as if every member had sent the same.
    """

    def __init__(
        self, here: world.World, ranks: tuple[int, ...], device: torch.device, rank: int | None = None
    ) -> None:
        self.ranks = ranks
        self.index = ranks.index(here.rank if rank is None else rank)
        self.size = len(ranks)
        self.device = device
        self._world = here
        self._audience = Audience(ranks)
        # Transports list ranks in ascending order, so that all orders of one set share a transport.
        self._ascending = tuple(sorted(ranks))
        self._positions = None if ranks == self._ascending else [ranks.index(rank) for rank in self._ascending]
        self._data: Transport | None = None
        self._host: Transport | None = None
        self._untimed: Collective | None = None  # in the traces, and about to run

    def all_reduce(self, tensor: Tensor, op: str = "sum", *, tag: int = 0) -> Tensor:
        """The reduction of the members' tensors, as a new contiguous tensor with the same bits on each."""
        if op != "sum":
            _check_op(op, tensor)
        if self.size == 1:
            return fresh_copy(tensor)
        if worker.busy or caller.traces:
            self._announce("all_reduce", 2 * (self.size - 1) * tensor.nbytes // self.size, tensor)
        if tensor.is_meta:
            return fresh_copy(tensor)
        transport = self._data or self._connect()
        signature = ("all_reduce", tensor.dtype, tensor.shape, op, tag, self.ranks, caller.thread)
        return self._run(transport, signature, transport.all_reduce, tensor, op)

    def all_gather(self, mine: Tensor, outs: Sequence[Tensor], *, tag: int = 0) -> None:
        """Fills `outs[i]` with member i's `mine`, which may be its `outs[i]` itself."""
        sizes = tuple([out.nbytes for out in outs])
        if len(sizes) != self.size or mine.nbytes != sizes[self.index] or mine.dtype != outs[self.index].dtype:
            raise self._misfit("all_gather", [mine], outs)
        if self.size == 1:
            return assign(outs[0], mine)
        if worker.busy or caller.traces:
            self._announce("all_gather", self._bytes_of_others(outs), mine)
        if not mine.is_meta:
            transport = self._data or self._connect()
            signature = ("all_gather", mine.dtype, sizes, None, tag, self.ranks, caller.thread)
            self._run(transport, signature, transport.all_gather, mine, self._sorted(outs))

    def reduce_scatter(self, shards: Sequence[Tensor], op: str = "sum", *, tag: int = 0) -> Tensor:
        """The reduction of the members' `shards[index]`, as a new contiguous tensor."""
        if len(shards) != self.size:
            raise self._misfit("reduce_scatter", shards, [])
        mine = shards[self.index]
        if op != "sum":
            _check_op(op, mine)
        if self.size == 1:
            return fresh_copy(mine)
        if worker.busy or caller.traces:
            self._announce("reduce_scatter", (self.size - 1) * mine.nbytes, mine)
        if mine.is_meta:
            return fresh_copy(mine)
        transport = self._data or self._connect()
        sizes = tuple([shard.nbytes for shard in shards])
        signature = ("reduce_scatter", mine.dtype, sizes, op, tag, self.ranks, caller.thread)
        return self._run(transport, signature, transport.reduce_scatter, self._sorted(shards), op)

    def all_gather_many(self, mine: Sequence[Tensor], outs: Sequence[Sequence[Tensor]], *, tag: int = 0) -> None:
        """`all_gather(mine[k], outs[k])` for each k, as one collective. Their dtypes may differ."""
        for own, members in zip(mine, outs, strict=True):
            if len(members) != self.size or own.nbytes != members[self.index].nbytes or own.dtype != members[0].dtype:
                raise self._misfit("all_gather", [own], members)
            if self.size == 1:
                assign(members[0], own)
        if self.size == 1 or not mine:
            return
        if worker.busy or caller.traces:
            self._announce("all_gather", sum(map(self._bytes_of_others, outs)), mine[0])
        if not mine[0].is_meta:
            transport, lists = self._data or self._connect(), list(map(self._sorted, outs))
            self._run(
                transport, self._signature_of_many("all_gather", outs, tag), transport.all_gather_many, mine, lists
            )

    def reduce_scatter_many(self, shards: Sequence[Sequence[Tensor]], *, tag: int = 0) -> list[Tensor]:
        """The sum `reduce_scatter(shards[k])` for each k, as one collective of one dtype. Results may be views."""
        for members in shards:
            if len(members) != self.size or members[self.index].dtype != shards[0][0].dtype:
                raise self._misfit("reduce_scatter", [*members, shards[0][0]], [])
        mine = [members[self.index] for members in shards]
        if self.size > 1 and mine and (worker.busy or caller.traces):
            self._announce("reduce_scatter", (self.size - 1) * sum(shard.nbytes for shard in mine), mine[0])
        if self.size == 1 or not mine or mine[0].is_meta:
            return list(map(fresh_copy, mine))
        transport, lists = self._data or self._connect(), list(map(self._sorted, shards))
        signature = self._signature_of_many("reduce_scatter", shards, tag)
        return self._run(transport, signature, transport.reduce_scatter_many, lists)

    def all_gather_rows(self, mine: Tensor, *, tag: int = 0) -> Tensor:
        """The members' dense rows of one length, stacked. It takes no work for each member. May be a view of `mine`."""
        if self.size == 1:
            return mine.unsqueeze(0)
        if worker.busy or caller.traces:
            self._announce("all_gather", (self.size - 1) * mine.nbytes, mine)
        transport = self._data or self._connect()
        signature = ("all_gather", mine.dtype, mine.shape, None, tag, self.ranks, caller.thread)
        rows = self._run(transport, signature, transport.all_gather_rows, mine)
        return rows if self._positions is None else rows.index_select(0, self._row_orders[1])

    def reduce_scatter_rows(self, rows: Tensor, *, mean: bool = False, tag: int = 0) -> Tensor:
        """The sum or `mean` of the members' `rows[index]`, as a new tensor. `rows` is a dense matrix."""
        if self.size == 1:
            return fresh_copy(rows[0])
        if worker.busy or caller.traces:
            self._announce("reduce_scatter", (self.size - 1) * rows.nbytes // self.size, rows)
        transport = self._data or self._connect()
        signature = ("reduce_scatter", rows.dtype, rows.shape, "avg" if mean else "sum", tag, self.ranks, caller.thread)
        rows = rows if self._positions is None else rows.index_select(0, self._row_orders[0])
        return self._run(transport, signature, transport.reduce_scatter_rows, rows, mean)

    @functools.cached_property
    def _row_orders(self) -> tuple[Tensor, Tensor]:
        """The indices that put rows in the transport's order, and back. Their copies block, so any stream may read."""
        positions = torch.tensor(self._positions, device=HOST)
        return positions.to(self.device), positions.argsort().to(self.device)

    @functools.cached_property
    def is_accelerated(self) -> bool:
        """Whether its collectives are kernels on a device's streams."""
        return background.has_streams(self.device)

    def all_to_all(self, sends: Sequence[Tensor], receives: Sequence[Tensor], *, tag: int = 0) -> None:
        """Fills `receives[i]` with what member i sends to this one. A member need know only its own sizes."""
        index = self.index
        if not len(sends) == len(receives) == self.size or sends[index].nbytes != receives[index].nbytes:
            raise self._misfit("all_to_all", sends, receives)
        if self.size == 1:
            return assign(receives[0], sends[0])
        if worker.busy or caller.traces:
            self._announce("all_to_all", self._bytes_of_others(receives), receives[index])
        if not receives[index].is_meta:
            transport = self._data or self._connect()
            sent = tuple([(send.dtype, send.nbytes) for send in sends])
            expected = tuple([(receive.dtype, receive.nbytes) for receive in receives])
            signature = ("all_to_all", None, (index, sent, expected), None, tag, self.ranks, caller.thread)
            self._run(transport, signature, transport.all_to_all, self._sorted(sends), self._sorted(receives))

    def broadcast(self, tensor: Tensor, source: int, *, tag: int = 0) -> None:
        """Overwrites `tensor` with that of the member at position `source`."""
        if not 0 <= source < self.size:
            raise ShardwiseValueError(f"The source must be a position among ranks {self.ranks}. Got {source}.")
        if self.size == 1:
            return
        if worker.busy or caller.traces:
            self._announce("broadcast", 0 if source == self.index else tensor.nbytes, tensor)
        if not tensor.is_meta:
            transport, rank, sizes = self._data or self._connect(), self.ranks[source], (tensor.nbytes,)
            signature = ("broadcast", tensor.dtype, sizes, f"from rank {rank}", tag, self.ranks, caller.thread)
            self._run(transport, signature, transport.broadcast, tensor, self._ascending.index(rank))

    def exchange(self, data: bytes, purpose: str = "", *, tag: int = 0) -> list[bytes]:
        """Every member's short message. It travels between hosts, so it waits for no accelerator. Not traced.

        `purpose` keeps unrelated messages from pairing up, and an error shows it: "for a checkpoint".
        """
        return self._exchange("exchange", data, purpose, tag)

    def barrier(self, purpose: str = "", *, tag: int = 0) -> None:
        """Returns once every member's host has called it. Not traced."""
        self._exchange("barrier", b"", purpose, tag)

    def count_replay(self, digest: int) -> None:
        """A device's graph repeats some collectives, which count as one call. It sends nothing, and is not traced."""
        detail = f"of a graph whose capture had the hash {digest % 16**12:012x}"
        self._run(self._data or self._connect(), ("replay", None, None, detail, 0, self.ranks, caller.thread), bool)

    @property
    def transport(self) -> str:
        """The name of what carries this group's tensors. All members must ask, if it has carried none yet."""
        if self.size == 1:
            return "none"
        if self.device.type == "meta":
            return "meta"
        worker.drain()
        return (self._data or self._connect()).name

    @property
    def has_wire(self) -> bool:
        """Whether its collectives can run beside computation. All members must ask, as for `transport`."""
        return self.size > 1 and background.has_dry_wire() if self.device.type == "meta" else self._has_wire

    @functools.cached_property
    def _has_wire(self) -> bool:
        return self.transport not in ("none", SharedMemoryTransport.name)

    def __repr__(self) -> str:
        return f"Group({self.ranks}, {self.device})"

    def _signature_of_many(self, kind: str, lists: Sequence[Sequence[Tensor]], tag: int) -> Signature:
        bundle = Bundle((members[0].dtype, tuple([tensor.nbytes for tensor in members])) for members in lists)
        return (kind, None, None, bundle, tag, self.ranks, caller.thread)

    def _exchange(self, kind: str, data: bytes, purpose: str, tag: int) -> list[bytes]:
        if self.size == 1 or self.device.type == "meta":
            return [data] * self.size
        if transforms.has_levels():  # which would wrap the transport's buffers
            return transforms.call_outside(self._exchange, kind, data, purpose, tag)
        if worker.busy:
            worker.drain()
        transport = self._host or self._connect_host()
        signature = (kind, None, None, purpose, tag, self.ranks, caller.thread)
        messages = self._run(transport, signature, transport.exchange, data)
        return messages if self._positions is None else [messages[self._ascending.index(rank)] for rank in self.ranks]

    def _run(self, transport: Transport, signature: Signature, method: Callable[..., T], *arguments: Any) -> T:
        if self._world.peers.failure is not None or not transport.lock.acquire(False):
            raise self._refusal()
        try:
            if self._untimed is not None or _is_profiling():
                return self._run_timed(transport, signature, method, arguments)
            transport.begin(signature, self._audience.sign(), caller.modes.checked)
            return method(*arguments)
        except BaseException as error:
            self._world.fail(error)
            if isinstance(error, CommunicationError) and (cause := ledger.finding()):
                raise cause from None
            raise
        finally:
            transport.lock.release()

    def _run_timed(self, transport: Transport, signature: Signature, method: Callable[..., T], arguments: Any) -> T:
        collective, self._untimed, start = self._untimed, None, time.perf_counter()
        with torch_private.profiler_range(f"shardwise::{signature[0]}"):
            transport.begin(signature, self._audience.sign(), caller.modes.checked)
            result = method(*arguments)
        if collective is not None:
            collective.seconds = time.perf_counter() - start
        return result

    def _refusal(self) -> CommunicationError:
        if self._world.peers.failure is not None or ledger.finding():
            return refusal(self._world)
        error = CommunicationError(
            f"Two threads make collectives among {name_ranks(self.ranks)} at once, so the ranks could match them up "
            "wrongly. Make them from one thread, or from threads that take turns in the same order on every rank."
        )
        self._world.fail(error)
        return error

    def _announce(self, kind: str, bytes_received: int, sample: Tensor) -> None:
        """Takes this collective's place in program order, and in the traces."""
        if worker.busy:
            worker.drain()
        if site := current_site():
            collective = site.collective(kind, bytes_received, self.ranks)
            self._untimed = None if sample.is_meta else collective
            for trace in caller.traces:
                trace.collectives.append(collective)

    def _connect(self) -> Transport:
        self._data = self._transport_on(self.device)
        return self._data

    def _connect_host(self) -> Transport:
        self._host = self._transport_on(HOST)
        return self._host

    def _transport_on(self, device: torch.device) -> Transport:
        if self._world.peers.failure is not None:
            raise self._refusal()
        try:
            return transport_for(self._world, self._ascending, device)
        except BaseException as error:
            self._world.fail(error)
            raise

    def _sorted(self, items: Sequence[T]) -> Sequence[T]:
        return items if self._positions is None else [items[position] for position in self._positions]

    def _bytes_of_others(self, tensors: Sequence[Tensor]) -> int:
        return sum(tensor.nbytes for tensor in tensors) - tensors[self.index].nbytes

    def _misfit(self, kind: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> ShardwiseValueError:
        def show(tensors: Sequence[Tensor]) -> str:
            return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)

        return ShardwiseValueError(
            f"{kind} among ranks {self.ranks} takes lists of {self.size} tensors, and the input and output at this "
            f"rank's position, {self.index}, must be equal in size and dtype. Got inputs ({show(inputs)}) and outputs "
            f"({show(outputs)})."
        )


def _check_op(op: str, tensor: Tensor) -> None:
    if op not in REDUCERS:
        raise ShardwiseValueError(f"Unknown reduction {op!r}. Use one of {', '.join(REDUCERS)}.")
    if op in ("max", "min") and tensor.is_complex():
        raise ShardwiseRuntimeError(f"Complex numbers have no order, so a {tensor.dtype} tensor has no {op}.")
