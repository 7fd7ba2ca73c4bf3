"""The part of a block mask that belongs to a shard of the queries."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.layout.runs import Runs
from shardwise.rules.tools.constants import constant

Indices = Sequence[int]

# The operator's block mask is a tuple: two lengths, tables, more in newer releases, two block sizes and the function.
_BY_QUERY, _BY_KEY, MORE = slice(2, 6), slice(6, 10), slice(10, -3)


def spelled(held: Runs) -> Indices:
    return [index for run in held for index in range(*run)]


def has_gaps(indices: Indices) -> bool:
    return any(b != a + 1 for a, b in itertools.pairwise(indices))


def taken(x: Tensor, dim: int, indices: Indices) -> Tensor:
    if has_gaps(indices):
        return x.index_select(dim, constant(indices, torch.int32, x))
    return x if len(indices) == x.shape[dim] else x.narrow(dim, indices[0], len(indices))


class Tiles(NamedTuple):
    """A rank's query rows, laid out so that each block of them lies within one block of the mask.

    With blocks of 4, the rows 2, 3, 4, 5 become 2, 3, 3, 3, 4, 5. The repeats fill a block, and their results are
    dropped. Shards that begin and end at blocks need none.
    """

    rows: Indices  # the global index of each
    sources: Indices  # the local query that it is
    kept: Indices  # where each local query stands among them
    blocks: Indices  # the mask's block for each local block


@functools.lru_cache(256)
def tiles_of(held: Runs, size: int) -> Tiles:
    given = spelled(held)
    sources: list[int] = []
    kept: list[int] = []
    blocks = []
    for block, members in itertools.groupby(range(len(given)), lambda local: given[local] // size):
        sources += sources[-1:] * (-len(sources) % size)
        own = list(members)
        kept += range(len(sources), len(sources) + len(own))
        sources += own
        blocks.append(block)
    return Tiles([given[local] for local in sources], sources, kept, blocks)


def local_blocks(mask: tuple[Any, ...], batch: Any, heads: Any, tiles: Tiles | None) -> tuple[Any, ...]:
    """The lengths and tables of the block mask, for this rank's queries."""
    spare = 4 - mask[3].ndim  # leading dims that the tables leave out

    def local(table: Any, places: Sequence[Any]) -> Any:
        for dim, place in enumerate(places, -spare):
            if isinstance(table, Tensor) and place and dim >= 0 and table.shape[dim] > 1:
                table = taken(table, dim, [index % table.shape[dim] for index in place]).contiguous()
        return table

    by_query = [local(table, (batch, heads, tiles and tiles.blocks)) for table in mask[_BY_QUERY]]
    by_key, more = ([local(table, (batch, heads)) for table in mask[part]] for part in (_BY_KEY, MORE))
    if tiles and mask[3].shape[-2] > 1 and by_key[0] is not None:  # backward's tables name query blocks
        from torch.nn.attention.flex_attention import BlockMask  # which a newer torch makes import SymPy

        rebuilt: Any = BlockMask.from_kv_blocks(*by_query).as_tuple()
        by_key = rebuilt[_BY_KEY]
    has_length = tiles and mask[0] > 1  # without a mask, both lengths are 1
    return len(tiles.rows) if tiles and has_length else mask[0], mask[1], *by_query, *by_key, *more
