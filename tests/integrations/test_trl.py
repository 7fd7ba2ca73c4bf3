import contextlib
import random

import datasets
import pytest
import torch.distributed as dist
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

from shardwise import ShardwiseError
from tests.integrations.common import lora
from tests.integrations.trainers import arguments, assert_same_outcome, class_for, model_for, outcome
from tests.models import zoo
from tests.oracle import same
from tests.ranks import on_ranks

WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, zoo.VOCABULARY))]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def dataset(*columns, rows=10):
    draw = random.Random(0)
    sentences = [
        ["".join(f" {w}" for w in draw.choices(WORDS[3:], k=draw.randint(2, 6))) for _ in range(rows)] for _ in columns
    ]
    return datasets.Dataset.from_dict(dict(zip(columns, sentences)))


def low_words(completions, **_):
    return [sum(word < "w3" for word in text.split()) / 4 for text in completions]


def trainer_for(method, layout, folder, adapter=None, **options):
    model = model_for(layout, wrap=lora if adapter == "before" else lambda model: model)
    extra = {"processing_class": tokenizer()}
    if adapter == "after":
        import peft

        extra["peft_config"] = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"])
    if method == "SFT":
        data = dataset("prompt", "completion")
    elif method in ("DPO", "KTO"):
        data = dataset("prompt", "chosen", "rejected")
        extra["ref_model"] = None if adapter else model_for(layout)
    else:
        data, extra["reward_funcs"] = dataset("prompt"), low_words
        options = {"num_generations": 2, "max_completion_length": 4, "max_steps": 3} | options
    args = arguments(getattr(trl, f"{method}Config"), folder, layout, **{"num_train_epochs": 1} | options)
    kind = class_for(layout, getattr(trl, f"{method}Trainer"))
    return kind(model=model, args=args, train_dataset=data, eval_dataset=data.select(range(6)), **extra)


def trained(method, layout, folder, options):
    trainer = trainer_for(method, layout, folder, **options)
    trainer.train()
    trainer.evaluate()
    trainer.save_model(folder / "final")
    return outcome(trainer)


@on_ranks(4)
def check(method, layout, folder, options, want):
    assert_same_outcome(trained(method, layout, folder, options), want)


@pytest.mark.parametrize(
    ("method", "layout", "options"),
    [
        ("SFT", "dp=2,tp=2", {"gradient_accumulation_steps": 2}),
        ("SFT", "pp=2,dp=2", {"adapter": "after"}),
        ("SFT", "fully_shard", {"loss_type": "nll"}),
        ("SFT", "dp=4", {"packing": True, "max_length": 16}),
        ("SFT", "dp=2,tp=2", {"adapter": "before"}),
        ("SFT", "dp=2,tp=2", {"adapter": "after"}),
        ("SFT", "fully_shard", {"adapter": "after"}),
        ("DPO", "dp=2,tp=2", {"gradient_accumulation_steps": 2}),
        ("DPO", "fully_shard", {"adapter": "before", "precompute_ref_log_probs": True}),
        ("KTO", "dp=2,tp=2", {}),
        ("GRPO", "dp=2,tp=2", {"gradient_accumulation_steps": 2}),
        ("GRPO", "tp=4", {"generation_batch_size": 16}),
        ("GRPO", "fully_shard", {"adapter": "before", "beta": 0.1, "num_iterations": 2}),
        ("RLOO", "dp=4", {"beta": 0.0}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_training_and_the_saved_model_equal_one_process(method, layout, options, tmp_path):
    from safetensors.torch import load_file

    want = trained(method, None, tmp_path / "plain", options)
    assert all(row["grad_norm"] > 0 for row in want["logs"][:1])
    check(method, layout, tmp_path / "ours", options, want)
    name = "adapter_model.safetensors" if "adapter" in options else "model.safetensors"
    same(*(load_file(tmp_path / run / "final" / name) for run in ("ours", "plain")))


def test_the_first_ranks_rewards_count(tmp_path):
    @on_ranks(4)
    def with_a_fickle_judge(want):
        trainer = trainer_for("GRPO", "dp=2,tp=2", tmp_path, max_steps=1)
        trainer.reward_funcs = [lambda **given: [x ** (1 + dist.get_rank()) for x in low_words(**given)]]
        trainer.train()
        same(outcome(trainer)["weights"], want["weights"])
        with pytest.raises(ShardwiseError, match="multiple of num_generations=8"):
            trainer_for("GRPO", "dp=2,tp=2", tmp_path, num_generations=8)

    trainer = trainer_for("GRPO", None, tmp_path, max_steps=1)
    trainer.train()
    with_a_fickle_judge(outcome(trainer))


@on_ranks(4)
def test_a_trainer_may_make_or_convert_its_arguments(tmp_path):
    given = arguments(transformers.TrainingArguments, tmp_path, "dp=2,tp=2", num_train_epochs=1)
    data = {"train_dataset": dataset("text"), "processing_class": tokenizer()}
    trainer = class_for("dp=2,tp=2", trl.SFTTrainer)(model_for("dp=2,tp=2"), given, **data)
    assert (trainer.train().global_step, given.per_device_train_batch_size) == (3, 2)
    assert trainer.is_world_process_zero() == (dist.get_rank() == 0)
    with contextlib.chdir(tmp_path):
        assert class_for("dp=4", transformers.Trainer)(model_for("dp=4")).args.train_batch_size == 4 * 8
