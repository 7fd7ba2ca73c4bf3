"""`forward_backward` without a pipeline: how the batch is divided, and what each part's loss counts for."""

import copy
import functools
import inspect
import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise import ShardwiseError, forward_backward
from tests.models import zoo
from tests.models.compare import twins
from tests.models.pp import programs
from tests.models.pp.programs import gradients
from tests.oracle import same, whole
from tests.ranks import on_ranks


def check(model, reference, batch, microbatches, given=None, **options):
    expected = options["loss_fn"](reference, batch) if "loss_fn" in options else reference(**batch)["loss"]
    expected.backward()
    loss = forward_backward(model, batch if given is None else given, microbatches, **options)
    assert type(loss) is torch.Tensor
    found = {name: None if x is None else whole(x).cpu() for name, x in gradients(model).items()}
    same((loss.cpu(), found), (expected.detach(), gradients(reference)))


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "vit", "nn.Transformer"])
def test_parts_weigh_as_much_as_the_labels_that_the_model_counts(name):
    reference = zoo.build(name).eval()
    model = copy.deepcopy(reference)
    for rows, microbatches in ((5, 3), (2, 8), (1, 2)):
        check(model, reference, zoo.batch(name, rows), microbatches)


def test_a_causal_model_that_does_not_shift_its_labels():
    import transformers

    reference = transformers.BartForCausalLM(transformers.BartConfig(**zoo.TWO_STACKS)).eval()
    check(copy.deepcopy(reference), reference, zoo.batch("llama"), 3)


@pytest.mark.parametrize("options", [{"ignore_index": 0}, {"weight": torch.arange(11.0)}], ids=["ignored", "weighted"])
def test_the_rule_is_read_off_the_loss(options):
    def loss_fn(model, part):
        return F.cross_entropy(model(part[:, :-1]).transpose(1, 2), part[:, 1:], **options)

    reference, ids = torch.nn.Embedding(11, 11), torch.randint(1, 11, (4, 5))
    ids[1, 2:] = 0
    check(copy.deepcopy(reference), reference, ids, 4, loss_fn=loss_fn)


def test_labels_that_several_heads_predict():
    def loss_fn(model, part):
        return F.cross_entropy(model(part["ids"]).view(-1, 11), part["labels"].repeat_interleave(2))

    reference = nn.Embedding(11, 22)
    check(copy.deepcopy(reference), reference, programs.batch(), 3, loss_fn=loss_fn)


def test_parts_without_labels_add_nothing():
    reference, batch = programs.Plain(), programs.batch()
    batch["labels"][:2] = -100
    check(copy.deepcopy(reference), reference, batch, 5)


def test_a_count_for_the_whole_batch_and_an_input_with_a_graph():
    reference, batch = zoo.build("llama"), zoo.batch("llama")
    check(copy.deepcopy(reference), reference, batch | {"num_items_in_batch": 40}, 3)
    ignoring = {"loss_fn": lambda model, part: model(part["input_ids"], labels=part["labels"]).loss}
    check(copy.deepcopy(reference), copy.deepcopy(reference), batch | {"num_items_in_batch": 40}, 3, **ignoring)
    found = []
    for run in (lambda batch: forward_backward(reference, batch, 3), lambda batch: reference(**batch).loss.backward()):
        leaf = torch.linspace(-1, 1, 3 * 7 * 24).view(3, 7, 24).requires_grad_()
        run({"inputs_embeds": leaf.sin(), "labels": batch["labels"]})
        found.append(leaf.grad)
    same(*found)


def test_targets_that_are_not_in_the_batch_need_a_weight_fn():
    def loss_fn(model, part):
        return model(part["ids"], (part["ids"] - 5).masked_fill(part["ids"] < 6, -100))["loss"]

    reference, batch = programs.Plain(), programs.batch(length=12)
    model = copy.deepcopy(reference)
    with pytest.raises(ShardwiseError, match="weight_fn"):
        forward_backward(model, batch, 2, loss_fn)
    check(model, reference, batch, 2, loss_fn=loss_fn, weight_fn=lambda part: (part["ids"] >= 6).sum())


def of_entropy(reduce, **options):
    """All of these share their code, by which a rule is remembered."""

    def loss_fn(model, part):
        return reduce(F.cross_entropy(model(part["ids"]).transpose(1, 2), part["labels"], **options), part)

    return loss_fn


def as_it_is(loss, part):
    return loss


def check_losses(parallelize=lambda model: model):
    """One model takes them in turn, so that each finds the rule of the one before."""
    reference = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11))
    model, batch = parallelize(copy.deepcopy(reference)), programs.batch(rows=6)
    batch["labels"] = batch["labels"].clamp(min=0)
    for loss_fn in (
        of_entropy(as_it_is),
        of_entropy(as_it_is, ignore_index=0),
        of_entropy(as_it_is, weight=torch.arange(11.0)),
        of_entropy(as_it_is, reduction="sum"),
        of_entropy(as_it_is, reduction="sum"),
        of_entropy(lambda loss, part: loss / (part["labels"] != 0).sum(), reduction="sum", ignore_index=0),
        of_entropy(lambda loss, part: loss.mean(), reduction="none", ignore_index=0),
        lambda model, part: F.mse_loss(model(part["ids"])[..., 0], part["ids"].float(), reduction="sum"),
        lambda model, part: F.ctc_loss(
            model(part["ids"]).log_softmax(2).transpose(0, 1),
            part["ids"][:, :1].clamp(min=1),
            [4] * len(part["ids"]),
            [1] * len(part["ids"]),
            reduction="sum",
        ),
    ):
        check(model, reference, batch, 3, loss_fn=loss_fn)

    def masked(model, part):
        targets = part["ids"].masked_fill(part["padding"], -100)
        return F.cross_entropy(model(part["ids"]).transpose(1, 2), targets)

    batch = {"ids": batch["ids"], "padding": torch.arange(4) >= torch.tensor([4, 4, 1, 2, 4, 3])[:, None]}
    with pytest.warns(UserWarning, match="twice"):  # the first part has no padding, and so hides it
        check(model, reference, batch, 3, loss_fn=masked)


def test_sums_and_losses_that_the_remembered_rule_does_not_fit():
    check_losses()


def test_a_loss_whose_shares_cannot_be_told_raises():
    def twice(model, part):
        logits = model(part["ids"]).transpose(1, 2)
        return F.cross_entropy(logits, part["labels"]) + F.cross_entropy(logits, part["ids"])

    def picked(model, part):
        return F.l1_loss(model(part["ids"])[part["labels"] >= 0], torch.ones(1, 11).expand(int(count(part)), 11))

    def count(part):
        return (part["labels"] >= 0).sum()

    model, batch = nn.Sequential(nn.Embedding(11, 11), nn.Dropout()), programs.batch(rows=6)
    for loss_fn, microbatches, cause in (
        (twice, 3, "two cross-entropies"),
        (picked, 3, "then showed"),  # dropout forbids to mend it
        (
            of_entropy(lambda loss, part: (loss * part["ids"]).sum() / part["ids"].sum(), reduction="none"),
            3,
            "asks for",
        ),
        (of_entropy(lambda loss, part: loss / 7, reduction="sum"), 3, "own way"),
        (of_entropy(as_it_is, reduction="sum"), 6, "single row"),
    ):
        with pytest.raises(ShardwiseError, match=cause):
            forward_backward(model, batch, microbatches, loss_fn)


def errors(model, part):
    return (model(part["x"]) - part["y"]).square()


def by_normalized_mask(model, part):
    mask = part["valid"].float()
    mask /= mask.mean()
    return (errors(model, part) * torch.where(mask.isnan(), 0, mask)).mean(1).mean()


