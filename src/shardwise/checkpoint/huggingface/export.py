"""Writing a folder that `from_pretrained` opens: by the model's own `save_pretrained`, and then moved into place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.checkpoint.coordinator import Coordinator
from shardwise.checkpoint.format import manifest
from shardwise.checkpoint.format.folder import Draft
from shardwise.checkpoint.huggingface import deferred, one_writer, prompts, weights
from shardwise.checkpoint.state import objects
from shardwise.checkpoint.state.snapshot import check_plain_data

_ONE_FILE = 1 << 62  # bytes
_MODEL_CARD = "README.md"


def write(model: nn.Module, draft: Draft, coordinator: Coordinator) -> None:
    """Every rank calls it, with what `checked_model` gave."""
    with contextlib.closing(draft), prompts.computed(model):
        one_writer.run(functools.partial(_write_whole, model, draft), model, coordinator=coordinator)


def checked_model(state: Any) -> nn.Module:
    while isinstance(state, Mapping) and len(state) == 1:
        (state,) = state.values()
    if not isinstance(state, nn.Module):
        raise ShardwiseTypeError(f"format='huggingface' saves one model, and got a {type(state).__name__}.")
    for key, tensor in objects.state_dict_of(state).items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ShardwiseValueError(f"Cannot export {key!r}: it is no tensor, or is on the meta device.")
        check_plain_data(tensor, key)
    return objects.unwrapped(state)


def _write_whole(model: Any, draft: Draft, _: None) -> None:
    with contextlib.closing(draft):  # before the other ranks hear the outcome
        if (draft.target / manifest.NAME).exists():
            raise ShardwiseValueError(f"{draft.target} holds a checkpoint, which would hide the export. Use another.")
        with draft.staging() as folder:
            if weights.transformers_model(model) is not None:
                _save_transformers_model(model, folder)
            elif weights.is_instance(model, "PeftModel", "ModelMixin"):
                model.save_pretrained(folder, max_shard_size=_ONE_FILE)
            else:
                deferred.write_safetensors(objects.state_dict_of(model), folder / weights.WEIGHTS)
            if (draft.target / _MODEL_CARD).exists():
                (folder / _MODEL_CARD).unlink(missing_ok=True)
        draft.publish()


def _save_transformers_model(model: Any, folder: Path) -> None:
    """Transformers refuses to save settings for generation that it would ignore. They must not cost the weights."""
    settings = getattr(model, "generation_config", None) if model.can_generate() else None
    if settings is None:
        return model.save_pretrained(folder, max_shard_size=_ONE_FILE)
    model.generation_config = type(settings)()
    try:
        model.save_pretrained(folder, max_shard_size=_ONE_FILE)
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")
