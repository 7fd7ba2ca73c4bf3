"""Writes the last section of docs/operators.md from a sweep: `python -m tests.operator_page`."""

import textwrap
from pathlib import Path

import torch

import shardwise
from tests.operator_sweep import sweep

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARKER = "<!-- From here on the page is generated: python -m tests.operator_page -->\n"
RANKS = 2
VERSION = "torch {}.{}".format(*torch.__version__.split("."))


def share_with_a_rule(gathers):
    return sum(not operators for operators in gathers.values()) / len(gathers)


def generated(gathers):
    gathering = {name: operators for name, operators in sorted(gathers.items()) if operators}
    summary = (
        f"The tests run {len(gathers)} entries of PyTorch's operator database ({VERSION}) on sharded float32 samples. "
        f"{len(gathers) - len(gathering)} of them, **{share_with_a_rule(gathers):.1%}**, have a rule or decompose into "
        "operators that do. These gather, for some or all of their samples:"
    )
    rows = [f"| `{name}` | {', '.join(f'`{op}`' for op in operators)} |" for name, operators in gathering.items()]
    return "\n".join(["", textwrap.fill(summary, 120), "", "| Entry | Operator that gathers |", "|---|---|", *rows, ""])


def _sweep():
    return sweep(shardwise.init_device_mesh("cpu", (RANKS,)))


if __name__ == "__main__":
    report = shardwise.spawn(_sweep, RANKS)[0]
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + generated(report.gathers))
    print(*report.failures, f"{len(report.failures)} trials failed", sep="\n")