BY_HAND = {
    "normalized mask": by_normalized_mask,
    "without NaN": lambda model, part: errors(model, part).masked_fill(~part["valid"], torch.nan).nanmean(),
    "picked": lambda model, part: errors(model, part)[part["valid"]].mean(),
    "masked": lambda model, part: (errors(model, part) * part["valid"]).sum() / part["valid"].sum() * 0.5,
    "ratio": lambda model, part: (errors(model, part) * part["valid"]).mean() / part["valid"].float().mean(),
    "reciprocal": lambda model, part: 1 / part["valid"].sum() * errors(model, part)[part["valid"]].sum(),
    "stacked": lambda model, part: torch.stack(
        [(errors(model, part) + i)[part["valid"]].mean() for i in (0, 1)]
    ).mean(),
    "functions": lambda model, part: sum(
        loss(model(part["x"])[part["valid"]], part["y"][part["valid"]]) for loss in (F.l1_loss, F.mse_loss)
    ),
}


class Regression(nn.Module):
    """Its own forward takes the mean."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    def forward(self, x, y=None, valid=None):
        return self.blocks(x) if y is None else {"loss": (self.blocks(x) - y).square()[valid].mean()}


def check_means_by_hand(parallelize=lambda model: model):
    reference = Regression()
    model, (x, y) = parallelize(copy.deepcopy(reference)), torch.randn(2, 5, 3)
    even, uneven = ({"x": x, "y": y, "valid": torch.arange(15).view(5, 3) % n > 0} for n in (3, 7))
    for loss_fn in (*BY_HAND.values(), lambda model, part: model(**part)["loss"]):
        check(model, reference, even, 2, loss_fn=loss_fn)
        check(model, reference, uneven, 2, loss_fn=loss_fn, weight_fn=lambda part: part["valid"].sum())
        with pytest.raises(ShardwiseError, match=r"asks for the shares \[0.5833, 0.4167\].*weight_fn"):
            forward_backward(model, uneven, 2, loss_fn)
        model.zero_grad()
        reference.zero_grad()


def test_a_mean_by_hand_is_right_or_asks_for_a_weight_fn():
    check_means_by_hand()


@pytest.mark.parametrize("name", ["dp", "tp"])
@on_ranks(2)
def test_so_it_is_on_a_mesh(name):
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(name,))
    check_means_by_hand(lambda model: shardwise.parallelize(model, mesh))
    check_composed(lambda model: shardwise.parallelize(model, mesh))
    check_constants(lambda model: shardwise.parallelize(model, mesh))
    check_orderings(lambda model: shardwise.parallelize(model, mesh), counts=(3,))
    check_fused(lambda model: shardwise.parallelize(model, mesh))
    check_scales(lambda model: shardwise.parallelize(model, mesh))


def test_a_loss_that_is_no_mean_raises_and_a_penalty_on_the_weights_passes():
    reference, batch = nn.Linear(3, 3), {"x": torch.randn(5, 3), "y": torch.randn(5, 3)}
    for reduce in (torch.sum, torch.norm, torch.max, lambda x: x.mean().sqrt(), lambda x: x.mean() + x.mean().log()):
        with pytest.raises(ShardwiseError, match="shows no mean"):
            forward_backward(copy.deepcopy(reference), batch, 2, lambda *both, reduce=reduce: reduce(errors(*both)))

    def penalized(model, part):
        return errors(model, part).sum(1).mean() + model.weight.square().mean().sqrt() + model.bias.abs().sum() / 2

    check(copy.deepcopy(reference), reference, batch, 2, loss_fn=penalized)


@on_ranks(2)
def test_a_penalty_on_sharded_weights_beside_each_ranks_own_batch(mesh):
    def loss_fn(model, part):
        return errors(model, part).mean() + model.weight.square().mean()

    reference, (x, y) = nn.Linear(3, 3), torch.randn(2, 2, 5, 3)
    model = shardwise.fully_shard(copy.deepcopy(reference), mesh=mesh)
    forward_backward(model, {"x": x[mesh.rank], "y": y[mesh.rank]}, 2, loss_fn)
    loss_fn(reference, {"x": x, "y": y}).backward()
    same(gradients(model), gradients(reference))


def entropy(logits, part, **options):
    return F.cross_entropy(logits.flatten(0, 1), part["labels"].flatten(), **options)


def z(logits):
    return logits.logsumexp(-1).square()


def counted(part):
    return part["labels"] >= 0


def in_place(logits, part, weight):
    loss = z(logits).mean()
    loss *= 0.1
    loss += entropy(logits, part)
    return loss.div_(4)


def from_zero(logits, part, weight):
    total, penalty = torch.zeros(()), weight[0] @ weight[1]
    total += z(logits).mean()
    penalty += entropy(logits, part)
    return total + penalty


def smoothed(logits, part, weight):
    scores, count = -logits.log_softmax(2), counted(part).sum()
    picked = scores.gather(2, part["labels"].clamp(min=0)[..., None])[..., 0]
    return 0.9 * (picked * counted(part)).sum() / count + (scores.sum(2) * counted(part)).sum() / (count * 110)


# Of the logits, the microbatch and a parameter.
COMPOSED = {
    "z-loss": lambda x, part, w: entropy(x, part) + 0.1 * z(x).sum() / z(x).numel(),
    "signs": lambda x, part, w: torch.sub(entropy(x, part), 1 - (-z(x).mean()), alpha=0.1),
    "stacked": lambda x, part, w: torch.stack([entropy(x, part), z(x).sum(1).mean()]).mean(),
    "in place": in_place,
    "from zero": from_zero,
    "z-loss of labels": lambda x, part, w: entropy(x, part) + z(x[counted(part)]).mean(),
    "distilled": lambda x, part, w: entropy(x, part) + F.kl_div(x, x.detach().sigmoid(), reduction="batchmean"),
    "smoothed": smoothed,
    "scaled": lambda x, part, w: entropy(x, part, reduction="sum") / counted(part).sum().item() * torch.tensor(8.0),
    "focal": lambda x, part, w: entropy(x, part, reduction="none").pow(3).mean(),
    "means of rows": lambda x, part, w: ((z(x) * part["ids"]).sum(1) / (part["ids"].sum(1) + 1)).mean(),
    "one output": lambda x, part, w: (x[:, 0, :1] - x[:, 1, :1]).square().mean(),
    "learned scale": lambda x, part, w: 0.5 * w[0, 0].exp() * z(x).mean() - w[0, 0],
    "norms": lambda x, part, w: entropy(x, part) + (x.norm() ** 2 + torch.dist(x, 2 * x, 1)) / len(x),
    "one token of each row": lambda x, part, w: (
        entropy(x, part) + z(x[torch.arange(len(x)), part["ids"][:, 0] % 2]).mean()
    ),
    "weights of columns": lambda x, part, w: entropy(x, part) + (x * (c := torch.arange(11.0)) / c.sum()).mean(),
    "without NaN": lambda x, part, w: z(x).masked_fill(~counted(part), torch.nan).nanmean() + z(x).mean(),
    "idle limits": lambda x, part, w: torch.nan_to_num(entropy(x, part)).clamp(max=99) + z(x).mean().clamp(0, 99),
    "penalties": lambda x, part, w: entropy(x, part) + w.abs().mean() + w.abs().sum() / 2 + (w.norm() + 1).sqrt(),
}
NO_MEANS = {
    "a fraction of a sum": lambda x, part, w: z(x).sum() / 7,
    "a scaled sum": lambda x, part, w: z(x).sum() * torch.tensor(8.0),
    "the whole batch's size": lambda x, part, w: z(x).sum() / 24,
    "a sum of means": lambda x, part, w: z(x).mean(1).sum(),
    "a mean of sums": lambda x, part, w: torch.stack([z(x).sum(), x.sum()]).mean(),
    "a sum and a penalty": lambda x, part, w: z(x).sum() + w.square().mean(),
    "a norm and a penalty": lambda x, part, w: z(x).norm() + w.square().mean(),
    "a mean and a sum": lambda x, part, w: z(x).mean() + 0.1 * x.abs().sum(),
    "a mean and a norm": lambda x, part, w: z(x).mean() + 0.1 * x.norm(),
    "a mean and an L1 norm": lambda x, part, w: z(x).mean() + 0.1 * torch.linalg.vector_norm(x, ord=1),
    "a mean and a product": lambda x, part, w: z(x).mean() + 0.1 * torch.einsum("bij,bij->", x, x),
    "a mean and a maximum": lambda x, part, w: z(x).mean() + 0.1 * x.sum(1).max(),
    "means of columns": lambda x, part, w: ((z(x) * part["ids"]).sum(0) / (part["ids"].sum(0) + 1)).mean(),
}


def of_logits(loss, model, part):
    return loss(model(part["ids"]), part, model[1].weight)


def check_composed(parallelize=lambda model: model):
    """The microbatches have one row or two, and one has no labels."""
    reference, batch = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), programs.batch(rows=6)
    batch["labels"] = batch["labels"].clamp(min=0)
    batch["labels"][2, 1:] = batch["labels"][4] = -100
    for loss in COMPOSED.values():
        model, loss_fn = parallelize(copy.deepcopy(reference)), functools.partial(of_logits, loss)
        reference.zero_grad()
        for _ in range(2):  # the second call remembers the rule
            check(model, reference, batch, 4, loss_fn=loss_fn)


def test_each_addend_of_a_loss_has_its_own_weights():
    check_composed()


def test_a_loss_that_is_gathered_in_a_tensor_of_one_element():
    reference, batch = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), programs.batch(rows=6)
    model, loss_fn = copy.deepcopy(reference), functools.partial(of_logits, lambda x, part, w: entropy(x, part))
    loss = forward_backward(model, batch, 3, lambda *both: torch.zeros(1).add_(loss_fn(*both)))
    (expected := loss_fn(reference, batch)).backward()
    same((loss, gradients(model)), (expected.detach(), gradients(reference)))


@pytest.mark.parametrize("name", NO_MEANS)
@pytest.mark.parametrize("microbatches", [2, 6])
def test_a_sum_that_looks_like_a_mean_raises(name, microbatches):
    model, batch = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), {"ids": torch.randint(11, (6, 4))}
    with pytest.raises(ShardwiseError, match="shows no mean"):
        forward_backward(model, batch, microbatches, functools.partial(of_logits, NO_MEANS[name]))


def check_constants(parallelize=lambda model: model):
    """Microbatches of one size do not show whether a divisor follows their rows."""
    reference, batch = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), {"ids": torch.randint(11, (6, 4))}
    model = parallelize(copy.deepcopy(reference))
    for microbatches, loss in itertools.product(
        (3, 6),
        (
            lambda x, part, w: z(x).sum() / len(x) + w.abs().sum() / 2,
            lambda x, part, w: z(x).sum(0).mean() / x.shape[0],
        ),
    ):
        check(model, reference, batch, microbatches, loss_fn=functools.partial(of_logits, loss))
    for loss in (
        lambda x, part, w: z(x).sum() / 2,
        lambda x, part, w: z(x).sum() / 8,
        lambda x, part, w: z(x).mean() + x.sum() / 4,
        lambda x, part, w: z(x).sum(0).mean(),
        lambda x, part, w: F.cross_entropy(x.flatten(0, 1), part["ids"].flatten(), reduction="sum") / 8,
    ):
        with pytest.raises(ShardwiseError, match=r"does not follow the rows, at .*test_forward_backward"):
            forward_backward(model, batch, 3, functools.partial(of_logits, loss))


def test_a_constant_that_is_a_multiple_of_the_rows_raises():
    check_constants()


def check_scales(parallelize=lambda model: model):
    """Microbatches of one size do not show whether a mean's factor follows their rows."""

    def loss_fn(mean, scale, model, part):
        return scale(mean(model(part["ids"]), part), part["labels"])

    reference, ids = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), torch.randint(11, (6, 4))
    batch, means = {"ids": ids, "labels": ids.flip(0)}, (entropy, lambda x, part: z(x).mean())
    scales = (lambda x, y: x * len(y), lambda x, y: x / len(y), lambda x, y: (y >= 0).sum() * x)
    for mean, microbatches in itertools.product(means, (3, 6)):
        model = parallelize(copy.deepcopy(reference))
        constant = functools.partial(loss_fn, mean, lambda x, y: 4 * x / 2)
        check(model, copy.deepcopy(reference), batch, microbatches, loss_fn=constant)
        for scale in scales:
            with pytest.raises(ShardwiseError, match=r"scales one by .*test_forward_backward.*weight_fn"):
                forward_backward(
                    parallelize(copy.deepcopy(reference)), batch, microbatches, functools.partial(loss_fn, mean, scale)
                )


