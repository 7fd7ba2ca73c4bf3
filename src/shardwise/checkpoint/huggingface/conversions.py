"""Published files name and pack some weights otherwise than the models do. Transformers' own tables say how."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from shardwise.checkpoint.format import reading
from shardwise.checkpoint.format.manifest import Stored, StoredShard, whole_box
from shardwise.layout import runs

# Older releases saved these buffers, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")

Sources = list[tuple[str, str, Stored]]  # the converter's pattern, the name in the file, the tensor


def to_model(model: Any, own: Mapping[str, Any], stored: dict[str, Stored], folder: Path) -> dict[str, Stored]:
    transforms = get_model_conversion_mapping(model)
    renamings = [rule for rule in transforms if isinstance(rule, rules.WeightRenaming)]
    converters = [rule for rule in transforms if isinstance(rule, rules.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    tensors: dict[str, Stored] = {}
    groups: dict[str, Sources] = {}
    for key in sorted(stored, key=rules.dot_natural_key):
        name, pattern = rules.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if pattern is not None and name in own:
            groups.setdefault(name, []).append((pattern, key, stored[key]))
        else:
            tensors[name] = stored[key]
    for name, sources in groups.items():
        tensors |= _converted(model, name, by_pattern[sources[0][0]], sources, folder)
    ignored = [*_OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return {key: item for key, item in tensors.items() if key in own or not any(re.search(p, key) for p in ignored)}


def _converted(model: Any, name: str, converter: Any, sources: Sources, folder: Path) -> dict[str, Stored]:
    def run(device: str) -> dict[str, Tensor]:
        fresh = copy.deepcopy(converter)
        for pattern, key, stored in sources:
            fresh.add_tensor(name, key, pattern, _whole(key, stored, folder, device))
        results = fresh.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def compute(key: str) -> Tensor:
        return run("cpu")[key]

    results = run("meta")
    shards = _stacked_shards(converter, sources)
    return {
        key: Stored(meta.dtype, tuple(meta.shape), shards, compute=None if shards else functools.partial(compute, key))
        for key, meta in results.items()
    }


def _whole(key: str, stored: Stored, folder: Path, device: str) -> Tensor:
    if device == "meta":
        return torch.empty(stored.shape, dtype=stored.dtype, device=device)
    return reading.read(folder, key, stored, whole_box(stored.shape))


def _stacked_shards(converter: Any, sources: Sources) -> tuple[StoredShard, ...]:
    """Experts that are stacked, and perhaps joined along a dim, are shards of the result: no rank reads them all."""
    first, *rest = converter.operations
    joins = [type(operation) for operation in rest] == [rules.Concatenate] and rest[0].dim > 0
    stacks = type(first) is rules.MergeModulelist and first.dim == 0
    uniform = len({stored.dtype for _, _, stored in sources}) == 1
    if not (stacks and uniform and (joins or (not rest and len(converter.source_patterns) == 1))):
        return ()
    dim, offset, shards = rest[0].dim if joins else 1, 0, []
    for pattern in converter.source_patterns:
        experts = [stored for own, _, stored in sources if own == pattern]
        for index, stored in enumerate(experts):
            box = [runs.span(index, index + 1), *whole_box(stored.shape)]
            box[dim] = runs.span(offset, offset + stored.shape[dim - 1])
            shards.append(stored.shards[0]._replace(box=tuple(box)))
        offset += experts[0].shape[dim - 1] if experts else 0
    return tuple(shards)
