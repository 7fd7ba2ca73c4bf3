"""Trainers that were not adapted."""

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch import nn
from transformers import Trainer, TrainingArguments

import shardwise
from shardwise import ColwiseParallel, RowwiseParallel, ShardwiseError
from tests.integrations.test_accelerate import new_accelerator
from tests.integrations.trainers import arguments, collate, model_for, outcome, texts
from tests.oracle import same
from tests.ranks import on_ranks

STYLES = {"model.layers.*.mlp.up_proj": ColwiseParallel(), "model.layers.*.mlp.down_proj": RowwiseParallel()}


def stock_trainer(model, folder, data, layout="dp=4", **options):
    args = arguments(TrainingArguments, folder, layout, num_train_epochs=2, **options)
    return Trainer(model, args, train_dataset=data, eval_dataset=data, data_collator=collate)


@on_ranks(4)
def check_fully_shard(folder, want):
    for resume in (None, str(folder / "checkpoint-3")):
        trainer = stock_trainer(model_for("fully_shard"), folder, texts(8), save_strategy="steps", save_steps=3)
        trainer.train(resume)
        same(outcome(trainer)["weights"], want)
        dist.barrier()
    trainer.save_model(folder / "final")


def test_a_fully_sharded_model_trains_resumes_and_saves(tmp_path):
    trainer = stock_trainer(model_for(None), tmp_path, texts(8), layout=None)
    trainer.train()
    check_fully_shard(tmp_path, want := outcome(trainer)["weights"])
    same(dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict()), want)


@pytest.mark.parametrize("layout", ["dp=4", "tp=4", "styles"])
@pytest.mark.parametrize("method", ["train", "evaluate"])
@on_ranks(4)
def test_ranks_that_share_a_batch_and_get_their_own_raise_however_late(mesh, layout, method, tmp_path):
    model = shardwise.parallelize_module(model_for(None), mesh, STYLES) if layout == "styles" else model_for(layout)
    trainer = stock_trainer(model, tmp_path, texts(1) * 16 + texts(4), train_sampling_strategy="sequential")
    with pytest.raises(ShardwiseError, match=r"shardwise\.adapt"):
        getattr(trainer, method)()
    assert trainer.state.global_step == (4 if method == "train" else 0)


@on_ranks(2, 2)
def test_ddp_does_not_pass_for_averaging_sharded_gradients(mesh):
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = shardwise.parallelize_module(nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2)), mesh["tp"], plan)
    model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    with pytest.raises(ShardwiseError, match="another batch"):
        model(torch.full((1, 2), 1.0 * mesh.get_local_rank("dp")))


@on_ranks(4)
def test_a_save_that_nobody_could_load_fails_when_it_is_made(tmp_path):
    accelerator = new_accelerator(Accelerator)
    model = accelerator.prepare(model_for("fully_shard"))
    saves = (accelerator.save_state, lambda path: accelerator.save_model(model, path))
    for save in (*saves, lambda path: accelerator.save({"weights": model.state_dict()}, path / "file")):
        with pytest.raises(ShardwiseError, match=r"shardwise\.adapt"):
            save(tmp_path)
    assert not list(tmp_path.iterdir())