def test_a_mean_that_is_scaled_by_the_rows_raises():
    check_scales()


def test_the_trial_of_a_divisor_is_made_once_and_leaves_no_trace():
    def loss_fn(model, part):
        return model(part).square().sum() / len(part)

    model, x, sizes = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()), torch.randn(4, 3), []
    reference, found = copy.deepcopy(model), []
    model[0].register_forward_hook(lambda _, args, y: sizes.append(len(y)))
    for each, weight_fn in ((model, None), (reference, len)):
        torch.manual_seed(0)
        losses = [forward_backward(each, x, 2, loss_fn, weight_fn) for _ in range(2)]
        found.append((losses, gradients(each), dict(each.state_dict())))
    same(*found)
    assert sizes == [2, 2, 3, 3, 2, 2]


def test_a_loss_that_keeps_a_log_gets_microbatches_of_two_sizes_in_place_of_a_trial():
    def loss_fn(model, part):
        log.append(len(part))
        return model(part).square().sum() / (constant or len(part))

    reference, x, log, constant = nn.Linear(3, 3), torch.randn(6, 3), [], None
    model = copy.deepcopy(reference)
    for _ in range(2):
        check(model, reference, x, 3, loss_fn=loss_fn)
    assert log == [6, 2, 3, 1, 6, 2, 2, 2]
    with pytest.raises(ShardwiseError, match="forbids a trial"):
        forward_backward(nn.Linear(3, 3), x, 2, loss_fn)
    constant = 2
    with pytest.raises(ShardwiseError, match="weight_fn"):
        forward_backward(nn.Linear(3, 3), x, 3, loss_fn)


@on_ranks(2)
def test_all_ranks_make_the_trial_if_one_has_microbatches_of_one_size(mesh):
    def loss_fn(model, part):
        return model(part).square().sum() / len(part)

    reference, batches = nn.Linear(3, 3), [torch.randn(4, 3), torch.randn(5, 3)]
    model = shardwise.fully_shard(copy.deepcopy(reference), mesh=mesh)
    forward_backward(model, batches[mesh.rank], 2, loss_fn)
    (sum(loss_fn(reference, x) for x in batches) / 2).backward()
    same(gradients(model), gradients(reference))


class FusedMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ctx.shape) / ctx.shape.numel()


