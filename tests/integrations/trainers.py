"""One run of a Trainer, stock or adapted. The oracle is the stock class in pytest's own process."""

import math

import torch

import shardwise
from tests.integrations.common import spread
from tests.models import zoo
from tests.oracle import same, whole

ROWS = 4  # of one batch, on all ranks together


def data_ranks(layout):
    sizes = dict(part.split("=") for part in (layout or "dp=1").replace("fully_shard", "dp=4").split(","))
    return math.prod(int(size) for name, size in sizes.items() if name.startswith("dp"))


def arguments(kind, folder, layout, **options):
    rows = ROWS // data_ranks(layout)
    usual = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows, "use_cpu": True, "bf16": False}
    usual |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 0.5, "logging_steps": 1}
    return kind(str(folder), **usual | {"save_strategy": "no", "report_to": [], "disable_tqdm": True} | options)


def model_for(layout, family="llama", wrap=lambda model: model, **changes):
    torch.manual_seed(0)
    model = wrap(zoo.build(family, **changes))
    return spread(model, layout) if layout else model


def class_for(layout, kind):
    return shardwise.adapt(kind) if layout else kind


def texts(count):
    """Of unequal lengths, and with unequal numbers of labels."""
    generator = torch.Generator().manual_seed(count)
    rows = [torch.randint(3, zoo.VOCABULARY, (4 + 5 * index % 7,), generator=generator) for index in range(count)]
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(len(row)) < i % 3, -100)}
        for i, row in enumerate(rows)
    ]


def collate(rows):
    def padded(tensors, value):
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    ids = [row["input_ids"] for row in rows]
    mask, labels = padded(list(map(torch.ones_like, ids)), 0), padded([row["labels"] for row in rows], -100)
    return {"input_ids": padded(ids, 0), "attention_mask": mask, "labels": labels}


def outcome(trainer):
    """The weights, and all that was logged but times."""
    timed = ("runtime", "per_second", "time")
    logs = [{k: float(v) for k, v in row.items() if not k.endswith(timed)} for row in trainer.state.log_history]
    return {"weights": whole(dict(trainer.model.state_dict())), "logs": logs}


def assert_same_outcome(got, want, **tolerance):
    assert [row.keys() for row in got["logs"]] == [row.keys() for row in want["logs"]]
    same(got, want, **tolerance)
