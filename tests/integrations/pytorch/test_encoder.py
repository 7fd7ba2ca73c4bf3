"""`nn.TransformerEncoder` in evaluation, at padded positions too."""

import copy

import pytest
import torch
from torch import nn
from torch.jit._script import script  # which newer versions no longer export

import shardwise
from shardwise import ColwiseParallel, RowwiseParallel, fully_shard
from tests.oracle import same
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), **options).eval()
    nn.init.normal_(model.norm.bias)
    return model


def paddings():
    right = torch.arange(4) >= torch.tensor([[4], [2], [3], [1]])
    return [right, right.float() * -1e9, right.roll(1, 1) & (torch.arange(4) > 0), right.roll(-1, 1), None]


def styled(model, mesh, layers):
    for index in layers:
        plan = {"linear1": ColwiseParallel(), "linear2": RowwiseParallel()}
        shardwise.parallelize_module(model.layers[index], mesh, plan)


WAYS = {
    "layers": lambda model, mesh: [fully_shard(part, mesh=mesh) for part in (*model.layers, model)],
    "root": lambda model, mesh: fully_shard(model, mesh=mesh),
    "styles": lambda model, mesh: styled(model, mesh, [0, 1]),
    "styles on a later layer": lambda model, mesh: styled(model, mesh, [1]),
    **{
        axis: lambda model, _, axis=axis: shardwise.parallelize(
            model, shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
        )
        for axis in ("dp", "tp", "cp")
    },
}


@pytest.mark.parametrize("options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}], ids=str)
@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_padded_positions(mesh, way, options):
    reference, x = encoder(**options), torch.randn(4, 4, 8)
    WAYS[way](model := copy.deepcopy(reference), mesh)
    for padding in paddings():
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                got, want = (each(x, src_key_padding_mask=padding) for each in (model, reference))
            same(got, want, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "convert", [script, lambda m: torch.compile(m, backend="eager", fullgraph=True)], ids=["jit", "compile"]
)
def test_a_plain_encoder_still_compiles(convert):
    model, x, padding = encoder(), torch.randn(4, 4, 8), paddings()[0]
    same(convert(model)(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
