"""Finding what a path holds: our checkpoint, Hugging Face weights, or something that gets an error of its own."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from shardwise.checkpoint.errors import CheckpointError, CheckpointNotFoundError
from shardwise.checkpoint.format import manifest
from shardwise.checkpoint.format.folder import is_ours, parse_path
from shardwise.checkpoint.huggingface import weights


def locate(path: Any) -> Path:
    """Our checkpoint's folder, or a safetensors file, or the index of several."""
    location = parse_path(path)
    if location.name == manifest.NAME and location.exists():
        return location.parent
    if (location / manifest.NAME).exists():
        return location
    if found := weights.weights_at(location):
        return found
    if not location.exists():
        raise CheckpointNotFoundError(f"There is no checkpoint at {location}.")
    names = sorted(os.listdir(location)) if location.is_dir() else [location.name]
    if ".metadata" in names:
        raise CheckpointError(f"torch.distributed.checkpoint wrote {location}. Its `load` fills Shardwise's tensors.")
    if pickles := [name for name in names if name.endswith((".bin", ".pt", ".pth"))]:
        raise CheckpointError(
            f"{location} holds no checkpoint, and Shardwise reads no pickles such as {pickles[0]}. Read that with "
            "torch.load(weights_only=True), and pass the result to load_state_dict."
        )
    if not location.is_dir():
        raise CheckpointError(f"{location} is a file, and no safetensors file. A checkpoint is a folder.")
    hint = " Its data files are from a save that did not finish, or a partial copy." * any(map(is_ours, names))
    raise CheckpointNotFoundError(f"There is no checkpoint in {location}: it has no {manifest.NAME}.{hint}")
