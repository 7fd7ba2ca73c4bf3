"""One rank's part in a step: which boxes of its local tensors go to whom, and come from whom.

Each rank works its part out alone, in time linear in the number of ranks.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from shardwise.reshard.boxes import Box, all_boxes, box_of, overlap, within
from shardwise.reshard.steps import Step


class Route(NamedTuple):
    """Boxes in local positions, by peer. A rank's entries for itself are the data that stays with it."""

    sends: dict[int, Box]  # within the source's local tensor
    receives: dict[int, Box]  # within the target's


def route(step: Step, rank: int, turn: int = 0) -> Route:
    """What `rank` sends and receives. Another `turn` asks other replicas, which spreads the load of many tensors."""
    have, want = box_of(step.source, rank), box_of(step.target, rank)
    found = Route({}, {})
    if have is not None and want is not None and (kept := overlap(have, want)) is not None:
        found.sends[rank], found.receives[rank] = within(kept, have), within(kept, want)
    group = step.group(rank)
    if len(group) == 1:
        return found

    haves, wants = _among(all_boxes(step.source), group), _among(all_boxes(step.target), group)
    if step.reduces:  # every peer holds a term of every result
        found.sends.update({peer: within(box, haves[rank]) for peer, box in wants.items()})
        found.receives.update({peer: found.receives[rank] for peer in group if rank in wants})
        return found

    holders: dict[Box, list[int]] = {}
    for peer, box in haves.items():
        holders.setdefault(box, []).append(peer)
    tickets = _tickets(list(holders), wants) if len(holders) < len(haves) else dict.fromkeys(wants, 0)

    def sender(box: Box, receiver: int) -> int:
        replicas = holders[box]
        return receiver if haves.get(receiver) == box else replicas[(tickets[receiver] + turn) % len(replicas)]

    if rank in haves:
        for peer, box in wants.items():
            if sender(haves[rank], peer) == rank and (part := overlap(haves[rank], box)) is not None:
                found.sends[peer] = within(part, haves[rank])
    if rank in wants:
        for box in holders:
            if (part := overlap(box, wants[rank])) is not None:
                found.receives[sender(box, rank)] = within(part, wants[rank])
    return found


def _among(boxes: dict[int, Box], group: tuple[int, ...]) -> dict[int, Box]:
    """The boxes of the group's ranks, without the empty ones."""
    return {rank: boxes[rank] for rank in group if rank in boxes and all(boxes[rank])}


def _tickets(sources: list[Box], wants: dict[int, Box]) -> dict[int, int]:
    """Numbers the receivers so that those who draw on one source box get consecutive numbers, modulo their count.

    The replicas of that box then serve them in turn. A number's last digit tells apart the ranks that want
    the same box. Each dim adds a digit that counts the target shards within one source shard.
    """
    tickets, copies = {}, Counter[Box]()
    for rank, box in wants.items():
        tickets[rank] = copies[box]
        copies[box] += 1
    weight = max(copies.values(), default=1)
    for source_shards, target_shards in zip(zip(*sources), zip(*wants.values())):
        digits = {shard: digit for digit, shard in enumerate(sorted({*target_shards}))}
        base = -(-len(digits) // len({*source_shards}))
        for rank, shard in zip(wants, target_shards):
            tickets[rank] += digits[shard] % base * weight
        weight *= base
    return tickets
