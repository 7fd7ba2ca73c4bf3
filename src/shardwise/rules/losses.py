"""Losses. Each is computed element by element or row by row, and a reduced loss comes out replicated."""

from typing import Any

import torch
from torch import Tensor

from shardwise.rules.form import Call, Dims, Function, Operand, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools.arguments import by_name, with_arguments
from shardwise.rules.tools.shapes import broadcast, memory_order
from shardwise.rules.tools.stages import without_pending

NONE, MEAN, SUM = range(3)  # PyTorch's reductions

_ELEMENTWISE = """
    binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
"""


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return without_pending(losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum())


def _reducing(call: Call) -> Function:
    unreduced, reduction = with_arguments(call, reduction=NONE), call.reduction
    return lambda *args, **kwargs: reduced(unreduced(*args, **kwargs), reduction)


@rule(*_ELEMENTWISE.split())
def elementwise(call: Call) -> Rule | Function:
    if call.reduction != NONE:
        return _reducing(call)
    labels, result = broadcast([x.shape for x in call.operands])
    return Rule(dict(zip(call.operands, labels)), [result], order=memory_order(call.operands, len(result)))


@rule("cosine_embedding_loss", "triplet_margin_loss")
def of_distances(call: Call) -> Function | None:
    return None if call.reduction == NONE else _reducing(call)


@rule("multi_margin_loss", "multilabel_margin_loss")
def margin(call: Call) -> Rule | Function:
    if call.reduction != NONE:
        return _reducing(call)
    rows = ["rows"] if call.self.ndim == 2 and call.target.ndim else []
    return Rule({call.self: rows, call.target: rows}, [rows])


@rule("ctc_loss")
def alignment(call: Call) -> Rule | Function | None:
    """The batch passes through if each sample's targets are a row of their own."""
    if call.log_probs.ndim != 3 or call.targets.ndim != 2:
        return None
    if call.reduction == SUM:
        return _reducing(call)
    unreduced = with_arguments(call, reduction=NONE)

    def per_target(**arguments: Any) -> Tensor:
        losses, lengths = unreduced(**arguments), arguments["target_lengths"]
        lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
        return reduced(losses / lengths.to(losses.device).clamp_min(1), MEAN)

    def kernel(site: Site) -> Function | None:
        if isinstance(call.input_lengths, Operand) or not site.is_sharded("batch"):
            return None
        held = [sample for run in site.runs("batch") for sample in range(*run)]
        lengths = {name: [call.arguments[name][i] for i in held] for name in ("input_lengths", "target_lengths")}
        return with_arguments(call, **lengths)

    dims: dict[Operand, Dims] = {x: ["batch"] for x in call.operands}
    dims[call.log_probs] = [None, "batch"]
    return by_name(call, per_target) if call.reduction == MEAN else Rule(dims, [["batch"]], kernel=kernel)
