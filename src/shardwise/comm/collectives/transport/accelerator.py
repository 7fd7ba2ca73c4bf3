"""The transport among accelerators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.base.modes import state
from shardwise.comm.collectives import background, captures
from shardwise.comm.collectives.ledger import ledger_for
from shardwise.comm.collectives.signature import Call, Signature, describe, seal
from shardwise.comm.collectives.transport.backend import BackendTransport
from shardwise.comm.collectives.transport.elements import as_bytes, as_rows, assign
from shardwise.comm.collectives.transport.interface import Transport
from shardwise.comm.collectives.transport.spans import aligned_length
from shardwise.comm.job import process_groups
from shardwise.comm.job.caller import caller, user_line
from shardwise.comm.job.world import World

# Renamed in torch 2.13.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class AcceleratorTransport(BackendTransport):
    """NCCL and its like. Work is queued on the current stream, and the host does not wait for it."""

    name = "accelerator"

    def __init__(
        self,
        world: World,
        channel: str,
        ranks: tuple[int, ...],
        group: Any,
        device: torch.device,
        connect_host: Callable[[], Transport],
    ) -> None:
        super().__init__(world, channel, ranks, group, device)
        self._connect_host = connect_host
        self._groups = {background.MAIN_LANE: group}  # a communicator runs its collectives one after another
        self._ledger = ledger_for(world, channel, ranks) if state.compares and world.peers.store else None

    def begin(self, signature: Signature, history: int, checked: bool) -> None:
        super().begin(signature, history, checked)
        line = user_line()
        self.world.peers.queued[self.channel] = self.ranks, signature[0], line, caller.thread
        if (lane := background.current_lane()) not in self._groups:
            self._groups[lane] = process_groups.process_group(self.ranks, self.device, lane)
        self.group = self._groups[lane]
        if self._ledger is not None:
            self._ledger.add(seal(signature, history)[0], functools.partial(describe, signature, history, line))
        if captures.under_way and (capture := captures.current(self.device)):
            key = Call(*signature).ranks, self.device
            capture.calls[key] = hash((capture.calls.get(key, 0), seal(signature, history)[0]))
        if checked:  # the hosts meet first, which also finds dead and stuck ranks
            host = self._connect_host()
            with host.lock:
                host.begin(signature, history, checked)
                host.exchange(b"")

    def sums_natively(self, tensor: Tensor) -> bool:
        return super().sums_natively(tensor) or tensor.dtype in (torch.float16, torch.bfloat16)

    def exchange(self, data: bytes) -> list[bytes]:
        raise NotImplementedError("Control messages travel between the hosts.")

    def all_gather(self, mine: Tensor, outs: Sequence[Tensor]) -> None:
        rows = as_rows(outs)
        if rows is None:
            super().all_gather(mine, outs)
        else:
            assign(outs[self.index], mine)
            self.gather_rows(as_bytes(rows).view(self.size, -1))

    def gather_rows(self, rows: Tensor) -> None:
        _all_gather(rows.view(-1), rows[self.index], group=self.group)

    def all_gather_rows(self, mine: Tensor) -> Tensor:
        rows = mine.new_empty(self.size * len(mine))
        if self.sums_natively(mine):
            _all_gather(rows, mine, group=self.group)
        else:
            _all_gather(rows.view(torch.uint8), mine.view(torch.uint8), group=self.group)
        return rows.view(self.size, -1)

    def reduce_scatter_rows(self, rows: Tensor, mean: bool = False) -> Tensor:
        if not self.sums_natively(rows):
            return super().reduce_scatter_rows(rows, mean)
        result = rows.new_empty(rows.shape[1])
        _reduce_scatter(result, rows.view(-1), dist.ReduceOp.AVG if mean else dist.ReduceOp.SUM, group=self.group)
        return result

    def reduce_scatter(self, shards: Sequence[Tensor], op: str) -> Tensor:
        mine, longest = shards[self.index], max(shard.numel() for shard in shards)
        wasteful = longest * self.size > 2 * sum(shard.numel() for shard in shards)
        if op != "sum" or not self.sums_natively(mine) or wasteful or not longest:
            return super().reduce_scatter(shards, op)
        rows = as_rows(shards)
        if rows is None:
            rows = mine.new_empty((self.size, aligned_length(longest, mine.dtype)))
            for row, shard in zip(rows, shards):
                assign(row[: shard.numel()], shard)
        return self.reduce_scatter_rows(rows).resize_(mine.shape)
