"""Copying a whole state dict to other ranks, or into another layout."""

from __future__ import annotations

import functools
import pickle
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch import Tensor

from shardwise.base import checks, overlaps
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.base.memory import HOST
from shardwise.base.modes import state as modes
from shardwise.base.text import listed
from shardwise.comm.collectives import agreement, attempts
from shardwise.comm.collectives.group import Group, group_of
from shardwise.comm.collectives.summary import Summary, read_arrivals
from shardwise.comm.collectives.transport.elements import as_bytes
from shardwise.comm.job import world
from shardwise.comm.redistribute.moves import Move, between
from shardwise.comm.redistribute.pack import BATCH_BYTES, Copy, copy_all
from shardwise.layout.layout import Layout
from shardwise.reshard.sides import ALONE, Holding, pairs
from shardwise.tensor.core import aliasing, history, reading
from shardwise.tensor.dtensor import DTensor, held_by

State = Mapping[str, Tensor]
# A rank's sources, its targets, `batch_bytes`, the names of the targets that share memory, and the sources' histories.
Statement = tuple[dict[str, Holding], dict[str, Holding], int, list[list[str]], dict[tuple[str, int], int]]


def transfer(
    source: State | None, target: State | None, *, ranks: Sequence[int] | None = None, batch_bytes: int = BATCH_BYTES
) -> None:
    """Copies each tensor of `source` into the tensor of the same name in `target`, wherever the two live.

        shardwise.transfer(trained.state_dict(), None)  # on the trainer's ranks
        shardwise.transfer(None, served.state_dict())   # on the server's

    Each rank passes what it holds, and the ranks tell each other their layouts. A plain tensor counts as replicated
    over the ranks that pass it. If their sources differ, as batch statistics do, the first rank's values are sent,
    except from a plain source to a plain target on one rank. Values take the target's dtype and device. Each rank
    receives only its own shards, and small tensors share messages of up to `batch_bytes`. Not differentiable.

    All of `ranks` make the call, by default the whole job. If the two sides do not fit, each of them raises the
    same error before anything is written.
    """
    if ranks is not None:
        ranks = checks.expect_each("ranks", ranks, object, "a list of ranks, such as [0, 1]")
        for rank in ranks:
            checks.expect_integer("Each of ranks", rank)
    here = world.join(HOST)
    group = group_of(tuple(range(here.size) if ranks is None else sorted(map(int, ranks))), HOST)
    speakers, statements = _gathered(lambda: _statement(source, target, batch_bytes, here.rank), group)
    sources, targets, limits, ties, histories = zip(*statements)
    routes = list(pairs(zip(speakers, sources), zip(speakers, targets)))
    if found := agreement.first_difference(histories):
        (name, _), *positions = found
        raise ShardwiseRuntimeError(
            f"Nothing was transferred: ranks {' and '.join(str(speakers[i][0]) for i in positions)} disagree about how "
            f"the source {name!r} came to be, so its shards are not those of one tensor. Look for an update that only "
            "some ranks make, or a number or a plain tensor that differs between ranks."
        )
    history.enter_witnesses(_distributed(source), group.ranks)

    with torch.no_grad():
        sending, receiving = _locals(source), _locals(target)
        overwritten = {local.untyped_storage() for local in receiving.values()}
        sending = {name: x.clone() if x.untyped_storage() in overwritten else x for name, x in sending.items()}

        def send(names: Container[str], into: dict[str, Tensor]) -> None:
            copies = [
                _copy(have, want, sending.get(name), into.get(name), here.rank)
                for name, have, want in routes
                if name in names and (here.rank in have.layout.mesh or here.rank in want.layout.mesh)
            ]
            copy_all(copies, min(limits))

        if tied := {name for of_a_rank in ties for names in of_a_rank for name in names}:
            # Their values arrive first, and beside them, so that nothing is written if two of them differ.
            arrived = {name: local.new_empty(local.shape) for name, local in receiving.items() if name in tied}
            send(tied, arrived)
            attempts.attempt(lambda: _check_ties(receiving, arrived), _exchange_in(group), group.ranks, same_error=True)
            for name, value in arrived.items():
                receiving[name].detach().copy_(value)
        send({name for name, _, _ in routes} - tied, receiving)
        made: Counter[str] = Counter()
        for claims in histories:
            for (name, _), number in claims.items():
                made[name] += number
        digests, callers = {name: have.digest for name, have, _ in routes}, set(group.ranks)
        for name, tensor in (target or {}).items():
            if not receiving[name].is_inference():
                torch.autograd.graph.increment_version(receiving[name])
            if isinstance(tensor, DTensor):
                aliasing.note_write(tensor)
                # Another slice of its root may make a transfer of its own, from values that are rounded differently.
                is_joint = callers >= history.ranks_of(tensor.device_mesh.root.grid)
                history.fill(tensor, f"{name} {made[name]} {digests.get(name) if is_joint else None}")


