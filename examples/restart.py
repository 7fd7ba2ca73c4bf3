"""Training that survives a killed rank: torchrun starts the job again, and it resumes from the last checkpoint.

    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/restart.py /tmp/unbroken
    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/restart.py /tmp/broken --kill-at 13

Both end with the same weights, bit for bit.
"""

import argparse
import hashlib
import os
import signal

import torch
from torch import nn

import shardwise

STEPS, SAVE_EVERY = 20, 5


def main():
    parser = argparse.ArgumentParser(description="Training that survives a killed rank.")
    parser.add_argument("folder", help="where to keep the checkpoint")
    parser.add_argument("--kill-at", type=int, help="the step at which the last rank dies, on the first attempt")
    options = parser.parse_args()
    mesh = shardwise.init_device_mesh("cpu", (int(os.environ.get("WORLD_SIZE", 1)),))
    say = print if mesh.get_rank() == 0 else lambda *_, **__: None

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 33), nn.GELU(), nn.Dropout(0.1), nn.Linear(33, 1))
    shardwise.fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    torch.manual_seed(1 + mesh.get_rank())  # each rank draws its own batches

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if os.path.exists(options.folder):  # the first save makes the folder appear, whole
        shardwise.load(state, options.folder)
        say(f"Resuming after step {state['step']}", flush=True)

    while state["step"] < STEPS:
        is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        if state["step"] == options.kill_at and is_first_attempt and mesh.get_rank() == mesh.size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        batch = torch.randn(16, 8)
        loss = (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        state["step"] += 1
        if state["step"] % SAVE_EVERY == 0:
            shardwise.save(state, options.folder)
            say(f"Saved step {state['step']}, loss {loss.item():.4f}", flush=True)

    weights = shardwise.full_state_dict(model)
    say("Final weights:", hashlib.sha256(b"".join(w.numpy().tobytes() for w in weights.values())).hexdigest()[:16])


if __name__ == "__main__":
    main()