def test_a_fused_addend_raises_where_labels_and_rows_ask_for_other_weights():
    reference, batch = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), {"ids": torch.randint(11, (4, 4))}
    loss_fn = functools.partial(of_logits, lambda x, part, w: entropy(x, part) + 0.1 * FusedMean.apply(z(x)))
    batch["labels"] = batch["ids"].flip(0)
    check(model := copy.deepcopy(reference), reference, batch, 2, loss_fn=loss_fn)
    for ignored in (slice(3, 4), slice(2, 4)):
        batch["labels"][ignored] = -100
        with pytest.raises(ShardwiseError, match=r"is fused.*weight_fn"):
            forward_backward(model, batch, 2, loss_fn)


def hardest(losses):
    return losses[losses.detach().argsort()[len(losses) // 2 :]]


ACROSS_ROWS = (
    lambda x, part, w: z(x).flatten().topk(len(x) * 2).values.mean(),
    lambda x, part, w: z(x).view(1, -1).topk(len(x)).values.mean(),
    lambda x, part, w: hardest(z(x).flatten()).mean(),
    lambda x, part, w: z(x).amax(0).mean(),
    lambda x, part, w: (z(x) * (z(x) > z(x).quantile(0.5).item())).mean(),
    lambda x, part, w: F.mse_loss(x[..., 0], x[..., 1].sort(0).values),
    lambda x, part, w: z(x).mean() + z(x).logcumsumexp(dim=0).mean(),
)
WITHIN_ROWS = (
    lambda x, part, w: z(x).topk(2).values.mean() + (x - x.max()).log_softmax(2).mean(),
    lambda x, part, w: torch.stack([z(x), x[..., 0]]).min(0).values.mean() + w.flatten().topk(3).values.mean(),
    lambda x, part, w: (z(x).flatten().median(), z(x).mean())[1],  # only for a log
    lambda x, part, w: torch.cat([z(x), x[..., 0]])[: len(x)].mean(),
)


def check_orderings(parallelize=lambda model: model, counts=(3, 4, 6)):
    reference, batch = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), {"ids": torch.randint(11, (6, 4))}
    model = parallelize(copy.deepcopy(reference))
    for microbatches, loss in itertools.product(counts, WITHIN_ROWS):
        check(model, reference, batch, microbatches, loss_fn=functools.partial(of_logits, loss))
    for loss_fn in (functools.partial(of_logits, loss) for loss in ACROSS_ROWS):
        check(model, reference, batch, 1, loss_fn=loss_fn)
    for microbatches, loss in itertools.product(counts, ACROSS_ROWS):
        with pytest.raises(ShardwiseError, match=r"across the rows .*test_forward_backward.*microbatches=1.*weight_fn"):
            forward_backward(model, batch, microbatches, functools.partial(of_logits, loss))
    with pytest.raises(ShardwiseError, match="does not follow the rows"):
        forward_backward(model, batch, 3, functools.partial(of_logits, lambda x, part, w: z(x)[:2].mean()))


def test_a_selection_across_rows_raises_and_one_within_each_row_passes():
    check_orderings()


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, kernel):
        ctx.gradient, loss = torch.func.grad_and_value(kernel)(whole(logits).detach(), whole(labels))
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gradient, None, None


def of_tokens(logits, labels, **options):
    return F.cross_entropy(logits.transpose(1, 2), labels, **options)


def fused(kernel, model, part):
    return Fused.apply(model(part["ids"]), part["labels"], kernel)


OTHER_KERNELS = (
    lambda x, y: of_tokens(x, y, reduction="sum"),
    lambda x, y: of_tokens(x, y, reduction="none").mean(),
    lambda x, y: (of_tokens(x, y, reduction="none").sum(1) / (y >= 0).sum(1).clamp(min=1)).mean(),
    lambda x, y: of_tokens(x[:, :-1], y[:, 1:]),
    lambda x, y: of_tokens(x, y, weight=torch.arange(1.0, 12)),
    lambda x, y: of_tokens(x, y).sqrt(),
    lambda x, y: z(x).mean(),
)


def check_fused(parallelize=lambda model: model):
    reference, ids = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), torch.arange(24).view(6, 4) % 11
    model, full = parallelize(copy.deepcopy(reference)), {"ids": ids, "labels": ids.flip(0)}
    even, uneven = (full | {"labels": full["labels"].masked_fill(x, -100)} for x in (torch.arange(4) == 2, ids < 6))
    for batch in (full, uneven, even):
        check(model, reference, batch, 3, loss_fn=functools.partial(fused, of_tokens))
    for kernel, batch in (*itertools.product(OTHER_KERNELS, (even, uneven)), (OTHER_KERNELS[0], full)):
        with pytest.raises(ShardwiseError, match=r"is fused.*weight_fn"):
            forward_backward(model, batch, 3, functools.partial(fused, kernel))
    for each in (model, reference):
        each.zero_grad()
    check(model, reference, full, 3, loss_fn=(per_row := functools.partial(fused, OTHER_KERNELS[2])))
    with pytest.raises(ShardwiseError, match="is fused"):  # the first batch could not show it
        forward_backward(model, uneven, 3, per_row)


def test_a_fused_loss_must_be_a_mean_over_the_labels():
    check_fused()


def test_a_fused_loss_is_tried_once_and_without_dropout():
    model, sizes = nn.Sequential(nn.Embedding(11, 6), nn.Dropout(), nn.Linear(6, 11)), []
    reference, batch, found = copy.deepcopy(model), programs.batch(rows=4), []
    model[0].register_forward_hook(lambda _, args, y: sizes.append(len(y)))
    for each, weight_fn in ((model, None), (reference, lambda part: counted(part).sum())):
        torch.manual_seed(0)
        losses = [forward_backward(each, batch, 2, functools.partial(fused, of_tokens), weight_fn) for _ in range(2)]
        found.append((losses, gradients(each)))
    same(*found)
    assert sizes == [2, 2, 2, 2, 4, 4, 4, 4, 2, 2]


def test_a_fused_sum_that_is_divided_by_the_count_of_the_whole_batch_or_added_to_a_mean():
    def divided(model, part):
        return fused(lambda x, y: OTHER_KERNELS[0](x, y) / part["num_items_in_batch"], model, part)

    def added(model, part):
        return entropy(model(part["ids"]), part) + fused(OTHER_KERNELS[0], model, part)

    reference, batch = nn.Embedding(11, 11), programs.batch(rows=6)
    check(copy.deepcopy(reference), reference, batch | {"num_items_in_batch": 40}, 3, loss_fn=divided)
    with pytest.raises(ShardwiseError, match="is fused"):
        forward_backward(reference, batch | {"labels": batch["ids"].flip(0)}, 3, added)


@on_ranks(2)
def test_all_ranks_try_a_fused_loss_though_their_batches_differ(mesh):
    reference, loss_fn = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), functools.partial(fused, of_tokens)
    model, batches = shardwise.fully_shard(copy.deepcopy(reference), mesh=mesh), [programs.batch(n) for n in (2, 5)]
    batches[0]["labels"] = batches[0]["ids"].flip(0)
    for _ in range(2):
        forward_backward(model, batches[mesh.rank], 3, loss_fn)
    sum(loss_fn(reference, batch) for batch in batches).backward()
    same(gradients(model), gradients(reference))


