"""PEFT's prompt learning saves what its encoder computes, and not the encoder's weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardwise.tensor.dtensor import DTensor


@contextlib.contextmanager
def computed(model: Any, adapters: Sequence[str] | None = None) -> Iterator[None]:
    """Running the encoder takes all ranks. So they run it now, and the one that saves is handed the result."""
    if not hasattr(type(model), "get_prompt_embedding_to_save"):
        yield
        return
    prompts = {}
    for name, config in model.peft_config.items():
        if config.is_prompt_learning and not config.inference_mode and (adapters is None or name in adapters):
            with torch.no_grad():
                prompt = model.get_prompt_embedding_to_save(name)
            prompts[name] = prompt.full_tensor() if isinstance(prompt, DTensor) else prompt
    model.get_prompt_embedding_to_save = prompts.__getitem__
    try:
        yield
    finally:
        del model.get_prompt_embedding_to_save
