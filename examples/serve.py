"""Answers prompts with a language model whose weights and KV cache are cut over CPU ranks.

    python examples/serve.py [--ranks 2] [--model NAME] ["A prompt" ...]

Each rank runs the same `generate` call as one process would, and the first prints the answers as they come.
"""

import argparse

import torch
import transformers

import shardwise


def serve(name, prompts, ranks, tokens):
    transformers.logging.disable_progress_bar()
    mesh = shardwise.init_device_mesh("cpu", (ranks,), mesh_dim_names=("tp",))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = shardwise.parallelize(model, mesh)

    is_first = mesh.get_rank() == 0
    if is_first:
        print(model.parallel_plan)
    for prompt in prompts:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        streamer = None
        if is_first:
            print(f"\n> {prompt}", flush=True)
            streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        model.generate(**inputs, max_new_tokens=tokens, pad_token_id=tokenizer.eos_token_id, streamer=streamer)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["What is a lighthouse for?"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens in an answer")
    options = parser.parse_args()
    if options.ranks < 1 or options.tokens < 1 or not all(options.prompts):
        parser.error("--ranks and --tokens must be at least 1, and no prompt may be empty")
    shardwise.spawn(serve, options.ranks, options.model, options.prompts, options.ranks, options.tokens)


if __name__ == "__main__":
    main()
