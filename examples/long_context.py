"""Takes the gradient of a small Llama on one long text that is cut over CPU ranks, and again in one process.

    python examples/long_context.py [--ranks 2] [--length 4096]

The exit status is 1 if the losses or the gradients' norms differ.
"""

import argparse
import math
import sys

import torch
import transformers

import shardwise


def measure(length, ranks):
    """Runs on each rank. Returns the loss, the gradient's norm, and the bytes that autograd kept for backward."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    if ranks > 1:
        mesh = shardwise.init_device_mesh("cpu", (ranks,), mesh_dim_names=("cp",))
        model = shardwise.parallelize(model, mesh)

    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    ids = torch.randint(64, (1, length))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item(), sum(saved.values())


def main():
    parser = argparse.ArgumentParser(description="Takes the gradient of a small Llama on a text that is cut.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--length", type=int, default=4096)
    options = parser.parse_args()
    alone, cut = measure(options.length, 1), shardwise.spawn(measure, options.ranks, options.length, options.ranks)[0]
    for name, (loss, norm, saved) in (("one process", alone), (f"{options.ranks} ranks", cut)):
        print(f"{name:12} loss {loss:.5f}, gradient norm {norm:.5f}, {saved:,} bytes saved for backward on a rank")
    return int(not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(alone[:2], cut[:2])))


if __name__ == "__main__":
    sys.exit(main())
