"""Fine-tunes with `transformers.Trainer` on 2 ranks, stops halfway, and resumes on another mesh.

    python examples/trainer.py OUTPUT [--model NAME] [--steps 4]

The saved folder is then opened by plain `from_pretrained`, and compared with an unbroken run in one process.
"""

import argparse
import pathlib

import torch
import transformers

import shardwise

ROWS = 4  # of a batch


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def train(options, folder, axis=None, stop_at=None, resume=False):
    """With the 2 ranks along `axis`, or without one in a single process."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if axis:
        model = shardwise.parallelize(model, shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,)))

    sentences = pathlib.Path(__file__).with_name("lighthouse.txt").read_text("utf-8").split(". ")
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=ROWS // 2 if axis == "dp" else ROWS,
        max_steps=options.steps,
        adam_epsilon=1e-6,  # a smaller one turns the rounding of a gradient near zero into a whole step
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = shardwise.adapt(transformers.Trainer)(
        model,
        args,
        train_dataset=[tokenizer(sentence, truncation=True, max_length=24) for sentence in sentences],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[StopAt(stop_at)],
    )
    trainer.train(resume_from_checkpoint=resume)
    if stop_at is None:
        trainer.save_model()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=pathlib.Path, help="a new folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    sharded, single = options.output / "sharded", options.output / "single"

    print("Data parallel, for half of the steps:")
    shardwise.spawn(train, 2, options, sharded, "dp", options.steps // 2)
    print("Resumed, tensor parallel:")
    shardwise.spawn(train, 2, options, sharded, "tp", None, True)
    print("One process:")
    train(options, single)

    got, want, start = (
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).state_dict()
        for source in (sharded, single, options.model)
    )
    torch.testing.assert_close(got, want)
    moved, apart = (max((want[key] - other[key]).abs().max().item() for key in want) for other in (start, got))
    print(f"Training moved the weights by up to {moved:.1e}. The two runs are equal, to within {apart:.1e}.")


if __name__ == "__main__":
    main()
