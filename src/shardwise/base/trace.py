"""`trace()`: a record of the collectives that a piece of code makes."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from shardwise.base.text import counted, show_bytes, table

_ROWS_SHOWN = 200


@dataclass(slots=True)
class Collective:
    """One collective, as this rank saw it. Also a "send" or "recv" between two stages of a pipeline.

    Attributes:
        bytes_received: The payload that had to come from other ranks, whatever the transport. For an all-reduce that
            is what a reduce-scatter and an all-gather bring: 2 (n - 1) / n of the tensor, on n ranks.
        axes: The mesh axes along which `ranks` differ, by name, or by number if they have none.
        seconds: The host's time in the call, waiting for other ranks included.
        module, line: The innermost module, and the user's "file:line". In backward, those of the forward.
        cause: The operator, or the function or feature of ours, that communicated.
        asked: False if an operator communicated by its own choice, in forward or for its gradient.
        fallback: The operator has no rule, so it gathers its operands.
        subject: Equal among the all-gathers of one unchanged DTensor, and None for other collectives.
        bytes_sent: The payload of a "send", which receives nothing. 0 for any other kind.
    """

    kind: str
    bytes_received: int
    ranks: tuple[int, ...]
    axes: tuple[str, ...] = ()
    seconds: float = field(default=0.0, compare=False)
    backward: bool = False
    module: str = ""
    line: str = ""
    cause: str = ""
    asked: bool = True
    fallback: bool = False
    subject: int | None = field(default=None, compare=False, repr=False)
    bytes_sent: int = 0

    @property
    def axis(self) -> str:
        """`axes` in a word, such as "dp+tp"."""
        return "+".join(self.axes) or counted(len(self.ranks), "rank")


class Site:
    """A place in the program that communicates. This one knows nothing about itself."""

    def collective(self, kind: str, bytes_received: int, ranks: tuple[int, ...]) -> Collective:
        return Collective(kind, bytes_received, ranks)


# Called only while a trace is on. `debug.sites` puts one here that knows modules, meshes and DTensors.
find_site: Callable[[], Site] = Site


@dataclass(eq=False, repr=False)
class Trace:
    """The collectives of this process, in program order. Prints as a table."""

    collectives: list[Collective] = field(default_factory=list)

    @property
    def bytes_received(self) -> int:
        return sum(collective.bytes_received for collective in self.collectives)

    @property
    def bytes_by_axis(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for collective in self.collectives:
            totals[collective.axis] += collective.bytes_received
        return dict(totals)

    def table(self, rows: int | None = None) -> str:
        """A row for each collective, or for the first `rows`; then the totals, and what looks wasteful."""
        if not self.collectives:
            return "No collectives."
        shown = self.collectives[:rows]
        header = ("#", "kind", "axis", "bytes", "time", "pass", "asked", "cause", "module", "line")
        lines = [table([header, *(_row(number, each) for number, each in enumerate(shown))], numbers=(0, 3, 4))]
        if hidden := len(self.collectives) - len(shown):
            lines.append(f"... and {hidden:,} more, which .table() shows.")
        by_axis = ", ".join(f"{axis}: {show_bytes(size)}" for axis, size in self.bytes_by_axis.items())
        seconds = _show_seconds(sum(collective.seconds for collective in self.collectives))
        total = f"{counted(len(self.collectives), 'collective')}, {seconds}, {show_bytes(self.bytes_received)} received"
        return "\n".join([*lines, table([[f"{total} ({by_axis})."], *([hint] for hint in self.hints())])])

    def hints(self) -> list[str]:
        """The gather fallbacks, and the tensors that were gathered again though they had not changed."""
        fallbacks: dict[tuple[str, str], list[int]] = {}
        gathers: dict[int, list[Collective]] = {}
        for each in self.collectives:
            if each.fallback:
                fallbacks.setdefault((each.cause, each.line), []).append(each.bytes_received)
            if each.subject is not None:
                gathers.setdefault(each.subject, []).append(each)
        hints = [
            f"Gather fallback: {cause} at {_short(line)} has no sharding rule, which cost {show_bytes(sum(sizes))}. "
            "shardwise.register_rule can give it one."
            for (cause, line), sizes in fallbacks.items()
        ]
        return hints + list(dict.fromkeys(_repeated(same) for same in gathers.values() if len(same) > 1))

    def __repr__(self) -> str:
        return self.table(_ROWS_SHOWN)


def _repeated(gathers: list[Collective]) -> str:
    lines = ", ".join(dict.fromkeys(_short(gather.line) for gather in gathers))
    wasted = show_bytes(sum(gather.bytes_received for gather in gathers[1:]))
    return (
        f"Repeated gather: one unchanged tensor was gathered {len(gathers)} times, at {lines}. "
        f"Redistributing it once and keeping the result would save {wasted}."
    )


def _row(number: int, each: Collective) -> tuple[str, ...]:
    sizes = show_bytes(each.bytes_received or each.bytes_sent), _show_seconds(each.seconds)
    cause = each.cause + (" (no rule)" if each.fallback else "")
    why = "backward" if each.backward else "forward", "yes" if each.asked else "no", cause or "-"
    return str(number), each.kind, each.axis, *sizes, *why, each.module or "-", _short(each.line)


def _show_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _short(line: str) -> str:
    return os.path.basename(line) or "-"


# Per process, not per thread: autograd runs an accelerator's backward on threads of its own.
active: list[Trace] = []


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Records every collective that this rank makes inside the block, backward included. Traces nest.

    Barriers and short control messages, such as the shapes that `from_local` exchanges, are not recorded. A collective
    in backward names the forward's line only if the forward was traced too. When FSDP prefetches a block, `module` is
    the one that was running at the time. In compiled code the cause is "compiled code", `asked` is false, and the mesh
    dim is named only if all meshes of the process agree on its name.
    """
    record = Trace()
    active.append(record)
    try:
        yield record
    finally:
        active.remove(record)
