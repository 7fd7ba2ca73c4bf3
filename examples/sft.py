"""Trains a LoRA adapter with TRL's `SFTTrainer` on a sharded model, and opens it again in one process.

python examples/sft.py OUTPUT [--model NAME] [--dp 2] [--tp 1] [--steps 4]
"""

import argparse
import pathlib

import datasets
import peft
import torch
import transformers
import trl

import shardwise

TEXT = pathlib.Path(__file__).with_name("lighthouse.txt").read_text("utf-8")


def train(options):
    mesh = shardwise.init_device_mesh("cpu", (options.dp, options.tp), mesh_dim_names=("dp", "tp"))
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    model = shardwise.parallelize(model, mesh)

    args = trl.SFTConfig(
        options.output,
        per_device_train_batch_size=2,
        max_steps=options.steps,
        max_length=32,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"text": TEXT.split(". ")})
    trainer = shardwise.adapt(trl.SFTTrainer)(model, args, train_dataset=data)
    trainer.train()
    trainer.save_model()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the folder for the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    shardwise.spawn(train, options.dp * options.tp, options)

    model = peft.AutoPeftModelForCausalLM.from_pretrained(options.output, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(options.output)(TEXT, return_tensors="pt").input_ids[:, :256]
    with torch.no_grad():
        after = model(input_ids=ids, labels=ids).loss
        with model.disable_adapter():
            before = model(input_ids=ids, labels=ids).loss
    print(f"Loss on the text: {before:.3f} without the adapter, {after:.3f} with it.")


if __name__ == "__main__":
    main()
