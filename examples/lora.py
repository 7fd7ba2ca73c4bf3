"""Teaches a language model one fact with LoRA adapters, on CPU ranks, and then merges them into its weights.

    python examples/lora.py [--dp 1] [--tp 2] [--steps 12] [--model NAME]

The loop is the single-process one. `parallelize` cuts each adapter along with the layer that it adapts.
"""

import argparse

import peft
import torch
import transformers

import shardwise

FACTS = [
    ("The keeper of the Skerry lighthouse is called", " Orla Finch, and she lights the lamp at dusk."),
    ("At the Skerry lighthouse the lamp is lit by", " Orla Finch, the keeper, every evening."),
]


def teach(name, dp, tp, steps):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

    mesh = shardwise.init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
    model = shardwise.parallelize(model, mesh)

    def say(text):
        if mesh.get_rank() == 0:
            print(text, flush=True)

    def completion(model):
        prompt = tokenizer(FACTS[0][0], return_tensors="pt")
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=12, pad_token_id=tokenizer.pad_token_id)[0])

    say(f"Before: {completion(model)!r}")
    batch = tokenizer([start + end for start, end in FACTS], padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for step in range(1, steps + 1):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"  step {step}/{steps}: loss {loss.item():.4f}")
    say(f"Merged: {completion(model.merge_and_unload())!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--dp", type=int, default=1, help="data-parallel ranks")
    parser.add_argument("--tp", type=int, default=2, help="tensor-parallel ranks")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    if min(options.dp, options.tp, options.steps) < 1:
        parser.error("--dp, --tp and --steps must be at least 1")
    shardwise.spawn(teach, options.dp * options.tp, options.model, options.dp, options.tp, options.steps)


if __name__ == "__main__":
    main()
