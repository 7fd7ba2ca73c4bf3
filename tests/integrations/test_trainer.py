import contextlib
import copy
import dataclasses
import functools
import io
import pickle
import subprocess
import sys
import tempfile
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
import yaml
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments

import shardwise
from shardwise import ShardwiseError
from tests.integrations.common import lora, prompted
from tests.integrations.trainers import (
    arguments,
    assert_same_outcome,
    class_for,
    collate,
    model_for,
    outcome,
    texts,
)
from tests.oracle import same
from tests.ranks import on_ranks

ACCUMULATING = {"gradient_accumulation_steps": 2, "num_train_epochs": 2}


def accuracy(prediction):
    scores, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (scores.argmax(-1) == labels)[labels != -100].mean(), "rows": len(labels)}


def trainer_for(layout, folder, family="llama", wrap=lambda model: model, kind=Trainer, callbacks=None, **options):
    args = arguments(TrainingArguments, folder, layout, **options)
    data = {"train_dataset": texts(13), "eval_dataset": texts(7), "data_collator": collate}
    metrics = accuracy if family in ("llama", "gpt2") else None
    model = model_for(layout, family, wrap)
    return class_for(layout, kind)(model, args, compute_metrics=metrics, callbacks=callbacks, **data)


def trained(layout, folder, resume=None, **options):
    trainer = trainer_for(layout, folder, **options)
    trainer.train(resume)
    return outcome(trainer)


@on_ranks(4)
def check_training(layout, folder, want, options, tolerance):
    assert_same_outcome(trained(layout, folder, **options), want, **tolerance)


RUNS = {
    "accumulation": (ACCUMULATING | {"eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"}, {}),
    "label smoothing": ({"label_smoothing_factor": 0.1, "num_train_epochs": 1}, {}),
    "dropout": ({"family": "gpt2", "num_train_epochs": 1, "train_sampling_strategy": "group_by_length"}, {}),
    "rebalanced": (ACCUMULATING | {"num_train_epochs": 1, "train_sampling_strategy": "batch_rebalance"}, {}),
    "mean of each batch": (ACCUMULATING | {"family": "bert", "num_train_epochs": 1}, {}),
    # One unit in the last place of bfloat16 is 2 ** -8 of a value.
    "bf16": ({"bf16": True, "max_steps": 2, "optim": "sgd"}, {"rtol": 2**-7, "atol": 2**-7 * 1e-2}),
}


@functools.cache
def in_one_process(run):
    with tempfile.TemporaryDirectory() as folder:
        return trained(None, folder, **RUNS[run][0])


@pytest.mark.parametrize(
    ("run", "layout"),
    [
        *[("accumulation", layout) for layout in ("dp=4", "dp=2,tp=2", "tp=4", "fully_shard", "dp_replicate=2,cp=2")],
        ("accumulation", "pp=2,dp=2"),
        *[(run, "dp=2,tp=2") for run in list(RUNS)[1:]],
        *[(run, "fully_shard") for run in list(RUNS)[1:] if run != "rebalanced"],
    ],
)
def test_training_equals_one_process(run, layout, tmp_path):
    check_training(layout, tmp_path, in_one_process(run), *RUNS[run])


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


@on_ranks(4)
def train_on_ranks(layout, folder, resume, options):
    trained(layout, folder, resume, **options)


@on_ranks(4)
def check_resumed(layout, folder, want, options):
    trainer = trainer_for(layout, folder, **options)
    trainer.train(True)
    trainer.save_model(folder / "final")
    same(outcome(trainer)["weights"], want["weights"])


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("dp=4", "dp=2,tp=2", {"family": "gpt2"}),
        ("tp=4", "fully_shard", {"family": "mixtral"}),
        ("fully_shard", "tp=4", {"wrap": lora}),
        ("pp=2,tp=2", "dp=2,pp=2", {"wrap": lora}),
        (None, "dp=4", {}),
        ("dp=2,tp=2", None, {}),
    ],
)
def test_a_run_resumes_on_another_mesh(first, second, options, tmp_path):
    options = options | {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
    want = trained(None, tmp_path / "unbroken", **options)
    stopped = options | {"callbacks": [StopAt(3)]}
    trained(None, tmp_path, **stopped) if first is None else train_on_ranks(first, tmp_path, None, stopped)
    if second is None:
        return same(trained(None, tmp_path, True, **options)["weights"], want["weights"])
    check_resumed(second, tmp_path, want, options)
    if "wrap" in options:
        import peft

        opened = peft.PeftModel.from_pretrained(model_for(None), tmp_path / "final")
    else:
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    same(dict(opened.state_dict()), want["weights"])


@pytest.mark.parametrize("layout", ["dp=2,tp=2", "tp=4"])
def test_a_checkpoint_holds_the_trained_prompt(layout, tmp_path):
    options = {"wrap": prompted, "max_steps": 2, "save_strategy": "steps", "save_steps": 2}
    trained(None, tmp_path / "plain", **options)
    train_on_ranks(layout, tmp_path / "ours", None, options)
    same(*(load_file(tmp_path / run / "checkpoint-2" / "adapter_model.safetensors") for run in ("ours", "plain")))


class WarnedAt(TrainerCallback):
    """Does what the timer of `enable_jit_checkpoint` does, some seconds after SIGTERM."""

    def __init__(self, trainer, step):
        callbacks = trainer.callback_handler.callbacks
        self.manager = next(each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))
        self.step = step

    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.manager._enable_checkpoint()


