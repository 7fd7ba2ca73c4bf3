"""From what each rank says that it holds, to the layouts between which a transfer moves each named tensor.

All ranks work from the same statements. So they agree on the result, and on any error.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardwise.base.errors import ShardwiseKeyError, ShardwiseRuntimeError, ShardwiseValueError
from shardwise.base.text import listed, name_ranks
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Mesh

ALONE = Mesh((), (-1,))  # the mesh of a plain tensor, whichever rank holds it


class Holding(NamedTuple):
    layout: Layout
    dtype: Any
    device_type: str
    digest: int = 0  # of a plain source's values. Ranks whose values differ are no replicas, and the first one's count.


Statement = tuple[tuple[int, ...], dict[str, Holding]]  # some ranks, and what each of them holds


def pairs(sources: Iterable[Statement], targets: Iterable[Statement]) -> Iterator[tuple[str, Holding, Holding]]:
    """Each name with its source and its target; several times if it has targets that are laid out differently."""
    have, want = _by_name(sources, "source"), _by_name(targets, "target")
    if have.keys() != want.keys():
        raise ShardwiseKeyError(
            f"The source and the target of a transfer need the same names. Only in the source: "
            f"{_some(have.keys() - want.keys())}. Only in the target: {_some(want.keys() - have.keys())}. "
            "Rename those entries, or leave them out."
        )
    for name, candidates in have.items():
        for source, target in itertools.product(candidates, want[name]):
            if source.layout.shape != target.layout.shape:
                raise ShardwiseValueError(
                    f"{name!r} has shape {source.layout.shape} in the source and {target.layout.shape} in the target."
                )
            if target.layout.partial:
                raise ShardwiseRuntimeError(f"The target {name!r} is Partial. Use Replicate() or Shard(dim).")
        yield from ((name, candidates[0], target) for target in want[name])


def _by_name(statements: Iterable[Statement], side: str) -> dict[str, list[Holding]]:
    stated: dict[str, dict[Holding, list[int]]] = {}
    for ranks, holdings in statements:
        for name, holding in holdings.items():
            stated.setdefault(name, {}).setdefault(holding, []).extend(ranks)
    return {name: _merged(holders, f"{side} {name!r}") for name, holders in stated.items()}


def _merged(holders: dict[Holding, list[int]], what: str) -> list[Holding]:
    """Holdings that differ only in their ranks, as plain tensors and slices of one mesh do, become replicas."""
    replicas: dict[Holding, list[int]] = {}
    for holding, ranks in holders.items():
        mesh = holding.layout.mesh
        if mesh != ALONE and (silent := {*mesh.ranks} - {*ranks}):
            raise ShardwiseRuntimeError(
                f"The {what} lies on a mesh of {name_ranks(mesh.ranks)}, but {name_ranks(sorted(silent))} did not pass "
                "it, or passed it with another shape, layout or dtype. Every rank of its mesh must pass the same one."
            )
        form = holding._replace(layout=holding.layout._replace(mesh=_mesh(mesh.shape, None)))
        replicas.setdefault(form, []).extend(sorted(ranks) if mesh == ALONE else mesh.ranks)
    return [form._replace(layout=_stacked(form.layout, tuple(ranks))) for form, ranks in replicas.items()]


def _stacked(layout: Layout, ranks: tuple[int, ...]) -> Layout:
    """`layout` on as many copies of its mesh as `ranks` fill."""
    shape, copies = layout.mesh.shape, len(ranks) // len(layout.mesh.ranks)
    if copies == 1 and shape:
        return layout._replace(mesh=_mesh(shape, ranks))
    return layout.lifted(_mesh((copies, *shape), ranks), [(axis + 1,) for axis in range(len(shape))])


_mesh = functools.lru_cache(256)(Mesh)


def _some(items: Iterable[Any]) -> str:
    return listed(sorted(items, key=lambda item: (type(item).__name__, item)))
