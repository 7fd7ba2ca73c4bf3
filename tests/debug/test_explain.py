import io
import itertools
import pathlib
import sys
from xml.etree import ElementTree

import pytest
import torch
from rich.console import Console
from torch import nn

import shardwise
from shardwise import ColwiseParallel, Replicate, Shard, ShardwiseError, explain
from shardwise.debug import blocks
from tests.ranks import on_ranks

PICTURE = pathlib.Path(__file__).parents[2] / "docs" / "images" / "layout.svg"


def tensor(shape, mesh_shape, *placements, names=None):
    mesh = shardwise.init_device_mesh("meta", mesh_shape, mesh_dim_names=names)
    return shardwise.empty(*shape, device_mesh=mesh, placements=placements)


def words(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter() if element.text and element.text.strip()]


def readme_picture():
    return explain(tensor((10, 8), (2, 3), Shard(0), Shard(1), names=("dp", "tp")), show=False).svg


def test_the_readmes_picture_is_what_explain_makes():
    assert PICTURE.read_text("utf-8") == readme_picture()


def test_it_prints_plain_text_to_a_file_and_without_rich(capsys, monkeypatch):
    x = tensor((5, 3), (4, 2), Shard(0), Replicate(), names=("dp", "tp"))
    expected = [
        "float32[5, 3] on dp=4, tp=2",
        "dim 0 \\ dim 1  0:3",
        "0:2            [0,1]",
        "2:4            [2,3]",
        "4:5            [4,5]",
        "dp shards dim 0: Shard(0)",
        "tp holds copies: Replicate()",
        "Each block names its ranks. A rank holds 0 B to 24 B of 60 B.",
        "Empty on ranks 6,7.",
    ]
    explain(x)
    assert capsys.readouterr().out.splitlines() == expected
    monkeypatch.setenv("FORCE_COLOR", "1")
    explain(x)
    assert "│" in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "rich.console", None)
    explain(x)
    assert capsys.readouterr().out.splitlines() == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: tensor((7, 5), (2, 2), Shard(0), Shard(0)),
        lambda: tensor((7, 5), (2, 3), Shard(1), Shard(0))[2:, 1:],
        lambda: tensor((3, 4, 5), (2, 2), Shard(2), Shard(1)).flatten(0, 1),
        lambda: tensor((3, 40), (2, 3), Shard(0), Shard(1)).flatten(),
        lambda: tensor((2, 3, 4, 5), (2, 2), Shard(3), Shard(1)),
        lambda: tensor((4, 4, 3), (2, 2, 4), Shard(0), Shard(1), Shard(2)),
        lambda: tensor((300, 9), (100,), Shard(0)),
    ],
)
def test_each_block_names_the_ranks_that_hold_it(make):
    layout = make()._layout
    grid, mesh = blocks.grid_of(layout), layout.mesh

    def holds(rank, dim, band):
        runs = layout.runs(mesh.coordinate(rank))
        return all(runs) and (dim is None or any(a <= band.start and band.stop <= b for a, b in runs[dim]))

    for row, line in zip(grid.rows, grid.blocks):
        for column, block in zip(grid.columns, line):
            if block.label != "...":
                ranks = [r for r in mesh.ranks if holds(r, grid.row_dim, row) and holds(r, grid.column_dim, column)]
                assert ranks and block.label == blocks.show_ranks(ranks)
    for dim, bands in (grid.row_dim, grid.rows), (grid.column_dim, grid.columns):
        assert bands[0].start == 0 and bands[-1].stop == (1 if dim is None else layout.shape[dim])
        assert all(a.stop == b.start for a, b in itertools.pairwise(bands))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: tensor((4, 6), (2, 2), Shard(0), Shard(1)).sum(1), "sum of 2,3"),
        (lambda: tensor((4,), (3,), Shard(0)).sum(), "sum of 0-2"),
        (lambda: tensor((0, 3), (2,), Shard(0)), "The tensor has no elements."),
        (lambda: tensor((8192, 28672), (128, 8), Replicate(), Shard(1)), "7,15,...,1023"),
        (lambda: tensor((8192, 28672), (128, 8), Shard(0), Shard(1)), "1023"),
        (lambda: tensor((10**9, 4), (2,), Shard(1)).flatten(), "3999999998:4000000000"),
        (lambda: torch.ones(2), "A plain tensor: this rank holds all of it."),
    ],
)
def test_every_form_shows_it(make, expected):
    explanation, console = explain(make(), show=False), Console(file=io.StringIO(), width=200)
    console.print(explanation)
    assert expected in words(explanation.svg) and expected in str(explanation) and expected in console.file.getvalue()
    assert len(explanation.svg) < 20_000


def test_names_stay_text():
    explanation = explain(tensor((4,), (2,), Shard(0), names=("<script>&[/red]\x1b\n",)), show=False)
    console = Console(file=io.StringIO(), width=200)
    console.print(explanation)
    title = "float32[4] on <script>&[/red]\\x1b\\n=2"
    assert words(explanation._repr_svg_())[0] == title == console.file.getvalue().splitlines()[0]


def test_models_from_the_styles_and_fully_shard():
    mesh = shardwise.init_device_mesh("meta", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(nn.Linear(4, 8, bias=False, device="meta"), nn.LayerNorm(8, bias=False, device="meta"))
    assert "holds all 160 B" in str(explain(model))
    shardwise.parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()})
    assert "dim 0 over tp" in str(explain(model)) and "96 to 96, of 160" in str(explain(model))
    shardwise.fully_shard(model, mesh=mesh["dp"])
    assert "dim 0 over tp and dp" in str(explain(model)) and "48 to 48, of 160" in str(explain(model))
    unnamed = shardwise.fully_shard(nn.Linear(4, 3, device="meta"), mesh=shardwise.init_device_mesh("meta", (2,)))
    assert "20 to 40, of 60" in str(explain(unnamed))


@on_ranks(2, 2)
def test_a_move_is_explained_as_it_runs_and_by_one_rank_alone(mesh):
    x = shardwise.distribute_tensor(torch.randn(4, 6), mesh, [Shard(0), Shard(1)]).sum(1)
    with shardwise.trace() as trace:
        y = x.redistribute(mesh, [Replicate(), Replicate()])
    if mesh.rank == 1:
        lines = str(explain(x, y)).splitlines()
        assert lines == str(explain(x, [Replicate(), Replicate()])).splitlines()
        assert len(lines) == 3 + len(trace.collectives) and f"at most {trace.bytes_received} B," in lines[-1]
        for line, collective in zip(lines[2:], trace.collectives):
            assert line.startswith(collective.kind) and f" {collective.axis} " in line
        assert "No communication" in str(explain(y, [Shard(0), Replicate()]))
        assert "between meshes" in str(explain(x, [Shard(0)], mesh=shardwise.DeviceMesh("cpu", [3, 0])))
        assert "sum of 0,1" in str(explain(x))


def test_wrong_arguments():
    x = tensor((4,), (2,), Shard(0))
    for arguments, error, message in [
        (("x",), TypeError, "got a str"),
        ((torch.ones(4), [Shard(0)]), TypeError, "takes a DTensor"),
        ((x, torch.ones(4)), TypeError, "takes a DTensor"),
        ((x, Shard(0)), TypeError, "are a list"),
        ((x, tensor((5,), (2,), Shard(0))), ValueError, "shape"),
        ((x, [shardwise.Partial()]), RuntimeError, "Cannot redistribute"),
    ]:
        with pytest.raises(error, match=message) as caught:
            explain(*arguments)
        assert isinstance(caught.value, ShardwiseError)
