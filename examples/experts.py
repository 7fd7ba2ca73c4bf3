"""Trains a small Mixtral with its experts spread over CPU ranks, and again in one process.

    python examples/experts.py [--ranks 2] [--steps 5]

The exit status is 1 if the losses differ.
"""

import argparse
import sys

import torch
import transformers

import shardwise


def train(steps, ranks):
    """Runs on each rank. Returns the losses, and the bytes of parameters that the rank holds."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=8)
    model = transformers.MixtralForCausalLM(config)
    held = sum(parameter.nbytes for parameter in model.parameters())
    if ranks > 1:
        mesh = shardwise.init_device_mesh("cpu", (ranks,), mesh_dim_names=("ep",))
        model = shardwise.parallelize(model, mesh)
        held = max(model.parallel_plan.bytes_per_rank)

    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True), []
    for _ in range(steps):
        ids = (torch.randint(64, (8, 1)) + torch.arange(16)) % 64  # counting, from any start
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, held


def main():
    parser = argparse.ArgumentParser(description="Trains a small Mixtral with its experts spread over ranks.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    runs = {
        "one process": train(options.steps, 1),
        f"{options.ranks} ranks": shardwise.spawn(train, options.ranks, options.steps, options.ranks)[0],
    }
    for name, (losses, held) in runs.items():
        print(f"{name:12} {held:9,} bytes of parameters on a rank, losses", *(f"{loss:.4f}" for loss in losses))
    return int(not torch.allclose(*(torch.tensor(losses) for losses, _ in runs.values()), rtol=1e-3))


if __name__ == "__main__":
    sys.exit(main())