@on_ranks(4)
def check_pre_empted(layout, folder, want):
    trainer = trainer_for(layout, folder, num_train_epochs=1, enable_jit_checkpoint=True)
    trainer.add_callback(WarnedAt(trainer, 2 if dist.get_rank() == 1 else 3))
    trainer.train()
    assert trainer.state.global_step == 2 and [path.name for path in folder.iterdir()] == ["checkpoint-2"]
    assert not (folder / "checkpoint-2" / "checkpoint-is-incomplete.txt").exists()
    same(trained(layout, folder, True, num_train_epochs=1)["weights"], want["weights"])


def test_all_ranks_save_at_the_step_where_one_hears_of_pre_emption(tmp_path):
    check_pre_empted("dp=2,tp=2", tmp_path / "ours", trained(None, tmp_path / "plain", num_train_epochs=1))


def test_the_best_model_is_loaded_and_old_checkpoints_go(tmp_path):
    options = {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"save_total_limit": 2, "load_best_model_at_end": True, "greater_is_better": True}
    want = trained(None, tmp_path / "plain", **options)
    check_training("dp=2,tp=2", tmp_path / "ours", want, options, {})
    kept = [sorted(path.name for path in (tmp_path / run).iterdir()) for run in ("ours", "plain")]
    assert kept[0] == kept[1] and len(kept[0]) == 2

    script = "import sys, torch; torch.load(sys.argv[1], weights_only=True)"  # as Trainer does without Shardwise
    stub = tmp_path / "ours" / kept[0][0] / "optimizer.pt"
    assert (
        "shardwise.adapt" in subprocess.run([sys.executable, "-c", script, stub], capture_output=True, text=True).stderr
    )


@on_ranks(4)
def check_prediction(folder, want):
    got = trainer_for("dp=2,tp=2", folder).predict(texts(7))
    same([torch.tensor(x) for x in got[:2]], [torch.tensor(x) for x in want[:2]])


def test_predictions_are_whole_and_in_order(tmp_path):
    check_prediction(tmp_path, tuple(trainer_for(None, tmp_path).predict(texts(7))))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts(7))


class Estimated(Stream):
    def __len__(self):
        return 9


def evaluated_on_streams(layout, folder):
    trainer = trainer_for(layout, folder)
    return [[trainer.evaluate(kind())[key] for key in ("eval_loss", "eval_rows")] for kind in (Stream, Estimated)]


@on_ranks(4)
def check_streams(folder, want):
    same(evaluated_on_streams("dp=2,tp=2", folder), want)


def test_the_short_last_batch_of_a_stream_counts_by_its_rows(tmp_path):
    check_streams(tmp_path, evaluated_on_streams(None, tmp_path))


class Counted(list):
    def __init__(self, rows):
        super().__init__(rows)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


@pytest.mark.parametrize("use_cpu", [True, False])  # without it, Accelerate takes each CPU rank for the only one
@on_ranks(4)
def test_each_rank_reads_its_rows_nothing_wraps_the_model_and_one_rank_logs(use_cpu, tmp_path):
    trainer = trainer_for("dp=2,tp=2", tmp_path, num_train_epochs=1, use_cpu=use_cpu)
    trainer.train_dataset = Counted(texts(12))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer.train()
    read = [None] * 4
    dist.all_gather_object(read, trainer.train_dataset.read)
    assert read[0] == read[1] and read[2] == read[3] and sorted(read[0] + read[2]) == list(range(12))
    assert len(read[0]) == 6 and trainer.state.global_step == 3
    assert trainer.model_wrapped is trainer.model and isinstance(trainer, Trainer)
    assert bool(printed.getvalue()) == (dist.get_rank() == 0)