def test_a_limit_passes_only_while_it_changes_nothing():
    model, batch = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), programs.batch(rows=6)
    losses = z(model(batch["ids"])).view(3, -1).mean(1).tolist()
    between = (min(losses) + max(losses)) / 2
    batch["labels"][4:] = -100
    for loss in (
        lambda x, part, w: z(x).mean().clamp(max=between),
        lambda x, part, w: entropy(x, part) + z(x).mean().clamp(max=between),
        lambda x, part, w: entropy(x, part, reduction="sum").clamp(max=100),
        lambda x, part, w: entropy(x, part).clamp(max=0.1),
        lambda x, part, w: (entropy(x, part) + z(x).mean()).nan_to_num(),  # which would lose the last part's z
    ):
        with pytest.raises(ShardwiseError, match="weight_fn"):
            forward_backward(copy.deepcopy(model), batch, 3, functools.partial(of_logits, loss))


def assigned(logits, part, weight):
    losses = torch.zeros(2)
    losses[0], losses[1] = entropy(logits, part), z(logits).mean()
    return losses.mean()


@pytest.mark.parametrize(
    "loss",
    [
        assigned,
        lambda x, part, w: (entropy(x, part) + 0.1 * z(x)).mean(),
        lambda x, part, w: (torch.stack([entropy(x, part), z(x).mean()]) * torch.tensor([1, 0.1])).sum(),
    ],
)
def test_means_in_one_tensor_must_ask_for_the_same_weights(loss):
    reference, batch = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11)), {"ids": torch.randint(11, (4, 4))}
    loss_fn, batch["labels"] = functools.partial(of_logits, loss), batch["ids"].flip(0)
    check(model := copy.deepcopy(reference), reference, batch, 2, loss_fn=loss_fn)
    batch["labels"][3, 1:] = -100
    with pytest.raises(ShardwiseError, match="asks for the shares"):
        forward_backward(model, batch, 2, loss_fn)


def test_a_statistic_of_the_microbatch_has_the_weights_of_the_main_loss():
    def loss_fn(model, part):
        logits = model(part["ids"])
        load = logits.softmax(2).flatten(0, 1).mean(0)
        return entropy(logits, part) + (load * load.detach()).sum() + (load * 3).mean() + load.var() / load.mean() ** 2

    reference, batch = nn.Embedding(11, 11), programs.batch(rows=5)
    model, count = copy.deepcopy(reference), lambda part: counted(part).sum()
    with pytest.warns(UserWarning, match="not give the whole batch's loss"):
        found = forward_backward(model, batch, 2, loss_fn), gradients(model)
    same(found, (forward_backward(reference, batch, 2, loss_fn, count), gradients(reference)))


UNREADABLE = (
    lambda x, part, w: z(x).T.sum(1).mean(),  # time first, with as many steps as rows
    lambda x, part, w: entropy(x, part) + (w.square() / len(x)).sum(),
    lambda x, part, w: entropy(x, part) + part["ids"].sum(),
    lambda x, part, w: entropy(x, part) + (x.square().sum((0, 1)) * torch.arange(11)).sum(),
    lambda x, part, w: (x.square() * len(x)).mean(),
    lambda x, part, w: (x.square() / len(x)).mean(),
    lambda x, part, w: F.mse_loss(x * len(x), torch.ones_like(x)),
    lambda x, part, w: (x[:, 0, :1] * part["ids"][:, 0]).square().mean(),  # (rows, 1) by (rows,) is every pair of rows
)
READABLE = (
    lambda x, part, w: F.mse_loss(x[..., 0], part["ids"].float()),
    lambda x, part, w: entropy(x, part) - 0.5 * z(x).mean() + w.square().sum(),
    lambda x, part, w: entropy(x, part) + (x - torch.randn(11)).square().mean(),
)


def check_union(parallelize=lambda model: model):
    batch = {"ids": torch.randint(11, (8, 4)), "labels": torch.randint(11, (8, 4))}
    batch["labels"][:3, 1:] = -100
    for loss in UNREADABLE + READABLE:
        model = parallelize(nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11), nn.Dropout()))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                forward_backward(model, batch, 2, functools.partial(of_logits, loss))
        assert sum("whole batch's loss" in str(x.message) for x in caught) == (loss in UNREADABLE), inspect.getsource(
            loss
        )
        assert all(module.training for module in model.modules())


def test_a_trial_restores_a_buffer_that_changes_in_evaluation_too():
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(()))

        def forward(self, x):
            self.rows += len(x)
            return x

    model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11), Observer())
    batch = {"ids": torch.randint(11, (8, 4)), "labels": torch.randint(11, (8, 4))}
    forward_backward(model, batch, 2, functools.partial(of_logits, READABLE[0]))
    assert model[2].rows == 8


@on_ranks(2, names=("dp",))
def test_a_rank_may_have_one_row_of_its_own_while_another_has_microbatches(mesh):
    reference, batches = nn.Linear(3, 3), [torch.randn(4, 3), torch.randn(1, 3)]
    model = shardwise.fully_shard(copy.deepcopy(reference), mesh=mesh)
    forward_backward(model, batches[mesh.rank], 2, lambda model, x: F.mse_loss(model(x), x))
    (sum(F.mse_loss(reference(x), x) for x in batches) / 2).backward()
    same(gradients(model), gradients(reference))


def test_a_loss_whose_parts_do_not_add_up_warns_once():
    check_union()


@pytest.mark.parametrize("axis", ["dp", "pp"])
@on_ranks(2)
def test_the_ranks_compare_two_parts_with_their_union_together(mesh, axis):
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    check_union(lambda model: shardwise.parallelize(model, mesh))


def test_compiled_code_may_hide_a_loss_whose_rule_holds_for_any_batch():
    reference = programs.Plain()
    model = torch.compile(copy.deepcopy(reference), backend="aot_eager")
    for _ in range(2):
        batch = programs.batch(rows=6)
        expected = reference(**batch)["loss"]
        expected.backward()
        same(forward_backward(model, batch, 3), expected.detach())
    same(*([x.grad for x in each.parameters()] for each in (model, reference)))

    def hidden(model, part):  # the first microbatch does not show which tensor it reads
        return F.cross_entropy(model(part[0]).transpose(1, 2), part[1])

    ids = torch.randint(11, (4, 3))
    batch = ids, ids.index_fill(0, torch.tensor(3), -100)
    with pytest.raises(ShardwiseError, match="compiled code hides"):
        forward_backward(nn.Embedding(11, 11), batch, 2, torch.compile(hidden, backend="aot_eager"))


def test_a_compiled_model_is_checked_or_asks_for_a_weight_fn():
    def masked(model, part):
        return F.cross_entropy(model(part["ids"]).transpose(1, 2), part["ids"].masked_fill(part["padding"], -100))

    reference, padding = nn.Embedding(11, 11), torch.arange(4) >= torch.tensor([4, 4, 1, 2])[:, None]
    model, batch = copy.deepcopy(reference), {"ids": torch.randint(11, (4, 4)), "padding": padding}
    hidden = torch.compile(masked, backend="aot_eager")
    with pytest.raises(ShardwiseError, match="compiled code hides"):
        forward_backward(copy.deepcopy(reference), batch, 2, hidden)
    model.compile(backend="aot_eager")
    with pytest.warns(UserWarning, match="twice"):
        check(model, reference, batch, 2, loss_fn=masked)


def test_a_compiled_block_is_recomputed_as_it_ran():
    def loss_fn(model, part):
        return torch.utils.checkpoint.checkpoint(forwards[model], part, use_reentrant=False).square().mean()

    reference = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.SiLU(), nn.Linear(5, 3), nn.RMSNorm(3))
    model = copy.deepcopy(reference)
    forwards = {reference: reference, model: torch.compile(lambda x: model(x), backend="aot_eager")}
    check(model, reference, torch.randn(4, 3), 2, loss_fn=loss_fn)


