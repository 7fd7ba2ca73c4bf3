"""Wording that messages and reports share."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any


def table(rows: Sequence[Sequence[str]], numbers: Collection[int] = ()) -> str:
    """Aligns the columns: those in `numbers` to the right, the others to the left."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]

    def line(row: Sequence[str]) -> str:
        padded = [(cell.rjust if i in numbers else cell.ljust)(widths[i]) for i, cell in enumerate(row)]
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, cells))


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey and XML forbids."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[object], most: int = 8) -> str:
    """Such as `'a', 'b' and 3 more`."""
    shown = ", ".join(map(repr, items[:most])) or "none"
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def show_type(tensor: Any) -> str:
    """Such as `float32[2, 3]`, for anything with a dtype and a shape."""
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 0, 1, 3"."""
    names = [str(rank) for rank in ranks]
    shown = names if len(names) <= 16 else [*names[:15], f"... {names[-1]} ({len(names)} in all)"]
    return f"rank{'s' * (len(names) != 1)} {', '.join(shown)}"


def name_of(function: Any) -> str:
    return getattr(function, "__name__", str(function))


def show_operand(tensor: Any) -> str:
    """Its type, and its placements if it is distributed."""
    kind = show_type(tensor)
    return f"{kind} as {list(tensor.placements)}" if hasattr(tensor, "placements") else f"plain {kind}"
