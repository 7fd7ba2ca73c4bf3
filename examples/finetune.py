"""Fine-tunes a pretrained language model with its weights sharded over CPU ranks, and again in one process.

    python examples/finetune.py [--text FILE] [--ranks 2] [--steps 8]

The model's code and the training loop are the same in both runs. The exit status is 1 if the losses differ.
"""

import argparse
import codecs
import math
import pathlib
import resource
import statistics
import sys
import time

import torch
import transformers
from torch import nn

import shardwise

TOLERANCE = 1e-3  # sums are taken in another order, and training amplifies the rounding
TEXT_LIMIT = 64 << 20


def train(name, batches, ranks):
    """Runs on each rank. Returns the losses, the time of a step, and the peak memory in bytes."""
    transformers.logging.disable_progress_bar()
    mesh = shardwise.init_device_mesh("cpu", (ranks,), mesh_dim_names=("tp",))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if ranks > 1:
        model = shardwise.parallelize(model, mesh)

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses, seconds = [], []
    for step, ids in enumerate(batches, 1):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        if mesh.get_rank() == 0:
            print(f"  step {step}/{len(batches)}: loss {losses[-1]:.4f}", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return losses, statistics.median(seconds), peak


def read_text(path):
    """UTF-8, or UTF-16 with a byte order mark, with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(TEXT_LIMIT + 1)
        if len(data) > TEXT_LIMIT:
            sys.exit(f"{path} is larger than {TEXT_LIMIT >> 20} MiB. Pass a part of it.")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} holds NUL bytes, so it is binary, or UTF-16 without a byte order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def make_batches(text, name, steps, rows=2, length=64):
    """Consecutive windows of the text, from the start again when it runs out."""
    needed = steps * rows * length
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(text[: 32 * needed], verbose=False).input_ids)
    if len(ids) < 2:
        sys.exit(f"The text has {len(ids)} tokens, and training needs at least 2.")
    return ids.repeat(math.ceil(needed / len(ids)))[:needed].view(steps, rows, length)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", type=pathlib.Path, default=pathlib.Path(__file__).with_name("lighthouse.txt"))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    if options.ranks < 2 or options.steps < 1:
        parser.error("--ranks must be at least 2, and --steps at least 1")
    batches = make_batches(read_text(options.text), options.model, options.steps)

    runs = {}
    for label, ranks in (("one process", 1), (f"{options.ranks} ranks", options.ranks)):
        print(f"Training {options.model}: {label}", flush=True)
        runs[label] = shardwise.spawn(train, ranks, options.model, batches, ranks)

    def row(title, cell):
        print(f"{title:<22}" + "".join(f"{cell(results):>14}" for results in runs.values()))

    print(f"\n{'':<22}" + "".join(f"{label:>14}" for label in runs))
    for step in range(options.steps):
        row(f"loss at step {step + 1}", lambda results, step=step: f"{results[0][0][step]:.5f}")
    row("time per step", lambda results: f"{results[0][1]:.2f} s")
    row("peak memory per rank", lambda results: f"{max(peak for *_, peak in results) / 2**20:,.0f} MiB")

    single, sharded = (results[0][0] for results in runs.values())
    if not all(math.isclose(a, b, rel_tol=TOLERANCE, abs_tol=TOLERANCE / 10) for a, b in zip(single, sharded)):
        sys.exit("The losses differ.")
    print(f"The losses are equal, to within {max(abs(a - b) for a, b in zip(single, sharded)):.1e}.")


if __name__ == "__main__":
    main()