def test_a_loss_that_advances_some_state_is_not_run_again():
    def loss_fn(model, part):
        return F.l1_loss(model(part["x"])[part["valid"]], part["x"][part["valid"]]) * next(scales)

    scales, batch = itertools.repeat(1.0), {"x": torch.randn(4, 3), "valid": torch.arange(4) > 0}
    with pytest.raises(ShardwiseError, match="then showed"):
        forward_backward(nn.Linear(3, 3), batch, 2, loss_fn)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("options", [{"size_average": False}, {"reduce": False}, {"reduce": True, "reduction": "sum"}])
def test_the_deprecated_options_of_a_loss_function_overrule_its_reduction(options):
    def loss_fn(model, part):
        return entropy(model(part["ids"]), part, **options).mean()

    reference, batch = nn.Embedding(11, 11), programs.batch(rows=6)
    check(copy.deepcopy(reference), reference, batch, 3, loss_fn=loss_fn)


@pytest.mark.parametrize("function", [F.mse_loss, F.l1_loss])
def test_a_loss_function_with_a_weight_for_each_element(function):
    def loss_fn(model, part, **options):
        return function(model(part["x"]), part["x"], weight=part["w"], **options).mean()

    reference, x, weights = nn.Linear(3, 3), torch.randn(6, 3), torch.arange(18.0).view(6, 3)
    model = copy.deepcopy(reference)
    check(model, reference, {"x": x, "w": weights % 3}, 3, loss_fn=loss_fn)
    check(model, reference, {"x": x, "w": weights}, 3, loss_fn=functools.partial(loss_fn, reduction="none"))
    with pytest.raises(ShardwiseError, match="weight_fn"):
        forward_backward(model, {"x": x, "w": weights}, 3, loss_fn)


def test_a_cache_that_the_first_microbatch_makes_allows_a_trial():
    class Cached(nn.Embedding):
        table = None

        def forward(self, ids):
            if self.table is None:
                self.table = torch.arange(11.0).cos()
            return super().forward(ids) + self.table

    reference, loss_fn = Cached(11, 11), functools.partial(fused, of_tokens)
    check(copy.deepcopy(reference), reference, programs.batch(rows=6), 3, loss_fn=loss_fn)


def test_a_list_with_an_entry_for_each_row_is_divided_and_its_entries_are_not():
    def loss_fn(model, part):
        boxes = torch.stack([entry["boxes"].sum() for entry in part["targets"]])
        return (model(part["x"])[:, 0] * boxes + sum(part["maps"])[:, 0]).square().mean()

    reference, targets = nn.Linear(2, 1), [{"boxes": torch.randn(count, 4)} for count in (1, 3, 2)]
    batch = {"x": torch.randn(3, 2), "targets": targets, "maps": list(torch.randn(3, 3, 1))}
    check(copy.deepcopy(reference), reference, batch, 2, loss_fn=loss_fn)


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize("is_nested", [False, True])
def test_entries_for_each_row_are_divided_wherever_they_are(container, is_nested):
    def loss_fn(model, part):
        x, lengths = (part["x"], part["more"]["lengths"]) if is_nested else part
        return torch.stack([row[length - 1] for row, length in zip(model(x), lengths)]).square().mean()

    reference, x, lengths = nn.Linear(2, 3), torch.randn(5, 4, 2), container([1, 4, 2, 3, 4])
    batch = {"x": x, "more": {"lengths": lengths}} if is_nested else (x, lengths)
    check(copy.deepcopy(reference), reference, batch, 3, loss_fn=loss_fn)


@pytest.mark.parametrize("pair", [(2, 7), (torch.tensor(2.0), torch.tensor(7.0))])
def test_a_tuple_that_may_be_one_value_is_not_divided(pair):
    def loss_fn(model, part):
        lengths = torch.tensor([len(name) for name in part["names"]])
        return (model(part["x"])[:, 0] * lengths / part["pair"][-1]).square().mean()

    reference, batch = nn.Linear(2, 1), {"x": torch.randn(3, 2), "names": ("a", "bc", "def"), "pair": pair}
    check(copy.deepcopy(reference), reference, batch, 2, loss_fn=loss_fn)
    with pytest.raises(ShardwiseError, match=r"tuple 'pair' .* Make it a list"):
        forward_backward(reference, batch | {"x": torch.randn(2, 2), "names": ("a", "bc")}, 2, loss_fn)


def test_a_main_input_that_lists_unequal_sequences_is_not_cut_along_the_first():
    def loss_fn(model, part):
        return F.mse_loss(model(nn.utils.rnn.pad_sequence(part["sequences"], True))[:, 1], part["y"])

    reference, y, sequences = nn.Linear(2, 1), torch.randn(3, 1), [torch.randn(length, 2) for length in (4, 2, 5)]
    model = copy.deepcopy(reference)
    with pytest.raises(ShardwiseError, match="unequal lengths"):
        forward_backward(copy.deepcopy(model), {"sequences": sequences, "y": y}, 2, loss_fn)
    check(model, reference, {"y": y, "sequences": sequences}, 2, loss_fn=loss_fn)


@pytest.mark.parametrize("rows", [8, 7])
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y, penalty, total: F.mse_loss(out, y) + penalty / len(y),
        lambda out, y, penalty, total: F.mse_loss(out, y) + penalty.sqrt() / len(y),
        lambda out, y, penalty, total: F.mse_loss(out, y, reduction="sum") + 1e-5 * penalty,
        lambda out, y, penalty, total: sum(F.mse_loss(out[row], y[row]) for row in range(len(y))),
        lambda out, y, penalty, total: sum((a - b).abs().mean() for a, b in zip(out, y)),
        lambda out, y, penalty, total: (out - y).square().sum() / total,
    ],
)
def test_losses_that_only_look_like_a_mean_or_a_sum_in_parts_of_one_size(loss, rows):
    def loss_fn(model, part):
        return loss(model(part["x"]), part["y"], model.weight.square().sum(), part["total"])

    batch = {"x": torch.randn(rows, 3), "y": torch.randn(rows, 4), "total": torch.tensor([rows * 4])}
    with pytest.raises(ShardwiseError, match="cannot tell"):
        forward_backward(nn.Linear(3, 4), batch, 4, loss_fn)


