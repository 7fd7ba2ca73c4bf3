"""What it costs to compare the ranks' collectives and histories, in a Llama's training step and decoding.

A host's speed drifts by more than that, so the unit of measurement is a pair of short neighbouring calls: one with the
checks and one without. One model serves both, since where its memory lies matters more than the checks do.
"""

import math
import os
import statistics
import time
from unittest import mock

import torch

import shardwise
from benchmarks.tensor_parallel import llama, trainer
from benchmarks.timing import on_two_ranks, print_table
from shardwise.base import modes  # run as a script, this file would send the ranks a copy of `modes.state`
from shardwise.tensor.dispatch import plan_cache

STEP_PAIRS, TOKEN_PAIRS = 300, 480
TOKENS = 24  # that one call of `generate` times. A multiple of 4, so that a position always has the same setting.


class Stopwatch:
    """Times laps with the checks on, off, off, on and so forth. Either goes first in half of the pairs."""

    def __init__(self):
        self.seconds, self._plans, self._start = {True: [], False: []}, {True: {}, False: {}}, None
        plan_cache.forget()

    def lap(self):
        self.stop()
        self._plans[modes.state.compares] = dict(plan_cache.entries)  # a plan remembers whether it makes histories
        modes.state.compares = sum(map(len, self.seconds.values())) % 4 in (0, 3)  # as SHARDWISE_COMPARE would
        plan_cache.forget()
        plan_cache.entries.update(self._plans[modes.state.compares])
        self._start = time.perf_counter()

    def stop(self):
        if self._start is not None:
            self.seconds[modes.state.compares].append(time.perf_counter() - self._start)
        self._start = None

    def row(self, pairs):
        """Of the last `pairs`: the median ratio, between the two order statistics that hold it with 95% confidence."""
        on, off = self.seconds[True][-pairs:], self.seconds[False][-pairs:]
        costs = sorted(with_checks / without - 1 for with_checks, without in zip(on, off))
        outside = int(pairs / 2 - 0.98 * math.sqrt(pairs))
        interval = f"{costs[outside - 1]:+.1%} to {costs[-outside]:+.1%}"
        return [f"{statistics.median(off) * 1e3:.1f} ms", f"{statistics.median(costs):+.1%}", interval]


def parallelized(axis, **options):
    modes.state.compares = True
    return shardwise.parallelize(llama(**options), shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,)))


def training(axis):
    """One layer makes for short steps. What the checks cost once in a step weighs more for that, not less."""
    step, watch = trainer(parallelized(axis, layers=1), torch.randint(3, 1024, (2, 64)), []), Stopwatch()
    for _ in range(4 + 2 * STEP_PAIRS):
        watch.lap()
        step()
    watch.stop()
    return [f"training step, `{axis}`", *watch.row(STEP_PAIRS)]


def decoding():
    model, prompt, watch = parallelized("tp").eval(), torch.randint(3, 1024, (1, 8)), Stopwatch()

    def at_each_token(ids, scores):
        watch.lap() if ids.shape[1] < prompt.shape[1] + TOKENS else watch.stop()
        return scores

    for _ in range(1 + 2 * TOKEN_PAIRS // TOKENS):
        lengths = {"min_new_tokens": TOKENS + 1, "max_new_tokens": TOKENS + 1}
        model.generate(prompt, do_sample=False, logits_processor=[at_each_token], **lengths)
    return ["decoded token, `tp`", *watch.row(TOKEN_PAIRS)]


def measure():
    return [training("tp"), training("dp"), decoding()]


def main():
    rows = []
    for transport in ("shm", "gloo"):
        with mock.patch.dict(os.environ, SHARDWISE_TRANSPORT=transport):
            rows += [[transport, *row] for row in on_two_ranks(measure)]
    title = "Comparing the ranks, on 2 ranks: a Llama of width 512, with AdamW on 2 x 64 tokens."
    print_table(title, ["transport", "work", "without checks", "cost", "95% interval"], rows)


if __name__ == "__main__":
    main()