class Weighted(Trainer):
    """A subclass as the Transformers manual shows one."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        weights = torch.linspace(1, 2, outputs.logits.shape[-1])
        loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), weights)
        return (loss, outputs) if return_outputs else loss


def test_a_subclass_keeps_its_own_loss(tmp_path):
    options = {"kind": Weighted, "num_train_epochs": 1}
    check_training("dp=2,tp=2", tmp_path, trained(None, tmp_path, **options), options, {})


@on_ranks(4)
def test_what_cannot_be_adapted_is_refused(tmp_path):
    with pytest.raises(ShardwiseError, match="takes the class"):
        shardwise.adapt(dict)
    with pytest.raises(ShardwiseError, match="leave fsdp"):
        trainer_for("dp=4", tmp_path, auto_find_batch_size=True)
    with pytest.raises(ShardwiseError, match="Pass model="):
        args = arguments(TrainingArguments, tmp_path, "dp=4")
        shardwise.adapt(Trainer)(args=args, model_init=lambda: model_for("dp=4"))


def halved(args):
    args = copy.deepcopy(args)
    args.per_device_train_batch_size //= 2
    return args


@on_ranks(4)
def test_a_trainers_arguments_give_another_trainer_the_same_batches(tmp_path):
    first = trainer_for("dp=2,tp=2", tmp_path)
    first.save_model(tmp_path)
    args, saved = first.args, torch.load(tmp_path / "training_args.bin", weights_only=False)
    assert saved.per_device_train_batch_size == 2
    assert yaml.safe_dump([args.per_device_train_batch_size]) == "- 4\n"
    assert type(pickle.loads(pickle.dumps(args)).per_device_train_batch_size) is int
    for remake, want in [
        (copy.copy, [4, 4]),
        (copy.deepcopy, [4, 4]),
        (dataclasses.replace, [4, 4]),
        (lambda args: dataclasses.replace(copy.deepcopy(args)), [4, 4]),
        (lambda _: saved, [4, 4]),
        (lambda args: pickle.loads(pickle.dumps(args)), [4, 4]),
        (halved, [2, 4]),
        (lambda _: dataclasses.replace(saved), [4, 4]),
        (functools.partial(dataclasses.replace, per_device_eval_batch_size=3), [4, 6]),
    ]:
        second = shardwise.adapt(Trainer)(model_for("dp=2,tp=2"), remake(args), collate, texts(13), texts(7))
        loaders = second.get_train_dataloader(), second.get_eval_dataloader()
        assert [len(next(iter(loader))["labels"]) for loader in loaders] == want


@on_ranks(4)
def test_a_subclass_may_assign_the_arguments_again(tmp_path):
    class Own(shardwise.adapt(Trainer)):
        def __init__(self, model, args, *rest):
            super().__init__(model, args, *rest)
            self.args = args

    args = arguments(TrainingArguments, tmp_path, "dp=2,tp=2")
    trainer = Own(model_for("dp=2,tp=2"), args, collate, texts(13), texts(7))
    assert len(next(iter(trainer.get_eval_dataloader()))["labels"]) == 4
    assert (trainer.args.world_size, args.per_device_eval_batch_size) == (1, 2)


def trained_after_changes(layout, folder):
    args = arguments(TrainingArguments, folder, layout, eval_strategy="epoch")
    trainer = class_for(layout, Trainer)(model_for(layout), args, collate, texts(13), texts(7))
    args.num_train_epochs, args.learning_rate, args.weight_decay = 1, 0.03, 0.1
    args.per_device_eval_batch_size //= 2
    trainer.args.weight_decay = 0.5  # the last change counts
    trainer.create_optimizer()
    trainer.train()
    return outcome(trainer) | {"batches": len(trainer.get_eval_dataloader())}


@on_ranks(4)
def check_changes(folder, want):
    assert_same_outcome(trained_after_changes("dp=2,tp=2", folder), want)


def test_later_changes_to_the_callers_arguments_count(tmp_path):
    check_changes(tmp_path, trained_after_changes(None, tmp_path))


class OwnLoader(Trainer):
    rows = sampler = None

    def get_train_dataloader(self):
        rows = self.rows or self.args.train_batch_size
        loader = torch.utils.data.DataLoader(self.train_dataset, rows, sampler=self.sampler, collate_fn=collate)
        return self.accelerator.prepare(loader)


@on_ranks(4)
def check_own_loader(folder, want):
    warnings.filterwarnings("error", "get_train_dataloader")
    trainer = trainer_for("dp=2,tp=2", folder, kind=OwnLoader, max_steps=1)
    trainer.train()
    assert_same_outcome(outcome(trainer), want)
    trainer.rows = 2
    with pytest.warns(UserWarning, match="trains on 2 rows and not on 4"):
        trainer.train()
    trainer.rows, trainer.sampler = None, torch.utils.data.DistributedSampler(trainer.train_dataset)
    with pytest.raises(ShardwiseError, match="no DistributedSampler"):
        trainer.train()


def test_a_subclasses_loader_makes_whole_batches(tmp_path):
    check_own_loader(tmp_path, trained(None, tmp_path, kind=OwnLoader, max_steps=1))


@on_ranks(4)
def test_the_arguments_are_those_of_one_process_outside_training_too(tmp_path):
    args = trainer_for("dp=2,tp=2", tmp_path).args
    assert args.train_batch_size * args.world_size == 4 and args.should_save == (dist.get_rank() == 0)
    with args.main_process_first():
        if dist.get_rank() == 0:
            time.sleep(0.2)
            (tmp_path / "cache").touch()
        assert (tmp_path / "cache").exists()
    assert b"shardwise" not in pickle.dumps(args).replace(bytes(tmp_path), b"")
