"""On GPUs: the time added to each operator, and a Llama's training step and decoding. It needs only torch."""

import argparse
import copy
import functools

import torch
import torch.distributed.fsdp as peer_fsdp
import torch.distributed.tensor as peer
import torch.distributed.tensor.parallel as peer_styles
import torch.nn.functional as F
from torch import nn

import shardwise
from benchmarks import devices, dispatch
from benchmarks.timing import print_table, race

RANKS = 2
HEAD = 64
NEW_TOKENS = 16


def rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x, rotation, cache):
        h = self.norms[0](x)
        q, k, v = (layer(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = rotated(q, *rotation), rotated(k, *rotation)
        if cache:
            k, v = (torch.cat(pair, 2) for pair in zip(cache, (k, v)))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=not cache)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h)), (k, v)


class Llama(nn.Module):
    def __init__(self, width, depth, vocabulary=8192):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.blocks, self.norm = nn.ModuleList(Block(width) for _ in range(depth)), nn.RMSNorm(width)

    def forward(self, ids, caches=None, start=0):
        x = self.embed(ids)
        speeds = 1e4 ** -torch.linspace(0, 1, HEAD // 2, device=x.device).repeat(2)
        angles = torch.arange(start, start + ids.shape[1], device=x.device)[:, None] * speeds
        rotation, kept = (angles.cos().to(x.dtype), angles.sin().to(x.dtype)), []
        for block, cache in zip(self.blocks, caches or [None] * len(self.blocks)):
            x, cache = block(x, rotation, cache)
            kept.append(cache)
        return self.head(self.norm(x)), kept


def with_styles(styles, mesh, model):
    plan = {f"blocks.*.{name}": styles.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"blocks.*.{name}": styles.RowwiseParallel() for name in ("o", "down")}
    return styles.parallelize_module(model, mesh, plan)


def with_fsdp(api, mesh, model):
    for module in (*model.blocks, model):
        api.fully_shard(module, mesh=mesh)
    return model


def trainer(model, ids, losses):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)  # PyTorch cannot mix plain and sharded

    def step():
        loss = F.cross_entropy(model(ids)[0].flatten(0, 1).float(), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    return step


@torch.no_grad()
def decode(model, prompt):
    ids, caches, start = prompt, None, 0
    for _ in range(NEW_TOKENS):
        logits, caches = model(ids, caches, start)
        ids, start = logits[:, -1:].argmax(-1), start + ids.shape[1]


def measure(device_type, width, depth, length):
    devices.share_if_too_few(device_type)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh = shardwise.init_device_mesh(device_type, (RANKS,))
    theirs, timed = peer.init_device_mesh(device_type, (RANKS,)), functools.partial(race, device=mesh.device)
    operators = dispatch.single_operators(mesh.device)
    model = Llama(width, depth).to(mesh.device, torch.float32 if device_type == "cpu" else torch.bfloat16)
    ids, rows = torch.randint(8192, (4, length)).to(mesh.device), []
    for name, ours, peers, lay_out in [
        ("tensor parallel", shardwise, peer_styles, with_styles),
        ("FSDP", shardwise, peer_fsdp, with_fsdp),
    ]:
        models = {"plain": copy.deepcopy(model), "ours": lay_out(ours, mesh, copy.deepcopy(model))}
        # PyTorch's FSDP needs collectives that Gloo lacks for CUDA tensors.
        if name != "FSDP" or device_type == "cpu" or mesh.group((0,)).transport == "accelerator":
            models["peer"] = lay_out(peers, theirs, copy.deepcopy(model))
        losses = {key: [] for key in models}
        times = timed({key: trainer(each, ids, losses[key]) for key, each in models.items()}, 2, 5)
        rows.append(row(f"{name}: training step", times, ", ".join(f"{own[-1]:.3f}" for own in losses.values())))
        if name != "FSDP":
            times = timed({key: functools.partial(decode, each, ids[:1, :8]) for key, each in models.items()}, 1, 5)
            rows.append(row(f"{name}: decoding, per token", {key: t / NEW_TOKENS for key, t in times.items()}, ""))
    return operators, rows, mesh.group((0,)).transport


def row(name, times, losses):
    shown = [f"{times[key] * 1e3:.2f}" if key in times else "-" for key in ("plain", "ours", "peer")]
    return [name, *shown, f"{times['peer'] / times['ours']:.2f}x" if "peer" in times else "-", losses]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, default in [("width", 1024), ("depth", 8), ("length", 512)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    operators, rows, transport = shardwise.spawn(measure, RANKS, *vars(options).values())[0]
    if options.device == "cuda":
        print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}. Ranks that share a GPU take turns on it.")
    print(f"torch {torch.__version__}, {RANKS} ranks, transport: {transport}")
    dispatch.print_added(operators)
    header = ["Milliseconds", "plain, on each rank", "Shardwise", "PyTorch", "speed-up", "last losses"]
    title = f"A Llama of width {options.width} and depth {options.depth}, 4 x {options.length} tokens"
    print_table(title, header, rows)


if __name__ == "__main__":
    main()