@pytest.mark.parametrize("microbatches", [2, 8])
@pytest.mark.parametrize(
    "loss",
    [
        lambda mean, weight, rows: mean + weight.square().sum() * rows / 100,
        lambda mean, weight, rows: mean + weight.square().sum() / (96 // rows),
        lambda mean, weight, rows: mean + weight.square().mean() * (rows / 100),
        lambda mean, weight, rows: mean + 0.1 / (2 * rows) * weight.norm(),
        lambda mean, weight, rows: mean + weight.square().sum() * (torch.tensor(0.01) * rows),
        lambda mean, weight, rows: mean * (100 / rows),
        lambda mean, weight, rows: mean * (torch.tensor(0.1) * rows),
    ],
)
def test_a_factor_that_hides_the_rows_raises_and_a_constant_passes(loss, microbatches):
    def loss_fn(count, model, part):
        return loss(F.cross_entropy(model(part["x"]), part["y"]), model.weight, count(part["x"]))

    reference, batch = nn.Linear(3, 4), {"x": torch.randn(8, 3), "y": torch.randint(4, (8,))}
    with pytest.raises(ShardwiseError, match="cannot tell"):
        forward_backward(copy.deepcopy(reference), batch, microbatches, functools.partial(loss_fn, len))
    check(copy.deepcopy(reference), reference, batch, microbatches, loss_fn=functools.partial(loss_fn, lambda x: 8))


@pytest.mark.parametrize("rows", [8, 9])
def test_a_penalty_that_is_added_to_each_row_must_not_follow_their_number(rows):
    def loss_fn(count, model, part):
        errors = (model(part) - 1).square().sum(1)
        return (errors + model.weight.square().sum() / count(part)).mean()

    reference, batch = nn.Linear(3, 4), torch.randn(rows, 3)
    with pytest.raises(ShardwiseError, match=r"scales a penalty .*test_forward_backward"):
        forward_backward(copy.deepcopy(reference), batch, 4, functools.partial(loss_fn, len))
    check(copy.deepcopy(reference), reference, batch, 4, loss_fn=functools.partial(loss_fn, lambda x: 100))


@pytest.mark.parametrize("microbatches", [2, 8])
def test_a_loss_that_keeps_a_log_may_have_a_constant_factor(microbatches):
    def logging(model, part):
        log.append(loss := F.cross_entropy(model(part["x"]), part["y"]))
        return 0.7 * loss + 0.1 * model.weight.square().sum()

    def hiding(model, part):
        share = len(part["x"]) / 100
        log.append(loss := F.cross_entropy(model(part["x"]), part["y"]))
        return loss + share * model.weight.square().sum()

    log, reference, batch = [], nn.Linear(3, 4), {"x": torch.randn(8, 3), "y": torch.randint(4, (8,))}
    check(copy.deepcopy(reference), reference, batch, microbatches, loss_fn=logging)
    with pytest.raises(ShardwiseError, match="cannot tell"):
        forward_backward(copy.deepcopy(reference), batch, microbatches, hiding)


def test_half_a_penalty_in_parts_of_two_rows():
    def loss_fn(model, part):
        return F.mse_loss(model(part["x"]), part["y"]) + model.weight.square().sum() / 2

    reference, batch = nn.Linear(3, 4), {"x": torch.randn(8, 3), "y": torch.randn(8, 4)}
    check(copy.deepcopy(reference), reference, batch, 4, loss_fn=loss_fn)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"microbatches": 0}, "1 or more"),
        ({"microbatches": 1.5}, "microbatches"),
        ({"batch": {"ids": None}}, "no tensor"),
        ({"loss_fn": lambda output: output}, r"function of \(model, part\)"),
        ({"loss_fn": lambda model, part: model.embed(part["ids"])}, "one number"),
        ({"weight_fn": lambda part: -1}, "0 or more"),
    ],
)
def test_bad_arguments(arguments, cause):
    model = programs.Plain()
    with pytest.raises(ShardwiseError, match=cause):
        forward_backward(model, **{"batch": programs.batch(), "microbatches": 2, **arguments})
    assert set(gradients(model).values()) == {None}


@on_ranks(2, names=("dp",))
def test_fsdp_gathers_and_reduces_once_unless_asked(mesh):
    model, reference = twins(programs.Plain(), mesh)
    for reshards in (False, True):
        if reshards:
            model.set_reshard_after_forward(True)
        batch = programs.batch(rows=7)
        given = {name: shardwise.distribute_tensor(x, mesh, [shardwise.Shard(0)]) for name, x in batch.items()}
        with shardwise.trace() as trace:
            check(model, reference, batch, 3, given)
        made = [each.kind for each in trace.collectives if "fsdp" in each.cause.lower() or "shard" in each.cause]
        assert made.count("reduce_scatter") == 5
        assert made.count("all_gather") == (30 if reshards else 5)


@on_ranks(2, names=("dp",))
def test_the_first_steps_trials_gather_no_weight_again(mesh):
    reference, x = nn.Linear(3, 3), torch.randn(8, 3)
    model = shardwise.parallelize(copy.deepcopy(reference), mesh)
    with shardwise.trace() as trace:
        forward_backward(model, x, 2, lambda model, x: (model(x) - x).square().sum() / len(x))
    ((reference(x) - x).square().sum() / len(x)).backward()
    same(gradients(model), gradients(reference))
    assert [each.kind for each in trace.collectives if "fsdp" in each.cause.lower()] == ["all_gather", "reduce_scatter"]


def vector_of_losses(model, part):
    """As detectors keep their terms."""
    scores, losses = model(part["x"]), torch.zeros(2)
    losses[0] = F.cross_entropy(scores, part["labels"])
    losses[1] = scores.square().mean()
    losses[0] *= 7.5
    return losses


def labelled_rows():
    return {"x": torch.randn(8, 3), "labels": torch.randint(5, (8,))}


@pytest.mark.parametrize(
    "reduce", [lambda x, n: x.sum() * n, lambda x, n: (x * n).sum(), lambda x, n: (n * x).mean()], ids=range(3)
)
def test_a_vector_of_losses_may_not_be_scaled_by_the_rows(reduce):
    reference, batch = nn.Linear(3, 5), labelled_rows()
    model = copy.deepcopy(reference)
    check(model, reference, batch, 2, loss_fn=lambda model, part: reduce(vector_of_losses(model, part), 4))
    with pytest.raises(ShardwiseError, match="follows the rows"):
        forward_backward(model, batch, 2, lambda model, part: reduce(vector_of_losses(model, part), len(part["x"])))


def test_a_mean_in_a_vector_of_losses_needs_the_parts_without_labels():
    batch = labelled_rows()
    batch["labels"][4:] = -100
    for microbatches in (2, 4):
        with pytest.raises(ShardwiseError, match="without labels was left out"):
            forward_backward(nn.Linear(3, 5), batch, microbatches, lambda *given: vector_of_losses(*given).sum())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_normalized_weights_of_a_binary_cross_entropy_count(reduction):
    def loss_fn(model, part):
        scores, total = model(part["x"]), part["valid"].sum() if reduction == "sum" else part["valid"].mean()
        weight = part["valid"] / total
        return F.binary_cross_entropy_with_logits(scores, part["y"], weight, reduction=reduction).mean()

    reference = nn.Linear(3, 5)
    batch = {"x": torch.randn(8, 3), "y": torch.rand(8, 5), "valid": torch.ones(8, 5).tril()}
    model = copy.deepcopy(reference)
    check(model, reference, batch, 2, loss_fn=loss_fn, weight_fn=lambda part: part["valid"].sum())
    with pytest.raises(ShardwiseError, match="cannot tell"):
        forward_backward(model, batch, 2, loss_fn)


def test_a_constant_divisor_may_equal_a_count_by_chance():
    def loss_fn(model, part):
        valid = part["labels"] >= 0
        return F.cross_entropy(model(part["x"])[valid], part["labels"][valid]) / 4

    reference = nn.Linear(3, 5)
    check(copy.deepcopy(reference), reference, labelled_rows(), 2, loss_fn=loss_fn)


@pytest.mark.parametrize("microbatches", [2, 3])
def test_a_penalty_may_be_added_to_each_row_and_a_sum_over_the_rows_may_not(microbatches):
    def loss_fn(model, part, is_penalty):
        scores = model(part["x"])
        added = model.weight.square().sum() if is_penalty else F.mse_loss(scores[:, :3], part["x"], reduction="sum")
        return (added + scores.square().sum(1)).mean()

    reference, batch = nn.Linear(3, 5), labelled_rows()
    model = copy.deepcopy(reference)
    check(model, reference, batch, microbatches, loss_fn=functools.partial(loss_fn, is_penalty=True))
    with pytest.raises(ShardwiseError, match="adds a sum over the rows to each row"):
        forward_backward(model, batch, microbatches, functools.partial(loss_fn, is_penalty=False))


