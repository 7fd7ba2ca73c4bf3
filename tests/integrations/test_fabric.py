import argparse

import lightning
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise
from shardwise import DTensor, ShardwiseError
from shardwise.integrations.fabric import ShardwiseStrategy
from tests.integrations.common import spread
from tests.oracle import same
from tests.ranks import on_ranks

PARTS = {None: 1, "dp=4": 4, "fully_shard": 4, "tp=4": 1, "dp=2,tp=2": 2}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))


def start(layout, **options):
    strategy = {
        None: "auto",
        "dp=2,tp=2": ShardwiseStrategy({"dp": 2, "tp": 2}),
        "fully_shard": ShardwiseStrategy(parallelize_fn=lambda model, mesh: shardwise.fully_shard(model, mesh=mesh)),
    }.get(layout, "shardwise")
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, **options)
    fabric.launch()
    model = spread(network(), layout) if layout == "tp=4" else network()
    data = TensorDataset(torch.randn(17, 6), torch.randint(3, (17,)))
    loader = fabric.setup_dataloaders(DataLoader(data, 8 // PARTS[layout], shuffle=True))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    model, optimizer = fabric.setup(model, optimizer)
    return fabric, loader, {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def train(layout, load=None, save=None, **options):
    fabric, loader, state = start(layout, **options)
    model, optimizer, seen = state["model"], state["optimizer"], []
    confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
    if load:
        assert fabric.load(load, state, weights_only=False) == {"args": argparse.Namespace(lr=0.05)}
        assert all(isinstance(x["exp_avg"], DTensor) == isinstance(p, DTensor) for p, x in optimizer.state.items())
    for index, (x, y) in enumerate(loader):
        with fabric.no_backward_sync(model, enabled=index == 0):
            scores = model(x)
            loss = nn.functional.cross_entropy(scores, y)
            fabric.backward(loss)
        confusion.update(scores, y)
        seen += [fabric.all_reduce(loss), fabric.all_reduce(len(x), reduce_op="sum"), fabric.all_gather(scores)]
        if index:
            seen.append(fabric.clip_gradients(model, optimizer, max_norm=0.1))
            optimizer.step()
            optimizer.zero_grad()
            state["scheduler"].step()
            state["step"] += 1
    assert all(type(x) is torch.Tensor for x in seen)
    if save:
        fabric.save(save, state | {"args": argparse.Namespace(lr=0.05)})
    return [[x.detach() for x in seen], model.state_dict(), confusion.compute(), state["step"], len(loader)]


@on_ranks(4)
def check(layout, want, options, tolerance):
    same(train(layout, **options), want, **tolerance)


@pytest.mark.parametrize(
    ("first", "second"), [("dp=2,tp=2", "fully_shard"), ("fully_shard", "tp=4"), ("dp=4", None), (None, "dp=4")]
)
def test_training_and_resuming_equal_one_process(first, second, tmp_path):
    for layout, action in [(first, "save"), (second, "load")]:
        want, options = train(None, **{action: tmp_path / "want"}), {action: tmp_path / "got"}
        same(train(None, **options), want) if layout is None else check(layout, want, options, {})


def test_mixed_precision():
    options = {"precision": "bf16-mixed"}
    # One unit in the last place of bfloat16 is 2 ** -8 of a value.
    check("dp=2,tp=2", train(None, **options), options, {"rtol": 2**-7, "atol": 2**-7})


@on_ranks(4)
def test_parts_of_a_checkpoint(tmp_path):
    fabric, _, state = start("dp=4")
    model = state["model"]
    fabric.save(tmp_path / "part", state, filter={"model": lambda name, _: "bias" in name})
    want = {name: x * ("bias" in name) for name, x in model.state_dict().items()}
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    with pytest.raises(RuntimeError, match="Missing key"):
        fabric.load(tmp_path / "part", {"model": model})
    with pytest.raises(ShardwiseError, match="lacks 'other'"):
        fabric.load(tmp_path / "part", {"other": model})
    with pytest.raises(ShardwiseError, match="need their model"):
        fabric.load(tmp_path / "part")
    assert fabric.load(tmp_path / "part", {"model": model}, strict=False).keys() == {"scheduler", "step"}
    same(model.state_dict(), want)


@on_ranks(4)
def test_loose_parameters_come_back_trainable_and_tied(tmp_path):
    fabric, _, _ = start("dp=4")
    scale = nn.Parameter(torch.ones(2))
    fabric.save(tmp_path / "loose", {"scale": scale, "tied": [scale], "leaf": torch.ones(2, requires_grad=True)})
    rest = fabric.load(tmp_path / "loose", state := {"scale": None})
    assert isinstance(state["scale"], nn.Parameter) and rest["tied"][0] is state["scale"]
    assert state["scale"].requires_grad and rest["leaf"].requires_grad
    same(state["scale"], scale)


@on_ranks(4)
def test_values_that_differ_by_rank():
    fabric, _, _ = start("dp=4")
    own = float(fabric.global_rank)
    assert (fabric.all_reduce(own), fabric.all_reduce(own, reduce_op="max"), fabric.broadcast(own, 2)) == (1.5, 3, 2)
    for call in (fabric.all_gather, lambda x: fabric.all_reduce(x, reduce_op="sum")):
        with pytest.raises(ShardwiseError, match=r"call torch\.distributed"):
            call(own)


@on_ranks(4)
def test_the_stock_strategy_refuses_to_save_shards(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    model = fabric.setup(spread(network(), "fully_shard"))
    with pytest.raises(ShardwiseError, match="ShardwiseStrategy"):
        fabric.save(tmp_path / "shards", {"model": model})
    assert not (tmp_path / "shards").exists()
