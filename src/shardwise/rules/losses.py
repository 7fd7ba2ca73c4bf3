"""Losses. A reduced loss comes out replicated."""

from typing import Any

import torch

from shardwise.rules.form import Call, Function, Misfit, Rule
from shardwise.rules.normalization import shifted
from shardwise.rules.registry import rule
from shardwise.rules.tools import layout_of, settled

NONE, MEAN, SUM = range(3)  # PyTorch's reductions


@rule("cross_entropy_loss")
def cross_entropy(call: Call) -> Rule | Function:
    x, target = call.self, call.target
    classes = x.dim(min(1, x.ndim - 1))
    if target.shape == x.shape:
        return _cross_entropy_of_probabilities
    batch = [label for label in x.labels([classes]) if label is not None]
    if target.shape != x.shape[:classes] + x.shape[classes + 1 :] or target.dtype.is_floating_point:
        raise Misfit
    if call.reduction == NONE and not x.is_cut(classes):
        return Rule({x: x.labels([classes]), target: batch}, [batch])
    return _cross_entropy_of_labels


def _cross_entropy_of_labels(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    classes, layout = min(1, x.ndim - 1), layout_of(x)
    counted = target != ignore_index
    labels = target.long().masked_fill(~counted, 0)
    shares = counted if weight is None else weight[labels] * counted
    if layout is None or not layout.cuts[classes]:
        losses = torch.ops.aten.cross_entropy_loss(x, target, weight, NONE, ignore_index, label_smoothing)
    else:
        # The logits stay where they are: only a few numbers for each row travel.
        scores = shifted(x, classes)
        normalizer = scores.exp().sum(classes).log()
        losses = (normalizer - scores.gather(classes, labels.unsqueeze(classes)).squeeze(classes)) * shares
        if label_smoothing:
            surprise = _weighted(normalizer.unsqueeze(classes) - scores, weight, classes).mean(classes)
            losses = (1 - label_smoothing) * losses + label_smoothing * surprise
        losses = losses.masked_fill(~counted, 0)
    if reduction != NONE:
        total = settled(losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)))
        losses = total if reduction == SUM else total / shares.sum()
    return losses.to(_loss_dtype(x))


def _cross_entropy_of_probabilities(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    classes = min(1, x.ndim - 1)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / x.shape[classes]
    return reduced(
        -_weighted(x.to(_loss_dtype(x)).log_softmax(classes) * target, weight, classes).sum(classes), reduction
    )


def _weighted(values: torch.Tensor, weight: Any, classes: int) -> torch.Tensor:
    return values if weight is None else values * weight.view(-1, *[1] * (values.ndim - classes - 1))


def _loss_dtype(x: torch.Tensor) -> torch.dtype:
    """Autocast computes losses in float32."""
    autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.promote_types(x.dtype, torch.float32) if autocast else x.dtype


def reduced(losses: torch.Tensor, reduction: int) -> torch.Tensor:
    return settled(losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum())