def test_a_clamped_count_of_0_is_not_taken_for_1():
    def loss_fn(model, part):
        errors = model(part["x"]).square().mean(1)
        return errors.mean() + (errors * part["found"]).sum() / part["found"].sum().clamp(min=1).float()

    reference, x = nn.Linear(3, 5), torch.randn(4, 3)
    for found in ([0, 1, 1, 0], [0, 0, 0, 0]):
        reference.zero_grad()
        check(copy.deepcopy(reference), reference, {"x": x, "found": torch.tensor(found)}, 2, loss_fn=loss_fn)
    with pytest.raises(ShardwiseError, match="asks for the shares"):
        forward_backward(reference, {"x": x, "found": torch.tensor([0, 1, 0, 0])}, 2, loss_fn)


def test_a_part_without_labels_for_one_head_may_have_some_for_another():
    def loss_fn(model, part):
        scores = model(part["x"])
        return F.cross_entropy(scores[:, :3], part["labels"]) + F.cross_entropy(scores[:, 3:], part["other"])

    batch = {"x": torch.randn(6, 3), "labels": torch.tensor([0, 1, 2, 0, -100, -100]), "other": torch.ones(6).long()}
    with pytest.raises(ShardwiseError, match="second head"):
        forward_backward(nn.Linear(3, 5), batch, 3, loss_fn)


@pytest.mark.parametrize(
    "halve",
    [lambda x: x.chunk(2), lambda x: x.split(len(x) // 2), lambda x: (x[: (half := len(x) // 2)], x[half:][:half])],
)
def test_a_loss_that_pairs_the_halves_of_its_rows_warns(halve):
    def loss_fn(model, part):
        chosen, rejected = halve(model(part))
        return -F.logsigmoid(chosen - rejected).mean()

    with pytest.warns(UserWarning) as caught:
        forward_backward(nn.Linear(3, 6), torch.randn(8, 3), 2, loss_fn)
    assert "into two halves" in str(caught[0].message)


def test_halving_the_features_is_no_cause_for_a_warning():
    def loss_fn(model, part):
        gate, up = model(part).chunk(2, -1)
        return F.mse_loss(gate * up, part[:, :2])

    reference = nn.Linear(3, 4)
    with warnings.catch_warnings(action="error"):
        check(copy.deepcopy(reference), reference, torch.randn(8, 3), 2, loss_fn=loss_fn)


class AddLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, auxiliary):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones((), dtype=gradient.dtype)


class Injecting(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return AddLoss.apply(y, 0.1 * y.square().mean())


def popped(model, part):
    labels = part.pop("labels")
    return F.cross_entropy(model(part["x"]), labels)


def scaled_in_place(model, part):
    part["x"] *= 0.5
    return model(part["x"]).square().mean()


def guarded(model, part):
    loss = F.cross_entropy(model(part["x"]), part["labels"])
    assert loss.isfinite()
    return loss


def check_habits(parallelize=lambda model: model):
    for loss_fn in (popped, scaled_in_place):
        reference = nn.Sequential(nn.Linear(3, 5), *(nn.Linear(5, 5) for _ in range(4)))
        model, batch = parallelize(copy.deepcopy(reference)), labelled_rows()
        given = copy.deepcopy(batch)
        for _ in range(2):
            check(model, reference, dict(batch), 3, given, loss_fn=loss_fn)
            same(given, batch)
    batch["labels"][2:6] = -100
    for _ in range(2):
        check(model, reference, batch, 4, loss_fn=guarded)
    model = parallelize(nn.Sequential(nn.Linear(3, 5), *(Injecting(5, 5) for _ in range(4))))
    with pytest.raises(ShardwiseError, match="AddLoss passes a tensor on"):
        forward_backward(model, labelled_rows(), 3, popped)


def test_a_loss_may_pop_its_labels_or_write_to_its_rows_but_not_be_injected_into_backward():
    check_habits()


def test_an_injected_loss_is_found_in_a_reentrant_checkpoint_and_warns_beside_a_weight_fn():
    def loss_fn(model, part):
        return torch.utils.checkpoint.checkpoint(model[1], model[0](part), use_reentrant=True).square().mean()

    model, x = nn.Sequential(nn.Linear(3, 5), Injecting(5, 5)), torch.randn(4, 3)
    with pytest.raises(ShardwiseError, match="AddLoss passes a tensor on"):
        forward_backward(model, x, 2, loss_fn)
    with pytest.warns(UserWarning, match="AddLoss passes a tensor on"):
        forward_backward(model, x, 2, loss_fn, weight_fn=len)


def test_a_loss_may_reshape_its_rows_in_place_but_not_write_to_what_all_parts_share():
    def loss_fn(model, part):
        return F.mse_loss(model(part["x"]), part["y"].unsqueeze_(1))

    reference, batch = nn.Linear(3, 1), {"x": torch.randn(6, 3), "y": torch.randn(6), "step": torch.zeros(1)}
    check(copy.deepcopy(reference), reference, copy.deepcopy(batch), 2, batch, loss_fn=loss_fn)
    with pytest.raises(ShardwiseError, match="wrote in place to 'step'"):
        forward_backward(reference, batch, 2, lambda model, part: model(part["x"] + part["step"].add_(1)).mean(), len)


@pytest.mark.parametrize(("axis", "options"), [("dp", {}), ("tp", {}), ("pp", {}), ("pp", {"stages_per_rank": 2})])
@on_ranks(2)
def test_so_it_may_on_a_mesh(axis, options):
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    check_habits(lambda model: shardwise.parallelize(model, mesh, **options))


def test_a_count_for_the_whole_batch_loses_no_part_that_looks_empty():
    reference, batch = zoo.build("llama"), zoo.batch("llama")
    ids = batch["input_ids"]
    batch = {"input_ids": ids, "labels": ids.clone(), "shift_labels": ids.roll(-1, 1), "num_items_in_batch": 21}
    batch["labels"][0, 1:] = -100
    check(copy.deepcopy(reference), reference, batch, 3)

    def loss_fn(model, part):
        return F.cross_entropy(model(part["x"]), part["other"], reduction="sum") / part["num_items_in_batch"]

    labels, count = torch.tensor([-100, -100, 1, 2]), torch.tensor(4)
    batch = {"x": torch.randn(4, 3), "labels": labels, "other": labels.clamp(min=0), "num_items_in_batch": count}
    with pytest.raises(ShardwiseError, match="has another term"):
        forward_backward(nn.Linear(3, 5), batch, 2, loss_fn)


def test_a_cross_entropy_whose_classes_are_the_other_rows_warns():
    def loss_fn(model, part):
        queries, keys = model(part["x"]), model(part["x"].flip(1))
        return F.cross_entropy(torch.cat([(queries * keys).sum(1, True), queries @ keys.T], 1), part["labels"])

    with pytest.warns(UserWarning, match="not give the whole batch's loss"):
        forward_backward(nn.Linear(3, 5), {"x": torch.randn(8, 3), "labels": torch.zeros(8).long()}, 2, loss_fn)


@on_ranks(2, names=("dp",))
def test_a_block_that_takes_a_mean_is_compiled_while_the_loss_is_watched(mesh):
    class Tripled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 3 * x

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient

    class Block(nn.Linear):
        def forward(self, x):
            y = F.linear(x, self.weight, self.bias)
            return Tripled.apply(y) + 0 * y.square().mean()

    reference = nn.Sequential(nn.Linear(3, 5), Block(5, 5), Block(5, 5))
    model = shardwise.parallelize(copy.deepcopy(reference), mesh, compile="aot_eager")
    check(model, reference, labelled_rows(), 3, loss_fn=lambda model, part: popped(model, dict(part)))
