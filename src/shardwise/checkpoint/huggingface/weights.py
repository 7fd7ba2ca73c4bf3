"""Reading a Hugging Face model's safetensors files as if they were a checkpoint of the model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from shardwise.checkpoint.errors import CheckpointError, CheckpointNotFoundError
from shardwise.checkpoint.format.manifest import Manifest, Stored, StoredShard, check_inside, read_json, whole_box
from shardwise.checkpoint.format.tensor_file import FileRecord, TensorFile, checksum
from shardwise.checkpoint.format.values import Reference
from shardwise.checkpoint.state import objects

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_MOST_SAMPLED, _SAMPLE_BYTES = 1024, 1024  # tensors, and what is read at the start, middle and end of each


def weights_at(path: Path) -> Path | None:
    """The file that holds or lists the weights. One file wins over an index, as it does in Transformers."""
    if path.is_file():
        return path if path.name.lower().endswith((".safetensors", ".safetensors.index.json")) else None
    return next((path / name for name in (WEIGHTS, INDEX) if (path / name).exists()), None)


def transformers_model(module: Any) -> Any:
    """The Transformers model that `module` is or wraps, if any."""
    module = objects.unwrapped(module)
    return module if is_instance(module, "PreTrainedModel") else None


def is_instance(value: Any, *class_names: str) -> bool:
    """By name, so that no optional package has to be imported."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def download_if_hub_name(state: Any, path: Any) -> Any:
    """Only a Transformers model itself looks to the hub, so that a job's missing checkpoint never does."""
    is_name = isinstance(path, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path)
    if not is_name or transformers_model(state) is None or os.path.exists(path.partition("/")[0]):
        return path
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(path, allow_patterns=[WEIGHTS, INDEX]))
        if not (folder / WEIGHTS).exists() and (folder / INDEX).exists():
            snapshot_download(path, allow_patterns=sorted(set(_weight_map(folder / INDEX).values())))
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointNotFoundError(
            f"There is no folder {path!r}, and the hub gave no such model: {error}"
        ) from error
    if weights_at(folder) is None:
        raise CheckpointError(f"The hub's model {path!r} has no {WEIGHTS}, and Shardwise reads no pickles.")
    return folder


def files_of(source: Path) -> list[str]:
    return sorted(set(_weight_map(source).values())) if _is_index(source) else [source.name]


def fingerprint(source: Path) -> str:
    """Tells two models of one architecture apart. Not by their paths, since each host may have its own copy.

    It samples by tensor and not by file, since a fine-tuned model may differ in its head or its biases alone.
    """
    files = [TensorFile(source.parent, FileRecord(name)) for name in files_of(source)]
    keys = sorted({key for file in files for key in file.entries})
    chosen, samples = set(keys[:: len(keys) // _MOST_SAMPLED + 1]), []
    for file in files:
        with open(file.path, "rb", buffering=0) as opened:
            for key in chosen.intersection(file.entries):
                entry = file.entries[key]
                length = min(entry.size, _SAMPLE_BYTES)
                starts = sorted({entry.start + (entry.size - length) * half // 2 for half in range(3)})
                samples.append((key, b"".join([os.pread(opened.fileno(), length, start) for start in starts])))
    return checksum(b"".join([sample for _, sample in sorted(samples)]))


def _is_index(source: Path) -> bool:
    return source.suffix.lower() == ".json"


def read(source: Path) -> Manifest:
    """The tensors under the names that the files give them."""
    listed = _weight_map(source) if _is_index(source) else None
    records = [FileRecord(name) for name in files_of(source)]
    tensors = {}
    for record in records:
        file = TensorFile(source.parent, record)
        for key, entry in file.entries.items():
            if listed is None or listed.get(key, record.name) == record.name:
                if entry.dtype is None:
                    raise CheckpointError(f"{file.path} holds {key!r} in a dtype that Shardwise cannot read.")
                tensors[key] = Stored(entry.dtype, entry.shape, (StoredShard(record, whole_box(entry.shape), key),))
    for key in (listed or {}).keys() - tensors.keys():
        raise CheckpointError(f"{source} lists {key!r} in {(listed or {})[key]}, which does not hold it.")
    return Manifest(0, 1, records, tensors, {key: Reference(key) for key in tensors}, {}, [])


def read_for(state: Any, source: Path) -> Manifest:
    """The tensors under the names that `state` gives them. It may be a dict around one model."""
    saved, keys = read(source), []
    while isinstance(state, Mapping) and len(state) == 1 and next(iter(state)) not in saved.tensors:
        ((key, inner),) = state.items()
        if not isinstance(inner, Mapping | nn.Module):
            break
        keys.append(key)
        state = inner
    if (model := transformers_model(state)) is not None:
        from shardwise.checkpoint.huggingface import conversions

        saved.tensors = conversions.to_model(model, objects.state_dict_of(state), saved.tensors, source.parent)
        saved.state = {key: Reference(key) for key in saved.tensors}
    for key in reversed(keys):
        saved.state = {key: saved.state}
    return saved


def _weight_map(index: Path) -> dict[str, str]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict):
        raise CheckpointError(f"{index} is corrupt: it has no 'weight_map'.")
    return {key: check_inside(name, index) for key, name in listed.items()}