def _statement(source: State | None, target: State | None, batch_bytes: int, rank: int) -> Statement:
    sources, targets = _holdings(source, "source", rank), _holdings(target, "target", rank)
    aliasing.refuse_crossed_writes((target or {}).values(), (target or {}).values(), "transfer")
    if not isinstance(batch_bytes, int) or batch_bytes < 0:
        raise ShardwiseValueError(f"batch_bytes must be a number of bytes, and is {batch_bytes!r}.")
    if modes.compares and source:
        sent = {name: x for name, x in source.items() if _is_plain(x) and not _is_plain((target or {}).get(name))}
        sources |= {name: sources[name]._replace(digest=digest) for name, digest in _digests(sent).items()}
    ties = _ties({name: held_by(tensor) for name, tensor in (target or {}).items()})
    claims = {(name, key): n for name, x in _distributed(source).items() for key, n in history.claims(x).items()}
    return sources, targets, batch_bytes, ties, claims if modes.compares else {}


def _is_plain(tensor: Tensor | None) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def _digests(tensors: State) -> dict[str, int]:
    """An accelerator sums up a large tensor itself, and the host waits for all of them at once."""
    summaries = {name: Summary([as_bytes(x)]) for name, x in tensors.items()}
    if summaries:
        read_arrivals(may_wait=True)
    return {name: summary.value.digest for name, summary in summaries.items() if summary.value}


def _distributed(state: State | None) -> dict[str, DTensor]:
    """Those that this rank holds a part of."""
    return {name: x for name, x in (state or {}).items() if isinstance(x, DTensor) and x.device_mesh.coordinate}


def _ties(shards: dict[str, Tensor]) -> list[list[str]]:
    names = list(shards)
    return [[names[position] for position in group] for group in overlaps.overlapping(list(shards.values()))]


def _check_ties(shards: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    for names in _ties(shards):
        if not overlaps.can_hold([shards[name] for name in names], [values[name] for name in names]):
            raise ShardwiseValueError(
                f"The targets {listed(names)} share memory, and their sources differ there, so nothing was written. "
                "Untie them, or leave out all but one."
            )


def _holdings(state: State | None, side: str, rank: int) -> dict[str, Holding]:
    if not isinstance(state, Mapping | None):
        raise ShardwiseTypeError(
            f"Rank {rank} passed a {type(state).__name__} as the {side} of a transfer. Pass a dict of tensors, "
            "such as model.state_dict(), or None."
        )
    found = {}
    for name, tensor in (state or {}).items():
        if not isinstance(tensor, Tensor):
            raise ShardwiseTypeError(
                f"On rank {rank} the {side} {name!r} is a {type(tensor).__name__}. A transfer takes a flat dict of "
                "tensors, so flatten this entry or leave it out."
            )
        layout = tensor._layout if isinstance(tensor, DTensor) else Layout.replicated(ALONE, tensor.shape)
        if layout.mesh is not ALONE and rank not in layout.mesh:
            continue
        if tensor.is_meta or tensor.layout is not torch.strided:
            raise ShardwiseValueError(
                f"On rank {rank} the {side} {name!r} is a {tensor.layout} tensor on {tensor.device}. A transfer needs "
                "dense tensors with memory of their own, as to_dense() and Module.to_empty() make them."
            )
        found[name] = Holding(layout, tensor.dtype, tensor.device.type)
    return found


def _gathered(make: Callable[[], Statement], group: Group) -> tuple[list[tuple[int, ...]], list[Statement]]:
    """Who makes each of the distinct statements, and those statements. An error in making one is raised on all."""
    exchange = _exchange_in(group)
    own, digests = attempts.attempt(
        lambda: pickle.dumps(make()), exchange, group.ranks, report=agreement.digest_of, same_error=True
    )
    parties, messages = zip(*agreement.distinct(own, exchange, group.index, digests))
    speakers = [tuple([group.ranks[position] for position in party]) for party in parties]
    return speakers, list(map(pickle.loads, messages))


def _exchange_in(group: Group) -> agreement.Exchange:
    return functools.partial(group.exchange, purpose="for a transfer")


def _locals(state: State | None) -> dict[str, Tensor]:
    return {name: reading.local_of(t) if isinstance(t, DTensor) else t for name, t in (state or {}).items()}


def _copy(have: Holding, want: Holding, source: Tensor | None, target: Tensor | None, rank: int) -> Copy:
    source, target = source if rank in have.layout.mesh else None, target if rank in want.layout.mesh else None
    own = next(local.device for local in (source, target) if local is not None)

    def end(holding: Holding, local: Tensor | None) -> tuple[Tensor, torch.device]:
        if local is not None:
            return local.detach(), local.device
        if holding.device_type == own.type:
            return torch.empty(0, dtype=holding.dtype, device=own), own
        # This rank may have no such device, and needs none: the data crosses between the hosts.
        return torch.empty(0, dtype=holding.dtype, device=HOST), torch.device(holding.device_type)

    (source, here), (target, there) = end(have, source), end(want, target)
    ends = (have.layout, want.layout, rank, here, there)
    return Copy(between(*ends) or Move(*ends), source, target)
