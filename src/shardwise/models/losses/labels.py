"""How many labels count in each row of a batch. A microbatch's mean loss weighs as much as its rows' labels.

Models differ: a causal one drops each row's first label, and some ignore 0 in place of -100. So the rule is read off
the model's own call of cross-entropy, by finding its targets in the batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.models import inputs
from shardwise.models.data.microbatches import named
from shardwise.tensor.dtensor import DTensor

IGNORED = -100
_NAMES = ("label", "labels", "target", "targets")


class Rule(NamedTuple):
    """
    Attributes:
        tensor: The position of the labels among the batch's tensors. None if every row counts alike.
        skipped: How many labels at the start of each row nothing predicts.
        class_weights: What a label of each class counts for, if not 1.
        is_sum: The loss is no mean, so each part counts in full.
    """

    tensor: int | None = None
    skipped: int = 0
    ignored: int = IGNORED
    class_weights: tuple[float, ...] | None = None
    is_sum: bool = False

    def counts(self, batch: Any, dim: int) -> list[float] | None:
        """For each row."""
        if self.tensor is None:
            return None
        labels = _by_rows(_tensors(batch)[self.tensor][1], dim)[:, self.skipped :]
        if labels.is_meta:
            return None
        counted = (labels != self.ignored).double()
        if self.class_weights is not None:
            counted *= counted.new_tensor(self.class_weights)[labels.where(labels != self.ignored, 0).long()]
        return counted.flatten(1).sum(1).tolist()

    def shares(self, batch: Any, dim: int, parts: Sequence[Sequence[int]]) -> list[float]:
        """Of the parts that have these rows."""
        if self.is_sum:
            return [1.0] * len(parts)
        counts = self.counts(batch, dim)
        return normalized([sum(counts[row] for row in rows) if counts else len(rows) for rows in parts])

    def ignores_some(self, batch: Any) -> bool:
        return self.tensor is not None and bool((_tensors(batch)[self.tensor][1] == self.ignored).any())

    def with_few_labels(self, part: Any, batch: Any, dim: int, counts: tuple[int, int]) -> Any:
        """`part`, in which only so many labels count, of its first row and of its last. They are some of `batch`'s."""
        assert self.tensor is not None
        old, values = _tensors(part)[self.tensor][1], _by_rows(_tensors(batch)[self.tensor][1], dim).unique()
        values = [value for value in values.tolist() if value != self.ignored] or [0]
        new = torch.full(old.shape, self.ignored, dtype=old.dtype, device="cpu")
        for row, count in zip((0, -1), counts):
            _by_rows(new, dim)[row, : count and count + self.skipped] = values[row]
        return inputs.with_tensors(lambda x: torch.zeros_like(x) + new.to(x.device) if x is old else x, part)


def normalized(weights: Sequence[float]) -> list[float]:
    """Where nothing counts, the loss is what the model makes of that: usually NaN."""
    total = math.fsum(weights)
    return [weight / total if total else 1 / len(weights) for weight in weights]


def _tensors(batch: Any) -> list[tuple[str, Tensor]]:
    return inputs.tensors_in(named(batch))


def _by_rows(x: Tensor, dim: int) -> Tensor:
    """On the host, with the rows first and two dims or more."""
    x = x.full_tensor() if isinstance(x, DTensor) else x
    x = x if x.is_meta else x.cpu()
    return x.unsqueeze(1) if x.ndim == 1 else x.movedim(dim, 0)


def has_labels(batch: Any) -> bool:
    """False if it has a tensor named `labels`, all of which is ignored."""
    found = [x for name, x in _tensors(batch) if name == "labels" and not x.is_meta]
    return not found or bool((found[0] != IGNORED).any())


def rules_for(
    batch: Any, dim: int, targets: list[int], ignored: int, weights: tuple[float, ...] | None
) -> Iterator[Rule]:
    """The ways in which these targets of a cross-entropy are in the batch, the likeliest first."""
    whole = [(i, name, x) for i, (name, x) in enumerate(_tensors(batch)) if x.ndim and not x.is_floating_point()]
    whole.sort(key=lambda entry: not inputs.has_word(entry[1], _NAMES))
    candidates = [(index, _by_rows(x, dim)) for index, _, x in whole]
    for skipped in (0, 1):  # where both fit, the first labels are ignored here, and only their place can tell
        for index, labels in candidates:
            kept = labels[:, skipped:]
            padded = torch.cat([kept, torch.full_like(labels[:, :skipped], ignored, dtype=torch.long)], 1)
            if any(targets == x.movedim(0, to).flatten().tolist() for x in (kept, padded) for to in {0, dim}):
                yield Rule(index, skipped, ignored, weights)
    counted = sorted(target for target in targets if target != ignored)
    for index, labels in candidates:  # the model has picked out those that count, or reordered or repeated them
        for skipped in (0, 1):
            for mark in dict.fromkeys((ignored, IGNORED)):
                found = labels[:, skipped:][labels[:, skipped:] != mark].tolist()
                if counted == sorted(found * max(1, len(counted) // max(1, len(found)))):
                    yield Rule(index, skipped, mark, weights)


def is_named(batch: Any, rule: Rule) -> bool:
    """Whether the name of its tensor says that it holds labels."""
    return rule.tensor is not None and inputs.has_word(_tensors(batch)[rule.tensor][0], _NAMES)


def rule_by_name(batch: Any, model: nn.Module) -> Rule:
    """For a loss that shows nothing, as a fused one does."""
    found = {
        name: i for i, (name, x) in reversed([*enumerate(_tensors(batch))]) if x.ndim and not x.is_floating_point()
    }
    if "shift_labels" in found:  # Transformers prefers these
        return Rule(found["shift_labels"])
    index = found.get("labels")
    return Rule(index, int(index is not None and _is_causal(model)))


def _is_causal(model: nn.Module) -> bool:
    """Whether it is one of Transformers' that predict the next token."""
    for module in model.modules():
        if hasattr(type(module), "generate") and hasattr(type(module), "loss_function"):
            return not getattr(module.config, "is_encoder_decoder", False)
    return False
