"""Drawing a grid of blocks: as plain text, for rich, and as SVG."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from shardwise.base.text import table
from shardwise.debug.blocks import Band, Block, Grid

_COLOURS = ("#9ecae9", "#ffbf79", "#a5dba0", "#f7a8a6", "#cbb8e6", "#f2e28b", "#94dcd4", "#d8bfa9")
_LEFT_OUT, _INK, _FAINT = "#eeeeee", "#1f2328", "#59636e"
# In pixels. A character of a monospace font is about 0.6 as wide as the font is high.
_FONT, _CHARACTER, _LINE, _MARGIN, _WIDTH, _HEIGHT = 13, 8, 20, 16, 480, 200


def as_text(grid: Grid) -> str:
    rows = [(_row_label(grid, row), *map(_bracketed, line)) for row, line in zip(grid.rows, grid.blocks)]
    return table(rows if grid.column_dim is None else [(_corner(grid), *(c.label for c in grid.columns)), *rows])


def _bracketed(block: Block) -> str:
    return block.label if block.colour is None else f"[{block.label}]"


def for_rich(grid: Grid, width: int) -> Any:
    from rich import box
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    drawn = Table(box=box.SQUARE, show_lines=True, show_header=grid.column_dim is not None, padding=0)
    drawn.add_column(Text(_corner(grid)), justify="right", no_wrap=True)
    is_tight = len(_corner(grid)) + 2 + sum(len(column.label) + 1 for column in grid.columns) > width
    for column in grid.columns:
        label = column.label.replace(":", ":\n") if is_tight else column.label
        drawn.add_column(Text(label), justify="center", overflow="fold")
    for row, line in zip(grid.rows, grid.blocks):
        cells = [
            Padding(Text(block.label, overflow="fold"), (0, 1), style=f"black on {_colour(block)}") for block in line
        ]
        drawn.add_row(Text(_row_label(grid, row)), *cells)
    return drawn


def as_svg(title: str, grid: Grid | None, notes: Sequence[str]) -> str:
    parts, right, bottom = [_text(title, _MARGIN, _MARGIN + _FONT, 'font-weight="bold"')], 0, _MARGIN + _LINE
    if grid is not None:
        xs, ys = _edges(grid, top=bottom + _LINE * (1 if grid.column_dim is None else 2))
        parts += _grid_elements(grid, xs, ys)
        right, bottom = xs[-1], ys[-1]
    for line, note in enumerate(notes, 1):
        parts.append(_text(note, _MARGIN, bottom + 6 + line * _LINE, f'fill="{_FAINT}"'))
    width = max(right, _MARGIN + _CHARACTER * max(map(len, [title, *notes]))) + _MARGIN
    height = bottom + 6 + len(notes) * _LINE + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="{_FONT}" fill="{_INK}">',
            f'<rect width="{width}" height="{height}" rx="6" fill="white"/>',  # so that it reads on a dark page too
            *parts,
            "</svg>\n",
        ]
    )


def _edges(grid: Grid, top: int) -> tuple[list[int], list[int]]:
    """Blocks are to scale, as far as their labels let them."""
    left = _MARGIN + _CHARACTER * (1 + max(len(_corner(grid)), *(len(_row_label(grid, row)) for row in grid.rows)))
    labels = [*(column.label for column in grid.columns), *(block.label for line in grid.blocks for block in line)]
    widths = _extents(grid.columns, _WIDTH, least=_CHARACTER * (2 + max(map(len, labels))))
    heights = _extents(grid.rows, _HEIGHT if len(grid.rows) > 1 else 3 * _LINE, least=_LINE + 6)
    return list(itertools.accumulate(widths, initial=left)), list(itertools.accumulate(heights, initial=top))


def _extents(bands: Sequence[Band], total: int, least: int) -> list[int]:
    lengths = [0 if band.place is None else band.stop - band.start for band in bands]
    return [max(least, total * length // sum(lengths)) for length in lengths]


def _grid_elements(grid: Grid, xs: list[int], ys: list[int]) -> Iterator[str]:
    middle, end, above = 'text-anchor="middle"', 'text-anchor="end"', ys[0] - 7
    yield _text(_corner(grid), xs[0] - _CHARACTER, above, f'{end} fill="{_FAINT}"')
    for column, (left, right) in zip(grid.columns if grid.column_dim is not None else (), itertools.pairwise(xs)):
        yield _text(column.label, (left + right) // 2, above, f'{middle} fill="{_FAINT}"')
    for row, line, (top, bottom) in zip(grid.rows, grid.blocks, itertools.pairwise(ys)):
        baseline = (top + bottom) // 2 + 5
        yield _text(_row_label(grid, row), xs[0] - _CHARACTER, baseline, f'{end} fill="{_FAINT}"')
        for block, (left, right) in zip(line, itertools.pairwise(xs)):
            size = f'width="{right - left - 2}" height="{bottom - top - 2}"'
            yield f'<rect x="{left + 1}" y="{top + 1}" {size} rx="3" fill="{_colour(block)}"/>'
            yield _text(block.label, (left + right) // 2, baseline, middle)


def _text(words: str, x: int, y: int, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{html.escape(words)}</text>'


def _corner(grid: Grid) -> str:
    return " \\ ".join(f"dim {dim}" for dim in (grid.row_dim, grid.column_dim) if dim is not None)


def _row_label(grid: Grid, row: Band) -> str:
    return "" if grid.row_dim is None else row.label


def _colour(block: Block) -> str:
    return _LEFT_OUT if block.colour is None else _COLOURS[block.colour % len(_COLOURS)]
