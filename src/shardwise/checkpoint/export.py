"""Writing a folder that `from_pretrained` opens. The first rank gathers and writes a tensor, or a layer, at a time."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.checkpoint import huggingface, manifest, objects, tensor_file
from shardwise.checkpoint.folder import Draft
from shardwise.checkpoint.gathering import on_first_rank
from shardwise.checkpoint.progress import Progress
from shardwise.checkpoint.saving import begin_draft
from shardwise.checkpoint.snapshot import check_plain_data
from shardwise.checkpoint.team import Team


def export(state: Any, path: Any, team: Team) -> None:
    job = team.attempt(_Export, state)
    if len(team.distinct([[key, list(tensor.shape)] for key, tensor in job.tensors.items()])) > 1:
        raise ShardwiseValueError("The ranks' models differ in their keys or shapes. An export needs the same on all.")
    draft = begin_draft(path, team)
    gathered = job.gather()
    failure = None
    if team.rank == 0:
        try:
            job.write(draft, gathered)
        except Exception as error:
            failure = error
            draft.clear_leftovers()
    for _ in gathered:  # the other ranks' whole part; and after a failure, they still expect the first
        pass
    team.attempt(_raise, failure)


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error


class _Export:
    def __init__(self, state: Any) -> None:
        while isinstance(state, Mapping) and len(state) == 1:
            (state,) = state.values()
        if not isinstance(state, nn.Module):
            raise ShardwiseTypeError(f"format='huggingface' saves one model, and got a {type(state).__name__}.")
        self._model = huggingface.transformers_model(state)
        self.tensors = _without_ties(objects.state_dict_of(state), self._model)
        metas = {key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in self.tensors.items()}
        self._groups = [[key] for key in metas]
        if self._model is not None:
            from shardwise.checkpoint.conversions import groups_for_export

            self._groups = groups_for_export(self._model, metas)
        self._groups.sort(key=lambda keys: -metas[keys[0]].itemsize)  # keeps the tensors aligned in the file
        parts = [self._to_files({key: metas[key] for key in keys}) for keys in self._groups]
        self._like = {key: meta for part in parts for key, meta in part.items()}

    def _to_files(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._model is None:
            return tensors
        from shardwise.checkpoint.conversions import to_files

        return to_files(self._model, tensors)

    def gather(self) -> Iterator[dict[str, Tensor]]:
        for keys in self._groups:
            yield {key: on_first_rank(self.tensors[key]) for key in keys}

    def write(self, draft: Draft, gathered: Iterator[dict[str, Tensor]]) -> None:
        if (draft.target / manifest.NAME).exists():
            raise ShardwiseValueError(f"{draft.target} holds a checkpoint, which would hide the export. Use another.")
        values = (value for group in gathered for value in self._to_files(group).values())
        total = sum(meta.nbytes for meta in self._like.values())
        with (
            Progress(f"Exporting {draft.target.name}", total) as progress,
            draft.replacing(huggingface.WEIGHTS) as path,
        ):
            tensor_file.write(path, self._like, values, progress.advance, checked=False)
        for name, text in self._configurations().items():
            draft.put(name, text.encode())
        draft.publish()

    def _configurations(self) -> dict[str, str]:
        if self._model is None:
            return {}
        config = copy.deepcopy(self._model.config)
        kinds = type(self._model).__mro__  # sharding may have put a class of its own in front
        config.architectures = [next(cls for cls in kinds if not _is_made_by_sharding(cls)).__name__]
        config.dtype = next((t.dtype for t in self.tensors.values() if t.is_floating_point()), None)
        texts = {"config.json": config.to_json_string()}
        if self._model.can_generate() and getattr(self._model, "generation_config", None) is not None:
            texts["generation_config.json"] = self._model.generation_config.to_json_string()
        return texts


def _is_made_by_sharding(cls: type) -> bool:
    return any(base.__module__.startswith("shardwise.") for base in cls.__mro__)


def _without_ties(state_dict: dict[str, Any], model: Any) -> dict[str, Tensor]:
    """Leaves out the copies that Transformers ties again when it loads."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    tensors = {}
    for key, tensor in state_dict.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ShardwiseValueError(f"Cannot export {key!r}: it is no tensor, or is on the meta device.")
        check_plain_data(tensor, key)
        if state_dict.get(ties.get(key, "")) is not tensor:
            tensors[key] = tensor
    return tensors
